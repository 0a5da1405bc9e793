"""The few things that ferry asks of Cloud Storage. No other module talks to it."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ferry_core.errors import JobFailed, UserError
from ferry_core.installation import install_hint

SCHEME = "gs://"
MAX_OBJECTS = 1_000_000  # in one listing
PARALLEL_TRANSFERS = 8  # the client keeps ten connections

_URL = re.compile(r"gs://([a-z0-9][-_.a-z0-9]{1,220}[a-z0-9])(?:/(.*))?")


@dataclass(frozen=True)
class Entry:
    key: str
    size: int
    generation: int  # changes whenever the object is written
    written: float  # seconds, by the bucket's clock


def is_url(name: object) -> bool:
    return isinstance(name, str) and name.startswith(SCHEME)


def find(url: str) -> tuple[Bucket, str]:
    """The bucket, and the path in it without a final slash."""
    match = _URL.fullmatch(url.rstrip("/"))
    if not match or (match[2] and not _is_portable(match[2])):
        raise UserError("is not of the form gs://BUCKET/PATH", url)
    return Bucket(match[1]), match[2] or ""


def _is_portable(key: str) -> bool:
    """Whether an object can be a file inside a folder. The console's folder markers, for one, cannot."""
    return {"", ".", ".."}.isdisjoint(key.split("/"))


def inside(key: str) -> str:
    """The prefix of everything in the folder `key`."""
    return f"{key}/" if key else ""


class Bucket:
    """Each transfer is checked by its checksum, and retried for two minutes. An object appears whole."""

    def __init__(self, name: str) -> None:
        self.name = name
        try:
            from google.cloud import storage
        except ImportError:
            raise UserError("buckets need Google's client", self.url(""), hint=install_hint("gcs")) from None
        with self._asking(""):
            self._bucket = storage.Client(project=None).bucket(name)
        self._retry = storage.retry.DEFAULT_RETRY  # by default, writes without a precondition may get none

    def url(self, key: str) -> str:
        return f"{SCHEME}{self.name}/{key}".rstrip("/")

    def entries(self, prefix: str, deep: bool = True) -> list[Entry]:
        """The objects whose keys start with `prefix`; unless `deep`, only those with no further slash."""
        with self._asking(prefix, absent=UserError("there is no such bucket", self.url(""))):
            blobs = self._bucket.list_blobs(prefix=prefix or None, delimiter=None if deep else "/")
            found = [_entry(blob) for blob in itertools.islice(blobs, MAX_OBJECTS + 1)]
        if len(found) > MAX_OBJECTS:
            raise UserError(f"holds more than {MAX_OBJECTS:,} objects", self.url(prefix), hint="name fewer")
        return sorted((entry for entry in found if _is_portable(entry.key)), key=lambda entry: entry.key)

    def download(self, key: str, path: Path) -> None:
        with self._asking(key, absent=JobFailed(f"{self.url(key)} was deleted while it was read; try again")):
            self._bucket.blob(key).download_to_filename(os.fspath(path))

    def upload(self, key: str, path: Path) -> None:
        with self._asking(key):
            self._bucket.blob(key).upload_from_filename(os.fspath(path), retry=self._retry)

    def write(self, key: str, content: bytes, only_over: Entry | None = None) -> None:
        """With `only_over`, nothing is written if that object has changed or gone meanwhile."""
        from google.api_core.exceptions import PreconditionFailed

        generation = only_over and only_over.generation
        with self._asking(key), contextlib.suppress(*([PreconditionFailed] if only_over else [])):
            blob = self._bucket.blob(key)
            blob.upload_from_string(content, if_generation_match=generation, retry=self._retry)

    def delete(self, key: str) -> None:
        from google.api_core.exceptions import NotFound

        with self._asking(key), contextlib.suppress(NotFound):
            self._bucket.blob(key).delete(retry=self._retry)

    @contextlib.contextmanager
    def _asking(self, key: str, absent: Exception | None = None) -> Iterator[None]:
        from google.api_core import exceptions as api
        from google.auth import exceptions as auth
        from google.cloud.storage.exceptions import DataCorruption
        from requests import RequestException

        url = self.url(key)
        try:
            yield
        except (auth.DefaultCredentialsError, auth.RefreshError, api.Unauthorized):
            hint = "run `gcloud auth application-default login`"
            raise UserError("there are no valid Google credentials for it", url, hint=hint) from None
        except api.Forbidden as error:
            hint = "`ferry tpu bucket create` gives a TPU's account access"
            raise UserError(f"access is denied ({_reason(error)})", url, hint=hint) from None
        except (api.GoogleAPIError, auth.GoogleAuthError, DataCorruption, RequestException) as error:
            if absent and isinstance(error, api.NotFound):
                raise absent from None
            raise JobFailed(f"{url}: the request failed ({_reason(error)})") from error


def _entry(blob: Any) -> Entry:
    return Entry(blob.name, blob.size, blob.generation, blob.updated.timestamp())


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]

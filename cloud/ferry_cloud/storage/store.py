"""The few things that ferry asks of Cloud Storage. No other module talks to it."""

from __future__ import annotations

import base64
import contextlib
import gzip
import itertools
import os
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import google_crc32c

from ferry_core import faults, files
from ferry_core.errors import JobFailed, UserError
from ferry_core.faults import TransientError
from ferry_core.installation import install_hint

SCHEME = "gs://"
MAX_OBJECTS = 1_000_000  # in one listing
PARALLEL_TRANSFERS = 8  # the client keeps ten connections
CHUNK_BYTES = 8 << 20  # of an upload; a cut costs one chunk
CHUNK_SECONDS = 300.0  # so parallel uploads need 0.23 MB/s in all
ANSWER_SECONDS = 60.0
TRANSFER_ATTEMPTS = 3  # for a download that arrives whole and wrong

T = TypeVar("T")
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
    """Each transfer is checked by its checksum, and an object appears whole.

    Transient faults are retried until two minutes have gone by without progress, and then raised as `TransientError`.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        try:
            from google.cloud import storage
        except ImportError:
            raise UserError("buckets need Google's client", self.url(""), hint=install_hint("gcs")) from None
        from google.auth.exceptions import DefaultCredentialsError

        with self._asking(""):
            try:
                client = faults.retrying(lambda: storage.Client(project=None))
            except DefaultCredentialsError:
                if "GOOGLE_APPLICATION_CREDENTIALS" in os.environ:  # which the user meant to work
                    raise
                client = storage.Client.create_anonymous_client()  # enough for a public bucket
        self._bucket = client.bucket(name)

    def url(self, key: str) -> str:
        return f"{SCHEME}{self.name}/{key}".rstrip("/")

    def entries(self, prefix: str, deep: bool = True) -> list[Entry]:
        """The objects whose keys start with `prefix`; unless `deep`, only those with no further slash."""
        with self._asking(prefix, absent=UserError("there is no such bucket", self.url(""))):
            blobs = self._bucket.list_blobs(
                prefix=prefix or None, delimiter=None if deep else "/", retry=_retry
            )
            found = [_entry(blob) for blob in itertools.islice(blobs, MAX_OBJECTS + 1)]
        if len(found) > MAX_OBJECTS:
            raise UserError(f"holds more than {MAX_OBJECTS:,} objects", self.url(prefix), hint="name fewer")
        return sorted((entry for entry in found if _is_portable(entry.key)), key=lambda entry: entry.key)

    def download(self, key: str, path: Path) -> None:
        from google.api_core.exceptions import NotFound

        with self._asking(key, absent=JobFailed(f"{self.url(key)} was deleted while it was read; try again")):
            for _ in range(TRANSFER_ATTEMPTS):
                blob = self._bucket.blob(key)
                blob.reload(retry=_retry)
                with contextlib.suppress(NotFound):  # that generation was overwritten meanwhile
                    if _receive(blob, path):
                        return
        path.unlink(missing_ok=True)
        raise TransientError(f"{self.url(key)}: what arrived does not match its checksum, and was not kept")

    def upload(self, key: str, path: Path) -> None:
        with self._asking(key):
            blob = self._bucket.blob(key, chunk_size=CHUNK_BYTES)
            blob.upload_from_filename(os.fspath(path), timeout=CHUNK_SECONDS, retry=_retry)

    def write(self, key: str, content: bytes, only_over: Entry | None = None) -> None:
        """With `only_over`, nothing is written if that object has changed or gone meanwhile."""
        from google.api_core.exceptions import PreconditionFailed

        generation = only_over and only_over.generation
        seconds = CHUNK_SECONDS if content else ANSWER_SECONDS
        with self._asking(key), contextlib.suppress(*([PreconditionFailed] if only_over else [])):
            blob = self._bucket.blob(key, chunk_size=CHUNK_BYTES)
            blob.upload_from_string(content, if_generation_match=generation, timeout=seconds, retry=_retry)

    def delete(self, key: str) -> None:
        from google.api_core.exceptions import NotFound

        with self._asking(key), contextlib.suppress(NotFound):
            self._bucket.blob(key).delete(retry=_retry)

    @contextlib.contextmanager
    def _asking(self, key: str, absent: Exception | None = None) -> Iterator[None]:
        from google.api_core import exceptions as api
        from google.auth import exceptions as auth
        from google.cloud.storage.exceptions import DataCorruption
        from requests import RequestException

        url = self.url(key)
        try:
            yield
        except Exception as error:
            failure = f"{url}: the request failed ({_reason(error)})"
            if faults.is_transient(error) or isinstance(error, DataCorruption):
                raise TransientError(failure) from error
            if isinstance(error, auth.DefaultCredentialsError | auth.RefreshError | api.Unauthorized):
                hint = "run `gcloud auth application-default login`"
                raise UserError("there are no valid Google credentials for it", url, hint=hint) from None
            if isinstance(error, api.Forbidden):
                hint = "`ferry tpu bucket create` gives a TPU's account access"
                raise UserError(f"access is denied ({_reason(error)})", url, hint=hint) from None
            if absent and isinstance(error, api.NotFound):
                raise absent from None
            if isinstance(error, api.GoogleAPIError | auth.GoogleAuthError | RequestException):
                raise JobFailed(failure) from error
            raise


def _retry(request: Callable[..., T]) -> Callable[..., T]:
    """The client wraps each request in this: a page of a listing, or a chunk of an upload."""
    return lambda *given, **named: faults.retrying(lambda: request(*given, **named))


def _receive(blob: Any, path: Path) -> bool:
    """Download one generation, going on after each cut, and say whether its checksum is right.

    The client would count its deadline from the first byte, and checks no download that it has resumed.
    """
    source, size = blob.bucket.blob(blob.name, generation=blob.generation), blob.size

    def the_rest() -> None:
        if file.tell() < size:
            source.download_to_file(
                file, start=file.tell() or None, raw_download=True, checksum=None, retry=None
            )
        if file.tell() < size:
            raise ConnectionError("the answer ended early")

    with path.open("w+b") as file:
        faults.retrying(the_rest, progress=file.tell)
        file.seek(0)
        checksum = google_crc32c.Checksum()
        while block := file.read(CHUNK_BYTES):
            checksum.update(block)
    if checksum.digest() != base64.b64decode(blob.crc32c):
        return False
    # `gcloud storage cp -Z` stores objects so, and their ranges and checksum are those of the stored bytes.
    if blob.content_encoding == "gzip":
        with gzip.open(path) as packed, files.replacing(path) as scratch, scratch.open("wb") as unpacked:
            shutil.copyfileobj(packed, unpacked)
    return True


def _entry(blob: Any) -> Entry:
    return Entry(blob.name, blob.size, blob.generation, blob.updated.timestamp())


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]

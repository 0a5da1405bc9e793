"""Local copies of objects. Each lies at `CACHE/buckets/PURPOSE/VERSION/BUCKET/KEY`."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import filelock

from ferry.backends.cache import cache_folder
from ferry.buckets.store import PARALLEL_TRANSFERS, SCHEME, Bucket, Entry
from ferry_core import events, files
from ferry_core.errors import UserError

SPARE_BYTES = 256 << 20  # a disk that is filled to the last byte breaks everything else on the machine


def shelf(purpose: str) -> Path:
    """The folder for the versions of one thing. Its lock is `shelf.with_suffix(".lock")`."""
    folder = cache_folder("buckets") / _digest(purpose)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def snapshot(bucket: Bucket, key: str, entries: Sequence[Entry], purpose: str, emit: events.Emit) -> Path:
    """Where `key` lies in a copy of exactly `entries`. The first process to need it downloads it."""
    versions = shelf(f"{purpose} {bucket.url(key)}")
    version = versions / _digest(repr([(entry.key, entry.generation) for entry in entries]))
    with filelock.FileLock(versions.with_suffix(".lock")):
        for outdated in [*(each for each in versions.iterdir() if each != version), *version.rglob(".*.tmp")]:
            files.remove(outdated)
        fetch(bucket, key, entries, version / bucket.name, emit)
    return version / bucket.name / key


def fetch(bucket: Bucket, key: str, entries: Sequence[Entry], root: Path, emit: events.Emit) -> None:
    """Download the entries of `key` that `root` lacks. A file appears whole, so a killed copy goes on."""
    missing = [entry for entry in entries if not (root / entry.key).is_file()]
    root.mkdir(parents=True, exist_ok=True)
    total, free = sum(entry.size for entry in missing), shutil.disk_usage(root).free
    if missing and total + SPARE_BYTES > free:
        raise UserError(
            f"needs {(total + SPARE_BYTES) / 1e9:.2f} GB in {cache_folder('buckets')}, "
            f"and {free / 1e9:.2f} GB are free",
            bucket.url(key),
            hint="make room, or set FERRY_CACHE to a folder on a larger disk",
        )

    def download(entry: Entry) -> int:
        with files.replacing(root / entry.key) as scratch:
            bucket.download(entry.key, scratch)
        return entry.size

    with ThreadPoolExecutor(PARALLEL_TRANSFERS) as pool:
        done = 0
        for size in pool.map(download, missing):
            done += size
            emit(events.Progress(f"copying {bucket.url(key)}", done, total, "bytes"))


def as_given(text: str) -> str:
    """`text`, with each copy called by its name in the bucket."""
    return re.sub(re.escape(str(cache_folder("buckets"))) + r"/[0-9a-f]{16}/[\w-]+/", SCHEME, text)


def flags_as_given(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: as_given(value) if isinstance(value, str) else value for name, value in flags.items()}


@contextlib.contextmanager
def named_as_given(listener: events.Emit) -> Iterator[events.Emit]:
    """Make notes and refusals speak of the user's `gs://` paths, not of their copies."""

    def emit(event: events.Event) -> None:
        if isinstance(event, events.Note):
            event = dataclasses.replace(event, text=as_given(event.text))
        listener(event)

    try:
        yield emit
    except UserError as error:
        error.cause = as_given(error.cause)
        error.path, error.hint = error.path and as_given(error.path), error.hint and as_given(error.hint)
        raise


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]

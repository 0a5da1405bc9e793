"""Local copies of objects. Each lies at `CACHE/PURPOSE/VERSION/gs@/BUCKET/KEY`, and so carries its given name."""

from __future__ import annotations

import hashlib
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock

from ferry_cloud.storage.store import PARALLEL_TRANSFERS, Bucket, Entry
from ferry_core import events, files
from ferry_core.errors import COPY_OF_BUCKETS, UserError

SPARE_BYTES = 256 << 20  # a disk that is filled to the last byte breaks everything else on the machine


def cache_dir(cache: Path, purpose: str) -> Path:
    """The folder for the versions of one thing. Its lock is `shelf.with_suffix(".lock")`."""
    folder = cache / _digest(purpose)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def snapshot(
    bucket: Bucket, key: str, entries: Sequence[Entry], purpose: str, cache: Path, emit: events.Emit
) -> Path:
    """Where `key` lies in a copy of exactly `entries`. The first process to need it downloads it."""
    versions = cache_dir(cache, f"{purpose} {bucket.url(key)}")
    version = versions / _digest(repr([(entry.key, entry.generation) for entry in entries]))
    with filelock.FileLock(versions.with_suffix(".lock")):
        for outdated in [*(each for each in versions.iterdir() if each != version), *version.rglob(".*.tmp")]:
            files.remove(outdated)
        fetch(bucket, key, entries, version / COPY_OF_BUCKETS / bucket.name, emit)
    return version / COPY_OF_BUCKETS / bucket.name / key


def fetch(bucket: Bucket, key: str, entries: Sequence[Entry], root: Path, emit: events.Emit) -> None:
    """Download the entries of `key` that `root` lacks. A file appears whole, so a killed copy goes on."""
    missing = [entry for entry in entries if not (root / entry.key).is_file()]
    root.mkdir(parents=True, exist_ok=True)
    total, free = sum(entry.size for entry in missing), shutil.disk_usage(root).free
    if missing and total + SPARE_BYTES > free:
        raise UserError(
            f"needs {(total + SPARE_BYTES) / 1e9:.2f} GB in ferry's cache, and {free / 1e9:.2f} GB are free",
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


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]

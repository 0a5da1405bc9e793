"""Local stand-ins for whatever a job names by `gs://`, and for archives of models. Any other name is left as it is."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from ferry.backends.cache import cache_folder
from ferry.runs.hosts import Host
from ferry_cloud.storage import mirror, staging, streaming
from ferry_cloud.storage.overlay import Overlay
from ferry_cloud.storage.store import is_url as is_url
from ferry_convert import archives
from ferry_core import events, files
from ferry_core.errors import as_given

Name = TypeVar("Name", bound="str | os.PathLike[str] | None")


def local_dataset(name: str, emit: events.Emit) -> str:
    """A file, folder, glob or comma list."""
    parts = [part.strip() for part in name.split(",")]
    if not any(map(is_url, parts)):
        return name
    return ",".join(staging.dataset(part, _cache(), emit) if is_url(part) else part for part in parts)


@contextlib.contextmanager
def streamed(urls: Sequence[str], emit: events.Emit) -> Iterator[streaming.Served]:
    """Files or globs for a reader in another process. If they would overfill the cache, it must ask for each."""
    if not urls:
        yield streaming.Served([], str)
        return
    with (
        contextlib.closing(overlay(emit)) as tree,
        streaming.Served(tree.local(urls, "stream"), tree.open) as served,
    ):
        yield served


def local_checkpoint(name: Name, emit: events.Emit, step: int | None = None) -> Name | str:
    """Of a folder only one checkpoint is copied: that of `step`, or the latest."""
    return _as_folder(staging.checkpoint(str(name), step, _cache(), emit) if is_url(name) else name, emit)


def local_run(name: Name, emit: events.Emit) -> Name | str:
    """One checkpoint, and the graph that goes with it."""
    return staging.run(str(name), _cache(), emit) if is_url(name) else name


def local_graph(prefix: str, emit: events.Emit) -> Path | None:
    """The graph of the TF checkpoint in a bucket, without its weights."""
    return staging.graph(prefix, _cache(), emit)


def local_model(name: Name, emit: events.Emit, weights: bool = False) -> Name | str:
    """A model's sizes and vocabulary and, if asked, its weights."""
    if weights or archives.is_named_so(str(name)):
        return local_checkpoint(name, emit)
    return staging.model(str(name), _cache(), emit) if is_url(name) else name


def working_folder(
    url: str, host: Host, emit: events.Emit
) -> contextlib.AbstractContextManager[tuple[Path, events.Emit]]:
    """The local folder of the run at `url`, and the `Emit` through which its saves reach the bucket."""
    return mirror.working_folder(url, host, _cache(), emit)


def overlay(emit: events.Emit) -> Overlay:
    """Every bucket as a local tree, for a user's script."""
    return Overlay(_cache(), emit)


def _as_folder(name: Name | str, emit: events.Emit) -> Name | str:
    path = Path(str(name)).expanduser() if archives.is_named_so(str(name)) else None
    return str(_unpacked(path, emit)) if path and archives.is_archive(path) else name


def _cache() -> Path:
    return cache_folder("buckets")


def _unpacked(archive: Path, emit: events.Emit) -> Path:
    """The model's folder in the cache, which is made once and serves until the archive changes."""
    status = archive.stat()
    stamp = repr((archive.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    folder = cache_folder("archives") / hashlib.sha256(stamp.encode()).hexdigest()[:16]
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            for killed in folder.parent.glob(f".{folder.name}.*.tmp"):
                files.remove(killed)
            if not folder.is_dir():
                emit(events.Note(f"unpacking {as_given(archive)} to {folder}"))
                archives.unpack(archive, folder)
    return archives.model_folder(folder, archive)

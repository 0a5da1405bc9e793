"""The folder that stands in for an archive of a model or a run."""

from __future__ import annotations

import hashlib
from pathlib import Path

from filelock import FileLock

from ferry.backends.cache import cache_folder
from ferry_convert import archives
from ferry_core import events, files
from ferry_core.errors import as_given


def unpacked(archive: Path, emit: events.Emit) -> Path:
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

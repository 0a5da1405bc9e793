"""A run's folder: who may write to it, and the job that it remembers."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from ferry_core import checkpoints, events, files, textfiles
from ferry_core.errors import UserError

FORMAT = 1
JOB_FILE = "job.json"


@dataclasses.dataclass(frozen=True)
class SavedJob:
    """The contents of `job.json`."""

    kind: str  # gpt2 or swag
    backend: str
    flags: dict[str, Any]  # every flag, resolved, as last run
    origin: str | None = None  # where the first weights came from


def saved_job(folder: Path, kind: str | None = None) -> SavedJob | None:
    """The job last run in `folder`, if any. Refuses one of another `kind`."""
    path = folder / JOB_FILE
    if not path.is_file():
        return None
    stored = textfiles.read_json(path)
    version = stored.pop("format", None)
    if isinstance(version, int) and version > FORMAT:
        raise UserError(f"a newer ferry wrote this run (format {version})", path, hint="upgrade ferry")
    try:
        job = SavedJob(**stored)
    except TypeError:
        raise UserError("this is not one of ferry's job files", path, hint="choose another folder") from None
    if kind not in (None, job.kind):
        raise UserError(f"this folder holds a {job.kind} run", folder, hint="choose another folder")
    return job


def save_job(folder: Path, job: SavedJob) -> None:
    files.write_json(folder / JOB_FILE, {"format": FORMAT, **dataclasses.asdict(job)})


def choose_backend(asked: str | None, saved: SavedJob | None, names_tf1: bool) -> tuple[str, events.Note]:
    """The back end, and the line that announces it. `names_tf1`: a flag names a TF1 target or TPU."""
    if asked:
        name, why = asked, ""
    elif saved:
        name, why = saved.backend, " (as this run last used)"
    else:
        name, why = ("tf1", " (the flags name a TF1 target)") if names_tf1 else ("jax", " (the default)")
    return name, events.Note(f"--backend={name}{why}")


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Create the folder, and be its only writer. The system frees the lock however the process ends."""
    files.check_utf8_name(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / ".lock")
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(
            "another process is using this run", folder, hint="stop it or choose another folder"
        ) from None
    except OSError as error:
        raise UserError(f"cannot write a run here ({error.strerror})", folder) from None
    try:
        checkpoints.sweep(folder)
        yield
    finally:
        lock.release()

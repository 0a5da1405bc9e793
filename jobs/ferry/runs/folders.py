"""A run's folder: who may write to it, and the job that it remembers."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from ferry_core import checkpoints, events, files, textfiles
from ferry_core.errors import UserError

FORMAT = 1
JOB_FILE = "job.json"
INPUTS_FILE, INPUTS_FORMAT = "inputs.json", 1


@dataclasses.dataclass(frozen=True)
class SavedJob:
    """The contents of `job.json`."""

    kind: str  # gpt2, swag or graph
    backend: str
    flags: dict[str, Any]  # every flag, resolved, as last run
    origin: str | None = None  # where the first weights came from
    preset: dict[str, Any] | None = None  # the flags that `--config` stood for


def saved_job(folder: Path, kind: str | None = None) -> SavedJob | None:
    """The job last run in `folder`, if any. Refuses one of another `kind`."""
    path = folder / JOB_FILE
    if not path.is_file():
        return None
    hint = "move it away: the same command then goes on from the newest save, if there is one"
    try:
        stored = textfiles.read_json(path)
    except UserError as error:
        raise UserError(error.cause, path, error.line, hint) from None
    version = stored.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise UserError(f"a newer ferry wrote this run (format {version})", path, hint="upgrade ferry")
    job = SavedJob(*(stored.get(field.name) for field in dataclasses.fields(SavedJob)))  # type: ignore[arg-type]
    sound = {
        "kind": isinstance(job.kind, str),
        "backend": job.backend in ("tf1", "jax"),
        "flags": isinstance(job.flags, dict),
        "origin": isinstance(job.origin, str | None),
        "preset": isinstance(job.preset, dict | None),
    }
    if odd := [name for name in sound if not sound[name]]:
        raise UserError(f"is damaged, or is not ferry's: it has no valid {odd[0]!r}", path, hint=hint)
    if kind not in (None, job.kind):
        raise UserError(f"this folder holds a {job.kind} run", folder, hint="choose another folder")
    return job


def resumed_job(folder: Path, kind: str) -> SavedJob | None:
    """The job whose settings a command keeps. A run that never came to a save starts anew."""
    saved = saved_job(folder, kind)
    return saved if checkpoints.stored(folder) else None


def readable_job(folder: Path) -> SavedJob | None:
    """For a command that only asks where a checkpoint came from, and can do without the answer."""
    with contextlib.suppress(UserError):
        return saved_job(folder)
    return None


def dropout_masks(folder: Path | None) -> str:
    """Those that the run in `folder` draws on TF1. A `job.json` that names none is from when TF1 had only its own."""
    saved = readable_job(folder) if folder else None
    if folder is None or saved is None:
        return "jax"
    if "dropout_masks" in saved.flags:
        return "tf1" if saved.flags["dropout_masks"] == "tf1" else "jax"
    has_tf1_saves = any(save.backend == "tf1" for save in checkpoints.stored(folder))
    return "tf1" if saved.backend == "tf1" or has_tf1_saves else "jax"


def save_job(folder: Path, job: SavedJob) -> None:
    stored, before = dataclasses.asdict(job), readable_job(folder)
    has_trained_on_jax = job.backend == "jax" or (before and "precision" in before.flags)
    if not (has_trained_on_jax and job.flags.get("precision")):
        stored["flags"].pop("precision", None)
    if job.preset is None:
        del stored["preset"]
    files.write_json(folder / JOB_FILE, {"format": FORMAT, **stored})


def read_counter(folder: Path) -> int | None:
    """The number in a GPT-2 run's `counter` file, if it has one."""
    path = folder / "counter"
    if not path.is_file():
        return None
    text = textfiles.read_text(path).strip()
    if not text.isdecimal() or len(text) > 9:
        raise UserError(f"should hold the run's count of examples, and holds {text[:20]!r}", path)
    return int(text)


def note_inputs(
    folder: Path,
    model_name: str | None,
    digests: Mapping[str, str],
    resumed: SavedJob | None,
    emit: events.Emit,
) -> None:
    """Record the model that the run began from and a digest of each dataset, and say what a resume changes.

    `model_name` is None where the command names none.
    """
    before: dict[str, Any] = {"model_name": resumed.flags.get("model_name") if resumed else model_name}
    if resumed:
        with contextlib.suppress(UserError):  # only these warnings are lost with the file
            before |= textfiles.read_json(folder / INPUTS_FILE)
    if model_name and Path(model_name) not in (Path(str(before["model_name"])), folder):
        began = f"--model_name={before['model_name']}" if before["model_name"] else "the default model"
        text = (
            f"--model_name changed to {model_name}, but the run began from {began} and keeps its own weights"
        )
        emit(events.Note(text, warning=True))
    for name, digest in digests.items():
        if before.get(name, digest) != digest:
            emit(events.Note(f"the contents of {name} have changed since the run last trained", warning=True))
    files.write_json(folder / INPUTS_FILE, {"format": INPUTS_FORMAT, **before, **digests})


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

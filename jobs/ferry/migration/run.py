"""The whole job: write the new run, check parity on it, and say how to go on."""

from __future__ import annotations

import dataclasses
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ferry import parity as checks
from ferry.backends import tf1_runtime
from ferry.migration import gpt2, swag
from ferry.migration import old as old_runs
from ferry.migration.old import NewRun
from ferry_core import accelerators, events, files, options
from ferry_core.errors import JobFailed, UserError, as_given

AnyPath = str | os.PathLike[str]

COMMAND_FILE = "continue.sh"
REPORT_FOLDER = "parity"
_TRAIN = {"gpt2": "gpt2 train", "swag": "swag run"}


@dataclasses.dataclass(frozen=True)
class Migration:
    kind: str  # gpt2 or swag
    source: str  # the checkpoint that was read
    out: str
    step: int
    heads: int
    heads_from: str
    lost: tuple[str, ...]  # what could not be carried over
    dropped: tuple[str, ...]  # old flags that `command` lacks
    command: str  # for a shell: it continues the run on JAX
    parity: str  # passed, failed or not run
    parity_summary: str
    parity_commands: tuple[str, ...] = ()  # if it did not run, these run it
    report: str | None = None


def migrate(
    old_run: AnyPath,
    *,
    out: AnyPath,
    script: AnyPath | None = None,
    accelerator_type: str | None = None,
    parity: bool = True,
    on_event: events.Emit = events.ignore,
    **flags: Any,
) -> Migration:
    """Make `out`, a JAX run that goes on from `old_run`, which is only read. `flags` override the script's."""
    target = accelerators.parse(accelerator_type) if accelerator_type else None
    folder = _check_out(out, old_run)
    name = old_runs.from_here(folder)
    old = old_runs.read(os.fspath(old_run), None if script is None else Path(script), flags, on_event)
    if (old.checkpoint.path.parent / "counter").exists() or old.checkpoint.format == "tf1":
        _check_outside(folder, old.checkpoint.path.parent)  # the run was named by one of its files
    with files.replacing(folder) as scratch:
        scratch.mkdir()
        new = (gpt2 if old.kind == "gpt2" else swag).migrate(old, scratch, name, target, on_event)
        command = _command(_TRAIN[old.kind], new.flags)
        (scratch / COMMAND_FILE).write_bytes(os.fsencode(f'{command} "$@"\n'))
    if target and target.workers > 1:
        text = (
            f"a {target.name}'s hosts share no disk: copy {name} to a bucket, and name it so in the command"
        )
        on_event(events.Note(text, warning=True))
    return Migration(
        kind=old.kind,
        source=as_given(old.checkpoint.path),
        out=name,
        step=new.step,
        heads=new.heads,
        heads_from=new.heads_from,
        lost=new.lost,
        dropped=new.dropped,
        command=command,
        **_parity(old.kind, new, f"{name}/{REPORT_FOLDER}", parity, on_event),
    )


def _check_out(out: AnyPath, old_run: AnyPath) -> Path:
    if "://" in os.fspath(out):
        raise UserError("is not on this machine", out, hint="migrate to a local folder, then copy it")
    folder = Path(out).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir()) or folder == Path.cwd()):
        raise UserError("already exists", out, hint="name a new folder")
    files.check_writable(folder.parent)
    _check_outside(folder, Path(old_run).expanduser())
    return folder


def _check_outside(folder: Path, old: Path) -> None:
    if folder.is_relative_to(old.resolve()):
        raise UserError(f"lies in {old}, which is never changed", folder, hint="name a folder outside it")


def _parity(kind: str, new: NewRun, report: str, is_wanted: bool, emit: events.Emit) -> dict[str, Any]:
    """The fields of `Migration` that tell of it."""
    here = (_command(f"parity {kind}", {**new.parity_flags, "report": report}),)
    if not tf1_runtime.is_supported():
        return _not_run("TensorFlow 1.15 has no build for this machine", _on_two_machines(kind, new, report))
    if new.parity_lacks or not is_wanted:
        return _not_run(new.parity_lacks or "it was turned off", here)
    check = checks.check_gpt2 if kind == "gpt2" else checks.check_swag
    try:
        result = check(report=report, on_event=emit, **new.parity_flags)
    except (JobFailed, UserError) as error:  # the new run is whole, and its command should not be lost
        return {
            "parity": "failed",
            "parity_summary": f"Parity did not finish: {error}.",
            "parity_commands": here,
        }
    return {
        "parity": "passed" if result.passed else "failed",
        "parity_summary": result.summary(),
        "report": report,
    }


def _not_run(why: str, commands: tuple[str, ...]) -> dict[str, Any]:
    return {"parity": "not run", "parity_summary": f"Parity did not run: {why}.", "parity_commands": commands}


def _on_two_machines(kind: str, new: NewRun, report: str) -> tuple[str, ...]:
    def record(backend: str) -> str:
        return _command(
            f"parity record {kind}", {"backend": backend, "out": f"{backend}.trace", **new.parity_flags}
        )

    compare = _command("parity compare tf1.trace jax.trace", {"report": report})
    return f"{record('tf1')}  # on an x86 machine, with a copy of the run", record("jax"), compare


def _command(words: str, flags: Mapping[str, Any]) -> str:
    return shlex.join(["ferry", *words.split(), *options.to_words(flags)])

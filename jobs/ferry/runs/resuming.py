"""Which save a run goes on from, and which of the folder's saves are ferry's to prune."""

from __future__ import annotations

import secrets
import shlex
from pathlib import Path

from ferry.runs import buckets, folders
from ferry.runs.recording import read_metrics
from ferry_convert import find_checkpoint, open_checkpoint
from ferry_core import checkpoints, events
from ferry_core.checkpoints import BEST_FOLDER, Stored
from ferry_core.errors import UserError, as_given


def resume_point(
    folder: Path, flag: str, given: str | None, trains: bool, emit: events.Emit
) -> Stored | None:
    """The run's newest save, read to its last byte. `flag` can name the last whole one in place of a damaged one."""
    saves = checkpoints.stored(folder)
    if not saves:
        return None
    found, ours = find_checkpoint(folder), own_saves(folder)
    newest = max(each for each in saves if each.path == found or each in ours)
    if trains and newest != saves[-1]:
        cause = f"names step {newest.step}, and training would run into the save of step {saves[-1].step}"
        raise UserError(
            cause, folder / "checkpoint", hint="name the newest there, or move the later saves away"
        )
    damage = _damage(newest.path)
    if damage is None:
        return newest
    older = (each for each in reversed(saves) if each < newest)
    # The working folder of a run in a bucket has only stand-ins for the older saves.
    whole = next((each for each in older if checkpoints.is_private(folder) or not _damage(each.path)), None)
    if whole is None:
        hint = "the run has no whole save, so restore this one from a copy"
    elif any(each > whole and each not in ours for each in saves):
        hint = f"move the saves after step {whole.step} away, and the same command goes on from there"
    elif given and names(given, whole.path):
        return Stored(whole.step, whole.backend, Path(buckets.local_checkpoint(as_given(whole.path), emit)))
    else:
        word = shlex.quote(f"{flag}={as_given(whole.path)}")
        hint = f"to go on from step {whole.step}, the last whole one, run the same command with {word}"
    raise UserError(f"the run's newest save {damage.cause}", newest.path, hint=hint)


def names(given: str, save: Path) -> bool:
    """Whether a flag's value stands for this checkpoint."""
    if buckets.is_url(given):
        return given.rstrip("/") in (as_given(save), as_given(save.parent))
    try:
        return open_checkpoint(given).path.resolve() == save.resolve()
    except UserError:
        return False


def take_over(folder: Path, step: int | None, emit: events.Emit) -> None:
    """Ready a claimed folder for the saves after `step`, if there will be any. This comes before `job.json`."""
    for each in (folder, folder / BEST_FOLDER):
        if each.is_dir():
            checkpoints.record(each, [save.path for save in own_saves(each, folder)])
    for save in checkpoints.own(folder):
        if step is not None and save.step > step:  # only a damaged one is passed over
            aside = folder / f"model.ckpt-{save.step}.damaged-{secrets.token_hex(2)}"
            checkpoints.move(save, aside)
            emit(
                events.Note(f"moved the damaged save of step {save.step} to {as_given(aside)}", warning=True)
            )


def own_saves(folder: Path, run: Path | None = None) -> list[Stored]:
    """Those in the ledger. Where a run has none, its saves must prove to be ferry's."""
    saved = folders.saved_job(run or folder)
    if saved is None or (folder / checkpoints.LEDGER).exists():
        return checkpoints.own(folder)
    logged = {line["step"] for line in read_metrics(folder)}

    def is_ours(save: Stored) -> bool:
        if save.backend == "jax":
            return True
        if saved.kind != "gpt2":  # its bundles are just like an Estimator's
            return save.step in logged
        try:
            return "ferry/format" in open_checkpoint(save.path)
        except UserError:
            return False

    return list(filter(is_ours, checkpoints.stored(folder)))


def _damage(path: Path) -> UserError | None:
    try:
        for _ in open_checkpoint(path).values():
            pass
    except UserError as error:
        return error
    return None

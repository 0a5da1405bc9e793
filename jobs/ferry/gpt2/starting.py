"""Decide what a run starts from, and check that it fits, from names and shapes alone."""

from __future__ import annotations

import dataclasses
import secrets
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ferry.run import runs
from ferry.weights import models
from ferry_convert import Checkpoint, find_checkpoint, open_checkpoint
from ferry_convert.inventory import classify, some
from ferry_core import checkpoints, events, textfiles
from ferry_core.errors import UserError
from ferry_core.gpt2 import start as starts
from ferry_core.gpt2.hparams import STOCK, Hparams
from ferry_core.gpt2.job import Job, Model
from ferry_core.gpt2.start import Position, Start

SIZES = ("n_ctx", "n_embd", "n_head", "n_layer")


@dataclass(frozen=True)
class Source:
    hparams: Hparams
    start: Start
    vocabulary: Path | None  # a folder with encoder.json and vocab.bpe


def origin(model: Model) -> str:
    """How the flags say that a new run should start."""
    return "--fresh_model" if model.fresh_model else f"--restore_from={model.restore_from}"


def resolve(job: Job, folder: Path | None, emit: events.Emit) -> Source:
    """The start of the run in `folder`; without one, of a job that leaves no run."""
    model = job.model
    own = checkpoints.stored(folder) if folder else []
    if folder and own:
        _check_means_to_resume(model, folder, own[-1])
        path: Path | None = own[-1].path
    elif model.fresh_model:
        path = None
    elif model.restore_from in ("latest", "fresh"):
        path = find_checkpoint(folder) if folder and model.restore_from == "latest" else None
    else:
        path = Path(model.restore_from).expanduser()

    if model.fresh_model and not own:
        stated = models.stated_config(model.model_name, "gpt2", emit).config
        assert isinstance(stated, Hparams)
        hparams = _resized(stated, model)
        emit(events.Note("Starting from random weights"))
        return Source(
            hparams, Start(position=_seeded(Position(), job, False)), _vocabulary((), model, hparams, emit)
        )

    checkpoint = open_checkpoint(path or models.gpt2_folder(model.model_name, emit))
    hparams = _sizes(checkpoint, model, bool(own), emit)
    base = _check_weights(checkpoint, hparams, model, emit)
    stored = Position.read(checkpoint) if path else None
    position = stored or Position(counter=_old_counter(checkpoint) if path else 1)
    with_optimizer = path is not None and starts.has_optimizer(checkpoint.shapes, job, hparams)
    emit(
        events.Note(
            f"{'Resuming' if own else 'Starting'} from {checkpoint.path}"
            + (f", step {stored.step}" if stored else "")
        )
    )
    if path and not with_optimizer and job.optimizer.optimizer != "sgd":
        emit(
            events.Note(
                f"it holds no state for --optimizer={job.optimizer.optimizer}, which starts from zero",
                warning=True,
            )
        )
    start = Start(
        checkpoint.path, base, with_optimizer, _seeded(position, job, stored is not None), bool(own)
    )
    return Source(hparams, start, _vocabulary(checkpoint.folders, model, hparams, emit))


def _check_means_to_resume(model: Model, folder: Path, latest: checkpoints.Stored) -> None:
    """The command that began a run also resumes it. One that asks for another start would bury it."""
    saved = runs.saved_job(folder)
    if origin(model) in ("--restore_from=latest", saved and saved.origin):
        return
    names_a_path = not model.fresh_model and model.restore_from != "fresh"
    if (
        names_a_path
        and open_checkpoint(Path(model.restore_from).expanduser()).path.resolve() == latest.path.resolve()
    ):
        return
    raise UserError(
        f"already holds a run at step {latest.step}, and {origin(model)} would start another",
        folder,
        hint="leave that flag out to resume, or choose another --run_name",
    )


def _resized(hparams: Hparams, model: Model) -> Hparams:
    return dataclasses.replace(
        hparams, **{size: getattr(model, size) for size in SIZES if getattr(model, size) >= 0}
    )


def _sizes(checkpoint: Checkpoint, model: Model, resuming: bool, emit: events.Emit) -> Hparams:
    inventory = classify(checkpoint)
    if inventory.family != "gpt2":
        raise UserError(
            f"is not a GPT-2 checkpoint: it holds {some(checkpoint) or 'nothing'}", checkpoint.path
        )
    if inventory.config is None or inventory.missing or "stock" in (inventory.heads_from or ""):
        inventory = classify(checkpoint, model=models.stated_config(model.model_name, "gpt2", emit))
    if inventory.config is None and model.n_head > 0:
        # With --n_embd the flag's heads divide the new width, which need not be the checkpoint's.
        inventory = classify(checkpoint, n_head=model.n_head if model.n_embd < 0 else 1)
    stated = inventory.config or inventory.require_config()
    assert isinstance(stated, Hparams)
    hparams = _resized(stated, model)
    changes = [
        f"--{size}={getattr(hparams, size)} for {getattr(stated, size)}"
        for size in SIZES
        if getattr(hparams, size) != getattr(stated, size)
    ]
    if changes and resuming:
        hint = "to change the model, start another --run_name with --restore_from"
        raise UserError(
            f"a run keeps its size, and the flags ask for {some(changes)}", checkpoint.path, hint=hint
        )
    if changes:
        emit(events.Note(f"the model differs from its checkpoint: {some(changes)}", warning=True))
    return hparams


def _check_weights(checkpoint: Checkpoint, hparams: Hparams, model: Model, emit: events.Emit) -> Path | None:
    """Refuse weights that are absent or misshapen. Returns the checkpoint that fills the gaps, if one must."""
    wanted, shapes, base = hparams.weight_shapes(), checkpoint.shapes, None
    if model.fill_missing and (gaps := [name for name in wanted if name not in shapes]):
        base = open_checkpoint(models.gpt2_folder(model.model_name, emit))
        shapes = {**base.shapes, **shapes}
        emit(events.Note(f"taken from {base.path}: {some(gaps)}", warning=True))
    if missing := [name for name in wanted if name not in shapes]:
        hint = None if model.fill_missing else "--fill_missing takes them from --model_name"
        raise UserError(f"lacks the weights {some(missing)}", checkpoint.path, hint=hint)
    misfits = [
        f"{name} is {list(shapes[name])}, not {list(shape)}"
        for name, shape in wanted.items()
        if shapes[name] != shape
    ]
    if misfits and not model.truncate_weights:
        raise UserError(
            some(misfits, limit=2), checkpoint.path, hint="--truncate_weights cuts or repeats weights to fit"
        )
    return None if base is None else base.path


def _old_counter(checkpoint: Checkpoint) -> int:
    """The old trainers kept their count in a file of its own, and resumed from one more."""
    path = checkpoint.path.parent / "counter"
    text = textfiles.read_text(path).strip() if path.is_file() else "0"
    if not text.isdecimal() or len(text) > 9:
        raise UserError(f"should hold the run's count of examples, and holds {text[:20]!r}", path)
    return int(text) + 1


def _seeded(position: Position, job: Job, has_seed: bool) -> Position:
    """A run keeps its seed and its place in the data, unless --seed names another."""
    if has_seed and job.data.seed in (-1, position.seed):
        return position
    seed = job.data.seed if job.data.seed >= 0 else secrets.randbelow(2**31)
    return dataclasses.replace(position, seed=seed, data=np.zeros(0, np.int64))


def _vocabulary(beside: tuple[Path, ...], model: Model, hparams: Hparams, emit: events.Emit) -> Path | None:
    """The checkpoint's own, or else that of --model_name if the model has room for it."""
    local = models.local_folder(model.model_name)
    for folder in (*beside, *filter(None, [local])):
        if (found := models.find_vocabulary(folder.absolute(), "gpt2")) and len(found) <= hparams.n_vocab:
            return models.gpt2_vocabulary(folder.absolute())
    if local or (model.model_name in STOCK and hparams.n_vocab < STOCK[model.model_name].n_vocab):
        return None
    return models.gpt2_vocabulary(model.model_name, emit)

"""Which weights a job starts from, checked from names and shapes alone: to train, to sample or to score."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ferry import backends
from ferry.gpt2 import presets
from ferry.gpt2.inference_options import Runtime, Weights
from ferry.runs import buckets, folders, hosts, resuming
from ferry.weights import edits, models
from ferry_convert import Checkpoint, find_checkpoint, open_model, vocabulary
from ferry_convert.inventory import classify
from ferry_core import checkpoints, events, options
from ferry_core.checkpoints import BEST_FOLDER
from ferry_core.errors import UserError, as_given, some
from ferry_core.gpt2.hparams import STOCK, Hparams
from ferry_core.gpt2.job import Job, Model
from ferry_core.gpt2.member import Member
from ferry_core.gpt2.plan import Position, Start, has_optimizer, load_start
from ferry_core.hardware import Placement, precision_for
from ferry_tokenize.bpe import Bpe

SIZES = ("n_ctx", "n_embd", "n_head", "n_layer")


@dataclass(frozen=True)
class Source:
    hparams: Hparams
    start: Start
    vocabulary: Path | None  # a folder with encoder.json and vocab.bpe
    model_name: str  # as this machine knows it


def origin(model: Model) -> str:
    """How the flags say that a new run should start."""
    return "--fresh_model" if model.fresh_model else f"--restore_from={model.restore_from}"


def resolve(job: Job, folder: Path | None, emit: events.Emit) -> Source:
    """The start of the run in `folder`; without one, of a job that leaves no run."""
    model = job.model
    own = resuming.resume_point(folder, "--restore_from", _named(model), True, emit) if folder else None
    path = _checkpoint(model, folder, own, emit)
    # A run that resumes does not copy the weights that it began from.
    needs_weights = not (path or model.fresh_model) or model.fill_missing
    model = dataclasses.replace(model, model_name=buckets.local_model(model.model_name, emit, needs_weights))

    if model.fresh_model and not own:
        stated = models.stated_config(model.model_name, "gpt2", emit).config
        assert isinstance(stated, Hparams)
        hparams, start = resized(stated, model), Start(position=_seeded(Position(), job.data.seed, False))
        emit(events.Note("Starting from random weights"))
        return Source(hparams, start, _vocabulary((), model, hparams, emit), model.model_name)

    checkpoint = open_model(path or models.gpt2_folder(model.model_name, emit), emit)
    hparams = _sizes(checkpoint, model, bool(own), emit)
    base = _check_weights(checkpoint, hparams, model, emit)
    stored = Position.read(checkpoint) if path else None
    # In an Estimator's folder the steps go on from its last save, which new ones must not run into.
    position = stored or Position(own.step if own else 0, counter=_old_counter(checkpoint) if path else 1)
    with_optimizer = path is not None and has_optimizer(checkpoint.shapes, job, hparams)
    step = f", step {position.step}" if stored or own else ""
    emit(events.Note(f"{'Resuming' if own else 'Starting'} from {as_given(checkpoint.path)}{step}"))
    if path and not with_optimizer and job.optimizer.optimizer != "sgd":
        text = f"it holds no state for --optimizer={job.optimizer.optimizer}, which starts from zero"
        emit(events.Note(text, warning=True))
    start = Start(
        checkpoint.path, base, with_optimizer, _seeded(position, job.data.seed, bool(stored)), bool(own)
    )
    return Source(hparams, start, _vocabulary(checkpoint.folders, model, hparams, emit), model.model_name)


def require_stock(start: Start, emit: events.Emit) -> None:
    """Refuse the weights of an edited GPT-2."""
    if start.checkpoint:
        checkpoint = open_model(start.checkpoint)
        edits.require_stock(checkpoint, classify(checkpoint), emit)


@contextlib.contextmanager
def readable_start(start: Start, backend: str) -> Iterator[Start]:
    """`start`, with its checkpoints in a format that the back end reads."""
    with contextlib.ExitStack() as stack:
        checkpoint, base = (
            path and stack.enter_context(backends.readable_by(backend, open_model(path)))
            for path in (start.checkpoint, start.base)
        )
        yield dataclasses.replace(start, checkpoint=checkpoint, base=base)


def _named(model: Model) -> str | None:
    return None if model.fresh_model or model.restore_from in ("latest", "fresh") else model.restore_from


def _checkpoint(
    model: Model, folder: Path | None, own: checkpoints.Stored | None, emit: events.Emit
) -> Path | None:
    """The command that began a run also resumes it. One that asks for another start would bury it."""
    held, named = own.path if own else folder and find_checkpoint(folder), _named(model)
    saved = folders.saved_job(folder) if folder and own else None
    if held and (
        origin(model) in ("--restore_from=latest", saved and saved.origin)
        or (named and resuming.names(named, held))
    ):
        return held
    path = Path(buckets.local_checkpoint(named, emit)).expanduser() if named else None
    # An old trainer's folder may go on from any of its own saves.
    if held and (own or not path or open_model(path).path.parent.resolve() != held.parent.resolve()):
        at = f"at step {own.step}" if own else f"in {held.name}"
        raise UserError(
            f"already holds a run {at}, and {origin(model)} would start another",
            folder,
            hint="leave that flag out to resume, or choose another --run_name",
        )
    return path


def resized(hparams: Hparams, model: Model) -> Hparams:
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
    hparams = resized(stated, model)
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
        base = open_model(models.gpt2_folder(model.model_name, emit))
        shapes = {**base.shapes, **shapes}
        emit(events.Note(f"taken from {as_given(base.path)}: {some(gaps)}", warning=True))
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
    return (folders.read_counter(checkpoint.path.parent) or 0) + 1


def _seeded(position: Position, asked: int, has_seed: bool) -> Position:
    """A run keeps its seed and its place in the data, unless --seed names another."""
    if has_seed and asked in (-1, position.seed):
        return position
    seed = asked if asked >= 0 else secrets.randbelow(2**31)
    return dataclasses.replace(position, seed=seed, data=np.zeros(0, np.int64))


def foreign_vocabulary(start: Start, model_name: str) -> vocabulary.Foreign | None:
    """The model's own vocabulary, if that is why the job has none."""
    beside = open_model(start.checkpoint).folders if start.checkpoint else ()
    return vocabulary.foreign([*beside, *filter(None, [models.local_folder(model_name)])], "gpt2")


def _vocabulary(beside: tuple[Path, ...], model: Model, hparams: Hparams, emit: events.Emit) -> Path | None:
    """The checkpoint's own, or else that of --model_name if the model has room for it."""
    local = models.local_folder(model.model_name)
    for folder in (*beside, *filter(None, [local])):
        found = vocabulary.own([folder], "gpt2", emit)
        if isinstance(found, vocabulary.Foreign):
            text = f"ferry cannot use the model's own vocabulary ({found}), and takes no other in its place"
            emit(events.Note(f"{text}: only token ids go in and come out", warning=True))
            return None
        if found and len(found) <= hparams.n_vocab:
            return models.gpt2_vocabulary(folder.absolute())
        if found:
            sizes = f"it has {len(found):,} tokens, and the model {hparams.n_vocab:,}"
            emit(events.Note(f"the vocabulary in {as_given(folder)} is not used: {sizes}", warning=True))
    if local or (model.model_name in STOCK and hparams.n_vocab < STOCK[model.model_name].n_vocab):
        return None
    return models.gpt2_vocabulary(model.model_name, emit)


# The old trainers' saves: nshepperd's and the swarm's, then jax-nanoGPT's.
_OLD_SAVES = ("model-*.index", "model-*.hdf5", "*[0-9]/weights.msgpack")
_STEP_IN_NAME = re.compile(r"(\d+)(?:\.index|\.hdf5|/weights\.msgpack)$")


@dataclass(frozen=True)
class Trained:
    """A checked checkpoint, not yet loaded."""

    backend: str
    job: Job
    source: Source
    context: int  # positions that were trained: a run from random weights may have left the rest untouched
    host: hosts.Host

    def tokenizer(self) -> Bpe:
        if self.source.vocabulary is None:
            if foreign := foreign_vocabulary(self.source.start, self.source.model_name):
                raise foreign.refusal()
            hint = "give --model_name a folder with its encoder.json and vocab.bpe"
            raise UserError("has no vocabulary beside it", self.source.start.checkpoint, hint=hint)
        return Bpe.load(self.source.vocabulary)


def find(weights: Weights, runtime: Runtime, emit: events.Emit) -> Trained:
    folder = _run_folder(weights, emit)
    if folder is None and weights.checkpoint_step is not None:
        raise UserError("--checkpoint_step needs a run's folder", hint="give --run_name or --config")
    saved = folders.saved_job(folder, "gpt2") if folder else None
    backend, announcement = folders.choose_backend(runtime.backend, saved, names_tf1=False)
    if backend == "tf1" and runtime.platform not in (None, "cpu"):
        raise UserError(
            f"TF1 runs on the CPU here, not on --platform={runtime.platform}", hint="use --backend=jax"
        )
    emit(announcement)
    host = hosts.join(backend, Placement(platform=runtime.platform, pod=runtime.pod), None)
    checkpoint = _checkpoint_in(folder, weights.checkpoint_step) if folder else weights.restore_from
    flags = {
        "model_name": _model_name(weights),
        "restore_from": checkpoint or "fresh",
        "n_head": weights.n_head,
        "dtype": runtime.dtype,
        "platform": runtime.platform,
        "precision": precision_for(runtime.precision, runtime.dtype),
        "batch_size": host.rows_for_all_devices(runtime.platform),  # it only chooses the devices
        "optimizer": "sgd",  # it has no state to hold
    }
    job = options.build(Job, flags)
    source = resolve(job, None, emit)
    require_stock(source.start, emit)
    window = saved.flags.get("sample_ctx", -1) if saved and saved.origin == "--fresh_model" else -1
    context = window if isinstance(window, int) and window > 0 else source.hparams.n_ctx
    return Trained(backend, job, source, context, host)


@contextlib.contextmanager
def loaded(trained: Trained, emit: events.Emit) -> Iterator[Member]:
    job, hparams = trained.job, trained.source.hparams
    with backends.start(trained.backend, emit) as backend:
        member = backend.create("gpt2.member:Member", job, hparams)
        emit(events.Note(f"Running on {member.describe()}"))
        with readable_start(trained.source.start, trained.backend) as start:
            backend.call(load_start, member, start, job, hparams)
        yield member


def _model_name(weights: Weights) -> str:
    if weights.models_dir is None:
        return weights.model_name
    folder = Path(os.path.expandvars(weights.models_dir)).expanduser().absolute() / weights.model_name
    if not folder.is_dir():
        raise UserError("there is no such model", folder, hint="`ferry download` fetches one")
    return str(folder)


def _run_folder(weights: Weights, emit: events.Emit) -> Path | None:
    run = weights.run_name
    if run is None and (weights.config is not None or weights.restore_from == "latest"):
        run = Job.run_name if weights.config is None else presets.read(weights.config)["run_name"]
    if run is not None:
        return presets.run_folder(buckets.local_checkpoint(run, emit, weights.checkpoint_step))
    given = weights.restore_from and buckets.local_checkpoint(
        weights.restore_from, emit, weights.checkpoint_step
    )
    return Path(given).expanduser() if given and Path(given).expanduser().is_dir() else None


def _checkpoint_in(folder: Path, step: int | None) -> Path:
    if not folder.is_dir():
        raise UserError("there is no such run", folder)
    found = find_checkpoint(folder) if step is None else _by_step(folder).get(step)
    if found:
        return found
    if steps := sorted(_by_step(folder)):
        kept = ", ".join(map(str, steps[-20:]))
        raise UserError(f"has no checkpoint of step {step}", folder, hint=f"it has {kept}")
    raise UserError("holds no checkpoint" + ("" if step is None else " with a step in its name"), folder)


def _by_step(folder: Path) -> dict[int, Path]:
    old = (path for pattern in _OLD_SAVES for path in folder.glob(pattern))
    steps = {int(match[1]): path for path in old if (match := _STEP_IN_NAME.search(path.as_posix()))}
    own = checkpoints.stored(folder / BEST_FOLDER) + checkpoints.stored(folder)
    return steps | {each.step: each.path for each in own}

"""From a checked job to a plan: every input found, read and checked, and no model loaded."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from ferry import backends
from ferry.data import datasets
from ferry.gpt2 import starting
from ferry.weights import models
from ferry_convert import open_checkpoint
from ferry_core import events, options, textfiles
from ferry_core.errors import UserError
from ferry_core.gpt2.batches import Corpus, open_fixed
from ferry_core.gpt2.hparams import Hparams
from ferry_core.gpt2.job import Job
from ferry_core.gpt2.plan import Plan, batch_shape
from ferry_core.gpt2.start import Start


def prepare(job: Job, folder: Path | None, emit: events.Emit) -> tuple[Plan, Path | None]:
    """The plan for the run in `folder`, and its vocabulary. Nothing is written there."""
    if not (job.data.dataset or job.data.batches):
        raise UserError("--dataset is required")
    source = starting.resolve(job, folder, emit)
    hparams = source.hparams
    job = with_models_settings(job, emit)
    job = options.override(job, seed=source.start.position.seed)
    if job.data.batches:
        job = _fitted_to_batches(job, Path(job.data.batches), hparams)
    if job.data.sample_ctx > hparams.n_ctx:
        raise UserError(f"--sample_ctx {job.data.sample_ctx} is more than the model's n_ctx, {hparams.n_ctx}")
    if job.samples.sample_length >= hparams.n_ctx and job.samples.sample_every > 0:
        if job.samples.sample_length > hparams.n_ctx and job.config is None:
            raise UserError(
                f"--sample_length {job.samples.sample_length} is more than the model's n_ctx, {hparams.n_ctx}"
            )
        job = options.override(job, sample_length=-1)

    def token_files(dataset: str) -> tuple[Path, ...]:
        paths = datasets.prepare(
            dataset,
            source.vocabulary,
            n_vocab=hparams.n_vocab,
            combine=job.data.combine,
            encoding=job.data.encoding,
            emit=emit,
        )
        Corpus.open(paths).check_holds(batch_shape(job, hparams).span, dataset)
        return paths

    train_files = token_files(job.data.dataset) if job.data.dataset else ()
    val_files: tuple[Path, ...] = ()
    if job.validation.val_every:
        val_files = token_files(job.validation.val_dataset) if job.validation.val_dataset else train_files
        if not val_files:
            raise UserError("--val_every with --batches needs --val_dataset")
    return Plan(job, hparams, source.start, folder or Path(), train_files, val_files), source.vocabulary


@contextlib.contextmanager
def readable_start(start: Start, backend: str) -> Iterator[Start]:
    """`start`, with its checkpoints in a format that the back end reads."""
    with contextlib.ExitStack() as stack:
        checkpoint, base = (
            path and stack.enter_context(backends.readable_by(backend, open_checkpoint(path)))
            for path in (start.checkpoint, start.base)
        )
        yield dataclasses.replace(start, checkpoint=checkpoint, base=base)


def with_models_settings(job: Job, emit: events.Emit) -> Job:
    """What the original took from the model's name and from `hparams.json`, there without a word."""
    settings: dict[str, object] = {}
    if job.model.model_name == "345M":
        settings["memory_saving_gradients"] = True
        if job.optimizer.optimizer == "adam":
            settings["only_train_transformer_layers"] = True
    folder = models.local_folder(job.model.model_name)
    if folder and (folder / "hparams.json").is_file():
        stated = textfiles.read_json(folder / "hparams.json")
        unset = [
            name for name in ("attn_dropout", "res_dropout") if getattr(job.regularization, name) is None
        ]
        settings |= {name: stated[name] for name in unset if name in stated}
    if settings:
        emit(
            events.Note(
                f"As in the original, {job.model.model_name} implies {' '.join(options.to_words(settings))}"
            )
        )
    return options.override(job, **settings)


def _fitted_to_batches(job: Job, path: Path, hparams: Hparams) -> Job:
    """The file gives the batch size, the window and the last step, where flags do not."""
    batches = open_fixed(path)
    steps, rows, length = batches.shape
    accumulated, shifted = job.optimizer.accumulate_gradients, job.data.shifted_targets
    if rows % accumulated or job.data.batch_size not in (1, rows // accumulated):
        wanted = f"--batch_size {job.data.batch_size} times --accumulate_gradients {accumulated}"
        raise UserError(f"has {rows} rows for each step, not {wanted}", path)
    context = length - shifted if job.data.sample_ctx < 0 else job.data.sample_ctx
    if context > min(length - shifted, hparams.n_ctx):
        limits = f"its rows hold {length} and the model's n_ctx is {hparams.n_ctx}"
        raise UserError(
            f"cannot give windows of {context + shifted} tokens: {limits}", path, hint="set --sample_ctx"
        )
    if (job.steps or 0) > steps:
        raise UserError(f"holds {steps} batches, too few for --steps {job.steps}", path)
    if outside := [int(id) for id in (batches.min(), batches.max()) if not 0 <= id < hparams.n_vocab]:
        raise UserError(
            f"holds the id {outside[0]}, outside the model's vocabulary of {hparams.n_vocab}", path
        )
    last = steps if job.steps is None else job.steps
    return options.override(job, batch_size=rows // accumulated, sample_ctx=context, steps=last)

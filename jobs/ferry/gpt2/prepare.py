"""From a checked job to a plan: every input found, read and checked, and no model loaded."""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace
from pathlib import Path

from ferry.data import datasets
from ferry.gpt2 import start
from ferry.runs import buckets, folders
from ferry.runs.hosts import Host
from ferry.runs.recording import read_metrics
from ferry.weights import models
from ferry_core import checkpoints, events, options, textfiles
from ferry_core.checkpoints import BEST_FILE, BEST_FOLDER
from ferry_core.errors import UserError, as_given
from ferry_core.gpt2.batches import Corpus, open_fixed
from ferry_core.gpt2.hparams import Hparams
from ferry_core.gpt2.job import Data, Job, Regularization, Samples
from ferry_core.gpt2.plan import Plan, Position, batch_shape
from ferry_core.hardware import precision_for


def prepare(
    job: Job, folder: Path | None, emit: events.Emit, host: Host = Host()
) -> tuple[Plan, Path | None]:
    """The plan for the run in `folder`, and its vocabulary. Nothing is written there."""
    if not (job.data.dataset or job.data.batches):
        raise UserError("--dataset is required")
    source = start.resolve(job, folder, emit)
    hparams = source.hparams
    position = replace(source.start.position, seed=host.first_hosts(source.start.position.seed))
    saved = folders.resumed_job(folder, "gpt2") if folder else None
    position = _with_rate_settled(position, job.schedule.learning_rate, saved, emit)
    batches = Path(buckets.local_dataset(job.data.batches, emit)) if job.data.batches else None
    data, steps = _fitted_to_batches(job, batches, hparams) if batches else (job.data, job.steps)
    if data.sample_ctx > hparams.n_ctx:
        raise UserError(f"--sample_ctx {data.sample_ctx} is more than the model's n_ctx, {hparams.n_ctx}")
    continued = source.start.checkpoint.parent if source.start.checkpoint and position.step else None
    masks = job.tf1.dropout_masks or folders.dropout_masks(folder if source.start.resumed else continued)
    settled = replace(
        job if saved else with_models_settings(job, source.model_name, emit),
        data=replace(data, seed=position.seed),
        steps=steps,
        tf1=replace(job.tf1, dropout_masks=masks),
        samples=_fitted_samples(job, hparams),
        placement=replace(job.placement, precision=precision_for(job.placement.precision, job.model.dtype)),
    )

    def token_files(dataset: str) -> tuple[Path, ...]:
        paths = datasets.prepare(
            buckets.local_dataset(dataset, emit),
            source.vocabulary,
            n_vocab=hparams.n_vocab,
            combine=data.combine,
            encoding=data.encoding,
            emit=emit,
        )
        Corpus.open(paths).check_holds(batch_shape(settled, hparams).span, dataset)
        return paths

    train_files = token_files(data.dataset) if data.dataset else ()
    val_files: tuple[Path, ...] = ()
    if job.validation.val_every:
        val_files = token_files(job.validation.val_dataset) if job.validation.val_dataset else train_files
        if not val_files:
            raise UserError("--val_every with --batches needs --val_dataset")
    plan = Plan(
        job=settled,
        hparams=hparams,
        start=replace(source.start, position=position),
        folder=folder or Path(),
        train_files=train_files,
        val_files=val_files,
        batches=batches,
        best_loss=_best_loss(folder, emit) if folder and job.saving.keep_best else math.inf,
        hosts=host.count,
        is_writer=host.is_first,
    )
    return plan, source.vocabulary


def with_models_settings(job: Job, local_name: str, emit: events.Emit) -> Job:
    """What the original took from the model's name and from `hparams.json`, there without a word."""
    switches = {"memory_saving_gradients": True} if job.model.model_name == "345M" else {}
    if switches and job.optimizer.optimizer == "adam":
        switches["only_train_transformer_layers"] = True
    folder = models.local_folder(local_name)
    stated = (
        textfiles.read_json(folder / "hparams.json") if folder and (folder / "hparams.json").is_file() else {}
    )
    given = options.flatten(job.regularization)
    rates = {
        name: stated[name]
        for name in ("attn_dropout", "res_dropout")
        if given[name] is None and name in stated
    }
    if words := " ".join(options.to_words(switches | rates)):
        emit(events.Note(f"As in the original, {job.model.model_name} implies {words}"))
    optimizer = replace(job.optimizer, **switches)  # type: ignore[arg-type]
    return replace(job, optimizer=optimizer, regularization=options.build(Regularization, given | rates))


def _with_rate_settled(
    position: Position, rate: float, saved: folders.SavedJob | None, emit: events.Emit
) -> Position:
    """What a swarm's commands did to the rate holds until --learning_rate names another."""
    scaled = position.scaled_rate or (saved.flags.get("learning_rate") if saved else None)
    if position.rate_scale == 1 or scaled not in (None, rate):
        return replace(position, rate_scale=1.0)
    emit(events.Note(f"Commands to the swarm have set the learning rate to {rate * position.rate_scale:.4g}"))
    return position


def _fitted_samples(job: Job, hparams: Hparams) -> Samples:
    length = job.samples.sample_length
    if length < hparams.n_ctx or job.samples.sample_every <= 0:
        return job.samples
    if length > hparams.n_ctx and job.config is None:
        raise UserError(f"--sample_length {length} is more than the model's n_ctx, {hparams.n_ctx}")
    return replace(job.samples, sample_length=-1)


def _best_loss(folder: Path, emit: events.Emit) -> float:
    """That of the save under `best/`. The metrics hold it too, should its own record be damaged."""
    record, saves = folder / BEST_FOLDER / BEST_FILE, checkpoints.stored(folder / BEST_FOLDER)
    with contextlib.suppress(UserError, KeyError, TypeError, ValueError):
        return float(textfiles.read_json(record)["val_loss"])
    logged = [
        line.get("val_loss") for line in read_metrics(folder) if saves and line["step"] == saves[-1].step
    ]
    loss = next((each for each in logged if isinstance(each, float)), math.inf)
    if record.exists():
        then = (
            f"the metrics give a best loss of {loss:.4f}"
            if loss < math.inf
            else "the next validation counts as the best"
        )
        emit(events.Note(f"{as_given(record)} is damaged; {then}", warning=True))
    return loss


def _fitted_to_batches(job: Job, path: Path, hparams: Hparams) -> tuple[Data, int]:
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
    return replace(job.data, batch_size=rows // accumulated, sample_ctx=context), last

"""The whole job: check the flags, claim the folder, say what will happen, and hand over to the rounds."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ferry import backends
from ferry.runs import buckets, folders, hosts, resuming
from ferry.runs.recording import METRICS_FILE, recording
from ferry.swag import checks
from ferry.swag.destination import Destination
from ferry.swag.prepare import Prepared, prepare
from ferry.swag.rounds import Rounds, SwagResult
from ferry_convert import open_model
from ferry_core import checkpoints, events, files, options
from ferry_core.errors import JobFailed, UserError, as_given
from ferry_core.swag.config import HEAD_WEIGHTS
from ferry_core.swag.job import SwagJob
from ferry_core.swag.plan import ACCURACIES_FILE, PREDICTIONS_FILE, Plan, Start, WorkerLost

UNTRAINED = (
    "THE HEAD IS UNTRAINED, so these scores are no better than chance. "
    "Add --do_train, or name a fine-tuned run with --output_dir or --init_checkpoint."
)


def run_swag(*, on_event: events.Emit = events.ignore, **flags: Any) -> SwagResult:
    """Do what `ferry swag run` does, with its flags as keywords."""
    return run(options.build(SwagJob, flags), on_event)


def run(job: SwagJob, emit: events.Emit = events.ignore) -> SwagResult:
    actions = job.actions
    if not actions.output_dir:
        raise UserError("--output_dir is required")
    if not (actions.do_train or actions.predict_val or actions.predict_test):
        raise UserError("there is nothing to do", hint="give --do_train, --predict_val or --predict_test")
    # A TF1 worker reads and writes its bucket itself. Any other run in a bucket is mirrored there.
    worker = job.machine.backend != "jax" and (job.machine.backend or job.tpu.master or job.tpu.tpu_name)
    if worker or not buckets.is_url(actions.output_dir):
        return _run_in(Destination.named(actions.output_dir), job, emit)
    host = hosts.join("jax", job.placement, job.machine.max_cores)
    with buckets.working_folder(actions.output_dir, host, emit) as (folder, mirroring):
        result = _run_in(Destination(folder), job, mirroring)
    return dataclasses.replace(result, files=tuple(map(as_given, result.files)))


def _run_in(place: Destination, job: SwagJob, emit: events.Emit) -> SwagResult:
    actions = job.actions
    saved = folders.saved_job(place.folder, "swag")
    name, announcement = folders.choose_backend(job.machine.backend, saved, job.tpu.is_named)
    emit(announcement)
    checks.check_backend(job, name, str(actions.output_dir), emit)
    host = hosts.join(name, job.placement, job.machine.max_cores)
    for output in (ACCURACIES_FILE, PREDICTIONS_FILE, METRICS_FILE):
        files.check_not_an_input(place.folder / output, [job.data.input_data])
    saves = checkpoints.stored(place.folder)
    prepared = prepare(job, place.folder, emit)

    listener = _Relay(emit)
    with backends.start(name, listener, cloud=bool(place.bucket)) as backend:
        # Before the folder is made, so that a missing device leaves nothing behind.
        emit(
            events.Note(f"devices: {backend.call(backend.find('swag.trainer:find_devices'), prepared.plan)}")
        )
        with folders.claim(place.folder) if host.is_first else contextlib.nullcontext():
            host.check_shared(place.folder)
            if checkpoints.stored(place.folder) != saves:
                raise UserError(
                    "another process saved here while the inputs were read", place.folder, hint="run again"
                )
            start, origin = _confirm_start(prepared, place, backend)
            prepared = _with_masks_settled(prepared, place.folder if start.step else None)
            _announce(prepared.plan, start, origin, emit)
            if host.is_first:
                if not place.bucket:
                    resuming.take_over(place.folder, start.step if actions.do_train else None, emit)
                _remember(prepared, name, place.folder, saved if start.step else None, origin, emit)
                prepared.write_model_files(place.folder)
            with contextlib.ExitStack() as stack:
                readable = stack.enter_context(_readable(start, name))
                if actions.do_train and host.is_first:
                    listener.emit = stack.enter_context(recording(place.folder, start.step, emit)).emit
                rounds = Rounds(dataclasses.replace(prepared, start=readable), place, host, backend, listener)
                result = rounds.finish()
            place.copy_up(backend)
    return result


class _Relay(events.Relay):
    """Also ends the job for a lost worker, which the Estimator would wait for without end."""

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, WorkerLost):
            raise JobFailed(f"{event.cause}; once it is back, the same command goes on from the last save")
        self.emit(event)


def _remember(
    prepared: Prepared,
    backend: str,
    folder: Path,
    resumed: folders.SavedJob | None,
    origin: str,
    emit: events.Emit,
) -> None:
    """Write `job.json`. Scoring a trained run leaves the record of its training alone."""
    job = prepared.plan.job
    flags = {**options.flatten(job), "backend": backend, "shards": job.shards, "precision": job.precision}
    folders.note_inputs(folder, job.model.model_name, prepared.digests, resumed, emit)
    if resumed:
        checks.note_changes(job, resumed.flags, emit)
    if job.actions.do_train or not resumed:
        folders.save_job(
            folder, folders.SavedJob("swag", backend, flags, resumed.origin if resumed else origin)
        )


def _with_masks_settled(prepared: Prepared, resumed: Path | None) -> Prepared:
    job = prepared.plan.job
    job = options.override(job, dropout_masks=job.training.dropout_masks or folders.dropout_masks(resumed))
    return dataclasses.replace(prepared, plan=dataclasses.replace(prepared.plan, job=job))


def _confirm_start(prepared: Prepared, place: Destination, backend: backends.Backend) -> tuple[Start, str]:
    """The start, now that the run is ours alone and its bucket can be asked, and its name."""
    start = prepared.start
    if place.bucket and (
        newest := backend.call(backend.find("swag.trainer:newest_checkpoint"), place.bucket)
    ):
        records = (ACCURACIES_FILE, METRICS_FILE, folders.INPUTS_FILE, folders.JOB_FILE)
        place.copy_down(backend, [place.folder / name for name in records])
        return Start(None, {}, newest[1]), newest[0]
    return start, as_given(str(start.checkpoint or "random weights"))


def _announce(plan: Plan, start: Start, origin: str, emit: events.Emit) -> None:
    job = plan.job
    if start.step:
        instead = (
            ", and not from --init_checkpoint" if job.model.init_checkpoint not in (None, origin) else ""
        )
        emit(events.Note(f"weights: step {start.step:,} of this run, from {origin}{instead}"))
    else:
        parts = {"head": HEAD_WEIGHTS, "pooler": "bert/pooler/dense/kernel"}
        new = [part for part, name in parts.items() if start.checkpoint and name in start.fresh]
        emit(events.Note(f"weights: {origin}" + (f", with a new {' and '.join(new)}" if new else "")))
    if not job.actions.do_train:
        if HEAD_WEIGHTS in start.fresh:
            emit(events.Note(UNTRAINED, warning=True))
    elif start.step >= plan.steps:
        text = f"nothing to train: the run is at step {start.step:,}, and these flags end at {plan.steps:,}"
        emit(events.Note(f"{text}; raise --num_train_epochs or choose another --output_dir", warning=True))
    else:
        steps = f"{plan.steps:,} steps ({plan.warmup_steps:,} of warm-up)"
        emit(events.Note(f"plan: {steps}, {plan.questions_per_step} questions each, --shards={job.shards}"))


@contextlib.contextmanager
def _readable(start: Start, backend: str) -> Iterator[Start]:
    """`start` in the back end's own format."""
    if start.checkpoint is None:
        yield start
        return
    with backends.readable_by(backend, open_model(start.checkpoint)) as path:
        yield dataclasses.replace(start, checkpoint=path)

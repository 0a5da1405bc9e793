"""The whole job: check the flags, claim the folder, say what will happen, and hand over to the rounds."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ferry import backends
from ferry.runs import buckets, folders, hosts, resuming, settings
from ferry.runs.recording import METRICS_FILE, recording
from ferry.swag.prepare import Prepared, prepare
from ferry.swag.rounds import Destination, Rounds, SwagResult, is_bucket
from ferry_convert import open_model
from ferry_core import checkpoints, events, files, network, options
from ferry_core.errors import JobFailed, UserError, as_given
from ferry_core.hardware import Placement
from ferry_core.swag.config import HEAD_WEIGHTS
from ferry_core.swag.job import Actions, Machine, SwagJob
from ferry_core.swag.plan import ACCURACIES_FILE, PREDICTIONS_FILE, Plan, Start, WorkerLost

UNTRAINED = (
    "THE HEAD IS UNTRAINED, so these scores are no better than chance. "
    "Add --do_train, or name a fine-tuned run with --output_dir or --init_checkpoint."
)

_NODE_FLAGS = ("master", "tpu_name", "tpu_zone", "gcp_project", "iterations_per_loop")
_JAX_FLAGS = ("platform", "precision", "pod", "fsdp")


def run_swag(*, on_event: events.Emit = events.ignore, **flags: Any) -> SwagResult:
    """Do what `ferry swag run` does, with its flags as keywords."""
    flags = options.parse(SwagJob, flags)
    actions, machine = options.split(Actions, flags)[0], options.split(Machine, flags)[0]
    if not actions.output_dir:
        raise UserError("--output_dir is required")
    if not (actions.do_train or actions.predict_val or actions.predict_test):
        raise UserError("there is nothing to do", hint="give --do_train, --predict_val or --predict_test")
    # A TF1 worker reads and writes its bucket itself. Any other run in a bucket is mirrored there.
    worker = machine.backend != "jax" and (machine.backend or flags.get("master") or flags.get("tpu_name"))
    if worker or not buckets.is_url(actions.output_dir):
        return _run_in(Destination.named(actions.output_dir), flags, on_event)
    host = hosts.join("jax", options.split(Placement, flags)[0], machine.max_cores)
    with buckets.working_folder(actions.output_dir, host, on_event) as (folder, mirroring):
        result = _run_in(Destination(folder), flags, mirroring)
    return dataclasses.replace(result, files=tuple(map(as_given, result.files)))


def _run_in(place: Destination, flags: Mapping[str, Any], emit: events.Emit) -> SwagResult:
    saved = folders.saved_job(place.folder, "swag")
    resumed = (
        _job_in_bucket(place.bucket, emit) if place.bucket else folders.resumed_job(place.folder, "swag")
    )
    job = settings.build(SwagJob, flags, resumed, emit)
    actions = job.actions
    name, announcement = folders.choose_backend(job.machine.backend, saved, job.tpu.is_named)
    emit(announcement)
    check_backend(job, name, str(actions.output_dir))
    given = options.changed(job).keys() & flags.keys()
    if unused := [f"--{flag}" for flag in _unused(job, name) if flag in given]:
        emit(events.Note(f"no effect here: {' '.join(unused)}"))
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
                _remember(prepared, name, place.folder, resumed, origin, emit)
                prepared.write_model_files(place.folder)
            with contextlib.ExitStack() as stack:
                readable = stack.enter_context(_readable(start, name))
                if actions.do_train and host.is_first:
                    listener.emit = stack.enter_context(recording(place.folder, start.step, emit)).emit
                rounds = Rounds(dataclasses.replace(prepared, start=readable), place, host, backend, listener)
                result = rounds.finish()
            place.copy_up(backend)
    return result


def _job_in_bucket(bucket: str, emit: events.Emit) -> folders.SavedJob | None:
    """The job of a worker's run that has a save. The bucket decides, since any machine may have written it."""
    with backends.start("tf1", emit, cloud=True) as backend, tempfile.TemporaryDirectory() as folder:
        if not backend.call(backend.find("swag.trainer:newest_checkpoint"), bucket):
            return None
        Destination(Path(folder), bucket).copy_down(backend, [Path(folder, folders.JOB_FILE)])
        return folders.saved_job(Path(folder), "swag")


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
    job = options.override(job, backend=backend, shards=job.shards, precision=job.precision)
    folders.note_inputs(folder, job.model.model_name, prepared.digests, resumed, emit)
    settings.note_changes(job, resumed, emit)
    if job.actions.do_train or not resumed:
        folders.save_job(
            folder,
            folders.SavedJob("swag", backend, options.flatten(job), resumed.origin if resumed else origin),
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


def check_backend(job: SwagJob, backend: str, output_dir: str) -> None:
    """Whether the flags make sense on this back end. Nothing here opens a connection."""
    if backend == "tf1":
        _check_worker(job, output_dir)
    if backend == "tf1" and job.tpu.use_tpu:
        _check_cores(job)


def _unused(job: SwagJob, backend: str) -> list[str]:
    node = job.tpu
    if backend == "jax":
        return ["dropout_masks", *_NODE_FLAGS, *([] if node.use_tpu else ["num_tpu_cores"])]
    unused = [*_JAX_FLAGS, *([] if node.use_tpu else ["num_tpu_cores", "iterations_per_loop"])]
    if not node.needs_lookup:
        unused += ["tpu_zone", "gcp_project", *(["tpu_name"] if node.master or not node.address else [])]
    return unused


def _check_worker(job: SwagJob, output_dir: str) -> None:
    address = job.tpu.address
    if address and not re.fullmatch(r"grpc://([\w.-]+|\[[0-9a-fA-F:]+\]):\d{1,5}", address):
        raise UserError(f"{address!r} is not a worker's address", hint="write it as grpc://HOST:PORT")
    if job.tpu.use_tpu and not (address or job.tpu.needs_lookup):
        hint = "or use --backend=jax for this machine's TPU, or --use_tpu=False --shards=8 for its arithmetic"
        raise UserError("--use_tpu on TF1 needs a TPU Node: give --tpu_name or --master", hint=hint)
    remote = job.tpu.needs_lookup or (address and not network.is_loopback(address))
    if remote and not is_bucket(output_dir):
        cause = (
            f"is on this machine, and the worker {address or job.tpu.tpu_name} does the reading and writing"
        )
        raise UserError(cause, output_dir, hint="give --output_dir=gs://BUCKET/FOLDER")


def _check_cores(job: SwagJob) -> None:
    cores = job.tpu.num_tpu_cores
    sizes = {"predict_batch_size": job.actions.predict_batch_size}
    if job.actions.do_train:
        sizes["train_batch_size"] = job.training.train_batch_size
    for name, size in sizes.items():
        if size % cores:
            raise UserError(f"--{name}={size} does not divide over --num_tpu_cores={cores}")
    if cores % job.shards and job.shards % cores:
        raise UserError(f"--shards={job.shards} must divide --num_tpu_cores={cores}, or be a multiple of it")

"""Whether the flags make sense on the chosen back end. Nothing here opens a connection."""

from __future__ import annotations

import re

from ferry.swag.destination import is_bucket
from ferry_core import events, network, options
from ferry_core.errors import UserError
from ferry_core.swag.job import SwagJob

_NODE_FLAGS = ("master", "tpu_name", "tpu_zone", "gcp_project", "iterations_per_loop")
_JAX_FLAGS = ("platform", "precision", "pod", "fsdp")
_READING_FLAGS = ("do_lower_case", "max_seq_length", "wikihow", "endingonly", "gelu", "precision")
_TRAINING_FLAGS = ("input_data", "num_train")


def check_backend(job: SwagJob, backend: str, output_dir: str, emit: events.Emit) -> None:
    if backend == "tf1":
        _check_worker(job, output_dir)
    if backend == "tf1" and job.tpu.use_tpu:
        _check_cores(job)
    changed = options.changed(job)
    if unused := [f"--{name}" for name in _unused(job, backend) if name in changed]:
        emit(events.Note(f"no effect here: {' '.join(unused)}"))


def note_changes(job: SwagJob, before: dict[str, object], emit: events.Emit) -> None:
    """A flag left off a resumed run goes back to its default, which is seldom what was meant."""
    now = {**options.flatten(job), "shards": job.shards, "precision": job.precision}
    training = [*_TRAINING_FLAGS, *options.flatten(job.training)] if job.actions.do_train else []
    changes = [
        f"--{name} was {before[name]} and is now {now[name]}"
        for name in (*_READING_FLAGS, *training)
        if before.get(name, now[name]) != now[name]
    ]
    if changes:
        emit(events.Note(f"since this run was last trained, {'; '.join(changes)}", warning=True))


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

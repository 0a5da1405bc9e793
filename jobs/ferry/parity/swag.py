"""`ferry parity swag`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ferry import backends
from ferry.parity import checking
from ferry.parity.checking import AnyPath, Side
from ferry.parity.options import DEFAULT_STEPS, Changes, Length
from ferry.runs import buckets
from ferry.swag.prepare import prepare as prepare_training
from ferry_convert import open_model
from ferry_core import events, options
from ferry_core.swag import tracing
from ferry_core.swag.features import Features
from ferry_core.swag.job import SwagJob
from ferry_core.swag.plan import Plan, Start
from ferry_core.traces import Entry
from ferry_parity.comparison import Result
from ferry_parity.trace import Trace

_NEEDED = {
    "dropout_masks": "jax",
    "dtype": "float32",
    "use_tpu": False,
    "master": None,
    "tpu_name": None,
    "pod": False,
}
_OPTIMIZERS = {"bert": "BERT's Adam", "adamw": "AdamW"}
_TRAINING_ONLY = {"do_train": True, "predict_val": False, "predict_test": False}


def check_swag(
    *, report: AnyPath, jax_set: Sequence[str] = (), on_event: events.Emit = events.ignore, **flags: Any
) -> Result:
    """Run both back ends with the flags of `ferry swag run`, compare them, and write the report.

    `steps` is how many steps to compare from the starting checkpoint. A run in `output_dir` is only read.
    """
    return checking.check(_side, flags, Changes.read(jax_set, SwagJob), report, on_event)


def record_swag(
    *,
    out: AnyPath,
    jax_set: Sequence[str] = (),
    keep_dropout: bool = False,
    on_event: events.Emit = events.ignore,
    **flags: Any,
) -> Trace:
    """Save the trace of one `backend`, with its noise floor. Dropout is off, but for `keep_dropout`."""
    side = functools.partial(_side, keep_dropout=keep_dropout)
    return checking.record(side, flags, Changes.read(jax_set, SwagJob), out, on_event, keep_dropout)


def prepare(
    flags: Mapping[str, Any], emit: events.Emit, keep_dropout: bool = True
) -> tuple[Plan, Start, list[Features]]:
    """The plan that training would follow, less what parity cannot compare, and the batches to compare on."""
    length, training = options.split(Length, flags)
    steps, given = length.steps or DEFAULT_STEPS, options.build(SwagJob, training)
    needed: dict[str, Any] = _NEEDED if keep_dropout else {**_NEEDED, "dropout": 0.0}
    checking.turned_off(options.flatten(given), needed, emit)
    if (
        keep_dropout and given.training.dropout != 0
    ):  # both sides must know how many devices the masks are for
        needed = {**needed, "max_cores": given.machine.max_cores or 1}
    # Without --use_tpu the shards would fall back to 1, and a TPU's arithmetic must stay.
    job = options.override(given, **needed, **_TRAINING_ONLY, shards=given.shards)
    folder = job.actions.output_dir and buckets.local_checkpoint(job.actions.output_dir, emit)
    prepared = prepare_training(job, Path(folder) if folder else None, emit)
    plan, start = prepared.plan, prepared.start
    return (
        plan,
        start,
        [prepared.splits["train"][rows] for rows in plan.batches(start.step, start.step + steps)],
    )


def _side(flags: Mapping[str, Any], emit: events.Emit, keep_dropout: bool = True) -> Side:
    plan, start, batches = prepare(flags, emit, keep_dropout)
    size, job = plan.config, plan.job
    layers = f"{size.num_hidden_layers} layers of width {size.hidden_size}"
    shards = f", {job.shards} shards" if job.shards > 1 else ""
    about = {
        "model": f"BERT, {layers}, {size.num_attention_heads} heads",
        "start": checking.describe_start(start.checkpoint, start.step, with_optimizer=start.step > 0),
        "batch": f"{plan.questions_per_step} questions of {job.data.max_seq_length} pieces, seed {job.training.seed}",
        "optimizer": _OPTIMIZERS[job.training.optimizer] + shards,
        "dropout": checking.ON if plan.has_dropout else "off",
    }
    return Side("swag", about, functools.partial(_trace, plan, start, batches))


def _trace(
    plan: Plan,
    start: Start,
    batches: list[Features],
    backend: backends.Backend,
    numerics: Mapping[str, Any],
    with_noise: bool,
) -> tuple[Mapping[str, str], list[Entry]]:
    tracer = backend.create("swag.tracing:Tracer", plan, batches, *([numerics] if numerics else []))
    with contextlib.ExitStack() as stack:
        if start.checkpoint:
            readable = stack.enter_context(backends.readable_by(backend.name, open_model(start.checkpoint)))
            start = dataclasses.replace(start, checkpoint=readable)
        entries = backend.call(tracing.record, plan, start, batches, with_noise, backend.emitter, tracer)
    return tracer.describe(), entries

"""`ferry parity gpt2`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from ferry import backends
from ferry.gpt2 import presets
from ferry.gpt2.prepare import prepare as prepare_training
from ferry.gpt2.start import readable_start
from ferry.parity import checking
from ferry.parity.checking import AnyPath, Side
from ferry.parity.options import DEFAULT_STEPS, MAX_STEPS, Changes, Length
from ferry.runs import buckets
from ferry_core import events, options
from ferry_core.errors import UserError
from ferry_core.gpt2 import tracing
from ferry_core.gpt2.batches import open_fixed
from ferry_core.gpt2.job import Job, Regularization
from ferry_core.gpt2.plan import Plan
from ferry_core.traces import Entry
from ferry_parity.comparison import Result
from ferry_parity.trace import Trace

_UNDROPPED = {flag.name: 0.0 for flag in options.declared(Regularization)}
# A narrower dtype would hide small mistakes in its rounding.
_NEEDED = {
    "dropout_masks": "jax",
    "dtype": "float32",
    "targets": (),
    "ray_address": None,
    "pod": False,
}
_A_DAY = 86400
_UNUSED = {"steps": None, "val_every": 0, "keep_best": False, "sample_every": 0, "skip_cores": None}


def check_gpt2(
    *, report: AnyPath, jax_set: Sequence[str] = (), on_event: events.Emit = events.ignore, **flags: Any
) -> Result:
    """Run both back ends with the flags of `ferry gpt2 train`, compare them, and write the report.

    `steps` is how many steps to compare from the starting checkpoint. The run's folder is only read.
    """
    return checking.check(_side, flags, Changes.read(jax_set, Job), report, on_event)


def record_gpt2(
    *,
    out: AnyPath,
    jax_set: Sequence[str] = (),
    keep_dropout: bool = False,
    on_event: events.Emit = events.ignore,
    **flags: Any,
) -> Trace:
    """Save the trace of one `backend`, with its noise floor. Dropout and noise are off, but for `keep_dropout`."""
    side = functools.partial(_side, keep_dropout=keep_dropout)
    return checking.record(side, flags, Changes.read(jax_set, Job), out, on_event, keep_dropout)


def prepare(flags: Mapping[str, Any], emit: events.Emit, keep_dropout: bool = True) -> tuple[Plan, int]:
    """The plan that training would follow, less what parity cannot compare, and the number of steps."""
    asked = options.build(Length, {"steps": flags.get("steps")}).steps
    job = options.override(presets.build_job(flags), **_UNUSED)
    # Members that never wait for each other do not repeat their own run, let alone another's.
    job = options.override(
        job, sync_every=job.swarm.sync_every or int(job.swarm.workers > 1), member_timeout=_A_DAY
    )
    names_a_start = job.model.fresh_model or job.model.restore_from != "latest"
    if buckets.is_url(job.run_name) and not names_a_start:
        job, names_a_start = options.override(job, restore_from=job.run_name), True
    plan, _ = prepare_training(job, None if names_a_start else presets.run_folder(job.run_name), emit)
    needed = _NEEDED if keep_dropout else _NEEDED | _UNDROPPED
    checking.turned_off(options.flatten(plan.job), needed, emit)
    position = plan.start.position
    if job.data.seed < 0 and position.step == 0:  # or traces from two machines would never share a batch
        position = dataclasses.replace(position, seed=0)
    plan = dataclasses.replace(
        plan,
        job=options.override(plan.job, **needed, seed=position.seed),
        start=dataclasses.replace(plan.start, position=position),
    )
    # A swarm's first losses come before any averaging, so it needs a second round.
    usual = min(max(DEFAULT_STEPS, 2 * job.swarm.workers * job.swarm.sync_every), MAX_STEPS)
    if not plan.batches:
        return plan, asked or usual
    left = max(len(open_fixed(plan.batches)) - position.step, 0)
    if left < (asked or 1):
        raise UserError(
            f"holds {left} batches after step {position.step}, too few to compare", job.data.batches
        )
    return plan, asked or min(left, usual)


def _side(flags: Mapping[str, Any], emit: events.Emit, keep_dropout: bool = True) -> Side:
    plan, steps = prepare(flags, emit, keep_dropout)
    rates = plan.job.regularization
    is_on = any((rates.attention, rates.residual, rates.embd_dropout, rates.noise))
    size, shape, start = plan.hparams, plan.shape, plan.start
    about = {
        "model": f"GPT-2, {size.n_layer} layers of width {size.n_embd}, {size.n_head} heads",
        "start": checking.describe_start(start.checkpoint, start.position.step, start.with_optimizer),
        "batch": f"{shape.accumulated * shape.rows} x {shape.length} tokens, seed {start.position.seed}",
        "optimizer": plan.job.optimizer.optimizer,
        "dropout and noise": checking.ON if is_on else "off",
    }
    if (swarm := plan.job.swarm).workers > 1:
        about["swarm"] = f"{swarm.workers} members in lock-step, --sync_every={swarm.sync_every}"
    return Side("gpt2", about, functools.partial(_trace, plan, steps))


def _trace(
    plan: Plan, steps: int, backend: backends.Backend, numerics: Mapping[str, Any], with_noise: bool
) -> tuple[Mapping[str, str], list[Entry]]:
    settings = [numerics] if numerics else []
    tracers = [
        backend.create("gpt2.tracing:Tracer", plan.job, plan.hparams, *settings)
        for _ in range(max(plan.job.swarm.workers, 1))
    ]
    with readable_start(plan.start, backend.name) as start:
        plan = dataclasses.replace(plan, start=start)
        entries = backend.call(tracing.record, plan, steps, with_noise, backend.emitter, *tracers)
    return tracers[0].describe(), entries

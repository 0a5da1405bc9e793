"""A saved graph's step, compiled from shapes alone."""

from __future__ import annotations

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferry.fit.options import GraphJob
from ferry.fit.steps import Flags, sharding_helps
from ferry.graph import prepare
from ferry_core import events, options
from ferry_core.accelerators import Accelerator, Memory
from ferry_core.errors import UserError
from ferry_core.hardware import precision_for
from ferry_graph import Computation, Input, check_runnable
from ferry_graph.analysis.shards import per_core


@dataclass(frozen=True)
class GraphStep:
    accelerator: Accelerator
    job: GraphJob

    @classmethod
    def of(cls, accelerator: Accelerator, job: GraphJob, emit: events.Emit) -> GraphStep:
        """Refuses what it can before a compiler starts."""
        graph = prepare.open_graph(job.run, emit)
        _batch(prepare.choose_step(graph, job.choices, emit)[0], job)
        return cls(accelerator, dataclasses.replace(job, run=str(graph.path)))

    def request(self) -> tuple[str, tuple[Any, ...]]:
        return f"{__name__}:measure_saved", (self.accelerator, self.job)

    def changed(self, flags: Flags) -> GraphStep:
        return dataclasses.replace(self, job=options.override(self.job, **flags))

    def lighter(self, memory: Memory) -> Flags:
        """All else is the graph's to decide."""
        return {"fsdp": True} if sharding_helps(memory, memory.devices) and not self.job.fsdp else {}


def measure_saved(accelerator: Accelerator, job: GraphJob) -> Memory:
    """This runs in the compiler's process."""
    step, _ = prepare.choose_step(prepare.open_graph(job.run, events.ignore), job.choices, events.ignore)
    check_runnable(step.graph, step.nodes)
    return measure(accelerator, step, step.feeds(_batch(step, job)), job)


def measure(
    accelerator: Accelerator, step: Computation, feeds: list[dict[str, Any]], job: GraphJob
) -> Memory:
    from ferry_graph import engine
    from ferry_jax import fit
    from ferry_jax.layout import Layout

    graph, layout_for = step.graph, functools.partial(Layout, fsdp=job.fsdp)
    devices = fit.devices_of(accelerator, job.max_cores)
    session = engine.Session(graph, {}, 0, devices, precision_for(job.precision), layout=layout_for)
    variables: dict[str, Any] = {name: graph.variables[name] for name in step.variables}
    open_shapes = [name for name, each in variables.items() if each.shape is None or None in each.shape]
    variables |= engine.initial_state(graph, open_shapes) if open_shapes else {}
    layout, slices = (
        layout_for(session.devices),
        {x for group in per_core(graph.nodes, step.nodes).values() for x in group},
    )

    def held(name: str) -> float:
        shape = variables[name].shape
        share = (
            math.prod(shape) / len(layout.devices)
            if name in slices
            else math.prod(layout.state(shape).shard_shape(shape))
        )
        return share * variables[name].dtype.itemsize

    state = round(sum(map(held, variables)))
    return fit.measure(accelerator, layout, state, lambda: session.lower(step, variables, feeds))


def _batch(step: Computation, job: GraphJob) -> dict[str, np.ndarray]:
    """Arrays that take no memory."""

    def shape_of(wanted: Input) -> tuple[int, ...]:
        given = (job.batch_size, job.sample_ctx)
        sizes = [
            given[axis] if size is None and axis < len(given) else size
            for axis, size in enumerate(wanted.shape or ())
        ]
        if wanted.shape is None or None in sizes:
            hint = "--batch_size gives the first size, and --sample_ctx the second"
            raise UserError(f"leaves the shape of {wanted.name} open", step.graph.path, hint=hint)
        shards = (
            [step.graph.shards] if step.graph.shards > 1 and step.graph.node(wanted.name).replicated else []
        )
        return tuple(size for size in (*shards, *sizes) if size is not None)

    return {x.name: np.broadcast_to(np.zeros((), x.dtype or np.float32), shape_of(x)) for x in step.inputs}

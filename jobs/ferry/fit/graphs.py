"""The step of a saved graph or of a script, compiled from shapes alone."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferry.backends import packages, tf1_runtime
from ferry.fit.options import Devices, GraphJob, ScriptJob
from ferry.fit.steps import Flags, sharding_helps
from ferry.graph import prepare
from ferry_core import events, options
from ferry_core.accelerators import Accelerator, Memory
from ferry_core.errors import UserError
from ferry_core.hardware import precision_for
from ferry_graph import Computation, Input
from ferry_graph.engine.coverage import check_runnable


@dataclass(frozen=True)
class GraphStep:
    accelerator: Accelerator
    job: GraphJob | ScriptJob

    @classmethod
    def of(cls, accelerator: Accelerator, job: GraphJob | ScriptJob, emit: events.Emit) -> GraphStep:
        """Does what needs the network, and refuses what it can, before a compiler starts."""
        if isinstance(job, ScriptJob):
            tf1_runtime.ensure(emit)
            packages.ensure(job.program.with_, job.program.as_of, emit)
            return cls(accelerator, job)
        graph = prepare.open_graph(job.run, emit)
        blank_batch(prepare.choose_step(graph, job.choices, emit)[0], job.batch_size, job.sample_ctx)
        return cls(accelerator, dataclasses.replace(job, run=str(graph.path)))

    def request(self) -> tuple[str, tuple[Any, ...]]:
        function = "scripts:measure" if isinstance(self.job, ScriptJob) else "graphs:measure_saved"
        return f"ferry.fit.{function}", (self.accelerator, self.job)

    def changed(self, flags: Flags) -> GraphStep:
        return dataclasses.replace(self, job=options.override(self.job, **flags))

    def lighter(self, memory: Memory) -> Flags:
        """All else is the graph's to decide."""
        return {"fsdp": True} if sharding_helps(memory, memory.devices) and not self.job.devices.fsdp else {}


def measure_saved(accelerator: Accelerator, job: GraphJob) -> Memory:
    """This runs in the compiler's process."""
    from ferry_graph import engine

    step, _ = prepare.choose_step(prepare.open_graph(job.run, events.ignore), job.choices, events.ignore)
    check_runnable(step.graph, step.nodes)
    variables: dict[str, Any] = {name: step.graph.variables[name] for name in step.variables}
    if open_shapes := [name for name, each in variables.items() if each.shape is None or None in each.shape]:
        variables |= engine.initial_state(step.graph, open_shapes)
    feeds = step.feeds(blank_batch(step, job.batch_size, job.sample_ctx))
    return measure(accelerator, step, variables, feeds, job.devices)


def measure(
    accelerator: Accelerator,
    step: Computation,
    variables: Mapping[str, Any],
    feeds: list[dict[str, Any]],
    asked: Devices,
    atomic: bool = False,
) -> Memory:
    from ferry_graph import engine
    from ferry_jax import fit
    from ferry_jax.layout import Layout

    devices, layout_for = (
        fit.devices_of(accelerator, asked.max_cores),
        functools.partial(Layout, fsdp=asked.fsdp),
    )
    session = engine.Session(step.graph, {}, 0, devices, precision_for(asked.precision), atomic, layout_for)
    layout = layout_for(session.devices)

    def held(name: str) -> float:
        shape, width = variables[name].shape, variables[name].dtype.itemsize
        if name in session.variables.per_core:
            return width * math.prod(shape) / len(layout.devices)
        return width * math.prod(layout.state(shape).shard_shape(shape))

    state = round(sum(map(held, variables)))
    return fit.measure(accelerator, layout, state, lambda: session.lower(step, variables, feeds))


def blank_batch(step: Computation, *given: int | None) -> dict[str, np.ndarray]:
    """Arrays that take no memory. The `given` sizes stand in for the first that are open."""

    def shape_of(wanted: Input) -> tuple[int, ...]:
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

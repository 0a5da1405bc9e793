"""A SWAG plan as the subject of a trace."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Iterator, Sequence

import numpy as np

from ferry_core import events, tracing
from ferry_core.checkpoints import in_parts
from ferry_core.compat import Protocol
from ferry_core.swag.config import ADAM_MEAN, ADAM_SQUARE, GLOBAL_STEP
from ferry_core.swag.features import Features
from ferry_core.swag.plan import Plan, Start
from ferry_core.traces import Entry
from ferry_core.tracing import WATCHED_TOKENS, Taken, Tensors


class Tracer(Protocol):
    """A back end's training step, one call at a time. Made as `Tracer(plan, batches)`, for batches like those."""

    backend: str

    def describe(self) -> dict[str, str]:
        """The devices and the versions of libraries."""

    def open_checkpoint(self, path: Path) -> Tensors: ...

    def read(self, names: Sequence[str]) -> Tensors: ...

    def write(self, tensors: Tensors) -> None: ...

    def activations(self, questions: Features) -> Tensors:
        """In the order of computation."""

    def gradients(self, batch: Features) -> Tensors:
        """Those that a step would apply: each shard's clipped, and all summed."""

    def step(self, batch: Features) -> tuple[float, float]:
        """The loss and the learning rate."""


def record(
    plan: Plan, start: Start, batches: Sequence[Features], with_noise: bool, emit: events.Emit, tracer: Tracer
) -> list[Entry]:
    return tracing.record(
        TracedRun(plan, start, batches, tracer), with_noise, f"tracing {tracer.backend}", emit
    )


class TracedRun:
    """See `ferry_core.tracing.TracedRun`."""

    def __init__(self, plan: Plan, start: Start, batches: Sequence[Features], tracer: Tracer) -> None:
        self._plan, self._start, self._batches, self._tracer = plan, start, batches, tracer
        self._stored = tracer.open_checkpoint(start.checkpoint) if start.checkpoint else {}
        self._moments = {
            f"{name}/{slot}": shape
            for name, shape in plan.weight_shapes().items()
            for slot in (ADAM_MEAN, ADAM_SQUARE)
        }
        self.steps, self.peak_rate = len(batches), plan.job.training.learning_rate
        self.weights, self.slots = plan.weight_shapes(), {**self._moments, GLOBAL_STEP: ()}

    def starting_weights(self) -> Iterator[Tensors]:
        fresh = self._start.fresh
        for names in in_parts(self.weights):
            yield {name: fresh[name] if name in fresh else self._stored[name] for name in names}

    def restart_optimizer(self) -> None:
        def moment(name: str) -> np.ndarray:
            return self._stored[name] if self._start.step else np.zeros(self._moments[name], np.float32)

        for names in in_parts(self._moments):
            self.write({name: moment(name) for name in names})
        self.write({GLOBAL_STEP: np.array(self._start.step)})

    def read(self, names: Sequence[str]) -> Tensors:
        return self._tracer.read(names)

    def write(self, tensors: Tensors) -> None:
        self._tracer.write(tensors)

    def inputs(self, step: int) -> Tensors:
        return dataclasses.asdict(self._batches[step])

    def activations(self, step: int) -> Tensors:
        batch = self._batches[step]
        return self._tracer.activations(batch[: max(WATCHED_TOKENS // batch.input_ids[0].size, 1)])

    def pinned_step(self, step: int) -> Taken:
        if step:  # the rate's peak, also for a finished run, whose own rate is zero
            self.write({GLOBAL_STEP: np.array(max(self._plan.warmup_steps, 1))})
        batch = self._batches[step % self.steps]
        gradients = self._tracer.gradients(batch)
        return Taken(*self._tracer.step(batch), gradients)

    def free_run(self) -> Iterator[Taken]:
        return (Taken(*self._tracer.step(batch), {}) for batch in self._batches)

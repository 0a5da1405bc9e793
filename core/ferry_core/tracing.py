"""How a trace is recorded, whatever the model and the back end.

pinned  Two steps, seen in full. Each begins at the starting weights, so no difference can build up. The
        second has the optimizer state that the first left, and is taken after warm-up.
free    The run as training would take it, of which the losses are kept.
noise   All of that once more, from weights that differ in their last bit.
"""

from __future__ import annotations

import dataclasses
import itertools
from typing import Callable, Dict, Iterator, Mapping, NamedTuple, Sequence, Tuple

import numpy as np

from ferry_core import events
from ferry_core.checkpoints import in_parts
from ferry_core.compat import Protocol
from ferry_core.traces import ROUNDING, Entry, Key, distance, nudge

Tensors = Mapping[str, np.ndarray]
Shapes = Dict[str, Tuple[int, ...]]

PINNED_STEPS = 2
WATCHED_TOKENS = 1024  # activations are kept for a batch's first rows; the loss and gradients cover all
LOGITS = "logits"


class Taken(NamedTuple):
    """Of one step."""

    loss: float
    rate: float
    gradients: Tensors  # empty, unless they were asked for


class TracedRun(Protocol):
    """A model with its starting state and its batches. Steps are counted from 0."""

    steps: int
    peak_rate: float
    weights: Shapes  # in the order of the forward pass
    slots: Shapes

    def starting_weights(self) -> Iterator[Tensors]:
        """A part at a time."""

    def restart_optimizer(self) -> None: ...

    def read(self, names: Sequence[str]) -> Tensors: ...

    def write(self, tensors: Tensors) -> None: ...

    def inputs(self, step: int) -> Tensors: ...

    def activations(self, step: int) -> Tensors:
        """In the order of computation, ending in `LOGITS`."""

    def pinned_step(self, step: int) -> Taken:
        """With gradients. Any step but the first is moved out of warm-up, where updates are too small to see."""

    def free_run(self) -> Iterator[Taken]:
        """All the steps, from the state that was last written."""


def record(
    run: TracedRun,
    with_noise: bool,
    label: str,
    emit: events.Emit,
    widen: Callable[[bool], None] = lambda is_wide: None,
) -> list[Entry]:
    """`widen` turns float64 on and off in kernels whose rounding has a bias, which no nudge would change."""
    total, done = (PINNED_STEPS + run.steps) * (1 + with_noise), itertools.count()

    def tick() -> None:
        emit(events.Progress(label, next(done), total, "steps"))

    tick()
    entries = list(_run(run, np.asarray, tick))
    if not with_noise:
        return entries

    def noise(entry: Entry, twin: Entry) -> float:
        # No weight enters a schedule. It rounds a share of the peak, however small that share is.
        return ROUNDING * run.peak_rate if entry.key.kind == "rate" else distance(entry, twin)

    widen(True)
    twins = list(_run(run, nudge, tick))
    widen(False)
    return [dataclasses.replace(entry, noise=noise(entry, twin)) for entry, twin in zip(entries, twins)]


def _run(
    run: TracedRun, alter: Callable[[np.ndarray], np.ndarray], tick: Callable[[], None]
) -> Iterator[Entry]:
    def restore_weights() -> None:
        for part in run.starting_weights():
            run.write({name: alter(weight) for name, weight in part.items()})

    restore_weights()
    run.restart_optimizer()
    start = {name: Entry.of(Key("start", 0, "weight", name), x) for name, x in _read(run, run.weights)}
    yield from start.values()
    for step in range(PINNED_STEPS):
        yield from _pinned(run, step, start)
        restore_weights()
        tick()
    run.restart_optimizer()
    for step, taken in enumerate(run.free_run()):
        yield from _free(run, step, taken)
        tick()


def _read(run: TracedRun, shapes: Shapes) -> Iterator[tuple[str, np.ndarray]]:
    """In a few large parts, because TF goes over its whole graph for each new set of fetches."""
    for names in in_parts(shapes):
        tensors = run.read(names)
        yield from ((name, tensors[name]) for name in names)


def _pinned(run: TracedRun, step: int, start: Mapping[str, Entry]) -> Iterator[Entry]:
    def entry(kind: str, name: str, tensor: object) -> Entry:
        return Entry.of(Key("pinned", step + 1, kind, name), tensor)

    yield from (entry("input", *named) for named in run.inputs(step % run.steps).items())
    yield from (
        entry(LOGITS if name == LOGITS else "activation", name, tensor)
        for name, tensor in run.activations(step % run.steps).items()
    )
    loss, rate, gradients = run.pinned_step(step)
    yield entry("loss", "loss", loss)
    # Backwards, as they are computed: the first one that differs then names the layer at fault.
    yield from (
        entry("gradient", name, gradients[name]) for name in reversed(list(run.weights)) if name in gradients
    )
    del gradients
    yield entry("rate", "learning_rate", rate)
    yield from (entry("slot", *named) for named in _read(run, run.slots))
    for name, weight in _read(run, run.weights):
        after = entry("update", name, weight)
        yield dataclasses.replace(after, values=after.values - start[name].values)  # a fold is linear


def _free(run: TracedRun, step: int, taken: Taken) -> Iterator[Entry]:
    yield from (Entry.of(Key("free", step + 1, "input", name), x) for name, x in run.inputs(step).items())
    yield Entry.of(Key("free", step + 1, "loss", "loss"), taken.loss)
    yield Entry.of(Key("free", step + 1, "rate", "learning_rate"), taken.rate)

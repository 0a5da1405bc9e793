"""A few steps of a graph on both sides: the first ones node by node, and then the losses of a free run."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ferry_convert.checkpoint import Tensors
from ferry_core import events
from ferry_core.errors import JobFailed, UserError
from ferry_core.traces import ROUNDING, Entry, Key, distance
from ferry_core.tracing import PINNED_STEPS
from ferry_graph import Step, blocks
from ferry_graph.graph import node_name
from ferry_graph.passes import seeding
from ferry_graph.runner import Batch, Runner
from ferry_parity import floors
from ferry_parity.comparison import DIFFERS, LABELS, Result, Row, row_of, status_of
from ferry_parity.graph import loops
from ferry_parity.graph.nodes import find_watchable
from ferry_parity.graph.steps import Backends, PinnedStep, Sides, nudged
from ferry_parity.trace import Trace


def compare(
    step: Step,
    restored: Tensors,
    batches: Sequence[Batch],
    first: int,
    seed: int,
    backends: Backends,
    emit: events.Emit,
) -> Result:
    """From the variables in `restored`, which are those after step `first`."""
    step = seeding.seeded(step)
    batches = [{**batch, **seeding.seed_feed(step, seed, first + at)} for at, batch in enumerate(batches)]
    unseeded = _unseeded_draws(step)
    candidate = backends.candidate(step, restored)
    state = {name: np.array(value) for name, value in candidate.variables().items()}
    watchable = find_watchable(step, state, batches[0])
    sides = Sides(step, backends.reference(step, state, [*watchable, *unseeded]), candidate)
    if unseeded:
        batches = [{**batch, **_drawn(sides, state, batch, unseeded)} for batch in batches]
    rows: list[Row] = []
    notes: list[str] = []
    at: Tensors = state
    for index, batch in enumerate(batches[:PINNED_STEPS]):
        pinned = PinnedStep(sides, watchable, at, batch, first + index, index + 1, emit)
        rows += pinned.compare()
        notes += pinned.notes()
        if pinned.culprit:
            inside, within = loops.look_inside(pinned, backends)
            rows, notes = inside + rows, notes + within
            break
        at = pinned.after
    del at, pinned
    losses = _run_freely(sides, state, batches, first, emit)
    tokens = max((value.size for value in batches[0].values()), default=1)
    free = _judge_losses(losses, rows, tokens)
    parted = next((at for at, row in enumerate(free) if row.status == DIFFERS), 0)
    if (
        parted > 1
        and all(row.status != DIFFERS for row in rows)
        and all(math.isfinite(x.error) for x in free)
    ):
        free[parted:] = _judge_guided(sides, state, batches, first, free, emit)[parted - 1 :]
        notes.append(
            f"The free runs part at step {parted + 1}, as one ReLU's rounding can make them. "
            "From there, each loss is compared one update after a state of TF's."
        )
    rows += free
    ours, theirs = (
        Trace(label, entries, about={"device": runner.description}, complete=True)
        for label, entries, runner in zip(LABELS.values(), losses, (sides.reference, candidate), strict=True)
    )
    return Result(ours, theirs, rows, list(dict.fromkeys(notes)))


def _unseeded_draws(step: Step) -> list[str]:
    """The outputs of the random ops that have no stateless twin. TensorFlow draws them, and both sides are fed."""
    nodes, frames = seeding.stateful(step), blocks.find_frames(step.graph.nodes)
    for node in nodes:
        if step.graph.nodes.get(node.name) is not node or frames[node.name]:
            cause = f"has {node.op} ({node.name}) in a loop or a function, where both sides cannot get the same draws"
            raise UserError(
                cause, step.graph.path, hint="if a placeholder turns it off, give that with --feed"
            )
    names = {node.name for node in nodes}
    return list(
        dict.fromkeys(name for node in step.nodes for name in node.used_inputs if node_name(name) in names)
    )


def _drawn(sides: Sides, state: Tensors, batch: Batch, tensors: Sequence[str]) -> dict[str, np.ndarray]:
    sides.reference.assign(state)
    result = sides.reference.train(batch, 0, sides.fetching(tensors))
    return {name: result[name] for name in tensors}


def _run_freely(
    sides: Sides, state: Tensors, batches: Sequence[Batch], first: int, emit: events.Emit
) -> tuple[list[Entry], list[Entry]]:
    """The losses of the reference, with their noise, and those of JAX."""
    done = itertools.count(1)

    def losses(runner: Runner, start: Mapping[str, np.ndarray]) -> list[Entry]:
        runner.assign(start)
        entries = []
        for index, batch in enumerate(batches):
            try:
                loss = runner.train(batch, first + index).scalar(sides.step.loss)
            except JobFailed:  # one of the graph's own checks, which is a difference if only JAX fails it
                if runner is sides.reference:
                    raise
                loss = math.nan
            entries.append(Entry.of(Key("free", index + 1, "loss", "loss"), loss))
            emit(events.Progress("running freely", next(done), 3 * len(batches), "steps"))
        return entries

    ours, twins = losses(sides.reference, state), losses(sides.reference, nudged(state))
    noisy = [replace(entry, noise=distance(entry, twin)) for entry, twin in zip(ours, twins, strict=True)]
    return noisy, losses(sides.candidate, state)


def _judge_guided(
    sides: Sides, state: Tensors, batches: Sequence[Batch], first: int, free: Sequence[Row], emit: events.Emit
) -> list[Row]:
    """The loss of each step from the second on, where both sides began the step before from the reference's state.

    A wrong update still shows in the next loss, but a difference that is luck can no longer grow.
    """
    measured = []
    for index, pair in enumerate(itertools.pairwise(batches)):
        entries: list[Entry] = []
        starts = (sides.candidate, state), (sides.reference, nudged(state)), (sides.reference, state)
        for runner, start in starts:
            runner.assign(start)
            runner.train(pair[0], first + index)
            if len(entries) == 2:
                state = {name: np.array(value) for name, value in runner.variables().items()}
            loss = runner.train(pair[1], first + index + 1).scalar(sides.step.loss)
            entries.append(Entry.of(Key("free", index + 2, "loss", "loss"), loss))
        theirs, twin, ours = entries
        measured.append((ours, distance(ours, theirs), distance(ours, twin)))
        emit(events.Progress("running from TF's states", index + 1, len(batches) - 1, "steps"))
    floor = max(free[0].floor, *(noise for _, _, noise in measured))
    return [
        row_of(ours, error, floor, status_of(error, floor), "from TF's state") for ours, error, _ in measured
    ]


def _judge_losses(losses: tuple[list[Entry], list[Entry]], pinned: Sequence[Row], tokens: int) -> list[Row]:
    """One number can agree with its twin by luck, so a loss also keeps the floor of those before it."""
    floor, rows = max((row.floor for row in pinned if row.kind == "loss"), default=0.0), []
    for ours, theirs in zip(*losses, strict=True):
        floor = max(floor, ours.noise or 0.0, ROUNDING * floors.running_sum(tokens) * floors.size(ours))
        if not math.isfinite(error := distance(ours, theirs)):
            rows.append(row_of(ours, error, 0.0, DIFFERS, "it holds NaN or infinity"))
        else:
            rows.append(row_of(ours, error, floor, status_of(error, floor)))
    return rows

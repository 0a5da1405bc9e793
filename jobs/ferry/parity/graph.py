"""`ferry parity graph`: one saved graph on TF 1.15 and on JAX, node by node."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from ferry import backends
from ferry.backends import tf1_runtime
from ferry.graph import prepare, runners, saves
from ferry.graph.options import Devices, build
from ferry.graph.runners import Batch, JaxRunner, Runner, Tf1Runner
from ferry.graph.sources import open_source
from ferry.parity import graph_loops
from ferry.parity.checking import LABELS, AnyPath, describe_start
from ferry.parity.graph_nodes import find_watchable
from ferry.parity.graph_steps import PinnedStep, Sides, nudged
from ferry.parity.options import DEFAULT_STEPS, GraphSteps
from ferry_convert.checkpoint import Tensors
from ferry_core import events, files, options
from ferry_core.errors import JobFailed, UserError
from ferry_core.installation import DISTRIBUTION
from ferry_core.traces import ROUNDING, Entry, Key, distance
from ferry_core.tracing import PINNED_STEPS
from ferry_graph import Step, blocks, restore
from ferry_graph.graph import node_name
from ferry_graph.passes import seeding
from ferry_parity import floors
from ferry_parity import report as reports
from ferry_parity.comparison import AGREES, DIFFERS, Result, Row, row_of
from ferry_parity.trace import Trace


def check_graph(
    run: AnyPath, *, report: AnyPath = "parity-report", on_event: events.Emit = events.ignore, **flags: Any
) -> Result:
    """Run `ferry parity graph` with these flags, and write its report."""
    job, emit = build(GraphSteps, {"run": run, **flags}), on_event
    if not tf1_runtime.is_supported():
        raise UserError("TensorFlow 1.15 has no build for this machine", hint="check the graph on an x86 one")
    files.check_writable(Path(report))
    step, feeds = prepare.choose_step(prepare.open_graph(job.run, emit), job.choices, emit)
    runners.check("jax", step)
    restored, start = restore(step.graph, step.variables), saves.read_position(step)
    with open_source(step, job.data, feeds, {}, start.step, emit) as source:
        batches = [batch for batch, _ in itertools.islice(source.items, job.length.steps or DEFAULT_STEPS)]
    origin = describe_start(step.graph.checkpoint, start.step, False)
    result = compare_step(step, restored, origin, batches, start.step, job.data.seed, job.devices, emit)
    words = options.to_words({name: value for name, value in options.changed(job).items() if name != "run"})
    reports.write(Path(report), result, shlex.join(["ferry", "parity", "graph", os.fspath(run), *words]))
    return result


def compare_step(
    step: Step,
    restored: Tensors,
    origin: str,
    batches: Sequence[Batch],
    first: int,
    seed: int,
    wanted: Devices,
    emit: events.Emit,
) -> Result:
    """From the variables in `restored`, which are those after step `first`. `origin` says where they come from."""
    about, step = {**_about(step, batches[0]), "start": origin}, seeding.seeded(step)
    batches = [{**batch, **seeding.seed_feed(step, seed, first + at)} for at, batch in enumerate(batches)]
    unseeded = _unseeded_draws(step)

    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(backends.start("jax", emit))
        stack.enter_context(ours.find("devices:explaining_exhaustion")())
        devices = ours.find("devices:choose")(wanted.max_cores, wanted.platform)
        on_jax = JaxRunner(step, restored, seed, devices)
        state = {name: np.array(value) for name, value in on_jax.variables().items()}
        watchable = find_watchable(step, state, batches[0])
        child = stack.enter_context(runners.sealed_tf1(emit))
        on_tf1 = Tf1Runner(child, step, state, seed, [*watchable, *unseeded])
        sides = Sides(step, on_tf1, on_jax)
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
                inside, within = graph_loops.look_inside(pinned, child, devices)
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
        versions = child.call(child.find("versions:versions")), ours.find("versions:versions")()

    reference, candidate = (
        Trace(LABELS[name], entries, about={**about, "device": runner.description, **ran}, complete=True)
        for name, entries, runner, ran in zip(
            LABELS, losses, (sides.reference, sides.candidate), versions, strict=True
        )
    )
    return Result(reference, candidate, rows, list(dict.fromkeys(notes)))


def _about(step: Step, batch: Batch) -> dict[str, str]:
    graph = step.graph
    return {
        "model": f"the graph in {graph.path.name}: {len(step.nodes):,} nodes in a step"
        + f", on {graph.shards} shards" * (graph.shards > 1),
        "batch": ", ".join(f"{name} {list(value.shape)}" for name, value in batch.items()) or "no input",
        "optimizer": ", ".join(each.name for each in step.optimizers) or "not recognised",
        "step": f"{', '.join(step.train_ops)}, with the loss {step.loss}",
        "ferry": metadata.version(DISTRIBUTION),
    }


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
        row_of(ours, error, floor, AGREES if error <= floors.MARGIN * floor else DIFFERS, "from TF's state")
        for ours, error, _ in measured
    ]


def _judge_losses(losses: tuple[list[Entry], list[Entry]], pinned: Sequence[Row], tokens: int) -> list[Row]:
    """One number can agree with its twin by luck, so a loss also keeps the floor of those before it."""
    floor, rows = max((row.floor for row in pinned if row.kind == "loss"), default=0.0), []
    for ours, theirs in zip(*losses, strict=True):
        floor = max(floor, ours.noise or 0.0, ROUNDING * max(math.sqrt(tokens) / 3, 1) * floors.size(ours))
        if not math.isfinite(error := distance(ours, theirs)):
            rows.append(row_of(ours, error, 0.0, DIFFERS, "it holds NaN or infinity"))
        else:
            rows.append(row_of(ours, error, floor, AGREES if error <= floors.MARGIN * floor else DIFFERS))
    return rows

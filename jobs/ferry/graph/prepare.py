"""From flags to a step: the graph found and read, its choices made, and nothing run."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ferry.graph import keras, runners, saves, sources
from ferry.graph.options import Choices, Data, Job
from ferry.runs import buckets, resuming
from ferry_convert import locate, open_checkpoint
from ferry_convert.keras import find_model
from ferry_core import checkpoints, events
from ferry_core.errors import UserError, as_given, some
from ferry_graph import Graph, Step, Variable, find_step, forbidden, opsets, read_graph, safety
from ferry_graph.analysis.step import Ask, refuse
from ferry_graph.editing import constant, with_nodes
from ferry_graph.graph import node_name, tensor_name
from ferry_graph.passes import paths
from ferry_graph.protos import STRING
from ferry_graph.staging import hosting


def open_graph(run: str, emit: events.Emit) -> Graph:
    local = buckets.local_run(run, emit)
    return read_graph(keras.as_run(model, emit) if (model := find_model(local)) else local)


def graph_to_train(job: Job, folder: Path, emit: events.Emit) -> tuple[Graph, bool]:
    """With the checkpoint to start from, and whether that is a save in `folder`."""
    point = resuming.resume_point(folder, "--restore_from", job.saving.restore_from, True, emit)
    named = locate.named_by_state_file(folder)
    if named and all(each.path != named for each in checkpoints.stored(folder)):
        # A program that names its saves otherwise than Estimator has gone on here.
        if point and saves.step_in_name(named) <= point.step:
            hint = f"give {as_given(named)} as RUN, with a new --out"
            raise UserError(
                f"names {named.name}, beside a save of step {point.step}", folder / "checkpoint", hint=hint
            )
        return replace(open_graph(job.run, emit), checkpoint=named), True
    if point is None:
        if job.saving.restore_from:
            hint = "to start from one save of the old run, give that as RUN"
            raise UserError("has no save to go back to with --restore_from", folder, hint=hint)
        return open_graph(job.run, emit), False
    if saves.is_own(open_checkpoint(point.path)) and (meta := Path(f"{point.path}.meta")).is_file():
        try:
            return read_graph(meta), True
        except UserError as error:
            emit(events.Note(f"{error.path} {error.cause}; the graph is read from {job.run}", warning=True))
    return replace(open_graph(job.run, emit), checkpoint=point.path), True


def choose_step(
    graph: Graph, choices: Choices, emit: events.Emit, data: Data | None = None, ask: Ask = refuse
) -> tuple[Step, dict[str, Any]]:
    """The step, and the values of `--feed` by tensor. Text is only for the pipeline."""
    feeds = {tensor_name(name): value for name, value in choices.feeds().items()}
    numbers = {name: value for name, value in feeds.items() if graph.node(name).attrs.get("dtype") != STRING}
    batch = sources.first_batch(data.batches, emit) if data else {}
    step = find_step(
        graph,
        choices.loss,
        choices.train_op or None,
        numbers,
        choices.learning_rate,
        update_ops=choices.update_ops,
        carry=choices.carried(),
        batched=[key for key in batch if node_name(key) in graph.nodes],
        ask=ask,
    )
    step = _with_moved_tables(with_host_stage(step, batch, emit), data.moves() if data else {})
    shards = f", on {graph.shards} shards" if graph.shards > 1 else ""
    emit(events.Note(f"A step runs {', '.join(step.train_ops)} and reports {step.loss}{shards}"))
    for label, names in (
        ("It also runs", step.update_ops),
        ("It is in training mode, with", [f"{name}={str(on).lower()}" for name, on in step.modes.items()]),
        ("It carries from step to step", list(step.carried)),
    ):
        if names:
            emit(events.Note(f"{label} {some(names)}"))
    return step, feeds


def with_host_stage(step: Step, batched: Collection[str], emit: events.Emit) -> Step:
    """Leave to the pipeline what JAX cannot take, as far as it comes first. `batched` are the keys of `--batches`."""
    graph, features = step.graph, {each.feature: each.name for each in step.inputs}
    given = {features.get(key) or tensor_name(key) for key in batched}
    step = hosting.with_inner_sources(step, given)
    if forbidden(graph, step.nodes):  # which is refused on either back end
        return step
    if hosting.needs_host(step, given):
        with runners.sealed_tf1(emit) as child:
            safety.refuse(graph, runners.unknown_to_tf1(child, graph, step.nodes))
            step = hosting.with_host_stage(step, runners.annotator(child, graph))
    hosting.check_stateless(step)
    if not hosting.lacking(step) and (texts := [each.name for each in step.inputs if each.dtype == STRING]):
        raise UserError(
            f"takes {texts[0]} as text in the middle of its model", graph.path, hint="use `ferry run`"
        )
    return step


def _with_moved_tables(step: Step, moves: Mapping[str, str]) -> Step:
    """The pipeline finds its own files. These are those of the tables in the middle of the model."""
    graph, nodes = step.graph, []
    moves = {old.rstrip("/\\"): os.path.abspath(os.path.expanduser(new)) for old, new in moves.items()}
    filling = graph.needed(hosting.table_fillers(graph, step.nodes))
    for node in paths.constants(replace(graph, nodes={each.name: each for each in filling})):
        moved = [os.fsencode(paths.moved(path, moves)) for path in paths.named_by([node])]
        nodes.append(constant(node.name, np.array(moved, object).reshape(node.attrs["value"].shape)))
    return replace(step, graph=with_nodes(graph, nodes)) if nodes else step


def lost_weights(step: Step, restored: Collection[str]) -> list[str]:
    """An optimizer's slots may start anew. Weights that its saver left out, the program loaded from elsewhere."""
    graph = step.graph
    trained = {name for optimizer in step.optimizers for name in optimizer.variables}
    changed = {
        node_name(graph.origin(x)) for node in step.nodes if opsets.writes(node.op) for x in node.inputs
    }

    def is_lost(variable: Variable) -> bool:
        if variable.name in trained:
            return True
        start = graph.constant(variable.initial_value) if variable.initial_value else None
        is_in_graph = start is not None and start.any()
        return bool(variable.shape) and variable.name not in changed and not is_in_graph

    return [name for name in _fresh(step, restored) if is_lost(graph.variables[name])]


def note_start(step: Step, restored: Collection[str], number: int, emit: events.Emit) -> None:
    text = f"Going on from step {number:,}"
    if step.graph.checkpoint:
        text += f" of {as_given(step.graph.checkpoint)}"
    if fresh := _fresh(step, restored):
        text += f"; it lacks {some(fresh, limit=2)}, which start from their initializers"
    emit(events.Note(text))


def _fresh(step: Step, restored: Collection[str]) -> list[str]:
    """But for those that ferry has added."""
    absent = (name for name in step.variables if name not in restored and not name.startswith("ferry/"))
    return [name for name in absent if not step.graph.variables[name].local]

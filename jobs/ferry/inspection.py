"""`ferry inspect`: what a checkpoint holds, and whether it is sound."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ferry.runs import buckets
from ferry.runs.folders import read_counter
from ferry.weights import models
from ferry_convert import Checkpoint, open_model, progress
from ferry_convert.inventory import Inventory, Kind
from ferry_core import events
from ferry_core.errors import UserError, as_given, some

if TYPE_CHECKING:
    from ferry.graph.summary import GraphSummary

_LONGEST_SHOWN_VALUE = 4  # numbers


@dataclass(frozen=True)
class TensorInfo:
    name: str
    kind: str  # weight, optimizer state, run position or unknown
    dtype: str
    shape: tuple[int, ...]
    bytes: int


@dataclass(frozen=True)
class Inspection:
    path: str
    format: str
    family: str  # gpt2, bert or unknown
    sizes: Mapping[str, int]
    heads: int | None
    heads_from: str | None
    position: Mapping[str, Any]  # the values of the step counters
    tensors: tuple[TensorInfo, ...]
    skipped: Mapping[str, str]  # stored entries that are not tensors of the model, each with why
    verified: bool  # whether every tensor was read
    problems: tuple[str, ...]  # empty if the checkpoint is sound
    counter: int | None = None  # what GPT-2's trainers keep in the folder's file of that name
    graph: GraphSummary | None = None  # if a TF checkpoint has one beside it
    container: str | None = (
        None  # what the path is, if not a checkpoint: a SavedModel, a frozen graph, a Keras file
    )


def inspect(
    path: str | os.PathLike[str],
    *,
    model_name: str | None = None,
    n_head: int | None = None,
    verify: bool = True,
    batches: str | None = None,
    emit: events.Emit = events.ignore,
) -> Inspection:
    """Describe a checkpoint of any format. With `verify`, read every tensor, which checks its checksum.

    `batches` gives the sizes that its graph leaves open.
    """
    checkpoint, container = _open(path, emit)
    inventory = models.take_inventory(checkpoint, buckets.local_model(model_name, emit), n_head, emit)
    graph = _graph(os.fspath(path), checkpoint, batches, emit)
    if graph and inventory.family == "unknown":
        weights = {name: Kind.WEIGHT for name in graph.weights if name in checkpoint}
        inventory = replace(inventory, kinds={**inventory.kinds, **weights})
    problems = list(inventory.misshapen)
    if inventory.missing:
        problems.append(f"missing: {some(inventory.missing, limit=len(inventory.missing))}")
    position: dict[str, Any] = {}
    if verify:
        position, damage = _read_everything(progress.reporting(checkpoint, "checking", emit), inventory)
        problems += damage
    tensors = tuple(
        TensorInfo(name, str(inventory.kinds[name]), tensor.dtype.name, tensor.shape, tensor.nbytes)
        for name, tensor in checkpoint.lazy.items()
    )
    return Inspection(
        path=as_given(checkpoint.path),
        format=checkpoint.format,
        family=inventory.family,
        sizes=inventory.sizes,
        heads=inventory.heads,
        heads_from=inventory.heads_from,
        position=position,
        tensors=tensors,
        skipped=checkpoint.skipped,
        verified=verify,
        problems=tuple(problems),
        counter=_counter(checkpoint, emit),
        graph=graph,
        container=container,
    )


def _open(path: str | os.PathLike[str], emit: events.Emit) -> tuple[Checkpoint, str | None]:
    """The tensors at `path`, of which a frozen graph has none, and what holds them if that is no checkpoint."""
    from ferry_convert import keras
    from ferry_graph import find_graph

    local = Path(buckets.local_checkpoint(path, emit) if not _is_graph_file(path) else path).expanduser()
    if model := keras.find_model(local):
        return open_model(model, emit), keras.describe(model)
    saved_model = next(
        (x for x in (local, *local.glob("saved_model.pb*")) if x.stem == "saved_model" and x.is_file()), None
    )
    if (
        saved_model
        and (variables := saved_model.with_name("variables")).is_dir()
        and any(variables.iterdir())
    ):
        return open_model(variables, emit), "a SavedModel"
    if saved_model:
        return Checkpoint(saved_model, "none", {}), "a SavedModel"
    try:
        return open_model(local.parent if local.suffix == ".pbtxt" else local, emit), None
    except UserError:
        if (graph := find_graph(local)) and _is_graph_file(graph):
            return Checkpoint(graph, "none", {}), "a graph without a checkpoint, as when it is frozen"
        raise


def _is_graph_file(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix in (".pb", ".pbtxt") and not buckets.is_url(path)


def _graph(given: str, checkpoint: Checkpoint, batches: str | None, emit: events.Emit) -> GraphSummary | None:
    from ferry.graph.keras import as_run
    from ferry.graph.summary import GraphSummary, summarize
    from ferry_convert import keras
    from ferry_graph import find_graph

    prefix = checkpoint.path if checkpoint.format.startswith("tf1") else None
    file: Path | None
    if model := keras.find_model(checkpoint.path):
        try:
            built = as_run(model, emit)
        except UserError as error:
            return GraphSummary(as_given(model), why_not=f"it {error.cause}", instead=error.hint)
        return replace(summarize(given, built, None, batches, emit), path=as_given(model))
    if checkpoint.format == "none":
        file = checkpoint.path
    elif prefix is None:
        return None
    elif buckets.is_url(given):
        file = buckets.local_graph(as_given(prefix), emit)
    elif prefix.parts[-2:] == ("variables", "variables") and (saved_model := find_graph(prefix.parents[1])):
        file = saved_model
    else:
        file = find_graph(given if _is_graph_file(given) else prefix)
    return summarize(given, file, prefix, batches, emit) if file else None


def _counter(checkpoint: Checkpoint, emit: events.Emit) -> int | None:
    try:
        return read_counter(checkpoint.folders[-1])
    except UserError as error:
        emit(events.Note(str(error), warning=True))
        return None


def _read_everything(checkpoint: Checkpoint, inventory: Inventory) -> tuple[dict[str, Any], list[str]]:
    """The run's position, and a line for each thing that is wrong with the stored numbers."""
    position, not_finite = {}, []
    failures: dict[str | None, list[UserError]] = {}
    for name, kind in inventory.kinds.items():
        try:
            array = checkpoint[name]
        except UserError as error:
            failures.setdefault(error.path, []).append(error)
            continue
        if kind is not Kind.UNKNOWN and not np.isfinite(array).all():
            not_finite.append(name)
        elif kind is Kind.POSITION and array.dtype.kind in "iu" and array.size <= _LONGEST_SHOWN_VALUE:
            position[name] = array.tolist()
    problems = [f"{first} ({1 + len(rest)} unreadable)" for first, *rest in failures.values()]
    if not_finite:
        problems.append(f"NaN or infinity in {some(not_finite)}")
    return position, problems

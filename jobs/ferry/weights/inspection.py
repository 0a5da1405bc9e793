"""`ferry inspect`: what a checkpoint holds, and whether it is sound."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ferry.runs import buckets
from ferry.runs.folders import read_counter
from ferry.weights import models
from ferry_convert import Checkpoint, families, open_model, progress
from ferry_convert.heads import POOLER
from ferry_convert.inventory import Inventory, Kind, classify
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


def inspect(
    path: str | os.PathLike[str],
    *,
    model_name: str | None = None,
    n_head: int | None = None,
    verify: bool = True,
    emit: events.Emit = events.ignore,
) -> Inspection:
    """Describe a checkpoint of any format. With `verify`, read every tensor, which checks its checksum."""
    folder, name = os.path.split(path)
    stored = folder or os.curdir if name.endswith(".pbtxt") else path
    checkpoint = open_model(buckets.local_checkpoint(stored, emit), emit)
    inventory = take_inventory(checkpoint, buckets.local_model(model_name, emit), n_head, emit)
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
        graph=_graph(path, checkpoint, emit) if checkpoint.format == "tf1" else None,
    )


def _graph(given: str | os.PathLike[str], checkpoint: Checkpoint, emit: events.Emit) -> GraphSummary | None:
    from ferry.graph.summary import summarize
    from ferry_graph import find_graph

    if buckets.is_url(given):
        file = buckets.local_graph(as_given(checkpoint.path), emit)
    else:
        file = find_graph(given if os.fspath(given).endswith(".pbtxt") else checkpoint.path)
    return summarize(file) if file else None


def take_inventory(
    checkpoint: Checkpoint, model_name: str | None, n_head: int | None, emit: events.Emit
) -> Inventory:
    """Classify a checkpoint, with the help of the model that it was trained from."""
    family = families.recognise(checkpoint.shapes)
    model = models.stated_config(model_name, family.name, emit) if model_name and family else None
    inventory = classify(checkpoint, n_head, model)
    for warning in inventory.warnings:
        emit(events.Note(warning, warning=True))
    if family is families.BERT and not any(
        name in checkpoint or name in inventory.missing for name in POOLER
    ):
        emit(
            events.Note(
                f"{as_given(checkpoint.path)} has no pooler, which only heads on whole sequences need"
            )
        )
    return inventory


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
    return position, problems + [f"NaN or infinity in {some(not_finite)}"] * bool(not_finite)

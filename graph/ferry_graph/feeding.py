"""Checking arrays against the tensors that they are fed to, and dealing them to calls and shards."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferry_core.errors import UserError
from ferry_graph import opsets
from ferry_graph.graph import Graph, Node, tensor_name
from ferry_graph.inputs import Input, describe
from ferry_graph.saving import fits


@dataclass(frozen=True)
class Call:
    """One `Session.run`."""

    targets: tuple[str, ...]  # ops
    fetches: tuple[str, ...]  # the loss in the last call, and the rate in the last that uses it
    inputs: tuple[Input, ...]


def is_input(node: Node) -> bool:
    return node.op in opsets.SOURCES


def features(graph: Graph) -> dict[str | None, str]:
    """The tensor of each feature that a pipeline gives. A TPU's infeed wins over the host's iterator."""
    sources = sorted(graph.of_type(*opsets.SOURCES), key=lambda node: node.replicated)
    counts = [
        (node.name, len(node.attrs.get("output_types", node.attrs.get("dtypes", ())))) for node in sources
    ]
    described = [describe(graph, f"{name}:{index}") for name, count in counts for index in range(count)]
    return {each.feature: each.name for each in described}


def deal(graph: Graph, calls: Sequence[Call], given: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each call's feeds, from arrays under their tensors' names. A tensor that is no input goes to all as it is.

    An input that several calls read may have a leading axis with an entry for each of those calls. With several
    shards the next axis is the shard's, or else the rows are dealt evenly.
    """
    inputs = dict.fromkeys(each for call in calls for each in call.inputs)
    if absent := [
        f"{each.name} ({each.feature})" if each.feature else each.name
        for each in inputs
        if each.name not in given
    ]:
        hint = "put it in the batches or, if it is a setting, give it with --feed=NAME=VALUE"
        raise UserError(f"needs a value for {', '.join(absent)}", graph.path, hint=hint)
    others = {name: value for name, value in given.items() if not is_input(graph.node(name))}
    dealt = [dict(others) for _ in calls]
    for each in inputs:
        readers = [feeds for feeds, call in zip(dealt, calls, strict=True) if each in call.inputs]
        for feeds, part in zip(readers, _deal(graph, each, given[each.name], len(readers)), strict=True):
            feeds[each.name] = part
    return dealt


def as_constants(graph: Graph, values: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Each value under its tensor's name, in that tensor's dtype."""
    constants = {}
    for name, value in values.items():
        node, tensor = graph.node(name), describe(graph, tensor_name(name))
        dtype = tensor.dtype or node.attrs.get("DstT") or node.attrs.get("T")
        constants[tensor.name] = array = _cast(graph, tensor.name, np.asarray(value), dtype)
        if not fits(array.shape, tensor.shape):
            raise UserError(
                f"takes {tensor.name} in shape {_shown(tensor.shape)}, not {array.shape}", graph.path
            )
    return constants


def _deal(graph: Graph, wanted: Input, value: Any, calls: int) -> list[Any]:
    value = _cast(graph, wanted.name, value if hasattr(value, "shape") else np.asarray(value), wanted.dtype)
    shards = graph.shards if graph.node(wanted.name).replicated else 1

    def sharded(array: Any) -> Any:
        if shards == 1:
            return array if fits(array.shape, wanted.shape) else None
        if array.shape[:1] == (shards,) and fits(array.shape[1:], wanted.shape):
            return array
        divides = array.ndim and not len(array) % shards
        rows = array.reshape(shards, len(array) // shards, *array.shape[1:]) if divides else None
        return rows if divides and fits(rows.shape[1:], wanted.shape) else None  # type: ignore[union-attr]

    if (whole := sharded(value)) is not None:
        return [whole] * calls
    if value.shape[:1] == (calls,) and sharded(value[0]) is not None:
        return [sharded(value[call]) for call in range(calls)]
    where = f" on each of {shards} shards" if shards > 1 else ""
    where += f" in each of {calls} calls" if calls > 1 else ""
    raise UserError(
        f"takes {wanted.name} in shape {_shown(wanted.shape)}{where}, not {value.shape}", graph.path
    )


def _cast(graph: Graph, name: str, value: Any, dtype: np.dtype | None) -> Any:
    """NumPy's arrays are converted if no number changes but by rounding. JAX's are converted by the engine."""
    if not isinstance(value, np.ndarray | np.generic) or dtype is None or value.dtype == dtype:
        return value
    if value.dtype.kind in "SU" and dtype.kind == "O":
        return (np.char.encode(np.asarray(value)) if value.dtype.kind == "U" else value).astype(dtype)
    if value.dtype.kind in "biufV" and dtype.kind != "O":
        with np.errstate(invalid="ignore"):
            converted = value.astype(dtype)
        if dtype.kind not in "biu" or np.array_equal(converted, value):
            return converted
    raise UserError(
        f"takes {name} as {'text' if dtype.kind == 'O' else dtype}, which its values are not", graph.path
    )


def _shown(shape: tuple[int | None, ...] | None) -> str:
    return str(shape).replace("None", "any")

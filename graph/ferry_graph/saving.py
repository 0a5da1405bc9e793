"""A graph's variables, and their places in a checkpoint."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from tensorboard.compat.proto.variable_pb2 import VariableDef

from ferry_convert import open_checkpoint
from ferry_convert.checkpoint import Checkpoint, LazyTensor
from ferry_core.errors import UserError
from ferry_graph import opsets
from ferry_graph.graph import Graph, Variable, node_name, output_index
from ferry_graph.protos import OPAQUE, STRING, decoding

RESTORES = ("RestoreV2", "RestoreSlice")
_ASSIGNS = ("Assign", "AssignVariableOp")


def find_variables(graph: Graph) -> dict[str, Variable]:
    """Every variable of numbers. A bare GraphDef has no collections, so all of its variables count as trainable."""
    trainable, local = (declared(graph, key) for key in ("trainable_variables", "local_variables"))
    described = declared(graph, "variables") | trainable | local
    restored = _restored_by_saver(graph)
    variables = {}
    for node in graph.of_type(*opsets.VARIABLES):
        name, dtype = node.name, node.attrs["dtype"]
        if dtype in (STRING, OPAQUE):
            continue
        proto = described.get(name, VariableDef())
        part = proto.save_slice_info_def
        key, whole_shape, region = restored.get(name) or (
            part.full_name or name,
            tuple(part.full_shape) or None,
            tuple(slice(at, at + size) for at, size in zip(part.var_offset, part.var_shape, strict=True)),
        )
        variables[name] = Variable(
            name,
            dtype,
            node.attrs.get("shape"),
            trainable=name in trainable or not described,
            local=name in local,
            initial_value=_initial_value(graph, name, proto),
            saved_as=key,
            in_saver=name in restored,
            whole_shape=whole_shape,
            region=region,
        )
    return variables


def declared(graph: Graph, collection: str) -> dict[str, Any]:
    """The VariableDefs in a collection, by their node's name."""
    collections = graph.meta.collection_def
    listed = collections[collection].bytes_list.value if collection in collections else ()
    with decoding(graph.path):
        return {node_name(proto.variable_name): proto for proto in map(VariableDef.FromString, listed)}


def _initial_value(graph: Graph, name: str, proto: Any) -> str | None:
    """`init_from_checkpoint` replaces the declared initializer by a read of another file, and leaves the first."""
    for assign in (graph.nodes.get(proto.initializer_name), graph.nodes.get(f"{name}/Assign")):
        if assign and assign.op in _ASSIGNS and graph.node(graph.origin(assign.inputs[1])).op not in RESTORES:
            return assign.inputs[1]
    return None


def _restored_by_saver(graph: Graph) -> dict[str, tuple[str, tuple[int, ...] | None, tuple[slice, ...]]]:
    """The key and the slice that each variable is restored from. A saver may rename them, so its own ops are read."""
    name = graph.meta.saver_def.restore_op_name
    savers = (
        [name] if name in graph.nodes else [each for each in graph.nodes if each.endswith("/restore_all")]
    )
    restored = {}
    for node in graph.needed(savers[-1:]):
        if (
            node.op in _ASSIGNS
            and (read := graph.node(tensor := graph.origin(node.inputs[1]))).op in RESTORES
        ):
            keys, slices = map(graph.constant, read.inputs[1:])
            if keys is not None and slices is not None and keys.dtype == slices.dtype == STRING:
                key, spec = (each.flat[output_index(tensor)].decode() for each in (keys, slices))
                restored[node_name(node.inputs[0])] = key, *_parse_slice(spec)
    return restored


def _parse_slice(spec: str) -> tuple[tuple[int, ...] | None, tuple[slice, ...]]:
    """As in "10 4 0,5:-": the whole shape, then a start and a length, or a dash, for each axis."""
    if not spec:
        return None, ()
    *shape, axes = spec.split()
    bounds = [
        None if axis == "-" else [int(number) for number in axis.split(",")] for axis in axes.split(":")
    ]
    return tuple(map(int, shape)), tuple(
        slice(each[0], sum(each)) if each else slice(None) for each in bounds
    )


def restore(graph: Graph, names: Iterable[str] | None = None) -> Checkpoint:
    """Those of the named variables, by default all, that the graph's checkpoint holds. Each is read when looked up.

    The others start from their initializers. But a weight that the program itself would restore must be there.
    """
    wanted = [graph.variables[name] for name in (graph.variables if names is None else names)]
    if graph.checkpoint is None:
        if wanted:
            raise UserError("has variables, but no checkpoint beside it", graph.path)
        return Checkpoint(graph.path, "tf1", {})
    stored = open_checkpoint(graph.checkpoint)
    hint = f"is it a save of the graph in {graph.path.name}?"
    if not any(variable.saved_as in stored for variable in graph.variables.values()):
        raise UserError("holds none of the graph's variables", stored.path, hint=hint)
    lazy = {}
    for variable in wanted:
        if variable.saved_as not in stored:
            if variable.in_saver and variable.trainable and graph.meta.collection_def:
                raise UserError(f"lacks the weight {variable.saved_as}", stored.path, hint=hint)
            continue
        whole, expected = stored.lazy[variable.saved_as], variable.whole_shape or variable.shape
        if not fits(whole.shape, expected):
            cause = f"has {variable.saved_as} in shape {whole.shape}, where the graph has {expected}"
            raise UserError(cause, stored.path, hint=hint)
        shape = np.broadcast_to(0, whole.shape)[variable.region].shape
        lazy[variable.name] = LazyTensor(shape, variable.dtype, partial(_read, whole, variable))
    return stored.holding(lazy)


def _read(whole: LazyTensor, variable: Variable) -> np.ndarray:
    return np.asarray(whole.read()[variable.region]).astype(variable.dtype, copy=False)


def fits(shape: tuple[int, ...], declared: tuple[int | None, ...] | None) -> bool:
    return declared is None or (
        len(shape) == len(declared)
        and all(want in (None, size) for size, want in zip(shape, declared, strict=True))
    )


def to_checkpoint(graph: Graph, values: Mapping[str, Any]) -> Checkpoint:
    """The variables under the keys that the graph's saver restores, with the parts of each joined. It is lazy."""
    parts: dict[str, list[Variable]] = {}
    for name in values:
        parts.setdefault(graph.variables[name].saved_as, []).append(graph.variables[name])

    def read(variables: list[Variable]) -> np.ndarray:
        if variables[0].whole_shape is None:
            return np.asarray(values[variables[0].name], variables[0].dtype)
        whole = np.zeros(variables[0].whole_shape, variables[0].dtype)
        for variable in variables:
            whole[variable.region] = values[variable.name]
        return whole

    lazy = {
        key: LazyTensor(
            each[0].whole_shape or np.shape(values[each[0].name]), each[0].dtype, partial(read, each)
        )
        for key, each in parts.items()
    }
    return Checkpoint(graph.path, "tf1", lazy)

"""New nodes, for the passes that rewrite a graph. A rewritten graph is run, and never saved."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tensorboard.compat.proto.attr_value_pb2 import AttrValue
from tensorboard.compat.proto.tensor_shape_pb2 import TensorShapeProto

from ferry_convert.bundle.entries import DTYPE_CODES
from ferry_graph.graph import Graph, Node, sort
from ferry_graph.protos import STRING, Attributes

INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)
ANY_SHAPE = AttrValue(shape=TensorShapeProto(unknown_rank=True))
RESOURCE = AttrValue(type="DT_RESOURCE")


def make(name: str, op: str, inputs: Sequence[str] = (), controls: Sequence[str] = (), **attrs: Any) -> Node:
    protos = {key: attribute(value) for key, value in attrs.items()}
    return Node(name, op, tuple(inputs), tuple(controls), Attributes(protos))


def constant(name: str, value: np.ndarray, controls: Sequence[str] = (), **attrs: Any) -> Node:
    return make(name, "Const", (), controls, dtype=value.dtype, value=value, **attrs)


def with_nodes(graph: Graph, nodes: Iterable[Node]) -> Graph:
    """Each of `nodes` is added, or replaces the one of its name."""
    return replace(graph, nodes=sort({**graph.nodes, **{node.name: node for node in nodes}}))


def attribute(value: Any) -> AttrValue:
    """A tuple is a shape."""
    proto = AttrValue()
    if isinstance(value, AttrValue):
        proto.CopyFrom(value)
    elif isinstance(value, bool):
        proto.b = value
    elif isinstance(value, int):
        proto.i = value
    elif isinstance(value, str):
        proto.s = value.encode()
    elif isinstance(value, np.dtype):
        proto.type = _code(value)
    elif isinstance(value, tuple):
        _fill(proto.shape, value)
    else:
        proto.tensor.dtype = _code(value.dtype)
        _fill(proto.tensor.tensor_shape, value.shape)
        if value.dtype == STRING:
            proto.tensor.string_val.extend(value.flat)
        else:
            proto.tensor.tensor_content = value.tobytes()
    return proto


def _code(dtype: np.dtype) -> Any:
    return "DT_STRING" if dtype == STRING else DTYPE_CODES[dtype]


def _fill(proto: Any, shape: Sequence[int]) -> None:
    proto.SetInParent()
    for size in shape:
        proto.dim.add(size=size)

"""The graph of a running program. It grows, and TensorFlow has noted on each node what no saved graph says.

`ferry_tf1.graph.describing` writes those notes, as attributes.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from tensorboard.compat.proto.attr_value_pb2 import AttrValue
from tensorboard.compat.proto.meta_graph_pb2 import MetaGraphDef
from tensorboard.compat.proto.types_pb2 import DT_FLOAT_REF, DT_RESOURCE, DT_STRING

from ferry_convert.bundle.entries import DTYPE_CODES
from ferry_graph import opsets
from ferry_graph.graph import Graph, Node, Nodes, Variable, node_name, output_index, sort
from ferry_graph.protos import OPAQUE, STRING, decode_dtype

DTYPES, STATEFUL, NO_CPU_KERNEL = "_dtypes", "_stateful", "_no_cpu_kernel"
ON_HOST = "_on_host"  # a pass's own note


def empty(path: Path) -> Graph:
    """`path` is only for messages."""
    return Graph(path, MetaGraphDef(), {}, {})


def with_variables(graph: Graph, trainable: Collection[str]) -> Graph:
    """Its variables are those that JAX can hold: they have numbers, and no other node shares their storage."""
    owners: dict[tuple[str, str], str] = {}
    shared = set()
    for node in graph.of_type(*opsets.VARIABLES):
        storage = node.attrs.get("container", ""), node.attrs.get("shared_name") or node.name
        if owners.setdefault(storage, node.name) != node.name:
            shared |= {node.name, owners[storage]}
    variables = {
        node.name: variable(node, node.name in trainable)
        for node in graph.of_type(*opsets.VARIABLES)
        if holds_numbers(node.attrs["dtype"]) and node.name not in shared
    }
    return replace(graph, variables=variables)


def variable(node: Node, trainable: bool = False) -> Variable:
    dtype, shape = node.attrs["dtype"], node.attrs.get("shape")
    return Variable(node.name, dtype, shape, trainable, False, None, saved_as=node.name, in_saver=True)


def type_codes(node: Node) -> Sequence[int]:
    """Of its outputs, as TensorFlow numbers them."""
    return node.attrs.protos[DTYPES].list.type


def type_code(graph: Graph, tensor: str) -> int:
    return type_codes(graph.nodes[node_name(tensor)])[output_index(tensor)]


def dtype_of(graph: Graph, tensor: str) -> np.dtype:
    return decode_dtype(type_code(graph, tensor))


def is_ref(code: int) -> bool:
    return code >= DT_FLOAT_REF


def without_ref(code: int) -> int:
    return code % (DT_FLOAT_REF - 1)


def holds_numbers(dtype: np.dtype) -> bool:
    return dtype not in (STRING, OPAQUE)


def is_float(dtype: np.dtype) -> bool:
    return holds_numbers(dtype) and dtype.kind not in "biu"


def code_of(dtype: np.dtype) -> int:
    return DT_STRING if dtype == STRING else DTYPE_CODES[dtype]


def type_attribute(code: int) -> AttrValue:
    return AttrValue(type=code)


def types_attribute(codes: Iterable[int]) -> AttrValue:
    return AttrValue(list={"type": list(codes)})


def giving(*dtypes: np.dtype | int) -> dict[str, AttrValue]:
    """The note for a new node with these outputs."""
    return {DTYPES: types_attribute(x if isinstance(x, int) else code_of(x) for x in dtypes)}


def noted(nodes: Nodes, before: Nodes) -> dict[str, Node]:
    """Sorted, after a pass that knows nothing of notes. What it added has the type of its attribute."""
    for name, node in nodes.items():
        if DTYPES not in node.attrs:
            protos = node.attrs.protos
            own = [protos[key].type for key in ("dtype", "T") if key in protos and node.op != "NoOp"][:1]
            own = [] if opsets.writes(node.op) else [DT_RESOURCE] if node.op == "VarHandleOp" else own
            own = list(protos["T"].list.type) if node.op == "IdentityN" else own
            protos[DTYPES] = before[name].attrs.protos[DTYPES] if name in before else types_attribute(own)
    return sort(nodes)

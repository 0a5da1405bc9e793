"""A graph as plain data: nodes, and the edges between them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ferry_graph.protos import Attributes


def tensor_name(name: str) -> str:
    """`name` with its output's index, which TensorFlow lets one leave out when it is 0."""
    return name if ":" in name else f"{name}:0"


def node_name(tensor: str) -> str:
    return tensor.partition(":")[0]


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    op: str
    inputs: tuple[str, ...]  # tensors, as "node:index"
    controls: tuple[str, ...]  # nodes that must run first
    attrs: Mapping[str, Any]

    @classmethod
    def decode(cls, proto: Any) -> Node:
        inputs = tuple(tensor_name(name) for name in proto.input if not name.startswith("^"))
        controls = tuple(name[1:] for name in proto.input if name.startswith("^"))
        return cls(proto.name, proto.op, inputs, controls, Attributes(proto.attr))

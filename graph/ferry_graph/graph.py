"""A graph as plain data: nodes, the edges between them, functions and variables."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ferry_core.errors import UserError
from ferry_graph import opsets
from ferry_graph.protos import Attributes, PartialShape, decoding

# Ops whose output is their first input, so that a variable or a constant is still that behind them.
ALIASES = {"Identity", "RefIdentity", "Enter", "RefEnter", "Switch", "RefSwitch", "TPUReplicatedInput"}


def tensor_name(name: str) -> str:
    """`name` with its output's index, which TensorFlow lets one leave out when it is 0."""
    return name if ":" in name else f"{name}:0"


def node_name(tensor: str) -> str:
    return tensor.partition(":")[0]


def output_index(tensor: str) -> int:
    return int(tensor.partition(":")[2] or 0)


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    op: str
    inputs: tuple[str, ...]  # tensors, as "node:index"
    controls: tuple[str, ...]  # nodes that must run first
    attrs: Attributes
    device: str = ""  # where the program pinned it

    @classmethod
    def decode(cls, proto: Any) -> Node:
        inputs = tuple(tensor_name(name) for name in proto.input if not name.startswith("^"))
        controls = tuple(name[1:] for name in proto.input if name.startswith("^"))
        return cls(proto.name, proto.op, inputs, controls, Attributes(proto.attr), proto.device)

    @property
    def used_inputs(self) -> tuple[str, ...]:
        return self.inputs[: opsets.REPORTERS.get(self.op)]

    @property
    def parents(self) -> list[str]:
        return [*map(node_name, self.used_inputs), *self.controls]

    @property
    def replicated(self) -> bool:
        """Whether each shard of a TPU runs its own copy."""
        return "_tpu_replicate" in self.attrs

    def output_shape(self, index: int = 0) -> PartialShape:
        """What TensorFlow inferred, if the file records it."""
        shapes = self.attrs.get("_output_shapes", ())
        return shapes[index] if index < len(shapes) else None


Nodes = Mapping[str, Node]


@dataclass(frozen=True, eq=False)
class Function:
    nodes: Nodes  # each parameter is a node of the op _Arg
    parameters: tuple[str, ...]
    results: tuple[str, ...]
    effects: tuple[str, ...]  # nodes that run even if no result needs them
    required: tuple[str, ...] = ()  # those that run even where TensorFlow prunes the function


@dataclass(frozen=True)
class Variable:
    name: str  # of its node
    dtype: np.dtype
    shape: PartialShape
    trainable: bool
    local: bool  # in `local_variables`, which TensorFlow does not save
    initial_value: str | None  # a tensor
    saved_as: str  # its key in a checkpoint
    in_saver: bool  # whether the program's own saver restores it
    whole_shape: tuple[int, ...] | None = None  # for one part of a partitioned variable
    region: tuple[slice, ...] = ()  # and where that part lies


@dataclass(eq=False)
class Graph:
    """A TPU's training loop is already reduced to one iteration, with every name kept: see `tpu.py`."""

    path: Path
    meta: Any  # the MetaGraphDef, as it was stored
    nodes: Nodes
    functions: Mapping[str, Function]
    variables: Mapping[str, Variable] = field(default_factory=dict)
    checkpoint: Path | None = None

    @cached_property
    def shards(self) -> int:
        """How many replicas a TPU graph has; 1 for any other."""
        counts = [node.attrs.get("num_replicas", 1) for node in self.of_type("TPUReplicateMetadata")]
        return max([1, *counts])

    @cached_property
    def consumers(self) -> Mapping[str, list[Node]]:
        """For each node, those that take one of its outputs."""
        consumers: dict[str, list[Node]] = {name: [] for name in self.nodes}
        for node in self.nodes.values():
            for tensor in node.inputs:
                consumers[node_name(tensor)].append(node)
        return consumers

    def of_type(self, *ops: str) -> list[Node]:
        return [node for node in self.nodes.values() if node.op in ops]

    def collection(self, key: str) -> list[str]:
        """The tensors or ops in a collection."""
        listed = self.meta.collection_def[key].node_list.value if key in self.meta.collection_def else ()
        return [name for name in listed if node_name(name) in self.nodes]

    def node(self, name: str) -> Node:
        """The node of that name, or that gives that tensor."""
        base, _, index = name.partition(":")
        if base not in self.nodes or not (index or "0").isdecimal():
            near = difflib.get_close_matches(base, self.nodes, 3)
            hint = f"did you mean {' or '.join(near)}?" if near else None
            raise UserError(f"has no op or tensor named {name!r}", self.path, hint=hint)
        return self.nodes[base]

    def origin(self, tensor: str, through: Collection[str] = ALIASES) -> str:
        return origin(self.nodes, tensor, through)

    def constant(self, tensor: str) -> np.ndarray | None:
        """The value of a Const, behind aliases and casts."""
        node = self.node(self.origin(tensor, {*ALIASES, "Cast"}))
        with decoding(self.path):
            return node.attrs["value"] if node.op == "Const" else None

    def needed(self, targets: Iterable[str], fed: Collection[str] = ()) -> list[Node]:
        """The nodes that these ops and tensors need, in order, down to the inputs and to what is fed."""
        targets = list(targets)
        for name in targets:
            self.node(name)
        return needed(self.nodes, targets, fed)

    def with_functions(self, nodes: Iterable[Node]) -> Iterator[Node]:
        """`nodes`, and those of every function that they may call."""
        todo, seen = list(nodes)[::-1], set()
        while todo:
            node = todo.pop()
            yield node
            for name in (node.op, *node.attrs.functions()) if self.functions else ():
                if name in self.functions and name not in seen:
                    seen.add(name)
                    called = self.functions[name]
                    todo += needed(called.nodes, [*called.results, *called.effects], stop=())


def origin(nodes: Nodes, tensor: str, through: Collection[str] = ALIASES) -> str:
    while (node := nodes[node_name(tensor)]).op in through and node.inputs:
        tensor = node.inputs[0]
    return tensor


def needed(
    nodes: Nodes, targets: Iterable[str], fed: Collection[str] = (), stop: Collection[str] = opsets.SOURCES
) -> list[Node]:
    """A target is a tensor or a node. As in TensorFlow, a control edge does not run a node that is fed."""
    replaced = set(map(node_name, fed))
    seen: set[str] = set()
    todo = list(targets)
    while todo:
        name = todo.pop()
        if name in fed or name in replaced or node_name(name) in seen:
            continue
        node = nodes[node_name(name)]
        seen.add(node.name)
        if node.op not in stop:
            todo += [*node.used_inputs, *node.controls]
    return [node for name, node in nodes.items() if name in seen]


def in_order(parents: Mapping[str, Iterable[str]]) -> list[str]:
    """The keys, each after those of its parents that are keys, and otherwise as they are given."""
    done: dict[str, bool] = {}
    ordered = []
    for root in parents:
        stack = [] if root in done else [(root, iter(parents[root]))]
        done.setdefault(root, False)
        while stack:
            name, remaining = stack[-1]
            parent = next((each for each in remaining if each in parents and not done.get(each)), None)
            if parent is None:
                done[stack.pop()[0]] = True
                ordered.append(name)
            elif parent in done:
                raise ValueError(f"{parent} depends on itself")
            else:
                done[parent] = False
                stack.append((parent, iter(parents[parent])))
    return ordered


def sort(nodes: Nodes) -> dict[str, Node]:
    """Each node after its inputs, but for the edges that lead back to the top of a loop."""
    back = {name for name, node in nodes.items() if node.op.endswith("NextIteration")}
    parents = {
        name: [
            each
            for each in map(node_name, (*node.inputs, *node.controls))
            if each not in back or not is_merge(node)
        ]
        for name, node in nodes.items()
    }
    for name, listed in parents.items():
        if absent := [each for each in listed if each not in nodes]:
            raise ValueError(f"{name} takes {absent[0]}, which is not in the graph")
    return {name: nodes[name] for name in in_order(parents)}


def is_merge(node: Node) -> bool:
    return node.op in ("Merge", "RefMerge")

"""Keeps the memory that `recompute_grad` and `memory_saving_gradients` save.

Both compute activations a second time, and hold that back with control edges until the gradient needs it. XLA knows
no such edges. It would see that the two computations are the same, and keep the first one's results.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from ferry_graph import opsets
from ferry_graph.editing import make, with_nodes
from ferry_graph.graph import Graph, Node, node_name

BARRIER = "_FerryBarrier"  # gives its first input, once the others are computed

_UNCHANGED = {"Identity", "StopGradient", "Snapshot"}
_UNIQUE = {*opsets.VARIABLES, *opsets.SOURCES, "Enter", "Exit", "Switch", "Merge", "NextIteration"}
_PRODUCTS = ("MatMul", "Conv", "Einsum")


def with_barriers(graph: Graph, nodes: Sequence[Node]) -> Graph:
    """What goes into a repeated computation among `nodes` passes a barrier, with the tensors that it waits for."""
    used = {name for node in nodes for name in node.used_inputs}
    awaited: dict[str, tuple[str, ...]] = {}
    for node in _repeats(nodes):
        own = (
            f"{name}:0"
            for name in node.controls
            if f"{name}:0" in used and "Switch" not in graph.nodes[name].op
        )
        inherited = (name for tensor in node.inputs for name in awaited.get(node_name(tensor), ()))
        if tensors := tuple(dict.fromkeys([*own, *inherited])):
            awaited[node.name] = tensors
    # Small things, such as a schedule, are often computed twice without any such intent.
    products = [name for name in awaited if any(word in graph.nodes[name].op for word in _PRODUCTS)]
    deliberate = {awaited[name] for name in products}
    barriers: dict[Hashable, Node] = {}
    changed = []
    for node in (graph.nodes[name] for name, tensors in awaited.items() if tensors in deliberate):
        inputs, mark = list(node.inputs), {"_tpu_replicate": "ferry"} if node.replicated else {}
        for at, tensor in enumerate(node.inputs):
            if node_name(tensor) not in awaited:
                waiting = tensor, *awaited[node.name]
                barrier = barriers.setdefault(
                    waiting, make(f"{node.name}/ferry_barrier{at}", BARRIER, waiting, **mark)
                )
                inputs[at] = f"{barrier.name}:0"
        changed.append(replace(node, inputs=tuple(inputs)))
    return with_nodes(graph, [*barriers.values(), *changed]) if barriers else graph


def _repeats(nodes: Sequence[Node]) -> list[Node]:
    """Those that give what an earlier node gives, or would if no variable changed."""
    first: dict[tuple[object, ...], str] = {}
    twins: dict[str, str] = {}  # of nodes, and of the tensors that an Identity hands on
    repeats = []

    def source(tensor: str) -> str:
        name, _, index = tensor.partition(":")
        return twins.get(tensor) or f"{twins.get(name, name)}:{index}"

    for node in (node for node in nodes if node.op not in _UNIQUE):
        if node.op in _UNCHANGED:
            twins[f"{node.name}:0"] = source(node.inputs[0])
            repeats += [node] if source(node.inputs[0]) != node.inputs[0] else []
            continue
        protos = node.attrs.protos
        attrs = frozenset(
            (key, protos[key].SerializeToString()) for key in protos if not key.startswith(("_", "seed"))
        )
        twins[node.name] = first.setdefault((node.op, attrs, *map(source, node.inputs)), node.name)
        repeats += [node] if twins[node.name] != node.name else []
    return repeats

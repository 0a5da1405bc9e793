"""The states of recurrent networks that a program may have carried from one step to the next.

Such a program fetches the final state, and feeds it in place of the initial one. The graph has no trace of that.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ferry_graph import blocks, opsets
from ferry_graph.analysis.candidates import is_gradient
from ferry_graph.graph import Graph, Node, is_merge, node_name, output_index

_LONGEST_CELL = 16  # ops on the shortest way from a state to the next
_ZERO_STATE = re.compile(r"[^/]*ZeroState(_\d+)?")
_SAME = ("Identity", "PlaceholderWithDefault")


@dataclass(frozen=True)
class _Hop:
    """One op on the way through a cell. Each unrolled copy of the cell has the same hops."""

    op: str
    slot: int  # the input that is followed
    weights: frozenset[str]
    output: int


def find_states(graph: Graph, nodes: Sequence[Node]) -> dict[str, str]:
    """Each initial state of zeros that the program made itself, and so could feed, with its final state."""
    inside = {node.name for node in nodes if not is_gradient(node.name)}
    states = {}
    for node in nodes:
        if node.name in inside and _is_zeros(graph, node):
            first = f"{node.name}:0"
            if last := _after_loop(graph, first, inside) or _after_copies(graph, first, inside):
                states[first] = last
    return states


def _is_zeros(graph: Graph, node: Node) -> bool:
    if node.op == "Fill":
        value = graph.constant(node.inputs[1])
    else:
        is_array = node.op == "Const" and len(node.attrs.protos["value"].tensor.tensor_shape.dim) > 1
        value = graph.constant(node.name) if is_array else None
    return value is not None and value.dtype.kind == "f" and not value.any()


def _scope(tensor: str) -> str:
    """The scope in which `zero_state` or `tf.zeros` was called."""
    return "/".join(part for part in tensor.split("/")[:-1] if not _ZERO_STATE.fullmatch(part))


def _after_loop(graph: Graph, first: str, inside: Collection[str]) -> str | None:
    users = list(graph.consumers[node_name(first)])
    for user in users:
        users += graph.consumers[user.name] if user.op in _SAME else []
    for enter in (user for user in users if user.op in blocks.ENTERS and user.name in inside):
        owner = "/".join(enter.name.split("/")[:-2])
        # `dynamic_rnn` keeps a state of its own making to itself, and a decoder starts anew for each sentence.
        if owner == _scope(first) or re.search(r"(^|/)decoder(_\d+)?$", owner):
            continue
        merges = filter(is_merge, graph.consumers[enter.name])
        switches = (each for merge in merges for each in graph.consumers[merge.name])
        for switch in (each for each in switches if blocks.is_loop_switch(graph.nodes, each)):
            for leaving in (each for each in graph.consumers[switch.name] if each.op in blocks.EXITS):
                if _has_weights(graph, enter):
                    return f"{leaving.name}:0"
    return None


def _has_weights(graph: Graph, enter: Node) -> bool:
    frame = enter.attrs["frame_name"]
    entering = (node for node in graph.of_type(*blocks.ENTERS) if node.attrs["frame_name"] == frame)
    return any(_weights(graph, node) for node in entering)


def _weights(graph: Graph, node: Node) -> frozenset[str]:
    read = (node_name(graph.origin(name, {"Identity", "ReadVariableOp"})) for name in node.inputs)
    return frozenset(name for name in read if name in graph.variables)


def _after_copies(graph: Graph, first: str, inside: Collection[str]) -> str | None:
    """In an unrolled network the way from one state to the next repeats. It is followed for as long as it does."""
    scope = _scope(first)
    if re.search(r"(^|/)(rnn|fw|bw|BiRNN_[FB]W)(_\d+)?$", scope):  # `static_rnn` made it
        return None
    while same := [x for x in graph.consumers[node_name(first)] if x.op in _SAME and x.name in inside]:
        first = f"{same[0].name}:0"

    def hops(tensor: str) -> list[tuple[_Hop, str]]:
        found = []
        for user in graph.consumers[node_name(tensor)]:
            if tensor in user.inputs and user.op not in opsets.SOURCES and not is_gradient(user.name):
                used = {
                    x for each in graph.consumers[user.name] for x in each.inputs if node_name(x) == user.name
                }
                for output in sorted(used or {f"{user.name}:0"}):
                    slot = user.inputs.index(tensor)
                    found.append((_Hop(user.op, slot, _weights(graph, user), output_index(output)), output))
        return found

    def follow(tensor: str, way: Sequence[_Hop]) -> str | None:
        reached = [tensor]
        for wanted in way:
            reached = [after for each in reached for hop, after in hops(each) if hop == wanted]
        return reached[0] if reached else None

    todo: deque[tuple[str, tuple[_Hop, ...]]] = deque([(first, ())])
    seen = {first}
    while todo:
        tensor, way = todo.popleft()
        if _is_cell(way) and follow(tensor, way):
            while after := follow(tensor, way):
                tensor = after
            return tensor
        for hop, after in hops(tensor) if len(way) < _LONGEST_CELL else ():
            if after not in seen and node_name(after) in inside:
                seen.add(after)
                todo.append((after, (*way, hop)))
    return None


def _is_cell(way: Sequence[_Hop]) -> bool:
    """A running sum, or a stack of layers without weights, repeats too. A cell has weights or gates."""
    ops = [hop.op for hop in way]
    is_gated = ops[:1] == ["Select"] or (len(ops) == 2 and ops[0] == "Mul" and ops[1] in ("Add", "AddV2"))
    return is_gated or any(hop.weights for hop in way)

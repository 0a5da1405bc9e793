"""The switches that a program set from Python in each step, such as `is_training` and `keep_prob`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from ferry_graph import opsets
from ferry_graph.graph import ALIASES, Graph, Node, is_merge, node_name, output_index

_SAME = {*ALIASES, "Cast", "Squeeze", "Reshape", "ReadVariableOp", "PlaceholderWithDefault"}
_DRAWS = re.compile(r"(Stateless)?(RandomUniform|RandomStandardNormal|TruncatedNormal)")
_MASKS = ("Add", "AddV2", "Less", "LessEqual", "Greater", "GreaterEqual")
_NOT_TRAINING = re.compile(r"(?<![a-z])(test|eval|infer|predict|valid|no_?t?_?train|freeze|frozen)|Test|Eval")
_TRAINING = re.compile(r"train|learning_phase", re.IGNORECASE)


def training_value(graph: Graph, nodes: Sequence[Node], switch: Node) -> bool | None:
    """The value of `switch` with which `nodes` draw dropout and use batch statistics. Failing that, its name tells."""
    predicates = _predicates(graph, switch)
    shown = {value for node, value in _branches(graph, nodes, predicates) if _only_trains(node)}
    if len(shown) == 1:
        return shown.pop()
    name = switch.name.rpartition("/")[2]
    if switch.attrs["dtype"].kind != "b":
        return None
    return False if _NOT_TRAINING.search(name) else True if _TRAINING.search(name) else None


def _predicates(graph: Graph, switch: Node) -> dict[str, bool]:
    """The nodes that hand on the switch, with False for those that hand on its opposite."""
    found, todo = {switch.name: True}, [switch.name]
    for name in todo:
        for user in graph.consumers[name]:
            is_same = user.op == "LogicalAnd" or (user.op in _SAME and node_name(user.inputs[0]) == name)
            if user.name not in found and (is_same or user.op == "LogicalNot"):
                found[user.name] = found[name] == is_same
                todo.append(user.name)
    return found


def _branches(graph: Graph, nodes: Sequence[Node], predicates: dict[str, bool]) -> list[tuple[Node, bool]]:
    """The nodes that run for only one value of the switch, each with that value."""
    sides: dict[str, bool | None] = {}
    found: list[tuple[Node, bool]] = []

    def side_of(edge: str) -> bool | None:
        source = graph.nodes[node_name(edge)]
        if source.op.endswith("Switch") and ":" in edge and node_name(source.inputs[1]) in predicates:
            return predicates[node_name(source.inputs[1])] == (output_index(edge) == 1)
        return sides.get(source.name)

    for node in nodes:
        above = {side_of(edge) for edge in (*node.used_inputs, *node.controls)}
        above -= set() if is_merge(node) else {None}
        sides[node.name] = side = above.pop() if len(above) == 1 else None
        found += [] if side is None else [(node, side)]
        if node.op in ("If", "StatelessIf") and (predicate := node_name(node.inputs[0])) in predicates:
            for key, taken in (("then_branch", True), ("else_branch", False)):
                inside = graph.with_functions(graph.functions[node.attrs[key]].nodes.values())
                found += [(each, predicates[predicate] == taken) for each in inside]
    return found


def _only_trains(node: Node) -> bool:
    if re.fullmatch(r"FusedBatchNorm(V\d)?", node.op):
        return node.attrs.get("is_training", True)
    return bool(_DRAWS.fullmatch(node.op)) or opsets.writes(node.op)


def sets_dropout(graph: Graph, setting: Node) -> bool:
    """Whether a draw is compared with this number, or with one minus it."""
    found = [setting.name]
    for name in found:
        for user in graph.consumers[name]:
            if user.op in _MASKS and _has_draw(graph, user.inputs, 3):
                return True
            if (user.op in {*_SAME, "Sub", "Merge"}) and user.name not in found:
                found.append(user.name)
    return False


def _has_draw(graph: Graph, tensors: Iterable[str], depth: int) -> bool:
    """`tf.random.uniform` scales and shifts its draw."""
    nodes = [graph.node(tensor) for tensor in tensors]
    return depth > 0 and any(
        _DRAWS.fullmatch(node.op) or _has_draw(graph, node.inputs, depth - 1) for node in nodes
    )

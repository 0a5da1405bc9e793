"""Find a graph's dropout, as any release of TF1 spells it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from ferry_graph.graph import ALIASES, Graph, Node

_TESTS = {("Cast", "GreaterEqual"), ("Floor", "Add"), ("Floor", "AddV2")}


@dataclass(frozen=True)
class Dropout:
    """TensorFlow spells it `x * scale * cast(uniform >= rate)` or, before 1.14, `x / keep * floor(keep + uniform)`."""

    draw: Node
    test: Node
    mask: Node
    scaling: Node  # which makes up for what is dropped
    noise: str  # the tensor that is tested
    level: str  # what it is tested against

    @property
    def input(self) -> str:
        return self.scaling.inputs[0]

    @property
    def level_keeps(self) -> bool:
        """Whether `level` is the share that is kept, and not the rate."""
        return self.mask.op == "Floor"


def match(graph: Graph, product: Node) -> Dropout | None:
    """Its gradient multiplies by the same mask, and is not dropout."""
    if product.op != "Mul" or "_grad/" in product.name:
        return None
    scaling, mask = map(graph.node, product.inputs)
    if scaling.op not in ("Mul", "RealDiv") or not mask.inputs:
        return None
    test = graph.node(mask.inputs[0])
    if (mask.op, test.op) not in _TESTS:
        return None
    for noise, level in (test.inputs, test.inputs[::-1])[: 2 if mask.op == "Floor" else 1]:
        draw = graph.node(graph.origin(noise, ("Add", "AddV2", "Mul")))
        if draw.op == "RandomUniform" and setting(graph, level) == setting(graph, scaling.inputs[1]):
            return Dropout(draw, test, mask, scaling, noise, level)
    return None


def setting(graph: Graph, tensor: str) -> str:
    """The rate or the share to keep that the program gave, behind `1 - x` and `1 / x`."""
    node = graph.node(tensor := graph.origin(tensor, ALIASES))
    is_derived = node.op in ("Sub", "RealDiv") and graph.constant(node.inputs[0]) == 1
    return setting(graph, node.inputs[1]) if is_derived else tensor


def find(graph: Graph, nodes: Iterable[Node]) -> list[Dropout]:
    return [found for node in nodes if (found := match(graph, node))]

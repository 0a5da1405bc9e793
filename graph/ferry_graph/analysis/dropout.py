"""Find a graph's dropout, and turn it off. No two frameworks draw the same masks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ferry_graph import Graph, Node
from ferry_graph.passes.editing import make, with_nodes


@dataclass(frozen=True)
class Dropout:
    """TensorFlow spells it `x * scale * cast(uniform >= rate)` or, before 1.14, `x / keep * floor(keep + uniform)`."""

    mask: Node
    scaling: Node  # which makes up for what is dropped
    rate: float | None


def find(graph: Graph, nodes: Iterable[Node]) -> Iterator[Dropout]:
    for node in nodes:
        if node.op != "Mul":
            continue
        scaling, mask = map(graph.node, node.inputs)
        if (mask.op, scaling.op) in {(x, y) for x in ("Cast", "Floor") for y in ("Mul", "RealDiv")}:
            test = graph.node(mask.inputs[0])
            if (
                len(test.inputs) == 2
                and (drawn := [_is_uniform(graph, x) for x in test.inputs]).count(True) == 1
            ):
                value = graph.constant(test.inputs[drawn.index(False)])
                rate = None if value is None or value.size != 1 else value.item()
                yield Dropout(mask, scaling, rate if rate is None or mask.op == "Cast" else 1 - rate)


def _is_uniform(graph: Graph, tensor: str) -> bool:
    return graph.node(graph.origin(tensor, ("Add", "AddV2", "Mul"))).op == "RandomUniform"


def turned_off(graph: Graph) -> Graph:
    """Each mask becomes the inverse of its scale, so that the graph's own gradients stay right."""
    nodes = []
    for each in find(graph, graph.nodes.values()):
        mask, factor = each.mask, each.scaling.inputs[1]
        attrs = {"T": each.scaling.attrs["T"]} | ({"_tpu_replicate": "ferry"} if mask.replicated else {})
        noise = next(x for x in graph.node(mask.inputs[0]).inputs if _is_uniform(graph, x))
        ones = make(f"{mask.name}/ferry_ones", "OnesLike", [noise], **attrs)
        undo = "RealDiv" if each.scaling.op == "Mul" else "Mul"
        nodes += [ones, make(mask.name, undo, [f"{ones.name}:0", factor], mask.controls, **attrs)]
    return with_nodes(graph, nodes) if nodes else graph

"""Take the chance out of a graph, so that it can be compared: no two frameworks draw the same numbers."""

from __future__ import annotations

import numpy as np

from ferry_graph.analysis import dropout
from ferry_graph.editing import constant, make, with_nodes
from ferry_graph.graph import Graph

STEADY = 0.5


def without_dropout(graph: Graph) -> Graph:
    """Each mask becomes the inverse of its scale, so that the graph's own gradients stay right."""
    nodes = []
    for each in dropout.find(graph, graph.nodes.values()):
        mask, factor = each.mask, each.scaling.inputs[1]
        attrs = {"T": each.scaling.attrs["T"]} | ({"_tpu_replicate": "ferry"} if mask.replicated else {})
        ones = make(f"{mask.name}/ferry_ones", "OnesLike", [each.noise], **attrs)
        undo = "RealDiv" if each.scaling.op == "Mul" else "Mul"
        nodes += [ones, make(mask.name, undo, [f"{ones.name}:0", factor], mask.controls, **attrs)]
    return with_nodes(graph, nodes) if nodes else graph


def steadied(graph: Graph) -> Graph:
    """Each uniform or normal draw is `STEADY`."""
    nodes = []
    for draw in graph.of_type("RandomUniform", "RandomStandardNormal", "TruncatedNormal"):
        mark, dtype = {"_tpu_replicate": "ferry"} if draw.replicated else {}, draw.attrs["dtype"]
        shape = draw.inputs[0]
        # Its control edge puts it in the same loop or branch.
        value = constant(
            f"{draw.name}/ferry_steady", np.array(STEADY, dtype), [graph.node(shape).name], **mark
        )
        inputs = [shape, f"{value.name}:0"]
        nodes += [
            value,
            make(draw.name, "Fill", inputs, draw.controls, T=dtype, index_type=draw.attrs["T"], **mark),
        ]
    return with_nodes(graph, nodes) if nodes else graph

"""Take the chance out of a sampled loss, as `noise` does out of other draws."""

from __future__ import annotations

import numpy as np

from ferry_graph.analysis.model import terms, text_lifts
from ferry_graph.editing import AttrValue, constant, make, with_nodes
from ferry_graph.graph import Graph
from ferry_graph.passes.noise import STEADY

_RESULTS = AttrValue(list={"type": ["DT_INT64", "DT_FLOAT", "DT_FLOAT"]})


def steadied(graph: Graph) -> Graph:
    """Each sampler gives its likeliest classes, as if `STEADY` draws had repeated one."""
    nodes = []
    for draw in (each for each in graph.of_type(*text_lifts.SAMPLERS) if each.attrs["unique"]):
        chances, count = terms.evaluate(text_lifts.chances(draw), {}), draw.attrs["num_sampled"]
        sampled = np.argsort(-chances, kind="stable")[:count]
        expected = -np.expm1((count + STEADY) * np.log1p(-chances)).astype(np.float32)
        values = {
            "sampled": sampled,
            "table": expected,
            "expected": expected[sampled],
            "axis": np.zeros((), np.int32),
        }
        nodes += [constant(f"{draw.name}/ferry_{name}", value) for name, value in values.items()]
        ids, table, of_sampled, axis, of_true = (f"{draw.name}/ferry_{name}:0" for name in (*values, "true"))
        types = {"Tparams": expected.dtype, "Tindices": sampled.dtype, "Taxis": terms.INT}
        nodes += [
            make(of_true.removesuffix(":0"), "GatherV2", [table, draw.inputs[0], axis], **types),
            make(draw.name, "IdentityN", [ids, of_true, of_sampled], T=_RESULTS),
        ]
    return with_nodes(graph, nodes) if nodes else graph

"""Lets an iterator prepare its next batches while the device works, where the program cannot notice."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ferry_graph import live
from ferry_graph.editing import INT64, constant, make, with_nodes
from ferry_graph.graph import Graph, Node, needed

AHEAD = np.array(2, INT64)
# A pipeline of these, and of ops without state, gives the same batches whenever it runs.
_UNSEEN = (
    "Dataset",
    "Random",
    "TruncatedNormal",
    "SampleDistorted",
    "Assert",
    "HashTable",
    "LookupTableFind",
)


def prefetched(graph: Graph, stateful_ops: frozenset[str]) -> Graph:
    """`stateful_ops` are those in the graph's functions."""
    if graph.of_type("SerializeIterator"):  # a checkpoint would hold the longer pipeline
        return graph
    added: list[Node] = []
    for maker in graph.of_type("MakeIterator"):
        name, iterator = f"{maker.name}/ferry_prefetch", graph.node(graph.origin(maker.inputs[1]))
        if name in graph.nodes or "output_types" not in iterator.attrs:
            continue
        pipeline = graph.with_functions(needed(graph.nodes, maker.inputs[:1], stop=()))
        if any(_is_noticed(node, stateful_ops) for node in pipeline):
            continue
        types = {key: iterator.attrs.protos[key] for key in ("output_types", "output_shapes")}
        notes = live.giving(live.type_code(graph, maker.inputs[0]))
        added += [
            constant(f"{name}/size", AHEAD, **live.giving(INT64)),
            make(name, "PrefetchDataset", [maker.inputs[0], f"{name}/size:0"], **types, **notes),
            replace(maker, inputs=(f"{name}:0", maker.inputs[1])),
        ]
    return with_nodes(graph, added) if added else graph


def _is_noticed(node: Node, stateful_ops: frozenset[str]) -> bool:
    has_state = live.STATEFUL in node.attrs or node.op in stateful_ops
    is_unseen = any(word in node.op for word in _UNSEEN) and not node.op.startswith(
        ("Mutable", "Generator", "Cache")
    )
    return "PyFunc" in node.op or (has_state and not is_unseen)

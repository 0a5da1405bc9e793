"""Lets an iterator prepare its next batches while the device works, where the program cannot notice."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ferry_graph import live
from ferry_graph.editing import INT64, constant, make, with_nodes
from ferry_graph.graph import Graph, Node, needed
from ferry_graph.protos import OPAQUE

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


def sole_readers(graph: Graph, stateful_ops: frozenset[str]) -> list[Node]:
    """The nodes that take an iterator's next batch, where nothing else in the graph could notice an early run."""
    if graph.of_type("IteratorFromStringHandle", "IteratorFromStringHandleV2", "TPUReplicateMetadata"):
        return []
    awaited = {name for node in graph.nodes.values() for name in node.controls}

    def is_sole(reader: Node) -> bool:
        iterator = graph.node(reader.inputs[0])
        others = [x for x in graph.consumers[iterator.name] if x is not reader]
        makers = [x.inputs[0] for x in others if x.op == "MakeIterator"]
        pipeline = graph.with_functions([iterator, *needed(graph.nodes, makers, stop=())])
        return (
            iterator.op in ("Iterator", "IteratorV2", "OneShotIterator")
            and not reader.controls
            and reader.name not in awaited
            and OPAQUE not in reader.attrs["output_types"]
            and all(x.op in ("MakeIterator", "IteratorToStringHandle") for x in others)
            and not any(x is not iterator and _is_noticed(x, stateful_ops) for x in pipeline)
        )

    return list(filter(is_sole, graph.of_type("IteratorGetNext")))


def _is_noticed(node: Node, stateful_ops: frozenset[str]) -> bool:
    has_state = live.STATEFUL in node.attrs or node.op in stateful_ops
    is_unseen = any(word in node.op for word in _UNSEEN) and not node.op.startswith(
        ("Mutable", "Generator", "Cache")
    )
    return "PyFunc" in node.op or (has_state and not is_unseen)

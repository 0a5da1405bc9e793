"""A TPU's infeed and outfeed as plain edges, so that one call reads a batch, runs the shards and takes results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ferry_graph import live, opsets
from ferry_graph.editing import make, with_nodes
from ferry_graph.graph import Graph, Node
from ferry_graph.passes import tpu_loops


def wired(graph: Graph) -> Graph:
    """An infeed gets an input for each of its outputs: the shards' values, stacked by the host."""
    infeeds = [node for node in graph.of_type("InfeedDequeueTuple") if not node.inputs]
    if not infeeds:
        return graph
    graph = replace(
        graph,
        nodes=live.noted(
            tpu_loops.straightened(graph.nodes, graph.functions, opsets.INFEEDS)[0], graph.nodes
        ),
    )
    enqueues, changed = graph.of_type("InfeedEnqueueTuple"), []
    for infeed in (graph.nodes[node.name] for node in infeeds):
        stacks = [
            _stacked(f"{infeed.name}/ferry_stack{at}", [each.inputs[at] for each in enqueues], code)
            for at, code in enumerate(live.type_codes(infeed))
        ]
        changed += [*stacks, replace(infeed, inputs=tuple(f"{each.name}:0" for each in stacks))]
    for enqueue in graph.of_type("OutfeedEnqueueTuple"):
        changed += _outfeed(graph, enqueue)
    return with_nodes(graph, changed)


def _stacked(name: str, tensors: Sequence[str], code: int) -> Node:
    notes = {"T": live.type_attribute(code), live.ON_HOST: True, **live.giving(code)}
    if len(tensors) == 1:
        return make(name, "Identity", tensors, **notes)
    return make(name, "Pack", tensors, N=len(tensors), axis=0, **notes)


def _outfeed(graph: Graph, enqueue: Node) -> list[Node]:
    codes, shards = [live.type_code(graph, tensor) for tensor in enqueue.inputs], graph.shards
    outputs = [
        make(
            f"{enqueue.name}/ferry_output{at}",
            "TPUReplicatedOutput",
            [tensor],
            num_replicas=shards,
            T=live.type_attribute(code),
            **live.giving(*[code] * shards),
        )
        for at, (tensor, code) in enumerate(zip(enqueue.inputs, codes, strict=True))
    ]
    notes = {"T": live.types_attribute(codes), **live.giving(*codes)}
    return outputs + [
        make(dequeue.name, "IdentityN", [f"{each.name}:{shard}" for each in outputs], **notes)
        for shard, dequeue in enumerate(graph.of_type("OutfeedDequeueTuple"))
    ]

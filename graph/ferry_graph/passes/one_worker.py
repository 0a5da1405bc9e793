"""The graph of one worker among many, as it trains alone: with Horovod, or with `SyncReplicasOptimizer`."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from tensorboard.compat.proto.attr_value_pb2 import AttrValue

from ferry_graph.graph import Node, Nodes, node_name, origin
from ferry_graph.passes.editing import constant, make

_EXCHANGES = ("HorovodAllreduce", "HorovodAllgather", "HorovodBroadcast")
_NUMBERS = {"HorovodSize": 1, "HorovodLocalSize": 1, "HorovodRank": 0, "HorovodLocalRank": 0}


def alone(nodes: Nodes) -> Nodes:
    """The same names. What was averaged over the workers is this worker's own."""
    return {**nodes, **{node.name: node for node in (*_without_horovod(nodes), *_without_replicas(nodes))}}


def _identity(node: Node, tensor: str, dtype: AttrValue, controls: tuple[str, ...] = ()) -> Node:
    return make(node.name, "Identity", [tensor], (*node.controls, *controls), T=dtype)


def _without_horovod(nodes: Nodes) -> Iterator[Node]:
    for node in nodes.values():
        if node.op in _NUMBERS:
            yield constant(node.name, np.array(_NUMBERS[node.op], np.int32), node.controls)
        elif node.op in _EXCHANGES or (node.op in ("RealDiv", "Div") and _is_average(nodes, node)):
            yield _identity(node, node.inputs[0], node.attrs.protos["T"])


def _is_average(nodes: Nodes, division: Node) -> bool:
    """Horovod divides the sum by the number of workers that it had, which is a constant in the graph."""
    total, count = (nodes[node_name(origin(nodes, name, {"Cast"}))] for name in division.inputs)
    return total.op in _EXCHANGES and count.op == "Const"


def _without_replicas(nodes: Nodes) -> Iterator[Node]:
    """A worker put its gradients in accumulators, and waited for a token. The chief applied them, and gave tokens."""
    given = {node.inputs[0]: node for node in nodes.values() if node.op.endswith("AccumulatorApplyGradient")}
    tokens = {
        node.inputs[0]: node
        for node in nodes.values()
        if node.op.startswith("QueueEnqueueMany") and node.controls and "sync_token_q" in node.inputs[0]
    }
    for node in nodes.values() if tokens else ():
        source = node.inputs[0] if node.inputs else ""
        if node.op.endswith("AccumulatorApplyGradient"):
            yield make(node.name, "NoOp", (), node.controls)
        elif node.op == "AccumulatorTakeGradient" and source in given:
            yield _identity(node, given[source].inputs[2], node.attrs.protos["dtype"])
        elif node.op == "SparseAccumulatorTakeGradient" and source in given:
            types = AttrValue(list={"type": ["DT_INT64", node.attrs.protos["dtype"].type, "DT_INT64"]})
            yield make(node.name, "IdentityN", given[source].inputs[2:], node.controls, T=types)
        elif node.op.startswith("QueueDequeue") and source in tokens:
            fill = nodes[node_name(tokens[source].inputs[1])]  # of the global step, after the update
            yield _identity(node, fill.inputs[1], fill.attrs.protos["T"], tokens[source].controls)

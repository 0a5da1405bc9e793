"""The graph of one worker under `SyncReplicasOptimizer`, as it trains alone.

A worker put its gradients in accumulators, and waited for a token. The chief applied their mean, and gave out tokens.
"""

from __future__ import annotations

from collections.abc import Iterator

from tensorboard.compat.proto.attr_value_pb2 import AttrValue

from ferry_graph.editing import make
from ferry_graph.graph import Node, Nodes, node_name


def alone(nodes: Nodes) -> Nodes:
    """Every name is kept. The worker's train op applies its own gradients. The result needs sorting."""
    return {**nodes, **{node.name: node for node in _replacements(nodes)}}


def _replacements(nodes: Nodes) -> Iterator[Node]:
    given = {node.inputs[0]: node for node in nodes.values() if node.op.endswith("AccumulatorApplyGradient")}
    tokens = {}  # for each queue, the copies of the global step that wait for the update
    for node in nodes.values():
        is_of_tokens = node.op.startswith("QueueEnqueueMany") and "sync_token_q" in node.inputs[0]
        if is_of_tokens and _awaited(nodes, fill := nodes[node_name(node.inputs[1])]):
            tokens[node.inputs[0]] = fill
    for node in nodes.values() if tokens else ():
        source = node.inputs[0] if node.inputs else ""
        if node.op.endswith("AccumulatorApplyGradient"):
            yield make(node.name, "NoOp", (), node.controls)
        elif node.op.removeprefix("Resource") == "AccumulatorTakeGradient" and source in given:
            yield make(node.name, "Identity", given[source].inputs[2:], node.controls, T=node.attrs["dtype"])
        elif node.op == "SparseAccumulatorTakeGradient" and source in given:
            types = AttrValue(list={"type": ["DT_INT64", node.attrs.protos["dtype"].type, "DT_INT64"]})
            yield make(node.name, "IdentityN", given[source].inputs[2:], node.controls, T=types)
        elif node.op.startswith("QueueDequeue") and source in tokens:
            fill = tokens[source]
            awaited = (*node.controls, *_awaited(nodes, fill))
            yield make(node.name, "Identity", fill.inputs[1:], awaited, T=fill.attrs["T"])


def _awaited(nodes: Nodes, node: Node) -> list[str]:
    """TensorFlow leaves out a control edge that an input already has."""
    return [name for each in (node.name, *node.parents) for name in nodes[each].controls]

"""A TPU graph repeats its step in a loop, `iterations_per_loop` times for each call. ferry runs one step a call."""

from __future__ import annotations

from dataclasses import replace

from ferry_graph import blocks, opsets
from ferry_graph.graph import Node, Nodes, is_merge, node_name
from ferry_graph.protos import Attributes


def one_iteration(nodes: Nodes) -> Nodes:
    """The same nodes, with each loop around an infeed straightened into its first iteration.

    Then the step's tensors can be fetched and fed like any others, and what followed the loop follows the step.
    """
    infeeds = [name for name, node in nodes.items() if node.op in opsets.INFEEDS]
    if not infeeds:
        return nodes
    frames = blocks.find_frames(nodes)
    loops = {frames[name][:1] for name in infeeds} - {()}
    switches = {
        name for name, node in nodes.items() if frames[name] in loops and blocks.is_loop_switch(nodes, node)
    }

    def straightened(node: Node) -> Node:
        if node.op in blocks.EXITS and (switch := node_name(node.inputs[0])) in switches:
            return _identity(node, nodes[node_name(nodes[switch].inputs[0])].inputs[1])
        if frames[node.name] not in loops:
            return node
        node = replace(
            node,
            inputs=tuple(
                f"{node_name(name)}:0" if node_name(name) in switches else name for name in node.inputs
            ),
        )
        is_top = is_merge(node) and nodes[node_name(node.inputs[0])].op in blocks.ENTERS
        if is_top or node.name in switches or node.op in (*blocks.ENTERS, "NextIteration"):
            return _identity(node, node.inputs[0])
        return node

    return {name: straightened(node) for name, node in nodes.items()}


def _identity(node: Node, tensor: str) -> Node:
    kept = {name: node.attrs.protos[name] for name in ("T", "_tpu_replicate") if name in node.attrs}
    return replace(node, op="Identity", inputs=(tensor,), attrs=Attributes(kept))

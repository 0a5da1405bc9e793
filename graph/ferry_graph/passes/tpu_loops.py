"""A TPU repeats its step in a loop, `iterations_per_loop` times for each call. ferry runs one step a call.

What the loop kept from one iteration to the next then needs variables: its own loop variables, and each shard's copy
of a variable. They are ordinary variables of the graph, under `PREFIX`, so they are saved and restored like any other.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tensorboard.compat.proto.attr_value_pb2 import AttrValue

from ferry_graph import blocks, opsets
from ferry_graph.analysis.shards import Dataflow, per_core
from ferry_graph.editing import RESOURCE, make
from ferry_graph.graph import Function, Node, Nodes, is_merge, node_name, origin, sort
from ferry_graph.protos import OPAQUE, Attributes

PREFIX = "ferry/loop/"
_CLUSTER = "_tpu_replicate"

Functions = Mapping[str, Function]


@dataclass(frozen=True)
class Loop:
    """A loop that has been straightened."""

    variables: Mapping[str, str]  # the Identity at the top of each, with its tensor for the next iteration
    exits: tuple[str, ...]
    condition: str  # a tensor, computed from the variables at the top


def one_iteration(nodes: Nodes, functions: Functions) -> Nodes:
    """The same nodes, with each loop around an infeed reduced to one iteration.

    Then the step's tensors can be fetched and fed like any others, and what followed the loop follows the step.
    """
    nodes, loops = straightened(nodes, functions, opsets.INFEEDS)
    if not loops:
        return nodes
    stored = Dataflow(nodes, functions).stored()
    for loop in loops:
        writes = []
        for top in (top for top in loop.variables if top in stored):
            nodes |= carried(nodes, top, loop.variables[top])
            writes.append(f"{PREFIX}{top}/next")
        nodes |= {
            name: replace(nodes[name], controls=(*nodes[name].controls, *writes)) for name in loop.exits
        }
    return with_copies(sort(nodes), functions)


def straightened(
    nodes: Nodes, functions: Functions, around: Collection[str]
) -> tuple[dict[str, Node], list[Loop]]:
    """Each outermost loop around one of these ops, v1 or v2, as its first iteration. Every name is kept."""
    result, loops = dict(nodes), []
    bodies = {name for name, each in functions.items() if any(x.op in around for x in each.nodes.values())}
    found = [
        node
        for node in nodes.values()
        if node.op in around or (node.op == "While" and node.attrs["body"] in bodies)
    ]
    frames = blocks.find_frames(nodes) if found else {}
    for frame in dict.fromkeys(frames[node.name][:1] for node in found if frames[node.name]):
        loops.append(_straighten_frame(nodes, [x for x in nodes.values() if frames[x.name] == frame], result))
    for node in found:
        if node.op == "While" and not frames[node.name]:
            loops.append(_inline(node, functions, result))
    return result, loops


def _straighten_frame(nodes: Nodes, inside: list[Node], result: dict[str, Node]) -> Loop:
    switches = {node.name for node in inside if blocks.is_loop_switch(nodes, node)}
    variables, exits = {}, []
    for node in inside:
        inputs = tuple(
            f"{node_name(name)}:0" if node_name(name) in switches else name for name in node.inputs
        )
        is_top = is_merge(node) and nodes[node_name(inputs[0])].op in blocks.ENTERS
        if is_top:
            variables[node.name] = inputs[1]
        is_plumbing = is_top or node.name in switches or node.op in (*blocks.ENTERS, "NextIteration")
        result[node.name] = _identity(node, inputs[0]) if is_plumbing else replace(node, inputs=inputs)
    for node in nodes.values():
        if node.op in blocks.EXITS and (switch := node_name(node.inputs[0])) in switches:
            result[node.name] = _identity(node, variables[node_name(nodes[switch].inputs[0])])
            exits.append(node.name)
    (condition,) = (node.inputs[0] for node in inside if node.op == "LoopCond")
    return Loop(variables, tuple(exits), condition)


def _inline(loop: Node, functions: Functions, result: dict[str, Node]) -> Loop:
    mark = _kept(loop, _CLUSTER)
    tops = [f"{loop.name}/top_{index}" for index in range(len(loop.inputs))]
    for top, tensor, code in zip(tops, loop.inputs, loop.attrs.protos["T"].list.type, strict=True):
        result[f"{top}/Enter"] = make(
            f"{top}/Enter", "Identity", [tensor], loop.controls, T=AttrValue(type=code), **mark
        )
        result[top] = replace(result[f"{top}/Enter"], name=top, inputs=(f"{top}/Enter:0",), controls=())

    def inlined(role: str) -> tuple[list[str], list[str]]:
        function = functions[loop.attrs[role]]
        given = dict(zip(map(node_name, function.parameters), tops, strict=True))

        def renamed(name: str) -> str:
            base, colon, index = name.partition(":")
            return given.get(base, f"{loop.name}/{role}/{base}") + colon + index

        for node in (node for name, node in function.nodes.items() if name not in given):
            inputs, controls = (tuple(map(renamed, names)) for names in (node.inputs, node.controls))
            attrs = Attributes(dict(node.attrs.protos) | mark)
            result[renamed(node.name)] = Node(renamed(node.name), node.op, inputs, controls, attrs)
        return list(map(renamed, function.results)), list(map(renamed, function.effects))

    ((condition,), _), (results, effects) = inlined("cond"), inlined("body")
    result[loop.name] = make(loop.name, "IdentityN", results, effects, **_kept(loop, "T", _CLUSTER))
    handed_on = {
        top
        for top, name in zip(tops, results, strict=True)
        if origin(result, name) == origin(result, f"{top}:0")
    }
    variables = {top: name for top, name in zip(tops, results, strict=True) if top not in handed_on}
    return Loop(variables, (loop.name,), condition)


def carried(nodes: Nodes, top: str, following: str) -> dict[str, Node]:
    """A variable for this loop variable. Beside it, `Assign` gives it its first value, and `next` the following."""
    node, name = nodes[top], PREFIX + top
    dtype, mark = node.attrs.protos["T"], _kept(node, _CLUSTER)
    if node.attrs["T"] == OPAQUE:
        raise ValueError(f"its training loop carries {top}, which is not a tensor of numbers")
    shape = AttrValue(shape={"unknown_rank": True})
    added = [
        make(name, "VarHandleOp", dtype=dtype, shape=shape, shared_name=name),
        make(f"{name}/first", "Identity", node.inputs, T=dtype),  # on the host, so the first shard's
        make(f"{name}/Assign", "AssignVariableOp", [f"{name}:0", f"{name}/first:0"], dtype=dtype),
        make(f"{name}/next", "AssignVariableOp", [f"{name}:0", following], [top], dtype=dtype, **mark),
        make(top, "ReadVariableOp", [f"{name}:0"], dtype=dtype, **mark),
    ]
    return {each.name: each for each in added}


def with_copies(nodes: Nodes, functions: Functions) -> Nodes:
    """A variable for each further shard, where the shards' values differ and that can be noticed.

    Sums that are only reduced every few steps are such. Moving statistics are not: the first shard's are kept.
    """
    flow = Dataflow(nodes, functions)
    own = (flow.differing() & flow.leaving()) - {
        x for group in per_core(nodes, nodes.values()).values() for x in group
    }
    own = {name for name in own if name in nodes and nodes[name].op == "VarHandleOp"}
    shards = max(
        (x.attrs["num_replicas"] for x in nodes.values() if x.op == "TPUReplicateMetadata"), default=1
    )
    if shards == 1 or not own:
        return nodes

    def handle(tensor: str) -> str:
        return f"{PREFIX}shards/{tensor}" if node_name(tensor) in own else tensor

    result = {
        name: replace(node, inputs=tuple(map(handle, node.inputs))) if node.replicated else node
        for name, node in nodes.items()
    }
    for name in sorted(own):
        attrs, joined = _kept(nodes[name], "dtype", "shape"), handle(name)
        copies = [f"{PREFIX}shard{shard}/{name}" for shard in range(1, shards)]
        added = [
            make(joined, "TPUReplicatedInput", [f"{x}:0" for x in (name, *copies)], N=shards, T=RESOURCE),
            make(f"{joined}/first", "ReadVariableOp", [f"{name}:0"], dtype=attrs["dtype"]),
        ]
        for copy in copies:
            added += [
                make(copy, "VarHandleOp", shared_name=copy, **attrs),
                make(
                    f"{copy}/Assign",
                    "AssignVariableOp",
                    [f"{copy}:0", f"{joined}/first:0"],
                    dtype=attrs["dtype"],
                ),
            ]
        result |= {each.name: each for each in added}
    return result


def _kept(node: Node, *names: str) -> dict[str, Any]:
    return {name: node.attrs.protos[name] for name in names if name in node.attrs}


def _identity(node: Node, tensor: str) -> Node:
    notes = (name for name in node.attrs if name.startswith("_"))
    return replace(node, op="Identity", inputs=(tensor,), attrs=Attributes(_kept(node, "T", *notes)))

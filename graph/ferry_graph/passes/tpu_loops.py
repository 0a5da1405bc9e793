"""A TPU repeats its step in a loop, `iterations_per_loop` times for each call. ferry runs one step a call.

What the loop kept from one iteration to the next then needs variables: its own loop variables, and each shard's copy
of a variable. They are ordinary variables of the graph, under `PREFIX`, so they are saved and restored like any other.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensorboard.compat.proto.attr_value_pb2 import AttrValue

from ferry_graph import blocks, opsets
from ferry_graph.analysis.shards import CLUSTER, Dataflow, per_core
from ferry_graph.editing import RESOURCE, make
from ferry_graph.graph import Function, Node, Nodes, is_merge, node_name, origin
from ferry_graph.protos import OPAQUE, Attributes

PREFIX = "ferry/loop/"

Functions = Mapping[str, Function]


@dataclass(frozen=True)
class Loop:
    """A loop that has been straightened."""

    members: Collection[str]
    variables: Mapping[str, str]  # the Identity at the top of each, with its tensor for the next iteration
    constants: Sequence[str]  # the Identity through which each enters
    exits: Mapping[str, Sequence[str]]  # each node, with the variables or constants that it gives
    condition: str  # a tensor, computed from the variables at the top
    effects: Sequence[str] = ()  # nodes that run though no variable needs them


def one_iteration(nodes: Nodes, functions: Functions) -> Nodes:
    """The same nodes, with each loop around an infeed reduced to one iteration.

    Then the step's tensors can be fetched and fed like any others, and what followed the loop follows the step.
    """
    nodes, loops = straightened(nodes, functions, opsets.INFEEDS)
    for loop in loops:
        cluster = nodes[node_name(loop.condition)].attrs.get(CLUSTER)
        stored, writes = Dataflow(nodes, functions, cluster).stored(), []
        for top in (nodes[name] for name in loop.variables if name in stored):
            variable, read = carried(top)
            # Outside the TPU's computation, so the first shard's.
            first = make(f"{variable.name}/first", "Identity", top.inputs, **_kept(top, "T"))
            following = write(variable, "next", loop.variables[top.name], [top.name], _kept(top, CLUSTER))
            added = variable, read, first, write(variable, "Assign", f"{first.name}:0"), following
            nodes |= {each.name: each for each in added}
            writes.append(following.name)
        nodes |= {
            name: replace(nodes[name], controls=(*nodes[name].controls, *writes)) for name in loop.exits
        }
        nodes, _ = with_copies(nodes, functions, cluster)
    return nodes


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
    variables, exits = {}, {}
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
            exits[node.name] = [top := node_name(nodes[switch].inputs[0])]
            result[node.name] = _identity(node, variables[top])
    (condition,) = (node.inputs[0] for node in inside if node.op == "LoopCond")
    constants = [node.name for node in inside if node.op in blocks.ENTERS and node.attrs.get("is_constant")]
    return Loop({node.name for node in inside}, variables, constants, exits, condition)


def _inline(loop: Node, functions: Functions, result: dict[str, Node]) -> Loop:
    mark = _kept(loop, CLUSTER)
    tops = [f"{loop.name}/top_{index}" for index in range(len(loop.inputs))]
    for at, (top, code) in enumerate(zip(tops, loop.attrs.protos["T"].list.type, strict=True)):
        shapes = AttrValue(list={"shape": loop.attrs.protos["output_shapes"].list.shape[at : at + 1]})
        inputs = loop.inputs[at : at + 1]
        result[top] = make(
            top, "Identity", inputs, loop.controls, T=AttrValue(type=code), _output_shapes=shapes, **mark
        )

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
    result[loop.name] = make(loop.name, "IdentityN", results, effects, **_kept(loop, "T", CLUSTER))
    handed_on = {
        top
        for top, name in zip(tops, results, strict=True)
        if origin(result, name) == origin(result, f"{top}:0")
    }
    variables = {top: name for top, name in zip(tops, results, strict=True) if top not in handed_on}
    members = {name for name in result if name.startswith(f"{loop.name}/body/")}
    return Loop(members, variables, sorted(handed_on), {loop.name: tops}, condition, effects)


def carried(top: Node, controls: Sequence[str] = ()) -> tuple[Node, Node]:
    """A variable for what enters a loop at `top`, and the read of it that takes the place of `top`."""
    if top.attrs["T"] == OPAQUE:
        raise ValueError(f"its training loop carries {top.name}, which is not a tensor of numbers")
    name, dtype, shape = PREFIX + top.name, top.attrs.protos["T"], top.output_shape()
    declared = AttrValue(shape={"unknown_rank": True}) if shape is None or None in shape else shape
    return (
        make(name, "VarHandleOp", dtype=dtype, shape=declared, shared_name=name),
        make(
            top.name,
            "ReadVariableOp",
            [f"{name}:0"],
            controls,
            dtype=dtype,
            **_kept(top, CLUSTER, "_output_shapes"),
        ),
    )


def write(
    variable: Node,
    name: str,
    tensor: str,
    controls: Sequence[str] = (),
    notes: Mapping[str, Any] | None = None,
) -> Node:
    """A write that is named `Assign` is the variable's initializer."""
    inputs, attrs = [f"{variable.name}:0", tensor], {**_kept(variable, "dtype"), **(notes or {})}
    return make(f"{variable.name}/{name}", "AssignVariableOp", inputs, controls, **attrs)


def with_copies(nodes: Nodes, functions: Functions, cluster: str | None) -> tuple[dict[str, Node], list[str]]:
    """A variable for each further shard of a computation, where the shards' values differ and that can be noticed.

    Sums that are only reduced every few steps are such. Moving statistics are not: the first shard's are kept.
    Returns the copies too. Each has an initializer that gives it the first shard's value.
    """
    inside = [node for node in nodes.values() if node.replicated and node.attrs[CLUSTER] == cluster]
    shards = max((x.attrs["num_replicas"] for x in inside if x.op == "TPUReplicateMetadata"), default=1)
    flow = Dataflow(nodes, functions, cluster)
    own = (flow.differing() & flow.leaving()).difference(*per_core(nodes, nodes.values()).values())
    own = {name for name in own if shards > 1 and name in nodes and nodes[name].op == "VarHandleOp"}

    def handle(tensor: str) -> str:
        return f"{PREFIX}shards/{tensor}" if node_name(tensor) in own else tensor

    added = [replace(node, inputs=tuple(map(handle, node.inputs))) for node in inside if own]
    copies = []
    for name in sorted(own):
        attrs, names = (
            _kept(nodes[name], "dtype", "shape"),
            [f"{PREFIX}shard{x}/{name}" for x in range(1, shards)],
        )
        joined = make(
            handle(name), "TPUReplicatedInput", [f"{x}:0" for x in (name, *names)], N=shards, T=RESOURCE
        )
        first = make(f"{joined.name}/first", "ReadVariableOp", [f"{name}:0"], dtype=attrs["dtype"])
        variables = [make(each, "VarHandleOp", shared_name=each, **attrs) for each in names]
        added += [
            joined,
            first,
            *variables,
            *(write(each, "Assign", f"{first.name}:0") for each in variables),
        ]
        copies += names
    return {**nodes, **{each.name: each for each in added}}, copies


def _kept(node: Node, *names: str) -> dict[str, Any]:
    return {name: node.attrs.protos[name] for name in names if name in node.attrs}


def _identity(node: Node, tensor: str) -> Node:
    notes = (name for name in node.attrs if name.startswith("_"))
    return replace(node, op="Identity", inputs=(tensor,), attrs=Attributes(_kept(node, "T", *notes)))

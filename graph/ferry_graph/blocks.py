"""Nodes in the order in which they run, with each v1 while loop gathered into one item.

TF1 spells a loop as a cycle: Enter -> Merge -> Switch -> the body -> NextIteration -> Merge, and Switch -> Exit.
The nodes between the Enters and the Exits are its frame.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from ferry_graph import opsets
from ferry_graph.graph import Function, Node, Nodes, in_order, is_merge, needed, node_name, origin

ENTERS, EXITS = ("Enter", "RefEnter"), ("Exit", "RefExit")

Frame = tuple[str, ...]  # the names of the loops around a node, outermost first


@dataclass(frozen=True, eq=False)
class Block:
    nodes: Nodes
    items: Sequence[Node | Loop]
    parameters: Sequence[Sequence[str]]  # each has one or more names
    results: Sequence[str]


@dataclass(frozen=True, eq=False)
class Loop:
    name: str
    inputs: Sequence[str]  # a constant is a loop variable that the body hands on
    controls: Sequence[str]
    condition: Block
    body: Block
    exits: dict[str, int]  # each Exit, and the loop variable that it gives


def find_frames(nodes: Nodes) -> dict[str, Frame]:
    """The frame in which each node's outputs are. `nodes` are sorted."""
    frames: dict[str, Frame] = {}
    for name, node in nodes.items():
        frame = next(
            (frames[each] for each in map(node_name, (*node.inputs, *node.controls)) if each in frames), ()
        )
        if node.op in ENTERS:
            frame = (*frame, node.attrs["frame_name"])
        frames[name] = frame[:-1] if node.op in EXITS else frame
    return frames


def is_loop_switch(nodes: Nodes, node: Node) -> bool:
    return node.op in ("Switch", "RefSwitch") and nodes[node_name(node.inputs[1])].op == "LoopCond"


def of_function(function: Function) -> Block:
    block = schedule(function.nodes, function.results, function.effects, function.parameters)
    return Block(block.nodes, block.items, [[name] for name in function.parameters], block.results)


def schedule(nodes: Nodes, results: Sequence[str], targets: Iterable[str], fed: Collection[str]) -> Block:
    """What must run for these tensors and ops."""
    frames = find_frames(nodes)
    roots = [*results, *targets]
    for name in map(node_name, roots):
        if frames[name]:
            raise ValueError(f"{name} is inside a while loop, where it has a value for each iteration")
    members: dict[Frame, list[Node]] = {}
    for node in needed(nodes, roots, fed):
        members.setdefault(frames[node_name(node.inputs[0]) if node.op in EXITS else node.name], []).append(
            node
        )

    def block(frame: Frame, roots: Sequence[str], given: Collection[str]) -> list[Node | Loop]:
        items: dict[str, Node | Loop] = {}
        parents: dict[str, list[str]] = {}

        def item_of(name: str) -> str:
            """The Exits of a loop are one item."""
            node = nodes[node_name(name)]
            return f"^{frames[node_name(node.inputs[0])][-1]}" if node.op in EXITS else node.name

        replaced = {*fed, *given, *map(node_name, (*fed, *given))}
        todo = [name for name in roots if name not in replaced]
        place = {}
        while todo:
            node = nodes[node_name(todo.pop())]
            if (key := item_of(node.name)) in items:
                continue
            items[key] = item = loop((*frame, key[1:])) if node.op in EXITS else node
            inputs = item.inputs if isinstance(item, Loop) else node.used_inputs
            edges = [] if node.op in opsets.SOURCES else [*inputs, *item.controls]
            edges = [name for name in edges if name not in replaced]
            parents[key], place[key] = list(map(item_of, edges)), position[node.name]
            todo += edges
        return [
            items[key]
            for key in in_order({key: parents[key] for key in sorted(parents, key=place.__getitem__)})
        ]

    def loop(frame: Frame) -> Loop:
        inside = members[frame]
        enters = [node for node in inside if node.op in ENTERS]
        constants = [node for node in enters if node.attrs.get("is_constant")]
        switches = {node.inputs[0]: node.name for node in inside if is_loop_switch(nodes, node)}
        merges = [node for node in inside if is_merge(node) and _back_edges(nodes, node)]
        (predicate,) = [f"{node.name}:0" for node in inside if node.op == "LoopCond"]
        starts = [
            nodes[node_name(name)]
            for node in merges
            for name in node.inputs
            if name not in _back_edges(nodes, node)
        ]
        parameters = [[f"{node.name}:0"] for node in merges + constants]
        outputs = {}
        for index, names in enumerate(parameters):
            if switch := switches.get(names[0]):
                names.append(f"{switch}:1")
                outputs[f"{switch}:0"] = index
        given = [name for names in parameters for name in names]
        results = [_back_edges(nodes, node)[0] for node in merges] + [f"{node.name}:0" for node in constants]
        return Loop(
            frame[-1],
            [node.inputs[0] for node in starts + constants],
            [name for node in enters for name in node.controls],
            Block(nodes, block(frame, [predicate], given), parameters, [predicate]),
            Block(nodes, block(frame, results, given), parameters, results),
            # `minimize` puts an Identity before some Exits of a gradient's loop.
            {
                node.name: outputs[origin(nodes, node.inputs[0], ("Identity", "RefIdentity"))]
                for node in inside
                if node.op in EXITS
            },
        )

    position = {name: index for index, name in enumerate(nodes)}
    return Block(nodes, block((), roots, ()), (), results)


def _back_edges(nodes: Nodes, merge: Node) -> list[str]:
    return [name for name in merge.inputs if nodes[node_name(name)].op.endswith("NextIteration")]

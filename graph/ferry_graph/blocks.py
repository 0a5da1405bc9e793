"""Nodes in the order in which they run, with each v1 while loop, and each costly side of a v1 cond, as one item.

TF1 spells a loop as a cycle: Enter -> Merge -> Switch -> the body -> NextIteration -> Merge, and Switch -> Exit.
The nodes between the Enters and the Exits are its frame. A side of a cond is all that lies between one output of its
Switches and its Merges.
"""

from __future__ import annotations

import heapq
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tensorboard.compat.proto.attr_value_pb2 import AttrValue

from ferry_graph import opsets
from ferry_graph.editing import make
from ferry_graph.graph import (
    Function,
    Node,
    Nodes,
    in_order,
    is_merge,
    needed,
    node_name,
    origin,
    output_index,
)
from ferry_graph.protos import Attributes

ENTERS, EXITS = ("Enter", "RefEnter"), ("Exit", "RefExit")
USED = "_used_outputs"

Frame = tuple[str, ...]  # the names of the loops around a node, outermost first
Sides = tuple[
    tuple[str, bool], ...
]  # of the conds around a node: each predicate, and the value that it must have

# XLA fuses nothing across a conditional. So a side is cheaper to compute than to skip, unless it has one of these.
_COSTLY = re.compile(
    r".*(MatMul|Conv[23]|Einsum|Apply|BatchNorm|Pool|Resize|LSTM|GRU|RNN|While|Call|If$|Scatter|Svd).*"
)
_MANY_NODES = 200
_MAX_NESTED = 8  # branches; `tf.case` nests one for each of its cases


@dataclass(frozen=True, eq=False)
class Block:
    nodes: Nodes
    items: Sequence[Item]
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


@dataclass(frozen=True, eq=False)
class Branch:
    """Items that run only on one side of a cond. Its gradient, which comes later, is another branch."""

    predicate: str
    side: bool
    items: Sequence[Item]


Item = Node | Loop | Branch


def flattened(items: Iterable[Item]) -> Iterator[Node | Loop]:
    for item in items:
        yield from flattened(item.items) if isinstance(item, Branch) else [item]


def is_costly(items: Iterable[Item]) -> bool:
    listed = list(flattened(items))
    return len(listed) >= _MANY_NODES or any(
        isinstance(each, Loop) or _COSTLY.fullmatch(each.op) for each in listed
    )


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


def of_function(function: Function, used: tuple[int, ...] | None = None) -> Block:
    """If only some results are `used`, its writes and checks run only as far as those need them."""
    if used is not None:
        function = _pruned(function, used)
    block = schedule(function.nodes, function.results, function.effects, function.parameters)
    return Block(block.nodes, block.items, [[name] for name in function.parameters], block.results)


def _pruned(function: Function, used: Collection[int]) -> Function:
    kept = needed(function.nodes, [*(function.results[at] for at in used), *function.required])
    idle = set(function.effects) - {node.name for node in kept}
    nodes = dict(function.nodes)
    for node in map(nodes.__getitem__, idle):  # an unused result may still take a write's output
        op, inputs = ("Identity", node.inputs[:1]) if opsets.writes(node.op) else ("NoOp", ())
        nodes[node.name] = make(node.name, op, inputs, node.controls)
    return replace(function, nodes=nodes, effects=tuple(x for x in function.effects if x not in idle))


def _with_used_outputs(nodes: Nodes, running: Sequence[Node], roots: Sequence[str]) -> Nodes:
    """TensorFlow turns a v2 cond into Switches and Merges before it prunes a call. So each notes what is `USED`."""
    conds = [x for x in running if x.op.endswith("If") and x.attrs.get("_lower_using_switch_merge")]
    taken = (
        {*roots, *(name for node in running for name in (*node.used_inputs, *node.controls))} if conds else ()
    )
    noted = {}
    for node in (node for node in conds if node.name not in taken):
        used = [at for at in range(len(node.attrs["Tout"])) if f"{node.name}:{at}" in taken]
        attrs = {**node.attrs.protos, USED: AttrValue(list={"i": used})}
        noted[node.name] = replace(node, attrs=Attributes(attrs))
    return {**nodes, **noted} if noted else nodes


def schedule(nodes: Nodes, results: Sequence[str], targets: Iterable[str], fed: Collection[str]) -> Block:
    """What must run for these tensors and ops."""
    frames = find_frames(nodes)
    roots = [*results, *targets]
    for name in map(node_name, roots):
        if frames[name]:
            raise ValueError(f"{name} is inside a while loop, where it has a value for each iteration")
    members: dict[Frame, list[Node]] = {}
    running = needed(nodes, roots, fed)
    noted = _with_used_outputs(nodes, running, roots)
    for node in running:
        members.setdefault(frames[node_name(node.inputs[0]) if node.op in EXITS else node.name], []).append(
            node
        )

    def block(frame: Frame, roots: Sequence[str], given: Collection[str]) -> list[Item]:
        items: dict[str, Node | Loop] = {}
        parents: dict[str, dict[str, str]] = {}  # for each of an item's edges, the item that it comes from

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
            items[key] = item = loop((*frame, key[1:])) if node.op in EXITS else noted[node.name]
            inputs = item.inputs if isinstance(item, Loop) else node.used_inputs
            edges = [] if node.op in opsets.SOURCES else [*inputs, *item.controls]
            edges = [name for name in edges if name not in replaced]
            parents[key], place[key] = {name: item_of(name) for name in edges}, position[node.name]
            todo += edges
        order = in_order({key: parents[key].values() for key in sorted(parents, key=place.__getitem__)})
        return _with_branches({key: items[key] for key in order}, parents)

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


def _with_branches(items: Mapping[str, Node | Loop], parents: Mapping[str, Mapping[str, str]]) -> list[Item]:
    """`items`, which are in order, with those on a costly side of a cond gathered."""
    sides = _find_sides(items, parents)

    def gathered(keys: list[str], depth: int) -> list[Item]:
        members: dict[Sides, list[Node | Loop]] = defaultdict(list)
        for key in keys:
            members[sides[key][depth : depth + 1]].append(items[key])
        costly = {side for side, listed in members.items() if side and is_costly(listed)}
        if not costly or depth == _MAX_NESTED:
            return [items[key] for key in keys]
        groups = {key: side for key in keys if (side := sides[key][depth : depth + 1]) in costly}
        result: list[Item] = []
        for run in _runs(keys, parents, groups):
            listed = [items[key] for key in run]
            if run[0] in groups and is_costly(listed):
                result.append(Branch(*sides[run[0]][depth], gathered(run, depth + 1)))
            else:
                result += listed
        return result

    return gathered(list(items), 0)


def _find_sides(
    items: Mapping[str, Node | Loop], parents: Mapping[str, Mapping[str, str]]
) -> dict[str, Sides]:
    """An item that takes values from unrelated conds, which `tf.cond` never builds, counts as inside one of them."""
    sides: dict[str, Sides] = {}
    nodes = {key: item for key, item in items.items() if isinstance(item, Node)}

    def along(edge: str, parent: str | None) -> Sides:
        if parent is None:
            return ()
        if parent not in nodes or nodes[parent].op not in ("Switch", "RefSwitch") or ":" not in edge:
            return sides[parent]
        predicate = nodes[parent].inputs[1]
        while (source := nodes.get(node_name(predicate))) and source.op == "Identity":
            predicate = source.inputs[0]
        return *sides[parent], (predicate, bool(output_index(edge)))

    for key in items:
        if key in nodes and is_merge(nodes[key]):
            incoming = [along(name, parents[key].get(name)) for name in nodes[key].inputs]
            shared = itertools.takewhile(lambda each: len(set(each)) == 1, zip(*incoming, strict=False))
            sides[key] = tuple(each[0] for each in shared)
        elif key in nodes and nodes[key].op == "ControlTrigger":
            sides[key] = ()
        else:
            sides[key] = max(itertools.starmap(along, parents[key].items()), key=len, default=())
    return sides


def _runs(
    keys: Sequence[str], parents: Mapping[str, Mapping[str, str]], groups: Mapping[str, Sides]
) -> Iterator[list[str]]:
    """The keys in an order that keeps each group together as far as it can: a group waits while others can go on."""
    places = {key: at for at, key in enumerate(keys)}
    waiting = {key: set(parents[key].values()) & places.keys() for key in keys}
    children: dict[str, list[str]] = {key: [] for key in keys}
    ready: dict[Sides, list[int]] = defaultdict(list)  # heaps
    for key in keys:
        for parent in waiting[key]:
            children[parent].append(key)
        if not waiting[key]:
            ready[groups.get(key, ())].append(places[key])
    while ready:
        group = () if () in ready else min(ready, key=lambda group: ready[group][0])
        run = []
        while ready[group]:
            run.append(key := keys[heapq.heappop(ready[group])])
            for child in children[key]:
                waiting[child].remove(key)
                if not waiting[child]:
                    heapq.heappush(ready[groups.get(child, ())], places[child])
        del ready[group]
        yield run

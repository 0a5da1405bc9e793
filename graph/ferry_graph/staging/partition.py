"""Cuts one `Session.run` into stages, which run in turn on the host's TensorFlow and on the device.

The device gets the model: all that follows from a float variable or a matrix product, and what that needs. The host
keeps the nodes that the engine cannot run, and what leads up to them before the model starts. Each node is in one
stage, so it runs once. The exceptions have nothing to run: constants, variables and the handles of resources.

Only plain tensors can be fetched from one stage and fed to the next. Nodes that anything else joins, such as those of
a cond or a loop, form a unit, and a unit is never cut. The graph has the notes of `ferry_graph.live`.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from ferry_graph import blocks, live, opsets
from ferry_graph.engine.coverage import unsupported
from ferry_graph.graph import Graph, Node, in_order, is_merge, node_name
from ferry_graph.protos import OPAQUE, STRING, decode_dtype

T = TypeVar("T")

_PRODUCT = re.compile(r".*MatMul.*|.*Conv(2D|3D|2d).*|.*Einsum|.*(LSTM|GRU).*|CudnnRNN(V.|Backprop.*)?")
_ASSIGNS = ("Assign", "AssignVariableOp")
_SEES_NO_VALUES = re.compile(
    r"(IsVariableInitialized|VarIsInitializedOp|(Variable)?ShapeN?|Size|Rank|ZerosLike)"
)
_MOVES = re.compile(
    r"(Ref)?(Identity|Switch|Merge)N?|ReadVariableOp|Cast|Reshape|ExpandDims|Squeeze|Transpose|(Strided)?Slice|Pack"
    r"|ConcatV2|Snapshot|StopGradient"
)


@dataclass(frozen=True)
class Stage:
    on_device: bool
    nodes: tuple[str, ...]  # in order, with the constants and variables that they use
    inputs: tuple[str, ...]  # tensors that were fed, or that earlier stages gave
    outputs: tuple[str, ...]  # tensors that are fetched, or that later stages take
    targets: tuple[str, ...]  # nodes that must run, though no output needs them


class Request:
    """The nodes of one call. `fetches` are tensors and ops."""

    def __init__(self, graph: Graph, fetches: Sequence[str], fed: Collection[str]) -> None:
        self.graph, self.fed = graph, fed
        self.pinned: Collection[str] = ()  # random ops that stay on the host
        self.fetches = [name for name in dict.fromkeys(fetches) if not self._is_given(name)]
        self.edges: dict[str, list[str]] = {}  # into each node: tensors, and nodes for control
        todo = list(map(node_name, self.fetches))
        while todo:
            if (name := todo.pop()) not in self.edges:
                node = graph.nodes[name]
                self.edges[name] = [x for x in (*node.inputs, *node.controls) if not self._is_given(x)]
                todo += map(node_name, self.edges[name])
        self.nodes = {name: node for name, node in graph.nodes.items() if name in self.edges}
        self.shared: set[str] = set()
        for node in self.nodes.values():
            if self._is_shared(node):
                self.shared.add(node.name)

    def _is_given(self, edge: str) -> bool:
        """As in TensorFlow, a feed stands in for a control edge only if that comes from a placeholder."""
        if ":" in edge:
            return edge in self.fed
        return f"{edge}:0" in self.fed and self.graph.nodes[edge].op in opsets.PLACEHOLDERS

    def _is_shared(self, node: Node) -> bool:
        """Whether each stage that uses the node may have it."""
        if node.controls or node.replicated or node.op.startswith("Anonymous"):
            return False
        if node.op in ("Const", *opsets.VARIABLES):
            return True
        if not node.inputs and live.STATEFUL in node.attrs:
            codes = live.type_codes(node)
            is_handle = len(codes) == 1 and not live.holds_numbers(decode_dtype(codes[0]))
            return is_handle and "PyFunc" not in node.op
        return (
            node.op == "Identity"
            and node.inputs[0] not in self.fed
            and node_name(node.inputs[0]) in self.shared
        )

    @property
    def initializes(self) -> bool:
        return any(
            x.op in _ASSIGNS and x.name == f"{node_name(x.inputs[0])}/Assign" for x in self.nodes.values()
        )

    @cached_property
    def runs_the_model(self) -> bool:
        """Whether it computes with a float variable, copies one, or has a product. An initializer does not."""
        if self.initializes or any(node.op in opsets.PLACEHOLDERS for node in self.nodes.values()):
            return False  # with a placeholder that was not fed, TensorFlow has an error to raise
        valued = set(self._weights)
        for name, node in self.nodes.items():
            inputs = node.inputs[1:] if node.op in _ASSIGNS else node.inputs
            has_values = any(x not in self.fed and node_name(x) in valued for x in inputs)
            if has_values and _MOVES.fullmatch(node.op):
                valued.add(name)
            elif (has_values and not _SEES_NO_VALUES.fullmatch(node.op)) or _PRODUCT.fullmatch(node.op):
                if name not in self.foreign:
                    return True
                valued.add(name)
        return False

    @cached_property
    def _weights(self) -> list[str]:
        variables = self.graph.variables
        return [name for name in self.nodes if name in variables and live.is_float(variables[name].dtype)]

    @cached_property
    def foreign(self) -> dict[str, str]:
        """The nodes that the device cannot have, each with the reason."""
        fetched = {node_name(name) for name in self.fetches if ":" in name and not self._can_cross(name)}
        found = dict.fromkeys(fetched, "it is fetched from a cond, or is no plain tensor")
        found |= {name: why for name, node in self.nodes.items() if (why := self._why_foreign(node))}
        return {name: why for name, why in found.items() if not is_on_tpu(self.nodes[name])}

    def _why_foreign(self, node: Node) -> str | None:
        graph = self.graph
        is_message = node.op == "Const" and all(self.nodes[x].op == "Assert" for x in self._users[node.name])
        if is_message or (node.op == "Const" and node.name in self.shared) or node.name in graph.variables:
            return None
        if live.ON_HOST in node.attrs:
            return "it feeds a TPU"
        if node.name in self.pinned:
            return "only TensorFlow draws these numbers"
        ops = {each.op for each in graph.with_functions([node])}
        if any("PyFunc" in op for op in ops):
            return "it calls Python"
        if ops & (opsets.REPORTERS.keys() - {"Assert"}):
            return "it prints or writes"
        inputs = [
            x for x in node.inputs if node.op != "Assert" or graph.node(x).op != "Const" or x in self.fed
        ]
        dtypes = [*map(decode_dtype, live.type_codes(node)), *(live.dtype_of(graph, x) for x in inputs)]
        if STRING in dtypes:
            return "it works on text"
        if any(x in self.fed and live.dtype_of(graph, x) == OPAQUE for x in inputs):
            return "it is fed a handle"
        if node.op in opsets.VARIABLES:
            return "another node shares this variable"
        if node.op in opsets.SOURCES or unsupported(graph, [node]):
            return "ferry's engine lacks this op"
        return None

    @cached_property
    def _conditional(self) -> set[str]:
        """The nodes and tensors inside a cond or a loop, which may have no value, or many."""
        frames = blocks.find_frames(self.nodes)
        guards: dict[str, frozenset[tuple[str, int]]] = {}
        for name, node in self.nodes.items():
            known = [guards[edge] for edge in self.edges[name] if edge in guards]
            joined = frozenset.intersection if is_merge(node) else frozenset.union
            guards[name] = joined(*known) if known else frozenset()
            branches = node.op in ("Switch", "RefSwitch") and not blocks.is_loop_switch(
                self.graph.nodes, node
            )
            for index in range(len(live.type_codes(node))):
                taken = {(self.graph.origin(node.inputs[1]), index)} if branches else set()
                guards[f"{name}:{index}"] = guards[name] | taken if taken else guards[name]
        return {edge for edge, guard in guards.items() if guard or frames[node_name(edge)]}

    def _can_cross(self, edge: str) -> bool:
        return edge not in self._conditional and (
            ":" not in edge or live.dtype_of(self.graph, edge) != OPAQUE
        )

    def joins(self, edge: str, user: Node) -> bool:
        """Whether the edge's two ends must be in one stage."""
        source = self.nodes[node_name(edge)]
        if source.name in self.shared:
            return False
        if is_on_tpu(source) and (is_on_tpu(user) or (":" in edge and source.op != "TPUReplicatedOutput")):
            return True
        takes_ref = opsets.writes(user.op) or user.op.startswith("Ref") or not self._gives_numbers(edge)
        return not self._can_cross(edge) or (
            takes_ref and ":" in edge and live.is_ref(live.type_code(self.graph, edge))
        )

    def _gives_numbers(self, edge: str) -> bool:
        return ":" in edge and live.holds_numbers(live.dtype_of(self.graph, edge))

    def below(self, names: Iterable[str]) -> set[str]:
        return _reach(names, self._users.__getitem__)

    def above(self, names: Iterable[str]) -> set[str]:
        return _reach(names, lambda name: map(node_name, self.edges[name]))

    @cached_property
    def _users(self) -> Mapping[str, list[str]]:
        users: dict[str, list[str]] = {name: [] for name in self.nodes}
        for name, edges in self.edges.items():
            for edge in edges:
                users[node_name(edge)].append(name)
        return users

    @cached_property
    def model(self) -> set[str]:
        products = (
            name for name, node in self.nodes.items() if _PRODUCT.fullmatch(node.op) or is_on_tpu(node)
        )
        return self.below([*self._weights, *products])

    def is_at_the_rim(self, name: str) -> bool:
        """Whether the host could run the node before the model or after it, without cutting that in two."""
        if name in self._conditional or is_on_tpu(self.nodes[name]):
            return False
        return name not in self.model or not any(_works(self, each) for each in self.below([name]))

    def stage(self, own: Collection[str], on_device: bool) -> Stage:
        """The stage that has these nodes."""
        fetched = {node_name(name) for name in self.fetches}
        edges = [edge for name in own for edge in self.edges[name]]
        held = {*own, *self.above(x for x in map(node_name, edges) if x in self.shared)}
        nodes = [node for name, node in self.nodes.items() if name in held]
        inputs = (x for node in nodes for x in node.inputs if x in self.fed or node_name(x) not in held)
        taken = [edge for name in self.nodes if name not in held for edge in self.edges[name]]
        taken = [edge for edge in taken if node_name(edge) not in self.shared or node_name(edge) in fetched]
        wanted = [edge for edge in dict.fromkeys([*self.fetches, *taken]) if node_name(edge) in own]
        return Stage(
            on_device,
            tuple(node.name for node in nodes),
            tuple(dict.fromkeys(inputs)),
            tuple(edge for edge in wanted if ":" in edge),
            tuple(edge for edge in wanted if ":" not in edge),
        )


@dataclass(frozen=True)
class Cut:
    stages: Sequence[Stage]
    fallbacks: dict[
        str, str
    ]  # the nodes that keep some of the model's arithmetic on the host, with the reasons


def partition(request: Request, needs_device: Callable[[Node], bool], wants_device: bool = True) -> Cut:
    """The host cannot run a node that `needs_device`. Unless the call `wants_device`, it runs all the others."""
    forced = {name for name, node in request.nodes.items() if needs_device(node)}
    wants_device = wants_device and request.runs_the_model
    if not forced and not wants_device:
        whole = request.stage(request.nodes.keys(), on_device=False)
        return Cut([whole] if request.nodes else [], {})
    units = _Units(request)
    device = units.of(forced)
    if wants_device:
        device |= _model_units(request, units)
    while True:
        levels = units.levels(device)
        on_device = sorted({levels[unit] for unit in device})
        working = {
            levels[units.number[name]] for name in request.nodes if name in forced or _works(request, name)
        }
        if not (idle := set(on_device[1:]) - working):
            break
        device -= {unit for unit in device if levels[unit] == min(idle)}  # not worth a trip to the device
    members = defaultdict(set)
    for name in request.nodes.keys() - request.shared:
        members[levels[units.number[name]]].add(name)
    if fetched := request.shared.intersection(map(node_name, request.fetches)):
        last = max(members, default=0)
        members[last + last % 2] |= request.above(fetched)
    stages = [request.stage(members[level], on_device=level % 2 == 1) for level in sorted(members)]
    return Cut(stages, _fallbacks(request, units) if wants_device else {})


def is_on_tpu(node: Node) -> bool:
    return node.replicated or node.op.startswith("TPU")


def _works(request: Request, name: str) -> bool:
    op = request.nodes[name].op
    return opsets.writes(op) or bool(_PRODUCT.fullmatch(op))


def _model_units(request: Request, units: _Units) -> set[int]:
    tied = [name for name, edges in request.edges.items() if any(_is_host_handle(request, x) for x in edges)]
    foreign = units.members(units.of([*request.foreign, *tied]) - units.of(_on_tpu(request)))
    model = request.model - foreign - request.shared
    needed = request.above(model)
    preparing = request.above((foreign & needed) - units.members(units.of(request.model)))
    stateful = request.below(request.nodes.keys() & request.graph.variables.keys())
    return units.of((needed | stateful) - request.shared) - units.of(foreign | preparing)


def _on_tpu(request: Request) -> list[str]:
    return [name for name, node in request.nodes.items() if is_on_tpu(node)]


def _is_host_handle(request: Request, edge: str) -> bool:
    return ":" in edge and node_name(edge) in request.shared and node_name(edge) in request.foreign


def _fallbacks(request: Request, units: _Units) -> dict[str, str]:
    """Reading data and writing summaries are the host's own work, and no fallback."""
    graph = request.graph
    busy = units.of(name for name in request.nodes if _works(request, name) and name in request.model)

    def is_fallback(node: Node) -> bool:
        outputs = list(map(decode_dtype, live.type_codes(node)))
        gives_numbers = bool(outputs) and all(map(live.holds_numbers, outputs))
        takes_numbers = all(live.holds_numbers(live.dtype_of(graph, x)) for x in node.inputs)
        is_input = live.STATEFUL in node.attrs or "PyFunc" in node.op or node.op in opsets.SOURCES
        is_arithmetic = takes_numbers and not is_input
        is_lacking = (
            node.name not in request.pinned
            and gives_numbers
            and (is_arithmetic or node.name in request.model)
        )
        return live.ON_HOST not in node.attrs and (is_lacking or units.number[node.name] in busy)

    return {name: why for name, why in request.foreign.items() if is_fallback(request.nodes[name])}


class _Units:
    """Nodes that an edge joins, with all that lies on a way from one of them to another."""

    def __init__(self, request: Request) -> None:
        from scipy.sparse import coo_array, csgraph

        place = {name: index for index, name in enumerate(request.nodes)}
        pairs = [(0, 0)]
        for name, node in request.nodes.items():
            for edge in request.edges[name]:
                pairs.append((place[node_name(edge)], place[name]))
                if request.joins(edge, node):
                    pairs.append(pairs[-1][::-1])
        matrix = coo_array(([1] * len(pairs), tuple(zip(*pairs, strict=True))), shape=(len(place),) * 2)
        self.number = dict(
            zip(place, csgraph.connected_components(matrix, connection="strong")[1].tolist(), strict=True)
        )
        parents: dict[int, set[int]] = {unit: set() for unit in self.number.values()}
        for name, edges in request.edges.items():
            sources = (self.number[x] for x in map(node_name, edges) if x not in request.shared)
            parents[self.number[name]].update(unit for unit in sources if unit != self.number[name])
        order = in_order({str(unit): map(str, each) for unit, each in parents.items()})
        self._parents = {unit: parents[unit] for unit in map(int, order)}

    def of(self, names: Iterable[str]) -> set[int]:
        return {self.number[name] for name in names}

    def members(self, units: Collection[int]) -> set[str]:
        return {name for name, unit in self.number.items() if unit in units}

    def levels(self, device: Collection[int]) -> dict[int, int]:
        """Each unit's stage, which is odd on the device, and as early as can be.

        What the device does not wait for joins the host's last stage, since it may itself wait for that, in a queue.
        """
        levels: dict[int, int] = {}
        for unit, parents in self._parents.items():
            level = max((levels[each] for each in parents), default=0)
            levels[unit] = level + (level % 2 != (unit in device))
        last = max(levels.values())
        awaited = _reach(device, self._parents.__getitem__) if last % 2 == 0 else levels
        return {unit: level if unit in awaited else last for unit, level in levels.items()}


def _reach(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    todo = list(starts)
    found = set(todo)
    while todo:
        fresh = set(neighbours(todo.pop())) - found
        found |= fresh
        todo += fresh
    return found

"""What differs from one shard of a TPU to the next. In doubt, a variable is taken to differ."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from ferry_graph import opsets
from ferry_graph.graph import Function, Node, Nodes, node_name, origin, output_index

CLUSTER = "_tpu_replicate"  # the attribute that names a node's computation
COLLECTIVES = {"CrossReplicaSum", "AllToAll", "CollectivePermute"}
_LEAVING = {*COLLECTIVES, "OutfeedEnqueue", "OutfeedEnqueueTuple", "TPUReplicatedOutput"}
_DIFFERING = {*opsets.SOURCES, "XlaReplicaId", "AllToAll", "CollectivePermute"}
_BRANCHING = {"If", "StatelessIf", "Case"}
_LOOPS = {"While", "StatelessWhile"}

# A function's name, or "" for the graph; and a node of it, "what is written to" a node, or "whether it runs".
Vertex = tuple[str, str]
_RUNS = "^runs"


def per_core(nodes: Nodes, among: Iterable[Node]) -> dict[str, tuple[str, ...]]:
    """The variables of which each shard gets another, as Mesh TensorFlow's slices. By the first shard's."""
    groups = {}
    for node in among:
        if node.op == "TPUReplicatedInput":
            members = tuple(node_name(origin(nodes, name)) for name in node.inputs)
            if len(set(members)) > 1 and nodes[members[0]].op == "VarHandleOp":
                groups[members[0]] = members
    return groups


class Dataflow:
    """How values flow through a TPU's computation, its variables and its functions."""

    def __init__(self, nodes: Nodes, functions: Mapping[str, Function], cluster: str | None = None) -> None:
        """Through the computation of that name, or else through all."""
        self._functions = functions
        self._edges: list[tuple[Vertex, Vertex]] = []
        self._ops: dict[Vertex, str] = {}
        self._differing: set[Vertex] = set()
        self._summed: set[Vertex] = set()  # over all shards, so alike on each
        self._added: set[str] = set()
        inside = [x for x in nodes.values() if x.replicated and cluster in (None, x.attrs[CLUSTER])]
        self._add("", nodes, [*inside, *(x for x in nodes.values() if x.op.startswith("TPUReplicated"))])

    def differing(self, fed: Collection[str] = ()) -> set[str]:
        """The graph's nodes whose values may differ among the shards, variables included."""
        starts = [*self._differing, *(("", node_name(name)) for name in fed)]
        return _reached(starts, [edge for edge in self._edges if edge[1] not in self._summed])

    def leaving(self) -> set[str]:
        """The nodes whose values on one shard may reach another shard, or the host."""
        return self._above(vertex for vertex, op in self._ops.items() if op in _LEAVING)

    def stored(self) -> set[str]:
        """The nodes whose values may reach a variable."""
        return self._above(vertex for vertex, op in self._ops.items() if opsets.writes(op))

    def _above(self, vertices: Iterable[Vertex]) -> set[str]:
        return _reached(vertices, [(target, source) for source, target in self._edges])

    def _add(self, scope: str, nodes: Nodes, included: Iterable[Node]) -> None:
        for node in included:
            vertex = scope, node.name
            self._ops[vertex] = node.op
            sources = [_RUNS, *(_source(nodes, name) for name in node.inputs), *predicates(nodes, node)]
            self._edges += [((scope, name), vertex) for name in sources]
            if node.op == "TPUReplicatedOutput" or _sums_all(nodes, node):
                self._summed.add(vertex)
            elif _differs(node):
                self._differing.add(vertex)
            if opsets.writes(node.op) or node.op == "StackPushV2":
                self._write(vertex, scope, origin(nodes, node.inputs[0]))
            for name in (node.op, *node.attrs.functions()) if self._functions else ():
                if name in self._functions:
                    self._call(scope, nodes, node, name)

    def _write(self, source: Vertex, scope: str, handle: str) -> None:
        written = scope, f"^{node_name(handle)}"
        self._edges += [(source, written), (written, (scope, node_name(handle)))]

    def _call(self, scope: str, nodes: Nodes, node: Node, name: str) -> None:
        function = self._functions[name]
        if name not in self._added:
            self._added.add(name)
            self._add(name, function.nodes, function.nodes.values())
        inputs, results = node.inputs, [(name, node_name(result)) for result in function.results]
        self._edges += [((scope, _RUNS), (name, _RUNS)), *((each, (scope, node.name)) for each in results)]
        if node.op in _BRANCHING:
            self._edges.append(((scope, node_name(inputs[0])), (name, _RUNS)))
            inputs = inputs[1:]
        parameters = list(map(node_name, function.parameters))
        for given, parameter in zip(inputs, parameters, strict=False):
            self._edges.append(((scope, node_name(given)), (name, parameter)))
            self._write((name, f"^{parameter}"), scope, origin(nodes, given))
        if node.op in _LOOPS:
            body = node.attrs["body"]
            again = [(body, node_name(result)) for result in self._functions[body].results]
            self._edges += [(x, (name, parameter)) for x, parameter in zip(again, parameters, strict=False)]
            self._edges += [(each, (body, _RUNS)) for each in results if name != body]


def _source(nodes: Nodes, tensor: str) -> str:
    node = nodes[node_name(tensor)]
    return node_name(node.inputs[output_index(tensor)]) if node.op == "IdentityN" else node.name


def _differs(node: Node) -> bool:
    if node.op == "TPUReplicatedInput":
        return len(set(node.inputs)) > 1
    return node.op in _DIFFERING or node.op == "CrossReplicaSum" or opsets.is_random(node.op)


def _sums_all(nodes: Nodes, node: Node) -> bool:
    if node.op != "CrossReplicaSum":
        return False
    groups = nodes[node_name(origin(nodes, node.inputs[1]))]
    return groups.op == "Const" and len(groups.attrs["value"]) == 1


def predicates(nodes: Nodes, node: Node) -> list[str]:
    """A node without inputs is kept in its branch by a control edge from behind the cond's Switch."""
    pivots = [nodes[name] for name in node.controls if nodes[name].op == "Identity"]
    switches = [nodes[node_name(pivot.inputs[0])] for pivot in pivots]
    return [node_name(each.inputs[1]) for each in switches if each.op == "Switch"]


def _reached(starts: Iterable[Vertex], edges: Iterable[tuple[Vertex, Vertex]]) -> set[str]:
    following = defaultdict(list)
    for source, target in edges:
        following[source].append(target)
    seen, todo = set(), list(starts)
    while todo:
        if (vertex := todo.pop()) not in seen:
            seen.add(vertex)
            todo += following[vertex]
    return {name for scope, name in seen if not scope}

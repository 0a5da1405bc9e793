"""Which nodes of a `Session.run` go to the device, and which stay with TensorFlow on the host.

The model goes to the device: whatever follows from a variable or a random draw. The host keeps what the engine does
not run, such as parsing and table lookups before the model, and summaries, metrics and Python after it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import ml_dtypes  # noqa: F401 (gives NumPy the name bfloat16)
import numpy as np

from ferry_core.errors import UserError
from ferry_core.scripts import Program
from ferry_graph import Call, Graph, Node, Step, opsets, unsupported
from ferry_graph.analysis.inputs import describe, find_inputs
from ferry_graph.analysis.step import may_write
from ferry_graph.graph import needed, node_name, output_index
from ferry_graph.passes import seeding
from ferry_graph.passes.editing import make, with_nodes

_OUTFEED = "OutfeedDequeueTuple"
# Each run of these takes other data, so a step must run them once.
_READERS = {op for op in opsets.SOURCES if "GetNext" in op or "Dequeue" in op or op == "Unstage"}
_STOPS = {*_READERS, _OUTFEED}
_NO_NUMBERS = ("string", "resource", "variant")


@dataclass(frozen=True)
class Parts:
    """See `ferry_core.scripts.Split`."""

    step: Step
    variables: Sequence[str]
    effects: frozenset[str]  # the device's nodes that write
    drawn: Sequence[str]
    inputs: Mapping[str, Sequence[str]]
    host_nodes: Sequence[str]
    host_targets: Sequence[str]


class Splitter:
    def __init__(self, graph: Graph, program: Program, backend: str) -> None:
        self._graph, self._program, self._backend = graph, program, backend
        # The host's summaries and prints need all their inputs, which the engine passes over.
        self._nodes = {
            name: replace(node, op="Report") if _reports_on_host(node) else node
            for name, node in graph.nodes.items()
        }

    def split(self, fetches: Sequence[str], fed: Collection[str] = ()) -> Parts:
        """`fetches` are tensors and ops."""
        nodes = needed(self._nodes, fetches, fed, _STOPS)
        outfeed = self._outfeed() if any(node.op == _OUTFEED for node in nodes) else ()
        run = _Run(needed(self._nodes, [*fetches, *outfeed], fed, _STOPS), fed)
        early, late = self._host_sides(run)
        sources = (
            x.name for x in run.nodes.values() if x.name in self._graph.variables or _is_device_only(x)
        )
        device = run.below(sources) - early - late

        def is_computed(tensor: str) -> bool:
            name = node_name(tensor)
            # A ref variable's `read` shares its buffer, so the host takes the variable as the step leaves it.
            variable = self._graph.variables.get(name) or self._graph.variables.get(
                name.removesuffix("/read")
            )
            return name in device and tensor not in fed and not variable

        ordered = [name for x in run.nodes.values() if x.name in device for name in x.controls]
        wanted = [name for name in (*fetches, *ordered) if ":" not in name and name in late | early]
        wanted += [name for name in fetches if ":" not in name and name not in device]
        wanted = [name for name in dict.fromkeys(wanted) if self._nodes[name].op not in _STOPS]
        host, given, targets = self._after([*wanted, *(x for x in fetches if ":" in x)], fed, is_computed)
        targets += [name for name in fetches if name in device]
        outputs = [*filter(is_computed, given), *outfeed]
        step, inputs = self._device_step(run, targets, outputs, early | late)
        taken = needed(self._nodes, [*given, *(x for each in inputs.values() for x in each)], fed, _STOPS)
        drawn = [name for x in taken if x.op in _READERS - opsets.INFEEDS for name in self._outputs(x.name)]
        if any(node.op in opsets.INFEEDS for node in step.nodes):
            drawn = [name for each in inputs.values() for name in each if name not in fed]
        effects = frozenset(node.name for node in step.nodes if may_write(self._graph, node))
        return Parts(step, step.variables, effects, list(dict.fromkeys(drawn)), inputs, host, wanted)

    def on_host(self, fetches: Sequence[str], fed: Collection[str]) -> list[Node]:
        """What TensorFlow runs by itself."""
        return needed(self._nodes, fetches, fed, stop=())

    def _host_sides(self, run: _Run) -> tuple[set[str], set[str]]:
        """What the host runs before the device, and what it runs after."""
        variables = run.nodes.keys() & self._graph.variables.keys()
        stateful = run.below(
            [*variables, *(x.name for x in run.nodes.values() if x.replicated or x.op == _OUTFEED)]
        )
        foreign = {name for name, node in run.nodes.items() if self._is_foreign(node)}
        host = set(foreign)
        todo = list(host)
        while todo:  # until only plain numbers, outside any cond or loop, cross between the two
            node = run.nodes[todo.pop()]
            joined = [
                user.name
                for user, tensor in run.users[node.name]
                if not self._can_cross(tensor) or (":" in tensor and node.name in stateful)
            ]
            joined += [node_name(x) for x in run.edges(node) if not self._can_cross(x)]
            for name in joined:
                if name not in host and name not in variables and not run.nodes[name].replicated:
                    host.add(name)
                    todo.append(name)
        late = host & stateful
        if self._program.mode == "train":
            self._check_trains_on_device(late, foreign & late)
        return host - late, late

    def _is_foreign(self, node: Node) -> bool:
        if node.replicated or node.op.startswith("TPU") or node.name in self._graph.variables:
            return False
        read = (self._graph.variables.get(node_name(name)) for name in node.inputs)
        return (
            node.op in (*opsets.SOURCES, *opsets.VARIABLES, "Report", _OUTFEED)
            or node.name in self._program.host_calls
            or "string" in self._program.dtypes[node.name]
            or (self._program.mode != "train" and any(each and each.local for each in read))  # a metric
            or self._engine_lacks(node)
        )

    def _engine_lacks(self, node: Node) -> bool:
        return self._backend == "jax" and bool(unsupported(self._graph, [node]))

    def _can_cross(self, edge: str) -> bool:
        name = node_name(edge)
        return name not in self._program.nested and (":" not in edge or self._dtype(edge) not in _NO_NUMBERS)

    def _check_trains_on_device(self, late: Collection[str], causes: Collection[str]) -> None:
        graph = self._graph
        kept = [name for name in late if node_name(self._program.loss or "") == name]
        for node in (graph.nodes[name] for name in late if opsets.writes(graph.nodes[name].op)):
            variable = graph.variables.get(node_name(graph.origin(node.inputs[0])))
            kept += [node.name] if variable and variable.trainable else []
        if kept:
            above = [node for node in needed(self._nodes, kept, stop=_STOPS) if node.name in causes]
            first = {node.op: node.name for node in reversed(above)}
            listed = ", ".join(f"{op} ({name})" for op, name in sorted(first.items()))
            hint = "--backend=tf1 runs it on TF 1.15" if graph.shards == 1 else None
            raise UserError(f"trains through ops that ferry does not run: {listed}", graph.path, hint=hint)

    def _after(
        self, wanted: Sequence[str], fed: Collection[str], is_computed: Callable[[str], bool]
    ) -> tuple[list[str], list[str], list[str]]:
        """The host's nodes after the device, the tensors that they are given, and the device's ops they wait for."""
        found: dict[str, None] = {}
        given: dict[str, None] = {}
        awaited: dict[str, None] = {}
        todo = list(wanted)
        while todo:
            edge = todo.pop()
            node = self._nodes[node_name(edge)]
            if edge in fed or node.name in found:
                continue
            if is_computed(edge) or node.op in _STOPS:
                if ":" in edge or is_computed(edge):
                    (given if ":" in edge else awaited)[edge] = None
            elif not self._holds_state(node):
                found[node.name] = None
                todo += [*node.used_inputs, *node.controls]
        return list(found), list(given), list(awaited)

    def _holds_state(self, node: Node) -> bool:
        """As a variable, a table or a summary writer does, which a copy of the node would not share."""
        return node.op in opsets.VARIABLES or (
            not node.inputs and "resource" in self._program.dtypes[node.name]
        )

    def _device_step(
        self, run: _Run, targets: Sequence[str], outputs: Sequence[str], host: Collection[str]
    ) -> tuple[Step, dict[str, Sequence[str]]]:
        """In a graph where a placeholder stands for each tensor from the host."""
        stand_ins: dict[str, str] = {}

        def source(tensor: str) -> str:
            if tensor not in run.fed and node_name(tensor) not in host:
                return tensor
            return stand_ins.setdefault(tensor, f"ferry/host/{tensor.replace(':', '/')}:0")

        changed = []
        for node in (self._graph.nodes[name] for name in run.nodes if name not in host):
            inputs = (*map(source, node.used_inputs), *node.inputs[len(node.used_inputs) :])
            controls = tuple(name for name in node.controls if name not in host)
            if (inputs, controls) != (node.inputs, node.controls):
                changed.append(replace(node, inputs=inputs, controls=controls))
        for tensor, name in stand_ins.items():
            changed.append(make(node_name(name), "Placeholder", dtype=np.dtype(self._dtype(tensor))))
        graph = with_nodes(self._graph, changed)
        fetches = tuple(dict.fromkeys(outputs))
        call = Call(tuple(dict.fromkeys(targets)), fetches, find_inputs(graph, [*targets, *fetches]))
        originals = {name: (tensor,) for tensor, name in stand_ins.items()}
        inputs_of = {x.name: originals.get(x.name) or describe(graph, x.name).enqueued for x in call.inputs}
        return Step(graph, (call,), loss=self._program.loss or ""), dict(inputs_of)

    def _outfeed(self) -> Sequence[str]:
        return [name for node in self._graph.of_type("OutfeedEnqueueTuple") for name in node.inputs]

    def _dtype(self, tensor: str) -> str:
        return self._program.dtypes[node_name(tensor)][output_index(tensor)]

    def _outputs(self, name: str) -> list[str]:
        return [f"{name}:{index}" for index in range(len(self._program.dtypes[name]))]


class _Run:
    """The nodes of one run, with their edges in both directions. An edge is a tensor, or a node for control."""

    def __init__(self, nodes: Sequence[Node], fed: Collection[str]) -> None:
        self.nodes, self.fed = {node.name: node for node in nodes}, fed
        self.users: dict[str, list[tuple[Node, str]]] = {name: [] for name in self.nodes}
        for node in nodes:
            for edge in self.edges(node):
                self.users[node_name(edge)].append((node, edge))

    def edges(self, node: Node) -> list[str]:
        edges = () if node.op in _STOPS else (*node.used_inputs, *node.controls)
        return [edge for edge in edges if edge not in self.fed and node_name(edge) in self.nodes]

    def below(self, names: Iterable[str]) -> set[str]:
        todo = list(names)
        found = set(todo)
        while todo:
            fresh = {user.name for user, _ in self.users[todo.pop()]} - found
            found |= fresh
            todo += fresh
        return found


def _reports_on_host(node: Node) -> bool:
    return node.op in opsets.REPORTERS and node.op not in ("Assert", "Print") and not node.replicated


def _is_device_only(node: Node) -> bool:
    """The host would not repeat a draw."""
    return node.replicated or seeding.is_random(node.op)


def written_by(graph: Graph, nodes: Iterable[Node]) -> list[str]:
    """The variables that these nodes may change."""
    inputs = (name for node in nodes if may_write(graph, node) for name in node.inputs)
    names = dict.fromkeys(node_name(graph.origin(name)) for name in inputs)
    return [name for name in names if name in graph.variables]

"""Follows the graph of one `tf.Session` as it grows, and turns each kind of call into a plan of stages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ferry_core.scripts import DeviceStage, Growth, HostStage, Plan, Reading, Signature
from ferry_graph import Computation, Graph, Node, live, opsets
from ferry_graph.analysis import calls
from ferry_graph.analysis.shards import per_core
from ferry_graph.engine.coverage import unsupported
from ferry_graph.graph import node_name
from ferry_graph.passes import prefetching, streams, tpu_feeds
from ferry_graph.reading import grown
from ferry_graph.staging import stages
from ferry_graph.staging.partition import Request, Stage, is_on_tpu, partition

# A compiled call also serves one that asks for less, unless that would waste more than this share of its nodes.
MOST_WASTE = 0.3
_WAITING = ("Queue", "Stage", "Barrier", "PyFunc", "GetNext", "Accumulator", "Mutex")


@dataclass(frozen=True)
class Part:
    """The device's share of a kind of call."""

    request: Request
    stage: Stage
    computation: Computation  # may be that of another part, which gives more
    sources: dict[str, str]  # for each input of the computation, the program's tensor
    edited: Sequence[str]

    @cached_property
    def inputs(self) -> list[str]:
        """As the `DeviceStage` lists them."""
        return list(dict.fromkeys(self.sources.values()))

    def batch(self, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        given = dict(zip(self.inputs, inputs, strict=True))
        return {name: given[source] for name, source in self.sources.items()}

    @property
    def label(self) -> str:
        return calls.label(self.request.fetches)


class Planner:
    def __init__(self, script: Path, backend: str, seed: int, fall_back: Callable[[str], None]) -> None:
        """`seed` is for the host's draws. `fall_back` hears of each piece of the model that stays on the host."""
        self.graph = live.empty(script)
        self.parts: list[Part] = []
        self.starts_once = False  # whether the program starts each iterator only once, as an Estimator does
        self.may_overlap = True
        self._stateful_ops: frozenset[str] = frozenset()
        self._backend, self._seed, self._fall_back = backend, seed, fall_back
        self._drawn_on_host: set[str] = set()  # seeded nodes whose kernels there have begun their streams
        self._slices: set[str] = set()  # per-core variables
        self._streams: dict[str, np.ndarray] = {}

    def grow(self, growth: Growth) -> list[str]:
        """Returns the variables that only the host can hold from now on."""
        before, graph = self.graph.variables, grown(self.graph, growth.definition, growth.trainable)
        self._stateful_ops |= growth.stateful_ops
        self.graph = prefetching.prefetched(tpu_feeds.wired(graph), self._stateful_ops)
        self._slices.update(*per_core(self.graph.nodes, self.graph.nodes.values()).values())
        self._streams |= tpu_feeds.added_variables(self.graph)
        return [name for name in before if name not in self.graph.variables]

    def plan(self, signature: Signature, prefers_host: bool) -> Plan:
        readings = self._readings(signature)
        read = [name for each in readings for name in each.stage.fetches]
        others = tuple(name for name in signature.fetches if f"{name}:0" not in read)
        signature = signature._replace(fetches=others, fed=(*signature.fed, *read))
        request, variables = self._request(signature)
        # Slices are cut from their whole and joined again on the host, since no one device need have room for that.
        prefers_host |= not self._slices.isdisjoint(request.nodes) and not any(
            map(is_on_tpu, request.nodes.values())
        )
        wants_device = self._backend == "jax" and not prefers_host and request.runs_the_model
        if wants_device and (drawing := self._new_streams(request)):
            self.graph, states = streams.with_streams(self.graph, drawing, self._seed)
            self._streams |= states
            request, variables = self._request(signature)
        cut = partition(request, self._needs_device, wants_device)
        self._report(request, cut.fallbacks)
        edited = [placeholder.partition(":")[0] for _, placeholder in signature.connections]
        planned = [self._planned(request, stage, edited) for stage in cut.stages]
        for stage in (each for each in cut.stages if not each.on_device):
            self._drawn_on_host.update(x for x in stage.nodes if streams.seeds_of(request.nodes[x]))
        trains = request.runs_the_model and calls.trains(request.graph, request.nodes.values())
        plan = self._completed(signature, planned, variables, trains)
        return replace(
            plan,
            loops=tpu_feeds.loops_of(request.nodes.values()),
            readings=readings,
            restarted=[node_name(x.inputs[1]) for x in request.nodes.values() if x.op == "MakeIterator"],
            may_overlap=self.may_overlap,
        )

    def _readings(self, signature: Signature) -> list[Reading]:
        """Only an Estimator's graph is sure to gain no other reader of an iterator."""
        if not (self.may_overlap and self.starts_once and self._backend == "jax"):
            return []
        readings, needed = [], Request(self.graph, signature.fetches, set(signature.fed)).nodes
        for node in prefetching.sole_readers(self.graph, self._stateful_ops):
            outputs = [f"{node.name}:{at}" for at in range(len(live.type_codes(node)))]
            if node.name in needed:
                stage = Request(self.graph, outputs, ()).stage([node.name], on_device=False)
                readings.append(Reading(node_name(node.inputs[0]), self._described(self.graph, stage, ())))
        return readings

    def plan_in_parts(self, signature: Signature) -> Plan:
        """For `partial_run`, whose one stage TensorFlow runs bit by bit."""
        request = Request(self.graph, signature.fetches, set(signature.fed))
        stage = replace(request.stage(request.nodes.keys(), on_device=False), inputs=signature.fed)
        return self._completed(signature, [self._described(self.graph, stage, ())], {}, trains=False)

    def _completed(
        self,
        signature: Signature,
        planned: Sequence[HostStage | DeviceStage],
        variables: dict[str, str],
        trains: bool,
    ) -> Plan:
        touched = {*variables.values(), *(name for stage in planned for name in stage.used)}
        accessors = stages.definition(self.graph, stages.accessors(self.graph, sorted(touched)))
        accessors.ClearField("library")
        states = {name: self._streams[name] for name in touched & self._streams.keys()}
        return Plan(
            planned, variables, accessors.SerializeToString(), states, trains, calls.label(signature.fetches)
        )

    def on_host(self, number: int) -> HostStage | None:
        """A device's stage for TensorFlow to run, if it has the kernels."""
        part = self.parts[number]
        return self._host_stage(part.request, part.stage, part.edited) if self.can_leave(part) else None

    def can_leave(self, part: Part) -> bool:
        return not any(self._needs_device(part.request.nodes[name]) for name in part.stage.nodes)

    def _request(self, signature: Signature) -> tuple[Request, dict[str, str]]:
        graph = stages.connected(self.graph, signature.connections)
        variables = calls.variables_fetched(graph, signature.fetches, signature.fed)
        fetches = [name for name in signature.fetches if name not in variables]
        request = Request(graph, fetches, set(signature.fed))
        if (ordered := tpu_feeds.ordered(graph, request.nodes.values())) is not graph:
            request = Request(ordered, fetches, set(signature.fed))
        request.pinned = self._pinned(request)
        return request, variables

    def _new_streams(self, request: Request) -> list[Node]:
        nodes = (node for name, node in request.nodes.items() if name not in self._drawn_on_host)
        return [node for node in nodes if streams.has_twin(node) and streams.seeds_of(node)]

    def _pinned(self, request: Request) -> set[str]:
        """The seeded draws that only TensorFlow gives, where they come before the model or after it."""
        seeded = {
            x for x, node in request.nodes.items() if streams.seeds_of(node) and not streams.has_twin(node)
        }
        return {*filter(request.is_at_the_rim, seeded), *(self._drawn_on_host & request.nodes.keys())}

    def _needs_device(self, node: Node) -> bool:
        lacks_kernel = self._backend == "jax" and live.NO_CPU_KERNEL in node.attrs
        return is_on_tpu(node) or (lacks_kernel and not unsupported(self.graph, [node]))

    def _report(self, request: Request, fallbacks: dict[str, str]) -> None:
        first = {(request.nodes[name].op, why): name for name, why in reversed(fallbacks.items())}
        for (op, why), name in reversed(first.items()):
            self._fall_back(f"TF 1.15 runs {name} ({op}), since {why}")

    def _planned(self, request: Request, stage: Stage, edited: Sequence[str]) -> HostStage | DeviceStage:
        if not stage.on_device:
            return self._host_stage(request, stage, edited)
        computation, sources = stages.for_device(request.graph, stage)
        written = stages.variables_of(request.graph, stage)[1]
        # Hooks ask for more on some steps, and first of all on the first.
        wider = (
            x
            for x in self.parts
            if not edited and x.sources == sources and _covers(x.computation, computation)
        )
        computation = next((each.computation for each in wider), computation)
        self.parts.append(Part(request, stage, computation, sources, edited))
        dtypes = {name: live.dtype_of(request.graph, name).name for name in stage.outputs}
        return DeviceStage(len(self.parts) - 1, self.parts[-1].inputs, dtypes, computation.variables, written)

    def _host_stage(self, request: Request, stage: Stage, edited: Sequence[str]) -> HostStage:
        return self._described(request.graph, stage, edited)

    def _described(self, graph: Graph, stage: Stage, edited: Sequence[str]) -> HostStage:
        changed = (name for name in stage.nodes if graph.nodes[name] is not self.graph.nodes.get(name))
        built = stages.for_host(graph, stage, {*edited, *changed})
        streams.fill_seeds(built.definition, self._seed, graph, self.starts_once)
        waits = any(word in graph.nodes[name].op for name in stage.nodes for word in _WAITING)
        definition, variables = built.definition.SerializeToString(), stages.variables_of(graph, stage)
        return HostStage(definition, built.feeds, built.fetches, built.targets, *variables, waits)


def _covers(wide: Computation, narrow: Computation) -> bool:
    """Whether it has the same effects, and gives all that the other does."""
    nodes, own = ({node.name: node for node in each.nodes} for each in (wide, narrow))
    extra = [node for name, node in nodes.items() if name not in own]
    return (
        set(narrow.calls[0].fetches) <= set(wide.calls[0].fetches)
        and all(name in nodes and nodes[name].inputs == node.inputs for name, node in own.items())
        and len(extra) <= MOST_WASTE * len(nodes)
        and not any(calls.has_effects(wide.graph, node) or node.op in opsets.VARIABLES for node in extra)
    )

"""A saved step whose model has ops that the engine lacks. Its calls are cut as under `ferry run`, and run in stages.

The variables stay on the device. A host's stage gets copies of those that it uses, and hands back what it wrote.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from ferry_convert.checkpoint import Tensors
from ferry_core.errors import JobFailed, UserError
from ferry_graph import engine, live
from ferry_graph.analysis.step import Computation
from ferry_graph.editing import with_nodes
from ferry_graph.engine.coverage import unsupported
from ferry_graph.feeding import Call
from ferry_graph.graph import Graph, Node, needed, node_name
from ferry_graph.passes import for_tf1
from ferry_graph.runner import Batch, Fetched, Result, Runner
from ferry_graph.staging import hosting, stages
from ferry_graph.staging.partition import Request, Stage, partition

Values = dict[str, np.ndarray]


@dataclass(eq=False)
class _Part:
    stage: Stage
    computation: Computation
    sources: Mapping[str, str]  # for each input of the computation, the step's tensor
    sizes: Collection[str]  # the inputs that may decide a shape
    written: Sequence[str]
    host: Runner | None = None

    def inputs(self, values: Values) -> tuple[Values, Values]:
        """Those to feed, and those to compile in."""
        given = {name: values[source] for name, source in self.sources.items()}
        fixed = stages.sizes_among(given, self.sizes)
        return {name: x for name, x in given.items() if name not in fixed}, fixed


class StagedRunner:
    """`session` holds the variables of `device`. `host` starts a computation on TensorFlow, from given variables."""

    def __init__(
        self,
        step: Computation,
        device: Runner,
        session: engine.Session,
        annotate: hosting.Annotate,
        host: Callable[[Computation, Tensors], Runner],
    ) -> None:
        self._step, self._session, self._start_host = step, session, host
        self.description, self.assign, self.variables = device.description, device.assign, device.variables
        # A later stage would see a ref variable after an earlier one's write. A resource is read in the first.
        refs = {x: each for x, each in step.graph.variables.items() if step.graph.node(x).op != "VarHandleOp"}
        graph = for_tf1.lowered(replace(step, graph=replace(step.graph, variables=refs)))
        wanted = [for_tf1.placed(step, name) for name in hosting.wanted(step.calls)]
        self._graph = hosting.noted(graph, needed(graph.nodes, wanted), annotate)
        self._graph = with_nodes(self._graph, hosting.inner(self._graph.nodes.values()))
        self._plans: dict[tuple[Call, frozenset[str]], list[_Part]] = {}

    def train(self, batch: Batch, number: int, calls: Sequence[Call] = ()) -> Result:
        """`calls` may fetch more than the step's: any tensor of the device, and any that passes between stages."""
        values: Values = {}
        calls = calls or self._step.calls
        for index, _, known in self._follow(batch, number, calls):
            placed = {name: for_tf1.placed(self._step, name) for name in calls[index].fetches}
            values |= {name: known[place] for name, place in placed.items() if place in known}
        return Fetched(self._step.graph, values)

    def survey(self, batch: Batch) -> Iterator[engine.Outcome]:
        """Takes a step, to find the shapes of all that `train` can fetch."""
        inputs = {for_tf1.placed(self._step, each.name): each.name for each in self._step.inputs}
        for _, part, values in self._follow(batch, 0, self._step.calls):
            numbers = {inputs.get(name, name): x for name, x in values.items() if x.dtype.kind not in "OS"}
            yield engine.Outcome(
                tuple(numbers), [*numbers.values()], [None] * len(numbers), {}, None, None, ()
            )
            if part.stage.on_device:
                computation, (feeds, fixed) = part.computation, part.inputs(values)
                run = partial(
                    engine.run_calls, computation.graph, computation.calls, constants=fixed, everything=True
                )
                with jax.enable_x64(True):
                    outcome = jax.eval_shape(run, dict(self._session.variables), [feeds], jax.random.key(0))
                yield outcome

    def _follow(
        self, batch: Batch, number: int, calls: Sequence[Call]
    ) -> Iterator[tuple[int, _Part, Values]]:
        """Runs each part of each call, and yields it with the call's tensors so far."""
        step, has_written = self._step, False
        for index, feeds in enumerate(step.feeds(batch)):
            values = {for_tf1.placed(step, name): np.asarray(x) for name, x in feeds.items()}
            draw = number * len(calls) + index  # so that no two calls draw alike
            for part in self._plan(step.calls[index], frozenset(values)):
                try:
                    if part.stage.on_device:
                        values |= self._on_device(part, values, calls[index].fetches, draw)
                    else:
                        values |= self._on_host(part, values, draw)
                except UserError as error:
                    if has_written:  # a UserError promises that the variables are those of a whole step
                        raise JobFailed(str(error)) from error
                    raise
                has_written |= bool(part.written)
                yield index, part, values

    def _on_device(self, part: _Part, values: Values, fetches: Sequence[str], draw: int) -> Mapping[str, Any]:
        (call,), own, (feeds, fixed) = part.computation.calls, set(part.stage.nodes), part.inputs(values)
        more = (name for name in fetches if node_name(name) in own and name not in values)
        call = replace(call, fetches=tuple(dict.fromkeys([*call.fetches, *more])))
        return self._session.execute(part.computation.graph, (call,), [feeds], fixed, draw)

    def _on_host(self, part: _Part, values: Values, draw: int) -> Values:
        held = self._session.read(part.computation.variables)
        if part.host:
            part.host.assign(held)
        else:
            part.host = self._start_host(part.computation, held)
        result = part.host.train(part.inputs(values)[0], draw)
        after = part.host.variables() if part.written else {}
        self.assign({name: after[name].astype(held[name].dtype) for name in part.written})
        return {name: result[name] for name in part.stage.outputs}

    def _plan(self, call: Call, fed: frozenset[str]) -> list[_Part]:
        if (call, fed) not in self._plans:
            graph = self._graph
            request = Request(graph, [for_tf1.placed(self._step, x) for x in hosting.wanted([call])], fed)
            if unsupported(graph, request.nodes.values()):
                cut = partition(request, partial(_needs_device, graph)).stages
            else:
                cut = [request.stage(request.nodes.keys(), on_device=True)]
            self._plans[call, fed] = list(map(self._part, cut))
        return self._plans[call, fed]

    def _part(self, stage: Stage) -> _Part:
        computation, sources = stages.for_device(self._graph, stage)
        written = stages.variables_of(self._graph, stage)[1]
        if stage.on_device:
            return _Part(stage, computation, sources, stages.deciding_shapes(computation), written)
        # The rest of the graph has the ops that fill its tables.
        whole = with_nodes(self._step.graph, computation.graph.nodes.values())
        return _Part(stage, replace(computation, graph=whole), sources, (), written)


def _needs_device(graph: Graph, node: Node) -> bool:
    return live.NO_CPU_KERNEL in node.attrs and not unsupported(graph, [node])

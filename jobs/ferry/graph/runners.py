"""A step and its variables on either back end, behind one interface."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ferry import backends
from ferry.backends import waiting
from ferry.graph.options import TrainingDevices
from ferry_convert.checkpoint import Checkpoint, Tensors, without_bfloat16
from ferry_core import events, network, stopping
from ferry_core.checkpoints import in_parts
from ferry_core.errors import UserError, some
from ferry_core.hardware import precision_for
from ferry_graph import Call, Computation, Graph, Node, Step, check_safe, definition, opsets, safety
from ferry_graph.analysis import candidates
from ferry_graph.engine.coverage import check_runnable
from ferry_graph.graph import node_name
from ferry_graph.passes import for_tf1, nhwc, paths, seeding
from ferry_graph.runner import Batch, Fetched, Result, Runner
from ferry_graph.staging import hosting
from ferry_graph.values import Unsupported

_ON_TF1 = "`ferry graph train --backend=tf1` runs it on TF 1.15's CPU"


def check(backend: str, step: Computation) -> None:
    check_safe(step.graph, step.nodes)
    if backend == "jax" and not hosting.lacking(step):
        try:
            check_runnable(step.graph, step.nodes)
        except UserError as error:
            raise UserError(error.cause, step.graph.path, hint=_ON_TF1) from None


@contextlib.contextmanager
def suggesting_tf1() -> Iterator[None]:
    """For what the engine refuses only as it traces."""
    try:
        yield
    except UserError as error:
        if isinstance(error.__cause__, Unsupported):
            raise UserError(error.cause, error.path, hint=_ON_TF1) from error
        raise


@contextlib.contextmanager
def start(
    backend: str,
    step: Computation,
    restored: Checkpoint,
    seed: int,
    devices: TrainingDevices,
    emit: events.Emit,
) -> Iterator[Runner]:
    """The step's variables that `restored` lacks start from their initializers."""
    check(backend, step)
    if backend == "tf1":
        with sealed_tf1(emit) as child:
            runner = Tf1Runner(child, _without_conditional_rate(step), restored, seed)
            if left := sorted({node.op for node in seeding.stateful(runner.step)}):
                emit(events.Note(f"On tf1 a resume does not repeat the draws of {', '.join(left)}"))
            yield runner
        return
    from ferry_jax import devices as jax_devices

    with backends.start("jax", emit), jax_devices.explaining_exhaustion(), suggesting_tf1():
        chosen = jax_devices.choose(devices.max_cores, devices.platform)
        device = JaxRunner(step, restored, seed, chosen, precision_for(devices.precision), devices.fsdp)
        lacking, is_spread = hosting.lacking(step), len({each.process_index for each in chosen}) > 1
        # A pod's hosts must stop together, and a step in stages may be half done.
        device._session.compiling = partial(_compile, emit, itertools.count(), not (lacking or is_spread))
        if not lacking:
            yield device
            return
        if is_spread:
            cause = (
                f"needs TF 1.15 for {some(lacking)} in the middle of its step, which works only on one host"
            )
            raise UserError(cause, step.graph.path, hint="use a TPU of one host, or `ferry run`")
        for op, names in lacking.items():
            emit(
                events.Note(f"TF 1.15 runs {some(names, limit=1)} ({op}), since ferry's engine lacks this op")
            )
        with sealed_tf1(emit) as child:
            yield staged(step, device, child, seed)


def _compile(
    emit: events.Emit, turns: Iterator[int], can_stop: bool, nodes: int, work: Callable[[], None]
) -> None:
    if nodes > waiting.QUIET_NODES:
        again = " again, for other shapes or fetches" if next(turns) else ""
        emit(events.Note(f"Compiling the step ({nodes:,} nodes){again}"))
    if not can_stop:
        work()
        return
    with stopping.stop_request() as stop:
        waiting.until(stop.is_set, work)
    if stop.is_set():
        raise waiting.StoppedCompiling


def staged(step: Computation, device: JaxRunner, child: backends.Backend, seed: int) -> Runner:
    """`device`, with TensorFlow for the ops that it lacks, if there are any."""
    from ferry_graph.staging.running import StagedRunner

    if not hosting.lacking(step):
        return device
    host = partial(Tf1Runner, child, seed=seed)
    return StagedRunner(
        _without_conditional_rate(step), device, device._session, annotator(child, step.graph), host
    )


def unknown_to_tf1(child: backends.Backend, graph: Graph, nodes: Iterable[Node]) -> safety.Found:
    found = safety.by_op(graph.with_functions(nodes))
    ops = sorted(found.keys() - {*graph.functions, *opsets.INNER_SOURCES, "_Arg"})
    return {op: [x.name for x in found[op]] for op in child.call(child.find("graph.loading:unknown"), ops)}


def annotator(child: backends.Backend, graph: Graph) -> hosting.Annotate:
    return partial(child.call, child.find("graph.pipeline:describe"), path=graph.path)


def _without_conditional_rate(step: Computation) -> Computation:
    """TensorFlow fails to fetch from a branch that it did not take, as that of an update in every third step."""
    rate = step.learning_rate if isinstance(step, Step) else None
    if rate is None or not candidates.nesting(step.graph)[node_name(rate)]:
        return step
    calls = (
        replace(call, fetches=tuple(name for name in call.fetches if name != rate)) for call in step.calls
    )
    return replace(step, calls=tuple(calls))


def sealed_tf1(emit: events.Emit) -> contextlib.AbstractContextManager[backends.Backend]:
    """For a user's graph: without a network, where the system grants that."""
    return backends.start("tf1", emit, isolate=not network.loopback_only() and network.can_isolate())


class JaxRunner:
    def __init__(
        self,
        step: Computation,
        restored: Tensors,
        seed: int,
        devices: Sequence[Any],
        precision: str = "highest",
        fsdp: bool = False,
    ) -> None:
        from ferry_graph import engine
        from ferry_graph.engine.store import put
        from ferry_jax import pod
        from ferry_jax.devices import describe, describe_products
        from ferry_jax.layout import Layout

        self._step, self._is_spread = step, len({each.process_index for each in devices}) > 1
        self._session = engine.Session(
            step.graph,
            restored,
            seed,
            devices,
            precision,
            layout=partial(Layout, fsdp=fsdp),
            feed=pod.scatter if self._is_spread else put,
        )
        hosts, used = ({each.process_index for each in some} for some in (devices, self._session.devices))
        if used != hosts:
            cause = f"has {step.graph.shards} shards, which do not divide among {len(hosts)} hosts"
            raise UserError(cause, step.graph.path, hint="use a smaller TPU")
        fresh = [name for name in step.variables if name not in restored]
        self.assign(engine.initialize(step.graph, fresh, seed, restored))
        self.description = (
            f"{describe(self._session.devices)}, {describe_products(devices[0], 'float32', precision)}"
        )

    def assign(self, values: Tensors) -> None:
        self._session.assign(values)

    def train(self, batch: Batch, number: int, calls: Sequence[Call] = ()) -> Result:
        step = replace(self._step, calls=tuple(calls)) if calls else self._step
        result = self._session.train(step, batch, number)
        if self._is_spread and self._session.devices[0].platform == "cpu":
            result.wait()  # or its collectives would be mixed up with those that bring the next batch
        return result

    def variables(self) -> Mapping[str, Any]:
        """On a pod every host must ask, since each may hold only a part."""
        return self._session.read(self._session.variables) if self._is_spread else self._session.variables


class Tf1Runner:
    """Of tensors other than the loss and the rate, only the `watched` can be fetched."""

    description = "TF 1.15's CPU"

    def __init__(
        self,
        child: backends.Backend,
        step: Computation,
        restored: Tensors,
        seed: int,
        watched: Sequence[str] = (),
    ) -> None:
        self.step, self._seed = seeding.seeded(step), seed
        graph, fresh = nhwc.channels_last(for_tf1.lowered(self.step)), {}
        for name in (name for name in step.variables if name not in restored):
            if (initial := graph.variables[name].initial_value) is None:
                raise UserError(f"has no initializer for {name}, which its checkpoint lacks", graph.path)
            fresh[name] = initial
        wanted = [*watched, *(name for call in step.calls for name in call.fetches)]
        wanted = [each for name in wanted for each in self._on_each_shard(name)]
        targets = [name for call in step.calls for name in call.targets]
        fillers = hosting.table_fillers(step.graph, step.nodes)
        nodes = graph.needed([*wanted, *targets, *fillers, *restored, *fresh, *fresh.values()])
        check_safe(graph, nodes)
        serialized = paths.guarded(graph, definition(graph, nodes)).SerializeToString()
        self.session = child.create(
            "graph.session:Session", serialized, graph.path, [*restored, *fresh], not watched
        )
        shapes = (
            restored.shapes
            if isinstance(restored, Checkpoint)
            else {name: x.shape for name, x in restored.items()}
        )
        self._shapes = dict(shapes)
        self.assign(restored)
        if fillers:
            self.session.run([], fillers, {})
        while fresh:  # those that read none of the others go together
            ready = [
                name for name in fresh if all(node.name not in fresh for node in graph.needed([fresh[name]]))
            ]
            self._shapes |= self.session.initialize(
                {name: fresh.pop(name) for name in ready or list(fresh)[:1]}
            )

    def assign(self, values: Tensors) -> None:
        for names in in_parts({name: self._shapes[name] for name in values}):
            self.session.assign({name: without_bfloat16(values[name]) for name in names})

    def train(self, batch: Batch, number: int, calls: Sequence[Call] = ()) -> Result:
        step, values = replace(self.step, calls=tuple(calls)) if calls else self.step, {}
        dealt = step.feeds({**seeding.seed_feed(step, self._seed, number), **batch})
        for call, feeds in zip(step.calls, dealt, strict=True):
            fed: dict[str, np.ndarray] = {}
            for name, value in feeds.items():
                places = self._on_each_shard(name)
                fed |= dict(
                    zip(places, map(without_bfloat16, value if len(places) > 1 else [value]), strict=True)
                )
            wanted = {name: self._on_each_shard(name) for name in call.fetches}
            fetched = self.session.run([name for each in wanted.values() for name in each], call.targets, fed)
            for name, places in wanted.items():
                values[name] = (
                    np.stack([fetched[x] for x in places]) if len(places) > 1 else fetched[places[0]]
                )
        return Fetched(step.graph, values)

    def variables(self) -> Mapping[str, Any]:
        return {name: x for names in in_parts(self._shapes) for name, x in self.session.read(names).items()}

    def _on_each_shard(self, name: str) -> list[str]:
        return [for_tf1.placed(self.step, name, shard) for shard in for_tf1.shards_of(self.step.graph, name)]

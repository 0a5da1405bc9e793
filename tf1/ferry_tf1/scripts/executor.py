"""Runs the calls of one `tf.Session`, each by its plan: stage after stage, on the host or on the device."""

from __future__ import annotations

import functools
import itertools
import math
import re
import threading
import time
from dataclasses import dataclass, field, replace
from typing import Any, Callable, Dict, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from ferry_core.scripts import DeviceStage, HostStage, Plan, Signature, TpuLoop
from ferry_tf1.graph.describing import Describer
from ferry_tf1.scripts import signals
from ferry_tf1.scripts.host import Host
from ferry_tf1.scripts.link import Link
from ferry_tf1.scripts.tally import Tally, Times
from ferry_tf1.scripts.variables import Variables

Values = Dict[str, Any]
_OTHER_CALLS = 1 << 31  # where the numbers of the calls that do not train begin


class Purpose(NamedTuple):
    """What an Estimator opens a session for."""

    model_dir: str | None = None
    start: int | None = None  # the step from which it trains


@dataclass
class Shared:
    """What all of a script's sessions have in common."""

    ferry: Link
    tally: Tally = field(default_factory=Tally)
    # Is called ahead of each training call but an Estimator's.
    before_training: Callable[[], None] = lambda: None


class Executor:
    def __init__(self, shared: Shared, graph: tf.Graph, config: tf.ConfigProto, purpose: Purpose) -> None:
        self._shared, self._graph, self._purpose = shared, graph, purpose
        self._number: int | None = shared.ferry.open(*purpose)
        self.device = functools.partial(shared.ferry.device, self._number)
        self._host, self._describer = Host(config), Describer(graph)
        self.variables = Variables(graph, self._host, self.device)
        self._plans: dict[tuple[Signature, bool], Plan] = {}
        self._twins: dict[int, HostStage | None] = {}  # of the device's stages
        self._left: set[int] = set()  # the stages that the host has taken over
        self._partial: dict[Any, HostStage] = {}
        self._planning = threading.RLock()
        # With the seed, a call's number decides its draws on the device.
        self._numbers = {True: itertools.count(purpose.start or 0), False: itertools.count(_OTHER_CALLS)}
        self.waited = math.nan  # seconds that the device waited for the last training call's input

    def run(
        self, signature: Signature, feeds: Sequence[Any], options: Any = None, metadata: Any = None
    ) -> Values:
        """The fetched tensors by name. `options` and `metadata` are TensorFlow's buffers, and are for the host."""
        plan = self.plan(signature)
        self._run_loops(plan, signature, feeds, set())
        return self._run_once(plan, signature, feeds, options, metadata)

    def _run_once(
        self,
        plan: Plan,
        signature: Signature,
        feeds: Sequence[Any],
        options: Any = None,
        metadata: Any = None,
    ) -> Values:
        if plan.trains and self._purpose.model_dir is None:
            self._shared.before_training()
        with signals.held():
            # With a variable that has no value yet, TensorFlow either gives it one or has an error to raise.
            if not all(self.variables.are_set(x.used) for x in plan.stages if isinstance(x, DeviceStage)):
                plan = self.plan(signature, prefers_host=True)
            return self._follow(signature, plan, dict(zip(signature.fed, feeds)), (options, metadata))

    def _run_loops(self, plan: Plan, signature: Signature, feeds: Sequence[Any], done: set[TpuLoop]) -> None:
        def run(name: str) -> Any:
            own = Signature((name,), signature.fed, signature.connections)
            self._run_loops(self.plan(own), own, feeds, done)
            return self._run_once(self.plan(own), own, feeds).get(name)

        for loop in (each for each in plan.loops if each not in done):
            done.add(loop)
            run(loop.settle)
            run(loop.begin)
            while run(loop.condition):
                run(loop.step)

    def describe(self) -> None:
        with self._planning:
            growth = self._describer.growth()
            lost = self.device("grow", growth) if growth else ()
            if lost:
                self.variables.bring_home(lost)
                self._plans.clear()

    def plan(self, signature: Signature, prefers_host: bool = False) -> Plan:
        key = signature, prefers_host
        if key not in self._plans:
            with self._planning, signals.held():
                self.describe()
                plan = self.device("plan", *key)
                self._host.extend(plan.accessors)
                self.variables.begin_streams(plan.streams)
                stages = [self._added(x) if isinstance(x, HostStage) else x for x in plan.stages]
                self._plans[key] = replace(plan, stages=stages, accessors=b"")
        return self._plans[key]

    def _added(self, stage: HostStage) -> HostStage:
        self._host.extend(stage.definition)
        return replace(stage, definition=b"")

    def _follow(self, signature: Signature, plan: Plan, values: Values, buffers: Sequence[Any]) -> Values:
        times, began = self._shared.tally.kinds[plan.label], time.monotonic()
        times.calls += 1
        number, waited = next(self._numbers[plan.trains]), math.nan
        for stage in plan.stages:
            if isinstance(stage, HostStage):
                values.update(self._on_host(stage, values, buffers, times))
            else:
                waited = time.monotonic() - began if math.isnan(waited) else waited
                values.update(self._on_device(stage, plan, values, number, buffers, times))
        if plan.trains:
            self.waited = waited
        if plan.variables:
            self.variables.watch(plan.variables.values())
            newest = self.variables.newest(list(dict.fromkeys(plan.variables.values())))
            values.update({name: newest[variable] for name, variable in plan.variables.items()})
        return values

    def _on_host(self, stage: HostStage, values: Values, buffers: Sequence[Any], times: Times) -> Values:
        began = time.monotonic()
        with self.variables.on_host(stage):
            found = self._host.run_stage(stage, values, *buffers)
        times.on_host += time.monotonic() - began
        return found

    def _on_device(
        self,
        stage: DeviceStage,
        plan: Plan,
        values: Values,
        number: int,
        buffers: Sequence[Any],
        times: Times,
    ) -> Values:
        if stage.number in self._left:
            return self._on_host(self._twin(stage, ""), values, buffers, times)
        began, inputs = time.monotonic(), [np.asarray(values[name]) for name in stage.inputs]
        with self.variables.on_device(stage) as note_writes:
            computed = self.device("run", stage.number, inputs, number, self.variables.counters(stage))
            if computed.failure is None:
                note_writes(computed.counters)
                times.on_device += time.monotonic() - began
                return {name: self._typed(x, stage.dtypes[name]) for name, x in computed.values.items()}
        # Nothing has changed, so TensorFlow can try. If the fault is the program's, that raises its own error.
        try:
            found = self._on_host(self._twin(stage, computed.failure), values, buffers, times)
        except tf.errors.UnimplementedError as error:
            message = f"{error.message}\nTF 1.15's CPU had to try, since {computed.failure}"
            raise type(error)(None, None, message) from None
        once = "" if computed.is_final else "one call of "
        self._shared.ferry.fall_back(f"TF 1.15 takes over {once}{plan.label}, since {computed.failure}")
        if computed.is_final:
            self._left.add(stage.number)
        return found

    @staticmethod
    def _typed(value: np.ndarray, dtype: str) -> np.ndarray:
        return value.astype(tf.bfloat16.as_numpy_dtype) if dtype == "bfloat16" else value

    def _twin(self, stage: DeviceStage, failure: str) -> HostStage:
        with self._planning:
            if stage.number not in self._twins:
                twin = self.device("on_host", stage.number)
                self._twins[stage.number] = twin and self._added(twin)
        twin = self._twins[stage.number]
        if twin is None:
            node = re.match(r"([\w./-]+): ", failure)
            raise tf.errors.InvalidArgumentError(
                None, None, failure + (f"\n\t [[{{{{node {node[1]}}}}}]]" if node else "")
            )
        return twin

    def begin_in_parts(self, signature: Signature) -> Any:
        """TensorFlow runs all of a `partial_run`."""
        with self._planning:
            self.describe()
            plan = self.device("plan_in_parts", signature)
        self._host.extend(plan.accessors)
        stage = self._added(plan.stages[0])
        self.variables.bring_home(stage.used)  # what needs no feed starts at once
        handle = self._host.begin_in_parts(stage)
        self._partial[tf.compat.as_text(handle)] = stage
        return handle

    def run_part(self, handle: Any, fetches: Sequence[str], feeds: Values) -> list[Any]:
        stage = self._partial.get(tf.compat.as_text(handle))
        if stage is None:
            raise tf.errors.InvalidArgumentError(
                None, None, "Must run 'setup' before performing partial runs!"
            )
        with self.variables.on_host(stage):
            own = {stage.feeds.get(name, name): value for name, value in feeds.items()}
            return self._host.run_part(handle, [stage.fetches.get(name, name) for name in fetches], own)

    def close(self) -> None:
        number, self._number = self._number, None
        if number is not None and self._shared.ferry.is_usable:
            self._host.close()
            self._shared.ferry.close_later(number)

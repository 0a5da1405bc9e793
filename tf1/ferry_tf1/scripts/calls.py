"""One run of a plan, and the stages on the device that the host need not wait for.

Of a session's calls, at most one is under way at a time. The next is sent behind it, so that the device always has
work. Whatever needs its variables first makes it settle. Where it has failed, TensorFlow then runs the stage again.
"""

from __future__ import annotations

import collections
import math
import re
import time
from typing import Any, Callable, Dict, Sequence

import numpy as np
import tensorflow as tf

from ferry_core.scripts import Computed, DeviceStage, HostStage, Plan
from ferry_tf1.scripts.host import Host
from ferry_tf1.scripts.link import Link
from ferry_tf1.scripts.tally import Times
from ferry_tf1.scripts.variables import Variables

Values = Dict[str, Any]


class Call:
    def __init__(self, plan: Plan, values: Values, number: int, buffers: Sequence[Any], times: Times) -> None:
        self.plan, self.values, self.number, self.buffers, self.times = plan, values, number, buffers, times
        self.stages = collections.deque(plan.stages)  # those that are left
        self.sent: Sequence[str] = ()  # inputs that the device has received ahead
        self.error: tf.errors.OpError | None = None
        self.began, self.waited = time.monotonic(), math.nan


class Stages:
    """Runs the stages of one session."""

    def __init__(self, ferry: Link, device: Callable[..., Any], host: Host, graph: tf.Graph) -> None:
        self._ferry, self._device, self._host = ferry, device, host
        self.variables = Variables(graph, host, device, self._settle_for)
        self.is_timed = False
        self._under_way: tuple[Call, DeviceStage] | None = None
        self._twins: dict[int, HostStage | None] = {}  # of the device's stages
        self._left: dict[
            int, float
        ] = {}  # the stages that the host has taken over, and for how many more calls
        self.failed: set[str] = set()  # the kinds of call that have failed on the device
        self.idle_since = 0.0  # when the device last ended a stage

    def run(self, call: Call) -> Values:
        """What is left of the call."""
        self.settle(call)
        if call.error:
            raise call.error
        while call.stages:
            stage = call.stages.popleft()
            if isinstance(stage, HostStage):
                call.values.update(self.on_host(stage, call))
            else:
                self._on_device(stage, call, waits=True)
        self._fetch_variables(call)
        return call.values

    def start(self, call: Call) -> bool:
        """Up to and including its first stage on the device. Returns whether that is now under way there."""
        while call.stages:
            stage = call.stages.popleft()
            if isinstance(stage, DeviceStage):
                self._on_device(stage, call, waits=False)
                break
            call.values.update(self.on_host(stage, call))
        return self._is_under_way(call)

    def _is_under_way(self, call: Call) -> bool:
        under_way = self._under_way  # another thread may settle it
        return under_way is not None and under_way[0] is call

    def settle(self, call: Call) -> None:
        """Wait for its stage on the device, if one is under way. An error is kept in the call."""
        if self._is_under_way(call):
            with self.variables.lock:
                if self._is_under_way(call):
                    began = time.monotonic()
                    self._arrived(self._device("finish"))
                    call.times.on_device += time.monotonic() - began

    def _settle_for(self, variables: Sequence[str]) -> None:
        if self._under_way and not set(variables).isdisjoint(self._under_way[1].used):
            self.settle(self._under_way[0])

    def on_host(self, stage: HostStage, call: Call) -> Values:
        began = time.monotonic()
        with self.variables.on_host(stage):
            found = self._host.run_stage(stage, call.values, *call.buffers)
        call.times.on_host += time.monotonic() - began
        return found

    def _on_device(self, stage: DeviceStage, call: Call, waits: bool) -> None:
        if self._left.get(stage.number):
            self._left[stage.number] -= 1
            call.values.update(self.on_host(self._twin(stage, ""), call))
            return
        began = time.monotonic()
        with self.variables.lock:
            if waits and not self._under_way:
                computed = self._device("run", *self._arguments(stage, call))
            else:
                computed = self._start(stage, call)
                if waits and not computed:
                    computed, self._under_way = self._device("finish"), None
            call.times.on_device += time.monotonic() - began
            if computed and computed.failure is None:
                self._succeeded(stage, call, computed)
        if computed and computed.failure is not None:
            self._fall_back(stage, call, computed)

    def _arguments(self, stage: DeviceStage, call: Call) -> tuple[Any, ...]:
        self.variables.send(stage)
        sent, call.sent = call.sent, ()
        inputs = [None if name in sent else np.asarray(call.values[name]) for name in stage.inputs]
        return stage.number, inputs, call.number, self.variables.counters(stage)

    def _start(self, stage: DeviceStage, call: Call) -> Computed | None:
        """Returns its failure, if that is known at once."""
        while True:
            started = self._device("start", *self._arguments(stage, call), self.is_timed)
            if started.earlier:
                self._arrived(started.earlier)
            if not started.must_repeat:
                self._under_way = None if started.failure else (call, stage)
                return started.failure

    def _arrived(self, computed: Computed) -> None:
        assert self._under_way
        (call, stage), self._under_way = self._under_way, None
        try:
            if computed.failure is None:
                self._succeeded(stage, call, computed)
            else:
                for name, value in zip(stage.inputs, computed.inputs):
                    call.values[name] = value.astype(call.values[name].dtype)
                self._fall_back(stage, call, computed)
            if not any(each.used for each in call.stages):  # before the next call changes them
                self._fetch_variables(call)
        except tf.errors.OpError as error:
            call.error = error

    def _succeeded(self, stage: DeviceStage, call: Call, computed: Computed) -> None:
        self.variables.note_writes(stage, computed.counters)
        for name, value in computed.values.items():
            is_narrow = stage.dtypes[name] == "bfloat16"
            call.values[name] = value.astype(tf.bfloat16.as_numpy_dtype) if is_narrow else value
        if math.isnan(call.waited):
            call.waited = max(computed.began - max(call.began, self.idle_since), 0)
        self.idle_since = computed.ended

    def _fall_back(self, stage: DeviceStage, call: Call, computed: Computed) -> None:
        """Nothing has changed, so TensorFlow can try. If the fault is the program's, that raises its own error."""
        self.failed.add(call.plan.label)
        try:
            call.values.update(self.on_host(self._twin(stage, computed.failure or ""), call))
        except tf.errors.UnimplementedError as error:
            message = f"{error.message}\nTF 1.15's CPU had to try, since {computed.failure}"
            raise type(error)(None, None, message) from None
        span = {1: "one call of ", math.inf: ""}.get(computed.calls, f"{computed.calls:,} calls of ")
        self._ferry.fall_back(f"TF 1.15 takes over {span}{call.plan.label}, since {computed.failure}")
        self._left[stage.number] = computed.calls - 1

    def _twin(self, stage: DeviceStage, failure: str) -> HostStage:
        if stage.number not in self._twins:
            twin = self._device("on_host", stage.number)
            self._twins[stage.number] = twin and self._host.added(twin)
        twin = self._twins[stage.number]
        if twin is None:
            node = re.match(r"([\w./-]+): ", failure)
            raise tf.errors.InvalidArgumentError(
                None, None, failure + (f"\n\t [[{{{{node {node[1]}}}}}]]" if node else "")
            )
        return twin

    def _fetch_variables(self, call: Call) -> None:
        wanted = {name: x for name, x in call.plan.variables.items() if name not in call.values}
        if wanted:
            self.variables.watch(wanted.values())
            newest = self.variables.newest(list(dict.fromkeys(wanted.values())))
            call.values.update({name: newest[variable] for name, variable in wanted.items()})

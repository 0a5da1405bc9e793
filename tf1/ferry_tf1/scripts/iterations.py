"""`iterations_per_loop`: the steps of a TPUEstimator's loop, but for the last, which is the call that hooks see.

They are queued on the device one behind the other, so it does not wait for the host between them. Each is the same
compiled call as a single step, so the length of a loop changes no bit of the result.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Callable, Sequence

import tensorflow as tf

from ferry_core.scripts import DeviceStage, Plan, Signature
from ferry_tf1.scripts import signals
from ferry_tf1.scripts.calls import Call, Values
from ferry_tf1.scripts.estimators import Reporter
from ferry_tf1.scripts.executor import Executor

_STEP = "the global step"


class Iterations:
    def __init__(self, executor: Executor, reporter: Reporter) -> None:
        self._executor, self._reporter = executor, reporter
        self._stride = 0  # the most that a step has added to the global step
        self._under_way: Call | None = None

    def run(self, fed: Values, has_room: Callable[[], bool], take_step: Callable[[], Sequence[Any]]) -> None:
        """While the loop `has_room` for two more steps. `take_step` gives the ops that feed and drain the next one."""
        try:
            while has_room() and not self._would_end():
                with signals.held():
                    plan = self._plan(take_step(), fed)
                    call = self._executor.begin(plan, fed)
                    earlier, self._under_way = self._under_way, call
                    self._report(earlier)
                    if not (self._stride and _can_queue(plan)):
                        self._finish()
        finally:
            with signals.held():
                self._finish()

    def _would_end(self) -> bool:
        """Whether the next step must be the loop's last, because a save or a stop follows it."""
        reporter = self._reporter
        step = reporter.step + max(self._stride, 1) * (2 if self._under_way else 1)
        savers = (each for each in reporter.hooks if isinstance(each, tf.train.CheckpointSaverHook))
        timers = filter(None, (getattr(each, "_timer", None) for each in savers))  # a subclass may have none
        return (
            reporter.must_stop
            or not math.isfinite(reporter.loss)
            or step >= (reporter.last_step or math.inf)
            or any(each.should_trigger_for_step(step) for each in timers)
        )

    def _plan(self, ops: Sequence[Any], fed: Values) -> Plan:
        reporter = self._reporter
        wanted = (*reporter.fetches.values(), reporter.spec.train_op, *ops)
        names = tuple(reporter.graph.as_graph_element(each).name for each in wanted)
        plan = self._executor.ready(Signature(names, tuple(fed)))
        return dataclasses.replace(plan, variables={**plan.variables, _STEP: str(reporter.counter)})

    def _finish(self) -> None:
        call, self._under_way = self._under_way, None
        self._report(call)

    def _report(self, call: Call | None) -> None:
        if call:
            values, reporter = self._executor.finish(call), self._reporter
            self._stride = max(self._stride, int(values[_STEP]) - reporter.step, 1)
            reporter.report(int(values[_STEP]), {key: values[x.name] for key, x in reporter.fetches.items()})


def _can_queue(plan: Plan) -> bool:
    """Whether the next step may start before this one has ended: all that is read of it must come with its answer."""
    at = next((at for at, stage in enumerate(plan.stages) if isinstance(stage, DeviceStage)), None)
    return (
        at is not None
        and list(plan.variables) == [_STEP]
        and plan.variables[_STEP] in plan.stages[at].written
        and not any(stage.used or isinstance(stage, DeviceStage) for stage in plan.stages[at + 1 :])
    )

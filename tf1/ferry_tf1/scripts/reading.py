"""Reads an iterator's next batch while the device works, and sends it there."""

from __future__ import annotations

import time
from typing import Any, Callable

import numpy as np
import tensorflow as tf

from ferry_core.scripts import DeviceStage
from ferry_tf1.scripts.calls import Call, Stages, Values

LEAST_BYTES = 1 << 20  # a smaller batch crosses sooner than it could be announced


class Reader:
    def __init__(self, stages: Stages, device: Callable[..., Any]) -> None:
        self._stages, self._device = stages, device
        self._batches: dict[str, Values | tf.errors.OpError] = {}  # by iterator
        self._received: Values = {}  # by the device
        self._ended = 0.0

    def read(self, call: Call) -> None:
        for iterator in call.plan.restarted:
            self._batches.pop(iterator, None)
        for reading in call.plan.readings:
            batch = self._batches.pop(reading.iterator, None) or self._stages.on_host(reading.stage, call)
            if isinstance(batch, tf.errors.OpError):
                raise batch
            call.values = {**batch, **call.values}
        if call.plan.readings:
            received, self._received = self._received, {}
            call.sent = [name for name, value in received.items() if call.values.get(name) is value]

    def pays(self, call: Call) -> bool:
        read = (call.values[name] for each in call.plan.readings for name in each.stage.fetches)
        return sum(np.asarray(each).nbytes for each in read) >= LEAST_BYTES

    def read_ahead(self, call: Call, stage: DeviceStage) -> None:
        """For a next call that is like this one."""
        values: Values = {}
        for reading in call.plan.readings:
            try:
                self._batches[reading.iterator] = batch = self._stages.on_host(reading.stage, call)
                values.update({name: batch[name] for name in stage.inputs if name in batch})
            except tf.errors.OpError as error:
                self._batches[reading.iterator] = error
        self._device("receive", stage.number, [values.get(name) for name in stage.inputs])
        self._received, self._ended = values, time.monotonic()

    def overran(self) -> float:
        """The seconds for which the device has been idle while the last batch was read."""
        ended, self._ended = self._ended, 0.0
        return max(ended - self._stages.idle_since, 0) if ended else 0.0

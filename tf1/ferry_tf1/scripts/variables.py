"""Each variable is in TensorFlow, on the device, or in both. The side that needs it takes the newest value."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from ferry_core.checkpoints import in_parts
from ferry_core.scripts import DeviceStage, HostStage
from ferry_tf1.graph.loading import portable
from ferry_tf1.scripts.host import Host


class Variables:
    def __init__(
        self, graph: tf.Graph, host: Host, device: Callable[..., Any], settle: Callable[[Sequence[str]], None]
    ) -> None:
        """`settle` waits for a stage that is under way, if it uses one of the given variables."""
        self._graph, self._host, self._device, self._settle = graph, host, device, settle
        self.lock = threading.RLock()  # hold it around a stage on the device
        self._on_device: set[str] = set()  # where it has the newest value
        self._stale: set[str] = set()  # where TensorFlow does not
        self._counters: dict[str, Any] = {}  # the values of stale scalars that the device has sent along
        self._watched: set[str] = set()
        self._set: set[str] = set()  # known to be initialized
        self._kinds: dict[str, tuple[np.dtype, tuple[int, ...] | None]] = {}
        self.have_travelled: set[str] = set()  # to the device, at some time

    def are_set(self, names: Sequence[str]) -> bool:
        if self._set.issuperset(names):
            return True
        unknown = [name for name in names if name not in self._set]
        found = self._host.run([f"{name}/ferry_is_set:0" for name in unknown])
        self._set.update(name for name, is_set in zip(unknown, found) if is_set)
        return self._set.issuperset(unknown)

    def begin_streams(self, states: Mapping[str, Any]) -> None:
        self._kinds.update({name: (value.dtype, value.shape) for name, value in states.items()})
        self._host.load({name: value for name, value in states.items() if name not in self._set})
        self._set.update(states)

    def watch(self, names: Iterable[str]) -> None:
        """The program fetches these. If one is a counter, such as the step, it will do so again."""
        self._watched.update(x for x in names if self._kind(x)[0].kind == "i" and self._kind(x)[1] == ())

    def counters(self, stage: DeviceStage) -> list[str]:
        """Those that the stage should send along."""
        return [name for name in self._watched if name in stage.written]

    def newest(self, names: Sequence[str]) -> dict[str, Any]:
        """Their values, from whichever side has them. Nothing else changes."""
        with self.lock:
            self._settle(names)
            values = {name: self._counters[name] for name in names if name in self._counters}
            for part in self._in_parts(x for x in names if x in self._stale and x not in values):
                values.update(self._device("read", part))
            values.update(self._host.read([name for name in names if name not in values]))
        return {name: np.array(value, self._kind(name)[0]) for name, value in values.items()}

    def send(self, stage: DeviceStage) -> None:
        """Give the device what it lacks for this stage."""
        if not self._on_device.issuperset(stage.used):
            self._settle(stage.used)
            for part in self._in_parts(name for name in stage.used if name not in self._on_device):
                self._device("assign", {name: portable(x) for name, x in self._host.read(part).items()})
                self._on_device.update(part)
                self.have_travelled.update(part)

    def note_writes(self, stage: DeviceStage, counters: Mapping[str, Any]) -> None:
        self._stale.update(stage.written)
        self._counters.update(counters)

    @contextlib.contextmanager
    def on_host(self, stage: HostStage) -> Iterator[None]:
        """Around a stage in TensorFlow. One that writes keeps the device waiting, unless that could be for ever."""
        if not stage.used:
            yield
            return
        with self.lock if stage.written and not stage.may_wait else contextlib.nullcontext():
            self.bring_home(stage.used)
            try:
                yield
            finally:
                self.forget_device(stage.written)

    def bring_home(self, names: Sequence[str]) -> None:
        with self.lock:
            self._settle(names)
            for part in self._in_parts(name for name in names if name in self._stale):
                self._host.load(self.newest(part))
                self._stale.difference_update(part)

    def load(self, values: Mapping[str, Any]) -> None:
        with self.lock:
            self._settle(list(values))
            self._host.load({name: np.array(x, self._kind(name)[0]) for name, x in values.items()})
            self.forget_device(list(values))

    def forget_device(self, names: Sequence[str]) -> None:
        """The host has written these."""
        with self.lock:
            self._settle(names)
            self._on_device.difference_update(names)
            self._stale.difference_update(names)
            for name in names:
                self._counters.pop(name, None)

    def _kind(self, name: str) -> tuple[np.dtype, tuple[int, ...] | None]:
        if name not in self._kinds:
            op = self._graph.get_operation_by_name(name)
            shape = tf.TensorShape(op.get_attr("shape"))
            sizes = tuple(shape.as_list()) if shape.is_fully_defined() else None
            self._kinds[name] = np.dtype(op.get_attr("dtype").as_numpy_dtype), sizes
        return self._kinds[name]

    def _in_parts(self, names: Iterable[str]) -> Iterable[Sequence[str]]:
        shapes = {name: self._kind(name)[1] or (1,) for name in names}
        return in_parts(shapes) if shapes else ()

"""Each variable is in TensorFlow and on the device. The side that needs it takes the newer value."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Callable, Collection, Iterable, Iterator, Sequence

import tensorflow as tf

from ferry_core.checkpoints import in_parts
from ferry_tf1.graph.loading import portable


class Variables:
    def __init__(self, graph: tf.Graph, device: Callable[..., Any], run: Callable[..., Any]) -> None:
        self._device, self._run, self._lock = device, run, threading.RLock()
        listed = (x for key in graph.get_all_collection_keys() for x in graph.get_collection(key))
        self._variables = {x.op.name: x for x in listed if isinstance(x, tf.Variable)}
        self._on_device: set[str] = set()  # where it has the newest value
        self._stale: set[str] = set()  # where TensorFlow does not
        self._uses: dict[Any, tuple[list[str], list[str]]] = {}

    @contextlib.contextmanager
    def on_device(self, read: Sequence[str], written: Sequence[str]) -> Iterator[None]:
        """Around a step."""
        with self._lock:
            for part in self._in_parts(name for name in read if name not in self._on_device):
                reads = {name: self._variables[name]._as_graph_element().name for name in part}
                values = self._run(list(reads.values()), {})
                self._device("assign", {name: portable(values[each]) for name, each in reads.items()})
                self._on_device.update(part)
            yield
            self._stale.update(written)

    @contextlib.contextmanager
    def used_by(self, fetches: Sequence[str], fed: Collection[str]) -> Iterator[None]:
        """Around a run in TensorFlow."""
        key = (frozenset(fetches), frozenset(fed))
        if key not in self._uses:
            self._uses[key] = self._device("uses", list(fetches), list(fed))
        read, written = self._uses[key]
        with self._lock if read else contextlib.nullcontext():  # a queue runner waits here for the next step
            for part in self._in_parts(name for name in read if name in self._stale):
                self._load(self._device("read", part))
                self._stale.difference_update(part)
            self._on_device.difference_update(written)
            yield

    def _load(self, values: dict[str, Any]) -> None:
        """Through the initializers, so that the saved graph gains no op. Two of them may share their input."""
        while values:
            chosen = {self._initializer(name).inputs[1].name: name for name in values}
            targets = [self._initializer(name).name for name in chosen.values()]
            self._run(targets, {tensor: values.pop(name) for tensor, name in chosen.items()})

    def _initializer(self, name: str) -> tf.Operation:
        initializer = self._variables[name].initializer
        return getattr(initializer, "op", initializer)  # a warm start leaves a tensor there

    def _in_parts(self, names: Iterable[str]) -> Iterable[Sequence[str]]:
        shapes = {name: (self._variables[name].shape.num_elements() or 1,) for name in names}
        return in_parts(shapes) if shapes else ()

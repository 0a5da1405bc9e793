"""A graph's input pipeline, by itself: tf.data, or queues and their runners."""

from __future__ import annotations

import collections
import contextlib
import threading
from pathlib import Path
from typing import Any, Mapping, Sequence, Tuple

import numpy as np
import tensorflow as tf

from ferry_core.errors import UserError
from ferry_tf1.graph.describing import Describer
from ferry_tf1.graph.loading import explained, load, portable

Needs = Mapping[str, int]  # how many elements each queue must hold for an op to run without waiting
Runner = Tuple[
    str, Sequence[Tuple[str, Needs]], str
]  # a queue, the ops that fill it, and the one that closes it

_PATIENCE_MS = 600_000  # for a reader whose files are all empty


class Pipeline:
    def __init__(
        self,
        definition: bytes,
        path: Path,
        set_up: Sequence[str],
        feeds: Mapping[str, Any],
        tensors: Sequence[str],
    ) -> None:
        self._path, self._tensors = path, list(tensors)
        self._session = tf.Session(graph=load(definition, path))
        self._queues: dict[str, _Queue] = {}
        self._needs: Needs = {}
        with explained(path, UserError, ValueError):
            for name in set_up:
                self._session.run(name, feeds)

    def start_runners(self, runners: Sequence[Runner], needs: Needs, threaded: bool) -> None:
        """Without threads, a queue is filled when a draw `needs` it, so the order of its elements repeats."""
        for name, enqueues, close in runners:
            self._queues.setdefault(name, _Queue(self._session, name, close)).enqueues.extend(enqueues)
        self._needs = {} if threaded else needs
        for queue in self._queues.values() if threaded else ():
            for enqueue in list(queue.enqueues):
                threading.Thread(target=queue.keep_filling, args=(enqueue,), daemon=True).start()

    def next(self, feeds: Mapping[str, Any] | None = None) -> dict[str, np.ndarray] | None:
        """None once the data has ended."""
        with explained(self._path, UserError):
            with contextlib.suppress(tf.errors.OutOfRangeError):
                self._fill(self._needs)
                return dict(zip(self._tensors, map(portable, self._session.run(self._tensors, feeds))))
            for queue in self._queues.values():
                if queue.failure:
                    raise queue.failure
        return None

    def skip(self, count: int) -> int:
        """Returns how many there were."""
        return next((done for done in range(count) if self.next() is None), count)

    def close(self) -> None:
        self._session.close()

    def _fill(self, needs: Needs) -> None:
        for name, count in needs.items():
            queue = self._queues[name]
            while queue.enqueues and queue.size() < count:
                queue.enqueues.rotate(-1)
                self._fill(queue.enqueues[-1][1])
                queue.fill(queue.enqueues[-1], _PATIENCE_MS)


def describe(definition: bytes, path: Path) -> bytes:
    """The same graph, with the types and shapes that TensorFlow knows."""
    growth = Describer(load(definition, path)).growth()
    assert growth
    return growth.definition


class _Queue:
    def __init__(self, session: tf.Session, name: str, close: str) -> None:
        self._session, self._close = session, close
        self.enqueues: collections.deque[tuple[str, Needs]] = collections.deque()
        self.failure: Exception | None = None
        handle = session.graph.get_operation_by_name(name).outputs[0]
        size = tf.raw_ops.QueueSizeV2 if handle.dtype == tf.resource else tf.raw_ops.QueueSize
        with session.graph.as_default():
            self.size = session.make_callable(size(handle=handle))

    def fill(self, enqueue: tuple[str, Needs], patience: int = 0) -> bool:
        """Run one op. As a queue runner does, close the queue once the input of each has ended."""
        try:
            self._session.run(enqueue[0], options=tf.RunOptions(timeout_in_ms=patience))
        except tf.errors.OutOfRangeError:
            self.enqueues.remove(enqueue)
            if not self.enqueues:
                self._session.run(self._close)
            return False
        return True

    def keep_filling(self, enqueue: tuple[str, Needs]) -> None:
        with contextlib.suppress(tf.errors.CancelledError, RuntimeError):  # the session is closed
            try:
                while self.fill(enqueue):
                    pass
            except tf.errors.OpError as error:
                self.failure = self.failure or error
                self._session.run(self._close)

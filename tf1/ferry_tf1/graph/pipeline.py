"""A graph's tf.data pipeline, by itself."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Sequence

import numpy as np
import tensorflow as tf

from ferry_core.errors import UserError
from ferry_tf1.graph.loading import explained, load, portable


class Pipeline:
    def __init__(self, definition: bytes, path: Path, set_up: Sequence[str], tensors: Sequence[str]) -> None:
        self._path, self._tensors = path, list(tensors)
        self._session = tf.Session(graph=load(definition, path))
        with explained(path, UserError):
            for name in set_up:
                self._session.run(name)
        self._draw = self._session.make_callable(self._tensors)

    def next(self) -> dict[str, np.ndarray] | None:
        """None once the data has ended."""
        with explained(self._path, UserError), contextlib.suppress(tf.errors.OutOfRangeError):
            return dict(zip(self._tensors, map(portable, self._draw())))
        return None

    def skip(self, count: int) -> None:
        for _ in range(count):
            self.next()

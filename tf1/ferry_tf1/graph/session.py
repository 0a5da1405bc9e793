"""A graph's variables and its step."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping, Sequence

import numpy as np
import tensorflow as tf

from ferry_core.errors import JobFailed, UserError
from ferry_tf1.graph.loading import explained, load, portable


class Session:
    def __init__(self, definition: bytes, path: Path, variables: Sequence[str], optimize: bool) -> None:
        """To `optimize` the graph changes tensors that nothing but a comparison would look at."""
        self._path, graph = path, load(definition, path)
        self._reads, self._writes, self._values = {}, {}, {}
        with graph.as_default(), graph.name_scope("ferry_state"):
            for name in variables:
                node = graph.get_operation_by_name(name)
                variable, dtype = node.outputs[0], node.get_attr("dtype")
                self._values[name] = value = tf.placeholder(dtype)
                if node.type == "VarHandleOp":
                    self._reads[name] = tf.raw_ops.ReadVariableOp(resource=variable, dtype=dtype)
                    self._writes[name] = tf.raw_ops.AssignVariableOp(resource=variable, value=value)
                else:
                    self._reads[name] = variable
                    self._writes[name] = tf.assign(variable, value, validate_shape=False).op
        # In the caller's thread, ops run in the same order each time.
        config = tf.ConfigProto(inter_op_parallelism_threads=-1)
        config.graph_options.rewrite_options.disable_meta_optimizer = not optimize
        self._session = tf.Session(graph=graph, config=config)

    def assign(self, values: Mapping[str, np.ndarray]) -> None:
        feeds = {self._values[name]: value for name, value in values.items()}
        with explained(self._path, UserError):
            self._session.run([self._writes[name] for name in values], feeds)

    def initialize(self, tensors: Mapping[str, str]) -> dict[str, tuple[int, ...]]:
        """Give each variable the value of a tensor. Returns their shapes."""
        with explained(self._path, UserError):
            values = self._session.run(dict(tensors))
        self.assign(values)
        return {name: np.shape(value) for name, value in values.items()}

    def read(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        return dict(zip(names, map(portable, self._session.run([self._reads[name] for name in names]))))

    def run(
        self, fetches: Sequence[str], targets: Sequence[str], feeds: Mapping[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        with explained(self._path, JobFailed, ValueError):
            values, _ = self._session.run((list(fetches), list(targets)), feeds)
        return dict(zip(fetches, map(portable, values)))

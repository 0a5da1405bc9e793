"""One node by itself, on the inputs that it had in a step, which tells a wrong op from a wrong input."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from ferry_convert.checkpoint import Tensors, without_bfloat16
from ferry_core.errors import JobFailed, UserError
from ferry_graph import Call, Computation, Graph, Node, calling
from ferry_graph.editing import make
from ferry_graph.graph import node_name
from ferry_graph.inputs import find_inputs
from ferry_graph.ops import OPS
from ferry_graph.values import Padded, Unsupported
from ferry_parity.graph.nodes import sources
from ferry_parity.graph.sides import Backends
from ferry_parity.measuring import norm

_FLOAT64 = np.dtype(np.float64)


@dataclass(frozen=True)
class Alone:
    """`output` counts the node's outputs or, if it writes, its variables."""

    graph: Graph
    node: Node
    output: int
    inputs: Sequence[Sequence[np.ndarray]]  # for each shard

    @classmethod
    def find(cls, graph: Graph, node: Node, output: int, values: Tensors) -> Alone | None:
        """`values` has tensors and variables. None if an input is not among them, or the node is no plain op."""
        if node.op not in OPS:
            return None
        shards = graph.shards if node.replicated else 1
        columns = []
        for name in sources(graph, node):
            value = values.get(name, values.get(node_name(name)))
            if value is not None and name in values and shards > 1 and graph.node(name).replicated:
                columns.append(list(value) if value.ndim else [value] * shards)
            elif value is not None or graph.node(name).op == "Const":
                columns.append([graph.constant(name) if value is None else value] * shards)
            elif node.op == "FusedBatchNormGradV3" and len(columns) == 5:  # cuDNN's scratch space
                columns.append([np.zeros(())] * shards)
            else:
                return None
        inputs = [[column[shard] for column in columns] for shard in range(shards)]
        return cls(graph, node, output, inputs[: 1 if OPS[node.op].updates else shards])

    def _changed(self, change: Callable[[np.ndarray], np.ndarray]) -> Alone:
        """With that change to each input of floats."""
        inputs = [[without_bfloat16(np.asarray(x)) for x in each] for each in self.inputs]
        return replace(
            self, inputs=[[change(x) if x.dtype.kind == "f" else x for x in each] for each in inputs]
        )

    def in_float64(self) -> Alone:
        node = self.node
        attrs = {key: node.attrs.protos[key] for key in node.attrs if not key.startswith("_")}
        attrs |= {key: _FLOAT64 for key in ("T", "U") if key in node.attrs and node.attrs[key].kind in "fV"}
        inputs = [f"ferry/input{at}:0" for at in range(len(node.used_inputs))]
        return replace(
            self._changed(lambda x: x.astype(_FLOAT64)), node=make(node.name, node.op, inputs, (), **attrs)
        )

    def on_engine(self) -> np.ndarray | None:
        with (
            jax.enable_x64(True),
            jax.default_matmul_precision("float32"),
            contextlib.suppress(Unsupported),
        ):
            return self._stacked(lambda inputs: _outputs(self.node, inputs)[self.output])
        return None

    def on_reference(self, backends: Backends) -> np.ndarray | None:
        """Of a node `in_float64`. None if TensorFlow has no such kernel."""
        node, tensor = self.node, f"{self.node.name}:{self.output}"
        if node.op.startswith("FusedBatchNorm"):
            return self._stacked(lambda inputs: _batch_norm(node, inputs)[self.output])
        given = zip(map(node_name, node.inputs), self.inputs[0], strict=True)
        nodes = [*(make(name, "Placeholder", dtype=x.dtype) for name, x in given), node]
        graph = Graph(self.graph.path, self.graph.meta, {each.name: each for each in nodes}, {})
        call = Call((), (tensor,), find_inputs(graph, [tensor], ()))
        with contextlib.suppress(UserError, JobFailed):
            runner = backends.reference(Computation(graph, (call,)), {}, [tensor])
            return self._stacked(
                lambda inputs: runner.train(dict(zip(node.inputs, inputs, strict=True)), 0)[tensor]
            )
        return None

    def partial_sums(self, terms: float) -> float:
        """About how large the result is while its terms are added up, before they cancel."""
        if self.node.op.startswith("FusedBatchNorm") and not self.output:
            return norm(self._stacked(lambda inputs: _batch_norm(self.node, inputs)[-1]))
        unsigned = self._changed(np.abs).on_engine() if terms > 1 else None
        return 0.0 if unsigned is None else norm(unsigned) / math.sqrt(terms)

    def _stacked(self, run: Callable[[Sequence[np.ndarray]], np.ndarray]) -> np.ndarray:
        results = [run(inputs) for inputs in self.inputs]
        return results[0] if len(results) == 1 else np.stack(results)


def _outputs(node: Node, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    outputs = calling.call(node, inputs, lambda: jax.random.key(0), lambda ok, message: None)
    return [each.trimmed() if isinstance(each, Padded) else np.asarray(each) for each in outputs]


def _batch_norm(node: Node, inputs: Sequence[Any]) -> list[np.ndarray]:
    """TensorFlow has no batch norm in float64, so this is what its kernels compute, written out.

    After the op's outputs comes the first of them as it would be without centring.
    """
    axis, epsilon = 1 if node.attrs.get("data_format") == "NCHW" else -1, node.attrs.get("epsilon", 1e-4)
    is_training, image = node.attrs.get("is_training", True), np.moveaxis(inputs[0], axis, -1)
    rows = image.reshape(-1, image.shape[-1])
    if "Grad" in node.op:
        scale, mean, variance = inputs[2:5]
        normal = (np.moveaxis(inputs[1], axis, -1).reshape(rows.shape) - mean) / np.sqrt(variance + epsilon)
        vectors, offset = [(rows * normal).sum(0), rows.sum(0)], 0
        centre = (vectors[1] + normal * vectors[0]) / len(rows) if is_training else 0
    else:
        scale, offset = inputs[1:3]
        centre, variance = (rows.mean(0), rows.var(0)) if is_training else inputs[3:5]
        unbiased = variance * len(rows) / max(len(rows) - 1, 1) if is_training else variance
        vectors = [centre, unbiased, centre, variance]
    factor = scale / np.sqrt(variance + epsilon)
    result = ((rows - centre) * factor + offset).reshape(image.shape)
    return [np.moveaxis(result, -1, axis), *vectors, rows * factor]

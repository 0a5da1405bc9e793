"""On a CPU, XLA computes a cheap tensor again for each of its readers. For two kinds of tensor that is not cheap.

A residual stream, or its gradient, would be summed anew from all the blocks before, at a cost quadratic in depth. And a
product's operand would be computed a second time inside its transpose, one column at a time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ferry_graph import platforms
from ferry_graph.graph import Graph, Node
from ferry_graph.values import Tensor

LEAST = 1 << 15  # elements; a smaller tensor stays in the cache

_SUMS = {"Add", "AddV2", "AddN", "Sub"}
_CHEAP = {
    *_SUMS,
    "Mul",
    "RealDiv",
    "BiasAdd",
    "Select",
    "SelectV2",
    "Relu",
    "ReluGrad",
    "TanhGrad",
    "Transpose",
}
_VIEWS = {"Identity", "Reshape", "StopGradient", "Squeeze", "ExpandDims"}
_SEE_NO_VALUE = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike"}


def is_worth_storing(graph: Graph, node: Node, inputs: Sequence[Any], result: Any) -> bool:
    if node.op not in _CHEAP or not _is_large(result) or platforms.current() != "cpu":
        return False
    readers = list(_readers(graph, node))
    is_residual = node.op in _SUMS and sum(map(_is_large, inputs)) > 1
    return len(readers) > 1 and (is_residual or any("MatMul" in each.op for each in readers))


def stored(x: Tensor) -> Tensor:
    """`x` itself. XLA drops a barrier before it fuses, but it never repeats a division by an array."""
    return x / jax.lax.optimization_barrier(jnp.ones(x.shape, x.dtype))


def _is_large(x: Any) -> bool:
    return isinstance(x, jax.Array) and x.dtype == jnp.float32 and x.size >= LEAST


def _readers(graph: Graph, node: Node) -> Iterator[Node]:
    for each in graph.consumers.get(node.name, ()):
        if each.op in _VIEWS:
            yield from _readers(graph, each)
        elif each.op not in _SEE_NO_VALUE:
            yield each

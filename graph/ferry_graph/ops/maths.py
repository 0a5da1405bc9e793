"""Arithmetic, reductions and products."""

from __future__ import annotations

from types import ModuleType

import jax.numpy as jnp
import numpy as np

from ferry_graph.ops.registry import op
from ferry_graph.values import Tensor, ints


@op("Add", "AddV2")
def add(x: Tensor, y: Tensor, *, xp: ModuleType) -> Tensor:
    return xp.add(x, y)


@op("Cast")
def cast(x: Tensor, *, DstT: np.dtype) -> Tensor:
    return x.astype(DstT)


@op("Sum")
def reduce_sum(x: Tensor, axes: Tensor, *, xp: ModuleType, keep_dims: bool = False) -> Tensor:
    return xp.sum(x, ints(axes), dtype=x.dtype, keepdims=keep_dims)


@op("MatMul")
def matmul(a: Tensor, b: Tensor, *, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    return jnp.matmul(a.T if transpose_a else a, b.T if transpose_b else b)

"""Matrix products. A transposed operand is a choice of axes, so that XLA need not copy it."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import lax

from ferry_graph.ops.maths import conjugate
from ferry_graph.ops.registry import op
from ferry_graph.values import Tensor


@op("MatMul")
def matmul(a: Tensor, b: Tensor, *, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    return lax.dot_general(a, b, (([0 if transpose_a else 1], [1 if transpose_b else 0]), ([], [])))


@op("SparseMatMul")
def sparse_matmul(a: Tensor, b: Tensor, *, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """A dense product, which `tf.matmul` also chooses for some bfloat16 operands."""
    return matmul(
        a.astype(np.float32), b.astype(np.float32), transpose_a=transpose_a, transpose_b=transpose_b
    )


@op("BatchMatMul", "BatchMatMulV2")
def batch_matmul(x: Tensor, y: Tensor, *, adj_x: bool = False, adj_y: bool = False) -> Tensor:
    equation = f"...{'ji' if adj_x else 'ij'},...{'kj' if adj_y else 'jk'}->...ik"
    return jnp.einsum(equation, conjugate(x) if adj_x else x, conjugate(y) if adj_y else y)


@op("Einsum", "XlaEinsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return jnp.einsum(equation, *operands)


@op("Cross")
def cross(a: Tensor, b: Tensor) -> Tensor:
    return jnp.cross(a, b)

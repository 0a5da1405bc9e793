"""A dense layer's product, with gradients in the forms that XLA's fastest CPU kernels take.

Those kernels refuse a transposed left operand, which is just what a weight's gradient has. With AVX-512 the
kernel that takes one is as fast, so no transpose is made there. N rows, I inputs, O outputs.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from ferry_core import xla


@dataclass(frozen=True)
class Product:
    """An einsum whose operands have `dtype`, as does its result unless that is to stay `wide`."""

    dtype: Any = "float32"
    precision: str | None = None

    def __call__(self, spec: str, left: jax.Array, right: jax.Array, wide: bool = False) -> jax.Array:
        left, right = left.astype(self.dtype), right.astype(self.dtype)
        result = jnp.float32 if wide else self.dtype
        return jnp.einsum(spec, left, right, precision=self.precision, preferred_element_type=result)


def dot_general(x: jax.Array, w_IO: jax.Array, dimensions: Any, precision: Any, **_: Any) -> jax.Array:
    """For `nnx.Linear`, which always contracts the last axis of `x`."""
    return _linear(x.reshape(-1, len(w_IO)), w_IO, Product(x.dtype, precision)).reshape(*x.shape[:-1], -1)


def barrier(x: jax.Array) -> jax.Array:
    """`x` itself. On a CPU without AVX-512, XLA may not fold a transpose across it into a product."""
    if xla.has_avx512():
        return x
    return jax.lax.platform_dependent(x, cpu=jax.lax.optimization_barrier, default=lambda x: x)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _linear(x_NI: jax.Array, w_IO: jax.Array, product: Product) -> jax.Array:
    return product("ni,io->no", x_NI, w_IO)


def _backward(product: Product, inputs: tuple, dy_NO: jax.Array) -> tuple[jax.Array, jax.Array]:
    x_NI, w_IO = inputs
    return product("no,io->ni", dy_NO, w_IO), product("in,no->io", barrier(x_NI.T), dy_NO)


_linear.defvjp(lambda x_NI, w_IO, product: (_linear(x_NI, w_IO, product), (x_NI, w_IO)), _backward)

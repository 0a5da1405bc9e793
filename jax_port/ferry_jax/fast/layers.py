"""Put the faster layers into a model of stock ones. Its weights keep their attributes."""

from __future__ import annotations

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx

from ferry_jax.fast.dropout import HashedDropout
from ferry_jax.fast.linear import dot_general


class LayerNorm(nnx.Module):
    """Flax's multiplies the scale into 1 / deviation first, and holds that whole array for the way back."""

    def __init__(self, stock: nnx.LayerNorm) -> None:
        assert stock.scale is not None and stock.bias is not None
        self.scale, self.bias, self.epsilon = stock.scale, stock.bias, stock.epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        centred = x - x.mean(axis=-1, keepdims=True)
        variance = jnp.square(centred).mean(axis=-1, keepdims=True)
        return centred * jax.lax.rsqrt(variance + self.epsilon) * self.scale[...] + self.bias[...]


def stored(x: jax.Array) -> jax.Array:
    """`x` itself. On a CPU, XLA must store it and its gradient, where it would rather compute them again.

    Otherwise each block sums the residual gradient anew from all later blocks, at a cost quadratic in depth.
    XLA drops a barrier before it fuses, but it never repeats a division by an array.
    """

    def divided(x: jax.Array) -> jax.Array:
        return x / jax.lax.optimization_barrier(jnp.ones(x.shape, x.dtype))

    return jax.lax.platform_dependent(x, cpu=divided, default=lambda x: x)


def speed_up(model: nnx.Module, dropout_sites: Mapping[str, str]) -> None:
    """`dropout_sites` names each `nnx.Dropout` by its attribute. A run's masks follow from those names."""
    model.set_attributes(dot_general=dot_general)
    modules = dict(nnx.iter_modules(model))
    for path, module in modules.items():
        if isinstance(module, nnx.LayerNorm):
            setattr(modules[path[:-1]], str(path[-1]), LayerNorm(module))
        elif isinstance(module, nnx.Dropout):
            site = dropout_sites[".".join(map(str, path))]
            setattr(modules[path[:-1]], str(path[-1]), HashedDropout(module.rate, site))

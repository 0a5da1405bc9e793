"""Maximum and average pooling, and their gradient ops. Of equal maxima in a window, the first gets the gradient."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ferry_graph.ops.maths import widened
from ferry_graph.ops.reductions import extremes
from ferry_graph.ops.registry import op
from ferry_graph.values import Tensor, ints

Sizes = tuple[int, ...]  # one for each axis, in the tensor's own order, so `data_format` plays no part


@op("MaxPool", "MaxPool3D")
def max_pool(x: Tensor, *, ksize: Sizes, strides: Sizes, padding: str) -> Tensor:
    return lax.reduce_window(x, extremes(x.dtype)[0], lax.max, ksize, strides, padding)


@op("MaxPoolGrad", "MaxPool3DGrad")
def max_pool_grad(x: Tensor, _y: Tensor, dy: Tensor, *, ksize: Sizes, strides: Sizes, padding: str) -> Tensor:
    return jax.vjp(functools.partial(max_pool, ksize=ksize, strides=strides, padding=padding), x)[1](dy)[0]


@op("AvgPool", "AvgPool3D")
def average_pool(x: Tensor, *, ksize: Sizes, strides: Sizes, padding: str) -> Tensor:
    """Padding is not counted."""
    total = functools.partial(
        lax.reduce_window,
        init_value=0.0,
        computation=lax.add,
        window_dimensions=ksize,
        window_strides=strides,
    )
    sums = total(widened(x), padding=padding)
    counts = np.ones((), sums.dtype)
    for axis, (before, _) in enumerate(lax.padtype_to_pads(x.shape, ksize, strides, padding)):
        starts = np.arange(sums.shape[axis] if ksize[axis] > 1 else 1) * strides[axis] - before
        inside = np.minimum(starts + ksize[axis], x.shape[axis]) - np.maximum(starts, 0)
        counts = counts[..., None] * inside.astype(sums.dtype)
    return (sums / counts).astype(x.dtype)


@op("AvgPoolGrad", "AvgPool3DGrad")
def average_pool_grad(shape: Tensor, dy: Tensor, *, ksize: Sizes, strides: Sizes, padding: str) -> Tensor:
    forward = functools.partial(average_pool, ksize=ksize, strides=strides, padding=padding)
    return jax.vjp(forward, jnp.zeros(ints(shape), dy.dtype))[1](dy)[0]

"""Maximum and average pooling, and their gradient ops. Of equal maxima in a window, the first gets the gradient."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ferry_graph.ops.maths import widened
from ferry_graph.ops.reductions import extremes
from ferry_graph.ops.registry import op
from ferry_graph.values import Tensor, ints

Sizes = tuple[int, ...]  # one for each axis, in the tensor's own order, so `data_format` plays no part
INT64 = np.dtype(np.int64)


def windows(
    x: Tensor,
    ksize: Sizes,
    strides: Sizes,
    padding: str | Sequence[tuple[int, int]],
    rates: Sizes = (),
    fill: float = 0,
) -> list[Tensor]:
    """For each place in a window, in row-major order, the element at that place in every window."""
    rates = rates or (1,) * x.ndim
    spans = [(size - 1) * rate + 1 for size, rate in zip(ksize, rates, strict=True)]
    edges = lax.padtype_to_pads(x.shape, spans, strides, padding) if isinstance(padding, str) else padding
    x = jnp.pad(x, edges, constant_values=fill)
    reach = np.subtract(x.shape, spans) + 1
    starts = itertools.product(*(range(0, span, rate) for span, rate in zip(spans, rates, strict=True)))
    return [lax.slice(x, start, (reach + start).tolist(), strides) for start in starts]


@op("MaxPool", "MaxPool3D")
def max_pool(x: Tensor, *, ksize: Sizes, strides: Sizes, padding: str) -> Tensor:
    return lax.reduce_window(x, extremes(x.dtype)[0], lax.max, ksize, strides, padding)


@op("MaxPoolGrad")
def max_pool_grad(x: Tensor, _y: Tensor, dy: Tensor, *, ksize: Sizes, strides: Sizes, padding: str) -> Tensor:
    return jax.vjp(functools.partial(max_pool, ksize=ksize, strides=strides, padding=padding), x)[1](dy)[0]


@op("MaxPool3DGrad")
def max_pool_3d_grad(
    x: Tensor, y: Tensor, dy: Tensor, *, ksize: Sizes, strides: Sizes, padding: str
) -> Tensor:
    """In three dimensions, TensorFlow's CPU gives the whole gradient to every element near the maximum."""
    candidates, backward = jax.vjp(lambda x: windows(x, ksize, strides, padding), x)
    return backward([jnp.where(jnp.abs(each - y) < 1e-5, dy, 0) for each in candidates])[0]


@op("MaxPoolGradGrad", "MaxPool3DGradGrad")
def max_pool_grad_grad(
    x: Tensor, _y: Tensor, tangent: Tensor, *, ksize: Sizes, strides: Sizes, padding: str
) -> Tensor:
    """From each window of `tangent`, the element at which `x` is largest."""
    return _at_maxima(x, tangent, ksize, strides, padding)


def _at_maxima(x: Tensor, values: Tensor, ksize: Sizes, strides: Sizes, padding: str) -> Tensor:
    candidates = jnp.stack(windows(x, ksize, strides, padding, fill=-np.inf))
    chosen = candidates.argmax(0)[None]
    return jnp.take_along_axis(jnp.stack(windows(values, ksize, strides, padding)), chosen, 0)[0]


def _with_window_as_inputs(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(*inputs: Tensor, padding: str) -> Tensor:
        return function(*inputs[:-2], ksize=ints(inputs[-2]), strides=ints(inputs[-1]), padding=padding)

    return run


op("MaxPoolV2")(_with_window_as_inputs(max_pool))
op("MaxPoolGradV2")(_with_window_as_inputs(max_pool_grad))
op("MaxPoolGradGradV2")(_with_window_as_inputs(max_pool_grad_grad))


@op("MaxPoolWithArgmax")
def max_pool_with_argmax(
    x: Tensor,
    *,
    ksize: Sizes,
    strides: Sizes,
    padding: str,
    Targmax: np.dtype = INT64,
    include_batch_in_index: bool = False,
) -> tuple[Tensor, Tensor]:
    places = jnp.arange(x.size, dtype=Targmax).reshape(x.shape)
    places = _at_maxima(x, places if include_batch_in_index else places % x[0].size, ksize, strides, padding)
    return max_pool(x, ksize=ksize, strides=strides, padding=padding), places


@op("MaxPoolGradWithArgmax")
def max_pool_grad_with_argmax(
    x: Tensor, dy: Tensor, places: Tensor, *, include_batch_in_index: bool = False
) -> Tensor:
    if not include_batch_in_index:
        places += x[0].size * jnp.arange(len(x), dtype=places.dtype).reshape(-1, 1, 1, 1)
    return jnp.zeros(x.size, dy.dtype).at[places].add(dy).reshape(x.shape)


@op("AvgPool", "AvgPool3D")
def average_pool(x: Tensor, *, ksize: Sizes, strides: Sizes, padding: str) -> Tensor:
    """Padding is not counted."""
    sums = lax.reduce_window(widened(x), 0.0, lax.add, ksize, strides, padding)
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


@op("ExtractImagePatches", "ExtractVolumePatches")
def extract_patches(x: Tensor, *, ksizes: Sizes, strides: Sizes, padding: str, rates: Sizes = ()) -> Tensor:
    return jnp.concatenate(windows(x, ksizes, strides, padding, rates), -1)

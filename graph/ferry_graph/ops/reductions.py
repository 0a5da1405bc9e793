"""Reductions, running totals, ranks and counts."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import ModuleType

import jax.numpy as jnp
import numpy as np
from jax import lax

from ferry_graph.ops.maths import conjugate, divide, is_integer, widened
from ferry_graph.ops.registry import op
from ferry_graph.values import Check, Tensor, ints, static

INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)


def _axes(x: Tensor, axes: Tensor) -> tuple[int, ...]:
    """TensorFlow lets an axis be named twice."""
    return tuple({axis + x.ndim if axis < 0 else axis for axis in ints(axes)})


def extremes(dtype: np.dtype) -> tuple[Tensor, Tensor]:
    """The values that leave a maximum and a minimum unchanged."""
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (-np.inf, np.inf)
    return np.array(low, dtype), np.array(high, dtype)


def _without_nan(x: Tensor, side: int, xp: ModuleType) -> Tensor:
    """TensorFlow's maxima (side 0) and minima (side 1) pass over NaN."""
    return x if is_integer(x) else xp.where(xp.isnan(x), extremes(x.dtype)[side], x)


def lowest(dtype: np.dtype) -> Tensor:
    return (np.iinfo if dtype.kind in "iu" else jnp.finfo)(dtype).min


def highest(dtype: np.dtype) -> Tensor:
    return (np.iinfo if dtype.kind in "iu" else jnp.finfo)(dtype).max


@op("Sum")
def reduce_sum(x: Tensor, axes: Tensor, *, xp: ModuleType, keep_dims: bool = False) -> Tensor:
    wide = x.dtype if is_integer(x) else jnp.promote_types(x.dtype, np.float32)
    return xp.sum(x, _axes(x, axes), dtype=wide, keepdims=keep_dims).astype(x.dtype)


@op("Mean")
def reduce_mean(x: Tensor, axes: Tensor, *, xp: ModuleType, keep_dims: bool = False) -> Tensor:
    wide = int if is_integer(x) else jnp.promote_types(x.dtype, np.float32)
    total = xp.sum(x, _axes(x, axes), dtype=wide, keepdims=keep_dims)
    count = math.prod(x.shape[axis] for axis in _axes(x, axes))
    return divide(total, np.array(count, total.dtype), xp=xp).astype(x.dtype)


@op("Prod")
def reduce_prod(x: Tensor, axes: Tensor, *, xp: ModuleType, keep_dims: bool = False) -> Tensor:
    return xp.prod(x, _axes(x, axes), dtype=x.dtype, keepdims=keep_dims)


@op("Max")
def reduce_max(x: Tensor, axes: Tensor, *, xp: ModuleType, keep_dims: bool = False) -> Tensor:
    return xp.max(
        _without_nan(x, 0, xp),
        _axes(x, axes),
        keepdims=keep_dims,
        initial=None if x.size else extremes(x.dtype)[0],
    )


@op("Min")
def reduce_min(x: Tensor, axes: Tensor, *, xp: ModuleType, keep_dims: bool = False) -> Tensor:
    return xp.min(
        _without_nan(x, 1, xp),
        _axes(x, axes),
        keepdims=keep_dims,
        initial=None if x.size else extremes(x.dtype)[1],
    )


@op("All")
def reduce_all(x: Tensor, axes: Tensor, *, xp: ModuleType, keep_dims: bool = False) -> Tensor:
    return xp.all(x, _axes(x, axes), keepdims=keep_dims)


@op("Any")
def reduce_any(x: Tensor, axes: Tensor, *, xp: ModuleType, keep_dims: bool = False) -> Tensor:
    return xp.any(x, _axes(x, axes), keepdims=keep_dims)


@op("EuclideanNorm")
def euclidean_norm(x: Tensor, axes: Tensor, *, keep_dims: bool = False) -> Tensor:
    if not ints(axes):
        return x
    squares = widened(x) * conjugate(widened(x))
    return jnp.sqrt(jnp.sum(squares, _axes(x, axes), keepdims=keep_dims)).astype(x.dtype)


@op("L2Loss")
def l2_loss(x: Tensor) -> Tensor:
    return (jnp.sum(jnp.square(widened(x))) / 2).astype(x.dtype)


def _place_of(extreme: str, x: Tensor, axis: Tensor, xp: ModuleType) -> Tensor:
    along = range(x.ndim)[ints(axis)[0]]
    return getattr(np, extreme)(x, along) if xp is np else getattr(lax, extreme)(x, along, np.int32)


@op("ArgMax")
def argmax(x: Tensor, axis: Tensor, *, xp: ModuleType, output_type: np.dtype = INT64) -> Tensor:
    return _place_of("argmax", _without_nan(x, 0, xp), axis, xp).astype(output_type)


@op("ArgMin")
def argmin(x: Tensor, axis: Tensor, *, xp: ModuleType, output_type: np.dtype = INT64) -> Tensor:
    return _place_of("argmin", _without_nan(x, 1, xp), axis, xp).astype(output_type)


def _running(accumulate: Callable[..., Tensor], start: Callable[[np.dtype], float]) -> Callable[..., Tensor]:
    def run(
        x: Tensor, axis: Tensor, *, xp: ModuleType, exclusive: bool = False, reverse: bool = False
    ) -> Tensor:
        along = range(x.ndim)[ints(axis)[0]]
        x = xp.flip(x, along) if reverse else x
        if exclusive and x.shape[along]:
            rest, last = xp.split(x, [x.shape[along] - 1], along)
            x = xp.concatenate([xp.full_like(last, start(x.dtype)), rest], along)
        totals = accumulate(x, along, xp).astype(x.dtype)
        return xp.flip(totals, along) if reverse else totals

    return run


op("Cumsum")(_running(lambda x, axis, xp: xp.cumsum(x, axis), lambda dtype: 0))
op("Cumprod")(_running(lambda x, axis, xp: xp.cumprod(x, axis), lambda dtype: 1))
op("CumulativeLogsumexp")(_running(lambda x, axis, xp: lax.cumlogsumexp(jnp.asarray(x), axis), lowest))


@op("TopKV2")
def top_k(x: Tensor, k: Tensor) -> list[Tensor]:
    """Of equal elements, -0 and 0 too, the first comes first. The result is always sorted."""
    return list(lax.top_k(jnp.where(x == 0, 0, x), *ints(k)))


@op("TopK")
def old_top_k(x: Tensor, *, k: int) -> list[Tensor]:
    return top_k(x, np.array(k))


@op("NthElement")
def nth_element(x: Tensor, n: Tensor, *, check: Check, reverse: bool = False) -> Tensor:
    check((n >= 0) & (n < x.shape[-1]), f"n is not in [0, {x.shape[-1]})")
    return jnp.sort(x, descending=reverse)[..., n]


@op("InTopKV2")
def in_top_k_v2(predictions: Tensor, targets: Tensor, k: Tensor) -> Tensor:
    """Classes that tie at the boundary are all in. A row with a value that is not finite is out."""
    chosen = jnp.take_along_axis(predictions, targets[:, None], 1, mode="clip")
    valid = (targets >= 0) & (targets < predictions.shape[1]) & jnp.isfinite(predictions).all(1)
    return valid & (jnp.sum(predictions > chosen, 1, np.int32) < k)


@op("InTopK")
def in_top_k(predictions: Tensor, targets: Tensor, *, k: int) -> Tensor:
    return in_top_k_v2(predictions, targets, k)


@op("Bincount")
def bincount(values: Tensor, size: Tensor, weights: Tensor, *, check: Check) -> Tensor:
    check((values >= 0).all(), "Input arr must be non-negative!")
    counts = jnp.zeros(ints(size), weights.dtype).at[values.reshape(-1)]
    return counts.add(weights.reshape(-1) if weights.size else 1, mode="drop", wrap_negative_indices=False)


@op("HistogramFixedWidth")
def histogram(values: Tensor, limits: Tensor, count: Tensor, *, dtype: np.dtype = INT32) -> Tensor:
    bins = int(static(count))
    width = (limits[1] - limits[0]).astype(float) / bins
    indices = jnp.minimum((jnp.maximum(values, limits[0]) - limits[0]).astype(float) / width, bins - 1)
    return jnp.zeros(bins, dtype).at[indices.astype(np.int32)].add(1)


@op("Bucketize")
def bucketize(x: Tensor, *, check: Check, boundaries: tuple[float, ...]) -> Tensor:
    check((np.diff(boundaries) >= 0).all(), "Expected sorted boundaries")
    return jnp.sum(~(x[..., None] < np.array(boundaries, np.float32)), -1, dtype=np.int32)


def _search_sorted(side: str) -> Callable[..., Tensor]:
    def search(rows: Tensor, values: Tensor, *, out_type: np.dtype = INT32) -> Tensor:
        in_row = jnp.vectorize(lambda row, keys: jnp.searchsorted(row, keys, side), signature="(n),(m)->(m)")
        return in_row(rows, values).astype(out_type)

    return search


op("LowerBound")(_search_sorted("left"))
op("UpperBound")(_search_sorted("right"))

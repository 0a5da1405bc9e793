"""Reductions over segments of rows."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from ferry_graph.ops.indexing import check_indices, rows_at, scatter
from ferry_graph.ops.maths import divide
from ferry_graph.ops.reductions import highest, lowest
from ferry_graph.ops.registry import op
from ferry_graph.values import DROPPED, Capacity, Check, Padded, Tensor, ints, is_static

Reduction = Callable[[Tensor, Tensor, Tensor], Tensor]  # of the rows, their segments and the number of those
Weights = Callable[[Tensor], Tensor]  # from the segments' sizes, what each one's sum is divided by


def _unsorted(how: str, start: Callable[[np.dtype], Tensor]) -> Reduction:
    def reduce(data: Tensor, ids: Tensor, count: Tensor) -> Tensor:
        empty = jnp.full(ints(count) + data.shape[ids.ndim :], start(data.dtype), data.dtype)
        return scatter(how, empty, ids, data)

    return reduce


unsorted_sum = _unsorted("add", lambda dtype: 0)
unsorted_max = _unsorted("max", lowest)
unsorted_min = _unsorted("min", highest)


def unsorted_prod(data: Tensor, ids: Tensor, count: Tensor) -> Tensor:
    """JAX has no derivative for a scatter that multiplies, so it is written out here."""

    @jax.custom_jvp
    def product(data: Tensor, ids: Tensor) -> Tensor:
        return _unsorted("multiply", lambda dtype: 1)(data, ids, count)

    @product.defjvp
    def derivative(primals: tuple[Tensor, Tensor], tangents: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        data, ids = primals
        factors, zeros = jnp.where(data == 0, 1, data), (data == 0).astype(np.int32)
        others = jnp.where(
            unsorted_sum(zeros, ids, count)[ids] > zeros, 0, product(factors, ids)[ids] / factors
        )
        return product(data, ids), unsorted_sum(tangents[0] * others, ids, count)

    return product(data, ids)


def _sizes(rows: Tensor, ids: Tensor, count: Tensor) -> Tensor:
    """How many rows each segment has, shaped to broadcast against a reduction of `rows`."""
    return unsorted_sum(jnp.ones(ids.shape + (1,) * (rows.ndim - 1), np.int32), ids, count)


def _zero_if_empty(reduce: Reduction) -> Reduction:
    return lambda data, ids, count: jnp.where(_sizes(data, ids, count) > 0, reduce(data, ids, count), 0)


def _divisors(weights: Weights, rows: Tensor, ids: Tensor, count: Tensor) -> Tensor:
    return weights(jnp.maximum(_sizes(rows, ids, count), 1).astype(rows.dtype))


def _weighted(weights: Weights) -> Reduction:
    def reduce(data: Tensor, ids: Tensor, count: Tensor) -> Tensor:
        return divide(unsorted_sum(data, ids, count), _divisors(weights, data, ids, count), xp=jnp)

    return reduce


def _checked(reduce: Reduction) -> Callable[..., Tensor]:
    """A row whose id is negative is left out."""

    def run(data: Tensor, ids: Tensor, count: Tensor, *, check: Check) -> Tensor:
        (limit,) = ints(count)
        check(((ids < limit) | (ids == DROPPED)).all(), f"a segment id is out of range [0, {limit})")
        return reduce(data, ids, count)

    return run


def _check_sorted(check: Check, ids: Tensor) -> None:
    check((ids >= 0).all(), "segment ids must be >= 0")
    check((ids[:-1] <= ids[1:]).all(), "segment ids are not increasing")


def _sorted(reduce: Reduction) -> Callable[..., Tensor | Padded]:
    """The last id decides the size of the result. Unless ids are skipped, that is at most one segment for each row."""

    def run(data: Tensor, ids: Tensor, *, check: Check, capacity: Capacity) -> Tensor | Padded:
        _check_sorted(check, ids)
        if is_static(ids):
            return reduce(data, ids, ids.max(initial=-1) + 1)
        count = jnp.max(ids, initial=-1, where=ids != DROPPED) + 1
        most = capacity(count, len(ids))
        return Padded.rows(reduce(data, ids, np.array(most)), jnp.minimum(count, most))

    return run


def _rows(data: Tensor, indices: Tensor, check: Check) -> Tensor:
    check_indices(check, indices, len(data))
    return rows_at(data, indices)


def _register_sparse(name: str, reduce: Reduction) -> None:
    """These ops first gather the rows that `indices` name."""

    @op(f"SparseSegment{name}")
    def counting(
        data: Tensor, indices: Tensor, ids: Tensor, *, check: Check, capacity: Capacity
    ) -> Tensor | Padded:
        return _sorted(reduce)(_rows(data, indices, check), ids, check=check, capacity=capacity)

    @op(f"SparseSegment{name}WithNumSegments")
    def told(data: Tensor, indices: Tensor, ids: Tensor, count: Tensor, *, check: Check) -> Tensor:
        _check_sorted(check, ids)
        return _checked(reduce)(_rows(data, indices, check), ids, count, check=check)


def _sparse_grad(weights: Weights) -> Callable[..., Tensor]:
    def run(dy: Tensor, indices: Tensor, ids: Tensor, count: Tensor, *, check: Check) -> Tensor:
        check_indices(check, indices, ints(count)[0])
        check_indices(check, ids, len(dy), "a segment id")
        scaled = dy / _divisors(weights, dy, ids, np.array(len(dy)))
        return unsorted_sum(rows_at(scaled, ids), indices, count)

    return run


op("UnsortedSegmentSum")(_checked(unsorted_sum))
op("UnsortedSegmentProd")(_checked(unsorted_prod))
op("UnsortedSegmentMax")(_checked(unsorted_max))
op("UnsortedSegmentMin")(_checked(unsorted_min))
op("SegmentSum")(_sorted(unsorted_sum))
op("SegmentProd")(_sorted(unsorted_prod))
op("SegmentMax")(_sorted(_zero_if_empty(unsorted_max)))
op("SegmentMin")(_sorted(_zero_if_empty(unsorted_min)))
op("SegmentMean")(_sorted(_weighted(jnp.positive)))
_register_sparse("Sum", unsorted_sum)
_register_sparse("Mean", _weighted(jnp.positive))
_register_sparse("SqrtN", _weighted(jnp.sqrt))
op("SparseSegmentMeanGrad")(_sparse_grad(jnp.positive))
op("SparseSegmentSqrtNGrad")(_sparse_grad(jnp.sqrt))

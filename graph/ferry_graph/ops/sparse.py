"""Sparse tensors. Each is three tensors: `indices` of [entries, rank], `values`, and the dense `shape`."""

from __future__ import annotations

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from ferry_graph.ops.indexing import (
    check_coordinates,
    check_indices,
    compact,
    coordinates,
    rows_at,
    scatter,
    stable_order,
)
from ferry_graph.ops.maths import conjugate
from ferry_graph.ops.reductions import lowest
from ferry_graph.ops.registry import op
from ferry_graph.values import DROPPED, Check, Padded, Tensor, Unsupported, ints, is_static


def _check_order(check: Check, indices: Tensor) -> None:
    rises = indices[1:, 0] == DROPPED
    for column in reversed(coordinates(indices)):
        rises = (column[:-1] < column[1:]) | ((column[:-1] == column[1:]) & rises)
    check(rises.all(), "an index is out of order, or repeated")


@op("SparseToDense")
def to_dense(
    indices: Tensor,
    shape: Tensor,
    values: Tensor,
    default: Tensor,
    *,
    check: Check,
    validate_indices: bool = True,
) -> Tensor:
    indices = indices.reshape(-1, len(shape))
    check_coordinates(check, indices, ints(shape))
    if validate_indices:
        _check_order(check, indices)
    return scatter("set", jnp.full(ints(shape), default), coordinates(indices), values)


@op("SparseTensorDenseAdd")
def add_dense(indices: Tensor, values: Tensor, _shape: Tensor, dense: Tensor, *, check: Check) -> Tensor:
    check_coordinates(check, indices, dense.shape)
    return scatter("add", dense, coordinates(indices), values)


@op("SparseTensorDenseMatMul")
def matmul(
    indices: Tensor,
    values: Tensor,
    shape: Tensor,
    dense: Tensor,
    *,
    check: Check,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
) -> Tensor:
    rows, columns = coordinates(indices)[:: -1 if adjoint_a else 1]
    values, dense = conjugate(values) if adjoint_a else values, conjugate(dense).T if adjoint_b else dense
    check_indices(check, rows, ints(shape)[adjoint_a], "a row")
    check_indices(check, columns, len(dense), "a column")
    terms = values[:, None] * rows_at(dense, columns)
    return scatter("add", jnp.zeros((ints(shape)[adjoint_a], dense.shape[1]), terms.dtype), rows, terms)


def _with_dense(combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def run(indices: Tensor, values: Tensor, _shape: Tensor, dense: Tensor) -> Tensor:
        trailing = coordinates(indices)[indices.shape[1] - dense.ndim :]
        return combine(values, jnp.asarray(dense).at[trailing].get(mode="clip"))  # the clip broadcasts

    return run


op("SparseDenseCwiseAdd")(_with_dense(jnp.add))
op("SparseDenseCwiseMul")(_with_dense(jnp.multiply))
op("SparseDenseCwiseDiv")(_with_dense(jnp.divide))


def _reduce(
    how: str, start: Tensor, indices: Tensor, values: Tensor, shape: Tensor, axes: Tensor, keep: bool
) -> Tensor:
    reduced = tuple({axis % len(shape) for axis in ints(axes)})
    sizes = [1 if axis in reduced else size for axis, size in enumerate(ints(shape))]
    index = tuple(
        jnp.where(each < ints(shape)[axis], 0, each) if axis in reduced else each
        for axis, each in enumerate(coordinates(indices))
    )
    result = scatter(how, jnp.full(sizes, start, values.dtype), index, values)
    return result if keep else result.squeeze(reduced)


@op("SparseReduceSum")
def reduce_sum(
    indices: Tensor, values: Tensor, shape: Tensor, axes: Tensor, *, keep_dims: bool = False
) -> Tensor:
    return _reduce("add", 0, indices, values, shape, axes, keep_dims)


@op("SparseReduceMax")
def reduce_max(
    indices: Tensor, values: Tensor, shape: Tensor, axes: Tensor, *, keep_dims: bool = False
) -> Tensor:
    """The maximum of the entries alone, or 0 where there are none."""
    counts = _reduce("add", 0, indices, np.ones(len(indices), np.int32), shape, axes, keep_dims)
    return jnp.where(
        counts > 0, _reduce("max", lowest(values.dtype), indices, values, shape, axes, keep_dims), 0
    )


def _order(indices: Tensor) -> Tensor:
    """The permutation that puts entries in row-major order."""
    return jnp.lexsort(coordinates(indices)[::-1])


def _groups(indices: Tensor) -> Tensor:
    """For each entry, the rank of its index among the different ones."""
    order = _order(indices)
    ordered = jnp.asarray(indices)[order]
    starts = jnp.any(ordered != jnp.roll(ordered, 1, 0), 1) & (jnp.arange(len(indices)) > 0)
    return order.at[order].set(jnp.cumsum(starts, dtype=order.dtype))


@op("SparseReorder")
def reorder(indices: Tensor, values: Tensor, _shape: Tensor = None) -> list[Tensor]:
    order = _order(indices)
    return [jnp.asarray(each)[order] for each in (indices, values)]


@op("SparseSoftmax")
def softmax(indices: Tensor, values: Tensor, _shape: Tensor) -> Tensor:
    rows = _groups(indices[:, :-1])
    exponentials = jnp.exp(values - jnp.full_like(values, -np.inf).at[rows].max(values)[rows])
    return exponentials / jnp.zeros_like(values).at[rows].add(exponentials)[rows]


@op("SparseReshape")
def reshape(indices: Tensor, shape: Tensor, new_shape: Tensor) -> tuple[Tensor, Tensor]:
    xp = np if is_static(shape) and is_static(new_shape) else jnp
    new_shape = xp.where(new_shape < 0, xp.prod(shape) // xp.maximum(-xp.prod(new_shape), 1), new_shape)

    def strides(shape: Tensor) -> Tensor:
        return xp.append(xp.cumprod(shape[:0:-1])[::-1], 1)

    places = jnp.sum(indices * strides(shape), 1, keepdims=True) // strides(new_shape)
    return places.at[:, 1:].set(places[:, 1:] % new_shape[1:]), new_shape


@op("SparseConcat")
def concat(*inputs: Tensor, concat_dim: int) -> tuple[Tensor, ...]:
    count = len(inputs) // 3
    xp = np if all(map(is_static, inputs[2 * count :])) else jnp
    shapes = xp.stack(inputs[2 * count :])
    lengths = shapes * np.eye(shapes.shape[1], dtype=np.int32)[concat_dim]
    moved = [each + start for each, start in zip(inputs[:count], lengths.cumsum(0) - lengths, strict=True)]
    entries = reorder(jnp.concatenate(moved), jnp.concatenate(inputs[count : 2 * count]))
    return *entries, shapes[0] + lengths[1:].sum(0)


@op("SparseSlice")
def slice_(indices: Tensor, values: Tensor, shape: Tensor, start: Tensor, size: Tensor) -> tuple[Tensor, ...]:
    inside = jnp.all((indices >= start) & (indices < start + size), 1)
    xp = np if all(map(is_static, (shape, start, size))) else jnp
    return compact(inside, indices - start), compact(inside, values), xp.clip(shape - start, 0, size)


def _look_up(wanted: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    """The values of a sparse tensor at the indices `wanted`."""
    groups = _groups(jnp.concatenate([wanted, indices]))
    return jnp.zeros(len(groups), values.dtype).at[groups[len(wanted) :]].set(values)[groups[: len(wanted)]]


@op("SparseSliceGrad")
def slice_grad(dy: Tensor, indices: Tensor, start: Tensor, sliced: Tensor) -> Tensor:
    return _look_up(indices - start, sliced, dy)


@op("SparseAdd")
def add(*inputs: Tensor) -> tuple[Tensor, ...]:
    """A sum of two entries is left out if it is smaller than the last input."""
    indices, values = jnp.concatenate([inputs[0], inputs[3]]), jnp.concatenate([inputs[1], inputs[4]])
    groups = _groups(indices)
    sums, counts = jnp.zeros_like(values).at[groups].add(values), jnp.zeros_like(groups).at[groups].add(1)
    keep = (counts == 1) | ((counts > 1) & (jnp.abs(sums) >= inputs[6]))
    return compact(keep, indices.at[groups].set(indices)), compact(keep, sums), inputs[2]


@op("SparseAddGrad")
def add_grad(dy: Tensor, first: Tensor, second: Tensor, summed: Tensor) -> tuple[Tensor, Tensor]:
    return _look_up(first, summed, dy), _look_up(second, summed, dy)


@op("SparseFillEmptyRows")
def fill_empty_rows(
    indices: Tensor, values: Tensor, shape: Tensor, default: Tensor, *, check: Check
) -> tuple[Tensor, ...]:
    """The entries with one more in each empty row; which rows those are; and where each old entry went."""
    height = ints(shape)[0]
    check_indices(check, indices[:, 0], height, "a row")
    empty = scatter("set", jnp.ones(height, bool), indices[:, 0], False)
    fillers = jnp.zeros((height, indices.shape[1]), indices.dtype)
    indices = jnp.concatenate([indices, fillers.at[:, 0].set(jnp.where(empty, jnp.arange(height), height))])
    order, count = stable_order(indices[:, 0]), jnp.sum(indices[:, 0] < height)
    places = order.at[order].set(jnp.arange(len(order), dtype=np.int32))[: len(values)].astype(int)
    values = jnp.concatenate([values, jnp.full(height, default)])
    return Padded.rows(indices[order], count), Padded.rows(values[order], count), empty, places


@op("SparseFillEmptyRowsGrad")
def fill_empty_rows_grad(places: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    return rows_at(dy, places), scatter("set", dy, places, 0).sum()


@op("DenseToDenseSetOperation")
def set_operation(first: Tensor, second: Tensor, *, set_operation: str) -> tuple[Tensor, ...]:
    """The last axis holds the sets. `tf.losses` and `tf.metrics` check the shape of their weights with this."""
    values = jnp.sort(jnp.concatenate([first, second], -1))
    in_first, in_second = (jnp.any(values[..., None] == each[..., None, :], -1) for each in (first, second))
    choices = {
        "a-b": ~in_second,
        "b-a": ~in_first,
        "intersection": in_first & in_second,
        "union": in_first | in_second,
    }
    if set_operation.lower() not in choices:
        raise Unsupported(f"its set_operation is {set_operation}")
    is_new = (values != jnp.roll(values, 1, -1)) | (jnp.arange(values.shape[-1]) == 0)
    keep = is_new & choices[set_operation.lower()]
    indices = (
        jnp.indices(values.shape, int).at[-1].set(jnp.cumsum(keep, -1, int) - 1).reshape(values.ndim, -1).T
    )
    shape = jnp.array([*values.shape[:-1], keep.sum(-1).max(initial=0)], int)
    return compact(keep.reshape(-1), indices), compact(keep.reshape(-1), values.reshape(-1)), shape


@op("SetSize")
def set_size(
    indices: Tensor, values: Tensor, shape: Tensor, *, check: Check, validate_indices: bool = True
) -> Tensor:
    """The number of different values in each row."""
    if validate_indices:
        _check_order(check, indices)
    groups = _groups(jnp.asarray(indices).at[:, -1].set(values.astype(indices.dtype)))
    is_last = jnp.zeros_like(groups).at[groups].max(jnp.arange(len(groups)))[groups] == jnp.arange(
        len(groups)
    )
    return scatter(
        "add", jnp.zeros(ints(shape)[:-1], np.int32), coordinates(indices)[:-1], is_last.astype(np.int32)
    )

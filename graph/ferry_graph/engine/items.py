"""Reading and writing `TensorList`: elements stacked in an array of static capacity, with a size."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferry_graph.calling import narrowed
from ferry_graph.engine import bounds, merging
from ferry_graph.engine.bounds import plain
from ferry_graph.engine.context import Context
from ferry_graph.engine.dynamic import reshaping
from ferry_graph.engine.dynamic.masking import Dim, data_of, dims, masked, padded, past_the_end
from ferry_graph.engine.merging import TensorList, freeze, thaw
from ferry_graph.ops.indexing import compact, rows_at
from ferry_graph.protos import OPAQUE
from ferry_graph.values import Padded, Tensor, Unsupported, ints, is_static


def new_items(context: Context, size: Tensor, shape: Any = None, dtype: np.dtype = OPAQUE) -> TensorList:
    items = TensorList(None, freeze(plain(size).astype(np.int32)), context.capacity(size), len(context.loops))
    return with_blank_rows(items, shape, dtype)


def with_blank_rows(items: TensorList, shape: Any, dtype: np.dtype) -> TensorList:
    """If nothing has been written and the shape is fully known, each element is zeros."""
    if shape is not None and not isinstance(shape, tuple):
        shape = ints(shape) if is_static(shape) and shape.ndim else None
    if (
        items.rows is not None
        or dtype.kind == "O"
        or dtype == OPAQUE
        or shape is None
        or {None, -1} & set(shape)
    ):
        return items
    return replace(items, rows=jnp.zeros((items.capacity, *shape), narrowed(dtype)))


def size_of(items: TensorList) -> Tensor:
    size = thaw(items.size)
    return size if is_static(size) else bounds.bounded(size, 0, items.capacity)


def grown(context: Context, items: TensorList, end: Tensor, once_an_iteration: bool = False) -> TensorList:
    """`items` with room up to `end`. In a loop that is an element for each iteration, or else a guess."""
    loops = context.loops[items.depth :]
    wanted = math.prod(loop.most for loop in loops)
    if np.isfinite(high := bounds.interval(end)[1]):
        wanted = max(wanted if loops else 0, int(high))
    elif not (once_an_iteration and all(loop.proven for loop in loops)):
        wanted *= context.trace.room if all(loop.proven for loop in loops) else 1
        context.fit(plain(end) <= max(wanted, items.capacity))
    size, end = thaw(items.size), plain(end)
    size = (np if is_static(size) and is_static(end) else jnp).maximum(size, end).astype(np.int32)
    capacity = max(wanted, items.capacity)
    return TensorList(merging.unify_rows(items.rows, None, capacity)[0], freeze(size), capacity, items.depth)


def put(items: TensorList, indices: Tensor, elements: Any, add: bool = False) -> TensorList:
    """One element, or as many as `indices` has. An index that is out of range is dropped."""
    many = np.ndim(indices)
    blank = jax.tree.map(lambda x: jnp.zeros((items.capacity, *x.shape[many:]), narrowed(x.dtype)), elements)
    rows, _ = merging.unify_rows(items.rows, blank, items.capacity)
    if not merging.alike(rows, blank):
        row = merging.zeros(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), rows))
        elements, _ = (jax.vmap(merging.unify, (0, None)) if many else merging.unify)(elements, row)

    def write(rows: Tensor, new: Tensor) -> Tensor:
        if not many and items.capacity:
            old = (
                jax.lax.dynamic_index_in_dim(rows, indices, keepdims=False)
                if add and new.dtype.kind != "i"
                else 0
            )
            return jax.lax.dynamic_update_index_in_dim(
                rows, jnp.asarray(new + old if add else new), indices, 0
            )
        place = jnp.asarray(rows).at[indices]
        return place.add(new, mode="drop") if add and new.dtype.kind != "i" else place.set(new, mode="drop")

    return replace(items, rows=jax.tree.map(write, rows, elements))


def rows_of(items: TensorList) -> Any:
    """The rows, where they are all one static value too."""
    if isinstance(items.rows, merging.Frozen):
        return jnp.broadcast_to(items.rows.value, (items.capacity, *items.rows.value.shape))
    return plain(items.rows)


def take(items: TensorList, index: Tensor) -> Any:
    if items.rows is None:
        raise Unsupported(
            "it reads an element that was never written, and whose shape the graph does not give"
        )
    rows = merging.unify_rows(items.rows, None, max(items.capacity, 1))[0]
    return thaw(jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, plain(index), keepdims=False), rows))


def check_index(context: Context, items: TensorList, index: Tensor) -> None:
    (low, high), size = bounds.interval(index), thaw(items.size)
    if not (is_static(size) and low >= 0 and high < size):
        context.check((plain(index) >= 0) & (plain(index) < size), "its index is out of range")


def gather(context: Context, items: TensorList, indices: Tensor, uneven: bool = False) -> Tensor:
    """With `uneven`, the elements may differ in length."""
    if items.rows is None:
        raise Unsupported(
            "it stacks elements that were never written, and whose shape the graph does not give"
        )
    rows, index = rows_of(items), masked(indices, 0)
    data = rows.data if isinstance(rows, Padded) else rows
    if not (is_static(index) and np.array_equal(index, np.arange(items.capacity))):
        data = (
            jnp.take(data, index, 0, mode="fill", fill_value=0)
            if items.capacity
            else merging.resized(data, (len(index), *data.shape[1:]))
        )
    inner = list(rows.sizes) if isinstance(rows, Padded) else [None] * (data.ndim - 1)
    for axis, sizes in enumerate(inner):
        if sizes is not None:
            sizes = masked(padded(rows_at(sizes, index), [dims(indices)[0].size]), 0)
            inner[axis] = longest = sizes.max(initial=0)
            if axis or not uneven:  # an element that was never written has the size 0
                context.check(
                    ((sizes == longest) | (sizes == 0)).all(), "its elements have inconsistent shapes"
                )
    return padded(data, [dims(indices)[0].size, *inner])


def scatter(items: TensorList, indices: Tensor, value: Tensor, add: bool = False) -> TensorList:
    index, (_, *inner) = past_the_end(indices), dims(value)
    data = merging.resized(masked(value, 0), (len(index), *(dim.capacity for dim in inner)))
    sizes = [None if dim.size is None else jnp.broadcast_to(dim.size, index.shape) for dim in inner]
    return put(items, index, padded(data, sizes), add)


def end_of(indices: Tensor) -> Tensor:
    index = masked(indices, -1)
    return (
        index.max(initial=-1) + 1
        if is_static(index)
        else bounds.bounded(index.max(initial=-1) + 1, 0, np.inf)
    )


def stacked(context: Context, items: TensorList, uneven: bool = False) -> Tensor:
    size = size_of(items)
    indices = np.arange(context.capacity(size), dtype=np.int32)
    return gather(context, items, indices if is_static(size) else Padded.rows(indices, plain(size)), uneven)


def row_numbers(value: Tensor) -> Tensor:
    count = dims(value)[0]
    return padded(np.arange(count.capacity, dtype=np.int32), [count.size])


def joined(context: Context, items: TensorList) -> list[Tensor]:
    """The elements end to end, and their lengths."""
    rows = stacked(context, items, uneven=True)
    count, each, *rest = dims(rows)
    if each.size is None:
        total = Dim(
            count.capacity * each.capacity, None if count.size is None else count.size * each.capacity
        )
        lengths = padded(np.full(count.capacity, each.capacity, np.int64), [count.size])
        return [reshaping.reshape_to(context, rows, [total, *rest]), lengths]
    lengths = padded(merging.resized(rows_of(items).sizes[0], (count.capacity,)).astype(int), [count.size])
    keep = jnp.arange(each.capacity, dtype=np.int32) < masked(lengths, 0)[:, None]
    whole = compact(keep.reshape(-1), rows.data.reshape(keep.size, *rows.data.shape[2:]))
    return [Padded(whole.data, (whole.sizes[0], *(dim.size for dim in rest))), lengths]


def split(
    context: Context, items: TensorList, value: Tensor, lengths: Tensor, add: bool = False
) -> TensorList:
    """`items`, with the pieces of `value` as its first elements."""
    (count,), (total, *rest), sizes = dims(lengths), dims(value), data_of(lengths)
    if is_static(sizes) and len(set(ints(sizes))) == 1:
        rows = reshaping.reshape_to(context, value, [count, Dim(ints(sizes)[0]), *rest])
        return scatter(items, row_numbers(lengths), rows, add)
    longest, sizes = max(ints(sizes), default=0) if is_static(sizes) else total.capacity, masked(lengths, 0)
    context.check(sizes.sum() == total.length, "Expected sum of lengths to be equal to values.shape[0]")
    places = (jnp.cumsum(sizes) - sizes)[:, None] + jnp.arange(longest)
    inner = [None if dim.size is None else jnp.broadcast_to(dim.size, sizes.shape) for dim in rest]
    rows = Padded(rows_at(masked(value, 0), places), (jnp.asarray(sizes, np.int32), *inner))
    return put(items, past_the_end(row_numbers(lengths)), rows, add)


def pushed(context: Context, items: TensorList, value: Any, once_an_iteration: bool) -> TensorList:
    size = thaw(items.size)
    return put(grown(context, items, size + 1, once_an_iteration), size, freeze(value))


def popped(items: TensorList) -> tuple[TensorList, Any]:
    size = thaw(items.size) - 1
    return replace(items, size=freeze(size)), take(items, size)

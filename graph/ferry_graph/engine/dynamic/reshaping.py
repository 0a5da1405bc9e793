"""Ops that move elements by amounts that depend on the data. Each takes its context and its inputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferry_graph.calling import narrowed
from ferry_graph.engine import bounds
from ferry_graph.engine.bounds import interval, plain
from ferry_graph.engine.context import Context
from ferry_graph.engine.dynamic.masking import (
    Dim,
    capacities,
    common,
    data_of,
    dim_of,
    dims,
    entries,
    masked,
    padded,
    past_the_end,
    shaped,
)
from ferry_graph.engine.merging import resized
from ferry_graph.ops import philox
from ferry_graph.values import Padded, Tensor, ints, is_static


def _total(axes: Sequence[Dim]) -> Tensor:
    return math.prod((dim.length for dim in axes), start=np.int32(1))


def _static_product(axes: Sequence[Dim]) -> int:
    return max(math.prod(dim.capacity for dim in axes if dim.size is None), 1)


def shapes(context: Context, *values: Any) -> list[Tensor]:
    dtype = narrowed(context.attrs.get("out_type", np.dtype(np.int32)))
    results = []
    for axes in map(dims, values):
        low = [dim.capacity if dim.size is None else 0 for dim in axes]
        results.append(bounds.bounded(jnp.array([dim.length for dim in axes], dtype), low, capacities(axes)))
    return results


def size(context: Context, value: Any) -> list[Tensor]:
    dtype = narrowed(context.attrs.get("out_type", np.dtype(np.int32)))
    return [bounds.bounded(_total(dims(value)).astype(dtype), 0, data_of(value).size)]


def broadcast_gradient_args(context: Context, *shapes: Any) -> list[Tensor]:
    """Only which sizes are 1 matters. One that depends on the data is never broadcast, so 2 can stand for it."""
    ones = [(low == 1) & (high == 1) for low, high in map(interval, shapes)]
    return context.call([np.where(each, 1, 2).astype(plain(shapes[0]).dtype) for each in ones])


def reshape(context: Context, value: Any, shape: Any) -> list[Tensor]:
    sizes, count = entries(shape), data_of(value).size
    open_axis = next((at for at, each in enumerate(sizes) if is_static(each) and each < 0), None)
    known = math.prod(int(each) for each in sizes if is_static(each) and each > 0)
    axes = [dim_of(context, each, count // known) for at, each in enumerate(sizes) if at != open_axis]
    if open_axis is not None:
        room, source = math.prod(capacities(axes)), dims(value)
        is_fixed = sum(dim.size is not None for dim in source) <= sum(dim.size is not None for dim in axes)
        # With as many traced axes on each side, the static ones are taken to make up the rest. `reshape_to` checks it.
        if is_fixed and _static_product(source) % known == 0 and isinstance(value, Padded):
            rest = Dim(_static_product(source) // known)
        else:
            exact = all(dim.size is None for dim in axes)
            rest = Dim(
                count // max(room if exact else known, 1), _total(source) // jnp.maximum(_total(axes), 1)
            )
        axes.insert(open_axis, rest)
    return [reshape_to(context, value, axes)]


def reshape_to(context: Context, value: Any, target: Sequence[Dim]) -> Tensor:
    data, source = data_of(value), dims(value)
    context.check(
        _total(source) == _total(target), "its input, whose size depends on the data, does not fit its shape"
    )
    old, new = (
        [dim for dim in axes if dim.size is not None or dim.capacity != 1] for axes in (source, target)
    )
    if not data.size:
        return shaped(jnp.zeros(capacities(target), data.dtype), target)
    if all(dim.size is None for dim in (*old[1:], *new[1:])):  # the elements are a prefix of the data
        return shaped(
            resized(data.reshape(-1), (math.prod(capacities(target)),)).reshape(capacities(target)), target
        )
    inner = 1
    while (
        old and new and old[-1].size is None and new[-1].size is None and old[-1].capacity == new[-1].capacity
    ):
        inner *= (old.pop(), new.pop())[0].capacity
    position: Tensor = jnp.zeros((), np.int32)
    for dim in new:
        position = position[..., None] * dim.length + jnp.arange(dim.capacity, dtype=np.int32)
    row, stride = jnp.zeros_like(position), 1
    for dim in reversed(old):
        position, index = jnp.divmod(position, jnp.maximum(dim.length, 1))
        row, stride = row + index * stride, stride * dim.capacity
    return shaped(jnp.take(data.reshape(-1, inner), row, 0, mode="clip").reshape(capacities(target)), target)


def fill(context: Context, shape: Any, *others: Any) -> list[Tensor]:
    axes = [dim_of(context, each) for each in entries(shape)]
    return [shaped(context.call([np.array(capacities(axes), np.int32), *others])[0], axes)]


def draw(context: Context, shape: Any, *others: Any) -> list[Tensor]:
    """Drawn in one row and then reshaped, so that each element has the place in the stream that TensorFlow gives it."""
    axes = [dim_of(context, each) for each in entries(shape)]
    (row,) = context.call([np.array([math.prod(capacities(axes))], np.int32), *others])
    return [reshape_to(context, Padded.rows(row, jnp.asarray(_total(axes))), axes)]


def stateful_draw(
    context: Context, state: Tensor, algorithm: Tensor, shape: Any, *others: Any
) -> list[Tensor]:
    """As `draw`. The state moves on by what was asked for, whatever the padding."""
    axes = [dim_of(context, each) for each in entries(shape)]
    _, row = context.call([state, algorithm, np.array([math.prod(capacities(axes))], np.int32), *others])
    count = jnp.asarray(_total(axes))
    return [philox.advanced(state, count), reshape_to(context, Padded.rows(row, count), axes)]


def broadcast_to(context: Context, value: Any, shape: Any) -> list[Tensor]:
    sizes = entries(shape)
    own = [Dim(1)] * (len(sizes) - len(dims(value))) + dims(value)
    spread = [dim.size is None and dim.capacity == 1 for dim in own]
    axes = [
        dim_of(context, each) if is_spread else common(context, [dim, dim_of(context, each, dim.capacity)])
        for each, dim, is_spread in zip(sizes, own, spread, strict=True)
    ]
    data = resized(
        data_of(value).reshape(capacities(own)), tuple(np.where(spread, 1, capacities(axes)).tolist())
    )
    return [shaped(jnp.broadcast_to(data, capacities(axes)), axes)]


def range_(context: Context, start: Any, limit: Any, delta: Any) -> list[Tensor]:
    first, step = plain(start), plain(delta)
    count = jnp.maximum(-((first - plain(limit)) // step), 0).astype(np.int32)
    if is_static(delta) and first.dtype.kind == "i":
        span = (
            interval(limit)[1] - interval(start)[0] if delta > 0 else interval(start)[1] - interval(limit)[0]
        )
        count = bounds.bounded(count, 0, max(np.ceil(span / abs(delta)), 0))
    dim = dim_of(context, count)
    xp = np if is_static(first) and is_static(step) else jnp
    return [shaped(first + step * xp.arange(dim.capacity, dtype=narrowed(first.dtype)), [dim])]


def tile(context: Context, value: Any, multiples: Any) -> list[Tensor]:
    data, axes = data_of(value), []
    for axis, (dim, times) in enumerate(zip(dims(value), entries(multiples), strict=True)):
        if dim.size is not None and not is_static(times):  # a reduction's gradient, which keeps such an axis
            context.check(
                plain(times) * dim.size == dim.size, "it repeats an axis whose size depends on the data"
            )
        elif not is_static(times) or times != 1:
            repeats = dim_of(context, times)
            is_fixed = dim.size is None and repeats.size is None
            length = Dim(dim.capacity * repeats.capacity, None if is_fixed else dim.length * repeats.length)
            data, dim = (
                jnp.take(
                    data, jnp.arange(length.capacity, dtype=np.int32) % jnp.maximum(dim.length, 1), axis
                ),
                length,
            )
        axes.append(dim)
    return [shaped(data, axes)]


def concat(context: Context, *inputs: Any) -> list[Tensor]:
    *values, (axis,) = *inputs[:-1], ints(inputs[-1])
    columns = list(zip(*map(dims, values), strict=True))
    axis %= len(columns)
    along = columns[axis]
    is_fixed = all(dim.size is None for dim in along)
    joined = Dim(sum(capacities(along)), None if is_fixed else sum(dim.length for dim in along))
    axes = [joined if at == axis else common(context, column) for at, column in enumerate(columns)]
    result, offset = resized(data_of(values[0]), capacities(axes)), along[0].length
    for value, dim in zip(values[1:], along[1:], strict=True):
        piece = resized(data_of(value), capacities([*axes[:axis], dim, *axes[axis + 1 :]]))
        # Each piece goes over the padding of the one before.
        result = jax.lax.dynamic_update_slice_in_dim(result, piece, offset, axis)
        offset = offset + dim.length
    return [shaped(result, axes)]


def concat_offset(context: Context, axis: Tensor, *shapes: Any) -> list[Tensor]:
    rank = len(plain(shapes[0]))
    along = np.arange(rank) == ints(axis)[0] % rank
    offsets = [np.zeros(rank, np.int32)]
    for shape in shapes[:-1]:
        low, high = (
            a + np.where(along, b, 0) for a, b in zip(interval(offsets[-1]), interval(shape), strict=True)
        )
        offsets.append(bounds.bounded(plain(offsets[-1]) + jnp.where(along, plain(shape), 0), low, high))
    return offsets


def pad(context: Context, value: Any, paddings: Any, fill: Any = 0) -> list[Tensor]:
    data, axes, amounts = data_of(value), [], entries(paddings)
    for axis, (dim, before, after) in enumerate(zip(dims(value), amounts[::2], amounts[1::2], strict=True)):
        if not (is_static(before) and is_static(after) and before == after == 0):
            length = jnp.asarray(dim.length + plain(before) + plain(after))
            spans = zip(interval(dim.value), interval(before), interval(after), strict=True)
            total = bounds.bounded(length, *map(sum, spans))
            if not np.isfinite(interval(total)[1]):
                total = bounds.bounded(length, 0, np.inf)
            longer = dim_of(context, total)
            index = jnp.arange(longer.capacity, dtype=np.int32) - plain(before)
            index = jnp.where((index >= 0) & (index < dim.length), index, dim.capacity)
            edge = jnp.full(
                (*data.shape[:axis], 1, *data.shape[axis + 1 :]), plain(fill), narrowed(data.dtype)
            )
            data, dim = jnp.take(jnp.concatenate([data, edge], axis), index, axis), longer
        axes.append(dim)
    return [shaped(data, axes)]


def dynamic_stitch(context: Context, *inputs: Any) -> list[Tensor]:
    """The result is as long as its largest index says, which is taken to be under the number of indices."""
    count = len(inputs) // 2
    inner = dims(inputs[count])[len(dims(inputs[0])) :]
    capacity = sum(data_of(each).size for each in inputs[:count]) * context.trace.room
    result = jnp.zeros((capacity, *capacities(inner)), narrowed(data_of(inputs[count]).dtype))
    for indices, value in zip(inputs[:count], inputs[count:], strict=True):
        rows = resized(data_of(value), (*data_of(indices).shape, *capacities(inner)))
        result = result.at[past_the_end(indices)].set(rows, mode="drop")
    length = jnp.max(jnp.array([jnp.max(masked(each, -1), initial=-1) for each in inputs[:count]])) + 1
    context.fit(length <= capacity)
    return [shaped(result, [Dim(capacity, jnp.minimum(length, capacity).astype(np.int32)), *inner])]


def unique(context: Context, value: Padded) -> list[Tensor]:
    """Padding that repeats the first element adds no new one."""
    found, places = context.call([masked(value, value.data[0] if len(value.data) else 0)])
    return [
        Padded.rows(found.data, jnp.minimum(found.sizes[0], dims(value)[0].length)),
        Padded(places, value.sizes),
    ]


def shuffle(context: Context, value: Padded) -> list[Tensor]:
    draws = jax.random.uniform(context.key(), value.data.shape[:1], np.float32)
    order = jnp.argsort(masked(padded(draws, value.sizes[:1]), np.inf))
    return [Padded(jnp.asarray(value.data)[order], value.sizes)]

"""Ops that move elements by amounts that depend on the data. Each takes its site and its inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferry_graph.calling import narrowed
from ferry_graph.engine import bounds
from ferry_graph.engine.bounds import interval, plain
from ferry_graph.engine.masking import (
    Dim,
    common,
    data_of,
    dim_of,
    dims,
    entries,
    masked,
    padded,
    past_the_end,
)
from ferry_graph.engine.merging import resized
from ferry_graph.engine.site import Site
from ferry_graph.values import Padded, Tensor, ints, is_static

Window = list[tuple[Tensor, int, Dim]]  # on each axis a start, a step and a length


def _shaped(data: Tensor, axes: Sequence[Dim]) -> Tensor:
    return padded(data, [dim.size for dim in axes])


def _capacities(axes: Sequence[Dim]) -> tuple[int, ...]:
    return tuple(dim.capacity for dim in axes)


def _total(axes: Sequence[Dim]) -> Tensor:
    return math.prod((dim.length for dim in axes), start=np.int32(1))


def _static_product(axes: Sequence[Dim]) -> int:
    return max(math.prod(dim.capacity for dim in axes if dim.size is None), 1)


def shapes(site: Site, *values: Any) -> list[Tensor]:
    dtype = narrowed(site.attrs.get("out_type", np.dtype(np.int32)))
    results = []
    for axes in map(dims, values):
        low = [dim.capacity * (dim.size is None) for dim in axes]
        results.append(bounds.bounded(jnp.array([dim.length for dim in axes], dtype), low, _capacities(axes)))
    return results


def size(site: Site, value: Any) -> list[Tensor]:
    dtype = narrowed(site.attrs.get("out_type", np.dtype(np.int32)))
    return [bounds.bounded(_total(dims(value)).astype(dtype), 0, data_of(value).size)]


def broadcast_gradient_args(site: Site, *shapes: Any) -> list[Tensor]:
    """A size that depends on the data is never broadcast, so any number but 1 can stand for it."""
    return site.call(
        [
            np.where(np.equal(*interval(x)), interval(x)[0], 2**31 - 1).astype(plain(x).dtype)
            for x in _matched(shapes)
        ]
    )


def _matched(shapes: Sequence[Any]) -> list[Any]:
    """Two shapes, of which one may know a size that the other only bounds."""
    (low, high), (other_low, other_high) = (
        tuple(each.copy() for each in interval(shape)) for shape in shapes
    )
    for axis in range(-min(len(low), len(other_low)), 0):
        if low[axis] == high[axis] != 1:
            other_low[axis] = other_high[axis] = (
                low[axis] if other_low[axis] != other_high[axis] else other_low[axis]
            )
        elif other_low[axis] == other_high[axis] != 1 and low[axis] != high[axis]:
            low[axis] = high[axis] = other_low[axis]
    return [
        bounds.Bounded(plain(shapes[0]), low, high),
        bounds.Bounded(plain(shapes[1]), other_low, other_high),
    ]


def reshape(site: Site, value: Any, shape: Any) -> list[Tensor]:
    sizes, count = entries(shape), data_of(value).size
    open_axis = next((at for at, each in enumerate(sizes) if is_static(each) and each < 0), None)
    known = math.prod(int(each) for each in sizes if is_static(each) and each > 0)
    axes = [dim_of(site, each, count // known) for at, each in enumerate(sizes) if at != open_axis]
    if open_axis is not None:
        room, source = math.prod(_capacities(axes)), dims(value)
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
    return [reshape_to(site, value, axes)]


def reshape_to(site: Site, value: Any, target: Sequence[Dim]) -> Tensor:
    data, source = data_of(value), dims(value)
    site.check(
        _total(source) == _total(target), "its input, whose size depends on the data, does not fit its shape"
    )
    old, new = (
        [dim for dim in axes if dim.size is not None or dim.capacity != 1] for axes in (source, target)
    )
    if not data.size:
        return _shaped(jnp.zeros(_capacities(target), data.dtype), target)
    if all(dim.size is None for dim in (*old[1:], *new[1:])):  # the elements are a prefix of the data
        return _shaped(
            resized(data.reshape(-1), (math.prod(_capacities(target)),)).reshape(_capacities(target)), target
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
    return _shaped(
        jnp.take(data.reshape(-1, inner), row, 0, mode="clip").reshape(_capacities(target)), target
    )


def to_shape(at: int) -> Callable[..., list[Tensor]]:
    """For an op whose input number `at` is its result's shape."""

    def rule(site: Site, *inputs: Any) -> list[Tensor]:
        axes = [dim_of(site, each) for each in entries(inputs[at])]
        shape = np.array(_capacities(axes), np.int32)
        return [_shaped(site.call([*inputs[:at], shape, *inputs[at + 1 :]])[0], axes)]

    return rule


def broadcast_to(site: Site, value: Any, shape: Any) -> list[Tensor]:
    sizes = entries(shape)
    own = [Dim(1)] * (len(sizes) - len(dims(value))) + dims(value)
    spread = [dim.size is None and dim.capacity == 1 for dim in own]
    axes = [
        dim_of(site, each) if is_spread else common(site, [dim, dim_of(site, each, dim.capacity)])
        for each, dim, is_spread in zip(sizes, own, spread, strict=True)
    ]
    data = resized(
        data_of(value).reshape(_capacities(own)), tuple(np.where(spread, 1, _capacities(axes)).tolist())
    )
    return [_shaped(jnp.broadcast_to(data, _capacities(axes)), axes)]


def range_(site: Site, start: Any, limit: Any, delta: Any) -> list[Tensor]:
    first, step = plain(start), plain(delta)
    count = jnp.maximum(-((first - plain(limit)) // step), 0).astype(np.int32)
    if is_static(delta) and first.dtype.kind == "i":
        span = (
            interval(limit)[1] - interval(start)[0] if delta > 0 else interval(start)[1] - interval(limit)[0]
        )
        count = bounds.bounded(count, 0, max(np.ceil(span / abs(delta)), 0))
    dim = dim_of(site, count)
    xp = np if is_static(first) and is_static(step) else jnp
    return [_shaped(first + step * xp.arange(dim.capacity, dtype=narrowed(first.dtype)), [dim])]


def tile(site: Site, value: Any, multiples: Any) -> list[Tensor]:
    data, axes = data_of(value), []
    for axis, (dim, times) in enumerate(zip(dims(value), entries(multiples), strict=True)):
        if dim.size is not None and not is_static(times):  # a reduction's gradient, which keeps such an axis
            site.check(
                plain(times) * dim.size == dim.size, "it repeats an axis whose size depends on the data"
            )
        elif not is_static(times) or times != 1:
            repeats = dim_of(site, times)
            is_fixed = dim.size is None and repeats.size is None
            length = Dim(dim.capacity * repeats.capacity, None if is_fixed else dim.length * repeats.length)
            data, dim = jnp.take(data, jnp.arange(length.capacity) % jnp.maximum(dim.length, 1), axis), length
        axes.append(dim)
    return [_shaped(data, axes)]


def concat(site: Site, *inputs: Any) -> list[Tensor]:
    *values, (axis,) = *inputs[:-1], ints(inputs[-1])
    columns = list(zip(*map(dims, values), strict=True))
    axis %= len(columns)
    along = columns[axis]
    is_fixed = all(dim.size is None for dim in along)
    joined = Dim(sum(_capacities(along)), None if is_fixed else sum(dim.length for dim in along))
    axes = [joined if at == axis else common(site, column) for at, column in enumerate(columns)]
    result, offset = jnp.zeros(_capacities(axes), narrowed(data_of(values[0]).dtype)), np.int32(0)
    for value, dim in zip(values, along, strict=True):
        piece = resized(data_of(value), _capacities([*axes[:axis], dim, *axes[axis + 1 :]]))
        result = jax.lax.dynamic_update_slice_in_dim(
            result, piece, offset, axis
        )  # over the last one's padding
        offset = offset + dim.length
    return [_shaped(result, axes)]


def concat_offset(site: Site, axis: Tensor, *shapes: Any) -> list[Tensor]:
    along = np.arange(len(plain(shapes[0]))) == ints(axis)[0] % len(plain(shapes[0]))
    parts = [(plain(shape), *interval(shape)) for shape in shapes]
    return [
        bounds.bounded(
            *(
                sum((xp.where(along, part[at], 0) for part in parts[:count]), 0 * along).astype(dtype)
                for at, xp, dtype in ((0, jnp, np.int32), (1, np, float), (2, np, float))
            )
        )
        for count in range(len(shapes))
    ]


def pad(site: Site, value: Any, paddings: Any, fill: Any = 0) -> list[Tensor]:
    data, axes, amounts = data_of(value), [], entries(paddings)
    for axis, (dim, before, after) in enumerate(zip(dims(value), amounts[::2], amounts[1::2], strict=True)):
        if not (is_static(before) and is_static(after) and before == after == 0):
            length = jnp.asarray(dim.length + plain(before) + plain(after))
            spans = zip(interval(dim.value), interval(before), interval(after), strict=True)
            total = bounds.bounded(length, *map(sum, spans))
            if not np.isfinite(interval(total)[1]):
                total = bounds.bounded(length, 0, np.inf)
            longer = dim_of(site, total)
            index = jnp.arange(longer.capacity) - plain(before)
            index = jnp.where((index >= 0) & (index < dim.length), index, dim.capacity)
            edge = jnp.full(
                (*data.shape[:axis], 1, *data.shape[axis + 1 :]), plain(fill), narrowed(data.dtype)
            )
            data, dim = jnp.take(jnp.concatenate([data, edge], axis), index, axis), longer
        axes.append(dim)
    return [_shaped(data, axes)]


def _cut(data: Tensor, window: Window) -> Tensor:
    for axis, (start, step, dim) in enumerate(window):
        if is_static(start) and step > 0 and start + step * (dim.capacity - 1) < data.shape[axis]:
            data = data[(slice(None),) * axis + (slice(int(start), int(start) + step * dim.capacity, step),)]
        elif dim.size is None and step == 1:
            data = jax.lax.dynamic_slice_in_dim(data, start, dim.capacity, axis)
        else:
            data = jnp.take(data, start + step * jnp.arange(dim.capacity), axis, mode="clip")
    return data


def slice_(site: Site, value: Any, begin: Any, size: Any) -> list[Tensor]:
    window: Window = []
    for dim, start, length in zip(dims(value), entries(begin), entries(size), strict=True):
        room = dim.capacity - int(max(interval(start)[0], 0))
        start = plain(start)
        if is_static(length) and length < 0:
            length = dim.length - start
        elif interval(length)[0] < 0:
            length = jnp.where(plain(length) < 0, dim.length - start, plain(length))
        site.check((start >= 0) & (start + plain(length) <= dim.length), "its slice is out of range")
        window.append((start, 1, dim_of(site, length, room)))
    return [_shaped(_cut(data_of(value), window), [dim for _, _, dim in window])]


def _strided(
    site: Site, axes: Sequence[Dim], begin: Any, end: Any, strides: Tensor
) -> tuple[Window, list[Dim]]:
    """The window that a StridedSlice cuts, and its result's axes."""

    def marked(mask: str, at: int) -> bool:
        return bool(site.attrs.get(f"{mask}_mask", 0) >> at & 1)

    specs = list(enumerate(zip(entries(begin), entries(end), ints(strides), strict=True)))
    taken = sum(not marked("ellipsis", at) and not marked("new_axis", at) for at, _ in specs)
    window: Window = []
    result: list[Dim] = []

    def keep(count: int) -> None:
        result.extend(whole := axes[len(window) : len(window) + count])
        window.extend((np.int32(0), 1, dim) for dim in whole)

    for at, (first, last, step) in specs:
        if marked("ellipsis", at):
            keep(len(axes) - taken)
        elif marked("new_axis", at):
            result.append(Dim(1))
        elif marked("shrink_axis", at):
            dim, (low, high), index = axes[len(window)], interval(first), plain(first)
            if dim.size is not None or low < -dim.capacity or high >= dim.capacity:
                site.check((index >= -dim.length) & (index < dim.length), "its index is out of range")
            window.append((index + dim.length * (index < 0), 1, Dim(1)))
        else:
            ends = None if marked("begin", at) else first, None if marked("end", at) else last
            window.append(_span(axes[len(window)], *ends, step))
            result.append(window[-1][2])
    keep(len(axes) - len(window))
    return window, result


def _span(dim: Dim, first: Any, last: Any, step: int) -> tuple[Tensor, int, Dim]:
    """Python's `first:last:step` on one axis."""
    if dim.size is None and all(each is None or is_static(each) for each in (first, last)):
        indices = range(dim.capacity)[first:last:step]
        return np.int32(indices.start if indices else 0), step, Dim(len(indices))
    if first is None and last is None and step == 1:
        return np.int32(0), 1, dim
    low, high = (0, dim.length) if step > 0 else (-1, dim.length - 1)
    start, stop = (
        default if index is None else jnp.clip(plain(index) + dim.length * (plain(index) < 0), low, high)
        for index, default in zip((first, last), (low, high)[:: 1 if step > 0 else -1], strict=True)
    )
    most = dim.capacity
    if step > 0:
        (earliest, latest), ends = (
            interval(np.int32(0) if first is None else first),
            last is not None and interval(last),
        )
        most = min(most, -earliest) if latest < 0 else most
        most = (min(most, ends[1]) if ends and ends[0] >= 0 else most) - max(earliest, 0)
    length = jnp.maximum(-((start - stop) // step), 0).astype(np.int32)
    return jnp.asarray(start), step, Dim(max(math.ceil(most / abs(step)), 0), length)


def strided_slice(site: Site, value: Any, begin: Any, end: Any, strides: Tensor) -> list[Tensor]:
    window, axes = _strided(site, dims(value), begin, end, strides)
    return [_shaped(_cut(data_of(value), window).reshape(_capacities(axes)), axes)]


def strided_slice_grad(
    site: Site, shape: Any, begin: Any, end: Any, strides: Tensor, grad: Any
) -> list[Tensor]:
    whole = [dim_of(site, each) for each in entries(shape)]
    window, axes = _strided(site, whole, begin, end, strides)
    grad = resized(masked(grad, 0), _capacities(axes))
    blank = jnp.zeros(_capacities(whole), narrowed(grad.dtype))
    _, transposed = jax.vjp(lambda data: _cut(data, window).reshape(grad.shape), blank)
    return [_shaped(transposed(jnp.asarray(grad))[0], whole)]


def dynamic_stitch(site: Site, *inputs: Any) -> list[Tensor]:
    """The result is as long as its largest index says, which is taken to be under the number of indices."""
    count = len(inputs) // 2
    inner = dims(inputs[count])[len(dims(inputs[0])) :]
    capacity = sum(data_of(each).size for each in inputs[:count]) * site.trace.room
    result = jnp.zeros((capacity, *_capacities(inner)), narrowed(data_of(inputs[count]).dtype))
    for indices, value in zip(inputs[:count], inputs[count:], strict=True):
        rows = resized(data_of(value), (*data_of(indices).shape, *_capacities(inner)))
        result = result.at[past_the_end(indices)].set(rows, mode="drop")
    length = jnp.max(jnp.array([jnp.max(masked(each, -1), initial=-1) for each in inputs[:count]])) + 1
    site.fit(length <= capacity)
    return [_shaped(result, [Dim(capacity, jnp.minimum(length, capacity).astype(np.int32)), *inner])]


def unique(site: Site, value: Padded) -> list[Tensor]:
    """Padding that repeats the first element adds no new one."""
    found, places = site.call([masked(value, value.data[0] if len(value.data) else 0)])
    return [
        Padded.rows(found.data, jnp.minimum(found.sizes[0], dims(value)[0].length)),
        Padded(places, value.sizes),
    ]


def shuffle(site: Site, value: Padded) -> list[Tensor]:
    draws = jax.random.uniform(site.key(), value.data.shape[:1], np.float32)
    order = jnp.argsort(masked(padded(draws, value.sizes[:1]), np.inf))
    return [Padded(jnp.asarray(value.data)[order], value.sizes)]

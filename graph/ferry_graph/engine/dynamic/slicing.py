"""Slices whose places or lengths depend on the data, or that are cut from a padded tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferry_graph.calling import narrowed
from ferry_graph.engine.bounds import interval, plain
from ferry_graph.engine.context import Context
from ferry_graph.engine.dynamic.masking import (
    Dim,
    capacities,
    data_of,
    dim_of,
    dims,
    entries,
    masked,
    shaped,
)
from ferry_graph.engine.merging import resized
from ferry_graph.values import Tensor, ints, is_static

Window = list[tuple[Tensor, int, Dim]]  # on each axis a start, a step and a length


def _cut(data: Tensor, window: Window) -> Tensor:
    for axis, (start, step, dim) in enumerate(window):
        if is_static(start) and step > 0 and start + step * (dim.capacity - 1) < data.shape[axis]:
            data = data[(slice(None),) * axis + (slice(int(start), int(start) + step * dim.capacity, step),)]
        elif dim.size is None and step == 1:
            data = jax.lax.dynamic_slice_in_dim(data, start, dim.capacity, axis)
        else:
            data = jnp.take(data, start + step * jnp.arange(dim.capacity, dtype=np.int32), axis, mode="clip")
    return data


def slice_(context: Context, value: Any, begin: Any, size: Any) -> list[Tensor]:
    window: Window = []
    for dim, start, length in zip(dims(value), entries(begin), entries(size), strict=True):
        room = dim.capacity - int(max(interval(start)[0], 0))
        start = plain(start)
        if is_static(length) and length < 0:
            length = dim.length - start
        elif interval(length)[0] < 0:
            length = jnp.where(plain(length) < 0, dim.length - start, plain(length))
        context.check((start >= 0) & (start + plain(length) <= dim.length), "its slice is out of range")
        window.append((start, 1, dim_of(context, length, room)))
    return [shaped(_cut(data_of(value), window), [dim for _, _, dim in window])]


def _strided(
    context: Context, axes: Sequence[Dim], begin: Any, end: Any, strides: Tensor
) -> tuple[Window, list[Dim]]:
    """The window that a StridedSlice cuts, and its result's axes."""

    def marked(mask: str, at: int) -> bool:
        return bool(context.attrs.get(f"{mask}_mask", 0) >> at & 1)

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
                context.check((index >= -dim.length) & (index < dim.length), "its index is out of range")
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


def strided_slice(context: Context, value: Any, begin: Any, end: Any, strides: Tensor) -> list[Tensor]:
    window, axes = _strided(context, dims(value), begin, end, strides)
    return [shaped(_cut(data_of(value), window).reshape(capacities(axes)), axes)]


def strided_slice_grad(
    context: Context, shape: Any, begin: Any, end: Any, strides: Tensor, grad: Any
) -> list[Tensor]:
    whole = [dim_of(context, each) for each in entries(shape)]
    window, axes = _strided(context, whole, begin, end, strides)
    grad = resized(masked(grad, 0), capacities(axes))
    blank = jnp.zeros(capacities(whole), narrowed(grad.dtype))
    _, transposed = jax.vjp(lambda data: _cut(data, window).reshape(grad.shape), blank)
    return [shaped(transposed(jnp.asarray(grad))[0], whole)]

"""Slices, their gradients, and writes to them. `engine/dynamic/slicing.py` reads those whose bounds are traced."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ferry_graph.ops.registry import op
from ferry_graph.values import Check, Tensor, ints, is_static, static


@op("Slice")
def slice_(x: Tensor, begin: Tensor, size: Tensor, *, check: Check) -> Tensor:
    spans = []
    for axis, (length, start, count) in enumerate(zip(x.shape, ints(begin), ints(size), strict=True)):
        check(np.bool_(0 <= start <= length), f"Expected begin[{axis}] in [0, {length}], but got {start}")
        room = length - start
        check(np.bool_(-1 <= count <= room), f"Expected size[{axis}] in [0, {room}], but got {count}")
        spans.append(slice(start, None if count == -1 else start + count))
    return x[tuple(spans)]


@dataclass(frozen=True)
class Selection:
    """What a strided slice takes from each axis of a tensor, and the shape that it gives the result."""

    spans: tuple[range, ...]
    shape: tuple[int, ...]
    offsets: dict[int, Tensor]  # in a write, axes whose one element the data chooses; their span is range(1)

    def read(self, x: Tensor) -> Tensor:
        if is_static(x):
            return x[self._slices()].reshape(self.shape)
        rising = self._rising()
        limits = [span[-1] + 1 if span else 0 for span in rising]
        part = lax.slice(x, [span.start for span in rising], limits, [span.step for span in rising])
        return lax.rev(part, self._falling()).reshape(self.shape)

    def spread(self, part: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Zeros of `shape` with `part` in the slice. It is one pad, which XLA fuses, and not a scatter."""
        part = lax.rev(jnp.reshape(part, [len(span) for span in self.spans]), self._falling())
        inner = [1 if axis in self.offsets else size for axis, size in enumerate(shape)]
        widths = [
            (span.start, size - span[-1] - 1, span.step - 1) if span else (0, size, 0)
            for span, size in zip(self._rising(), inner, strict=True)
        ]
        part = lax.pad(part, np.zeros((), part.dtype), widths)
        if not self.offsets:
            return part
        zero = np.zeros((), next(iter(self.offsets.values())).dtype)
        starts = [self.offsets.get(axis, zero) for axis in range(len(shape))]
        return lax.dynamic_update_slice(jnp.zeros(shape, part.dtype), part, starts)

    def write(self, x: Tensor, part: Tensor) -> Tensor:
        inside = self.spread(jnp.ones(self.shape, bool), x.shape)
        return jnp.where(inside, self.spread(jnp.broadcast_to(part, self.shape), x.shape), x)

    def _slices(self) -> tuple[slice, ...]:
        return tuple(
            slice(span.start, None if span.stop < 0 else span.stop, span.step) if span else slice(0)
            for span in self.spans
        )

    def _rising(self) -> list[range]:
        return [(span if span.step > 0 else span[::-1]) or range(0) for span in self.spans]

    def _falling(self) -> list[int]:
        return [axis for axis, span in enumerate(self.spans) if span.step < 0]


def select(
    shape: tuple[int, ...],
    begin: Tensor,
    end: Tensor,
    strides: Tensor,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Selection:
    """Decode Python's `x[...]` from TensorFlow's form of it: bit i of each mask describes the i-th index."""
    steps = ints(strides)
    named = sum(not (ellipsis_mask | new_axis_mask) >> i & 1 for i in range(len(steps)))
    spans: list[range] = []
    sizes: list[int] = []
    offsets = {}
    for i, step in enumerate(steps):
        axis = len(spans)
        if ellipsis_mask >> i & 1:
            skipped = shape[axis : axis + len(shape) - named]
            spans += map(range, skipped)
            sizes += skipped
        elif new_axis_mask >> i & 1:
            sizes.append(1)
        elif shrink_axis_mask >> i & 1 and is_static(begin):
            index = range(shape[axis])[begin[i]]
            spans.append(range(index, index + 1))
        elif shrink_axis_mask >> i & 1:
            spans.append(range(1))
            offsets[axis] = begin[i]
        else:
            start = None if begin_mask >> i & 1 else ints(begin)[i]
            stop = None if end_mask >> i & 1 else ints(end)[i]
            spans.append(range(shape[axis])[start:stop:step])
            sizes.append(len(spans[-1]))
    rest = shape[len(spans) :]
    return Selection((*spans, *map(range, rest)), (*sizes, *rest), offsets)


def _strided(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """An op that passes its five masks on to `function`."""

    @functools.wraps(function)
    def with_masks(
        *inputs: Tensor,
        begin_mask: int = 0,
        end_mask: int = 0,
        ellipsis_mask: int = 0,
        new_axis_mask: int = 0,
        shrink_axis_mask: int = 0,
        **keywords: Any,
    ) -> Tensor:
        return function(
            *inputs, (begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask), **keywords
        )

    return with_masks


@op("StridedSlice")
@_strided
def strided_slice(x: Tensor, begin: Tensor, end: Tensor, strides: Tensor, masks: tuple[int, ...]) -> Tensor:
    return select(x.shape, static(begin), end, strides, *masks).read(x)


@op("StridedSliceGrad")
@_strided
def strided_slice_grad(
    shape: Tensor, begin: Tensor, end: Tensor, strides: Tensor, dy: Tensor, masks: tuple[int, ...]
) -> Tensor:
    return select(ints(shape), begin, end, strides, *masks).spread(dy, ints(shape))


@op("StridedSliceAssign", "ResourceStridedSliceAssign", updates=1)
@op("TensorStridedSliceUpdate")
@_strided
def strided_slice_update(
    x: Tensor,
    begin: Tensor,
    end: Tensor,
    strides: Tensor,
    value: Tensor,
    masks: tuple[int, ...],
    *,
    check: Check,
) -> Tensor:
    selection = select(x.shape, begin, end, strides, *masks)
    for axis, index in selection.offsets.items():
        check(
            (index >= -x.shape[axis]) & (index < x.shape[axis]),
            f"slice index of dimension {axis} out of bounds",
        )
    return selection.write(x, value)

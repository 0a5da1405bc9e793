"""Shapes, arithmetic on them, and tensors that are made from a shape."""

from __future__ import annotations

import itertools
import math
from types import ModuleType

import numpy as np

from ferry_graph.ops.registry import op
from ferry_graph.values import Tensor, ints, static

INT32 = np.dtype(np.int32)


@op("Shape")
def shape(x: Tensor, *, out_type: np.dtype = INT32) -> Tensor:
    return np.array(x.shape, out_type)


@op("ShapeN")
def shape_n(*tensors: Tensor, out_type: np.dtype = INT32) -> list[Tensor]:
    return [np.array(x.shape, out_type) for x in tensors]


@op("Size")
def size(x: Tensor, *, out_type: np.dtype = INT32) -> Tensor:
    return np.array(x.size, out_type)


@op("Rank")
def rank(x: Tensor) -> Tensor:
    return np.array(x.ndim, np.int32)


@op("Reshape")
def reshape(x: Tensor, shape: Tensor) -> Tensor:
    sizes = ints(shape)
    if -1 in sizes and 0 in sizes:  # NumPy finds that ambiguous; TensorFlow leaves out the zeros
        missing = math.prod(filter(None, x.shape)) // -math.prod(filter(None, sizes))
        sizes = tuple(missing if each == -1 else each for each in sizes)
    return x.reshape(sizes)


@op("ExpandDims")
def expand_dims(x: Tensor, axis: Tensor, *, xp: ModuleType) -> Tensor:
    return xp.expand_dims(x, ints(axis))


@op("Squeeze")
def squeeze(x: Tensor, *, squeeze_dims: tuple[int, ...] = ()) -> Tensor:
    return x.squeeze(squeeze_dims or None)


@op("BroadcastTo")
def broadcast_to(x: Tensor, shape: Tensor, *, xp: ModuleType) -> Tensor:
    return xp.broadcast_to(x, ints(shape))


@op("BroadcastArgs")
def broadcast_args(first: Tensor, second: Tensor) -> Tensor:
    return np.array(np.broadcast_shapes(ints(first), ints(second)), first.dtype)


@op("BroadcastGradientArgs")
def broadcast_gradient_args(first: Tensor, second: Tensor) -> list[Tensor]:
    """For each of two shapes, the axes along which it is broadcast to meet the other."""
    if ints(first) == ints(second):
        return [np.zeros(0, first.dtype)] * 2
    rank = max(len(first), len(second))
    aligned = [(1,) * (rank - len(each)) + ints(each) for each in (first, second)]
    return [np.flatnonzero(np.equal(sizes, 1)).astype(first.dtype) for sizes in aligned]


@op("ConcatOffset")
def concat_offset(axis: Tensor, *shapes: Tensor) -> list[Tensor]:
    (along,) = ints(axis)
    unit = np.eye(len(shapes[0]), dtype=np.int32)[along]
    return [
        unit * start for start in itertools.accumulate((ints(each)[along] for each in shapes[:-1]), initial=0)
    ]


@op("InvertPermutation")
def invert_permutation(permutation: Tensor, *, xp: ModuleType) -> Tensor:
    return xp.argsort(permutation).astype(permutation.dtype)


@op("UnravelIndex")
def unravel_index(indices: Tensor, shape: Tensor, *, xp: ModuleType) -> Tensor:
    return xp.stack(xp.unravel_index(indices, ints(shape))).astype(indices.dtype)


@op("DataFormatDimMap")
def map_axes(axes: Tensor, *, xp: ModuleType, src_format: str = "NHWC", dst_format: str = "NCHW") -> Tensor:
    return xp.asarray([dst_format.index(letter) for letter in src_format], axes.dtype)[axes]


@op("DataFormatVecPermute")
def permute_axes(x: Tensor, *, src_format: str = "NHWC", dst_format: str = "NCHW") -> Tensor:
    return x[np.array([src_format.index(letter) for letter in dst_format])]


@op("Fill")
def fill(shape: Tensor, value: Tensor, *, xp: ModuleType) -> Tensor:
    return xp.broadcast_to(value.reshape(()), ints(shape))


@op("Empty")
def empty(shape: Tensor, *, xp: ModuleType, dtype: np.dtype) -> Tensor:
    return xp.broadcast_to(np.zeros((), dtype), ints(shape))


@op("ZerosLike")
def zeros_like(x: Tensor, *, xp: ModuleType) -> Tensor:
    return xp.zeros_like(x)


@op("OnesLike")
def ones_like(x: Tensor, *, xp: ModuleType) -> Tensor:
    return xp.ones_like(x)


@op("Range")
def arange(start: Tensor, limit: Tensor, delta: Tensor, *, xp: ModuleType) -> Tensor:
    start, limit, delta = static(start), static(limit), static(delta)
    if start.dtype.kind == "i":
        return start + xp.arange(len(range(start, limit, delta)), dtype=np.int32) * delta
    count = math.ceil(abs((limit - start) / delta))
    # TensorFlow adds the step again and again, and so gathers rounding errors.
    return np.cumsum(np.concatenate([start[None], np.full(count, delta)]), dtype=start.dtype)[:count]


@op("LinSpace")
def linspace(start: Tensor, stop: Tensor, count: Tensor, *, xp: ModuleType) -> Tensor:
    steps = int(static(count)) - 1
    if not steps:
        return start.reshape(1)
    return xp.append(start + (stop - start) / steps * xp.arange(steps, dtype=start.dtype), stop)


@op("OneHot")
def one_hot(
    indices: Tensor, depth: Tensor, on: Tensor, off: Tensor, *, xp: ModuleType, axis: int = -1
) -> Tensor:
    indices = xp.expand_dims(indices, axis)
    sizes = [1] * indices.ndim
    sizes[axis] = int(static(depth))
    return xp.where(indices == xp.arange(sizes[axis], dtype=np.int32).reshape(sizes), on, off)

"""The parts of a padded tensor: its axes, and the masks that hide its padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ferry_graph.engine import bounds
from ferry_graph.engine.bounds import Bounded, plain
from ferry_graph.engine.context import Context
from ferry_graph.values import DROPPED, Padded, Tensor, Unsupported, is_static

MAX_PADDED_ELEMENTS = (1 << 31) - 1  # sizes are int32


class Dim(NamedTuple):
    capacity: int
    size: Tensor | None = None  # traced; None if it is the capacity

    @property
    def length(self) -> Tensor:
        return np.int32(self.capacity) if self.size is None else self.size

    @property
    def value(self) -> Tensor:
        return self.length if self.size is None else bounds.bounded(self.size, 0, self.capacity)


def data_of(value: Any) -> Tensor:
    return value.data if isinstance(value, Padded) else plain(value)


def dims(value: Any) -> list[Dim]:
    if isinstance(value, Padded):
        return list(map(Dim, value.data.shape, value.sizes))
    return list(map(Dim, plain(value).shape))


def padded(data: Tensor, sizes: Sequence[Tensor | None]) -> Tensor:
    if all(size is None for size in sizes):
        return data
    if data.size > MAX_PADDED_ELEMENTS:
        raise Unsupported(
            f"its size depends on the data, and padded to {data.shape} it is over {MAX_PADDED_ELEMENTS:,}"
        )
    return Padded(data, tuple(sizes))


def shaped(data: Tensor, axes: Sequence[Dim]) -> Tensor:
    return padded(data, [dim.size for dim in axes])


def capacities(axes: Sequence[Dim]) -> tuple[int, ...]:
    return tuple(dim.capacity for dim in axes)


def entries(vector: Any) -> list[Tensor]:
    """Each is static, bounded or plain."""
    if isinstance(vector, Bounded):
        return [vector[index] for index in np.ndindex(vector.low.shape)]
    return list(vector.reshape(-1))


def dim_of(context: Context, size: Tensor, limit: int | None = None) -> Dim:
    """An axis of this length, which cannot be over `limit`."""
    if is_static(size):
        return Dim(int(size))
    if plain(size).ndim:
        raise Unsupported("a size among its inputs is not a scalar")
    capacity = context.capacity(size) if limit is None else int(min(bounds.interval(size)[1], limit))
    return Dim(capacity, jnp.clip(plain(size), 0, capacity).astype(np.int32))


def masked(value: Any, fill: Any) -> Tensor:
    """The data, with `fill` in place of the padding."""
    data = data_of(value)
    for axis, dim in enumerate(dims(value)):
        if dim.size is not None:
            inside = jax.lax.broadcasted_iota(np.int32, data.shape, axis) < dim.size
            data = jnp.where(
                inside, data, jnp.asarray(fill).astype(jax.dtypes.canonicalize_dtype(data.dtype))
            )
    return data


def past_the_end(indices: Any) -> Tensor:
    """Indices whose padding every scatter drops."""
    return masked(indices, DROPPED)


def common(context: Context, axes: Sequence[Dim]) -> Dim:
    """One axis for several that TensorFlow requires to be equal. If one is static, so is the result."""
    static = [dim for dim in axes if dim.size is None]
    result = static[0] if static else min(axes, key=lambda dim: dim.capacity)
    for dim in axes:
        if dim.size is not None and dim.size is not result.size:
            context.check(
                dim.size == result.length, "the sizes of its inputs, which depend on the data, differ"
            )
    return result

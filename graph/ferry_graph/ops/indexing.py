"""Gathers and scatters, and ops that find or partition elements.

A gather with an index out of range fails the step, as on TensorFlow's CPU. A scatter drops such an index.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from ferry_graph.ops.registry import op
from ferry_graph.values import Padded, Tensor, ints, is_static, static

INT32 = np.dtype(np.int32)
Check = Callable[[Tensor, str], None]


def check_indices(check: Check, indices: Tensor, limits: Tensor, what: str = "an index") -> None:
    check(((indices >= 0) & (indices < limits)).all(), f"{what} is not in [0, {limits})")


@op("Gather", "GatherV2")
def gather(
    params: Tensor, indices: Tensor, axis: Tensor = None, *, xp: ModuleType, check: Check, batch_dims: int = 0
) -> Tensor:
    batch_dims += indices.ndim if batch_dims < 0 else 0
    along = batch_dims if axis is None else ints(axis)[0] % params.ndim
    check_indices(check, indices, params.shape[along])
    if not params.shape[along]:
        return xp.zeros(
            params.shape[:along] + indices.shape[batch_dims:] + params.shape[along + 1 :], params.dtype
        )
    if not batch_dims:
        return xp.take(params, indices, along, mode="clip")

    def take(params: Tensor, indices: Tensor) -> Tensor:
        return jnp.take(params, indices, along - batch_dims, mode="clip")

    for _ in range(batch_dims):
        take = jax.vmap(take)
    return take(params, indices)


def coordinates(indices: Tensor) -> tuple[Tensor, ...]:
    """The last axis of `indices` as one index for each axis of a tensor."""
    return tuple(indices[..., axis] for axis in range(indices.shape[-1]))


@op("GatherNd")
def gather_nd(params: Tensor, indices: Tensor, *, check: Check) -> Tensor:
    depth = indices.shape[-1]
    if not depth:
        return jnp.broadcast_to(params, indices.shape[:-1] + params.shape)
    check_indices(check, indices, np.array(params.shape[:depth], np.int32))
    return jnp.asarray(params).at[coordinates(indices)].get(mode="clip", wrap_negative_indices=False)


def scatter(how: str, x: Tensor, index: Tensor | tuple[Tensor, ...], updates: Tensor) -> Tensor:
    """`x.at[index].how(updates)`, without the indices that are negative or past the end."""
    return getattr(jnp.asarray(x).at[index], how)(updates, mode="drop", wrap_negative_indices=False)


def overwrite(x: Tensor, index: tuple[Tensor, ...], updates: Tensor) -> Tensor:
    """Of several updates to one place the last stays, as on TensorFlow's CPU. XLA would keep any of them."""
    order = jnp.arange(index[0].size, dtype=np.int32).reshape(index[0].shape)
    last = scatter("max", jnp.zeros(x.shape[: len(index)], np.int32), index, order)
    stays = last.at[index].get(mode="clip") == order
    return scatter("set", x, (jnp.where(stays, index[0], -1), *index[1:]), updates)


def _scatter_rows(how: str) -> Callable[..., Tensor]:
    return lambda x, indices, updates: scatter(how, x, indices, updates)


for _name, _how in {"Add": "add", "Sub": "subtract", "Mul": "multiply", "Min": "min", "Max": "max"}.items():
    op(f"Scatter{_name}", f"ResourceScatter{_name}", updates=1)(_scatter_rows(_how))


@op("ScatterDiv", "ResourceScatterDiv", updates=1)
def scatter_div(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return jax.lax.div(x, scatter("multiply", jnp.ones_like(x), indices, updates))


@op("ScatterUpdate", "ResourceScatterUpdate", updates=1)
@op("InplaceUpdate")
def scatter_update(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return overwrite(x, (indices,), updates)


op("InplaceAdd")(_scatter_rows("add"))
op("InplaceSub")(_scatter_rows("subtract"))


@op("ScatterNdAdd", "ResourceScatterNdAdd", updates=1)
@op("TensorScatterAdd", "ScatterNdNonAliasingAdd")
def scatter_nd_add(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return scatter("max" if x.dtype == bool else "add", x, coordinates(indices), updates)


@op("ScatterNdSub", "ResourceScatterNdSub", updates=1)
@op("TensorScatterSub")
def scatter_nd_sub(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return scatter("subtract", x, coordinates(indices), updates)


@op("ScatterNdUpdate", "ResourceScatterNdUpdate", updates=1)
@op("TensorScatterUpdate")
def scatter_nd_update(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return overwrite(x, coordinates(indices), updates)


@op("ScatterNd")
def scatter_nd(indices: Tensor, updates: Tensor, shape: Tensor) -> Tensor:
    return scatter_nd_add(jnp.zeros(ints(shape), updates.dtype), indices, updates)


@op("DynamicStitch", "ParallelDynamicStitch")
def dynamic_stitch(*inputs: Tensor, xp: ModuleType) -> Tensor:
    indices, data = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    row = data[0].shape[indices[0].ndim :]
    rows = xp.concatenate([part.reshape(each.size, *row) for each, part in zip(indices, data, strict=True)])
    places = np.concatenate([static(each).reshape(-1) for each in indices])
    sources = np.zeros(places.max(initial=-1) + 1, np.int32)
    sources[places] = np.arange(len(places))
    return rows[sources]


def compact(keep: Tensor, rows: Tensor) -> Padded:
    """The rows for which `keep` is true, in order."""
    places = jnp.where(keep, jnp.cumsum(keep, dtype=np.int32) - 1, -1)
    return Padded.rows(scatter("set", jnp.zeros_like(rows), places, rows), jnp.count_nonzero(keep))


@op("DynamicPartition")
def dynamic_partition(data: Tensor, partitions: Tensor, *, num_partitions: int) -> list[Tensor | Padded]:
    rows, partitions = data.reshape(partitions.size, *data.shape[partitions.ndim :]), partitions.reshape(-1)
    if is_static(partitions):
        return [rows[np.flatnonzero(partitions == each)] for each in range(num_partitions)]
    return [compact(partitions == each, rows) for each in range(num_partitions)]


@op("Where")
def where(condition: Tensor) -> Tensor | Padded:
    if is_static(condition):
        return np.argwhere(condition)
    places = jnp.indices(condition.shape, int).reshape(condition.ndim, condition.size).T
    return compact(condition.reshape(-1) != 0, places)


@op("ListDiff")
def list_diff(x: Tensor, y: Tensor, *, out_idx: np.dtype = INT32) -> list[Tensor | Padded]:
    keep, places = (x[:, None] != y).all(1), np.arange(len(x), dtype=out_idx)
    return [x[keep], places[keep]] if is_static(keep) else [compact(keep, x), compact(keep, places)]


@op("UniqueWithCounts")
def unique_with_counts(x: Tensor, *, out_idx: np.dtype = INT32) -> list[Tensor | Padded]:
    """The values come in the order in which they first occur."""
    order = jnp.argsort(x, stable=True)
    ordered, positions = jnp.asarray(x)[order], jnp.arange(len(x))
    starts = (positions == 0) | (ordered != jnp.roll(ordered, 1))
    first = jnp.zeros_like(order).at[order].set(order[jax.lax.cummax(jnp.where(starts, positions, 0))])
    is_first = first == positions
    indices = (jnp.cumsum(is_first) - 1)[first].astype(out_idx)
    counts = jnp.zeros(len(x), out_idx).at[indices].add(1)
    return [compact(is_first, x), indices, Padded.rows(counts, jnp.count_nonzero(is_first))]


@op("Unique")
def unique(x: Tensor, *, out_idx: np.dtype = INT32) -> list[Tensor | Padded]:
    return unique_with_counts(x, out_idx=out_idx)[:2]

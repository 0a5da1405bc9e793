"""Shapes, and ops that move elements about."""

from __future__ import annotations

from types import ModuleType

import jax.numpy as jnp
import numpy as np

from ferry_graph.ops.registry import op
from ferry_graph.values import Padded, Tensor, ints

INT32 = np.dtype(np.int32)


@op("Shape")
def shape(x: Tensor, *, out_type: np.dtype = INT32) -> Tensor:
    return np.array(x.shape, out_type)


@op("Reshape")
def reshape(x: Tensor, shape: Tensor) -> Tensor:
    return x.reshape(ints(shape))


@op("Split")
def split(axis: Tensor, x: Tensor, *, xp: ModuleType, num_split: int) -> list[Tensor]:
    return xp.split(x, num_split, *ints(axis))


@op("Where")
def where(condition: Tensor) -> Padded:
    return Padded.rows(jnp.argwhere(condition, size=condition.size), jnp.count_nonzero(condition))

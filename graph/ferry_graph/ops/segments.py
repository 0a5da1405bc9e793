"""Reductions over segments of rows."""

from __future__ import annotations

from collections.abc import Callable

import jax.numpy as jnp

from ferry_graph.ops.indexing import scatter
from ferry_graph.ops.registry import op
from ferry_graph.values import Tensor, ints


def _unsorted(how: str, start: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(data: Tensor, ids: Tensor, count: Tensor) -> Tensor:
        empty = jnp.full(ints(count) + data.shape[ids.ndim :], start(data.dtype), data.dtype)
        return scatter(how, empty, ids, data)

    return reduce


unsorted_sum = op("UnsortedSegmentSum")(_unsorted("add", lambda dtype: 0))

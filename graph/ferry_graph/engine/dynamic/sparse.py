"""Sparse tensors whose entries are padded, or whose dense shape comes with the data, as a feature column's does."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np

from ferry_graph.engine.bounds import plain
from ferry_graph.engine.context import Context
from ferry_graph.engine.dynamic.labels import check_within, run_labelled
from ferry_graph.engine.dynamic.masking import Dim, capacities, dim_of, dims, entries, masked, padded, shaped
from ferry_graph.values import DROPPED, Padded, Tensor, ints, is_static


def _axes(context: Context, shape: Any) -> list[Dim]:
    return [dim_of(context, each) for each in entries(shape)]


def to_dense(context: Context, indices: Any, shape: Any, values: Any, default: Tensor) -> list[Tensor]:
    axes = _axes(context, shape)
    check_within(context, indices, axes)
    inputs = [indices, np.array(capacities(axes)), values, default]
    return [shaped(run_labelled(context, inputs, ["n", None, "n"], (), fills=[DROPPED])[0], axes)]


def reduce(context: Context, indices: Any, values: Any, shape: Any, along: Tensor) -> list[Tensor]:
    axes = _axes(context, shape)
    reduced = {axis % len(axes) for axis in ints(along)}
    (result,) = run_labelled(
        context, [indices, values, np.array(capacities(axes)), along], "nn", (), fills=[DROPPED]
    )
    kept = [
        Dim(1) if axis in reduced else dim
        for axis, dim in enumerate(axes)
        if axis not in reduced or context.attrs.get("keep_dims")
    ]
    return [shaped(result, kept)]


def matmul(context: Context, indices: Any, values: Any, shape: Any, dense: Any) -> list[Tensor]:
    """The dense operand gives the inner size, which may be a whole vocabulary's."""
    rows = dim_of(context, entries(shape)[context.attrs.get("adjoint_a", False)])
    columns = dims(dense)[not context.attrs.get("adjoint_b")]
    inputs = [indices, values, np.full(2, rows.capacity), masked(dense, 0)]
    return [shaped(run_labelled(context, inputs, "nn", (), fills=[DROPPED])[0], [rows, columns])]


def fill_empty_rows(context: Context, indices: Any, values: Any, shape: Any, default: Tensor) -> list[Tensor]:
    """The rows of padding are filled too, but come last, and are cut off."""
    rows = dim_of(context, entries(shape)[0])
    inputs = [indices, values, np.array([rows.capacity]), default]
    *filled, empty, places = run_labelled(context, inputs, "nn", (), (), (), "n", fills=[DROPPED])
    count = jnp.maximum(dims(filled[0])[0].length - (rows.capacity - rows.length), 0)
    return [*(Padded.rows(each.data, count) for each in filled), padded(empty, [rows.size]), places]


def set_size(context: Context, indices: Any, values: Any, shape: Any) -> list[Tensor]:
    axes = [dim_of(context, each) for each in entries(shape)[:-1]]
    inputs = [indices, values, np.array([*capacities(axes), 1])]
    return [shaped(run_labelled(context, inputs, "nn", (), fills=[DROPPED])[0], axes)]


def edit_distance(context: Context, *inputs: Any) -> list[Tensor]:
    pairs = zip(entries(inputs[2])[:-1], entries(inputs[5])[:-1], strict=True)
    axes = [
        dim_of(context, max(a, b) if is_static(a) and is_static(b) else jnp.maximum(plain(a), plain(b)))
        for a, b in pairs
    ]
    shape = np.array([*capacities(axes), 1])
    given = [*inputs[:2], shape, *inputs[3:5], shape]
    (distances,) = run_labelled(
        context, given, ["g", "g", None, "t", "t"], (), fills=[DROPPED, 0, 0, DROPPED]
    )
    return [shaped(distances, axes)]

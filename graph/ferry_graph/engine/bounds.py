"""Bounds on small traced integers, which give a padded tensor its capacity and a loop its most iterations.

The shape of a padded tensor is partly static and partly traced. Interval arithmetic follows it through the graph's
own shape computations, so that the static entries stay known and the others stay bounded.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ferry_graph.values import Tensor, is_static

MAX_ELEMENTS = 64
_EXACT = 2.0**52  # bounds are float64, for its infinities


@dataclass(frozen=True, eq=False)
class Bounded:
    value: Tensor
    low: np.ndarray
    high: np.ndarray

    def __getitem__(self, index: Any) -> Tensor:
        return bounded(self.value[index], self.low[index], self.high[index])


jax.tree_util.register_pytree_node(
    Bounded,
    lambda each: ([each.value], (each.low.shape, tuple(each.low.flat), tuple(each.high.flat))),
    lambda meta, values: Bounded(values[0], np.reshape(meta[1], meta[0]), np.reshape(meta[2], meta[0])),
)


def plain(value: Any) -> Any:
    return value.value if isinstance(value, Bounded) else value


def interval(value: Any) -> tuple[Tensor, Tensor]:
    if isinstance(value, Bounded):
        return value.low, value.high
    if is_static(value):
        return np.asarray(value, np.float64), np.asarray(value, np.float64)
    return np.full(value.shape, -np.inf), np.full(value.shape, np.inf)


def bounded(value: Tensor, low: Any, high: Any) -> Tensor:
    """`value` with these bounds. It is static if they meet, and plain if they say nothing."""
    limit = min(np.iinfo(value.dtype).max, _EXACT)
    low, high = (np.broadcast_to(np.asarray(each, np.float64), value.shape) for each in (low, high))
    wraps = (np.isfinite(low) & (abs(low) > limit)) | (np.isfinite(high) & (abs(high) > limit))
    low, high = np.where(wraps | np.isnan(low), -np.inf, low), np.where(wraps | np.isnan(high), np.inf, high)
    if np.array_equal(low, high):
        return low.astype(value.dtype)
    return Bounded(value, low, high) if np.isfinite([low, high]).any() else value


def is_small_integer(value: Any) -> bool:
    value = plain(value)
    return hasattr(value, "dtype") and value.dtype.kind == "i" and value.size <= MAX_ELEMENTS


_COMPARISONS = {
    "Less": np.less,
    "LessEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
}
# Each is monotonic in each argument, so its extremes are at the corners.
_BINARY: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "AddV2": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "FloorDiv": lambda x, y: np.floor(x / y),
    **_COMPARISONS,
}
# Ops that never fall as these inputs rise, so that the op itself gives the bounds.
_RISING = {
    **dict.fromkeys(
        ("StridedSlice", "Slice", "Reshape", "ExpandDims", "Squeeze", "Unpack", "Tile"), slice(1)
    ),
    **dict.fromkeys(
        ("Gather", "GatherV2", "ReverseV2", "Sum", "Prod", "Max", "Min", "StopGradient"), slice(1)
    ),
    **dict.fromkeys(("Transpose", "Cumsum", "SplitV", "Pad", "BroadcastTo"), slice(1)),
    **dict.fromkeys(("Split", "Fill"), slice(1, 2)),
    "Pack": slice(None),
    "ConcatV2": slice(-1),
}


def propagate(
    op: str, inputs: Sequence[Any], results: list[Any], call: Callable[[list[Any]], list[Any]]
) -> list[Any]:
    """The op's `results`, with the bounds that follow from its inputs'. `call` runs the op on other inputs."""
    if op in ("LogicalAnd", "LogicalOr") and results[0].shape == ():
        decisive = np.bool_(op == "LogicalOr")
        return [decisive] if any(is_static(each) and each == decisive for each in inputs) else results
    if not all(map(is_small_integer, inputs)) or not any(
        is_static(x) or isinstance(x, Bounded) for x in inputs
    ):
        return results
    if op not in _COMPARISONS and not all(map(is_small_integer, results)):
        return results
    with np.errstate(all="ignore"):
        if op in _BINARY:
            return [_binary(op, inputs, results[0])]
        if op == "Cast":
            return [bounded(results[0], *interval(inputs[0]))]
        if op == "FloorMod" and (interval(inputs[1])[0] > 0).all():
            return [bounded(results[0], 0, interval(inputs[1])[1] - 1)]
        rising = slice(len(inputs) // 2, None) if op == "DynamicStitch" else _RISING.get(op)
        if rising is None or (op == "Prod" and (interval(inputs[0])[0] < 0).any()):
            return results
        places = range(len(inputs))[rising]
        if not all(is_static(each) for at, each in enumerate(inputs) if at not in places):
            return results
        lows, highs = (
            call([interval(x)[side] if at in places else x for at, x in enumerate(inputs)]) for side in (0, 1)
        )
        return list(map(bounded, results, lows, highs))


def _binary(op: str, inputs: Sequence[Any], result: Tensor) -> Tensor:
    left, right = map(interval, inputs)
    if op == "FloorDiv" and (right[0] <= 0).any():
        return result
    corners = np.array([_BINARY[op](x, y) for x, y in itertools.product(left, right)])
    if op in _COMPARISONS:
        return corners[0] if (corners == corners[0]).all() else result
    if op in ("Add", "AddV2", "Sub"):  # where infinities cancel, the other corners decide
        return bounded(result, np.fmin.reduce(corners), np.fmax.reduce(corners))
    return bounded(result, corners.min(0), corners.max(0))

"""Giving two values one type, so that a cond can choose between them and a loop can carry either.

Besides tensors, a value may be a handle, a list of `TensorList`, a tuple (TensorFlow's optional) or None, which stands
for what a branch that was not taken would have made. A Python list has one optional for each branch of a cond.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferry_graph.engine import bounds
from ferry_graph.engine.bounds import plain
from ferry_graph.values import NotStatic, Padded, Tensor, Unsupported, is_static

MAX_FROZEN_ELEMENTS = 1024


@jax.tree_util.register_static
@dataclass(frozen=True)
class Frozen:
    """A static value that stays static inside a loop's carry. Gradients save shapes and predicates that way."""

    value: np.ndarray = field(compare=False)
    content: tuple[Any, ...]


def freeze(value: Any) -> Any:
    if not is_static(value) or value.size > MAX_FROZEN_ELEMENTS:
        return value
    return Frozen(np.asarray(value), (value.dtype, value.shape, value.tobytes()))


def thaw(value: Any) -> Any:
    return value.value if isinstance(value, Frozen) else value


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TensorList:
    """What a TensorArray, a stack or a TensorList holds."""

    rows: Any  # an element with a leading axis on each of its arrays; None until the first is written
    size: Any  # frozen or traced
    capacity: int = field(metadata={"static": True})
    depth: int = field(metadata={"static": True})  # how many loops were around when it was made


def resized(data: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Cut, or padded with zeros, at the end of each axis."""
    if data.shape == shape:
        return data
    ends = [(0, new - old, 0) for new, old in zip(shape, data.shape, strict=True)]
    return jax.lax.pad(jnp.asarray(data), jnp.zeros((), data.dtype), ends)


def zeros(like: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype)), like)


def choose(predicate: Tensor, chosen: Any, otherwise: Any) -> Any:
    if chosen is otherwise or (
        is_static(chosen) and is_static(otherwise) and np.array_equal(chosen, otherwise)
    ):
        return chosen
    result = jax.tree.map(lambda *pair: jnp.where(predicate, *pair), *unify(chosen, otherwise))
    if all(map(bounds.is_small_integer, (chosen, otherwise, result))) and plain(chosen).shape == result.shape:
        lows, highs = zip(bounds.interval(chosen), bounds.interval(otherwise), strict=True)
        return bounds.bounded(result, np.minimum(*lows), np.maximum(*highs))
    return result


def unify(a: Any, b: Any) -> tuple[Any, Any]:
    """The same values, as pytrees of one structure and the same shapes."""
    if a is None or b is None:
        return (zeros(b), b) if a is None else (a, zeros(a))
    if isinstance(a, TensorList) and isinstance(b, TensorList):
        capacity, depth = max(a.capacity, b.capacity), min(a.depth, b.depth)
        rows, counts = unify_rows(a.rows, b.rows, capacity), unify(a.size, b.size)
        return TensorList(rows[0], counts[0], capacity, depth), TensorList(
            rows[1], counts[1], capacity, depth
        )
    if isinstance(a, tuple | list) and isinstance(b, tuple | list):
        pairs = [unify(*pair) for pair in zip(a, b, strict=True)]
        return type(a)(pair[0] for pair in pairs), type(a)(pair[1] for pair in pairs)
    if not jax.tree.leaves((a, b)) and a == b:
        return a, b
    a, b = plain(thaw(a)), plain(thaw(b))
    data = [each.data if isinstance(each, Padded) else each for each in (a, b)]
    if not all(hasattr(each, "shape") for each in data):
        raise Unsupported("which variable or TensorArray it means depends on the data")
    if data[0].ndim != data[1].ndim:
        raise NotStatic(f"a tensor has rank {data[0].ndim} or {data[1].ndim}, depending on the data")
    shape = tuple(map(max, data[0].shape, data[1].shape))
    sizes = [each.sizes if isinstance(each, Padded) else (None,) * len(shape) for each in (a, b)]
    varies = [
        data[0].shape[axis] != data[1].shape[axis] or sizes[0][axis] is not None or sizes[1][axis] is not None
        for axis in range(len(shape))
    ]
    if not any(varies):
        return a, b

    def widened(array: Tensor, own: tuple[Any, ...]) -> Padded:
        given = [
            jnp.int32(full) if size is None else size for size, full in zip(own, array.shape, strict=True)
        ]
        return Padded(
            resized(array, shape), tuple(x if each else None for x, each in zip(given, varies, strict=True))
        )

    return widened(data[0], sizes[0]), widened(data[1], sizes[1])


def unify_rows(a: Any, b: Any, capacity: int) -> tuple[Any, Any]:
    """The rows of two lists. Elements that differ in shape become padded."""
    a, b = jax.tree.map(lambda leaf: resized(leaf, (capacity, *leaf.shape[1:])), (a, b))
    if a is None or b is None:
        return unify(a, b)
    return (a, b) if alike(a, b) else jax.vmap(unify, axis_size=capacity)(a, b)


def alike(*values: Any) -> bool:
    """Whether they have one structure and the same shapes."""
    return len({(jax.tree.structure(x), *(leaf.shape for leaf in jax.tree.leaves(x))) for x in values}) == 1

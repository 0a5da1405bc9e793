"""What flows along a graph's edges while it is traced."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

Tensor = Any  # a NumPy array if its value is known while tracing, which is called static; else a JAX array
Check = Callable[[Tensor, str], None]  # fails the step with the message, unless the scalar is true
Capacity = Callable[[Tensor, int], int]  # a static bound for a traced size, given a first guess

DROPPED = np.iinfo(np.int32).max  # an index that stands for padding


class Unsupported(Exception):
    """A node uses its op in a way that the engine does not cover. The interpreter adds the node's name."""


class NotStatic(Unsupported):
    """A value that decides a shape is only known when the step runs."""


def is_static(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic)


def static(value: Tensor) -> np.ndarray:
    if not is_static(value):
        raise NotStatic("a shape, an axis or a count among its inputs depends on the data")
    return np.asarray(value)


def ints(value: Tensor) -> tuple[int, ...]:
    """A static scalar or vector, such as a shape or some axes."""
    return tuple(static(value).reshape(-1).tolist())


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Padded:
    """A tensor whose shape depends on the data. It lies in the leading corner of `data`; the rest is arbitrary."""

    data: Tensor
    sizes: tuple[Tensor | None, ...]  # on each axis a traced int32, or None where all of `data` counts

    @classmethod
    def rows(cls, data: Tensor, count: Tensor) -> Padded:
        """The first `count` rows of `data`."""
        return cls(data, (count.astype(np.int32), *[None] * (data.ndim - 1)))

    def trimmed(self) -> np.ndarray:
        """The tensor itself, once the step has run."""
        return np.asarray(self.data)[tuple(slice(None if size is None else int(size)) for size in self.sizes)]

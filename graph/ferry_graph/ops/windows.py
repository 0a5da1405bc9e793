"""A sliding window as slices and sums. On the CPU, XLA runs these several times faster than its own depthwise
convolutions and pooling gradients; accelerators have kernels for those.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import lax

from ferry_graph import platforms
from ferry_graph.values import Tensor

Sizes = tuple[int, ...]  # one for each axis of a tensor, in its own order
MAX_PLACES = 64  # each place in a window is a few more instructions to compile


@dataclass(frozen=True)
class Window:
    sizes: Sizes
    strides: Sizes
    padding: str | Sequence[tuple[int, int]]
    rates: Sizes = ()

    @functools.cached_property
    def places(self) -> list[Sizes]:
        """Where its elements lie, in row-major order."""
        rates = self.rates or (1,) * len(self.sizes)
        return list(
            itertools.product(*map(range, itertools.repeat(0), np.multiply(self.sizes, rates), rates))
        )

    def is_faster_sliced(self) -> bool:
        return platforms.current() == "cpu" and math.prod(self.sizes) <= MAX_PLACES

    def edges(self, shape: Sizes) -> Sequence[tuple[int, int]]:
        if not isinstance(self.padding, str):
            return self.padding
        return lax.padtype_to_pads(shape, np.add(self.places[-1], 1), self.strides, self.padding)

    def slices(self, x: Tensor, fill: float = 0) -> list[Tensor]:
        """For each place, the element there of every window over `x`."""
        x = jnp.pad(x, self.edges(x.shape), constant_values=fill)
        reach = np.subtract(x.shape, self.places[-1])
        return [lax.slice(x, place, (reach + place).tolist(), self.strides) for place in self.places]

    def overlap_add(self, parts: Sequence[Tensor], shape: Sizes) -> Tensor:
        """The transpose of `slices`."""
        shifts, counts = self._shifts(shape)
        return self._interleaved(
            [_padded(part, shift, counts) for part, shift in zip(parts, shifts, strict=True)], shape
        )

    def spread(self, part: Tensor, factors: Sequence[Tensor], shape: Sizes) -> Tensor:
        """`overlap_add` of `part` times each factor. It is padded only once, which lets XLA vectorize the sum."""
        shifts, counts = self._shifts(shape)
        most = shifts.max(0)
        padded = _padded(part, most, counts + most - shifts.min(0))
        moved = [lax.slice(padded, start.tolist(), (start + counts).tolist()) for start in most - shifts]
        return self._interleaved(list(map(jnp.multiply, moved, factors)), shape)

    def _offsets(self, shape: Sizes) -> np.ndarray:
        return np.subtract(self.places, [before for before, _ in self.edges(shape)])

    def _shifts(self, shape: Sizes) -> tuple[np.ndarray, np.ndarray]:
        """In strides: where each place lies in the first window, and how long each axis is."""
        return self._offsets(shape) // self.strides, -(-np.array(shape) // self.strides)

    def _interleaved(self, parts: Sequence[Tensor], shape: Sizes) -> Tensor:
        """The parts of places that are a whole number of strides apart are summed, and the sums interleaved."""
        counts = np.array(parts[0].shape)
        phases: dict[Sizes, list[Tensor]] = defaultdict(list)
        for phase, part in zip(self._offsets(shape) % self.strides, parts, strict=True):
            phases[tuple(phase)].append(part)
        # Each axis is followed by one for its phases. They are selected, since XLA would not vectorize a stack.
        tiled = jnp.zeros(np.stack([counts, self.strides], 1).reshape(-1), parts[0].dtype)
        for phase, terms in phases.items():
            chosen = np.zeros(self.strides, bool)
            chosen[phase] = True
            total = jnp.expand_dims(functools.reduce(jnp.add, terms), range(1, tiled.ndim, 2))
            tiled = jnp.where(np.expand_dims(chosen, tuple(range(0, tiled.ndim, 2))), total, tiled)
        return tiled.reshape(counts * self.strides)[tuple(map(slice, shape))]


def _padded(x: Tensor, before: np.ndarray, shape: np.ndarray) -> Tensor:
    widths = np.stack([before, shape - before - x.shape, 0 * before], 1)
    return lax.pad(x, np.zeros((), x.dtype), list(map(tuple, widths.tolist())))

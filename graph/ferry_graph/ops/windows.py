"""A sliding window as slices and sums. On the CPU, XLA runs these several times faster than its own depthwise
convolutions and pooling gradients; accelerators have kernels for those.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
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

    def map(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """`function` of each of the `slices`, in a loop, so that only one of them is in memory at a time."""
        x = jnp.pad(x, self.edges(x.shape))
        reach = np.subtract(x.shape, self.places[-1]).tolist()

        def at(place: Tensor) -> Tensor:
            return function(lax.slice(lax.dynamic_slice(x, place, reach), [0] * x.ndim, reach, self.strides))

        return lax.map(at, np.array(self.places, np.int32))

    def overlap_add(self, parts: Sequence[Tensor], shape: Sizes) -> Tensor:
        """The transpose of `slices`. Elements a stride apart are summed together, and then interleaved."""
        starts = np.array([before for before, _ in self.edges(shape)])
        counts, zero = -(-np.array(shape) // self.strides), np.zeros((), parts[0].dtype)
        phases = dict.fromkeys(np.ndindex(self.strides), jnp.zeros(counts, zero.dtype))
        for place, part in zip(self.places, parts, strict=True):
            shifts, phase = np.divmod(place - starts, self.strides)
            widths = np.stack([shifts, counts - shifts - part.shape, 0 * shifts], 1)
            phases[tuple(phase)] += lax.pad(part, zero, list(map(tuple, widths.tolist())))
        tiled = jnp.stack(list(phases.values())).reshape(*self.strides, *counts)
        tiled = jnp.moveaxis(tiled, range(len(shape)), range(1, 2 * len(shape), 2))
        return tiled.reshape(counts * self.strides)[tuple(map(slice, shape))]

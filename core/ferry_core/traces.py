"""The entries of a trace: every number of a tensor, in a few kilobytes. docs/reference/parity.md has the format."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

PHASES = ("start", "pinned", "free")
KINDS = ("weight", "input", "activation", "logits", "loss", "gradient", "rate", "optimizer", "slot", "update")

ROUNDING = 2.0**-24  # the most that storing a number as float32 changes it, as a share of the number
BUCKETS = 1021  # a prime, so that no row or column of a matrix falls into one bucket
OUTLIERS = 8  # see `distance`

_BLOCK = 256 * BUCKETS
_OFFSETS, _STRIDE = 1 << 21, 104729


class Key(NamedTuple):
    phase: str
    step: int  # from 1 within the trace; 0 for the starting weights
    kind: str
    name: str  # a TF1 scope or variable


@dataclass(frozen=True)
class Entry:
    key: Key
    shape: tuple[int, ...]
    values: np.ndarray  # float64 and flat: the tensor itself, or its `fold`
    noise: float | None = None  # its `distance` from the same entry of a run whose weights were nudged

    @classmethod
    def of(cls, key: Key, tensor: Any) -> Entry:
        array = np.asarray(tensor)
        whole = stored_size(key.kind, array.size) == array.size
        return cls(key, array.shape, array.astype(np.float64).ravel() if whole else fold(array))


def stored_size(kind: str, size: int) -> int:
    """Inputs are kept whole, so that a port can be fed from the trace."""
    return size if kind == "input" else min(size, BUCKETS)


@functools.lru_cache(maxsize=1)
def _sign_table() -> np.ndarray:
    # RandomState, because NumPy promises that its stream never changes.
    return (np.random.RandomState(0).randint(2, size=_OFFSETS + _BLOCK, dtype=np.int32) * 2 - 1).astype(
        np.float32
    )


def _signs(start: int, count: int) -> np.ndarray:
    """For the `count` numbers of the block that begins at number `start`."""
    offset = start // _BLOCK * _STRIDE % _OFFSETS
    return _sign_table()[offset : offset + count]


def fold(tensor: np.ndarray) -> np.ndarray:
    """A count sketch: number i, with a random sign, is added to bucket i mod `BUCKETS`.

    Two folds are as far apart as their tensors, to a few percent. Unlike a sample, a fold misses no number.
    """
    flat, buckets = tensor.ravel(), np.zeros(BUCKETS, np.float64)
    for start in range(0, flat.size, _BLOCK):
        block = flat[start : start + _BLOCK]
        signed = block * _signs(start, block.size)
        rest = signed.size % BUCKETS
        with np.errstate(invalid="ignore"):  # infinities of both signs; the comparison reports them
            buckets += signed[: signed.size - rest].reshape(-1, BUCKETS).sum(axis=0, dtype=np.float64)
            buckets[:rest] += signed[signed.size - rest :]
    return buckets


def nudge(weight: np.ndarray) -> np.ndarray:
    """Each number moved, up or down at random, to the next float32. Zeros stay."""
    moved = np.array(weight, np.float32, order="C")
    bits = moved.reshape(-1).view(np.int32)
    for start in range(0, bits.size, _BLOCK):
        block = bits[start : start + _BLOCK]
        # Another block's signs than `fold` will use, or the two would cancel.
        block += _signs(start + _BLOCK, block.size).astype(np.int32) * (block << 1 != 0)
    return moved


def distance(one: Entry, other: Entry) -> float:
    """The Euclidean distance, which for updates leaves out the `OUTLIERS` largest differences.

    Adam divides a gradient by its own size. The rare gradient that happens to lie next to zero then turns
    its rounding into a large difference, whose size is luck and cannot be measured beforehand.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.abs(one.values - other.values)
        if not np.isfinite(gaps).all():
            return float("inf")
        if one.key.kind == "update":
            gaps = np.sort(gaps)[: gaps.size - min(OUTLIERS, gaps.size // 4)]
        return float(np.linalg.norm(gaps))

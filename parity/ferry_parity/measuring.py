"""Any tensor that a graph may hold as an entry, and the distances between such entries."""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np

from ferry_convert.checkpoint import without_bfloat16
from ferry_core.nudging import FAR, NEAR_DRAWS
from ferry_core.traces import Entry, Key

FLUSHED = float(np.finfo(np.float32).tiny)  # a kernel may take any smaller number for 0
_LARGEST_WHOLE = 2**40 - 87  # a prime, and so small that float64 adds such numbers exactly


def is_exact(dtype: np.dtype) -> bool:
    return dtype.kind in "biuOSU"


def rounding(dtype: np.dtype) -> float:
    """As a share of a number."""
    return 0.0 if is_exact(dtype) else float(ml_dtypes.finfo(dtype).eps) / 2


def entry_of(key: Key, value: np.ndarray, start: np.ndarray | None = None) -> Entry:
    """The tensor or, for a variable of floats, its change from `start`."""
    if start is not None and start.shape == value.shape and not is_exact(value.dtype):
        return Entry.of(key, _real(value) - _real(start))
    return Entry.of(key, _real(value))


def norm(value: np.ndarray) -> float:
    flat = _real(value).ravel()
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64))


def gap(one: Entry, other: Entry) -> float:
    """The Euclidean distance, over every number."""
    return float(np.linalg.norm(one.values - other.values)) if one.shape == other.shape else math.inf


class Noise:
    """How far the reference's entry moves under each draw of `nudging`, in order.

    A far pair crosses many thresholds that no rounding would. So it counts only along the candidate's own error, where
    it shows whether a threshold explains that.
    """

    def __init__(self, ours: Entry, theirs: Entry) -> None:
        self._ours, self._theirs = ours, theirs
        self._distances: list[float] = []

    def add(self, twin: Entry | None) -> None:
        ours, error = self._ours, gap(self._ours, self._theirs)
        if twin is None or twin.shape != ours.shape:
            self._distances.append(0.0)
        elif len(self._distances) < NEAR_DRAWS:
            self._distances.append(gap(ours, twin))
        elif 0 < error < math.inf:
            along = (twin.values - ours.values) @ (self._theirs.values - ours.values) / error
            self._distances.append(abs(float(along)))

    @property
    def floor(self) -> float:
        near, far = self._distances[:NEAR_DRAWS], self._distances[NEAR_DRAWS:]
        pairs = [sum(pair) / math.sqrt(FAR) for pair in zip(far[::2], far[1::2], strict=False)]
        return max([0.0, *near, *pairs])


def _real(value: np.ndarray) -> np.ndarray:
    value = without_bfloat16(np.asarray(value))
    if value.dtype.kind == "c":
        value = np.stack([value.real, value.imag], -1)
    if value.dtype.kind in "iu" and value.itemsize == 8:
        return np.fmod(value, _LARGEST_WHOLE)
    if value.dtype.kind == "f" and not np.isfinite(value).all():
        # A mask may hold infinities, and a Select may drop NaNs. Both sides must have them in the same places.
        return np.nan_to_num(value, nan=0.123, posinf=1.23, neginf=-1.23)
    return value

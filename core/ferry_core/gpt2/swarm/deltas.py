"""Weights as their distance from an anchor that both sides hold, in bfloat16.

The weights themselves must not be rounded: bfloat16 has 8 significant bits, so at a weight of 0.1 it would
erase any update below 2e-4, and a fine-tuning step is smaller than that.
"""

from __future__ import annotations

import numpy as np

_NAN = 0x7FC0


def encode(weights: np.ndarray, anchor: np.ndarray) -> np.ndarray:
    """Rounded to the nearest even. NumPy has no bfloat16, so these are its bits, as uint16."""
    change = np.asarray(weights - anchor, np.float32)
    bits = change.view(np.uint32)
    rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
    rounded[np.isnan(change)] = _NAN
    return rounded


def decode(encoded: np.ndarray, anchor: np.ndarray) -> np.ndarray:
    return anchor + (encoded.astype(np.uint32) << 16).view(np.float32)

"""The draws of `jax.random` in NumPy: Threefry-2x32 (Salmon et al. 2011), with a key of two uint32."""

from __future__ import annotations

import numpy as np

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def fold_in(key: np.ndarray, numbers: np.ndarray | int) -> np.ndarray:
    """A new key [..., 2] for each number. `jax.random.split` folds in 0, 1, 2 and so on."""
    words = np.append(key, key[0] ^ key[1] ^ _PARITY).astype(np.uint32)
    right = np.array(numbers, np.uint32, ndmin=1) + words[1]
    left = np.full_like(right, words[0])
    for turn in range(1, 6):
        for bits in _ROTATIONS[(turn - 1) % 2]:
            left = left + right
            right = left ^ (right << np.uint32(bits) | right >> np.uint32(32 - bits))
        left, right = left + words[turn % 3], right + words[(turn + 1) % 3] + np.uint32(turn)
    return np.stack([left, right], axis=-1).reshape(*np.shape(numbers), 2)


def bits(key: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.bitwise_xor.reduce(fold_in(key, np.arange(np.prod(shape)).reshape(shape)), axis=-1)


def bernoulli(key: np.ndarray, chance: float, shape: tuple[int, ...]) -> np.ndarray:
    return (bits(key, shape) >> np.uint32(9)) / 2.0**23 < np.float32(chance)


def randint(key: np.ndarray, shape: tuple[int, ...], count: int) -> np.ndarray:
    """From 0 to `count` - 1. JAX's products wrap at 32 bits, and so do these."""
    high, low = (bits(fold_in(key, half), shape) % np.uint32(count) for half in range(2))
    return (high * np.uint32((2**16 % count) ** 2 % 2**32 % count) + low) % np.uint32(count)

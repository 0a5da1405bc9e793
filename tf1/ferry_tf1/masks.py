"""Dropout masks as functions of a key and a site's name. Those of `tf.nn.dropout` would restart in every session.

The hash is that of `ferry_jax/fast/dropout.py`, in int32, since TF 1.15 cannot multiply uint32.
"""

from __future__ import annotations

import functools
import zlib
from typing import Any, NamedTuple, Sequence

import numpy as np
import tensorflow as tf
from tensorflow import bitwise

from ferry_core.compat import Protocol


class Masks(Protocol):
    def keep(self, x: tf.Tensor, rate: float, site: str) -> tf.Tensor:
        """Which elements of `x` stay."""


class OwnMasks(NamedTuple):
    """TensorFlow's own random numbers, for `--dropout_masks=tf1`."""

    key: tf.Tensor  # two int32, since a TPU takes no other seed

    def seed(self, site: str) -> tf.Tensor:
        return bitwise.bitwise_xor(self.key, [checksum(site) >> 1, 0])

    def keep(self, x: tf.Tensor, rate: float, site: str) -> tf.Tensor:
        return tf.random.stateless_uniform(tf.shape(x), self.seed(site), dtype=tf.float32) >= rate


def checksum(site: str) -> int:
    return zlib.crc32(site.encode())


def hashed_keep(key: Sequence[tf.Tensor], site: Any, index: Sequence[Any], rate: float) -> tf.Tensor:
    """JAX's mask. The terms of `index` add up to each element's place in JAX's array, and all broadcast."""
    salt = _mix(bitwise.bitwise_xor(key[0], _signed(site)))
    bits = _mix(bitwise.bitwise_xor(_mix(functools.reduce(tf.add, index, salt)), _mix(key[1] + salt)))
    # With the top bit flipped on both sides, the signed order is the unsigned one.
    return bitwise.bitwise_xor(bits, _signed(2**31)) >= int(rate * 2**32) - 2**31


def along(axis: int, count: int) -> tf.Tensor:
    """0 to `count` - 1, on an axis that is counted from the end."""
    return tf.reshape(tf.range(count), [count] + [1] * (-1 - axis))


def _mix(x: tf.Tensor) -> tf.Tensor:
    x = _fold(x, 16) * _signed(0x85EBCA6B)
    return _fold(_fold(x, 13) * _signed(0xC2B2AE35), 16)


def _fold(x: tf.Tensor, bits: int) -> tf.Tensor:
    return bitwise.bitwise_xor(x, bitwise.bitwise_and(bitwise.right_shift(x, bits), (1 << 32 - bits) - 1))


def _signed(numbers: Any) -> np.ndarray:
    return np.array(numbers, np.uint32).view(np.int32)

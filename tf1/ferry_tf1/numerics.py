"""Matrix products in a model's `dtype`, which TF 1.15 has no setting for."""

from __future__ import annotations

from typing import Any, Callable

import tensorflow as tf


def product(
    left: tf.Tensor, right: tf.Tensor, config: Any, transpose_b: bool = False, wide: bool = False
) -> tf.Tensor:
    """A product in float32 of operands rounded to `config.dtype`, as is the result unless it is to stay `wide`."""
    if config.dtype == "float32":
        return tf.matmul(left, right, transpose_b=transpose_b)
    if config.on_tpu and not wide:
        left, right = tf.cast(left, config.dtype), tf.cast(right, config.dtype)
        return tf.cast(tf.matmul(left, right, transpose_b=transpose_b), tf.float32)
    # On a CPU, TF 1.15 has no bfloat16 product and a very slow float16 one, so round and use float32.
    rounded = _rounding(_to_bfloat16 if config.dtype == "bfloat16" else _to_float16)
    result = tf.matmul(rounded(left), rounded(right), transpose_b=transpose_b)
    return result if wide else rounded(result)


def _rounding(to_nearest: Callable[[tf.Tensor], tf.Tensor]) -> Any:
    """Round a value on the way forward, and its gradient on the way back."""
    return tf.custom_gradient(lambda x: (to_nearest(x), to_nearest))


def _to_float16(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.cast(x, tf.float16), tf.float32)


def _to_bfloat16(x: tf.Tensor) -> tf.Tensor:
    """To the nearest, ties to even, as accelerators round."""
    bits = tf.bitcast(x, tf.int32)
    odd = tf.bitwise.bitwise_and(tf.bitwise.right_shift(bits, 16), 1)
    return tf.bitcast(tf.bitwise.bitwise_and(bits + 0x7FFF + odd, -0x10000), tf.float32)

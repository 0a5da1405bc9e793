"""The stateless random ops. Their bits are those of TensorFlow's CPU and GPU kernels: Philox 4x32, ten rounds.

A TPU draws from another stream, with the same distributions.
"""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ferry_graph.ops.registry import op
from ferry_graph.values import Tensor, Unsupported, ints

FLOAT32, INT64 = np.dtype(np.float32), np.dtype(np.int64)
Words = tuple[Tensor, ...]  # uint32 arrays, the least significant first

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = np.uint32(0x9E3779B9), np.uint32(0xBB67AE85)
_SEEDING_KEY = np.uint32(0x3EC8F720), np.uint32(0x02461E29)
# TensorFlow sets aside this many blocks for each output of a draw that may be rejected.
_RESERVED_BLOCKS = 64
# Blocks to draw for four truncated normals. Fewer than four of 16 normals lie within 2 once in 1e14 times.
_TRUNCATED_BLOCKS = 4


def _multiply(x: Tensor, factor: int) -> Words:
    """The low and high words of a product. It needs no 64-bit type, which a user's `jit` may lack."""
    x_low, x_high, low, high = x & 0xFFFF, x >> 16, factor & 0xFFFF, factor >> 16
    middle = x_high * low + (x_low * low >> 16)
    carry = (x_low * high + (middle & 0xFFFF)) >> 16
    return x * np.uint32(factor), x_high * high + (middle >> 16) + carry


def _philox(counter: Words, key: Words) -> Words:
    def one_round(_: Tensor, state: tuple[Words, Words]) -> tuple[Words, Words]:
        (a, b, c, d), key = state
        (low0, high0), (low1, high1) = _multiply(a, _MULTIPLIERS[0]), _multiply(c, _MULTIPLIERS[1])
        return (high1 ^ b ^ key[0], low1, high0 ^ d ^ key[1], low0), (
            key[0] + _KEY_STEPS[0],
            key[1] + _KEY_STEPS[1],
        )

    return lax.fori_loop(np.int32(0), np.int32(10), one_round, (tuple(jnp.broadcast_arrays(*counter)), key))[
        0
    ]


def _blocks(seed: Tensor, low: Tensor, high: Tensor = 0) -> Tensor:
    """The four words of each block of `seed`'s stream, whose numbers have the words `low` and `high`."""
    seed = jnp.asarray(seed)
    lows, highs = seed.astype(np.uint32), (seed >> 31 >> 1).astype(np.uint32)
    mixed = _philox((lows[0], highs[0], lows[1], highs[1]), _SEEDING_KEY)
    return jnp.stack(_philox((low, jnp.uint32(high), *mixed[2:]), mixed[:2]), -1)


def _words(seed: Tensor, count: int) -> Tensor:
    """At least `count` words from the start of the stream, in whole blocks."""
    return _blocks(seed, jnp.arange(-(-count // 4), dtype=np.uint32)).reshape(-1)


def _joined(low: Tensor, high: Tensor) -> Tensor:
    if not jax.enable_x64.value:
        raise Unsupported("its 64-bit draws need jax.enable_x64")
    return high.astype(np.uint64) << 32 | low


def _fractions(words: Tensor, dtype: np.dtype) -> Tensor:
    """Floats in [0, 1): the low bits become the mantissa of a number in [1, 2). A float64 takes two words."""
    bits = _joined(words[..., 1::2], words[..., ::2]) if dtype.itemsize == 8 else words
    unsigned = np.dtype(f"uint{8 * dtype.itemsize}")
    mantissas = (bits & ((1 << jnp.finfo(dtype).nmant) - 1)).astype(unsigned)
    return lax.bitcast_convert_type(mantissas | np.ones((), dtype).view(unsigned), dtype) - 1


def _normals(words: Tensor, dtype: np.dtype) -> Tensor:
    """Box and Muller's transform, of each pair of fractions."""
    fractions = _fractions(words, jnp.promote_types(dtype, np.float32))
    radius = jnp.sqrt(-2 * jnp.log(jnp.maximum(fractions[..., ::2], 1e-7)))
    angle = 2 * math.pi * fractions[..., 1::2]
    return jnp.stack([jnp.sin(angle) * radius, jnp.cos(angle) * radius], -1).reshape(fractions.shape)


def _shaped(values: Tensor, shape: Tensor) -> Tensor:
    return values.reshape(-1)[: math.prod(ints(shape))].reshape(ints(shape))


def _words_for(seed: Tensor, shape: Tensor, dtype: np.dtype) -> Tensor:
    return _words(seed, math.prod(ints(shape)) * max(dtype.itemsize // 4, 1))


@op("StatelessRandomUniform")
def uniform(shape: Tensor, seed: Tensor, *, dtype: np.dtype = FLOAT32) -> Tensor:
    return _shaped(_fractions(_words_for(seed, shape, dtype), dtype), shape)


@op("StatelessRandomUniformInt")
def uniform_int(shape: Tensor, seed: Tensor, low: Tensor, high: Tensor) -> Tensor:
    words = _words_for(seed, shape, low.dtype)
    bits = _joined(words[::2], words[1::2]) if low.dtype.itemsize == 8 else words
    return low + _shaped(bits % jnp.subtract(high, low).astype(bits.dtype), shape).astype(low.dtype)


@op("StatelessRandomNormal")
def normal(shape: Tensor, seed: Tensor, *, dtype: np.dtype = FLOAT32) -> Tensor:
    return _shaped(_normals(_words_for(seed, shape, dtype), dtype), shape).astype(dtype)


@op("StatelessTruncatedNormal")
def truncated_normal(shape: Tensor, seed: Tensor, *, dtype: np.dtype = FLOAT32) -> Tensor:
    """Each group of outputs is the first normals under 2 in its own stretch of the stream."""
    group = 2 if dtype.itemsize == 8 else 4
    starts = jnp.arange(-(-math.prod(ints(shape)) // group), dtype=np.uint32)[:, None]
    low, high = _multiply(starts, _RESERVED_BLOCKS * group)
    words = _blocks(seed, low + jnp.arange(_TRUNCATED_BLOCKS * 4 // group, dtype=np.uint32), high)
    normals = _normals(words.reshape(len(starts), 4 * words.shape[1]), dtype)
    kept = jnp.argsort(jnp.abs(normals) >= 2, stable=True)[:, :group]
    return _shaped(jnp.take_along_axis(normals, kept, 1), shape).astype(dtype)


@op("StatelessMultinomial")
def multinomial(logits: Tensor, count: Tensor, seed: Tensor, *, output_dtype: np.dtype = INT64) -> Tensor:
    """The CPU's draws, where it gives all rows to one thread. With more threads they depend on their number."""
    # TensorFlow sums in float64. A TPU has none, and there a draw right beside a boundary may give the next class.
    dtype = FLOAT32 if jax.default_backend() == "tpu" else jnp.result_type(float)
    shape = np.array([len(logits), *ints(count)])
    words = _words_for(seed, shape, np.dtype(np.float64))
    fractions = ((words[::2] & 0xFFFFF).astype(dtype) + words[1::2].astype(dtype) / 2.0**32) / 2.0**20
    logits = jnp.where(jnp.isfinite(logits), logits, -np.inf).astype(dtype)
    totals = jnp.cumsum(jnp.exp(logits - logits.max(1, keepdims=True)), 1)
    targets = _shaped(jnp.minimum(fractions, 1 - jnp.finfo(dtype).epsneg), shape) * totals[:, -1:]
    return jnp.sum(totals[:, None] <= targets[..., None], -1, np.int32).astype(output_dtype)

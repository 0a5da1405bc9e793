"""Fake quantization: rounding to a grid of few bits, with gradients that pass straight through it."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import lax

from ferry_graph.ops.maths import quotient
from ferry_graph.ops.registry import op
from ferry_graph.values import Tensor, Unsupported


def _grid(low: Tensor, high: Tensor, num_bits: int, narrow_range: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The ends and the step of a grid over about [low, high], moved so that 0 lies on it."""
    first, last = int(narrow_range), 2**num_bits - 1
    step = quotient(jnp.subtract(high, low), last - first)
    zero = lax.round(jnp.clip(first - low / step, first, last))
    return (first - zero) * step, (last - zero) * step, step


def _straight_through(x: Tensor, rounded: Tensor) -> Tensor:
    """`rounded`, which `jax.grad` takes for `x`."""
    return lax.stop_gradient(rounded) + (x - lax.stop_gradient(x))


@op("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quantize(
    x: Tensor, low: Tensor, high: Tensor, *, num_bits: int = 8, narrow_range: bool = False
) -> Tensor:
    is_unset = jnp.all((low == 0) & (high == 0)) & (low.ndim == 0)  # as moving extremes are, at first
    start, end, step = _grid(low, jnp.where(is_unset, 1, high), num_bits, narrow_range)
    start, end = _straight_through(low, start), _straight_through(high, end)
    clipped = jnp.where(x < start, start, jnp.where(x > end, end, x))
    rounded = jnp.floor((clipped - start) / step + 0.5) * step + start
    return jnp.where(is_unset, 0, _straight_through(clipped, rounded))


@op("FakeQuantWithMinMaxVarsGradient", "FakeQuantWithMinMaxVarsPerChannelGradient")
def fake_quantize_grad(
    dy: Tensor, x: Tensor, low: Tensor, high: Tensor, *, num_bits: int = 8, narrow_range: bool = False
) -> tuple[Tensor, ...]:
    is_unset = jnp.all((low == 0) & (high == 0)) & (low.ndim == 0)
    start, end, _ = _grid(low, high, num_bits, narrow_range)
    below, above, axes = (x < start) & ~is_unset, (x > end) & ~is_unset, tuple(range(x.ndim - low.ndim))
    return jnp.where(below | above, 0, dy), jnp.sum(dy, axes, where=below), jnp.sum(dy, axes, where=above)


@op("FakeQuantWithMinMaxArgs")
def fake_quantize_fixed(
    x: Tensor, *, min: float = -6.0, max: float = 6.0, num_bits: int = 8, narrow_range: bool = False
) -> Tensor:
    return fake_quantize(x, np.float32(min), np.float32(max), num_bits=num_bits, narrow_range=narrow_range)


@op("FakeQuantWithMinMaxArgsGradient")
def fake_quantize_fixed_grad(
    dy: Tensor,
    x: Tensor,
    *,
    min: float = -6.0,
    max: float = 6.0,
    num_bits: int = 8,
    narrow_range: bool = False,
) -> Tensor:
    return fake_quantize_grad(
        dy, x, np.float32(min), np.float32(max), num_bits=num_bits, narrow_range=narrow_range
    )[0]


@op("QuantizeAndDequantizeV2")
def quantize_and_dequantize(
    x: Tensor,
    low: Tensor,
    high: Tensor,
    *,
    signed_input: bool = True,
    num_bits: int = 8,
    range_given: bool = False,
    round_mode: str = "HALF_TO_EVEN",
    narrow_range: bool = False,
) -> Tensor:
    """The grid is centred on 0, and is the finest that reaches both ends of the range."""
    if round_mode not in ("HALF_TO_EVEN", "HALF_UP"):
        raise Unsupported(f"its round_mode is {round_mode}")
    low, high = (jnp.asarray(low), jnp.asarray(high)) if range_given else (jnp.min(x), jnp.max(x))
    last = 2 ** (num_bits - signed_input) - 1
    first = -last - (not narrow_range) if signed_input else 0
    unbounded = jnp.finfo(x.dtype).max
    scale = jnp.minimum(
        jnp.where(first * low > 0, first / low, unbounded), jnp.where(high > 0, last / high, unbounded)
    )
    scaled = jnp.clip(x * scale, first, last) if range_given else x * scale
    return _straight_through(
        x, (jnp.rint(scaled) if round_mode == "HALF_TO_EVEN" else jnp.floor(scaled + 0.5)) / scale
    )

"""Causal attention by the fastest means that the devices have. The shapes' legend is GPT-2's."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal

import jax
from flax import nnx

from ferry_jax.fast.blocked_attention import blocked_attention
from ferry_jax.fast.dropout import HashedDropout
from ferry_jax.fast.linear import Product
from ferry_jax.gpt2.model import GPT2Config
from ferry_jax.layout import Layout

Kernel = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]

_TPU_LANES = 128


def attend(
    layout: Layout,
    q_BHTD: jax.Array,
    k_BHTD: jax.Array,
    v_BHTD: jax.Array,
    config: GPT2Config,
    dropout: HashedDropout,
    rngs: nnx.Rngs | None,
) -> jax.Array:
    product, drop = Product(config.dtype, config.precision), dropout.bound(rngs)
    # A fused kernel never holds the attention weights, so it cannot drop any.
    kernel = None if drop else fused(layout.devices[0], q_BHTD.shape, product)
    if kernel is None:
        return blocked_attention(q_BHTD, k_BHTD, v_BHTD, drop, product)
    by_rows = layout.on_each_device(kernel, split=(True, True, True))
    return by_rows(*(x.astype(config.dtype) for x in (q_BHTD, k_BHTD, v_BHTD)))


def fused(device: jax.Device, shape_BHTD: tuple[int, ...], product: Product) -> Kernel | None:
    """The device's kernel, if it has one for these shapes. None of them offers the highest precision."""
    *_, length, head_width = shape_BHTD
    if product.precision not in (None, "default"):
        return None
    if device.platform == "tpu":
        # Splash Attention is written for v4 and later.
        suits = device.device_kind not in ("TPU v2", "TPU v3") and product.dtype != "float16"
        return splash if suits and length % _TPU_LANES == 0 and head_width % 64 == 0 else None
    if device.platform == "gpu" and "NVIDIA" in device.device_kind:
        suits = float(device.compute_capability) >= 8 and product.dtype in ("bfloat16", "float16")
        return cudnn if suits and length % 2 == 0 and head_width % 8 == 0 and head_width <= 128 else None
    return None


def splash(q_BHTD: jax.Array, k_BHTD: jax.Array, v_BHTD: jax.Array, interpret: bool = False) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention

    _, heads, length, head_width = q_BHTD.shape
    block = math.gcd(length, 512)
    names = ("block_q", "block_kv", "block_kv_compute", "block_q_dkv", "block_kv_dkv", "block_kv_dkv_compute")
    sizes: dict[str, Any] = dict.fromkeys(names, block)
    kernel = splash_attention.make_splash_mha_single_device(
        splash_attention.MultiHeadMask([splash_attention.CausalMask((length, length))] * heads),
        block_sizes=splash_attention.BlockSizes(**sizes, use_fused_bwd_kernel=True),
        interpret=interpret,
    )
    return jax.vmap(kernel)(q_BHTD / math.sqrt(head_width), k_BHTD, v_BHTD)


def cudnn(
    q_BHTD: jax.Array, k_BHTD: jax.Array, v_BHTD: jax.Array, implementation: Literal["cudnn", "xla"] = "cudnn"
) -> jax.Array:
    q_BTHD, k_BTHD, v_BTHD = (x.swapaxes(1, 2) for x in (q_BHTD, k_BHTD, v_BHTD))
    y_BTHD = jax.nn.dot_product_attention(
        q_BTHD, k_BTHD, v_BTHD, is_causal=True, implementation=implementation
    )
    return y_BTHD.swapaxes(1, 2)

"""Causal attention for devices without a fused kernel. The shapes' legend is GPT-2's; G is B x H.

A block of queries needs only the keys up to its end, which skips most of the masked half. Its weights are
held keys first, so that neither they nor their gradient is ever transposed: see `linear.py`.
"""

from __future__ import annotations

import functools
import math

import jax
import jax.numpy as jnp

from ferry_jax.fast.dropout import Site
from ferry_jax.fast.linear import Product, barrier

MIN_BLOCK, MAX_BLOCKS = 256, 4  # more blocks skip more work, and take longer to compile


def blocked_attention(
    q_BHTD: jax.Array, k_BHTD: jax.Array, v_BHTD: jax.Array, drop: Site | None, product: Product
) -> jax.Array:
    *_, length, head_width = q_BHTD.shape
    scaled_BHTD = q_BHTD / math.sqrt(head_width)
    q_GTD, k_GTD, v_GTD = (x.reshape(-1, length, head_width) for x in (scaled_BHTD, k_BHTD, v_BHTD))
    size = max(MIN_BLOCK, -(-length // MAX_BLOCKS))
    blocks = [
        _block(q_GTD[:, end - size : end], k_GTD[:, :end], v_GTD[:, :end], drop, product)
        for end in range(size, length + size, size)
    ]
    return jnp.concatenate(blocks, axis=1).reshape(q_BHTD.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _block(
    q_GTD: jax.Array, k_GSD: jax.Array, v_GSD: jax.Array, drop: Site | None, product: Product
) -> jax.Array:
    """The queries stand at the last T of the S positions."""
    return _forward(q_GTD, k_GSD, v_GSD, drop, product)[0]


def _forward(
    q_GTD: jax.Array, k_GSD: jax.Array, v_GSD: jax.Array, drop: Site | None, product: Product
) -> tuple[jax.Array, tuple]:
    positions_S = jnp.arange(k_GSD.shape[1])
    visible_ST = positions_S[:, None] <= positions_S[-q_GTD.shape[1] :]
    scores_GST = product("gsd,gtd->gst", k_GSD, q_GTD, wide=True)
    weights_GST = jax.nn.softmax(jnp.where(visible_ST, scores_GST, -jnp.inf), axis=1)
    y_GTD = _sum_over_keys(_dropped(weights_GST, drop), v_GSD, product)
    return y_GTD, (q_GTD, k_GSD, v_GSD, drop, weights_GST, y_GTD)


def _backward(product: Product, kept: tuple, dy_GTD: jax.Array) -> tuple[jax.Array | None, ...]:
    q_GTD, k_GSD, v_GSD, drop, weights_GST, y_GTD = kept
    dweights_GST = _dropped(product("gsd,gtd->gst", v_GSD, dy_GTD, wide=True), drop)
    # The softmax takes away the weighted mean of `dweights`, which is also the far shorter sum y . dy.
    dscores_GST = weights_GST * (dweights_GST - (y_GTD * dy_GTD).sum(axis=-1)[:, None])
    return (
        _sum_over_keys(dscores_GST, k_GSD, product),
        product("gst,gtd->gsd", dscores_GST, q_GTD, wide=True),
        product("gst,gtd->gsd", _dropped(weights_GST, drop), dy_GTD, wide=True),
        None,
    )


def _dropped(x_GST: jax.Array, drop: Site | None) -> jax.Array:
    return drop(x_GST) if drop else x_GST


def _sum_over_keys(weights_GST: jax.Array, x_GSD: jax.Array, product: Product) -> jax.Array:
    return barrier(product("gds,gst->gdt", barrier(x_GSD.mT), weights_GST, wide=True)).mT


_block.defvjp(_forward, _backward)

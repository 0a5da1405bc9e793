"""The output projection and the loss in one, so that a whole batch's logits never exist.

They would be the largest array of a step: 200 MB for each 1,024 tokens. N is tokens, C those of a chunk.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp

from ferry_jax.fast.linear import Product, barrier

CHUNK = 2048  # tokens; each further chunk costs one more pass over the embedding's gradient


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def summed_cross_entropy(
    x_NE: jax.Array, labels_N: jax.Array, wte_VE: jax.Array, product: Product
) -> jax.Array:
    """Of the logits `x_NE @ wte_VE.T`. A label of -1 adds nothing."""
    return _with_gradients(x_NE, labels_N, wte_VE, product)[0]


def _with_gradients(
    x_NE: jax.Array, labels_N: jax.Array, wte_VE: jax.Array, product: Product
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """The loss is a scalar, so its gradients can be had while each chunk's logits are at hand."""
    tokens = len(labels_N)
    if tokens <= CHUNK:
        loss, dx_NE, dwte_VE = _of_chunk(x_NE, labels_N, wte_VE, product)
        return loss, (dx_NE, dwte_VE)

    def add_chunk(dwte_VE: jax.Array, chunk: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, Any]:
        loss, dx_CE, more_VE = _of_chunk(*chunk, wte_VE, product)
        return dwte_VE + more_VE, (loss, dx_CE)

    count = -(-tokens // CHUNK)
    filler = -tokens % count
    chunks = (
        jnp.pad(x_NE, [(0, filler), (0, 0)]).reshape(count, -1, x_NE.shape[1]),
        jnp.pad(labels_N, (0, filler), constant_values=-1).reshape(count, -1),
    )
    dwte_VE, by_chunk = jax.lax.scan(add_chunk, jnp.zeros_like(wte_VE), chunks)
    losses, dx = by_chunk
    return losses.sum(), (dx.reshape(-1, x_NE.shape[1])[:tokens], dwte_VE)


def _of_chunk(
    x_CE: jax.Array, labels_C: jax.Array, wte_VE: jax.Array, product: Product
) -> tuple[jax.Array, jax.Array, jax.Array]:
    # With the vocabulary first, neither gradient needs the logits transposed.
    logits_VC = product("ve,ce->vc", wte_VE, x_CE, wide=True)
    counts_C = labels_C >= 0
    top_C = logits_VC.max(axis=0)
    odds_VC = jnp.exp(logits_VC - top_C)
    total_C = odds_VC.sum(axis=0)
    labelled_C = jnp.take_along_axis(logits_VC, labels_C[None], axis=0)[0]
    loss = jnp.where(counts_C, jnp.log(total_C) + (top_C - labelled_C), 0).sum()
    is_label_VC = jnp.arange(len(wte_VE))[:, None] == labels_C
    dlogits_VC = odds_VC * (counts_C / total_C) - is_label_VC
    dx_CE = barrier(product("ev,vc->ec", barrier(wte_VE.T), dlogits_VC, wide=True)).T
    dwte_VE = product("vc,ce->ve", dlogits_VC, x_CE, wide=True)
    return loss, dx_CE, dwte_VE


def _backward(
    product: Product, gradients: tuple[jax.Array, jax.Array], scale: jax.Array
) -> tuple[jax.Array, None, jax.Array]:
    return scale * gradients[0], None, scale * gradients[1]


summed_cross_entropy.defvjp(_with_gradients, _backward)

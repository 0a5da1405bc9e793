"""GPT-2 from stock Flax NNX layers. This file needs only JAX and Flax, so it can be copied and changed.

Shapes are in the names: B rows, T tokens, S tokens attended to, E width, H heads, D head width, V vocabulary.
Its TF1 twin is `ferry_tf1/gpt2/model.py`.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

MASKED = -1e10

Cache = tuple[nnx.Cache, nnx.Cache]  # one block's keys and values so far, each [B, H, S, D]


@dataclass(frozen=True)
class GPT2Config:
    """The defaults are those of OpenAI's 124M."""

    n_vocab: int = 50257
    n_ctx: int = 1024
    n_embd: int = 768
    n_head: int = 12
    n_layer: int = 12
    embd_dropout: float = 0.0
    attn_dropout: float = 0.0
    res_dropout: float = 0.0
    layer_norm_epsilon: float = 1e-5
    gelu: str = "tanh"  # or erf
    dtype: Any = "float32"  # of the operands of matrix products; all else is float32
    precision: str | None = None  # of float32 products: on a TPU, all but "highest" make bfloat16 passes


def linear(inputs: int, outputs: int, config: GPT2Config, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(
        inputs,
        outputs,
        kernel_init=nnx.initializers.normal(0.02),
        dtype=config.dtype,
        promote_dtype=_round_operands,
        precision=config.precision,
        rngs=rngs,
    )


def _round_operands(args: Any, /, *, dtype: Any = None, inexact: bool = True) -> Any:
    """Flax would round the bias too, and with it the layer's output."""
    x, kernel, bias = args
    return x.astype(dtype), kernel.astype(dtype), bias


def norm(config: GPT2Config, rngs: nnx.Rngs) -> nnx.LayerNorm:
    # The fast variance, E[x^2] - E[x]^2, is lost in rounding on rows with a large mean.
    return nnx.LayerNorm(config.n_embd, epsilon=config.layer_norm_epsilon, use_fast_variance=False, rngs=rngs)


def drop(dropout: nnx.Dropout, x: jax.Array, rngs: nnx.Rngs | None) -> jax.Array:
    return x if rngs is None else dropout(x, rngs=rngs)


def product(
    spec: str, left: jax.Array, right: jax.Array, config: GPT2Config, result: Any = None
) -> jax.Array:
    left, right = left.astype(config.dtype), right.astype(config.dtype)
    return jnp.einsum(spec, left, right, precision=config.precision, preferred_element_type=result)


def attend(
    q_BHTD: jax.Array,
    k_BHSD: jax.Array,
    v_BHSD: jax.Array,
    config: GPT2Config,
    dropout: nnx.Dropout,
    rngs: nnx.Rngs | None,
    first: int | jax.Array = 0,
) -> jax.Array:
    """Query t stands at position `first + t`, and sees the keys up to there."""
    scores_BHTS = product("bhtd,bhsd->bhts", q_BHTD, k_BHSD, config, jnp.float32) / math.sqrt(q_BHTD.shape[3])
    visible_TS = jnp.arange(k_BHSD.shape[2]) <= first + jnp.arange(q_BHTD.shape[2])[:, None]
    weights_BHTS = jax.nn.softmax(jnp.where(visible_TS, scores_BHTS, MASKED))
    return product("bhts,bhsd->bhtd", drop(dropout, weights_BHTS, rngs), v_BHSD, config)


class Attention(nnx.Module):
    def __init__(self, config: GPT2Config, rngs: nnx.Rngs) -> None:
        self.config, self.attend = config, attend  # a trainer may set a faster one for whole windows
        self.c_attn = linear(config.n_embd, 3 * config.n_embd, config, rngs)
        self.c_proj = linear(config.n_embd, config.n_embd, config, rngs)
        self.attn_dropout = nnx.Dropout(config.attn_dropout)
        self.dropout = nnx.Dropout(config.res_dropout)

    def __call__(self, x_BTE: jax.Array, rngs: nnx.Rngs | None, cache: Cache | None, first: Any) -> jax.Array:
        return drop(self.dropout, self.c_proj(self.heads(self.c_attn(x_BTE), rngs, cache, first)), rngs)

    def heads(self, qkv: jax.Array, rngs: nnx.Rngs | None, cache: Cache | None, first: Any) -> jax.Array:
        # Thirds first, heads second. The other order also runs, and is a different model.
        q_BHTD, k_BHTD, v_BHTD = (
            third.reshape(*qkv.shape[:2], self.config.n_head, -1).swapaxes(1, 2)
            for third in jnp.split(qkv, 3, axis=-1)
        )
        if cache is None:
            y_BHTD = self.attend(q_BHTD, k_BHTD, v_BHTD, self.config, self.attn_dropout, rngs)
        else:
            for held, new in zip(cache, (k_BHTD, v_BHTD), strict=True):
                held[...] = jax.lax.dynamic_update_slice_in_dim(held[...], new.astype(held.dtype), first, 2)
            y_BHTD = attend(q_BHTD, cache[0][...], cache[1][...], self.config, self.attn_dropout, rngs, first)
        return y_BHTD.swapaxes(1, 2).reshape(*qkv.shape[:2], -1)


class MLP(nnx.Module):
    def __init__(self, config: GPT2Config, rngs: nnx.Rngs) -> None:
        self.config = config
        self.c_fc = linear(config.n_embd, 4 * config.n_embd, config, rngs)
        self.c_proj = linear(4 * config.n_embd, config.n_embd, config, rngs)
        self.dropout = nnx.Dropout(config.res_dropout)

    def __call__(self, x_BTE: jax.Array, rngs: nnx.Rngs | None) -> jax.Array:
        return drop(self.dropout, self.c_proj(self.gelu(self.c_fc(x_BTE))), rngs)

    def gelu(self, x: jax.Array) -> jax.Array:
        return jax.nn.gelu(x, approximate={"tanh": True, "erf": False}[self.config.gelu])


class Block(nnx.Module):
    def __init__(self, config: GPT2Config, rngs: nnx.Rngs) -> None:
        self.ln_1, self.attn = norm(config, rngs), Attention(config, rngs)
        self.ln_2, self.mlp = norm(config, rngs), MLP(config, rngs)

    def __call__(
        self, x_BTE: jax.Array, rngs: nnx.Rngs | None = None, cache: Cache | None = None, first: Any = 0
    ) -> jax.Array:
        x_BTE += self.attn(self.ln_1(x_BTE), rngs, cache, first)
        return x_BTE + self.mlp(self.ln_2(x_BTE), rngs)


class GPT2(nnx.Module):
    def __init__(self, config: GPT2Config, *, rngs: nnx.Rngs) -> None:
        self.config, normal = config, nnx.initializers.normal
        self.wpe = nnx.Embed(config.n_ctx, config.n_embd, embedding_init=normal(0.01), rngs=rngs)
        self.wte = nnx.Embed(config.n_vocab, config.n_embd, embedding_init=normal(0.02), rngs=rngs)
        self.dropout = nnx.Dropout(config.embd_dropout)
        self.h = nnx.List(Block(config, rngs) for _ in range(config.n_layer))
        self.ln_f = norm(config, rngs)
        self.call_block = operator.call  # a trainer may set one that shards or recomputes

    def __call__(
        self, tokens_BT: Any, rngs: nnx.Rngs | None = None, cache: list[Cache] | None = None, first: Any = 0
    ) -> jax.Array:
        """Logits [B, T, V]. `rngs` turns dropout on. With a `cache`, the tokens follow the `first` in it."""
        return self.logits(self.hidden(tokens_BT, rngs, cache, first))

    def hidden(
        self, tokens_BT: Any, rngs: nnx.Rngs | None = None, cache: list[Cache] | None = None, first: Any = 0
    ) -> jax.Array:
        x_BTE = drop(self.dropout, self.embeddings(jnp.asarray(tokens_BT), first), rngs)
        for index, block in enumerate(self.h):
            x_BTE = self.call_block(block, x_BTE, rngs, cache[index] if cache else None, first)
        return self.ln_f(x_BTE)

    def embeddings(self, tokens_BT: jax.Array, first: Any) -> jax.Array:
        positions_SE, start = self.wpe.embedding[...], first if isinstance(first, int) else 0
        if tokens_BT.ndim != 2 or start + tokens_BT.shape[1] > len(positions_SE):
            raise ValueError(
                f"tokens must be [rows, up to {len(positions_SE) - start}], not {tokens_BT.shape}"
            )
        return self.wte(tokens_BT) + jax.lax.dynamic_slice_in_dim(positions_SE, first, tokens_BT.shape[1])

    def logits(self, x_BTE: jax.Array) -> jax.Array:
        # Not `wte.attend`, which rounds: GPT-2's logits lie near -100, where bfloat16 moves in steps of 0.5.
        return product("bte,ve->btv", x_BTE, self.wte.embedding[...], self.config, jnp.float32)

    def new_cache(self, rows: int, length: int) -> list[Cache]:
        """Room for the keys and values of `length` tokens. A call fills it in place."""
        shape = (rows, self.config.n_head, length, self.config.n_embd // self.config.n_head)
        dtype = self.config.dtype
        return [(nnx.Cache(jnp.zeros(shape, dtype)), nnx.Cache(jnp.zeros(shape, dtype))) for _ in self.h]

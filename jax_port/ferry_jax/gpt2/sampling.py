"""Generate text with a cache of keys and values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from ferry_core.gpt2.member import Sampling, random_keys
from ferry_jax import weights
from ferry_jax.gpt2.model import GPT2, MASKED, Cache

BUCKET = 64  # prompts and caches are padded to multiples of this, to bound the number of compilations


def filter_logits(logits_BV: jax.Array, sampling: Sampling) -> jax.Array:
    """Mask all but the top tokens. Those tied with the last one stay, as does the one that crosses `top_p`."""
    if sampling.top_p:
        sorted_BV = jnp.sort(logits_BV, descending=True)
        chances_BV = jax.nn.softmax(sorted_BV)
        above_BV = jnp.cumsum(chances_BV, axis=-1) - chances_BV
        lowest_B1 = jnp.where(above_BV < sampling.top_p, sorted_BV, jnp.inf).min(axis=-1, keepdims=True)
    elif sampling.top_k:
        top_BK, _ = jax.lax.top_k(logits_BV, min(sampling.top_k, logits_BV.shape[-1]))
        lowest_B1 = top_BK.min(axis=-1, keepdims=True)
    else:
        return logits_BV
    return jnp.where(logits_BV < lowest_B1, MASKED, logits_BV)


def choose(logits_BV: jax.Array, sampling: Sampling, key: jax.Array) -> jax.Array:
    if sampling.temperature == 0:
        return logits_BV.argmax(axis=-1)
    key = jax.random.wrap_key_data(key, impl="threefry2x32")
    return jax.random.categorical(key, filter_logits(logits_BV / sampling.temperature, sampling))


class Generator:
    def __init__(self, model: GPT2) -> None:
        def next_tokens(
            sampling: Sampling,
            named: Mapping,
            cache: list[Cache],
            tokens_BT: jax.Array,
            first: int,
            real: int,
            key: jax.Array,
        ) -> tuple[jax.Array, list[Cache]]:
            """Of the tokens, the first `real` count. The padding's place in the cache is written over later."""
            filled = weights.fill(model, weights.GPT2, named)
            x_BTE = filled.hidden(tokens_BT, cache=cache, first=first)
            logits_BV = filled.logits(jax.lax.dynamic_slice_in_dim(x_BTE, real - 1, 1, axis=1))[:, 0]
            return choose(logits_BV, sampling, key)[:, None], cache

        self._model = model
        self._next_tokens = jax.jit(next_tokens, static_argnames="sampling", donate_argnames="cache")

    def generate(
        self, named: Mapping, prompts_BT: np.ndarray, length: int, sampling: Sampling, seed: int
    ) -> Iterator[np.ndarray]:
        def bucket(count: int) -> int:
            return min(count + -count % BUCKET, self._model.config.n_ctx)

        first, (rows, real) = 0, prompts_BT.shape
        cache = self._model.new_cache(rows, bucket(real + length))
        tokens = np.pad(prompts_BT, [(0, 0), (0, 0 if real == 1 else bucket(real) - real)]).astype(np.int32)
        for key in random_keys(length, seed):
            before = tokens
            tokens, cache = self._next_tokens(sampling, named, cache, tokens, first, real, key)
            if first:  # one behind, so that the devices stay busy while the caller prints
                yield np.asarray(before)[:, 0]
            first, real = first + real, 1
        if length:
            yield np.asarray(tokens)[:, 0]

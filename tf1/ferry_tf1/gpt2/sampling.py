"""Generate text with a cache of keys and values."""

from __future__ import annotations

from typing import Any, Callable, Iterator

import numpy as np
import tensorflow as tf

from ferry_core.gpt2.member import Sampling, random_keys
from ferry_tf1.gpt2 import model
from ferry_tf1.gpt2.model import MASKED, GPT2Config


def filter_logits(logits_BV: tf.Tensor, sampling: Sampling) -> tf.Tensor:
    """Mask all but the top tokens. Those tied with the last one stay, as does the one that crosses `top_p`."""
    if sampling.top_p:
        sorted_BV = tf.sort(logits_BV, direction="DESCENDING")
        above_BV = tf.cumsum(tf.nn.softmax(sorted_BV), axis=-1, exclusive=True)
        lowest_B1 = tf.reduce_min(
            tf.where_v2(above_BV < sampling.top_p, sorted_BV, np.inf), axis=-1, keepdims=True
        )
    elif sampling.top_k:
        lowest_B1 = tf.math.top_k(logits_BV, min(sampling.top_k, logits_BV.shape[-1].value)).values[:, -1:]
    else:
        return logits_BV
    return tf.where_v2(logits_BV < lowest_B1, MASKED, logits_BV)


def choose(logits_BV: tf.Tensor, sampling: Sampling, key: tf.Tensor) -> tf.Tensor:
    if sampling.temperature == 0:
        return tf.argmax(logits_BV, axis=-1, output_type=tf.int32)
    filtered_BV = filter_logits(logits_BV / sampling.temperature, sampling)
    return tf.random.stateless_categorical(filtered_BV, 1, key, tf.int32)[:, 0]


class Generator:
    def __init__(self, config: GPT2Config, sampling: Sampling) -> None:
        self._tokens_BT = tf.placeholder(tf.int32, [None, None], "tokens")
        self._key = tf.placeholder(tf.int32, [2], "key")
        cache = model.new_cache(config, tf.shape(self._tokens_BT)[0])
        self._clear_cache = tf.variables_initializer(tf.nest.flatten(cache))
        x_BTE = model.hidden(self._tokens_BT, config, cache=cache)
        self._next_B = choose(model.logits(x_BTE[:, -1:], config)[:, 0], sampling, self._key)

    def generate(
        self, run: Callable[..., Any], prompts_BT: np.ndarray, length: int, seed: int
    ) -> Iterator[np.ndarray]:
        tokens_BT = prompts_BT
        run(self._clear_cache, {self._tokens_BT: tokens_BT})
        for key in random_keys(length, seed).view(np.int32):
            next_B = run(self._next_B, {self._tokens_BT: tokens_BT, self._key: key})
            yield next_B
            tokens_BT = next_B[:, None]

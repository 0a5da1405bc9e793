"""GPT-2 as functions under `tf.variable_scope`. The scopes are the names in its checkpoints.

Shapes are in the names: B rows, T tokens, S tokens attended to, E width, H heads, D head width, V vocabulary.
N is B x T: between the layers, states are matrices, on which TF's kernels are fastest.
The Flax twin is `ferry_jax/gpt2/model.py`.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, Callable, Optional, Sequence

import tensorflow as tf

from ferry_core.gpt2.hparams import Hparams
from ferry_tf1.masks import Masks
from ferry_tf1.numerics import product
from ferry_tf1.scopes import drop, sow

MASKED = -1e10

Cache = Sequence[tf.Variable]  # one block's keys and values so far, each [B, H, S, D]
Key = Optional[Masks]  # given to a function, it turns dropout on


@dataclass(frozen=True)
class GPT2Config(Hparams):
    embd_dropout: float = 0.0
    attn_dropout: float = 0.0
    res_dropout: float = 0.0
    layer_norm_epsilon: float = 1e-5
    dtype: str = "float32"  # of the operands of matrix products; all else is float32
    on_tpu: bool = False


def size(x: tf.Tensor, axis: int) -> Any:
    """A number where the graph knows it, and else a tensor."""
    return x.shape[axis].value or tf.shape(x)[axis]


def linear(x_NI: tf.Tensor, scope: str, outputs: int, config: GPT2Config) -> tf.Tensor:
    with tf.variable_scope(scope):
        inputs = x_NI.shape[1]
        w = tf.get_variable("w", [1, inputs, outputs], initializer=tf.random_normal_initializer(stddev=0.02))
        b = tf.get_variable("b", [outputs], initializer=tf.zeros_initializer())
        return sow(tf.nn.bias_add(product(x_NI, tf.squeeze(w, axis=0), config), b))


def norm(x_NE: tf.Tensor, scope: str, config: GPT2Config) -> tf.Tensor:
    with tf.variable_scope(scope):
        g = tf.get_variable("g", [config.n_embd], initializer=tf.ones_initializer())
        b = tf.get_variable("b", [config.n_embd], initializer=tf.zeros_initializer())
        centred_NE = x_NE - tf.reduce_mean(x_NE, axis=-1, keepdims=True)
        variance_N1 = tf.reduce_mean(tf.square(centred_NE), axis=-1, keepdims=True)
        return sow(centred_NE * tf.rsqrt(variance_N1 + config.layer_norm_epsilon) * g + b)


def attend(
    q_BHTD: tf.Tensor, k_BHSD: tf.Tensor, v_BHSD: tf.Tensor, config: GPT2Config, key: Key
) -> tf.Tensor:
    """The queries stand at the last T of the S positions, and each sees the keys up to its own."""
    queries, keys, head_width = size(q_BHTD, 2), size(k_BHSD, 2), size(q_BHTD, 3)
    scores_BHTS = product(q_BHTD, k_BHSD, config, transpose_b=True, wide=True) / math.sqrt(head_width)
    hidden_TS = tf.range(keys) > tf.range(keys - queries, keys)[:, None]
    weights_BHTS = tf.nn.softmax(scores_BHTS + MASKED * tf.cast(hidden_TS, tf.float32))
    return product(drop(weights_BHTS, config.attn_dropout, key), v_BHSD, config)


def attn(x_NE: tf.Tensor, rows: Any, config: GPT2Config, key: Key, cache: Cache | None) -> tf.Tensor:
    with tf.variable_scope("attn"):
        y_NE = heads(linear(x_NE, "c_attn", 3 * config.n_embd, config), rows, config, key, cache)
        return drop(linear(y_NE, "c_proj", config.n_embd, config), config.res_dropout, key, "c_proj")


def heads(qkv: tf.Tensor, rows: Any, config: GPT2Config, key: Key, cache: Cache | None) -> tf.Tensor:
    # Thirds first, heads second. The other order also runs, and is a different model.
    shape_BTHD = [rows, -1, config.n_head, config.n_embd // config.n_head]
    q_BHTD, k_BHSD, v_BHSD = (
        tf.transpose(tf.reshape(third, shape_BTHD), [0, 2, 1, 3]) for third in tf.split(qkv, 3, axis=-1)
    )
    if cache is not None:
        k_BHSD, v_BHSD = (
            tf.identity(held.assign(tf.concat([held, new], axis=2)))
            for held, new in zip(cache, (k_BHSD, v_BHSD))
        )
    y_BTHD = tf.transpose(attend(q_BHTD, k_BHSD, v_BHSD, config, key), [0, 2, 1, 3])
    return sow(tf.reshape(y_BTHD, [-1, config.n_embd]), "heads")


def mlp(x_NE: tf.Tensor, config: GPT2Config, key: Key) -> tf.Tensor:
    with tf.variable_scope("mlp"):
        wide = gelu(linear(x_NE, "c_fc", 4 * config.n_embd, config))
        return drop(linear(wide, "c_proj", config.n_embd, config), config.res_dropout, key, "c_proj")


def gelu(x: tf.Tensor) -> tf.Tensor:
    return sow(0.5 * x * (1 + tf.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))), "gelu")


def block(
    x_NE: tf.Tensor, rows: Any, scope: str, config: GPT2Config, key: Key, cache: Cache | None
) -> tf.Tensor:
    with tf.variable_scope(scope):
        x_NE += attn(norm(x_NE, "ln_1", config), rows, config, key, cache)
        return sow(x_NE + mlp(norm(x_NE, "ln_2", config), config, key))


def model(
    tokens_BT: tf.Tensor, config: GPT2Config, key: Key = None, cache: list[Cache] | None = None
) -> tf.Tensor:
    """Logits [B, T, V]. With a `cache`, the tokens follow those in it."""
    return logits(hidden(tokens_BT, config, key, cache), config)


def hidden(
    tokens_BT: tf.Tensor,
    config: GPT2Config,
    key: Key = None,
    cache: list[Cache] | None = None,
    call_block: Callable[..., tf.Tensor] = lambda block, x_NE: block(x_NE),  # a trainer's may recompute
) -> tf.Tensor:
    with tf.variable_scope("model"):
        rows, first = size(tokens_BT, 0), size(cache[0][0].read_value(), 2) if cache else 0
        x_NE = drop(embeddings(tokens_BT, config, first), config.embd_dropout, key, "embeddings")
        for index in range(config.n_layer):
            held = cache[index] if cache else None
            this = functools.partial(block, rows=rows, scope=f"h{index}", config=config, key=key, cache=held)
            x_NE = call_block(this, x_NE)
        return tf.reshape(norm(x_NE, "ln_f", config), [rows, size(tokens_BT, 1), config.n_embd])


def embeddings(tokens_BT: tf.Tensor, config: GPT2Config, first: Any) -> tf.Tensor:
    normal = tf.random_normal_initializer
    wpe = tf.get_variable("wpe", [config.n_ctx, config.n_embd], initializer=normal(stddev=0.01))
    wte = tf.get_variable("wte", [config.n_vocab, config.n_embd], initializer=normal(stddev=0.02))
    # Through a reshape, the lookup's gradient is dense. Left sparse, it would make the logits' sparse too.
    words_BTE = tf.gather(tf.reshape(wte, wte.shape), tokens_BT)
    x_BTE = words_BTE + wpe[first : first + size(tokens_BT, 1)]
    return sow(tf.reshape(x_BTE, [-1, config.n_embd]), "embeddings")


def logits(x_BTE: tf.Tensor, config: GPT2Config) -> tf.Tensor:
    with tf.variable_scope("model", reuse=True):
        wte = tf.get_variable("wte")
    # Wide, because GPT-2's logits lie near -100, where bfloat16 moves in steps of 0.5.
    flat = product(tf.reshape(x_BTE, [-1, config.n_embd]), wte, config, transpose_b=True, wide=True)
    return tf.reshape(flat, [size(x_BTE, 0), size(x_BTE, 1), config.n_vocab])


def new_cache(config: GPT2Config, rows: tf.Tensor) -> list[Cache]:
    """Variables that stay on the target, and grow with each call. Their initializers empty them."""
    shape = [None, config.n_head, None, config.n_embd // config.n_head]
    empty = tf.zeros([rows, shape[1], 0, shape[3]])
    return [
        [tf.Variable(empty, trainable=False, shape=shape, use_resource=True) for _ in "kv"]
        for _ in range(config.n_layer)
    ]

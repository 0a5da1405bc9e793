"""BERT and the tutorial's head, as functions under `tf.variable_scope`. The scopes are the names in its checkpoints.

Shapes are in the names: B rows, T tokens, S tokens attended to, E width, H heads, D head width. N is B x T: as
in Google's code, states stay matrices, since a TPU pays for a reshape. The Flax twin is `ferry_jax/swag/model.py`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Optional

import tensorflow as tf

from ferry_core.swag.config import BertConfig
from ferry_tf1.masks import Masks
from ferry_tf1.numerics import product
from ferry_tf1.scopes import drop, sow

MASKED = -10000.0

Key = Optional[Masks]  # given to a function, it turns dropout on


@dataclass(frozen=True)
class BERTConfig(BertConfig):
    layer_norm_epsilon: float = 1e-12
    gelu: str = "erf"  # or tanh
    dtype: str = "float32"  # of the operands of matrix products; all else is float32
    on_tpu: bool = False


def matrix(name: str, rows: int, columns: int, deviation: float) -> tf.Tensor:
    return tf.get_variable(
        name, [rows, columns], initializer=tf.truncated_normal_initializer(stddev=deviation)
    )


def linear(x: tf.Tensor, scope: str, outputs: int, config: BERTConfig) -> tf.Tensor:
    with tf.variable_scope(scope):
        kernel = matrix("kernel", x.shape[-1], outputs, config.initializer_range)
        bias = tf.get_variable("bias", [outputs], initializer=tf.zeros_initializer())
        return sow(tf.nn.bias_add(product(x, kernel, config), bias))


def norm(x_NE: tf.Tensor, config: BERTConfig) -> tf.Tensor:
    with tf.variable_scope("LayerNorm"):
        beta = tf.get_variable("beta", [config.hidden_size], initializer=tf.zeros_initializer())
        gamma = tf.get_variable("gamma", [config.hidden_size], initializer=tf.ones_initializer())
        centred_NE = x_NE - tf.reduce_mean(x_NE, axis=-1, keepdims=True)
        variance_N1 = tf.reduce_mean(tf.square(centred_NE), axis=-1, keepdims=True)
        return sow(centred_NE * tf.rsqrt(variance_N1 + config.layer_norm_epsilon) * gamma + beta)


def activation(x: tf.Tensor, config: BERTConfig) -> tf.Tensor:
    if config.hidden_act != "gelu":
        return {"relu": tf.nn.relu, "tanh": tf.tanh, "linear": tf.identity}[config.hidden_act](x)
    if config.gelu == "erf":
        return 0.5 * x * (1 + tf.math.erf(x / math.sqrt(2)))
    return 0.5 * x * (1 + tf.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def attend(
    mask_BS: tf.Tensor, q_NE: tf.Tensor, k_NE: tf.Tensor, v_NE: tf.Tensor, config: BERTConfig, key: Key
) -> tf.Tensor:
    q_BHTD, k_BHSD, v_BHSD = (
        tf.transpose(tf.reshape(x, [*mask_BS.shape, config.num_attention_heads, -1]), [0, 2, 1, 3])
        for x in (q_NE, k_NE, v_NE)
    )
    scores_BHTS = product(q_BHTD, k_BHSD, config, transpose_b=True)
    scores_BHTS *= 1 / math.sqrt(int(q_BHTD.shape[-1]))
    # Not (1 - mask) * MASKED, which XLA multiplies out, at the cost of three digits of every score.
    weights_BHTS = tf.nn.softmax(scores_BHTS + tf.where_v2(mask_BS > 0, 0.0, MASKED)[:, None, None, :])
    y_BHTD = product(drop(weights_BHTS, config.attention_probs_dropout_prob, key), v_BHSD, config)
    return tf.reshape(tf.transpose(y_BHTD, [0, 2, 1, 3]), q_NE.shape)


def embeddings(ids_BT: tf.Tensor, segments_BT: tf.Tensor, config: BERTConfig, key: Key) -> tf.Tensor:
    def table(kind: str, rows: int) -> tf.Tensor:
        return matrix(f"{kind}_embeddings", rows, config.hidden_size, config.initializer_range)

    def look_up(table: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        if config.on_tpu:  # where a product beats a gather, and its gradient a scatter
            return tf.matmul(tf.one_hot(tf.reshape(ids, [-1]), table.shape[0]), table)
        return tf.gather(table, tf.reshape(ids, [-1]))

    with tf.variable_scope("embeddings"):
        x_NE = look_up(table("word", config.vocab_size), ids_BT)
        x_NE += look_up(table("token_type", config.type_vocab_size), segments_BT)
        positions_TE = table("position", config.max_position_embeddings)[: ids_BT.shape[1]]
        x_NE = sow(tf.reshape(tf.reshape(x_NE, [*ids_BT.shape, -1]) + positions_TE, x_NE.shape))
        return drop(norm(x_NE, config), config.hidden_dropout_prob, key)


def attention(x_NE: tf.Tensor, mask_BS: tf.Tensor, config: BERTConfig, key: Key) -> tf.Tensor:
    with tf.variable_scope("attention/self"):
        q_NE, k_NE, v_NE = (
            linear(x_NE, name, config.hidden_size, config) for name in ("query", "key", "value")
        )
        return sow(attend(mask_BS, q_NE, k_NE, v_NE, config, key))


def output(x: tf.Tensor, residual_NE: tf.Tensor, scope: str, config: BERTConfig, key: Key) -> tf.Tensor:
    """Closes a sublayer: project, drop, add the residual, and only then normalise."""
    with tf.variable_scope(scope):
        x_NE = drop(linear(x, "dense", config.hidden_size, config), config.hidden_dropout_prob, key)
        return norm(x_NE + residual_NE, config)


def layer(x_NE: tf.Tensor, mask_BS: tf.Tensor, scope: str, config: BERTConfig, key: Key) -> tf.Tensor:
    with tf.variable_scope(scope):
        x_NE = output(attention(x_NE, mask_BS, config, key), x_NE, "attention/output", config, key)
        wide = linear(x_NE, "intermediate/dense", config.intermediate_size, config)
        return output(sow(activation(wide, config), "intermediate"), x_NE, "output", config, key)


def bert(
    ids_BT: tf.Tensor, mask_BT: tf.Tensor, segments_BT: tf.Tensor, config: BERTConfig, key: Key
) -> tf.Tensor:
    """Each token's state [B, T, E], from inputs of known shape. `mask_BT` is 0 on padding."""
    with tf.variable_scope("bert"):
        x_NE = embeddings(ids_BT, segments_BT, config, key)
        for index in range(config.num_hidden_layers):
            x_NE = layer(x_NE, mask_BT, f"encoder/layer_{index}", config, key)
        return tf.reshape(x_NE, [*ids_BT.shape, -1])


def pool(x_BTE: tf.Tensor, config: BERTConfig) -> tf.Tensor:
    with tf.variable_scope("bert/pooler"):
        return sow(tf.tanh(linear(x_BTE[:, 0], "dense", config.hidden_size, config)))


def multiple_choice(
    ids: tf.Tensor,
    mask: tf.Tensor,
    segments: tf.Tensor,
    config: BERTConfig,
    key: Key = None,
    dropout: float = 0.1,
) -> tf.Tensor:
    """One score for each row: inputs [questions, choices, T] give logits [questions, choices]."""
    ids_BT, mask_BT, segments_BT = (tf.reshape(x, [-1, x.shape[-1]]) for x in (ids, mask, segments))
    pooled_BE = pool(bert(ids_BT, mask_BT, segments_BT, config, key), config)
    weights = matrix("output_weights", 1, config.hidden_size, 0.02)
    bias = tf.get_variable("output_bias", [1], initializer=tf.zeros_initializer())
    # Not a matrix product, which bfloat16 would round until choices tie.
    scores_B = tf.reduce_sum(drop(pooled_BE, dropout, key, "output_weights") * weights, axis=-1) + bias
    return tf.reshape(scores_B, ids.shape[:2])

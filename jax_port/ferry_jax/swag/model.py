"""BERT and its heads from stock Flax NNX layers. This file needs only JAX and Flax, so it can be copied.

Shapes are in the names: B rows, T tokens, S tokens attended to, E width, H heads, D head width, V vocabulary.
B may be several axes. The TF1 twin is `ferry_tf1/swag/model.py`.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

MASKED = -10000.0
Rngs = nnx.Rngs | None  # given to a call, they turn dropout on


@dataclass(frozen=True)
class BERTConfig:  # the defaults are those of Google's BERT-base
    vocab_size: int = 30522
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    initializer_range: float = 0.02
    layer_norm_epsilon: float = 1e-12
    gelu: str = "erf"  # or tanh
    dtype: Any = "float32"  # of the operands of matrix products; all else is float32
    precision: str | None = None  # of float32 products: on a TPU, all but "highest" make bfloat16 passes


def linear(inputs: int, outputs: int, config: BERTConfig, rngs: nnx.Rngs) -> nnx.Linear:
    numerics: Any = {"dtype": config.dtype, "promote_dtype": _round_operands, "precision": config.precision}
    init = nnx.initializers.truncated_normal(config.initializer_range)
    return nnx.Linear(inputs, outputs, kernel_init=init, rngs=rngs, **numerics)


def _round_operands(args: Any, dtype: Any) -> Any:  # Flax would round the bias too, and with it the output
    return args[0].astype(dtype), args[1].astype(dtype), args[2]


def norm(config: BERTConfig, rngs: nnx.Rngs) -> nnx.LayerNorm:
    # The fast variance, E[x^2] - E[x]^2, is lost in rounding on rows with a large mean.
    epsilon = config.layer_norm_epsilon
    return nnx.LayerNorm(config.hidden_size, epsilon=epsilon, use_fast_variance=False, rngs=rngs)


def drop(dropout: nnx.Dropout, x: jax.Array, rngs: Rngs) -> jax.Array:
    return x if rngs is None else dropout(x, rngs=rngs)


def activation(x: jax.Array, config: BERTConfig) -> jax.Array:
    gelu: Any = functools.partial(jax.nn.gelu, approximate={"tanh": True, "erf": False}[config.gelu])
    return {"gelu": gelu, "relu": jax.nn.relu, "tanh": jnp.tanh, "linear": jnp.asarray}[config.hidden_act](x)


def attend(mask_BS: Any, q_BTE: Any, k_BSE: Any, v_BSE: Any, config: BERTConfig, drop: Callable) -> jax.Array:
    q_BHTD, k_BHSD, v_BHSD = (
        x.reshape(*x.shape[:-1], config.num_attention_heads, -1).swapaxes(-2, -3).astype(config.dtype)
        for x in (q_BTE, k_BSE, v_BSE)
    )
    product = functools.partial(jnp.einsum, precision=config.precision)
    scores_BHTS = product("...td,...sd->...ts", q_BHTD, k_BHSD).astype(q_BTE.dtype) * q_BHTD.shape[-1] ** -0.5
    weights_BHTS = jax.nn.softmax(scores_BHTS + jnp.where(mask_BS, 0.0, MASKED)[..., None, None, :])
    y_BHTD = product("...ts,...sd->...td", drop(weights_BHTS).astype(config.dtype), v_BHSD)
    return y_BHTD.swapaxes(-2, -3).reshape(q_BTE.shape)


class Embeddings(nnx.Module):
    def __init__(self, config: BERTConfig, rngs: nnx.Rngs) -> None:
        init, width = nnx.initializers.truncated_normal(config.initializer_range), config.hidden_size
        self.words = nnx.Embed(config.vocab_size, width, embedding_init=init, rngs=rngs)
        self.segments = nnx.Embed(config.type_vocab_size, width, embedding_init=init, rngs=rngs)
        self.positions = nnx.Embed(config.max_position_embeddings, width, embedding_init=init, rngs=rngs)
        self.norm, self.dropout = norm(config, rngs), nnx.Dropout(config.hidden_dropout_prob)

    def __call__(self, ids: jax.Array, segments: jax.Array, positions: jax.Array, rngs: Rngs) -> jax.Array:
        return drop(self.dropout, self.norm(self.look_up(ids, segments, positions)), rngs)

    def look_up(self, ids: jax.Array, segments: jax.Array, positions: jax.Array) -> jax.Array:
        return self.words(ids) + self.segments(segments) + self.positions(positions)


class Attention(nnx.Module):
    def __init__(self, config: BERTConfig, rngs: nnx.Rngs) -> None:
        self.config, width = config, config.hidden_size
        self.query, self.key, self.value = (linear(width, width, config, rngs) for _ in "qkv")
        self.dropout = nnx.Dropout(config.attention_probs_dropout_prob)

    def __call__(self, x_BTE: jax.Array, x_BSE: jax.Array, attend: Callable, rngs: Rngs) -> jax.Array:
        dropped = functools.partial(drop, self.dropout, rngs=rngs)
        return attend(self.query(x_BTE), self.key(x_BSE), self.value(x_BSE), self.config, dropped)


class Output(nnx.Module):
    """Closes a sublayer: project, drop, add the residual, and only then normalise."""

    def __init__(self, inputs: int, config: BERTConfig, rngs: nnx.Rngs) -> None:
        self.dense = linear(inputs, config.hidden_size, config, rngs)
        self.dropout, self.norm = nnx.Dropout(config.hidden_dropout_prob), norm(config, rngs)

    def __call__(self, x: jax.Array, residual_BTE: jax.Array, rngs: Rngs) -> jax.Array:
        return self.norm(drop(self.dropout, self.dense(x), rngs) + residual_BTE)


class Layer(nnx.Module):
    def __init__(self, config: BERTConfig, rngs: nnx.Rngs) -> None:
        self.config, self.attention = config, Attention(config, rngs)
        self.attention_output = Output(config.hidden_size, config, rngs)
        self.intermediate = linear(config.hidden_size, config.intermediate_size, config, rngs)
        self.output = Output(config.intermediate_size, config, rngs)

    def __call__(self, x_BTE: jax.Array, x_BSE: jax.Array, attend: Callable, rngs: Rngs) -> jax.Array:
        """The next `x_BTE`, which may be only some of the tokens in `x_BSE`."""
        x_BTE = self.attention_output(self.attention(x_BTE, x_BSE, attend, rngs), x_BTE, rngs)
        return self.output(self.activate(self.intermediate(x_BTE)), x_BTE, rngs)

    def activate(self, x: jax.Array) -> jax.Array:
        return activation(x, self.config)


class BERT(nnx.Module):
    def __init__(self, config: BERTConfig, *, rngs: nnx.Rngs) -> None:
        self.config, self.embeddings = config, Embeddings(config, rngs)
        self.layers = nnx.List(Layer(config, rngs) for _ in range(config.num_hidden_layers))
        self.pooler = linear(config.hidden_size, config.hidden_size, config, rngs)

    def __call__(self, ids: Any, mask: Any = 1, segments: Any = 0, rngs: Rngs = None) -> jax.Array:
        """Each token's state [B, T, E], from inputs [B, T]. `mask` is 0 on padding."""
        ids, mask, segments = jnp.broadcast_arrays(*map(jnp.asarray, (ids, mask, segments)))
        if ids.shape[-1] > (limit := len(self.embeddings.positions.embedding)):
            raise ValueError(f"the model has {limit} positions, and these rows have {ids.shape[-1]} tokens")
        x_BTE = self.embeddings(ids, segments, jnp.arange(ids.shape[-1]), rngs)
        for layer in self.layers:
            x_BTE = layer(x_BTE, x_BTE, functools.partial(attend, mask), rngs)
        return x_BTE

    def pool(self, x_BTE: jax.Array) -> jax.Array:
        return jnp.tanh(self.pooler(x_BTE[..., 0, :]))


def head(bert: BERT, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    width, init = bert.config.hidden_size, nnx.initializers.truncated_normal(0.02)
    # In full precision, since bfloat16 would round the scores until choices tie.
    return nnx.Linear(width, outputs, kernel_init=init, precision="highest", rngs=rngs)


class BERTClassifier(nnx.Module):
    def __init__(self, bert: BERT, num_labels: int, *, rngs: nnx.Rngs, dropout: float = 0.1) -> None:
        self.bert, self.dropout, self.classifier = bert, nnx.Dropout(dropout), head(bert, num_labels, rngs)

    def __call__(self, ids: Any, mask: Any = 1, segments: Any = 0, rngs: Rngs = None) -> jax.Array:
        """Logits [B, labels]."""
        return self.logits(self.bert(ids, mask, segments, rngs), rngs)

    def logits(self, x_BTE: jax.Array, rngs: Rngs) -> jax.Array:
        return self.classifier(drop(self.dropout, self.bert.pool(x_BTE), rngs))


class BERTMultipleChoice(BERTClassifier):
    """One score for each row: inputs [questions, choices, T] give logits [questions, choices]."""

    def __init__(self, bert: BERT, *, rngs: nnx.Rngs, dropout: float = 0.1) -> None:
        super().__init__(bert, 1, rngs=rngs, dropout=dropout)

    def logits(self, x_BTE: jax.Array, rngs: Rngs) -> jax.Array:
        return super().logits(x_BTE, rngs)[..., 0]


class BERTSpan(nnx.Module):
    def __init__(self, bert: BERT, *, rngs: nnx.Rngs) -> None:
        self.bert, self.span = bert, head(bert, 2, rngs)

    def __call__(self, ids: Any, mask: Any = 1, segments: Any = 0, rngs: Rngs = None) -> tuple:
        """Logits [B, T] for an answer's start, and for its end."""
        return jnp.unstack(self.span(self.bert(ids, mask, segments, rngs)), axis=-1)


class BERTPretraining(nnx.Module):
    def __init__(self, bert: BERT, *, rngs: nnx.Rngs) -> None:
        config, width = bert.config, bert.config.hidden_size
        self.bert, self.next_sentence = bert, head(bert, 2, rngs)
        self.transform, self.norm = linear(width, width, config, rngs), norm(config, rngs)
        self.word_bias = nnx.Param(jnp.zeros(config.vocab_size, jnp.float32))

    def __call__(self, ids: Any, mask: Any = 1, segments: Any = 0, rngs: Rngs = None) -> tuple:
        """Logits [B, T, V] for each word, and [B, 2] for the second sentence: it follows, or it is random."""
        x_BTE, config = self.bert(ids, mask, segments, rngs), self.bert.config
        y_BTE = self.norm(activation(self.transform(x_BTE), config))
        words_BTV = jnp.matmul(y_BTE, self.bert.embeddings.words.embedding[...].T, precision=config.precision)
        return words_BTV + self.word_bias[...], self.next_sentence(self.bert.pool(x_BTE))

"""Activations, biases and losses, and their gradient ops."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from ferry_graph.ops.arrays import channel_axis
from ferry_graph.ops.maths import widened
from ferry_graph.ops.registry import op
from ferry_graph.values import Check, Tensor

SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def per_channel(vector: Tensor, rank: int, data_format: str) -> Tensor:
    """`vector`, shaped to broadcast along the channels of a tensor of `rank`."""
    return vector.reshape(-1, *[1] * (rank - 2)) if channel_axis(data_format) == 1 else vector


def other_axes(rank: int, data_format: str) -> tuple[int, ...]:
    return tuple(axis for axis in range(rank) if axis != channel_axis(data_format) % rank)


@op("BiasAdd", "BiasAddV1")
def bias_add(x: Tensor, bias: Tensor, *, data_format: str = "NHWC") -> Tensor:
    return x + per_channel(bias, x.ndim, data_format)


@op("BiasAddGrad")
def bias_add_grad(dy: Tensor, *, data_format: str = "NHWC") -> Tensor:
    return jnp.sum(dy, other_axes(dy.ndim, data_format)).astype(dy.dtype)


@op("Relu")
def relu(x: Tensor) -> Tensor:
    return jax.nn.relu(x)


@op("ReluGrad")
def relu_grad(dy: Tensor, x: Tensor) -> Tensor:
    return jnp.where(x > 0, dy, 0)


@op("Relu6")
def relu6(x: Tensor) -> Tensor:
    return jax.nn.relu6(x).astype(x.dtype)


@op("Relu6Grad")
def relu6_grad(dy: Tensor, x: Tensor) -> Tensor:
    return jnp.where((x > 0) & (x < 6), dy, 0)


@op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.2) -> Tensor:
    return jnp.where(x > 0, x, jnp.multiply(x, alpha))


@op("LeakyReluGrad")
def leaky_relu_grad(dy: Tensor, x: Tensor, *, alpha: float = 0.2) -> Tensor:
    return jnp.where(x > 0, dy, jnp.multiply(dy, alpha))


@op("Elu")
def elu(x: Tensor) -> Tensor:
    return jax.nn.elu(x)


@op("EluGrad")
def elu_grad(dy: Tensor, y: Tensor) -> Tensor:
    return jnp.where(y < 0, dy * jnp.add(y, 1), dy)


@op("Selu")
def selu(x: Tensor) -> Tensor:
    return jax.nn.selu(x)


@op("SeluGrad")
def selu_grad(dy: Tensor, y: Tensor) -> Tensor:
    return dy * jnp.where(y < 0, jnp.add(y, SELU_SCALE * SELU_ALPHA), SELU_SCALE)


@op("Softplus")
def softplus(x: Tensor) -> Tensor:
    return jax.nn.softplus(x)


@op("SoftplusGrad")
def softplus_grad(dy: Tensor, x: Tensor) -> Tensor:
    return dy * jax.nn.sigmoid(x)


@op("Softsign")
def softsign(x: Tensor) -> Tensor:
    return jax.nn.soft_sign(x)


@op("SoftsignGrad")
def softsign_grad(dy: Tensor, x: Tensor) -> Tensor:
    return dy / jnp.square(jnp.abs(x) + 1)


@op("Softmax")
def softmax(logits: Tensor) -> Tensor:
    return jax.nn.softmax(widened(logits)).astype(logits.dtype)


@op("LogSoftmax")
def log_softmax(logits: Tensor) -> Tensor:
    return jax.nn.log_softmax(widened(logits)).astype(logits.dtype)


def _softmax_parts(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The logits less their maximum, the log of their exponentials' sum, and the probabilities."""
    shifted = widened(logits) - jax.lax.stop_gradient(jnp.max(logits, -1, keepdims=True))
    exponentials = jnp.exp(shifted)
    total = exponentials.sum(-1, keepdims=True)
    return shifted, jnp.log(total), exponentials / total


@op("SoftmaxCrossEntropyWithLogits")
def cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The loss, and its gradient if each row of labels sums to 1."""
    logits, labels = jnp.broadcast_arrays(logits, labels)
    shifted, log_total, probabilities = _softmax_parts(logits)
    loss = jnp.sum(labels * (log_total - shifted), -1)
    return loss.astype(logits.dtype), (probabilities - labels).astype(logits.dtype)


@op("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(
    logits: Tensor, labels: Tensor, *, check: Check, platform: str
) -> tuple[Tensor, Tensor]:
    classes = logits.shape[1]
    is_known = (labels >= 0) & (labels < classes)
    check(is_known.all(), f"Received a label value which is outside the valid range of [0, {classes})")
    shifted, log_total, probabilities = _softmax_parts(logits)
    loss = log_total - jnp.take_along_axis(
        shifted, labels[:, None], 1, mode="fill", wrap_negative_indices=False
    )
    gradient = probabilities - (labels[:, None] == jnp.arange(classes, dtype=np.int32))
    if platform != "cpu":  # where nothing is checked
        gradient = jnp.where(is_known[:, None], gradient, np.nan)
    return loss[:, 0].astype(logits.dtype), gradient.astype(logits.dtype)

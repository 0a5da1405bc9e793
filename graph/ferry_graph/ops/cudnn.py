"""cuDNN's recurrent layers, for which TensorFlow has no CPU kernels.

Their parameters are one vector, laid out as cuDNN 7 does it: the matrices of every cell, and then the biases of every
cell. A cell is one direction of one layer. It has a [units, inputs] matrix for each gate, then a [units, outputs] one
for each gate, then an LSTM's projection if there is one; and two biases for each gate, in the same order.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.nn import sigmoid

from ferry_graph.ops.maths import widened
from ferry_graph.ops.registry import op
from ferry_graph.values import Tensor, Unsupported, ints

Tensors = tuple[Tensor, ...]

# An LSTM's are input, forget, candidate and output. A GRU's are reset, update and candidate.
_GATES = {"rnn_relu": 1, "rnn_tanh": 1, "gru": 3, "lstm": 4}


@dataclass(frozen=True)
class Model:
    """The attributes that all these ops share."""

    rnn_mode: str = "lstm"
    input_mode: str = "linear_input"
    direction: str = "unidirectional"
    dropout: float = 0.0
    num_proj: int = 0
    time_major: bool = True

    @property
    def directions(self) -> int:
        return 2 if self.direction == "bidirectional" else 1

    def shapes(self, layers: int, units: int, inputs: int) -> list[tuple[int, ...]]:
        """Of the parts of the parameters, in order."""
        if self.input_mode == "skip_input" or (self.input_mode == "auto_select" and inputs == units):
            raise Unsupported("its input_mode skips the first layer's matrices")
        gates, outputs = _GATES[self.rnn_mode], self.num_proj or units
        matrices: list[tuple[int, ...]] = []
        for cell in range(layers * self.directions):
            width = inputs if cell < self.directions else outputs * self.directions
            matrices += [(units, width)] * gates + [(units, outputs)] * gates
            matrices += [(outputs, units)] if self.num_proj else []
        return matrices + [(units,)] * (2 * gates * layers * self.directions)

    def parts(self, params: Tensor, *sizes: int) -> list[Tensor]:
        shapes = self.shapes(*sizes)
        *ends, total = itertools.accumulate(map(math.prod, shapes))
        if params.size != total:
            raise Unsupported(f"it has {params.size:,} parameters, where its sizes need {total:,}")
        return list(map(jnp.reshape, jnp.split(params.reshape(-1), ends), shapes))


def _cudnn(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a function whose first argument is a `Model`."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        @op(*names)
        @functools.wraps(function)
        def run(
            *inputs: Tensor,
            rnn_mode: str = "lstm",
            input_mode: str = "linear_input",
            direction: str = "unidirectional",
            dropout: float = 0.0,
            num_proj: int = 0,
            time_major: bool = True,
            **keywords: Any,
        ) -> Any:
            return function(
                Model(rnn_mode, input_mode, direction, dropout, num_proj, time_major), *inputs, **keywords
            )

        return function

    return register


@_cudnn("CudnnRNNParamsSize")
def params_size(model: Model, *sizes: Tensor, S: np.dtype) -> Tensor:
    return np.array([sum(map(math.prod, model.shapes(*(ints(each)[0] for each in sizes))))], S)


@_cudnn("CudnnRNNParamsToCanonical", "CudnnRNNParamsToCanonicalV2")
def to_canonical(model: Model, *inputs: Tensor) -> list[Tensor]:
    return model.parts(inputs[3], *(ints(each)[0] for each in inputs[:3]))


@_cudnn("CudnnRNNCanonicalToParams", "CudnnRNNCanonicalToParamsV2")
def from_canonical(_: Model, *inputs: Tensor) -> Tensor:
    return jnp.concatenate([each.reshape(-1) for each in inputs[3:]])


def _cell(mode: str, by_input: Tensor, by_state: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    if mode == "lstm":
        i, f, candidate, o = jnp.split(by_input + by_state, 4, -1)
        c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(candidate)
        return sigmoid(o) * jnp.tanh(c), c
    if mode == "gru":  # which resets after the product, unlike TensorFlow's GRUCell
        (r, u, candidate), (r_h, u_h, candidate_h) = jnp.split(by_input, 3, -1), jnp.split(by_state, 3, -1)
        candidate = jnp.tanh(candidate + sigmoid(r + r_h) * candidate_h)
        return candidate + sigmoid(u + u_h) * (h - candidate), c
    return (jax.nn.relu if mode == "rnn_relu" else jnp.tanh)(by_input + by_state), c


def _sweep(
    mode: str,
    x_TBI: Tensor,
    start: Tensors,
    matrices: list[Tensor],
    biases: list[Tensor],
    live_TB1: Tensor | None,
    reverse: bool,
) -> tuple[Tensors, Tensor]:
    """One cell over time. Past a row's length, its state stays and its output is zero."""
    gates = _GATES[mode]
    w, r = jnp.concatenate(matrices[:gates]).T, jnp.concatenate(matrices[gates : 2 * gates]).T
    w_bias, r_bias = jnp.concatenate(biases[:gates]), jnp.concatenate(biases[gates:])

    def step(state: Tensors, inputs: Tensors) -> tuple[Tensors, Tensor]:
        by_input, live = inputs
        h, c = _cell(mode, by_input, state[0] @ r + r_bias, *state)
        h = h @ matrices[-1].T if len(matrices) > 2 * gates else h
        if live is None:
            return (h, c), h
        return (jnp.where(live, h, state[0]), jnp.where(live, c, state[1])), jnp.where(live, h, 0)

    return lax.scan(step, start, (x_TBI @ w + w_bias, live_TB1), reverse=reverse)


def _layers(model: Model, key: jax.Array | None, lengths: Tensor | None, *inputs: Tensor) -> Tensors:
    """The top layer's outputs, and each cell's last h and c. With a `key`, the other layers' outputs have dropout."""
    x, h, c, params = inputs
    c = c if model.rnn_mode == "lstm" else h
    x, h, c = (each if model.time_major else each.swapaxes(0, 1) for each in (x, h, c))
    live = None if lengths is None else jnp.arange(len(x), dtype=np.int32)[:, None, None] < lengths[:, None]
    parts, cells = model.parts(params, len(h) // model.directions, c.shape[2], x.shape[2]), len(h)
    biases = 2 * _GATES[model.rnn_mode]
    matrices = len(parts) // cells - biases
    ends = []
    for first in range(0, cells, model.directions):
        if first and key is not None and model.dropout:
            kept = jax.random.uniform(jax.random.fold_in(key, first), x.shape, np.float32) >= model.dropout
            x = x * (kept.astype(x.dtype) / (1 - model.dropout))
        outputs = []
        for cell in range(first, first + model.directions):
            own = parts[cell * matrices :][:matrices], parts[cells * matrices + cell * biases :][:biases]
            end, output = _sweep(model.rnn_mode, x, (h[cell], c[cell]), *own, live, reverse=cell > first)
            ends.append(end)
            outputs.append(output)
        x = jnp.concatenate(outputs, 2)
    results = x, *map(jnp.stack, zip(*ends, strict=True))
    x, h, c = (each if model.time_major else each.swapaxes(0, 1) for each in results)
    return x, h, c if model.rnn_mode == "lstm" else jnp.zeros((), x.dtype)


def _linearized(model: Model, key: jax.Array, lengths: Tensor | None, inputs: Tensors) -> tuple[Tensors, Any]:
    return jax.vjp(functools.partial(_layers, model, key, lengths), *map(widened, inputs))


@_cudnn("CudnnRNN")
def rnn(
    model: Model,
    x: Tensor,
    h: Tensor,
    c: Tensor,
    params: Tensor,
    lengths: Tensor = None,
    *,
    key: jax.Array,
    is_training: bool = True,
) -> Tensors:
    """As in cuDNN, the last output holds what the gradient needs, dropout's masks included."""
    if is_training:
        outputs, backward = _linearized(model, key, lengths, (x, h, c, params))
    else:
        outputs, backward = _layers(model, None, lengths, *map(widened, (x, h, c, params))), ()
    return *(each.astype(x.dtype) for each in outputs), ravel_pytree(backward)[0]


@_cudnn("CudnnRNNV2", "CudnnRNNV3")
def rnn_v2(model: Model, *inputs: Tensor, key: jax.Array, is_training: bool = True) -> Tensors:
    """Its further output names the algorithm that cuDNN chose."""
    return *rnn(model, *inputs, key=key, is_training=is_training), np.zeros(0, np.int8)


def _gradients(
    model: Model, inputs: Tensors, lengths: Tensor | None, d_outputs: Tensors, reserve: Tensor
) -> Tensors:
    # The layers are traced again only for the form of their gradient, and XLA drops them.
    outputs, backward = _linearized(model, jax.random.key(0), lengths, inputs)
    d_outputs = (*d_outputs[:2], d_outputs[2] if model.rnn_mode == "lstm" else outputs[2])
    gradients = ravel_pytree(backward)[1](reserve)(tuple(map(widened, d_outputs)))
    return tuple(each.astype(inputs[0].dtype) for each in gradients)


@_cudnn("CudnnRNNBackprop", "CudnnRNNBackpropV2")
def rnn_grad(model: Model, *inputs: Tensor) -> Tensors:
    return _gradients(model, inputs[:4], None, inputs[7:10], inputs[10])


@_cudnn("CudnnRNNBackpropV3")
def rnn_grad_v3(model: Model, *inputs: Tensor) -> Tensors:
    return _gradients(model, inputs[:4], inputs[4], inputs[8:11], inputs[11])


@op("BytesInUse", "MaxBytesInUse", "BytesLimit")
def memory_statistic() -> Tensor:
    """Programs for GPUs log these. 0 is what TensorFlow gives for an allocator that keeps no statistics."""
    return np.zeros((), np.int64)

"""The stock optimizers' updates."""

from __future__ import annotations

import jax.numpy as jnp

from ferry_graph.ops.registry import op
from ferry_graph.values import Tensor


@op("ApplyMomentum", "ResourceApplyMomentum", updates=2)
def momentum(
    var: Tensor, accum: Tensor, rate: Tensor, grad: Tensor, momentum: Tensor, *, use_nesterov: bool = False
) -> tuple[Tensor, Tensor]:
    accum = accum * momentum + grad
    return var - (grad * rate + accum * momentum * rate if use_nesterov else accum * rate), accum


@op("ApplyAdam", "ResourceApplyAdam", updates=3)
def adam(
    var: Tensor,
    m: Tensor,
    v: Tensor,
    beta1_power: Tensor,
    beta2_power: Tensor,
    rate: Tensor,
    beta1: Tensor,
    beta2: Tensor,
    epsilon: Tensor,
    grad: Tensor,
    *,
    use_nesterov: bool = False,
) -> tuple[Tensor, ...]:
    rate = rate * jnp.sqrt(1 - beta2_power) / (1 - beta1_power)
    m, v = m + (grad - m) * (1 - beta1), v + (grad * grad - v) * (1 - beta2)
    return (
        var - (grad * (1 - beta1) + beta1 * m if use_nesterov else m) * rate / (jnp.sqrt(v) + epsilon),
        m,
        v,
    )


@op("ApplyGradientDescent", "ResourceApplyGradientDescent", updates=1)
def gradient_descent(var: Tensor, rate: Tensor, grad: Tensor) -> Tensor:
    return var - grad * rate

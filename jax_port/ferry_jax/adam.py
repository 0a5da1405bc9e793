"""Adam's three dialects. They agree on the moments and differ in bias correction.

tf1     sqrt(1 - b2^t) / (1 - b1^t) * m / (sqrt(v) + eps)     epsilon meets the uncorrected root
bert    m / (sqrt(v) + eps)                                   no correction at all
optax   m / (1 - b1^t) / (sqrt(v / (1 - b2^t)) + eps)         also PyTorch's
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax


def scale_by_adam(dialect: str, b1: float, b2: float, epsilon: float) -> optax.GradientTransformation:
    """Like `optax.scale_by_adam`, and with its state."""
    if dialect not in ("tf1", "bert", "optax"):
        raise ValueError(f"Adam's dialect is tf1, bert or optax, not {dialect!r}")
    if dialect == "tf1":
        # TF's kernel subtracts in float32, where 1 - 0.999 is 0.00099998713, and its checkpoints show it.
        b1, b2 = (b if isinstance(b, jax.Array) else float(np.float32(b)) for b in (b1, b2))

    def init(weights: Any) -> optax.ScaleByAdamState:
        return optax.ScaleByAdamState(
            jnp.zeros([], jnp.int32), *(optax.tree.zeros_like(weights) for _ in "mv")
        )

    def update(gradients: Any, state: Any, weights: Any = None) -> tuple[Any, optax.ScaleByAdamState]:
        count = state.count + 1
        # 1 - b^t, without the cancellation that costs float32 three digits at small t.
        first, second = (-jnp.expm1(count * jnp.log1p(b - 1)) for b in (b1, b2))

        def direction(mean: jax.Array, square: jax.Array) -> jax.Array:
            if dialect == "bert":
                return mean / (jnp.sqrt(square) + epsilon)
            scaled_epsilon = epsilon if dialect == "tf1" else epsilon * jnp.sqrt(second)
            return jnp.sqrt(second) / first * mean / (jnp.sqrt(square) + scaled_epsilon)

        means = jax.tree.map(lambda m, g: b1 * m + (1 - b1) * g, state.mu, gradients)
        squares = jax.tree.map(lambda v, g: b2 * v + (1 - b2) * jnp.square(g), state.nu, gradients)
        return jax.tree.map(direction, means, squares), optax.ScaleByAdamState(count, means, squares)

    return optax.GradientTransformation(init, update)

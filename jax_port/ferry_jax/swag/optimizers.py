"""BERT's schedule, clipping and Adam. Its twin is ferry_tf1/swag/optimizers.py."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import optax

from ferry_core.swag.plan import Plan
from ferry_jax.adam import scale_by_adam

Tensors = dict[str, jax.Array]

MAX_NORM = 1.0
DIALECTS = {"bert": "bert", "adamw": "optax"}  # of Adam, by --optimizer


def learning_rate(step: jax.Array, plan: Plan) -> jax.Array:
    """`step` counts from 0, in floating point. The decay starts at step 0 too, so warm-up ends in a drop."""
    warming = step / max(plan.warmup_steps, 1)
    decaying = jnp.maximum(1 - step / plan.steps, 0)
    return plan.job.training.learning_rate * jnp.where(step < plan.warmup_steps, warming, decaying)


def clip(gradients: Tensors) -> tuple[Tensors, jax.Array]:
    """The gradients scaled down to `MAX_NORM`, and their norm before."""
    norm = optax.tree.norm(gradients)
    return optax.tree.scale(MAX_NORM / jnp.maximum(norm, MAX_NORM), gradients), norm


def is_decayed(weights: Any) -> Any:
    """Google's rule spares names with `LayerNorm` or `bias` in them, and those are just the vectors."""
    return jax.tree.map(lambda weight: weight.ndim >= 2, weights)


def bert_adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-6,
    *,
    weight_decay: float = 0.01,
    dialect: str = "bert",
) -> optax.GradientTransformation:
    """BERT's `AdamWeightDecayOptimizer`. Not AdamW: it has no bias correction."""
    return optax.chain(
        scale_by_adam(dialect, b1, b2, eps),
        optax.add_decayed_weights(weight_decay, mask=is_decayed),
        optax.scale_by_learning_rate(learning_rate),
    )


def update(
    optimizer: optax.GradientTransformation,
    weights: Tensors,
    slots: optax.ScaleByAdamState,
    gradients: Tensors,
) -> tuple[Any, Any]:
    """The next weights and slots. Of `bert_adam`'s chain, only the first link has a state to keep."""
    _, *stateless = optimizer.init(weights)
    updates, after = optimizer.update(gradients, (slots, *stateless), weights)
    return optax.apply_updates(weights, updates), after[0]

"""BERT's schedule, clipping and Adam. Its twin is ferry_jax/swag/optimizers.py."""

from __future__ import annotations

import math
from typing import Dict, Iterable

import tensorflow as tf

from ferry_core.swag.config import ADAM_MEAN, ADAM_SQUARE
from ferry_core.swag.plan import Plan

Tensors = Dict[str, tf.Tensor]

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-6
WEIGHT_DECAY = 0.01
UNDECAYED = ("LayerNorm", "layer_norm", "bias")
MAX_NORM = 1.0


def learning_rate(step: tf.Tensor, plan: Plan) -> tf.Tensor:
    """`step` counts from 0, in floating point. The decay starts at step 0 too, so warm-up ends in a drop."""
    warming = step / max(plan.warmup_steps, 1)
    decaying = tf.maximum(1 - step / plan.steps, 0.0)
    return plan.job.training.learning_rate * tf.where(step < plan.warmup_steps, warming, decaying)


def clip(gradients: Tensors) -> tuple[Tensors, tf.Tensor]:
    """The gradients scaled down to `MAX_NORM`, and their norm before."""
    clipped, norm = tf.clip_by_global_norm(list(gradients.values()), MAX_NORM)
    return dict(zip(gradients, clipped)), norm


def update(state: Tensors, gradients: Tensors, rate: tf.Tensor, count: tf.Tensor | None = None) -> Tensors:
    """The next weights and slots, by name. BERT's has no bias correction; with this update's `count` it is AdamW."""
    after = {}
    if count is not None:  # 1 - beta^t, without the cancellation
        first, second = (-tf.math.expm1(count * math.log(beta)) for beta in (BETA_1, BETA_2))
    for name, gradient in gradients.items():
        mean = BETA_1 * state[f"{name}/{ADAM_MEAN}"] + (1 - BETA_1) * gradient
        square = BETA_2 * state[f"{name}/{ADAM_SQUARE}"] + (1 - BETA_2) * tf.square(gradient)
        if count is None:
            direction = mean / (tf.sqrt(square) + EPSILON)
        else:
            direction = mean / first / (tf.sqrt(square / second) + EPSILON)
        if not any(part in name for part in UNDECAYED):
            direction += WEIGHT_DECAY * state[name]
        after[name] = state[name] - rate * direction
        after[f"{name}/{ADAM_MEAN}"], after[f"{name}/{ADAM_SQUARE}"] = mean, square
    return after


class BertAdam(tf.train.Optimizer):
    """`update` on variables, in the form that `CrossShardOptimizer` wraps."""

    def __init__(self, variables: dict[str, tf.Variable], rate: tf.Tensor, corrects_bias: bool) -> None:
        super().__init__(use_locking=False, name="BertAdam")
        self._variables, self._rate, self._corrects_bias = variables, rate, corrects_bias

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[tf.Tensor, tf.Variable]],
        global_step: tf.Variable,
        name: str | None = None,
    ) -> tf.Operation:
        gradients = {variable.op.name: gradient for gradient, variable in grads_and_vars}
        count = tf.cast(tf.cast(global_step, tf.int32) + 1, tf.float32) if self._corrects_bias else None
        after = update(self._variables, gradients, self._rate, count)
        writes = [self._variables[name].assign(value, read_value=False) for name, value in after.items()]
        # The tutorial left these unordered, so a step could take the next step's rate.
        with tf.control_dependencies(writes):
            return global_step.assign_add(1, read_value=False, name=name)

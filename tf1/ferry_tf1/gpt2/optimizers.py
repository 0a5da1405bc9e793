"""The schedules, and the optimizers as ops that update one core's named variables."""

from __future__ import annotations

import math
from typing import Mapping

import numpy as np
import tensorflow as tf

from ferry_core.gpt2 import hparams as names
from ferry_core.gpt2.job import Optimizer, Schedule

Named = Mapping[str, tf.Variable]


def learning_rate(options: Schedule, step: tf.Tensor, counter: tf.Tensor) -> tf.Tensor:
    """For the step after `step` finished ones."""
    if options.learning_rate_cos:
        return repeating_cosine(options, counter + options.learning_rate_initial_step)
    if options.learning_rate_decay_steps:
        return warmup_cosine(options, step + options.learning_rate_initial_step)
    return tf.constant(options.learning_rate, tf.float32)


def repeating_cosine(options: Schedule, position: tf.Tensor) -> tf.Tensor:
    """The swarm's. Its phase counts from 0, not from the end of warm-up, and its minimum is a floor."""
    period = options.learning_rate_period
    cosine = 0.5 * (1 + tf.cos(math.pi * tf.cast(position % period, tf.float32) / period))
    return tf.maximum(
        after_warmup(options, position, options.learning_rate * cosine), options.learning_rate_min
    )


def warmup_cosine(options: Schedule, position: tf.Tensor) -> tf.Tensor:
    """nanoGPT's: up from 0, then down to the minimum, where it stays."""
    warmup, floor = options.learning_rate_warmup, options.learning_rate_min
    steps = max(options.learning_rate_decay_steps - warmup, 1)
    above_floor = tf.train.cosine_decay(options.learning_rate - floor, position - warmup, steps)
    return after_warmup(options, position, floor + above_floor)


def after_warmup(options: Schedule, position: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
    rising = tf.cast(position, tf.float32) * options.learning_rate / max(options.learning_rate_warmup, 1)
    return tf.where(position < options.learning_rate_warmup, rising, rate)


def decay(options: Optimizer, weight: tf.Variable, rate: tf.Tensor) -> tf.Tensor | float | None:
    """The share of itself that a weight loses before its update."""
    if options.optimizer == "nanogpt":
        return rate * options.weight_decay if weight.shape.rank >= 2 else None
    # tf.contrib's decay is not scaled by the rate, and spares neither biases nor norms.
    return options.weight_decay if options.optimizer in ("adamw", "adaw") else None


def adam(
    options: Optimizer,
    weight: tf.Variable,
    gradient: tf.Tensor,
    slots: Named,
    count: tf.Tensor,
    rate: tf.Tensor,
) -> tf.Operation:
    """The kernel of `tf.train.AdamOptimizer`, with the bias correction taken from the count of updates."""
    beta1, beta2 = np.float32(0.9), np.float32(0.95 if options.optimizer == "nanogpt" else 0.999)
    root = tf.sqrt(one_minus_power(beta2, count))
    return tf.raw_ops.ResourceApplyAdam(
        var=weight.handle,
        m=slots[names.ADAM_MEAN].handle,
        v=slots[names.ADAM_SQUARE].handle,
        beta1_power=0.0,
        beta2_power=0.0,
        lr=rate * root / one_minus_power(beta1, count),
        beta1=beta1,
        beta2=beta2,
        # The kernel adds epsilon to the uncorrected root. PyTorch adds it to the corrected one.
        epsilon=1e-8 * root if options.optimizer == "nanogpt" else 1e-8,
        grad=gradient,
    )


def adafactor(
    options: Optimizer,
    weight: tf.Variable,
    gradient: tf.Tensor,
    slots: Named,
    count: tf.Tensor,
    rate: tf.Tensor,
) -> tf.Operation:
    """Without momentum. A matrix keeps its squared gradient only as the means of its rows and of its columns."""
    # The weight of the newest square: as in Adam with bias correction for ada, and t^-0.8 for adaw.
    newest = 0.001 / one_minus_power(0.999, count) if options.optimizer == "ada" else tf.pow(count, -0.8)

    def running_mean(slot: str, value: tf.Tensor) -> tf.Tensor:
        return tf.identity(slots[slot].assign((1 - newest) * slots[slot] + newest * value))

    square = tf.square(gradient) + 1e-30
    if weight.shape.rank < 2:
        scaled = gradient * tf.rsqrt(running_mean(names.ADAFACTOR_SQUARE, square))
    else:
        rows = running_mean(names.ADAFACTOR_ROWS, tf.reduce_mean(square, axis=-1))
        columns = running_mean(names.ADAFACTOR_COLUMNS, tf.reduce_mean(square, axis=-2))
        by_row = tf.rsqrt(rows / tf.reduce_mean(rows, axis=-1, keepdims=True))
        scaled = gradient * tf.expand_dims(by_row, -1) * tf.expand_dims(tf.rsqrt(columns), -2)
    size = rate * tf.maximum(rms(weight), 1e-3) / tf.maximum(1.0, rms(scaled))
    return weight.assign_sub(size * scaled, read_value=False)


def one_minus_power(base: float | np.floating, exponent: tf.Tensor) -> tf.Tensor:
    """Without the cancellation that costs float32 three digits while the exponent is small."""
    return -tf.math.expm1(exponent * math.log(base))


def rms(x: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(tf.reduce_mean(tf.square(x)))


def apply(
    options: Optimizer, state: Named, gradients: Mapping[str, tf.Tensor], rate: tf.Tensor
) -> tf.Operation:
    """One update. The caller sees to it that no weight is still being read."""
    if options.clip_norm:
        gradients = dict(
            zip(gradients, tf.clip_by_global_norm(list(gradients.values()), options.clip_norm)[0])
        )
    count = tf.cast(state[names.OPTIMIZER_STEP].assign_add(1), tf.float32)
    updates = [count]
    for name, gradient in gradients.items():
        weight = state[name]
        slots = {
            slot: state[f"{name}/{slot}"]
            for slot in names.slot_shapes(options.optimizer, tuple(weight.shape))
        }
        share = decay(options, weight, rate)
        with tf.control_dependencies(
            [] if share is None else [weight.assign_sub(share * weight, read_value=False)]
        ):
            if options.optimizer == "sgd":
                updates.append(
                    tf.raw_ops.ResourceApplyGradientDescent(var=weight.handle, alpha=rate, delta=gradient)
                )
            elif options.optimizer in ("ada", "adaw"):
                updates.append(adafactor(options, weight, gradient, slots, count, rate))
            else:
                updates.append(adam(options, weight, gradient, slots, count, rate))
    return tf.group(updates)

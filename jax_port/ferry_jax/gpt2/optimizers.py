"""The schedules, and the old optimizers as Optax transformations."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ferry_core.gpt2 import hparams as names
from ferry_core.gpt2.job import Optimizer, Schedule
from ferry_jax.adam import scale_by_adam

Named = Mapping[str, jax.Array]

# The fields of Optax's states, and the slots that hold them in a checkpoint.
SLOTS = {
    "mu": names.ADAM_MEAN,
    "nu": names.ADAM_SQUARE,
    "rows": names.ADAFACTOR_ROWS,
    "columns": names.ADAFACTOR_COLUMNS,
    "squares": names.ADAFACTOR_SQUARE,
}


def learning_rate(options: Schedule, step: jax.Array, counter: jax.Array) -> jax.Array:
    """For the step after `step` finished ones."""
    if options.learning_rate_cos:
        return repeating_cosine(options, counter + options.learning_rate_initial_step)
    if options.learning_rate_decay_steps:
        return warmup_cosine(options, step + options.learning_rate_initial_step)
    return jnp.asarray(options.learning_rate)


def repeating_cosine(options: Schedule, position: jax.Array) -> jax.Array:
    """The swarm's. Its phase counts from 0, not from the end of warm-up, and its minimum is a floor."""
    warmup, period = options.learning_rate_warmup, options.learning_rate_period
    cosine = (1 + jnp.cos(jnp.pi * (position % period) / period)) / 2
    share = jnp.where(position < warmup, position / max(warmup, 1), cosine)
    return jnp.maximum(options.learning_rate * share, options.learning_rate_min)


def warmup_cosine(options: Schedule, position: jax.Array) -> jax.Array:
    """nanoGPT's: up from 0, then down to the minimum, where it stays."""
    warmup, peak, floor = options.learning_rate_warmup, options.learning_rate, options.learning_rate_min
    fallen = jnp.clip((position - warmup) / max(options.learning_rate_decay_steps - warmup, 1), 0, 1)
    cosine = floor + (peak - floor) * (1 + jnp.cos(jnp.pi * fallen)) / 2
    return jnp.where(position < warmup, peak * position / max(warmup, 1), cosine)


def tf1_adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    dialect: str = "tf1",
) -> optax.GradientTransformation:
    """`tf.train.AdamOptimizer`, which adds `eps` before the bias correction, where `optax.adam` adds it after."""
    return optax.chain(scale_by_adam(dialect, b1, b2, eps), optax.scale_by_learning_rate(learning_rate))


def tf1_adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    weight_decay: float = 1e-4,
    dialect: str = "tf1",
) -> optax.GradientTransformation:
    """`tf.contrib.opt.AdamWOptimizer`. Its decay is not scaled by the rate, and spares neither biases nor norms."""
    adam = tf1_adam(learning_rate, b1, b2, eps, dialect=dialect)
    return optax.chain(adam, optax.add_decayed_weights(-weight_decay))


class AdafactorState(NamedTuple):
    """Running means of squared gradients. Where a weight has no use for one, it holds a single zero."""

    count: jax.Array  # type: ignore[assignment]
    rows: Any
    columns: Any
    squares: Any


def tf1_adafactor(
    learning_rate: optax.ScalarOrSchedule, *, weight_decay: float = 0.0, decay_type: str = "adam"
) -> optax.GradientTransformation:
    """Adafactor without momentum. A matrix keeps only the means of its squared gradient's rows and columns.

    They forget as Adam's second moment does or, with `decay_type="pow"`, by t^-0.8. Weights decay as in `tf1_adamw`.
    """
    if decay_type not in ("adam", "pow"):
        raise ValueError(f"decay_type is adam or pow, not {decay_type!r}")

    def means(squares: Any) -> tuple[Any, Any, Any]:
        return (
            jax.tree.map(lambda x: x.mean(-1) if x.ndim >= 2 else jnp.zeros((), x.dtype), squares),
            jax.tree.map(lambda x: x.mean(-2) if x.ndim >= 2 else jnp.zeros((), x.dtype), squares),
            jax.tree.map(lambda x: x if x.ndim < 2 else jnp.zeros((), x.dtype), squares),
        )

    def init(weights: Any) -> AdafactorState:
        return AdafactorState(jnp.zeros([], jnp.int32), *means(optax.tree.zeros_like(weights)))

    def direction(gradient: Any, weight: Any, rows: Any, columns: Any, square: Any) -> jax.Array:
        if gradient.ndim < 2:
            scaled = gradient * jax.lax.rsqrt(square)
        else:
            by_row = jax.lax.rsqrt(rows / rows.mean(-1, keepdims=True))
            scaled = gradient * by_row[..., None] * jax.lax.rsqrt(columns)[..., None, :]
        return scaled / jnp.maximum(1, rms(scaled)) * jnp.maximum((1 - weight_decay) * rms(weight), 1e-3)

    def update(gradients: Any, state: Any, weights: Any = None) -> tuple[Any, AdafactorState]:
        t = (state.count + 1).astype(jnp.float32)
        newest = 0.001 / -jnp.expm1(t * jnp.log1p(-0.001)) if decay_type == "adam" else t**-0.8
        squares = jax.tree.map(lambda gradient: jnp.square(gradient) + 1e-30, gradients)
        slots: Any = optax.incremental_update(means(squares), state[1:], newest)
        return jax.tree.map(direction, gradients, weights, *slots), AdafactorState(state.count + 1, *slots)

    return optax.chain(
        optax.GradientTransformation(init, update),
        optax.scale_by_learning_rate(learning_rate),
        optax.add_decayed_weights(-weight_decay),
    )


def rms(x: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.square(x).mean())


def choose(options: Optimizer, rate: jax.Array, dialect: str) -> optax.GradientTransformation:
    decay = options.weight_decay

    def matrices(weights: Any) -> Any:
        return jax.tree.map(lambda weight: weight.ndim >= 2, weights)

    chosen = {
        "sgd": optax.sgd(rate),
        "adam": tf1_adam(rate, dialect=dialect),
        "adamw": tf1_adamw(rate, weight_decay=decay, dialect=dialect),
        "ada": tf1_adafactor(rate),
        "adaw": tf1_adafactor(rate, weight_decay=decay, decay_type="pow"),
        "nanogpt": optax.adamw(rate, b1=0.9, b2=0.95, eps=1e-8, weight_decay=decay, mask=matrices),
    }[options.optimizer]
    return optax.chain(optax.clip_by_global_norm(options.clip_norm), chosen) if options.clip_norm else chosen


def apply(optimizer: optax.GradientTransformation, state: Named, gradients: Named) -> Named:
    """The named weights and slots after one update."""
    weights = {name: state[name] for name in gradients}

    def stored_name(path: jax.tree_util.KeyPath) -> str:
        """Of a leaf of the optimizer's state: `....count`, or `....mu[weight's name]`."""
        *_, field, last = (jax.tree_util.keystr((key,), simple=True) for key in path)
        return names.OPTIMIZER_STEP if last == "count" else f"{last}/{SLOTS[field]}"

    before = jax.tree.map_with_path(lambda path, x: state.get(stored_name(path), x), optimizer.init(weights))
    updates, after = optimizer.update(gradients, before, weights)
    slots = {stored_name(path): x for path, x in jax.tree.leaves_with_path(after)}
    changed: Any = optax.apply_updates(weights, updates)
    changed |= {**slots, names.OPTIMIZER_STEP: state[names.OPTIMIZER_STEP] + 1}
    return {name: changed.get(name, tensor) for name, tensor in state.items()}

"""One training step and one scoring step, as pure functions, and their compiled forms for a `Layout`.

A step's questions are cut into `--shards` equal runs. Each shard's mean gradient is clipped on its own and
the results are summed, as the cores of a TPU did it. Here shards and devices are independent: as many
shards as divide the devices evenly run side by side, and the others follow in turn.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from ferry_core import xla
from ferry_core.swag.config import ADAM_MEAN, ADAM_SQUARE, GLOBAL_STEP, HEAD_WEIGHTS
from ferry_core.swag.pieces import Bucket, train_seats
from ferry_core.swag.plan import Plan
from ferry_jax.fast.layers import speed_up
from ferry_jax.layout import Layout
from ferry_jax.swag import optimizers
from ferry_jax.swag.model import BERT, BERTConfig, BERTMultipleChoice
from ferry_jax.swag.optimizers import Tensors
from ferry_jax.swag.packing import Inputs, Packer, packed_logits
from ferry_jax.weights import BERT_WITH_HEAD, fill, numbered, shapes_of

DEVICE_AXIS = 2  # of a training batch's grid: [turns, accumulated batches, devices]
# To rename a site is to change the masks of every run that resumes.
DROPOUT_SITES = {
    "bert.embeddings.dropout": "bert/embeddings",
    "bert.layers.{}.attention.dropout": "bert/encoder/layer_{}/attention/self",
    "bert.layers.{}.attention_output.dropout": "bert/encoder/layer_{}/attention/output",
    "bert.layers.{}.output.dropout": "bert/encoder/layer_{}/output",
    "dropout": HEAD_WEIGHTS,
}


class State(NamedTuple):
    weights: Tensors
    slots: optax.ScaleByAdamState  # its count is the global step

    @classmethod
    def from_named(cls, tensors: Mapping[str, Any], plan: Plan) -> State:
        weights, means, squares = (
            {name: tensors[name + suffix] for name in plan.weight_shapes()}
            for suffix in ("", f"/{ADAM_MEAN}", f"/{ADAM_SQUARE}")
        )
        return cls(weights, optax.ScaleByAdamState(tensors[GLOBAL_STEP], means, squares))

    def named(self) -> dict[str, Any]:
        slots: Any = self.slots
        return {
            **self.weights,
            **{f"{name}/{ADAM_MEAN}": mean for name, mean in slots.mu.items()},
            **{f"{name}/{ADAM_SQUARE}": square for name, square in slots.nu.items()},
            GLOBAL_STEP: slots.count,
        }


class Outcome(NamedTuple):
    loss: jax.Array  # before the update
    gradient_norm: jax.Array  # before clipping; the mean over shards
    learning_rate: jax.Array


def fast_model(plan: Plan, **numerics: Any) -> BERTMultipleChoice:
    """The shapes of a model with the speed tricks passed in. `numerics` replaces fields of its config."""
    job = plan.job
    chosen = {"gelu": job.gelu, "dtype": job.model.dtype, "precision": job.precision, **numerics}
    config = BERTConfig(**dataclasses.asdict(plan.config), **chosen)
    model = shapes_of(
        lambda rngs: BERTMultipleChoice(BERT(config, rngs=rngs), rngs=rngs, dropout=plan.head_dropout)
    )
    speed_up(model, numbered(DROPOUT_SITES, config.num_hidden_layers))
    return model


def loss(logits_QC: jax.Array, inputs: Inputs) -> jax.Array:
    """These questions' part of their shard's mean cross-entropy."""
    right_QC = jax.nn.one_hot(inputs.labels_Q, logits_QC.shape[-1], dtype=logits_QC.dtype)
    return -(inputs.share_Q * (right_QC * jax.nn.log_softmax(logits_QC)).sum(axis=-1)).sum()


def train_packer(plan: Plan, devices: int) -> Packer:
    return Packer(train_seats(plan, devices), plan.job.shards / plan.questions_per_step)


def shard_gradients(
    weights: Tensors, shard: Inputs, keys: jax.Array, model: BERTMultipleChoice
) -> tuple[jax.Array, Tensors]:
    """The mean loss of one shard [accumulated batches, its devices, ...], and its gradient."""

    def batch_loss(weights: Tensors, batch: Inputs, keys: jax.Array) -> jax.Array:
        def piece_loss(inputs: Inputs, key: jax.Array) -> jax.Array:
            return loss(packed_logits(filled, inputs, nnx.Rngs(dropout=key)), inputs)

        filled = fill(model, BERT_WITH_HEAD, weights)
        return _side_by_side(piece_loss, batch, keys).sum()

    return _sum_in_turn(functools.partial(jax.value_and_grad(batch_loss), weights), shard, keys)


def gradients(
    weights: Tensors, inputs: Inputs, key: jax.Array, model: BERTMultipleChoice, shards: int
) -> tuple[jax.Array, jax.Array, Tensors]:
    """The loss, the norm, and the sum of the shards' clipped gradients, for a batch from `train_packer`."""
    grid = inputs.ids_N.shape[:-1]
    abreast = shards // grid[0]

    def by_shard(x: jax.Array) -> jax.Array:
        return x.reshape(*grid[:DEVICE_AXIS], abreast, -1, *x.shape[len(grid) :]).swapaxes(1, 2)

    def one_shard(shard: Inputs, keys: jax.Array) -> tuple[jax.Array, jax.Array, Tensors]:
        mean_loss, raw = shard_gradients(weights, shard, keys, model)
        clipped, norm = optimizers.clip(raw)
        return mean_loss / shards, norm / shards, clipped

    def one_turn(shards: Inputs, keys: jax.Array) -> Any:
        return jax.tree.map(lambda x: x.sum(axis=0), _side_by_side(one_shard, shards, keys))

    return _sum_in_turn(one_turn, *jax.tree.map(by_shard, (inputs, jax.random.split(key, grid))))


def step_key(plan: Plan, step: Any) -> jax.Array:
    return jax.random.fold_in(jax.random.key(plan.job.training.seed), step)


def train_step(
    state: State, inputs: Inputs, plan: Plan, model: BERTMultipleChoice, adam: str
) -> tuple[State, Outcome]:
    step = state.slots.count
    mean_loss, norm, summed = gradients(state.weights, inputs, step_key(plan, step), model, plan.job.shards)
    rate = optimizers.learning_rate(jnp.asarray(step, mean_loss.dtype), plan)
    after = optimizers.update(optimizers.bert_adam(rate, dialect=adam), *state, summed)
    return State(*after), Outcome(mean_loss, norm, rate)


def score_step(weights: Tensors, inputs: Inputs, model: BERTMultipleChoice) -> jax.Array:
    """Logits [devices, questions, choices]."""
    return _side_by_side(functools.partial(packed_logits, fill(model, BERT_WITH_HEAD, weights)), inputs)


def _side_by_side(function: Callable[..., Any], *stacked: Any) -> Any:
    """`vmap`, without the axis of size 1 that would keep XLA from its plain matrix products."""
    if len(jax.tree.leaves(stacked)[0]) > 1:
        return jax.vmap(lambda *each: function(*each))(*stacked)
    return jax.tree.map(lambda x: x[None], function(*_first(stacked)))


def _sum_in_turn(function: Callable[..., Any], *stacked: Any) -> Any:
    """The sum of `function` along the first axis, with one item's activations alive at a time."""
    if len(jax.tree.leaves(stacked)[0]) == 1:
        return function(*_first(stacked))
    zeros = optax.tree.zeros_like(jax.eval_shape(function, *_first(stacked)))
    return jax.lax.scan(lambda total, each: (optax.tree.add(total, function(*each)), None), zeros, stacked)[0]


def _first(stacked: Any) -> Any:
    return jax.tree.map(lambda x: x[0], stacked)


def state_shapes(plan: Plan, layout: Layout) -> State:
    """The state as `ShapeDtypeStruct`s, each with its sharding."""
    weights: Any = {
        name: jax.ShapeDtypeStruct(shape, np.float32, sharding=layout.state(shape))
        for name, shape in plan.weight_shapes().items()
    }
    count: Any = jax.ShapeDtypeStruct((), np.int32, sharding=layout.replicated)
    return State(weights, optax.ScaleByAdamState(count, weights, weights))


def jit_train_step(plan: Plan, model: BERTMultipleChoice, layout: Layout, adam: str | None = None) -> Any:
    """`(state, inputs) -> (state, outcome)`. The old state's memory becomes the new one's."""
    adam = adam or optimizers.DIALECTS[plan.job.training.optimizer]
    state = jax.tree.map(lambda shape: shape.sharding, state_shapes(plan, layout))
    return jax.jit(
        functools.partial(train_step, plan=plan, model=model, adam=adam),
        in_shardings=(state, layout.rows(DEVICE_AXIS)),
        out_shardings=(state, layout.replicated),
        donate_argnums=0,
        compiler_options=xla.step_options(layout.platform),
    )


def jit_score_step(model: BERTMultipleChoice, layout: Layout) -> Any:
    return jax.jit(functools.partial(score_step, model=model), out_shardings=layout.replicated)


def lower_train_step(plan: Plan, layout: Layout, bucket: Bucket | None = None) -> Any:
    """The step, ready to compile, with nothing allocated. Without a `bucket`, every sequence is full."""
    packer, data = train_packer(plan, len(layout.devices)), plan.job.data
    full = Bucket(packer.seats.shape[-1] * data.num_labels * data.max_seq_length, data.max_seq_length)
    inputs = packer.shapes(data.num_labels, bucket or full)
    return jit_train_step(plan, fast_model(plan), layout).lower(state_shapes(plan, layout), inputs)

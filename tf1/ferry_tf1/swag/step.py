"""The gradients of one training step, as functions of plain tensors.

A step's questions are cut into `--shards` equal runs. Each shard's mean gradient is clipped on its own and
the results are summed. On a TPU a replica is normally one shard; anywhere else the shards follow in turn.
"""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, NamedTuple

import tensorflow as tf

from ferry_core.swag.plan import Plan
from ferry_tf1.scopes import using
from ferry_tf1.swag import masks, optimizers
from ferry_tf1.swag.model import BERTConfig, Key, multiple_choice
from ferry_tf1.swag.optimizers import Tensors


class Inputs(NamedTuple):
    """A batch of `Features`, as int32 tensors whose shapes are fully known: Q questions, C choices, T tokens."""

    ids_QCT: tf.Tensor
    mask_QCT: tf.Tensor
    segments_QCT: tf.Tensor
    labels_Q: tf.Tensor


def logits(weights: Tensors, inputs: Inputs, plan: Plan, key: Key = None) -> tf.Tensor:
    model, on_tpu = plan.job.model, plan.job.tpu.use_tpu
    config = BERTConfig(
        **dataclasses.asdict(plan.config), gelu=plan.job.gelu, dtype=model.dtype, on_tpu=on_tpu
    )
    with using(weights):
        return multiple_choice(*inputs[:3], config, key, plan.head_dropout)


def loss(logits_QC: tf.Tensor, inputs: Inputs) -> tf.Tensor:
    """The mean cross-entropy of these questions."""
    right_QC = tf.one_hot(inputs.labels_Q, logits_QC.shape[-1], dtype=logits_QC.dtype)
    return -tf.reduce_mean(tf.reduce_sum(right_QC * tf.nn.log_softmax(logits_QC), axis=-1))


def shard_gradients(
    weights: Tensors, shard: Inputs, keys_Q5: tf.Tensor, plan: Plan
) -> tuple[tf.Tensor, Tensors]:
    """The mean loss of one shard, and its gradient."""
    batches = plan.job.training.accumulate_gradients

    def one_batch(batch: Inputs, keys_Q5: tf.Tensor) -> tuple[tf.Tensor, Tensors]:
        local = {name: tf.identity(weight) for name, weight in weights.items()}  # inside any enclosing loop
        part = loss(logits(local, batch, plan, masks.of(keys_Q5, batch.mask_QCT, plan)), batch) / batches
        # Dense, because the norm of a gather's slices counts each occurrence of a word apart.
        dense = map(tf.convert_to_tensor, tf.gradients(part, list(local.values())))
        return part, dict(zip(local, dense))

    return _sum_in_turn(one_batch, shard, keys_Q5, batches, like=(0.0, weights))


def gradients(
    weights: Tensors, inputs: Inputs, keys_Q5: tf.Tensor, plan: Plan, replicas: int = 1
) -> tuple[tf.Tensor, tf.Tensor, Tensors]:
    """This replica's terms of the loss, the norm, and the sum of the shards' clipped gradients."""
    shards = plan.job.shards
    sharing = max(replicas // shards, 1)  # replicas to a shard
    terms = shards * sharing

    def one_shard(shard: Inputs, keys_Q5: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, Tensors]:
        mean_loss, raw = shard_gradients(weights, shard, keys_Q5, plan)
        if sharing == 1:
            clipped, norm = optimizers.clip(raw)
        else:
            groups = [list(range(first, first + sharing)) for first in range(0, replicas, sharing)]
            clipped, norm = optimizers.clip(
                {name: tf.tpu.cross_replica_sum(part, groups) / sharing for name, part in raw.items()}
            )
            clipped = {name: whole / sharing for name, whole in clipped.items()}
        return mean_loss / terms, norm / terms, clipped

    return _sum_in_turn(one_shard, inputs, keys_Q5, terms // replicas, like=(0.0, 0.0, weights))


def _sum_in_turn(
    function: Callable[[Inputs, tf.Tensor], Any], inputs: Inputs, keys_Q5: tf.Tensor, count: int, like: Any
) -> Any:
    """The sum of `function` over `count` equal runs of questions, with one's activations alive at a time."""
    if count == 1:
        return function(inputs, keys_Q5)
    size = int(inputs.labels_Q.shape[0]) // count
    stacked = [tf.reshape(x, [count, size, *x.shape[1:]]) for x in (*inputs, keys_Q5)]

    def add(index: tf.Tensor, total: Any) -> tuple[tf.Tensor, Any]:
        *piece, its_keys = (tf.gather(x, index) for x in stacked)
        return index + 1, tf.nest.map_structure(tf.add, total, function(Inputs(*piece), its_keys))

    zeros = tf.nest.map_structure(tf.zeros_like, like)
    return tf.while_loop(lambda index, _: index < count, add, (0, zeros), parallel_iterations=1)[1]

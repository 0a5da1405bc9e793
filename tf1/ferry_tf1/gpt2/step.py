"""The loss and one training step, as a graph with a replica of the model on each core."""

from __future__ import annotations

import functools
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from ferry_core.gpt2.job import Job
from ferry_core.gpt2.member import FLOAT16_LOSS_SCALE, StepInfo, trained_names
from ferry_core.gpt2.plan import batch_shape
from ferry_tf1.gpt2 import masks, model, optimizers
from ferry_tf1.gpt2.model import GPT2Config
from ferry_tf1.masks import Masks, OwnMasks
from ferry_tf1.scopes import using

Named = Mapping[str, tf.Tensor]


def own_noise(own: OwnMasks, shape: tuple[int, ...], chance: float, n_vocab: int) -> tf.Tensor:
    """The id that replaces each token, or -1."""
    others = tf.random.stateless_uniform(shape, own.seed("noise/what"), 0, n_vocab, tf.int32)
    return tf.where_v2(tf.random.stateless_uniform(shape, own.seed("noise/where")) < chance, others, -1)


def training_loss(
    config: GPT2Config, tokens_BT: tf.Tensor, labels_BT: tf.Tensor, key: Masks, call_block: Callable
) -> tf.Tensor:
    """The mean cross-entropy. The last token may lack a label."""
    x_BTE = model.hidden(tokens_BT, config, key, call_block=call_block)
    logits_BTV = model.logits(x_BTE[:, : labels_BT.shape[1]], config)
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels_BT, logits=logits_BTV))


def token_scores(
    config: GPT2Config, tokens_BT: tf.Tensor, positions_BK: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """The cross-entropy of the tokens at `positions_BK`, and whether each was the likeliest."""
    x_BTE = model.hidden(tokens_BT[:, : config.n_ctx], config)
    logits_BKV = model.logits(tf.gather(x_BTE, positions_BK - 1, batch_dims=1), config)
    labels_BK = tf.gather(tokens_BT, positions_BK, batch_dims=1)
    losses_BK = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels_BK, logits=logits_BKV)
    return losses_BK, tf.equal(tf.argmax(logits_BKV, axis=-1, output_type=tf.int32), labels_BK)


class Replica(NamedTuple):
    device: str | None
    state: Mapping[str, tf.Variable]


class Recomputation:
    """Memory-saving gradients: keep only each block's input, and build the block again on the way back."""

    def __init__(self, is_on: bool) -> None:
        self._is_on = is_on
        self._blocks: list[tuple[Callable, tf.VariableScope, tf.Tensor, tf.Tensor]] = []

    def call_block(self, block: Callable[[tf.Tensor], tf.Tensor], x_NE: tf.Tensor) -> tf.Tensor:
        if not self._is_on:
            return block(x_NE)
        self._blocks.append((block, tf.get_variable_scope(), x_NE, tf.stop_gradient(block(x_NE))))
        return self._blocks[-1][-1]

    def gradients(self, loss: tf.Tensor, weights: list[tf.Tensor], **options: Any) -> list[tf.Tensor]:
        """Like `tf.gradients`, which is all it is if no block was run here."""
        pieces, top, incoming = [], loss, None
        for block, scope, x_NE, y_NE in reversed(self._blocks):
            incoming, *piece = tf.gradients(top, [y_NE, *weights], incoming, **options)
            pieces.append(piece)
            # Without the dependency, TF would run the copy early, and hold it.
            with tf.control_dependencies([incoming]), tf.variable_scope(scope, reuse=True):
                top = block(tf.identity(x_NE))
        pieces.append(tf.gradients(top, weights, incoming, **options))
        return [total([piece for piece in column if piece is not None]) for column in zip(*pieces)]


def loss_and_gradients(
    job: Job, config: GPT2Config, state: Named, windows_BT: tf.Tensor, noise_BT: tf.Tensor, key: Masks
) -> tuple[tf.Tensor, Named]:
    """Of one core's rows."""
    scale = FLOAT16_LOSS_SCALE if config.dtype == "float16" else 1.0
    tape = Recomputation(job.optimizer.memory_saving_gradients)
    tokens_BT = windows_BT[:, :-1] if job.data.shifted_targets else windows_BT
    if job.regularization.noise:
        tokens_BT = tf.where(noise_BT < 0, tokens_BT, noise_BT)
    weights = {name: tf.identity(state[name]) for name in config.weight_shapes()}
    with using(weights):
        loss = training_loss(config, tokens_BT, windows_BT[:, 1:], key, tape.call_block)
    trained = trained_names(job, config)
    scaled = tape.gradients(
        scale * loss,
        [weights[name] for name in trained],
        colocate_gradients_with_ops=job.tf1.colocate_gradients,
        gate_gradients=not job.tf1.ungate_gradients,
        aggregation_method=tf.AggregationMethod.EXPERIMENTAL_TREE,  # in pairs: see `total`
    )
    return loss, {name: divide(gradient, scale) for name, gradient in zip(trained, scaled)}


class TrainStep:
    """Core i takes the i-th block of rows. Every core then applies the mean gradient to its own weights."""

    def __init__(self, job: Job, config: GPT2Config, replicas: Sequence[Replica]) -> None:
        shape = batch_shape(job, config)
        self._windows_BT = tf.placeholder(tf.int32, [shape.rows, shape.length], "windows")
        self._key = tf.placeholder(tf.int32, [2], "key")
        self._noise_BT = tf.placeholder(
            tf.int32, [shape.rows, shape.length - job.data.shifted_targets], "noise"
        )
        self._chance, self._n_vocab = job.regularization.noise, config.n_vocab
        self._has_own_masks = job.tf1.dropout_masks == "tf1"
        self._step = tf.placeholder(tf.int32, [], "step")
        self._counter = tf.placeholder(tf.int32, [], "counter")
        self._rate_scale = tf.placeholder(tf.float32, [], "rate_scale")
        self.rate = self._rate_scale * optimizers.learning_rate(job.schedule, self._step, self._counter)

        by_core = []
        for core, (replica, rows_BT) in enumerate(zip(replicas, tf.split(self._windows_BT, len(replicas)))):
            with tf.device(replica.device), tf.name_scope(f"core{core:04}"):
                by_core.append(
                    loss_and_gradients(job, config, replica.state, rows_BT, *self._draws(core, len(replicas)))
                )
        self.loss = total([loss for loss, _ in by_core]) / len(replicas)
        gradients = [named for _, named in by_core]
        self._clear_sums = self._add_to_sums = None
        if shape.accumulated > 1:
            gradients = self._accumulate(replicas, gradients)

        def mean_on(replica: Replica) -> Named:
            with tf.device(replica.device):
                count = len(replicas) * (1 if job.optimizer.sum_gradients else shape.accumulated)
                return {
                    name: divide(total([each[name] for each in gradients]), count) for name in gradients[0]
                }

        self.gradients = mean_on(replicas[0])
        # The original updated weights that its backward pass still needed, and so was not repeatable.
        ready = tf.group(self.loss, *self.gradients.values())
        updates = []
        for replica in replicas:
            mean = mean_on(replica) if job.tf1.colocate_sum else self.gradients
            with tf.device(replica.device), tf.control_dependencies([ready]):
                updates.append(optimizers.apply(job.optimizer, replica.state, mean, self.rate))
        self.update = tf.group(updates)

    def _draws(self, core: int, cores: int) -> tuple[tf.Tensor, Masks]:
        """One core's noise and dropout masks."""
        noise_BT = tf.split(self._noise_BT, cores)[core]
        if not self._has_own_masks:
            return noise_BT, masks.JaxMasks(self._key, core, cores)
        own = OwnMasks(OwnMasks(self._key).seed(f"core{core}"))
        return own_noise(own, noise_BT.shape.as_list(), self._chance, self._n_vocab), own

    def _feed(self, windows_BT: np.ndarray, key: np.ndarray) -> dict[tf.Tensor, Any]:
        feed = {self._windows_BT: windows_BT, self._key: key.view(np.int32)}
        if self._chance and not self._has_own_masks:
            feed[self._noise_BT] = masks.noise(
                key, self._noise_BT.shape.as_list(), self._chance, self._n_vocab
            )
        return feed

    def _accumulate(self, replicas: Sequence[Replica], gradients: Sequence[Named]) -> list[Named]:
        """Each core's gradients, added to its sums of the step's earlier batches."""
        sums: list[tf.Variable] = []
        added = []
        for replica, named in zip(replicas, gradients):
            with tf.device(replica.device):
                held = {
                    name: tf.Variable(tf.zeros(replica.state[name].shape), use_resource=True)
                    for name in named
                }
                added.append({name: tf.identity(held[name].assign_add(named[name])) for name in named})
            sums += held.values()
        self._clear_sums = tf.variables_initializer(sums)
        self._add_to_sums = tf.group([tensor for named in added for tensor in named.values()])
        return list(added)

    def run(
        self, run: Callable[..., Any], windows_ABT: np.ndarray, info: StepInfo, also: Any = ()
    ) -> tuple[float, float, Any]:
        """Take the step through `run(fetches, feeds)`. Returns the loss, the rate, and the values of `also`."""
        feeds = list(map(self._feed, windows_ABT, info.keys(len(windows_ABT))))
        if self._clear_sums is not None:
            run(self._clear_sums, {})
        earlier = [run([self.loss, self._add_to_sums], feed)[0] for feed in feeds[:-1]]
        now = {self._step: info.step, self._counter: info.counter, self._rate_scale: info.rate_scale}
        loss, rate, fetched, _ = run([self.loss, self.rate, also, self.update], {**feeds[-1], **now})
        return float(np.mean([*earlier, loss])), float(rate), fetched


def total(terms: Sequence[tf.Tensor]) -> tf.Tensor:
    """From left to right. AddN starts with whichever buffer is free, so its rounding varies between runs."""
    return functools.reduce(tf.add, terms)


def divide(x: tf.Tensor, by: float) -> tf.Tensor:
    return x if by == 1 else x / by

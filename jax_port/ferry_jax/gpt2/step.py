"""The loss and one training step, as pure functions of named state."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from ferry_core.gpt2.job import Optimizer, Schedule
from ferry_core.gpt2.member import FLOAT16_LOSS_SCALE, StepInfo
from ferry_jax import weights
from ferry_jax.fast import linear
from ferry_jax.fast.cross_entropy import summed_cross_entropy
from ferry_jax.fast.dropout import site_key
from ferry_jax.fast.layers import speed_up, stored
from ferry_jax.gpt2 import branches, kernels, optimizers
from ferry_jax.gpt2.model import GPT2, Block, GPT2Config
from ferry_jax.gpt2.optimizers import Named
from ferry_jax.layout import Layout

# To rename a site is to change the masks of every run that resumes.
DROPOUT_SITES = {
    "dropout": "model/embeddings",
    "h.{}.attn.attn_dropout": "model/h{}/attn",
    "h.{}.attn.dropout": "model/h{}/attn/c_proj",
    "h.{}.mlp.dropout": "model/h{}/mlp/c_proj",
}


def fast_model(config: GPT2Config, layout: Layout, recompute: bool) -> GPT2:
    """The shapes of a model with the speed tricks passed in. `weights.fill` gives it weights."""

    def by_rows(x_BTE: jax.Array) -> jax.Array:
        """Keep activations split by row, so that FSDP moves the weights to them and not the reverse."""
        return jax.lax.with_sharding_constraint(x_BTE, layout.rows())

    def call_block(
        block: Block, x_BTE: jax.Array, rngs: nnx.Rngs | None, cache: Any, first: Any
    ) -> jax.Array:
        if cache:  # sampling, which may have fewer rows than there are devices
            return block(x_BTE, rngs, cache, first)
        call = functools.partial(block, rngs=rngs)
        return by_rows((jax.checkpoint(call) if recompute else call)(by_rows(stored(x_BTE))))

    model = weights.shapes_of(lambda rngs: GPT2(config, rngs=rngs))
    speed_up(model, weights.numbered(DROPOUT_SITES, config.n_layer))
    model.set_attributes(attend=functools.partial(kernels.attend, layout), call_block=call_block)
    return model


def add_noise(tokens_BT: jax.Array, chance: float, n_vocab: int, key: jax.Array) -> jax.Array:
    if chance == 0:
        return tokens_BT
    swapped_BT = jax.random.bernoulli(site_key(key, "noise/where"), chance, tokens_BT.shape)
    others_BT = jax.random.randint(site_key(key, "noise/what"), tokens_BT.shape, 0, n_vocab)
    return jnp.where(swapped_BT, others_BT, tokens_BT)


def training_loss(
    model: GPT2, tokens_BT: jax.Array, labels_BT: jax.Array, key: jax.Array, layout: Layout
) -> jax.Array:
    """The mean cross-entropy. The last token may lack a label."""
    x_BTE = model.hidden(tokens_BT, nnx.Rngs(dropout=key))
    # A label of -1 adds nothing, and keeps every shape a round one.
    padded_BT = jnp.pad(labels_BT, [(0, 0), (0, x_BTE.shape[1] - labels_BT.shape[1])], constant_values=-1)
    product = linear.Product(model.config.dtype, model.config.precision)

    def summed(x_BTE: jax.Array, labels_BT: jax.Array, wte_VE: jax.Array) -> jax.Array:
        return summed_cross_entropy(x_BTE.reshape(labels_BT.size, -1), labels_BT.ravel(), wte_VE, product)[
            None
        ]

    each_devices = layout.on_each_device(summed, split=(True, True, False))
    return each_devices(x_BTE, padded_BT, model.wte.embedding[...]).sum() / labels_BT.size


def token_scores(model: GPT2, tokens_BT: jax.Array, positions_BK: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The cross-entropy of the tokens at `positions_BK`, and whether each was the likeliest."""
    x_BTE = model.hidden(tokens_BT[:, : model.config.n_ctx])
    return _scores(model, x_BTE, positions_BK - 1, jnp.take_along_axis(tokens_BT, positions_BK, axis=1))


def branch_scores(
    model: GPT2, tokens_BT: jax.Array, branches_BT: jax.Array, sources_BK: jax.Array, labels_BK: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The same for `labels_BK`, each as the token after the one at `sources_BK`, in rows with branches."""
    return _scores(model, branches.hidden(model, tokens_BT, branches_BT), sources_BK, labels_BK)


def _scores(model: GPT2, x_BTE: jax.Array, sources_BK: Any, labels_BK: Any) -> tuple[jax.Array, jax.Array]:
    logits_BKV = model.logits(jnp.take_along_axis(x_BTE, sources_BK[..., None], axis=1))
    losses_BK = optax.softmax_cross_entropy_with_integer_labels(logits_BKV, labels_BK)
    return losses_BK, logits_BKV.argmax(-1) == labels_BK


class Inputs(NamedTuple):
    """A `StepInfo` as numbers and arrays, which jit can trace. A is the number of accumulated batches."""

    step: Any
    counter: Any
    rate_scale: Any
    keys_A2: Any

    @classmethod
    def at(cls, info: StepInfo, batches: int) -> Inputs:
        return cls(info.step, info.counter, info.rate_scale, info.keys(batches))


@dataclass(frozen=True, eq=False)
class TrainStep:
    model: GPT2  # only its shapes
    layout: Layout
    trained: list[str]
    shifted: bool  # windows are one token longer than the model's input
    noise: float
    optimizer: Optimizer
    schedule: Schedule
    adam: str  # the dialect

    def __call__(self, state: Named, windows_ABT: jax.Array, inputs: Inputs) -> tuple[Named, Any, Any]:
        """The new state, the loss before the update, and the learning rate."""
        loss, gradients = self.accumulate(state, windows_ABT, inputs.keys_A2)
        rate = inputs.rate_scale * optimizers.learning_rate(self.schedule, inputs.step, inputs.counter)
        optimizer = optimizers.choose(self.optimizer, rate, self.adam)
        return optimizers.apply(optimizer, state, gradients), loss, rate

    def loss_and_gradients(self, state: Named, windows_BT: jax.Array, key: jax.Array) -> tuple[Any, Named]:
        """Of one batch. The mean over all rows is also the mean over cores; XLA adds the all-reduce."""
        config, key = self.model.config, jax.random.wrap_key_data(key, impl="threefry2x32")
        scale = FLOAT16_LOSS_SCALE if config.dtype == "float16" else 1.0
        tokens_BT = add_noise(
            windows_BT[:, :-1] if self.shifted else windows_BT, self.noise, config.n_vocab, key
        )

        def scaled_loss(trained: Named) -> jax.Array:
            model = weights.fill(self.model, weights.GPT2, {**state, **trained})
            return scale * training_loss(model, tokens_BT, windows_BT[:, 1:], key, self.layout)

        scaled = jax.value_and_grad(scaled_loss)({name: state[name] for name in self.trained})
        return jax.tree.map(lambda x: x / scale, scaled)

    def accumulate(self, state: Named, windows_ABT: jax.Array, keys_A2: jax.Array) -> tuple[Any, Named]:
        """The mean loss of a step's batches, and the mean or the sum of their gradients."""
        if len(windows_ABT) == 1:
            return self.loss_and_gradients(state, windows_ABT[0], keys_A2[0])

        def add(total: Any, batch: tuple[jax.Array, jax.Array]) -> tuple[Any, None]:
            return optax.tree.add(total, self.loss_and_gradients(state, *batch)), None

        zeros = jnp.float32(0), {name: jnp.zeros_like(state[name]) for name in self.trained}
        (loss, sums), _ = jax.lax.scan(add, zeros, (windows_ABT, keys_A2))
        count = 1 if self.optimizer.sum_gradients else len(windows_ABT)
        return loss / len(windows_ABT), jax.tree.map(lambda x: x / count, sums)

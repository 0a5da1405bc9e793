"""Each fast path computes what its plain definition does, gradients included."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from ferry_core import xla
from ferry_jax.fast import blocked_attention, cross_entropy, dropout, layers, linear
from ferry_jax.gpt2 import kernels, model

PRODUCT = linear.Product()


@pytest.fixture(params=[False, True], ids=["AVX2", "AVX-512"])
def either_cpu(request, monkeypatch):
    monkeypatch.setattr(xla, "has_avx512", lambda: request.param)


def attend(q, k, v):
    return model.attend(q, k, v, model.GPT2Config(), None, None)


def random(*shape, seed):
    return jnp.asarray(np.random.RandomState(seed).normal(size=shape), jnp.float32)


def assert_same_with_gradients(fast, plain, *inputs):
    def both(function):
        output, back = jax.vjp(function, *inputs)
        return output, back(random(*output.shape, seed=9))

    for got, wanted in zip(
        *(jax.tree.leaves(jax.jit(functools.partial(both, f))()) for f in (fast, plain)), strict=True
    ):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(
    ("fast", "length"),
    [
        (lambda *qkv: blocked_attention.blocked_attention(*qkv, None, PRODUCT), 600),
        (functools.partial(kernels.splash, interpret=True), 384),
        (functools.partial(kernels.cudnn, implementation="xla"), 64),
    ],
    ids=["blocks", "the TPU kernel, interpreted", "the call to cuDNN, on XLA"],
)
def test_causal_attention(fast, length):
    inputs = [random(1, 2, length, 64, seed=seed) for seed in range(3)]
    assert_same_with_gradients(fast, attend, *inputs)


def test_blocks_drop_the_same_weights_on_the_way_back(monkeypatch, either_cpu):
    monkeypatch.setattr(blocked_attention, "MIN_BLOCK", 4)
    drop = dropout.Site(jax.random.key(0), 0.5, "attn")
    keep_GTS = np.zeros((2, 7, 7), np.float32)
    keep_GTS[:, :4, :4], keep_GTS[:, 4:] = (drop(jnp.ones(shape)).mT for shape in ((2, 4, 4), (2, 7, 3)))
    assert set(keep_GTS[:, 4:].ravel()) == {0, 2}

    def plain(q, k, v):
        weights = attend(q, k, jnp.broadcast_to(jnp.eye(7), (1, 2, 7, 7)))
        return (weights * keep_GTS) @ v

    inputs = [random(1, 2, 7, 8, seed=seed) for seed in range(3)]
    assert_same_with_gradients(
        lambda *qkv: blocked_attention.blocked_attention(*qkv, drop, PRODUCT), plain, *inputs
    )


def test_the_dense_layer_and_the_norm(either_cpu):
    def build():
        return nnx.Sequential(
            nnx.Linear(3, 4, rngs=nnx.Rngs(0)), model.norm(model.GPT2Config(n_embd=4), nnx.Rngs(0))
        )

    def of_weights(shapes):
        return lambda x, *weights: jax.tree.unflatten(jax.tree.structure(shapes), weights)(x)

    plain, fast = nnx.eval_shape(build), nnx.eval_shape(build)
    layers.speed_up(fast, {})
    assert fast.layers[0].dot_general is linear.dot_general and type(fast.layers[1]) is layers.LayerNorm
    weights = [random(*leaf.shape, seed=seed) for seed, leaf in enumerate(jax.tree.leaves(plain))]
    assert_same_with_gradients(of_weights(fast), of_weights(plain), random(2, 5, 3, seed=7), *weights)


@pytest.mark.parametrize("chunk", [64, 5], ids=["one chunk", "uneven chunks"])
def test_cross_entropy_without_whole_logits(monkeypatch, either_cpu, chunk):
    monkeypatch.setattr(cross_entropy, "CHUNK", chunk)
    labels = np.random.RandomState(0).randint(-1, 11, 23)
    assert (labels == -1).any()

    def plain(x, wte):
        return (optax.softmax_cross_entropy_with_integer_labels(x @ wte.T, labels) * (labels >= 0)).sum()

    def fast(x, wte):
        return cross_entropy.summed_cross_entropy(x, jnp.asarray(labels), wte, PRODUCT)

    assert_same_with_gradients(fast, plain, random(23, 8, seed=1), random(11, 8, seed=2))


def test_dropouts_masks_are_as_good_as_independent_coin_flips():
    ones, rate = np.ones((512, 768)), 0.1
    sigma = 1 / np.sqrt(ones.size)  # of the correlation between two independent masks
    sites = [(0, "model/h0/mlp"), (1, "model/h0/mlp"), (0, "model/h1/mlp"), (1, "model/h1/mlp")]
    outputs = [np.asarray(dropout.drop(ones, jax.random.key(seed), rate, site)) for seed, site in sites]
    for output in outputs:
        np.testing.assert_allclose(np.unique(output), [0, 1 / (1 - rate)], rtol=1e-6)
        assert abs(output.mean() - 1) < 4 * sigma * np.sqrt(rate / (1 - rate))
    shifted = [np.roll(outputs[0], shift) for shift in (1, 2, 64, 768, 1 << 16)]
    for one, other in itertools.combinations([*outputs, *shifted], 2):
        assert abs(np.corrcoef(one.ravel(), other.ravel())[0, 1]) < 4 * sigma

"""Defaults on which ports go wrong, each on the smallest input that shows it, against plain arithmetic."""

import math

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from ferry_jax.adam import scale_by_adam
from ferry_jax.fast.layers import LayerNorm
from ferry_jax.gpt2 import model as gpt2
from ferry_jax.swag import model as bert


def first_step(adam, gradient):
    gradient = jnp.float32(gradient)
    return float(adam.update(gradient, adam.init(gradient))[0])


def test_tf_adds_epsilon_before_bias_correction_and_optax_after():
    assert first_step(scale_by_adam("tf1", 0.9, 0.999, 1e-8), 1e-8) == pytest.approx(0.03065, rel=1e-3)
    for adam in (scale_by_adam("optax", 0.9, 0.999, 1e-8), optax.scale_by_adam()):
        assert first_step(adam, 1e-8) == pytest.approx(0.5, rel=1e-4)


def test_berts_adam_has_no_bias_correction():
    assert first_step(scale_by_adam("bert", 0.9, 0.999, 1e-6), 1) == pytest.approx(10**0.5, rel=1e-4)


def test_the_two_gelus_differ_by_less_than_a_usual_tolerance():
    x = np.linspace(-6, 6, 1201, dtype=np.float32)
    exact = [value * (1 + math.erf(value / 2**0.5)) / 2 for value in x.tolist()]
    np.testing.assert_allclose(bert.activation(x, bert.BERTConfig()), exact, atol=2e-6)
    mlp = nnx.eval_shape(lambda: gpt2.MLP(gpt2.GPT2Config(), nnx.Rngs(0)))
    assert np.abs(mlp.gelu(x) - np.array(exact)).max() == pytest.approx(4.7e-4, rel=0.02)


@pytest.mark.parametrize(
    ("model", "config", "epsilon"),
    [
        (gpt2, gpt2.GPT2Config(n_embd=64, dtype="float16"), 1e-5),
        (bert, bert.BERTConfig(hidden_size=64, dtype="float16"), 1e-12),
    ],
    ids=["GPT-2", "BERT"],
)
@pytest.mark.parametrize(("mean", "deviation", "tolerance"), [(0, 1e-3, 1e-5), (1000, 0.01, 0.05)])
def test_layer_norm_keeps_small_variances(model, config, epsilon, mean, deviation, tolerance):
    x = np.random.default_rng(0).normal(mean, deviation, (4, 64)).astype(np.float32)
    wide = x.astype(np.float64)
    exact = (wide - wide.mean(-1, keepdims=True)) / np.sqrt(wide.var(-1, keepdims=True) + epsilon)
    stock = model.norm(config, nnx.Rngs(0))
    for norm in (stock, LayerNorm(stock)):
        np.testing.assert_allclose(norm(jnp.asarray(x)), exact, atol=tolerance)

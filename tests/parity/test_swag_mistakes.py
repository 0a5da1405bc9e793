"""The true SWAG port passes, and each planted mistake fails where it was planted."""

import dataclasses

import numpy as np
import pytest

from ferry import backends
from ferry_jax.swag import optimizers
from ferry_parity.comparison import UNJUDGED, compare
from support.parity import Altered, Swag, grafted, where
from support.swag import features

pytestmark = pytest.mark.tf1


@pytest.fixture(scope="module")
def tf1():
    with backends.start("tf1") as backend:
        yield Swag(backend)


@pytest.fixture(scope="module")
def port():
    with backends.start("jax") as backend:
        yield Swag(backend)


@pytest.fixture(scope="module")
def recorded(tf1):
    return tf1.trace()


@pytest.mark.slow
def test_the_port_passes_on_twenty_seeds(tf1, port):
    for seed in range(20):
        flags = {"seed": seed, "init_checkpoint": "False" if seed % 2 else None}
        result = compare(tf1.trace(**flags), port.trace(**flags))
        assert result.passed, f"seed {seed}\n{result.summary()}"


def test_only_the_biases_that_a_softmax_cancels_go_unjudged(recorded, port):
    rows = compare(recorded, port.trace()).rows
    assert {row.name for row in rows if row.status == UNJUDGED and row.kind == "update"} == {
        "bert/encoder/layer_0/attention/self/key/bias",
        "bert/encoder/layer_1/attention/self/key/bias",
        "output_bias",
    }


def test_both_models_give_the_same_activations_in_the_same_order(tf1, port):
    theirs, ours = (each.tracer.activations(features("default_train")[:4]) for each in (tf1, port))
    assert list(ours) == list(theirs) and len(ours) == 2 + 2 * 10 + 2


def test_a_gradient_that_should_be_zero_is_held_to_it(recorded, port):
    def gradients(batch):
        return {**port.tracer.gradients(batch), "output_bias": np.float32([1e-4])}

    result = compare(recorded, port.trace(Altered(port.tracer, gradients=gradients)))
    assert where(result) == "gradient output_bias in pinned step 1"


def test_the_other_gelu_is_found(recorded, port):
    tracer = grafted(port, Swag(port.backend, {"gelu": "tanh"}), "_activations")
    first = "activation bert/encoder/layer_0/intermediate in pinned step 1"
    assert where(compare(recorded, port.trace(tracer))) == first


def test_a_mean_for_the_sum_over_shards_is_found(recorded, port):
    def gradients(batch):
        return {name: summed / 2 for name, summed in port.tracer.gradients(batch).items()}

    result = compare(recorded, port.trace(Altered(port.tracer, gradients=gradients)))
    assert where(result) == "gradient output_weights in pinned step 1"


def test_bias_correction_is_found_though_warm_up_starts_at_zero(recorded, port):
    tracer = grafted(port, Swag(port.backend, {"adam": "optax"}), "_step")
    first = "update bert/embeddings/word_embeddings in pinned step 2"
    assert where(compare(recorded, port.trace(tracer))) == first


def test_a_decay_mask_that_forgets_the_norms_is_found(recorded, port, monkeypatch):
    monkeypatch.setattr(
        optimizers, "is_decayed", lambda weights: {name: "bias" not in name for name in weights}
    )
    first = compare(recorded, port.trace(grafted(port, Swag(port.backend), "_step"))).first_divergence
    assert first.kind == "update" and first.name.startswith("bert/embeddings/LayerNorm/")


@pytest.mark.slow
def test_no_weight_decay_is_found_at_berts_own_rate(tf1, port, monkeypatch):
    recorded = Swag(tf1.backend, learning_rate=2e-5).trace()
    assert compare(recorded, Swag(port.backend, learning_rate=2e-5).trace()).passed
    monkeypatch.setattr(optimizers, "is_decayed", lambda weights: dict.fromkeys(weights, False))
    result = compare(recorded, Swag(port.backend, learning_rate=2e-5).trace())
    assert result.first_divergence.kind == "update" and "weight decay" in result.detail()


def test_ignored_segments_are_found(recorded, port):
    def activations(questions):
        return port.tracer.activations(dataclasses.replace(questions, segment_ids=0 * questions.segment_ids))

    result = compare(recorded, port.trace(Altered(port.tracer, activations=activations)))
    assert where(result) == "activation bert/embeddings in pinned step 1"

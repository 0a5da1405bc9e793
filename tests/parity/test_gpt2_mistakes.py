"""The true GPT-2 port passes, and each planted mistake fails where it was planted."""

import copy
import dataclasses

import numpy as np
import pytest

from ferry import backends
from ferry_parity.comparison import compare
from support.parity import Altered, Gpt2, grafted, where

pytestmark = pytest.mark.tf1

SQUARE = "model/h1/attn/c_proj/w"


@pytest.fixture(scope="module")
def tf1():
    with backends.start("tf1") as backend:
        yield Gpt2(backend)


@pytest.fixture(scope="module")
def port():
    with backends.start("jax") as backend:
        yield Gpt2(backend)


@pytest.fixture(scope="module")
def recorded(tf1):
    return tf1.trace()


def with_member(port, **methods):
    """The port's compiled tracer around a member that misbehaves."""
    tracer = copy.copy(port.tracer)
    tracer.member = Altered(port.tracer.member, **methods)
    return tracer


def transposed(tensors):
    return {name: value.swapaxes(1, 2) if name == SQUARE else value for name, value in tensors.items()}


@pytest.mark.slow
def test_the_port_passes_on_twenty_seeds(tf1, port):
    for seed in range(20):
        flags = {"seed": seed, "fresh_model": seed % 2 == 1}
        result = compare(tf1.trace(**flags), port.trace(**flags))
        assert result.passed, f"seed {seed}\n{result.summary()}"
        assert len(result.stages()) == 10 and len(result.judged) == len(result.rows)


def test_products_run_at_the_highest_precision(port):
    products = [line for line in port.tracer.member.lower().as_text().splitlines() if "dot_general" in line]
    assert products and all("precision = [HIGHEST, HIGHEST]" in line for line in products)


@pytest.mark.parametrize(
    ("settings", "scope"),
    [
        ({"numerics": {"layer_norm_epsilon": 1e-6}}, "ln_1"),
        ({"numerics": {"dtype": "bfloat16"}}, "attn/c_attn"),
        ({"n_head": 4}, "attn/heads"),
        ({"numerics": {"gelu": "erf"}}, "mlp/gelu"),
    ],
    ids=["flax epsilon", "bfloat16", "head count", "erf"],
)
def test_a_mistake_in_the_model_is_found(recorded, port, settings, scope):
    tracer = grafted(port, Gpt2(port.backend, **settings), "_activations")
    assert where(compare(recorded, port.trace(tracer))) == f"activation model/h0/{scope} in pinned step 1"


@pytest.mark.parametrize(
    ("settings", "weight"),
    [
        (
            {"numerics": {"adam": "optax"}},
            "wte",
        ),  # the first with gradients small enough for epsilon to matter
        ({"numerics": {"adam": "bert"}}, "wpe"),
        ({"optimizer": "adam"}, "wpe"),
    ],
    ids=["optax adam", "no bias correction", "no decay"],
)
def test_a_mistake_in_the_optimizer_is_found(recorded, port, settings, weight):
    tracer = grafted(port, Gpt2(port.backend, **settings), "member")
    assert where(compare(recorded, port.trace(tracer))) == f"update model/{weight} in pinned step 1"


def test_a_sum_for_the_mean_over_cores_is_found(recorded, port):
    def step(batch, info):
        taken = port.tracer.step(batch, info)
        return taken._replace(gradients={name: 2 * mean for name, mean in taken.gradients.items()})

    result = compare(recorded, port.trace(Altered(port.tracer, step=step)))
    assert where(result) == "gradient model/ln_f/b in pinned step 1"


def test_a_matrix_transposed_by_the_converter_is_found(recorded, port):
    tracer = with_member(port, write=lambda tensors: port.tracer.member.write(transposed(tensors)))
    assert where(compare(recorded, port.trace(tracer))) == f"starting weight {SQUARE}"


def test_a_matrix_transposed_inside_the_model_is_found(recorded, port):
    member = port.tracer.member
    tracer = with_member(
        port,
        write=lambda tensors: member.write(transposed(tensors)),
        read=lambda names: transposed(member.read(names)),
    )
    assert where(compare(recorded, port.trace(tracer))) == "activation model/h1/attn/c_proj in pinned step 1"


def test_a_schedule_off_by_one_is_found(recorded, port):
    def step(batch, info):
        return port.tracer.member.step(batch, dataclasses.replace(info, counter=info.counter - 1))

    assert (
        where(compare(recorded, port.trace(with_member(port, step=step)))) == "learning_rate in pinned step 1"
    )


def test_moments_that_are_not_carried_over_are_found(recorded, port):
    def step(batch, info):
        port.tracer.member.reset_optimizer()
        return port.tracer.member.step(batch, info)

    result = compare(recorded, port.trace(with_member(port, step=step)))
    assert where(result) == "slot model/wpe/Adam in pinned step 2"


def test_an_update_lost_in_the_free_run_is_found(recorded, port):
    def step(batch, info):
        before = port.tracer.member.read([SQUARE])
        outcome = port.tracer.member.step(batch, info)
        port.tracer.member.write(before)
        return outcome

    tracer = Altered(port.tracer, member=Altered(port.tracer.member, step=step))  # pinned steps bypass it
    assert where(compare(recorded, port.trace(tracer))) == "loss in free step 2"


def test_one_wrong_number_in_a_large_gradient_is_found(recorded, port):
    def step(batch, info):
        taken = port.tracer.step(batch, info)
        wte = np.array(taken.gradients["model/wte"])
        wte[batch[0, 0, 0], 5] = 0
        return taken._replace(gradients={**taken.gradients, "model/wte": wte})

    result = compare(recorded, port.trace(Altered(port.tracer, step=step)))
    assert where(result) == "gradient model/wte in pinned step 1"


def test_other_batches_are_named_as_the_cause(recorded, port):
    result = compare(recorded, port.trace(seed=1))
    assert where(result) == "input tokens in pinned step 1"
    assert "--seed" in result.summary()

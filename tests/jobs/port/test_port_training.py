"""The port check on what a few ordinary steps do not show, and on going on from its result."""

import numpy as np
import optax
import pytest
from flax import nnx

import ferry

pytestmark = pytest.mark.tf1


class Block(nnx.Module):
    def __init__(self, rngs, heads=2):
        self.n1, self.n2 = (nnx.LayerNorm(8, epsilon=1e-5, rngs=rngs) for _ in range(2))
        self.att = nnx.MultiHeadAttention(heads, 8, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(8, 32, rngs=rngs), nnx.Linear(32, 8, rngs=rngs)

    def __call__(self, x):
        x = x + self.att(self.n1(x))
        return x + self.down(nnx.relu(self.up(self.n2(x))))


def check(old, model, loss, **keywords):
    return ferry.check_port(old / "run", model, loss, batches=old / "batches.npz", steps=1, **keywords)


def test_a_fused_kernel_is_split_for_multi_head_attention(small_run):
    model = nnx.Sequential(Block(nnx.Rngs(0)), Block(nnx.Rngs(1)))
    result = check(
        small_run("fused_transformer", 2), model, lambda model, batch: (model(batch["x"]) ** 2).mean()
    )
    assert result.passed, result.summary()
    assert result.weight_map["layers/1/att/key/kernel"] == "h1/c_attn/kernel[:, 8:16], reshaped"


@pytest.mark.slow
def test_a_map_that_leaves_weights_over_on_both_sides_is_doubted(small_run):
    model = nnx.Sequential(Block(nnx.Rngs(0)), Block(nnx.Rngs(1)))
    model.layers[1].up, model.layers[1].down = (
        nnx.Linear(8, 33, rngs=nnx.Rngs(0)),
        nnx.Linear(33, 8, rngs=nnx.Rngs(0)),
    )
    result = check(
        small_run("fused_transformer", 2), model, lambda model, batch: (model(batch["x"]) ** 2).mean()
    )
    assert not result.passed and "not sure of its weight map" in result.summary() and "h1/up/" in result.doubt


def normed(momentum):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Conv(2, 3, (1, 1), use_bias=False, rngs=rngs),
        nnx.BatchNorm(3, momentum=momentum, epsilon=1e-3, rngs=rngs),
    )


def loss(model, batch):
    return ((model(batch["x"]) - batch["x"][..., :1]) ** 2).mean()


def clipped(limit):
    return optax.chain(optax.clip_by_global_norm(limit), optax.sgd(0.1, 0.5))


@pytest.mark.parametrize(
    ("momentum", "optimizer", "words"),
    [
        (0.99, None, "momentum is 0.9 in the graph and about 0.99 in the port"),
        (0.9, optax.sgd(0.1, 0.5), "The graph clips by a global norm of 100"),
        pytest.param(0.9, clipped(50.0), "clip differently", marks=pytest.mark.slow),
    ],
)
def test_another_momentum_or_an_idle_clip_fails(small_run, momentum, optimizer, words):
    result = check(small_run("clipped_batch_norm"), normed(momentum), loss, optimizer=optimizer)
    assert not result.passed and words in result.detail()


def test_training_goes_on_from_the_result_with_nnx_or_with_optax(small_run):
    old, transform = small_run("clipped_batch_norm"), clipped(100.0)
    result = check(old, normed(0.9), loss, optimizer=transform)
    assert result.passed and "moving averages" in result.compared and "n / (n - 1)" in result.summary()
    first, second = ({"x": x} for x in np.load(old / "batches.npz")["x:0"][:2])
    grads, params = nnx.grad(loss)(result.model, first), nnx.state(result.model, nnx.Param)
    for form in (lambda x: x, nnx.as_pure):
        updates, _ = transform.update(form(grads), result.opt_state, form(params))
        model = nnx.clone(result.model)
        nnx.update(model, optax.apply_updates(form(params), updates))
        assert loss(model, second) == pytest.approx(np.load(old / "losses.npy")[1], abs=1e-5)
    assigned = nnx.Optimizer(result.model, transform, wrt=nnx.Param)
    assigned.opt_state = result.opt_state
    for optimizer in (assigned, result.optimizer):
        model = nnx.clone(result.model)
        step = nnx.jit(lambda model, optimizer, batch: optimizer.update(model, nnx.grad(loss)(model, batch)))
        step(model, optimizer, first)
        step(model, optimizer, second)
        third = {"x": np.load(old / "batches.npz")["x:0"][2]}
        assert loss(model, third) == pytest.approx(np.load(old / "losses.npy")[2], abs=1e-5)


def test_the_outline_has_wiring_momentum_clipping_and_the_schedule(cli, small_run):
    said = cli("inspect", small_run("clipped_batch_norm") / "run", "--outline").stdout
    assert "momentum 0.9" in said and "clip by global norm, max_norm 100" in said
    said = cli("inspect", small_run("keras_layers", 3) / "run", "--outline").stdout
    assert "from conv2d, batch_normalization: add" in said and "0.01 * (0.5 ** floor(step / 2))" in said


def test_the_outline_of_accumulated_gradients_has_the_model(cli, graphs):
    said = cli("inspect", graphs / "gpt2_accumulate" / "run", "--outline").stdout
    assert (
        "h0 .. h1, 2 times" in said
        and "attention (heads 2, causal)" in said
        and "sum over the step's calls" in said
    )

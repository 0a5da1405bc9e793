"""Every flag that changes the arithmetic does the same on TF1 and on JAX, and does something."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from ferry import backends
from ferry.gpt2.presets import build_job
from ferry_core.gpt2.member import StepInfo
from support import gpt2

pytestmark = pytest.mark.tf1

NAMES = list(gpt2.HPARAMS.weight_shapes())


@pytest.fixture(scope="module")
def both():
    with backends.start("tf1") as tf1, backends.start("jax") as jax:
        yield tf1, jax


def run(backend, accumulate=1, **flags):
    flags = {"optimizer": "sgd", "learning_rate": 0.05, **flags}
    member = gpt2.member(backend, batch_size=4 // accumulate, accumulate_gradients=accumulate, **flags)
    return steps(member, gpt2.batches()[:4].reshape(4, accumulate, -1, 32))


def steps(member, batches):
    """Four steps' losses, and what they did to the weights."""
    before = member.read(NAMES)
    losses = [
        float(member.step(batch, StepInfo(step, 1 + 4 * step)).loss) for step, batch in enumerate(batches)
    ]
    after = member.read(NAMES)
    return np.array(losses), np.concatenate(
        [gpt2.without_key_bias(n, after[n] - before[n]).ravel() for n in NAMES]
    )


def distance(one, other):
    return np.linalg.norm(one[1] - other[1]) / np.linalg.norm(other[1])


@pytest.fixture(scope="module")
def plain(both):
    return run(both[1])


def test_cores_accumulation_and_recomputation_leave_the_step_as_it_is(both, plain):
    tuning = {"colocate_gradients": True, "colocate_sum": True, "ungate_gradients": True}
    for backend in both:
        split = run(backend, accumulate=2, max_cores=2, memory_saving_gradients=True, fsdp=True, **tuning)
        np.testing.assert_allclose(split[0], plain[0], rtol=0, atol=5e-6)
        assert distance(split, plain) < 2e-5


def test_summed_gradients_are_the_mean_at_a_higher_rate_and_a_frozen_norm_stays(both, plain):
    for backend in both:
        assert distance(run(backend, accumulate=2, sum_gradients=True, learning_rate=0.025), plain) < 2e-5
        moved = run(backend, freeze_final_norm=True)[1]
        norm = 2 * gpt2.HPARAMS.n_embd
        assert not moved[-norm:].any() and moved[-norm - 1]


def test_nanogpts_arithmetic_agrees_with_optax_on_both(both):
    import jax
    import optax

    from ferry import flax
    from ferry_jax.weights import GPT2, named

    def loss(model, windows):
        logits = model(windows[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()

    schedule = optax.warmup_cosine_decay_schedule(0, 0.01, 1, 3, 0.001)
    first = weights = flax.load(gpt2.MODEL)
    matrices = jax.tree.map(lambda weight: weight.ndim > 1, weights)
    adamw = optax.adamw(schedule, b2=0.95, weight_decay=0.5, mask=lambda _: matrices)
    optimizer = optax.chain(optax.clip_by_global_norm(0.3), adamw)

    @jax.jit
    def step(weights, state, windows):
        updates, state = optimizer.update(jax.grad(loss)(weights, windows), state, weights)
        return optax.apply_updates(weights, updates), state

    state = optimizer.init(weights)
    for windows in gpt2.batches()[:4]:
        weights, state = step(weights, state, windows)
    change = named(jax.tree.map(np.subtract, weights, first), GPT2)
    moved = np.concatenate([gpt2.without_key_bias(name, change[name][1]).ravel() for name in NAMES])

    flags = {
        "optimizer": "nanogpt",
        "weight_decay": 0.5,
        "clip_norm": 0.3,
        "shifted_targets": True,
        "sample_ctx": 31,
    }
    rates = {
        "learning_rate": 0.01,
        "learning_rate_min": 0.001,
        "learning_rate_warmup": 1,
        "learning_rate_decay_steps": 3,
    }
    for backend in both:
        assert distance(run(backend, **flags, **rates), (None, moved)) < 1e-4


@pytest.mark.slow
def test_adaw_agrees_between_back_ends_and_decays_once(both):
    flags = {"optimizer": "adaw", "weight_decay": 0.01}
    assert distance(*(run(backend, learning_rate=0.02, **flags) for backend in both)) < 1e-4
    member = gpt2.member(both[1], learning_rate=0, **flags)
    before = member.read(NAMES)
    member.step(gpt2.batches()[:1], StepInfo())
    for name, after in member.read(NAMES).items():
        np.testing.assert_allclose(after, 0.99 * before[name], rtol=1e-6)


@pytest.mark.parametrize(("dtype", "rounding"), [("bfloat16", 2**-8), ("float16", 2**-11)])
def test_half_precision_is_off_by_its_own_rounding_and_no_more(both, plain, dtype, rounding):
    for backend in both:
        assert rounding / 4 < distance(run(backend, dtype=dtype), plain) < 16 * rounding


RATES = {"attn_dropout": 0.1, "res_dropout": 0.2, "embd_dropout": 0.3, "noise": 0.1}


def test_tf1_draws_the_masks_of_jax_on_any_cores_and_in_every_block_of_attention(both):
    hparams = dataclasses.replace(gpt2.HPARAMS, n_ctx=300, n_layer=1)
    batch = np.random.default_rng(0).integers(hparams.n_vocab, size=(2, 4, 301))
    flags = {"batch_size": 4, "accumulate_gradients": 2, "shifted_targets": True, "optimizer": "sgd", **RATES}
    losses = []
    for backend, cores in zip(both, (2, 1), strict=True):
        job = build_job({**flags, "max_cores": cores})
        member = backend.create("gpt2.member:Member", job, hparams)
        member.reset_optimizer()
        random = np.random.default_rng(1)
        member.write({name: random.normal(0, 0.5, shape) for name, shape in hparams.weight_shapes().items()})
        losses.append([float(member.step(batch, StepInfo(step, rate_scale=0.0)).loss) for step in range(2)])
    assert losses[0] == pytest.approx(losses[1], abs=1e-5) and abs(losses[0][0] - losses[0][1]) > 1e-3


def test_dropout_and_noise_follow_from_seed_step_and_member_as_in_every_release(both):
    """Or a run that an earlier ferry stopped would go on with other masks. The losses are those of 0.1.0."""
    released = {
        "tf1": [7.783081, 7.547579, 7.900122, 7.661244],
        "jax": [7.819617, 7.502109, 7.836205, 7.564352],
    }
    for backend, masks in zip((both[0], *both), ("tf1", "jax", "jax"), strict=True):
        rates = {**RATES, "dropout_masks": masks}
        member, recomputing = (
            gpt2.member(backend, optimizer="sgd", learning_rate=0.05, memory_saving_gradients=again, **rates)
            for again in (False, True)
        )
        infos = [
            StepInfo(rate_scale=0.0, **each) for each in ({}, {"step": 1}, {"seed": 1}, {"member": 1}, {})
        ]
        *losses, again = (float(member.step(gpt2.batches()[:1], info).loss) for info in infos)
        assert losses == pytest.approx(released[masks], abs=2e-5) and again == losses[0]

        # A block that is computed again on the way back draws the same masks.
        assert distance(*(steps(each, gpt2.batches()[:4, None]) for each in (recomputing, member))) < 2e-5


def test_a_tf1_run_whose_record_names_no_masks_keeps_tensorflows_own(cli):
    flags = (
        "gpt2",
        "train",
        "--model_name",
        gpt2.MODEL,
        "--dataset",
        gpt2.DATASET,
        "--seed=1",
        "--dropout=0.3",
    )
    cli(*flags, "--backend=tf1", "--dropout_masks=tf1", "--steps=3", "--save_every=1", "--run_name=whole")
    record = Path(shutil.copytree("checkpoint/whole", "checkpoint/old"), "job.json")
    stored = json.loads(record.read_text())
    del stored["flags"]["dropout_masks"]
    record.write_text(json.dumps(stored))
    cli(*flags, "--steps=4", "--run_name=whole", "--dropout_masks=tf1")
    cli(*flags, "--steps=4", "--run_name=old")
    assert list(gpt2.losses("checkpoint/old")) == list(gpt2.losses("checkpoint/whole"))
    assert json.loads(record.read_text())["flags"]["dropout_masks"] == "tf1"

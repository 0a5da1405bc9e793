import functools

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from ferry_convert import open_checkpoint
from ferry_core.swag.features import Features
from ferry_core.swag.pieces import MAX_BUCKETS, Bucket, choose_buckets
from ferry_core.swag.plan import fresh_weights
from ferry_jax.layout import Layout
from ferry_jax.swag import optimizers, step
from ferry_jax.swag.model import BERT, BERTMultipleChoice
from ferry_jax.swag.packing import Packer, packed_logits
from ferry_jax.swag.step import loss
from ferry_jax.weights import BERT_WITH_HEAD, fill
from support import swag

PLAN = swag.plan()
TRAIN, VAL = swag.features("default_train"), swag.features("default_val")
ROOMY = [Bucket(11 * 4 * 40, 40)]


@pytest.fixture(scope="module")
def weights():
    return dict(open_checkpoint(swag.MODEL))


@functools.partial(jax.jit, static_argnames="plan")
def scores(weights, inputs, plan=PLAN):
    return packed_logits(fill(step.fast_model(plan), BERT_WITH_HEAD, weights), inputs)


def packed(features, buckets=ROOMY):
    return Packer(np.arange(len(features)), share=1 / len(features)).pack(features, buckets)


@pytest.mark.parametrize("name", ["default_val", "endingonly_val", "wikihow_val"])
def test_logits_are_the_tutorials(weights, name):
    ours = scores(weights, packed(swag.features(name)))
    np.testing.assert_allclose(ours, swag.logits(f"init_{name}"), atol=swag.LOGIT_TOLERANCE, rtol=0)


def test_the_other_gelu_misses_the_tolerance(weights):
    ours = scores(weights, packed(VAL), plan=swag.plan(gelu="tanh"))
    assert np.abs(ours - swag.logits("init_default_val")).max() > 3 * swag.LOGIT_TOLERANCE


def test_shuffling_the_endings_shuffles_the_logits(weights):
    order = [2, 0, 3, 1]
    shuffled = Features(
        VAL.input_ids[:, order], VAL.input_mask[:, order], VAL.segment_ids[:, order], VAL.labels
    )
    np.testing.assert_allclose(
        scores(weights, packed(shuffled)), scores(weights, packed(VAL))[:, order], atol=1e-6
    )


def test_an_untrained_model_has_a_loss_near_ln_4():
    inputs = packed(VAL)
    assert loss(scores(fresh_weights(PLAN.weight_shapes(), PLAN), inputs), inputs) == pytest.approx(
        np.log(4), abs=0.01
    )


def test_packing_gives_the_loss_and_gradients_of_the_plain_padded_model(weights):
    batch, config = TRAIN[:4], step.fast_model(PLAN).bert.config
    inputs = packed(batch, [Bucket(608, 48)])
    plain = nnx.eval_shape(lambda: BERTMultipleChoice(BERT(config, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(0)))

    def padded(weights):
        return fill(plain, BERT_WITH_HEAD, weights)(batch.input_ids, batch.input_mask, batch.segment_ids)

    ours, theirs = (
        jax.jit(jax.value_and_grad(lambda weights, logits=logits: loss(logits(weights), inputs)))(weights)
        for logits in (functools.partial(scores, inputs=inputs), padded)
    )
    for one, other in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(one, other, atol=2e-6, rtol=1e-5)


def test_a_few_buckets_hold_every_batch_with_little_to_spare():
    random = np.random.RandomState(0)
    lengths = np.clip(random.gamma(9, 3, (3000, 16, 1)) + random.randint(0, 6, (3000, 16, 4)), 5, 128).astype(
        int
    )
    needs = [Packer(np.arange(16)).need(batch) for batch in lengths]
    buckets = choose_buckets(needs)
    used = [next(b for b in buckets if b.tokens >= n.tokens and b.length >= n.length) for n in needs]
    assert len(buckets) == MAX_BUCKETS
    assert sum(bucket.tokens for bucket in used) < 1.1 * lengths.sum()
    assert len(choose_buckets(needs[:20])) == 1


@pytest.mark.parametrize(
    ("shards", "devices", "batches"), [(1, 8, 1), (8, 1, 2), (4, 6, 3), (2, 8, 1), (3, 8, 2)]
)
def test_every_question_has_one_seat_and_no_device_mixes_shards(shards, devices, batches):
    plan = swag.plan(questions=72, train_batch_size=24, shards=shards, accumulate_gradients=batches)
    seats = step.train_packer(plan, devices).seats
    assert sorted(seats[seats >= 0]) == list(range(24 * batches))
    for turn in seats.reshape(len(seats), batches, shards // len(seats), -1):
        for shard in turn.swapaxes(0, 1):
            assert len(set(shard[shard >= 0] // (24 * batches // shards))) == 1


def test_a_step_on_eight_devices_with_fsdp_and_accumulation_sums_each_shards_clipped_gradient(weights):
    plan, layout = (
        swag.plan(layers=1, train_batch_size=6, accumulate_gradients=2, shards=6),
        Layout(jax.devices(), fsdp=True),
    )
    weights = {name: weights[name] for name in plan.weight_shapes()}
    packer, bucket = step.train_packer(plan, 8), Bucket(160, 40)
    compiled = step.lower_train_step(plan, layout, bucket).compile()
    shapes = step.state_shapes(plan, layout).named()
    state = {n: layout.put(weights.get(n, np.zeros(s.shape, s.dtype)), s.sharding) for n, s in shapes.items()}
    after, outcome = compiled(step.State.from_named(state, plan), packer.pack(TRAIN[:12], [bucket]))

    one_shard = jax.jit(jax.value_and_grad(lambda w, inputs: loss(scores(w, inputs, plan=plan), inputs)))
    losses, raw = zip(*(one_shard(weights, packed(TRAIN[n : n + 2])) for n in range(0, 12, 2)), strict=True)
    norms = [np.sqrt(sum(np.square(np.asarray(g)).sum() for g in each.values())) for each in raw]
    summed = {
        n: sum(np.asarray(g[n]) / max(norm, 1) for g, norm in zip(raw, norms, strict=True)) for n in weights
    }
    assert outcome.loss == pytest.approx(np.mean(losses), abs=1e-6)
    assert outcome.gradient_norm == pytest.approx(np.mean(norms), rel=1e-5)
    assert (
        swag.largest_gap({name: np.asarray(mean) / 0.1 for name, mean in after.slots.mu.items()}, summed)
        < 1e-5
    )
    assert not after.weights["bert/pooler/dense/kernel"].is_fully_replicated
    assert all(tensor.is_deleted() for tensor in state.values())


def test_bfloat16_rounds_the_products_and_nothing_else(weights):
    ours = scores(weights, packed(VAL), plan=swag.plan(dtype="bfloat16"))
    assert ours.dtype == np.float32
    assert 1e-4 < np.abs(ours - swag.logits("init_default_val")).max() < 0.1


def test_adam_has_no_bias_correction_and_spares_biases_and_norms_from_decay():
    shapes = swag.plan(layers=1).weight_shapes()
    ones = {name: np.ones((1,) * len(shape), np.float32) for name, shape in shapes.items()}
    update = functools.partial(optimizers.update, optimizers.bert_adam(1.0))
    after, _ = jax.jit(update)(ones, optax.scale_by_adam().init(ones), ones)
    for name, weight in after.items():
        is_spared = "LayerNorm" in name or "bias" in name
        assert 1 - weight.item() == pytest.approx(3.1622 if is_spared else 3.1722, abs=1e-4), name

import threading
import tracemalloc

import numpy as np
import pytest

from ferry_core import events
from ferry_core.gpt2.hparams import Hparams
from ferry_core.gpt2.plan import Cursor, Position, Start
from ferry_core.gpt2.swarm import deltas
from ferry_core.gpt2.swarm.averaging import Sum
from ferry_core.gpt2.swarm.coordinator import ConnectedSwarm
from ferry_core.gpt2.tracing import lockstep
from support import fake_swarm as fake
from support.fake_swarm import FIRST, SLOT, WEIGHT


def in_lockstep(folder, count, stride=1.0, **flags):
    plan = fake.plan(folder, **flags)
    members = [fake.Member(plan, stride) for _ in range(count)]
    return lockstep(plan, *members), members


def moved(weights, name=WEIGHT):
    return float((weights[name] - FIRST[name]).mean())


def test_lockstep_averages_after_each_member_has_taken_its_steps(tmp_path):
    result, members = in_lockstep(tmp_path, 3, sync_every=2, steps=11, batch_size=4)
    assert [step.step for step in result.steps] == list(range(1, 12))
    assert [step.member for step in result.steps] == (["worker0", "worker1", "worker2"] * 4)[:11]
    before_each_step = [0, 0, 0, 1, 2, 3, 4, 4, 4, 5, 6]
    assert result.losses == pytest.approx(before_each_step, abs=1e-2)
    assert moved(result.weights) == pytest.approx((6 + 8 + 7) / 3)
    assert all(np.array_equal(member.state[WEIGHT], result.weights[WEIGHT]) for member in members)
    assert [float(member.state[SLOT].mean()) for member in members] == [4, 4, 3]  # slots are never averaged
    assert [(info.step, info.counter) for info in members[1].infos] == [
        (1, 5),
        (4, 17),
        (7, 29),
        (10, 41),
    ]


def test_frozen_embeddings_take_no_part(tmp_path):
    _, members = in_lockstep(tmp_path, 2, sync_every=1, steps=2, only_train_transformer_layers=True)
    assert [round(moved(member.state, "model/wte")) for member in members] == [1, 2]


def test_no_averaging_leaves_members_apart(tmp_path):
    result, members = in_lockstep(tmp_path, 2, sync_every=1, steps=6, no_averaging=True)
    assert [moved(member.state) for member in members] == pytest.approx([3, 6])
    assert moved(result.weights) == pytest.approx(3)


def test_the_outer_optimizer_is_nesterov_and_its_momentum_is_saved(tmp_path):
    flags = {"sync_every": 1, "outer_learning_rate": 0.7, "outer_momentum": 0.9}
    expected = momentum = 0.0
    for _ in range(4):
        momentum = 0.9 * momentum + 1.5
        expected += 0.7 * (1.5 + 0.9 * momentum)
    plan = fake.plan(tmp_path, steps=4, **flags)
    run = fake.finished(plan, fake.Fleet(plan, 2))
    start = Start(run.of(events.Saved)[-1].path, None, True, Position.read(run.last_save()), True)
    plan = fake.plan(tmp_path, start=start, steps=8, **flags)
    assert moved(fake.finished(plan, fake.Fleet(plan, 2)).last_save()) == pytest.approx(expected, rel=1e-5)


def test_bfloat16_halves_the_traffic_and_keeps_updates_that_are_far_below_a_weights_last_bit(tmp_path):
    def train(dtype, steps):
        (tmp_path / dtype).mkdir()
        plan = fake.plan(tmp_path / dtype, sync_every=1, steps=steps, transfer_dtype=dtype)
        run = fake.finished(plan, fake.Fleet(plan, 2, stride=1e-6, seconds=0))
        first, second = (member.state[WEIGHT] for member in run.fleet.members.values())
        assert np.array_equal(first, second) and np.array_equal(first, run.group.averaged.weights[WEIGHT])
        return moved(run.last_save()), run.group.averager.bytes_moved

    (whole, whole_bytes), (halved, halved_bytes) = train("float32", 20), train("bfloat16", 20)
    assert halved == pytest.approx(whole, rel=1e-2) and whole == pytest.approx(15e-6, rel=1e-2)
    assert halved_bytes / whole_bytes == pytest.approx((1 + 9 / 2) / 10)  # the first cycle sets the anchors


def test_changes_round_to_the_nearest_even_and_keep_what_is_not_finite():
    values = np.array([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, -3.0, np.inf, np.nan], np.float32)
    values[-1:].view(np.uint32)[0] = 0x7FFFFFFF  # a NaN that rounding would carry over into zero
    zero = np.zeros_like(values)
    with np.errstate(invalid="ignore"):
        decoded = deltas.decode(deltas.encode(values, zero), zero)
    np.testing.assert_array_equal(decoded, [1, 1 + 2**-6, 1 + 2**-7, -3, np.inf, np.nan])


def test_a_bad_copy_is_left_out_for_that_tensor_only():
    total = Sum()
    assert total.add({"a": np.array([1.0, np.nan]), "b": np.array([1.0]), "c": np.array([np.inf])}) == [
        "a",
        "c",
    ]
    assert total.add({"a": np.array([3.0, 5.0]), "b": np.array([2.0]), "c": np.array([np.nan])}) == ["c"]
    assert {name: mean.tolist() for name, mean in total.means().items()} == {"a": [3, 5], "b": [1.5]}


def test_free_members_are_averaged_as_they_train_and_end_at_the_mean(tmp_path):
    plan = fake.plan(tmp_path)
    with fake.running(plan, fake.Fleet(plan, 3)) as run:
        fake.until(lambda: run.group.averager.cycles >= 3)
        first = run.fleet.members["worker0"]
        assert moved(first.state) > 1.2 * len(first.infos)  # alone, it would move by one a step
    steps = run.of(events.Step)
    assert [step.step for step in steps] == list(range(1, len(steps) + 1))
    assert {step.member for step in steps} == set(run.fleet.members)
    assert all(
        np.array_equal(each.state[WEIGHT], run.last_save()[WEIGHT]) for each in run.fleet.members.values()
    )


def test_a_swarm_of_one_is_never_set_back_and_saves_the_very_step(tmp_path):
    plan = fake.plan(tmp_path, steps=45, save_every=10, val_every=20, sample_every=15)
    run = fake.finished(plan, fake.Fleet(plan, 1))
    assert run.fleet.members["worker0"].writes == 1
    for saved in run.of(events.Saved):
        assert moved(run.fleet.open_checkpoint(saved.path)) == pytest.approx(saved.step)
    assert [saved.step for saved in run.of(events.Saved)] == [10, 20, 30, 40, 45]
    assert [(each.step, each.scores["val_loss"]) for each in run.of(events.Validation)] == [
        (20, 20),
        (40, 40),
    ]
    assert [each.step for each in run.of(events.Sampled)] == [15, 30, 45]


def test_a_save_in_mid_round_does_not_change_the_result(tmp_path):
    expected, _ = in_lockstep(tmp_path, 3, sync_every=2, steps=14)
    plan = fake.plan(tmp_path, sync_every=2, steps=14, save_every=4)
    run = fake.finished(plan, fake.Fleet(plan, 3))
    assert [saved.step for saved in run.of(events.Saved)] == [4, 8, 12, 14]
    assert [step.loss for step in run.of(events.Step)] == expected.losses
    assert np.array_equal(run.last_save()[WEIGHT], expected.weights[WEIGHT])


def test_the_coordinator_holds_no_more_for_more_members(tmp_path):
    class Hollow(fake.Member):
        def write(self, tensors):
            pass

        def read(self, names):
            return {name: np.ones(shapes[name], np.float32) for name in names}

    hparams = Hparams(n_vocab=1 << 15, n_ctx=8, n_embd=8, n_head=1, n_layer=1)
    shapes, plan = hparams.weight_shapes(), fake.plan(tmp_path, hparams, sync_every=1, optimizer="sgd")
    fleet = fake.Fleet(plan, 60)
    fleet._make = lambda: Hollow(plan)
    with ConnectedSwarm(fleet, plan.job.swarm).coordinating(Cursor(plan), plan, events.ignore) as group:
        group.begin(threading.Event())
        tracemalloc.start()
        group.averager.cycle_at_rest()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert group.averager.bytes_moved > 120 * 2**20 and peak < 16 * 2**20  # of copies of 1 MB


def diloco(weights, inner_step, members, rounds, local_steps, rate, momentum):
    """Algorithm 1 of Douillard et al. (2023), with Nesterov's look-ahead in Sutskever's form."""
    velocity = np.zeros_like(weights)
    for _ in range(rounds):
        ends = []
        for member in range(members):
            local = weights
            for _ in range(local_steps):
                local = inner_step(local, member)
            ends.append(local)
        step = rate * (np.mean(ends, axis=0) - weights)
        velocity = momentum * velocity + step
        weights = weights + momentum * velocity + step
    return weights


@pytest.mark.parametrize("rate, momentum", [(0.7, 0.9), (0.5, 0), (1, 0)])
def test_lock_step_is_diloco_when_each_members_gradient_depends_on_its_weights(
    tmp_path, monkeypatch, rate, momentum
):
    def descend(weights, member):
        return weights - 0.05 * (member + 1) * np.tanh(2 * weights - member)

    def step(self, batch, info):
        self.state.update({name: descend(self.state[name], info.member) for name in fake.FIRST})
        return fake.Outcome(1.0, 1.0)

    monkeypatch.setattr(fake.Member, "step", step)
    plan = fake.plan(
        tmp_path, steps=3 * 4 * 5, sync_every=4, outer_learning_rate=rate, outer_momentum=momentum
    )
    saved = fake.finished(plan, fake.Fleet(plan, 3)).last_save()
    for name, first in fake.FIRST.items():
        np.testing.assert_allclose(saved[name], diloco(first, descend, 3, 5, 4, rate, momentum), atol=1e-5)

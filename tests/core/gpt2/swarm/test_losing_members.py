import time

import numpy as np
import pytest

from ferry_core import events
from ferry_core.errors import JobFailed, UserError
from ferry_core.gpt2.plan import Cursor
from ferry_core.gpt2.swarm import connection
from ferry_core.gpt2.swarm.coordinator import ConnectedSwarm
from support import fake_swarm as fake
from support.fake_swarm import FIRST, SLOT, WEIGHT, until

PACES = pytest.mark.parametrize("sync_every", [0, 2])


@PACES
@pytest.mark.parametrize("transfer_dtype", ["float32", "bfloat16"])
def test_the_killed_the_frozen_and_the_poisoned_all_come_back(tmp_path, sync_every, transfer_dtype):
    plan = fake.plan(tmp_path, sync_every=sync_every, member_timeout=1, transfer_dtype=transfer_dtype)
    fleet = fake.Fleet(plan, 4)
    with fake.running(plan, fleet) as run:
        until(lambda: run.group.averager.cycles >= 2)
        frozen = fleet.members["worker1"]
        fleet.kill("worker0")
        fleet.down.add("worker1")
        frozen.awake.clear()
        fleet.members["worker2"].state[SLOT][:] = np.nan
        while not run.said("worker2: "):  # a write of the mean may have washed it out
            fleet.members["worker2"].state[WEIGHT][:] = np.nan
            run.steps_on(1)
        until(lambda: run.states() == ["lost", "lost", "training", "training"])
        assert run.said("worker0 is lost: it was killed") and run.said("worker1 is lost: no answer")
        run.steps_on()
        fleet.down.clear()
        frozen.awake.set()  # its late answer must count for nothing
        until(lambda: run.states() == ["training"] * 4)
        assert run.said("worker0 has joined, with the weights and optimizer state of worker")
        assert fleet.members["worker0"].state[SLOT].min() > len(fleet.members["worker0"].infos)
    steps = run.of(events.Step)
    assert [step.step for step in steps] == list(range(1, len(steps) + 1))
    assert np.isfinite([step.loss for step in steps]).all()
    assert all(member.is_finite() for member in fleet.members.values())
    assert all(np.array_equal(each.state[WEIGHT], run.last_save()[WEIGHT]) for each in fleet.members.values())


def test_a_fresh_member_trains_but_counts_for_nothing_until_it_has_seen_a_cycle(tmp_path):
    plan = fake.plan(tmp_path)
    with fake.running(plan, fake.Fleet(plan, 1)) as run:
        run.steps_on()
        run.group.execute("add", ["worker1"])
        until(lambda: run.states() == ["training", "fresh"])
        until(lambda: run.states() == ["training", "training"])
        run.steps_on()
    counted = [step for step in run.of(events.Step) if step.member == "worker1"]
    assert 0 < len(counted) < len(run.fleet.members["worker1"].infos)


@PACES
@pytest.mark.parametrize("count", [1, 2])
def test_with_every_member_gone_the_run_saves_waits_and_goes_on(tmp_path, sync_every, count):
    plan = fake.plan(tmp_path, sync_every=sync_every, val_every=3, sample_every=2)
    fleet = fake.Fleet(plan, count)
    with fake.running(plan, fleet) as run:
        until(lambda: run.group.averager.cycles >= 2)
        fleet.kill(*fleet.members)
        until(lambda: run.of(events.Saved))
        saved = run.last_save()
        assert SLOT not in saved and (saved[WEIGHT] - FIRST[WEIGHT]).min() > 1
        assert run.said("no member is training")
        before = len(run.of(events.Step))
        fleet.down.remove("worker0")
        until(lambda: run.said("worker0 has joined, with the coordinator's copy"))
        run.steps_on()
        assert run.of(events.Step)[before + 3].loss > saved[WEIGHT].mean() - 1e-3
        returned = fleet.members["worker0"]
    assert returned.state[SLOT].max() == len(returned.infos)


def test_averaging_waits_for_a_slow_start(tmp_path):
    plan = fake.plan(tmp_path, steps=20)
    cursor = Cursor(plan)
    with ConnectedSwarm(fake.Fleet(plan, 2), plan.job.swarm).coordinating(
        cursor, plan, events.ignore
    ) as group:
        time.sleep(0.2)
        assert group.train() == 20


def test_a_deserted_run_can_be_stopped(tmp_path):
    plan = fake.plan(tmp_path, steps=10**6)
    with fake.running(plan, fake.Fleet(plan, 2)) as run:
        run.steps_on()
        run.fleet.kill("worker0", "worker1")
        until(lambda: run.said("no member is training"))
    assert run.of(events.Saved)[-1].step == run.of(events.Step)[-1].step


def test_a_save_passes_over_a_member_with_a_bad_slot(tmp_path):
    plan = fake.plan(tmp_path, sync_every=1)
    with fake.running(plan, fake.Fleet(plan, 2)) as run:
        run.steps_on()
        run.fleet.members["worker0"].state[SLOT][:] = np.inf
        run.group.execute("save", ())
        until(lambda: run.of(events.Saved))
        assert np.isfinite(run.last_save()[SLOT]).all()
        until(lambda: run.said(f"worker0: {SLOT} is not finite"))


@PACES
@pytest.mark.parametrize("count", [1, 3])
def test_a_run_that_diverges_stops_without_saving(tmp_path, sync_every, count):
    plan = fake.plan(tmp_path, sync_every=sync_every)
    with pytest.raises(JobFailed, match="no member is sound"):
        fake.finished(plan, fake.Fleet(plan, count, stride=np.nan))
    assert not list(plan.folder.glob("model.ckpt*"))


def test_a_job_that_no_member_can_run_fails_at_once(tmp_path):
    class Cramped(fake.Member):
        def step(self, batch, info):
            raise JobFailed("out of memory")

    plan = fake.plan(tmp_path)
    fleet = fake.Fleet(plan, 2)
    fleet._make = lambda: Cramped(plan)
    with pytest.raises(JobFailed, match="out of memory"):
        fake.finished(plan, fleet)


def test_a_run_starts_without_those_that_are_down_but_not_without_all(tmp_path):
    plan = fake.plan(tmp_path, steps=5, member_timeout=0.5)
    fleet = fake.Fleet(plan, 2)
    fleet.down = {"worker0"}
    assert fake.finished(plan, fleet).said("worker0: nobody answers; it can join later")
    fleet.down = {"worker0", "worker1"}
    with pytest.raises(JobFailed, match="worker0: nobody answers"):
        ConnectedSwarm(fleet, plan.job.swarm)


def test_a_member_that_refuses_the_job_ends_it_before_any_work(tmp_path):
    def refuse():
        raise UserError("--batch_size 3 does not divide")

    plan = fake.plan(tmp_path)
    fleet = fake.Fleet(plan, 2)
    fleet._make = refuse
    with pytest.raises(UserError, match="does not divide"):
        ConnectedSwarm(fleet, plan.job.swarm)


def test_more_frozen_members_than_transfers_at_once_do_not_block_the_rest(tmp_path):
    class Stuck(fake.Member):
        def read(self, names):
            if self.infos and self.infos[0].member < 10:
                self.awake.clear()
            return super().read(names)

    plan = fake.plan(tmp_path, member_timeout=0.5)
    fleet = fake.Fleet(plan, 12)
    fleet._make = lambda: Stuck(plan, seconds=0.05)
    with fake.running(plan, fleet) as run:
        fleet.down.update(list(fleet.names())[:10])
        until(lambda: run.states()[:10] == ["lost"] * 10)
        cycles = run.group.averager.cycles
        until(lambda: run.group.averager.cycles > cycles)


@PACES
@pytest.mark.parametrize("frozen", [["worker0"], ["worker0", "worker1", "worker2"]])
def test_a_stop_saves_from_the_live_members_without_waiting_for_the_frozen(
    tmp_path, monkeypatch, sync_every, frozen
):
    monkeypatch.setattr(connection, "STOP_GRACE_SECONDS", 0.5)
    plan = fake.plan(tmp_path, sync_every=sync_every, member_timeout=86400)
    with fake.running(plan, fake.Fleet(plan, 3)) as run:
        until(lambda: run.group.averager.cycles >= 1)
        run.fleet.down.update(frozen)
        for name in frozen:
            run.fleet.members[name].awake.clear()
        run.group.membership.stop.set()  # as a signal does
        run.end()
    assert run.said("and the run must stop")
    assert run.last_save()["ferry/step"] == len(run.of(events.Step))
    assert (SLOT in run.last_save()) == (len(frozen) == 1)

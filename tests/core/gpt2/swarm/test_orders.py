import json
import shutil

import pytest

from ferry_core import events
from ferry_core.errors import UserError
from ferry_core.gpt2.swarm import commands
from support import fake_swarm as fake
from support.fake_swarm import FIRST, WEIGHT, until


def test_removing_a_folder_gives_its_command_and_brings_the_folder_back(tmp_path):
    plan = fake.plan(tmp_path, learning_rate=1e-3)
    with fake.running(plan, fake.Fleet(plan, 2)) as run:
        (tmp_path / "commands" / "learning_rate_increase_5_percent").rmdir()
        until(lambda: run.said("rate is now 0.00105"))
        until(lambda: run.of(events.Step)[-1].learning_rate == pytest.approx(1.05e-3))
        assert (plan.folder / "commands" / "learning_rate_increase_5_percent").is_dir()
        (plan.folder / "commands" / "quit").rmdir()
        run.end()
    assert run.last_save()["ferry/rate_scale"] == pytest.approx(1.05)
    assert not (tmp_path / "commands").is_symlink()
    assert json.loads((plan.folder / commands.STATUS_FILE).read_text())["running"] is False


def test_the_originals_own_folder_is_obeyed_and_tidying_up_is_no_command(tmp_path):
    (tmp_path / "commands" / "save_lowest_loss").mkdir(parents=True)
    plan = fake.plan(tmp_path)
    with fake.running(plan, fake.Fleet(plan, 2)) as run:
        (plan.folder / "commands").rename(tmp_path / "old")
        shutil.rmtree(str(tmp_path / "old"))
        (tmp_path / "commands" / "save").rmdir()
        until(lambda: run.of(events.Saved))
        run.steps_on()
        assert not run.group.is_quitting and not run.said("rate")


def test_someone_elses_commands_folder_is_left_alone(tmp_path):
    (tmp_path / "commands").mkdir()
    plan = fake.plan(tmp_path, steps=2)
    fake.finished(plan, fake.Fleet(plan, 1))
    assert not list((tmp_path / "commands").iterdir())


def test_save_lowest_loss_takes_that_member(tmp_path):
    plan = fake.plan(tmp_path, no_averaging=True, sync_every=1)
    with fake.running(plan, fake.Fleet(plan, 2, stride=-1.0)) as run:
        run.steps_on(10)
        run.group.execute("save_lowest_loss", ())
        until(lambda: run.of(events.Saved))
        saved = run.last_save()
    assert (saved[WEIGHT] - FIRST[WEIGHT]).mean() == pytest.approx(-2 * saved["optimizer_step"])


def test_members_are_removed_and_added(tmp_path):
    plan = fake.plan(tmp_path)
    with fake.running(plan, fake.Fleet(plan, 2)) as run:
        run.steps_on()
        for command, name in [("remove", "worker7"), ("add", "worker1"), ("add", "grpc://a:1")]:
            with pytest.raises(UserError, match=name):
                run.group.execute(command, ["worker0" if command == "remove" else "worker5", name])
        assert run.group.execute("remove", ["worker0"]) == "Removed worker0"
        run.steps_on(30)
        assert run.states() == ["training"] and run.of(events.Step)[-1].member == "worker1"
        run.group.execute("add", ["worker0"])
        until(lambda: run.states() == ["training"] * 2)


@pytest.mark.parametrize("text", ["{", "[]", '{"format": 2}', '{"format": 1, "command": "x", "values": []}'])
def test_a_bad_order_is_refused_and_training_goes_on(tmp_path, text):
    plan = fake.plan(tmp_path)
    with fake.running(plan, fake.Fleet(plan, 1)) as run:
        (tmp_path / "draft").write_text(text)
        (tmp_path / "draft").rename(plan.folder / commands.REQUESTS_FOLDER / "1.order")
        reply = plan.folder / commands.REQUESTS_FOLDER / "1.reply"
        until(reply.exists)
        assert "refused" in json.loads(reply.read_text())
        run.steps_on()

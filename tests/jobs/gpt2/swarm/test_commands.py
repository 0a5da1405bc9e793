"""`ferry swarm status`, `control` and `worker`, beside a coordinator whose members are fakes."""

import json

import pytest

from ferry_core import events
from support import fake_swarm as fake


def test_status_and_control_reach_a_running_swarm(cli, workdir):
    plan = fake.plan(workdir)
    with fake.running(plan, fake.Fleet(plan, 2)) as run:
        run.steps_on(20)
        assert cli("swarm", "control", "./run", "learning_rate_decrease_2x").stdout.endswith("now 7.5e-05\n")
        assert "is not in the swarm" in cli("swarm", "control", "run", "remove", "worker9", status=2).stderr
        status = json.loads(cli("swarm", "status", "./commands/..", "--json").stdout)
        assert status["running"] and [member["state"] for member in status["members"]] == ["training"] * 2
        assert all(member["loss"] > 0 and member["tokens_per_second"] > 0 for member in status["members"])
        cli("swarm", "control", "./run", "quit")
        run.end()
    assert cli("swarm", "status", "./run").stdout.startswith(
        f"Stopped: step {run.of(events.Saved)[-1].step:,},"
    )
    assert "not running" in cli("swarm", "control", "./run", "save", status=2).stderr


@pytest.mark.parametrize(
    "words, message",
    [
        ("status nothing", "no such run"),
        ("status gs://bucket/run1", "./commands/.."),
        ("status .", "no swarm has run here"),
        ("control run1 explode", "not a command"),
        ("control run1 learning_rate fast", "one number above 0"),
        ("control run1 learning_rate nan", "one number above 0"),
        ("control run1 add", "needs a member"),
        ("control run1 save now", "takes no value"),
        ("worker", "--allow_anyone_to_run_code"),
    ],
)
def test_mistakes_get_one_line(cli, words, message):
    (line,) = cli("swarm", *words.split(), status=2).stderr.splitlines()
    assert message in line


@pytest.mark.parametrize(
    "text, message", [('{"format": 2}', "newer ferry"), ('{"format": 1}', "not a swarm's")]
)
def test_a_status_that_cannot_be_trusted_is_refused(cli, workdir, text, message):
    (workdir / "swarm.json").write_text(text)
    assert message in cli("swarm", "status", "./", status=2).stderr

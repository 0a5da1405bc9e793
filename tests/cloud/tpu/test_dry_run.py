"""--dry_run prints what would be run, quoted for a shell, and changes nothing."""

import os
import shlex
from pathlib import Path

import pytest

from ferry_launch.command import REGISTRY, load_commands

LINES = {
    "create": "create new{0..1} --accelerator_type=v4-16 --queued --data_disk=data:ro",
    "list": "list",
    "describe": "describe box",
    "delete": "delete box",
    "ssh-config": "ssh-config box",
    "disk create": "disk create more",
    "disk attach": "disk attach data box",
    "bucket create": "bucket create runs",
    "setup": "setup box",
    "push": "push box .",
    "pull": "pull box checkpoint",
    "run": "run box --env=SECRET -- echo hello",
    "logs": "logs box --follow",
    "stop": "stop box",
    "watch": "watch box --delete --env=SECRET -- echo hello",
    "swarm": "swarm box --allow_cross_region -- --dataset=tokens.npz",
}


def dry(line):
    own, dashes, rest = line.partition(" -- ")
    return shlex.split(f"{own} --dry_run{dashes}{rest}")


def test_every_cloud_command_is_tried_here():
    load_commands("tpu")
    assert {" ".join(words[1:]) for words in REGISTRY if words[0] == "tpu"} - {"fit"} == set(LINES)


@pytest.mark.parametrize("line", LINES.values(), ids=LINES)
def test_nothing_changes_here_or_there(tpu, zone, quick, workdir, monkeypatch, line):
    monkeypatch.setenv("SECRET", "hunter2")
    zone.add("box")
    zone.disks["data"] = {"name": "data", "type": "pd-balanced", "sizeGb": "200"}
    result = tpu(*dry(line))
    assert result.stdout.startswith("gcloud ") and "hunter2" not in result.stdout + result.stderr
    assert all({"list", "describe"} & set(words[:4]) for words in quick.lines)
    assert not list(workdir.iterdir()) and not Path(os.environ["XDG_STATE_HOME"]).exists()


@pytest.mark.parametrize("line", LINES.values(), ids=LINES)
def test_no_account_or_gcloud_is_needed(cli, zone, monkeypatch, line):
    monkeypatch.setenv("SECRET", "hunter2")
    monkeypatch.setenv("PATH", "")
    result = cli("tpu", *dry(line))
    assert result.stdout.startswith("gcloud ") and "guesses" in result.stderr


@pytest.mark.parametrize(
    "words",
    [
        ["create", "new", "--accelerator_type=v4-8", "--network=a'b $(id)"],
        ["delete", "box", "--yes"],
        ["stop", "box"],
        ["disk", "attach", "data", "box"],
    ],
    ids=lambda words: words[0],
)
def test_the_printed_commands_are_those_that_then_run(tpu, zone, quick, words):
    zone.add("box")
    zone.disks["data"] = {"name": "data", "type": "pd-balanced", "sizeGb": "200"}
    printed = shlex.split(tpu(*words, "--dry_run").stdout)
    quick.lines.clear()
    tpu(*words)
    ran = [word for line in quick.lines for word in ["gcloud", *line]]
    assert ran[: len(printed)] == printed  # what follows is the wait for the result

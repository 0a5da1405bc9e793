"""What `ferry tpu swarm` does around Ray, which test_journeys.py runs for real."""

import contextlib
import socket
import sys

import pytest

from ferry_cloud.tpu import provision, swarm
from support import fake_vms
from support.fake_tpu_api import ZONE

pytestmark = pytest.mark.servers

TRAIN = ["--", "--dataset=tokens.npz"]


@pytest.fixture
def port(zone):
    zone.instances["127.0.0.1"] = ZONE
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["box", "--", "--datset=x"], "did you mean --dataset"),
        (["box", "--", "--backend=tf1"], "--backend has no place here"),
        (["box", "pod", *TRAIN], "pod is a pod"),
        (["box", "typo", *TRAIN], "there is no TPU typo"),
    ],
)
def test_a_swarm_that_cannot_work_touches_no_tpu(tpu, zone, words, message):
    zone.add("box")
    zone.add("pod", "v4-16")
    assert message in tpu("swarm", *words, status=2).stderr
    assert not list(zone.machines.root.glob("vms/*/commands"))


def test_a_taken_port_is_refused(tpu, zone, port):
    zone.add("box")
    with socket.create_server(("127.0.0.1", port)):
        assert "cannot listen" in tpu("swarm", "box", f"--port={port}", *TRAIN, status=2).stderr


def test_members_that_cannot_reach_the_head_say_so(tpu, zone, port, monkeypatch):
    zone.add("box")
    monkeypatch.setattr(provision, "is_current", lambda site, tpu: True)
    monkeypatch.setattr(swarm, "_head", lambda *given: contextlib.nullcontext())
    said = tpu("swarm", "box", f"--port={port}", *TRAIN, status=1).stderr
    assert f"box: cannot reach 127.0.0.1:{port}" in said and "no TPU could join" in said


def test_a_member_that_is_away_at_the_start_is_left_for_watch(tpu, zone, port, monkeypatch):
    zone.add("t0", spot=True)
    zone.add("t1", spot=True, state="PREEMPTED")
    fake_vms.write_program(zone.machines.root / "image-bin/ray", "#!/bin/sh\nexec sleep 600\n")
    recorded = []

    def coordinate(site, *given):
        recorded.extend(site.records.read(name) for name in ("t0", "t1"))
        return 0

    monkeypatch.setattr(provision, "is_current", lambda site, tpu: True)
    monkeypatch.setattr(swarm, "_head", lambda site, host, port, settings: socket.create_server((host, port)))
    monkeypatch.setattr(swarm, "_coordinate", coordinate)
    assert "t1 is PREEMPTED" in tpu("swarm", "t0", "t1", f"--port={port}", *TRAIN).stderr
    assert recorded[0].job == recorded[1].job and recorded[1].job.command[0] == "ray" and recorded[1].setup
    assert "the job is stopped" in tpu("logs", "t0").stderr
    assert "no job was started" in tpu("watch", "t1", status=2).stderr


@pytest.mark.parametrize(
    ("statuses", "status", "starts"), [("1 2 0", 0, 3), ("1 1 1 0", 1, 3), ("2 0", 2, 1)]
)
def test_a_failed_coordinator_is_started_again_while_the_members_stay(
    tpu, zone, port, monkeypatch, workdir, statuses, status, starts
):
    zone.add("t0")
    fake_vms.write_program(zone.machines.root / "image-bin/ray", "#!/bin/sh\nexec sleep 600\n")
    count = 'grep -rh \'"ray"\' "$XDG_STATE_HOME" >>starts'  # a line if the member's job is still recorded
    ending = f"set -- {statuses}; shift $(($(wc -l <starts) - 1)); exit $1"
    fake_vms.write_program(workdir / "coordinator", f"#!/bin/sh\n{count}\n{ending}\n")
    monkeypatch.setattr(sys, "executable", str(workdir / "coordinator"))
    monkeypatch.setattr(provision, "is_current", lambda site, tpu: True)
    monkeypatch.setattr(swarm, "_head", lambda site, host, port, settings: socket.create_server((host, port)))
    tpu("swarm", "t0", f"--port={port}", "--retries=2", *TRAIN, status=status)
    assert len((workdir / "starts").read_text().splitlines()) == starts

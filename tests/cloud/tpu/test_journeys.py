"""From an empty project through a preemption and back to nothing: real gcloud, real installs, real training."""

import contextlib
import json
import signal
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from ferry_core.faults import Clock
from support import bucket, gpt2
from support.fake_tpu_api import ZONE

pytestmark = [pytest.mark.servers, pytest.mark.usefixtures("real_gcloud")]

SMALL = ["--batch_size=2", "--sample_ctx=16", "--sample_every=0", "--optimizer=sgd"]  # few tensors to save


def until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)


def between_looks(monkeypatch, story):
    """Advance `story` in place of each wait of the watch, since every needless look costs two gclouds."""
    sleep = Clock.sleep

    def advance(clock, seconds):
        if seconds == 30:
            next(story, None)
        sleep(clock, 0.1)

    monkeypatch.setattr(Clock, "sleep", advance)


@pytest.mark.slow
def test_a_preempted_pod_is_recreated_resumed_to_the_last_step_and_deleted(
    cli, zone, storage, monkeypatch, workdir
):
    steps, resumed_from = 6, []
    storage._storage.buckets[bucket.NAME]["location"] = "EUROPE-WEST4"  # the emulator knows only US
    runs = bucket.Emulated()
    dataset = runs.put(gpt2.DATASET, "tokens.npz")
    cli("tpu", "create", "pod", "--accelerator_type=v4-16", "--spot", "--queued")
    cli("tpu", "setup", "pod")
    cli("tpu", "push", "pod", gpt2.MODEL, "--to=models")

    def ended(worker):
        return (zone.home("pod", worker) / ".ferry/current/status").exists()

    def story():
        sealed = "r/model.ckpt-3.orbax/_METADATA"  # uploaded last; listing the bucket instead is slow
        until(lambda: sealed in storage._storage.objects.get(bucket.NAME, {}) or ended(0))
        zone.preempt("pod")
        resumed_from.append(runs.checkpoints("r")[-1])
        yield
        until(lambda: ended(0) and ended(1))

    between_looks(monkeypatch, story())
    flags = [
        "--model_name=tiny",
        f"--dataset={dataset}",
        "--run_name=gs://runs/r",
        f"--steps={steps}",
        *SMALL,
    ]
    result = cli(
        "tpu",
        "watch",
        "pod",
        "--delete",
        "--retries=1",
        "--",
        "ferry",
        "gpt2",
        "train",
        *flags,
        "--save_every=3",
    )

    assert zone.changes() == ["POST queuedResources/pod", "DELETE queuedResources/pod"] * 2
    assert not zone.nodes and not zone.requests
    assert 0 < resumed_from[0] < steps == runs.checkpoints("r")[-1]
    assert f"step {resumed_from[0]}" in result.stdout and "training: step 1 " not in result.stdout
    metrics = (runs.get("r", workdir / "r") / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in metrics] == list(range(1, steps + 1))


def command_lines():
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            yield " ".join(process.cmdline())


@pytest.mark.slow
def test_a_swarm_outlives_a_member_and_its_coordinator_and_all_is_deleted_at_the_end(
    cli, spawn, zone, monkeypatch, workdir
):
    zone.instances["127.0.0.1"] = ZONE
    cli("tpu", "create", "t{0..1}", "--accelerator_type=v4-8", "--spot")
    status_file, log = workdir / "checkpoint/run1/swarm.json", workdir / "swarm.log"

    def steps(name):
        """How far the member on the present VM of that name has come."""
        assert swarm.poll() is None, log.read_text()
        members = json.loads(status_file.read_text())["members"] if status_file.exists() else []
        return sum(
            each["steps"] for each in members if each["name"].startswith(f"{zone.addresses(name)[0]}/")
        )

    def story():
        [token] = (path.read_text() for path in Path(short).glob("ferry-*/ray-token"))
        before = steps("t0")
        zone.preempt("t1")
        until(lambda: steps("t0") > before + 20)
        while zone.nodes.get("t1", {}).get("state") != "READY":
            yield
        until(lambda: steps("t1") > 0)
        assert not any(token in line for line in command_lines())
        [coordinator] = (each for each in psutil.Process(swarm.pid).children() if "train" in each.cmdline())
        first = json.loads(status_file.read_text())["pid"]
        coordinator.kill()
        until(lambda: json.loads(status_file.read_text())["pid"] != first and steps("t0") and steps("t1"))
        swarm.send_signal(signal.SIGINT)
        swarm.wait(600)
        logs = [log, *Path.home().rglob("*.log"), *zone.machines.root.glob("vms/*/home/.ferry/jobs/*/*")]
        assert not any(token in path.read_text() for path in logs)

    # Ray's sockets need a short path.
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as short,
        open(log, "w") as output,
    ):
        flags = [f"--model_name={gpt2.MODEL}", f"--dataset={gpt2.DATASET}", *SMALL]
        swarm = spawn(
            "tpu", "swarm", "t{0..1}", "--", *flags, stdout=output, stderr=output, env={"TMPDIR": short}
        )
        try:
            until(lambda: steps("t0") and steps("t1"))
            between_looks(monkeypatch, story())
            cli("tpu", "watch", "t1", "--delete", "--retries=1")
        finally:
            swarm.terminate()
            swarm.wait(600)

    assert list((workdir / "checkpoint/run1").glob("model.ckpt-*.orbax")), log.read_text()
    until(lambda: not zone.machines.processes(zone.addresses("t0")[0]))
    cli("tpu", "delete", "t{0..1}", "--yes")
    assert zone.changes().count("POST nodes/t1") == 2 and zone.changes().count("POST nodes/t0") == 1
    assert not zone.nodes

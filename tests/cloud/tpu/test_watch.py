"""watch, with shell scripts for jobs. Each wait of the watch is a chance for something to go wrong."""

import json
import os
from pathlib import Path

import pytest

from ferry_cloud.tpu import jobs, provision
from ferry_cloud.tpu.interface import RemoteError, Unreachable
from ferry_core import files
from ferry_core.faults import Clock
from ferry_launch.main import main
from support.fake_tpu_api import PROJECT, ZONE

pytestmark = pytest.mark.servers

SPOT = ["--accelerator_type=v4-8", "--spot"]
FOREVER = ["--", "bash", "-c", "touch began; exec sleep 600"]


@pytest.fixture
def meanwhile(waits, zone, monkeypatch):
    """Register what happens, once each and in order, when the watch waits and a job on `box` has begun."""
    queue, sleep = [], Clock.sleep

    def interfere(clock, seconds):
        if queue and "box" in zone.nodes and (began := zone.home("box") / "began").exists():
            began.unlink()
            queue.pop(0)()
        sleep(clock, seconds)

    monkeypatch.setattr(Clock, "sleep", interfere)
    return lambda *happenings: queue.extend(happenings)


def first_time_forever(workdir):
    """A job that hangs on its first start, and on later ones shows the pushed file and ends well."""
    return ["--", "bash", "-c", f"mkdir {workdir}/once || exec cat data; touch began; exec sleep 600"]


@pytest.mark.parametrize("queued", [False, True])
def test_a_preempted_tpu_comes_back_with_its_files_and_its_job(tpu, zone, workdir, meanwhile, queued):
    zone.quota = 1
    (workdir / "data").write_text("tokens")
    tpu("create", "box", *SPOT, f"--queued={queued}", "--network=lab")
    tpu("push", "box", "data")

    def preempt():
        zone.preempt("box")
        zone.stockouts, zone.outages = 1, 2

    meanwhile(preempt)
    result = tpu("watch", "box", *first_time_forever(workdir))
    assert "[box] tokens" in result.stdout and "retry 1 of 10" in result.stderr
    assert zone.nodes["box"]["networkConfig"]["network"] == "lab" and ("box" in zone.requests) == queued


def test_a_data_disk_is_mounted_again_and_not_overwritten(tpu, zone, workdir, meanwhile):
    (workdir / "state").write_text("pushed")
    tpu("disk", "create", "data")
    tpu("create", "box", *SPOT, "--data_disk=data")
    tpu("push", "box", "state", "--to=/mnt/disks/data")
    meanwhile(lambda: zone.preempt("box"))
    job = "f=/mnt/disks/data/state; grep trained $f && exit; echo trained >$f; touch began; exec sleep 600"
    assert "[box] trained" in tpu("watch", "box", "--retries=1", "--", "bash", "-c", job).stdout


def test_a_silent_spot_tpu_is_replaced_if_the_api_calls_it_unresponsive(tpu, zone, workdir, meanwhile):
    (workdir / "data").write_text("tokens")
    tpu("create", "box", *SPOT)
    tpu("push", "box", "data")
    meanwhile(lambda: (zone.power_off("box"), zone.nodes["box"].update(health="TIMEOUT")))
    result = tpu("watch", "box", "--poll_seconds=500", *first_time_forever(workdir))
    assert "box is READY, TIMEOUT; retry 1" in result.stderr and "[box] tokens" in result.stdout


@pytest.mark.parametrize(
    ("health", "message"), [("HEALTHY", "check this machine's network"), ("UNHEALTHY_MAINTENANCE", "waiting")]
)
@pytest.mark.parametrize("spot", [True, False])
def test_hours_without_ssh_cost_no_tpu_that_is_healthy_or_in_maintenance(
    tpu, zone, meanwhile, spot, health, message
):
    zone.add("box", spot=spot)
    deaf, node = zone.vm("box") / "deaf", zone.nodes["box"]

    def come_back():
        deaf.unlink()
        node["health"] = "HEALTHY"
        (zone.home("box") / "go").touch()

    meanwhile(lambda: (deaf.touch(), node.update(health=health), zone.later(*[lambda: None] * 4, come_back)))
    job = ["--", "bash", "-c", "touch began; until [ -e go ]; do sleep 0.05; done"]
    said = tpu("watch", "box", "--poll_seconds=3600", "--retries=0", *job).stderr
    assert said.count(message) == 1 and "the job is done" in said and zone.changes() == []


def test_one_preemption_costs_one_retry_whatever_goes_wrong_on_the_way_back(
    tpu, zone, workdir, meanwhile, waits, monkeypatch
):
    tpu("create", "box", *SPOT)
    restore, failures = provision.restore, ["the package index is down"] * 4

    def restore_at_last(*given):
        if failures:
            raise RemoteError(failures.pop())
        restore(*given)
        (zone.home("box") / "data").write_text("tokens")

    def preempt():
        monkeypatch.setattr(provision, "restore", restore_at_last)
        zone.preempt("box")
        zone.quota = 0
        zone.later(*[lambda: None] * 6, lambda: setattr(zone, "quota", 1))

    meanwhile(preempt)
    result = tpu("watch", "box", "--retries=1", *first_time_forever(workdir))
    assert "lacks the quota" in result.stderr and "[box] tokens" in result.stdout and max(waits) > 300


def test_a_replacement_that_is_refused_for_hours_ends_the_watch(tpu, zone, meanwhile, waits):
    tpu("create", "box", *SPOT)
    meanwhile(lambda: (zone.preempt("box"), setattr(zone, "quota", 0)))
    said = tpu("watch", "box", *FOREVER, status=1).stderr
    assert "gave up after 2 hours" in said and "retry 2" not in said and 7200 < sum(waits) < 9000


def test_status_2_is_not_final_for_a_command_that_has_run_before(tpu, zone, workdir, meanwhile):
    tpu("create", "box", *SPOT)
    meanwhile(lambda: zone.preempt("box"))
    job = f"mkdir {workdir}/1 && touch began && exec sleep 600; mkdir {workdir}/2 && exit 2; echo resumed"
    result = tpu("watch", "box", "--", "bash", "-c", job)
    assert "status 2; retry 2 of 10" in result.stderr and "[box] resumed" in result.stdout


def test_a_record_of_format_1_is_enough_to_bring_a_tpu_back(tpu, zone, workdir):
    (workdir / "data").write_text("tokens")
    spec = {"accelerator_type": "v4-8", "version": "tpu-ubuntu2204-base", "capacity": "spot", "queued": False}
    spec |= dict.fromkeys(("network", "subnetwork", "range", "service_account"))
    job = {"id": "0a1b", "command": ["cat", "data"], "environment": {}, "forwarded": [], "secret_files": {}}
    record = {
        "format": 1,
        "spec": {**spec, "internal_ips": False, "disks": []},
        "tpu_id": "7",
        "setup": None,
        "pushes": [{"sources": [str(workdir / "data")], "to": "."}],
        "job": {**job, "needs": None},
    }
    files.write_json(Path(os.environ["XDG_STATE_HOME"], "ferry/tpus", PROJECT, ZONE, "box.json"), record)
    assert "[box] tokens" in tpu("watch", "box").stdout


def test_a_frozen_job_is_started_again(tpu, zone, workdir):
    zone.add("box")
    (zone.home("box") / "data").write_text("tokens")
    result = tpu("watch", "box", "--stall_minutes=5", *first_time_forever(workdir))
    assert "printed nothing for 5 minutes" in result.stderr and "[box] tokens" in result.stdout


@pytest.mark.parametrize(
    ("status", "starts", "message"), [(1, 3, "all 2 retries are used"), (2, 1, "bad usage")]
)
def test_a_failing_job_is_retried_within_the_limit_and_then_all_is_deleted(
    tpu, zone, workdir, status, starts, message
):
    tpu("create", "box", *SPOT)
    job = ["bash", "-c", f"echo start >>{workdir}/starts; exit {status}"]
    assert message in tpu("watch", "box", "--retries=2", "--delete", "--", *job, status=1).stderr
    assert len((workdir / "starts").read_text().split()) == starts and not zone.nodes


def test_the_limit_on_hours_stops_the_job(tpu, zone, waits):
    zone.add("box")
    said = tpu("watch", "box", "--hours=2", "--poll_seconds=3000", *FOREVER, status=1).stderr
    assert "limit of 2 hours" in said and "costs money" in said and sum(waits) == 9000
    assert "the job is stopped" in tpu("logs", "box").stderr


def test_the_limit_on_hours_also_ends_a_wait_for_capacity(tpu, zone, meanwhile):
    tpu("create", "box", *SPOT, "--queued")

    def preempt():
        zone.preempt("box")
        zone.stockouts = 1000

    meanwhile(preempt)
    assert "limit of 1 hours" in tpu("watch", "box", "--hours=1", "--delete", *FOREVER, status=1).stderr
    assert not zone.nodes and not zone.requests


def test_a_running_job_is_adopted_and_another_is_refused(tpu, zone, workdir):
    zone.add("box")
    tpu(
        "run",
        "box",
        "--detach",
        "--",
        "bash",
        "-c",
        "echo start >>starts; until [ -e go ]; do sleep 0.1; done",
    )
    assert "another job is running" in tpu("watch", "box", "--delete", "--", "true", status=2).stderr
    zone.later(lambda: None, (zone.home("box") / "go").touch)
    assert "the job is done" in tpu("watch", "box").stderr
    assert (zone.home("box") / "starts").read_text() == "start\n"


@pytest.mark.parametrize("words", [["stop", "box"], ["delete", "box", "--yes"]], ids=["stop", "delete"])
def test_what_the_user_ends_is_not_brought_back(tpu, zone, meanwhile, words):
    tpu("create", "box", *SPOT)
    meanwhile(lambda: main(["tpu", *words]))
    assert "ended from outside" in tpu("watch", "box", *FOREVER).stderr
    assert zone.changes().count("POST nodes/box") == 1


def test_an_on_demand_tpu_that_was_deleted_by_hand_stays_deleted(tpu, zone, meanwhile):
    zone.add("box")
    meanwhile(lambda: zone.remove("box"))
    assert "box is gone" in tpu("watch", "box", *FOREVER, status=1).stderr
    assert zone.changes() == []


def test_ctrl_c_leaves_the_job_and_the_tpu_alone(tpu, zone, meanwhile):
    def interrupt():
        raise KeyboardInterrupt

    tpu("create", "box", *SPOT)
    meanwhile(interrupt)
    assert "the job goes on" in tpu("watch", "box", "--delete", *FOREVER, status=130).stderr
    assert "the job is running" in tpu("logs", "box").stderr


@pytest.mark.parametrize(
    ("command", "folder"),
    [
        ("gpt2 train --dataset=t.npz", "checkpoint/run1"),
        ("gpt2 train --dataset=t.npz --run_name /home/me/run", "/home/me/run"),
        ("gpt2 train --dataset=t.npz --run_name=/mnt/disks/other/run", "/mnt/disks/other/run"),
        ("gpt2 train --dataset=t.npz --run_name=/mnt/disks/data/../run", "/mnt/disks/data/../run"),
        ("gpt2 train --config shakespeare", "out-shakespeare"),
        ("swag run --output_dir=out", "out"),
        ("graph train /mnt/disks/data/old --out new", "new"),
        ("run --steps 9 --with=six train.py --data_dir=/mnt/disks/data --output_dir=out --help", "out"),
        ("run -m trainer.task --job-dir out", "out"),
    ],
)
def test_a_run_folder_on_a_spot_boot_disk_is_refused(tpu, zone, command, folder):
    zone.add("box", spot=True, dataDisks=[{"sourceDisk": "disks/data", "mode": "READ_WRITE"}])
    said = tpu("watch", "box", "--", "ferry", *command.split(), status=2).stderr
    assert f"the run folder {folder} is on the boot disk" in said
    assert not (zone.vm("box") / "commands").exists()


@pytest.mark.parametrize("command", ["graph train old --out=gs://runs/a --stpes=9", "run --stpes=9 train.py"])
def test_a_trainers_mistyped_flag_is_refused_before_any_call(tpu, quick, command):
    assert "did you mean --steps" in tpu("run", "box", "--", "ferry", *command.split(), status=2).stderr
    assert quick.lines == []


def test_a_run_folder_that_outlives_the_tpu_is_accepted_and_delete_needs_one(tpu, zone, quick):
    zone.add("box", dataDisks=[{"sourceDisk": "disks/data", "mode": "READ_WRITE"}])
    quick.buckets["runs"] = "europe-west4"
    train = ["watch", "box", "--delete", "--dry_run", "--", "ferry", "gpt2", "train"]
    tpu(*train, "--run_name=gs://runs/a")
    tpu(*train, "--run_name=/mnt/disks/data/a")
    assert "must save to" not in tpu(*train[:-2], "run", "train.py", "--model_dir", "gs://runs/a").stderr
    assert "must save to" in tpu(*train[:-2], "run", "train.py", "--config=a.yaml").stderr
    assert "when --delete deletes it" in tpu(*train, status=2).stderr


@pytest.mark.parametrize(("text", "message"), [(json.dumps({"format": 2}), "newer ferry"), ("{", "damaged")])
def test_a_record_that_cannot_be_read_is_refused(tpu, text, message):
    tpu("create", "box", *SPOT)
    [record] = Path(os.environ["XDG_STATE_HOME"]).rglob("box.json")
    record.write_text(text)
    assert message in tpu("watch", "box", status=2).stderr


def test_an_outage_in_the_middle_of_a_restart_is_not_taken_for_the_end(tpu, zone, workdir, monkeypatch):
    zone.add("box")
    (zone.home("box") / "data").write_text("tokens")
    stop = jobs.stop

    def stop_then_fail(*given, **options):
        stop(*given, **options)
        monkeypatch.setattr(jobs, "stop", stop)
        raise Unreachable("the network is unavailable")

    monkeypatch.setattr(jobs, "stop", stop_then_fail)
    result = tpu("watch", "box", "--stall_minutes=1", *first_time_forever(workdir))
    assert "unavailable" in result.stderr and "[box] tokens" in result.stdout

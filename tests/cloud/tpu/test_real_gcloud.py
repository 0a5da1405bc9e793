"""Each kind of command line that ferry writes, through the real gcloud to the fake API."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest
from gcp_storage_emulator import server

from support.fake_tpu_api import ACCOUNT, PROJECT, ZONE

pytestmark = [pytest.mark.servers, pytest.mark.usefixtures("real_gcloud", "waits")]

NASTY = [
    "$(touch pwned)",
    "`touch pwned`",
    'it\'s  "two"  spaces',
    "a\nb",
    "",
    "--zone=x",
    "%TPU% é #",
    "1.10",
]


def test_a_list_reads_every_page_and_takes_the_zone_from_gclouds_configuration(cli, zone, monkeypatch):
    monkeypatch.delenv("CLOUDSDK_COMPUTE_ZONE")
    configuration = Path.home() / "gcloud" / "configurations" / "config_default"
    configuration.parent.mkdir(parents=True)
    configuration.write_text(f"[compute]\nzone = {ZONE}\n")
    for number in (10, 9, 2, 1, 0):
        zone.add(f"t{number}")
    listed = json.loads(cli("tpu", "list", "--json").stdout)
    assert [tpu["name"] for tpu in listed] == ["t0", "t1", "t2", "t9", "t10"]
    assert zone.calls.count("GET nodes") == 3


def test_late_lack_of_capacity_and_a_409_are_outlasted_and_every_setting_arrives(cli, zone):
    zone.stockouts = 1
    admit = zone._admit

    def taken_once(name, taken):  # as when the name's last holder has left the list but is not yet gone
        admit(name, {name} if len(zone.changes()) == 2 else taken)

    zone._admit = taken_once
    flags = ["--accelerator_type=v5e-16", "--spot", "--network=lab", "--subnetwork=eu", "--internal_ips"]
    said = cli("tpu", "create", "pod", *flags, "--service_account=a@b.c").stderr
    assert "no capacity" in said and "still taken" in said
    node = zone.nodes["pod"]
    assert (node["acceleratorType"], node["runtimeVersion"]) == ("v5litepod-16", "v2-alpha-tpuv5-lite")
    assert node["networkConfig"] == {"network": "lab", "subnetwork": "eu", "enableExternalIps": False}
    assert node["schedulingConfig"]["spot"] and node["serviceAccount"]["email"] == "a@b.c"


def test_lack_of_quota_is_told_from_lack_of_capacity(cli, zone):
    zone.quota = 0
    said = cli("tpu", "create", "box", "--accelerator_type=v4-8", status=1).stderr
    assert "lacks the quota" in said and "TPUV4sPodPerProjectPerZoneForTPUAPI" in said


def test_a_printed_command_runs_as_it_stands_and_a_queued_resource_goes_with_its_tpu(cli, zone):
    plan = cli("tpu", "create", "box", "--accelerator_type=v4-8", "--queued", "--spot", "--dry_run").stdout
    assert zone.changes() == []
    subprocess.run(["bash", "-c", plan.splitlines()[-1]], check=True)
    assert "spot" in zone.requests["box"]
    cli("tpu", "delete", "box", "--yes")
    assert zone.changes()[-1] == "DELETE queuedResources/box"
    assert not zone.nodes and not zone.requests


def test_words_stay_text_and_a_dropped_connection_starts_no_second_copy(cli, zone):
    zone.add("box")
    (zone.vm("box") / "drop").touch()
    program = "import sys; print(ascii(sys.argv[1:]), file=open('seen', 'a'))"
    cli("tpu", "run", "box", "--", "python3", "-c", program, *NASTY)
    assert (zone.vm("box") / "commands").read_text().count("agent.py start") == 2
    assert (zone.home("box") / "seen").read_text() == ascii(NASTY) + "\n"
    assert not list(zone.machines.root.rglob("pwned"))


def test_the_first_connection_makes_a_key_and_a_download_arrives_clean(cli, zone, workdir):
    for key in (Path.home() / ".ssh").iterdir():
        key.unlink()
    zone.add("box")
    (zone.home("box") / "weights").write_bytes(bytes(range(256)) * 999)
    cli("tpu", "pull", "box", "weights")
    assert (workdir / "weights").read_bytes() == bytes(range(256)) * 999


@pytest.mark.slow
def test_a_disk_is_created_attached_and_mounted(cli, zone):
    zone.add("box")
    cli("tpu", "disk", "create", "data", "--size_gb=50")
    cli("tpu", "disk", "attach", "data", "box")
    source = f"projects/{PROJECT}/zones/{ZONE}/disks/data"
    assert zone.nodes["box"]["dataDisks"] == [{"sourceDisk": source, "mode": "READ_WRITE"}]
    assert (zone.vm("box") / "mnt/disks/data").is_symlink()


def test_a_bucket_is_made_without_soft_delete_and_opened_to_the_tpus_account(cli, storage, monkeypatch):
    sent, read = [], server._read_data
    monkeypatch.setattr(server, "_read_data", lambda *given: sent.append(read(*given)) or sent[-1])
    cli("tpu", "bucket", "create", "gs://mine")
    assert int(sent[0]["softDeletePolicy"]["retentionDurationSeconds"]) == 0
    # The emulator gives every bucket Google's default all the same.
    assert "7 more days" in cli("tpu", "bucket", "create", "gs://mine", "--allow_cross_region").stderr
    bindings = storage._storage.get_bucket_iam_policy("mine")["bindings"]
    assert {"role": "roles/storage.objectAdmin", "members": [f"serviceAccount:{ACCOUNT}"]} in bindings


def test_a_mistyped_flag_sends_no_request(cli, zone):
    zone.add("x")
    for line in ("delete x --dry-rnu --yes", "create x --accelerator_type=v4-8 --preemptable"):
        assert "did you mean" in cli("tpu", *shlex.split(line), status=2).stderr
    assert zone.calls == []

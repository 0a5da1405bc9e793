"""Disks, buckets and the region guard."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from ferry_cloud.tpu import disks
from support import fake_vms
from support.fake_tpu_api import ACCOUNT

pytestmark = pytest.mark.servers

V4 = "--accelerator_type=v4-8"


def file_system(image):
    return subprocess.run(["/sbin/blkid", "-p", image], capture_output=True, text=True).stdout


def test_a_blank_disk_is_formatted_once_and_mounted_at_every_boot(tpu, zone):
    tpu("disk", "create", "data")
    assert "already there" in tpu("disk", "create", "data").stderr
    tpu("create", "box", V4, "--data_disk=data")
    first = file_system(zone.machines.disk("data"))
    assert 'TYPE="ext4"' in first
    tpu("disk", "attach", "data", "box")
    [entry] = (zone.vm("box") / "etc/fstab").read_text().splitlines()
    assert entry.endswith("/mnt/disks/data ext4 rw,nofail 0 0") and entry[5:41] in first
    assert "still billed: the data disk data" in tpu("delete", "box", "--yes").stderr

    tpu("create", "pod", "--accelerator_type=v4-16", "--data_disk=data:ro")
    assert file_system(zone.machines.disk("data")) == first
    assert all("ro,nofail,noload" in (zone.vm("pod", n) / "mounts").read_text() for n in (0, 1))


@pytest.mark.parametrize(
    ("offset", "content"),
    [(446, b"\0\0\2\0\x83\0\0\0\0\x08\0\0\0\x08" + b"\0" * 50 + b"\x55\xaa"), (5 << 20, b"raw data")],
    ids=["partitions", "no signature"],
)
def test_a_disk_that_holds_anything_is_never_formatted(tpu, zone, offset, content):
    zone.add("box")
    tpu("disk", "create", "data")
    with open(zone.machines.disk("data"), "r+b") as image:
        image.seek(offset)
        image.write(content)
    before = zone.machines.disk("data").read_bytes()
    assert "left untouched" in tpu("disk", "attach", "data", "box", status=1).stderr
    assert zone.machines.disk("data").read_bytes() == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["pod", "--accelerator_type=v4-16", "--data_disk=data"], "only one VM can write"),
        (["t{0..1}", V4, "--data_disk=data"], "only one VM can write"),
        (["box", "--accelerator_type=v6e-4", "--data_disk=data"], "takes hyperdisk-balanced"),
        (["box", V4, "--data_disk=elsewhere"], "no disk elsewhere in europe-west4-a"),
    ],
)
def test_a_disk_that_cannot_work_is_refused_before_a_tpu_is_created(tpu, zone, words, message):
    tpu("disk", "create", "data")
    assert message in tpu("create", *words, status=2).stderr
    assert not zone.nodes


def test_a_disk_gets_the_type_that_its_tpu_takes_and_is_never_changed(tpu, zone):
    tpu("disk", "create", "data", "--accelerator_type=v6e-8")
    assert zone.disks["data"]["type"] == "hyperdisk-balanced"
    assert "exists, as 200 GB of hyperdisk-balanced" in tpu("disk", "create", "data", status=2).stderr


@pytest.mark.parametrize(
    ("kind", "hint"), [("hyperdisk-balanced", "--type=hyperdisk-ml"), ("hyperdisk-ml", "detach")]
)
def test_a_hyperdisk_is_shared_only_in_its_read_only_mode(tpu, zone, kind, hint):
    tpu("disk", "create", "data", f"--type={kind}")
    pod = ["create", "pod", "--accelerator_type=v6e-16", "--data_disk=data:ro"]
    said = tpu(*pod, status=2).stderr
    assert hint in said and "gcloud compute disks update data --access-mode=READ_ONLY_MANY" in said
    assert not zone.nodes
    zone.disks["data"]["accessMode"] = "READ_ONLY_MANY"
    assert "tpu-vm create pod" in tpu(*pod, "--dry_run").stdout
    assert "data:ro" in tpu("create", "box", "--accelerator_type=v6e-4", "--data_disk=data", status=2).stderr


def test_a_persistent_disk_for_more_than_ten_vms_gets_a_warning(tpu, zone):
    tpu("disk", "create", "data")
    zone.add("pod", "v4-64", dataDisks=[{"sourceDisk": "disks/data", "mode": "READ_ONLY"}])
    flags = [V4, "--data_disk=data:ro", "--dry_run"]
    assert "WARNING" not in tpu("create", "t{1..2}", *flags).stderr
    assert "would serve 11" in tpu("create", "t{1..3}", *flags).stderr


@pytest.mark.parametrize("marked", [True, False], ids=["marked", "from before the marker"])
def test_a_disk_follows_its_user_to_a_new_uid_and_others_keep_their_files(workdir, marked):
    fakeroot = shutil.which("fakeroot") or pytest.skip("no fakeroot, and the tests' namespace has one uid")
    fake_vms.write_program(workdir / "bin/mountpoint", "#!/bin/sh\n")  # so the disk is mounted already
    script = f"""
        mount() {{ PATH=$PWD/bin:$PATH bash {Path(disks.__file__).with_name("mount.sh")} none disk "$@"; }}
        mkdir -p disk/run disk/lost+found; touch disk/run/save disk/run/theirs outside; ln -s ../outside disk/link
        chown -hR 1001 disk outside; chown 0 disk/lost+found; chown 1003 disk/run/theirs
        {"mount rw 1001; chown 0 disk" * marked}
        mount ro 1004; mount rw 1002; mount rw 1005
        stat -c '%u' disk/run disk/run/save disk/link disk/run/theirs disk/lost+found outside
    """
    environment = {**os.environ, "FAKEROOTDONTTRYCHOWN": "1"}
    owners = subprocess.check_output([fakeroot, "bash", "-ec", script], text=True, env=environment)
    assert owners.split() == ["1005", "1005", "1005", "1003", "0", "1001"]


def test_a_new_bucket_keeps_nothing_deleted_and_an_old_one_is_only_warned_about(tpu, quick):
    assert "soft delete off" in tpu("bucket", "create", "new").stderr
    assert "WARNING" not in tpu("bucket", "create", "new").stderr
    quick.buckets["old"] = "europe-west4"
    said = tpu("bucket", "create", "old").stderr
    assert "7 more days" in said and "gcloud storage buckets update gs://old --clear-soft-delete" in said
    assert quick.soft_delete == {"new": 0}


def test_a_bucket_is_made_in_the_tpus_region(tpu, quick):
    tpu("bucket", "create", "gs://runs/")
    assert quick.buckets == {"runs": "europe-west4"}
    assert ("gs://runs", f"serviceAccount:{ACCOUNT}", "roles/storage.objectAdmin") in quick.grants


@pytest.mark.parametrize(
    ("location", "price"), [("us-central1", "$0.08"), ("europe-west1", "$0.02"), ("eu", "$0.02")]
)
@pytest.mark.parametrize("verb", ["run", "watch"])
def test_a_bucket_in_another_region_is_refused_with_its_price(tpu, zone, quick, verb, location, price):
    zone.add("box")
    quick.buckets["far"] = location
    said = tpu(verb, "box", "--", "echo", "--out=gs://far/run", status=2).stderr
    assert f"gs://far is in {location}" in said and f"{price} a GiB" in said
    assert not (zone.vm("box") / "commands").exists()


def test_the_guard_lets_the_same_region_pass_and_can_be_overridden(tpu, zone, quick):
    zone.add("box")
    quick.buckets.update(near="europe-west4", far="us")
    assert "WARNING" not in tpu("run", "box", "--", "echo", "gs://near/x").stderr
    assert (
        "WARNING: gs://far is in us"
        in tpu("run", "box", "--allow_cross_region", "--", "echo", "gs://far").stderr
    )
    assert "no bucket gs://typo" in tpu("run", "box", "--", "echo", "gs://typo/x", status=2).stderr
    assert "gs://far is in us" in tpu("bucket", "create", "far", status=2).stderr


@pytest.mark.parametrize(
    ("instances", "message"),
    [
        ({"127.0.0.1": "us-central1-f"}, "is in us-central1 and the TPUs are in europe-west4"),
        ({}, "is no VM of project test-project"),
    ],
)
def test_a_swarms_coordinator_must_be_in_the_tpus_region(tpu, zone, instances, message):
    for number in range(20):
        zone.add(f"t{number}")
    zone.instances = instances
    said = tpu("swarm", "t{0..19}", "--", "--dataset=tokens.npz", status=2).stderr
    # 0.4636 GiB x 20 members x 1,440 rounds: both ways at $0.08, or outwards at $0.12
    assert message in said and ("$2,136 a day" if instances else "$1,602 a day") in said
    assert not list(zone.machines.root.glob("vms/*/commands"))

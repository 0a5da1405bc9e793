"""create, list, describe and delete, from every state that a TPU can be in."""

import io
import json
import shlex
import shutil
import subprocess

import pytest

from ferry_cloud.tpu import fleet, names
from ferry_core.errors import UserError
from support.fake_tpu_api import ZONE

V4 = "--accelerator_type=v4-8"


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["t{0..2}"], ["t0", "t1", "t2"]),
        (["t{08..10}-x"], ["t08-x", "t09-x", "t10-x"]),
        (["a,b", "a-1,b"], ["a", "b", "a-1"]),
        (["{eu,us}{1..2}"], ["eu1", "eu2", "us1", "us2"]),
    ],
)
def test_a_fleet_is_expanded_as_a_shell_would(words, expected):
    assert names.fleet(words) == expected


@pytest.mark.parametrize(
    "word", ["", "A", "a#b", "a b", "$(id)", "../x", "a\n-b", "t{0..999999999}", "t{0..", "a" * 64]
)
def test_an_impossible_name_is_refused(word):
    with pytest.raises(UserError):
        names.fleet([word])


def test_a_fleet_is_created_once_however_often_it_is_asked_for(tpu, zone):
    tpu("create", "t{0..4}", "--accelerator_type=v6e-4", "--spot=false")
    assert sorted(zone.changes()) == [f"POST nodes/t{n}" for n in range(5)]
    assert zone.nodes["t3"]["runtimeVersion"] == "v2-alpha-tpuv6e"
    assert not zone.nodes["t3"]["schedulingConfig"]["spot"]
    zone.calls.clear()
    assert tpu("create", "t{0..4}", "--accelerator_type=v6e-4").stderr.count("already there") == 5
    assert zone.calls == ["GET nodes"] * 3 + ["GET queuedResources"]  # one listing, of three pages


@pytest.mark.parametrize("queued", [False, True])
def test_lack_of_capacity_is_retried_with_longer_and_longer_waits(tpu, zone, waits, queued):
    zone.stockouts = 3
    tpu("create", "box", V4, f"--queued={queued}")
    first, second, third = (wait for wait in waits if wait > 20)
    assert 1.5 * first < second and 1.5 * second < third
    assert zone.nodes["box"]["state"] == "READY"


def test_waiting_for_capacity_ends_at_the_limit(tpu, zone, waits):
    zone.stockouts = 1000
    assert f"no capacity in {ZONE}" in tpu("create", "box", V4, "--wait_minutes=5", status=1).stderr
    assert 300 <= sum(waits) < 900


def test_giving_up_on_a_queued_resource_says_that_it_is_still_queued(tpu, zone):
    zone.later(*[lambda: None] * 100)
    assert "stays queued" in tpu("create", "box", V4, "--queued", "--wait_minutes=1", status=1).stderr
    assert "box" in zone.requests


def test_lack_of_quota_is_explained_and_not_retried(tpu, zone):
    tpu("create", "old", V4, "--queued", "--spot")
    zone.preempt("old")
    zone.quota = 2
    zone.calls.clear()
    said = tpu("create", "a", "b", V4, status=1).stderr
    assert said.count("lacks the quota") == 1 and "ferry tpu delete old" in said
    assert len(zone.changes()) == 2 and len(zone.nodes) == 1


def test_the_limit_on_external_addresses_is_not_waited_for(tpu, zone, waits):
    zone.address_limit = 2
    said = tpu("create", "t{0..1}", "--accelerator_type=v4-16", status=1).stderr
    assert said.count("IN_USE_ADDRESSES limit") == 1 and "this needs 4" in said and "--internal_ips" in said
    assert "TPU generation" not in said and not any(waits)


def test_googles_own_words_on_capacity_are_shown_once(tpu, zone):
    zone.stockouts = 3
    assert tpu("create", "box", V4).stderr.count("There is no more capacity") == 1


def test_a_creation_that_outlasts_gclouds_patience_is_seen_through(tpu, zone):
    zone.slow_creations = 1
    assert "box: ready" in tpu("create", "box", V4).stderr
    assert zone.changes() == ["POST nodes/box"]


def test_an_outage_is_retried_and_is_never_bad_input(tpu, zone, quick, waits):
    zone.outages = 3
    assert "No TPUs" in tpu("list").stdout and waits == sorted(waits)
    quick.offline = True
    assert "Max retries exceeded" in tpu("list", status=1).stderr and sum(waits) > 120


def test_delete_says_what_it_waits_for_and_outlasts_hours_of_provisioning(tpu, zone, waits, monkeypatch):
    tpu("create", "box", V4, "--queued")
    state = zone.requests["box"]["state"] = {"state": "PROVISIONING"}
    monkeypatch.setattr(fleet, "POLL_SECONDS", 1000)
    zone.later(*[lambda: None] * 8, lambda: state.update(state="ACTIVE"))
    assert tpu("delete", "box", "--yes").stderr.count("waiting until it can be deleted") == 1
    assert not zone.requests and sum(waits) > 3600


def test_a_dead_queued_resource_is_cleared_so_that_its_quota_serves_again(tpu, zone):
    zone.quota = 1
    tpu("create", "box", V4, "--queued", "--spot")
    zone.preempt("box")
    assert tpu("list").stdout.splitlines()[1].split() == ["box", "v4-8", "spot", "-", "-", "SUSPENDED"]
    tpu("create", "box", V4, "--queued", "--spot")
    assert zone.nodes["box"]["state"] == "READY"


@pytest.mark.parametrize("state", ["DELETING", "PREEMPTED", "TERMINATED"])
def test_a_dying_tpu_of_the_same_name_is_not_taken_for_success(tpu, zone, state):
    zone.add("box", state=state)
    old = zone.nodes["box"]["id"]
    if state == "DELETING":
        zone.later(lambda: None, lambda: None, lambda: zone.remove("box"))
    tpu("create", "box", V4)
    assert zone.nodes["box"]["state"] == "READY" and zone.nodes["box"]["id"] != old


def test_a_tpu_that_someone_else_is_creating_is_waited_for(tpu, zone):
    zone.add("box", state="CREATING")
    zone.later(lambda: None, lambda: None, lambda: zone.nodes["box"].update(state="READY"))
    tpu("create", "box", V4)
    assert zone.nodes["box"]["state"] == "READY" and zone.changes() == []


@pytest.mark.parametrize(
    ("existing", "message"),
    [
        ({"accelerator_type": "v3-8"}, "accelerator_type is v3-8, not v4-8"),
        ({"spot": True}, "it is spot, not on-demand"),
        ({"state": "STOPPED"}, "is stopped"),
    ],
)
def test_a_different_tpu_of_the_same_name_stops_the_whole_fleet(tpu, zone, existing, message):
    zone.add("t1", **existing)
    assert message in tpu("create", "t{0..2}", V4, status=2).stderr
    assert zone.changes() == []


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("x --version=1.15 --accelerator-type v3-8 --range 10.49.0.0/29 --preemptible", "withdrew TPU Nodes"),
        ("x --version 1.10", "--version=1.10 cannot be had"),
        ("grpc://10.49.0.2:8470", "--backend=jax"),
        (f"x {V4} --spot --preemptible", "exclude each other"),
        (f"x {V4} --queued --preemptible", "use --spot"),
        (f"x {V4} --zone=europe-west4", "not a zone"),
        (f"x {V4} --project=../up", "cannot be the id of a project"),
        ("x", "--accelerator_type is required"),
    ],
)
def test_an_impossible_request_is_explained_before_any_call(tpu, quick, line, message):
    assert message in tpu("create", *shlex.split(line), status=2).stderr
    assert quick.lines == []


def test_without_a_zone_the_way_to_set_one_is_given(tpu, monkeypatch):
    monkeypatch.delenv("CLOUDSDK_COMPUTE_ZONE")
    assert "gcloud config set compute/zone" in tpu("list", status=2).stderr


def test_describe_shows_each_worker(tpu, zone):
    zone.add("pod", "v4-16")
    [facts] = json.loads(tpu("describe", "pod", "--json").stdout)
    assert [worker["internal_ip"] for worker in facts["workers"]] == zone.addresses("pod")
    assert f"worker 1          {zone.addresses('pod')[1]}" in tpu("describe", "pod").stdout
    assert "there is no TPU nope" in tpu("describe", "nope", status=2).stderr


@pytest.mark.parametrize(("answer", "status", "left"), [("y\n", 0, []), ("\n", 1, ["t1"]), ("", 2, ["t1"])])
def test_delete_asks_first(tpu, zone, monkeypatch, answer, status, left):
    zone.add("t1")
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))
    assert "t1 (READY)" in tpu("delete", "t1", status=status).stderr
    assert list(zone.nodes) == left


def test_delete_touches_only_what_was_named_and_is_safe_to_repeat(tpu, zone):
    tpu("create", "t1", "t2", "t10", "other", V4, "--queued", "--spot")
    zone.preempt("t2")
    zone.preempt("other")
    assert "ferry tpu delete other" in tpu("delete", "t{1..2}", "--yes").stderr
    assert (list(zone.nodes), sorted(zone.requests)) == (["t10"], ["other", "t10"])
    assert tpu("delete", "t{1..2}").stderr.count("already gone") == 2


def test_delete_waits_out_a_tpu_that_is_being_created(tpu, zone):
    zone.add("box", state="CREATING")
    zone.later(lambda: None, lambda: None, lambda: zone.nodes["box"].update(state="READY"))
    tpu("delete", "box", "--yes")
    assert not zone.nodes


def test_one_slice_of_a_shared_request_is_not_deleted_alone(tpu, zone):
    part = {"multisliceParams": {"nodeCount": 2}}
    zone.requests["big"] = {"name": "big", "tpu": {"nodeSpec": [part]}, "state": {"state": "ACTIVE"}}
    assert "so does big-1" in tpu("delete", "big-0", "--yes", status=2).stderr
    assert zone.changes() == []


def test_ssh_config_has_an_entry_that_ssh_understands_for_each_worker(tpu, zone, workdir):
    ssh = shutil.which("ssh", path="/usr/bin:/bin") or pytest.skip("no OpenSSH client")
    zone.add("pod", "v4-16")
    (workdir / "config").write_text(tpu("ssh-config", "pod").stdout)
    resolved = subprocess.check_output([ssh, "-G", "-F", "config", "pod-1"], text=True).splitlines()
    assert f"hostname {zone.addresses('pod')[1]}" in resolved
    assert f"hostkeyalias tpu.{zone.nodes['pod']['id']}-1" in resolved

"""The mirror under a stand-in for a training loop, which saves and prunes as the real ones do."""

import contextlib
import time

import numpy as np
import pytest

from ferry.runs import buckets
from ferry.runs.hosts import Host
from ferry.runs.recording import recording
from ferry_cloud.storage import lease, mirror
from ferry_cloud.storage.store import Bucket
from ferry_convert import open_checkpoint, write_checkpoint
from ferry_core import checkpoints, events
from ferry_core.errors import JobFailed, UserError
from support.bucket import new_machine

pytestmark = pytest.mark.servers
URL = "gs://runs/r"


def working(emit=events.ignore):
    return buckets.working_folder(URL, Host(), emit)


def save(folder, emit, step, backend="jax", keep=2):
    path = checkpoints.path_for(folder, step, backend)
    checkpoints.reserve(path)
    write_checkpoint(path, {"w": np.full(3, step)}, "orbax" if backend == "jax" else "tf1")
    checkpoints.prune(folder, keep)
    emit(events.Saved(step, str(path)))


@pytest.mark.parametrize("backend", ["jax", "tf1"])
def test_after_every_request_what_is_listed_is_whole_and_something_is(bucket, monkeypatch, workdir, backend):
    requests = []
    for method, real in {"upload": Bucket.upload, "delete": Bucket.delete}.items():

        def logged(self, key, *args, method=method, real=real):
            real(self, key, *args)
            requests.append((method, key))

        monkeypatch.setattr(Bucket, method, logged)
    with working() as (folder, emit):
        for step in (1, 2, 3):
            save(folder, emit, step, backend, keep=1)

    present, ever_sealed = set(), False
    for method, key in requests:
        (present.add if method == "upload" else present.discard)(key)
        seals = [key for key in present if key.endswith(("/_METADATA", ".index"))]
        assert seals or not ever_sealed
        ever_sealed = bool(seals)
        for prefix in (seal.rpartition(".")[0] + "." for seal in seals):
            assert {key for _, key in requests if key.startswith(prefix)} <= present
    assert bucket.checkpoints("r") == [3]


def test_a_new_machine_prunes_checkpoints_that_it_never_downloaded(bucket, monkeypatch, workdir):
    with working() as (folder, emit):
        for step in (1, 2):
            save(folder, emit, step)
    new_machine(monkeypatch, workdir / "other")
    heard = []
    with working(heard.append) as (folder, emit):
        assert [any(each.path.iterdir()) for each in checkpoints.stored(folder)] == [False, True]
        save(folder, emit, 3)
    assert bucket.checkpoints("r") == [2, 3]
    assert heard[-1] == events.Saved(3, f"{URL}/model.ckpt-3.orbax")
    assert not list(workdir.rglob("model.ckpt-*"))


def test_a_failed_upload_keeps_the_last_checkpoint_and_is_swept_by_the_next_run(bucket, monkeypatch):
    with working() as (folder, emit):
        save(folder, emit, 1)

    def cut_off(self, key, path, real=Bucket.upload):
        if key.endswith("/_METADATA"):
            raise JobFailed("no network")
        real(self, key, path)

    with (
        monkeypatch.context() as patch,
        pytest.raises(JobFailed, match=r"could not save .*-2.orbax: no network"),
    ):
        patch.setattr(Bucket, "upload", cut_off)
        with working() as (folder, emit):
            save(folder, emit, 2, keep=1)
    assert [name for name in bucket.names("r") if "ckpt-2" in name]
    with working() as (folder, _):
        assert open_checkpoint(folder)["w"][0] == 1
    assert not [name for name in bucket.names("r") if "ckpt-2" in name]


def test_a_save_from_before_a_failure_still_arrives(bucket):
    with pytest.raises(JobFailed, match="diverged"), working() as (folder, emit):
        save(folder, emit, 1)
        raise JobFailed("diverged")
    assert bucket.checkpoints("r") == [1]


def test_metrics_and_events_arrive_while_the_run_goes_on(bucket, monkeypatch, workdir):
    monkeypatch.setattr(mirror, "SYNC_SECONDS", 0)
    with working() as (folder, emit), recording(folder, 0, emit) as recorder:
        for step in range(1, 200):
            recorder.emit(events.Step(step, 1.0, 0.1))
            copy = bucket.get("r", workdir / "seen")
            if list(copy.glob("events.out.*")) and any(
                '"step": 3' in m.read_text() for m in copy.glob("*.jsonl")
            ):
                break
            time.sleep(0.02)
        else:
            pytest.fail("they never arrived")


def test_a_second_writer_is_refused_on_the_same_machine_and_on_another(bucket, monkeypatch, workdir):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.1)
    with working() as (folder, emit):
        for message in ("another process is using this run", "a process on .* is using this run"):
            with pytest.raises(UserError, match=message), working():
                pass
            new_machine(monkeypatch, workdir / "other")
        save(folder, emit, 1)
    assert bucket.checkpoints("r") == [1]
    assert not bucket.names("r/.writers")


def test_a_silent_writer_is_replaced_and_cannot_write_when_it_wakes(bucket, monkeypatch, workdir):
    monkeypatch.setattr(lease, "EXPIRE_SECONDS", 0.3)
    with pytest.raises(JobFailed, match="taken this run over"), contextlib.ExitStack() as frozen:
        monkeypatch.setattr(lease, "RENEW_SECONDS", 1000)
        folder, emit = frozen.enter_context(working())
        time.sleep(0.05)  # for its thread to begin the long wait
        monkeypatch.setattr(lease, "RENEW_SECONDS", 0.1)
        new_machine(monkeypatch, workdir / "other")
        with working() as successor:
            save(*successor, 5)
        (folder / "counter").write_text("1\n")
        save(folder, emit, 6)
    assert {name.split("/")[0] for name in bucket.names("r")} == {"model.ckpt-5.orbax", "saves.json"}


def test_a_checkpoint_outlasts_an_outage_longer_than_a_requests_patience(bucket, link, waits):
    heard = []
    with working(heard.append) as (folder, emit):
        link.refuse = lambda method, path: 503 if method == "POST" and sum(waits) < 600 else None
        save(folder, emit, 1)
    assert bucket.checkpoints("r") == [1] and sum(waits) >= 600
    assert "is not saved yet" in heard[0].text and heard[-1] == events.Saved(1, f"{URL}/model.ckpt-1.orbax")


def test_a_failure_to_prune_is_a_warning_and_is_made_up_for(bucket, link):
    heard, refusals = [], [403]
    link.refuse = lambda method, path: refusals and method == "DELETE" and "ckpt-1" in path and refusals.pop()
    with working(heard.append) as (folder, emit):
        for step in (1, 2, 3):
            save(folder, emit, step, "tf1", keep=1)
    assert [event for event in heard if "model.ckpt-1 is not deleted yet" in getattr(event, "text", "")]
    assert bucket.checkpoints("r") == [3]

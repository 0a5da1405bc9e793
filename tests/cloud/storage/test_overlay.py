"""Buckets as the local tree in which a user's script works."""

import contextlib
import shutil
from pathlib import Path

import pytest

from ferry.runs import buckets
from ferry_cloud.storage.store import Bucket
from ferry_core import events
from ferry_core.errors import UserError

pytestmark = pytest.mark.servers


def tree():
    return contextlib.closing(buckets.overlay(events.ignore))


def path(overlay, name, use):
    return Path(overlay.local([f"gs://runs/{name}"], use)[0])


def test_only_what_is_read_is_copied_and_only_what_changed_goes_back(bucket, tmp_path):
    for name in (
        "data/a-0",
        "data/a-1",
        "data/b",
        "m/x-1.index",
        "m/x-1.data-00000-of-00001",
        "m/x-10.index",
    ):
        bucket.client.write(name, name.encode())
    before = bucket.client.entries("m/")
    with tree() as overlay:
        assert path(overlay, "data/b", "list").stat().st_size == len("data/b")
        assert not path(overlay, "data/c", "list").exists()
        top = path(overlay, "data/a-*", "read").parent.parent
        path(overlay, "m/x-1", "read")
        real = {x.name for x in top.rglob("*") if x.is_file() and x.read_bytes().strip(b"\0")}
        assert real == {"a-0", "a-1", "x-1.index", "x-1.data-00000-of-00001"}
        path(overlay, "data/b", "list").unlink()
        path(overlay, "data/a-0", "write").write_text("new")
        with path(overlay, "data/a-1", "change").open("a") as file:
            file.write("+")
    copy = bucket.get("data", tmp_path / "copy")
    assert {x.name: x.read_text() for x in copy.iterdir()} == {"a-0": "new", "a-1": "data/a-1+"}
    assert bucket.client.entries("m/") == before and not top.exists()


def test_a_checkpoint_is_whole_before_it_is_named_and_before_the_last_one_goes(bucket, monkeypatch):
    for name in ("m/old.data", "m/old.index"):
        bucket.client.write(name, b".")
    order = []
    for method in ("write", "upload", "delete"):
        monkeypatch.setattr(Bucket, method, lambda _, key, *__: order.append(key.removeprefix("m/")))
    with tree() as overlay:
        shutil.rmtree(path(overlay, "m", "list"))
        for name in ("checkpoint", "new.index", "new.data", f"new_temp_{'0' * 32}/part"):
            path(overlay, f"m/{name}", "write").write_text(".")
    assert order == ["new.data", "new.index", "checkpoint", "old.index", "old.data"]


def test_a_path_cannot_leave_the_tree(bucket):
    with tree() as overlay, pytest.raises(UserError, match="is not of the form"):
        path(overlay, "../../x", "write")

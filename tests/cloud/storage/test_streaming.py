"""A dataset that is larger than the cache."""

import contextlib
from pathlib import Path

import pytest

from ferry_cloud.storage import streaming
from ferry_cloud.storage.overlay import Overlay
from ferry_core import events

pytestmark = pytest.mark.servers


def test_only_as_many_files_are_on_the_disk_as_the_bound_allows(bucket, workdir, monkeypatch):
    for number in range(5):
        bucket.client.write(f"data/{number}", bytes([number]) * 100)
    monkeypatch.setenv(streaming.BOUND_VARIABLE, "250e-9")
    monkeypatch.setattr(streaming, "OPENING_SECONDS", 0)
    with contextlib.closing(Overlay(workdir / "copies", events.ignore)) as overlay:
        (pattern,) = overlay.local(["gs://runs/data/*"], "stream")
        for path in sorted(Path(pattern).parent.glob("*")) * 2:
            assert Path(overlay.open(str(path))).read_bytes() == bytes([int(path.name)]) * 100
            assert len(list(workdir.glob("copies/*/copy-*"))) <= 2
        small = overlay.local(["gs://runs/data/1", "gs://runs/data/2"], "stream")
        assert [Path(each).read_bytes()[0] for each in small] == [1, 2]

import os

import pytest

from support import bad_link
from support.bucket import emulated


@pytest.fixture
def bucket(monkeypatch, workdir):
    with emulated(monkeypatch, workdir) as made:
        yield made
    assert not list(workdir.rglob("gs:"))


@pytest.fixture
def link(bucket, monkeypatch):
    """A `Link` between the bucket and every client made from now on. `bucket.client` goes around it."""
    with bad_link.serving(os.environ["STORAGE_EMULATOR_HOST"]) as made:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", made.url)
        yield made

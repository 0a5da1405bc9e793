import pytest

from support.bucket import emulated


@pytest.fixture
def bucket(monkeypatch, workdir):
    with emulated(monkeypatch, workdir) as made:
        yield made
    assert not list(workdir.rglob("gs:"))

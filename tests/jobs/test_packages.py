"""`--with` never takes a file for a package."""

from pathlib import Path

import pytest

from ferry.backends import packages
from ferry_core import events
from ferry_core.errors import UserError


@pytest.fixture
def installed(workdir, monkeypatch):
    """What uv would be asked for."""
    asked = []
    monkeypatch.setenv("FERRY_CACHE", str(workdir / "cache"))
    monkeypatch.setattr(packages.tf1_runtime, "ensure", lambda emit: Path("python"))
    monkeypatch.setattr(packages, "_install", lambda python, wanted, *_: asked.extend(wanted))
    return lambda *words: packages.ensure(words, None, events.ignore) and asked


@pytest.mark.parametrize("name", ["requirements.pip", "requirements", "deps.list"])
def test_a_file_of_any_name_is_a_list(installed, name):
    Path(name).write_text("six\n")
    assert installed(name, "ruamel.yaml", "a>1", "<2") == ["ruamel.yaml", "a>1,<2", f"--requirement={name}"]


@pytest.mark.parametrize("name", ["requirements.pip", "environment.yml", "deps/base", "requirements.txt"])
def test_a_missing_file_goes_to_no_index(installed, name):
    with pytest.raises(UserError, match=name):
        installed(name)


@pytest.mark.parametrize(
    ("name", "hint"), [("environment.yml", "name its packages"), ("old.txt", "save it as UTF-8")]
)
def test_a_list_that_cannot_be_read_gets_advice_that_can_be_followed(installed, name, hint):
    Path(name).write_bytes("six  # caf\xe9\n".encode("cp1252"))
    with pytest.raises(UserError, match=hint):
        installed(name)

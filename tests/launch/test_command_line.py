"""Words reach a command as they were typed, or not at all."""

from __future__ import annotations

import re
import shlex
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import pytest

from ferry_core import installation, options
from ferry_core.options import option
from ferry_launch import main
from ferry_launch.command import REGISTRY, command, read_flags

main.load_commands()
COMMANDS = sorted(REGISTRY)


@dataclass(frozen=True)
class Echo:
    name: str = option("", "A name.", positional=True)
    version: str = option("", "Text that looks like a number.")
    count: int = option(0, "A number.")
    spot: bool = option(True, "A switch.")
    no_wait: bool = option(False, "A switch that starts with no.")
    rest: tuple[str, ...] = option((), "Another command.", rest=True)


@pytest.fixture
def heard():
    calls = []
    command("echo", Echo, example="ferry echo")(calls.append)
    yield calls
    del REGISTRY["echo",]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--version 1.10 'a,b#c'", Echo("a,b#c", "1.10")),
        ('--version="\'\\"$(x) =" -', Echo("-", "'\"$(x) =")),
        ("--spot=false --count -3", Echo(spot=False, count=-3)),
        ("--spot False None", Echo("None", spot=False)),
        ("--nospot --no-wait x", Echo("x", spot=False, no_wait=True)),
        ("x -- ls --help -- a,b", Echo("x", rest=("ls", "--help", "--", "a,b"))),
    ],
)
def test_values_arrive_unchanged(cli, heard, words, expected):
    cli("echo", *shlex.split(words))
    assert heard == [expected]


@pytest.mark.parametrize("words", ["x --sopt", "x y", "--count", "--count --spot", "--count=x", "--spot=2"])
def test_a_mistake_stops_the_command_before_it_runs(cli, heard, words):
    assert len(cli("echo", *words.split(), status=2).stderr.splitlines()) == 1
    assert not heard


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_help_explains_every_flag_and_its_example_is_valid(cli, words):
    page, declared = cli(*words, "--help").stdout, REGISTRY[words]
    for flag in options.declared(declared.options):
        assert " ".join(flag.help.split()[:2]) in " ".join(page.split())
    lines = declared.example.replace("\\\n", " ").splitlines()
    lines = [shlex.split(line.partition(" > ")[0], comments=True) for line in lines]
    own = [line[1 + len(words) :] for line in lines if tuple(line[: 1 + len(words)]) == ("ferry", *words)]
    assert own
    for example in own:
        declared.build(read_flags(declared.options, example))


def test_help_imports_nothing_heavy():
    script = "import sys; from ferry_launch.main import main; main(['--help']); print(*sys.modules, file=sys.stderr)"
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stderr.split()
    assert not {"numpy", "jax", "rich", "fire", "huggingface_hub"} & set(loaded)


@pytest.mark.skipif(sys.platform != "linux", reason="the allocator's settings are glibc's")
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("", "glibc.malloc.hugetlb=1"),
        ("glibc.malloc.check=0", "glibc.malloc.check=0:glibc.malloc.hugetlb=1"),
        ("glibc.malloc.hugetlb=0", "glibc.malloc.hugetlb=0"),
    ],
)
def test_a_command_that_computes_gets_huge_pages_unless_the_user_decided(given, expected):
    script = "import os; from ferry_launch.main import main; main(); print(os.environ['GLIBC_TUNABLES'])"
    words = ["env", f"GLIBC_TUNABLES={given}", sys.executable, "-c", script, "gpt2", "--help"]
    assert subprocess.run(words, capture_output=True, text=True, check=True).stdout.split()[-1] == expected


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("dow", "download"),
        ("gpt2 tr", "train"),
        ("gpt2 train --steps 3 --only", "--only_train_transformer_layers"),
    ],
)
def test_bash_completes_commands_and_flags(cli, typed, offered):
    ask = f'COMP_WORDS=(ferry {typed}); COMP_CWORD={len(typed.split())}; _ferry; echo "${{COMPREPLY[@]}}"'
    script = cli("completion", "bash").stdout + ask
    assert subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout.split() == [offered]


def test_a_bucket_never_becomes_a_local_folder(cli, reference, workdir):
    recorded = reference / "gpt2"
    tokenizing = (
        "tokenize",
        recorded / "text/a.txt",
        "gs://b/a.npz",
        "--model_name",
        recorded / "models/tiny",
    )
    assert "gs://b/a.npz" in cli(*tokenizing, status=2).stderr
    assert not list(workdir.iterdir())


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_no_help_page_shows_python(cli, words):
    assert not re.search(r"\w\(\w+: '|<factory>|<class ", cli(*words, "--help").stdout)


def test_the_version_is_the_installed_one(cli):
    assert cli("--version").stdout == f"ferry {metadata.version('tpu-ferry')}\n"


def test_an_extras_hint_names_what_the_extra_brings():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"] == {name: [each] for name, each in installation.EXTRAS.items()}
    command = shlex.split(installation.install_hint("gcs"))
    assert subprocess.run([*command, "--offline", "--dry-run"], capture_output=True).returncode == 0


@pytest.mark.parametrize(("output", "named"), [("/dev/full", "/dev/full"), ("-", "standard output")])
def test_a_full_disk_is_reported_with_its_path(spawn, reference, output, named):
    tiny = reference / "gpt2"
    with open("/dev/full", "w") as full:
        process = spawn(
            "decode", tiny / "dataset.npz", output, "--model_name", tiny / "models/tiny", stdout=full
        )
    assert (process.communicate()[1], process.returncode) == (f"ferry: {named}: No space left on device\n", 1)

import json
import os
import subprocess
from pathlib import Path

import pytest

from ferry.runs.recording import read_metrics


@pytest.fixture
def migrate(cli):
    """`ferry migrate ... --out=new`, without parity unless it is asked for. Gives the result and the notes."""

    def run(*words):
        done = cli("migrate", "--out=new", "--json", "--noparity", *words)
        return {**json.loads(done.stdout), "notes": done.stderr}

    return run


@pytest.fixture
def refusal(cli, workdir):
    def run(*words):
        before = sorted(workdir.rglob("*"))
        message = cli("migrate", "--out=new", *words, status=2).stderr
        assert sorted(workdir.rglob("*")) == before
        return message

    return run


@pytest.fixture
def continued(workdir):
    """`sh new/continue.sh ...`, where `ferry` is not on the path. Gives the losses that the run then holds."""

    def run(*words, script="new/continue.sh", cwd=None):
        environment = {name: value for name, value in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"}
        done = subprocess.run(
            ["sh", script, *words],
            env=environment | {"PATH": os.defpath},
            cwd=cwd,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return [line["loss"] for line in read_metrics(Path(cwd or "", script).parent) if "loss" in line]

    return run

"""Running the programs of `tf1_script_*` under `ferry run`, and on untouched TF 1.15."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from ferry.backends import tf1_runtime

HERE = Path(__file__).parent


def _printed(command, folder):
    folder.mkdir(exist_ok=True)
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=folder)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]), done.stderr


def on_tensorflow(folder, name, *words):
    return _printed([tf1_runtime.ensure(), HERE / f"tf1_script_{name}.py", *words], folder / "theirs")[0]


def under_ferry(folder, name, *words, flags=()):
    """What it printed, and what ferry said."""
    script = HERE / f"tf1_script_{name}.py"
    return _printed([sys.executable, "-m", "ferry_launch", "run", *flags, script, *words], folder / "ours")


def approx(value):
    """For nested lists."""
    if isinstance(value, dict):
        return {key: approx(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(approx, value))
    return pytest.approx(value, rel=2e-5, abs=2e-5) if isinstance(value, float) else value

"""The programs of `examples/`, as the manual runs them."""

import re
import subprocess

import pytest

from ferry.backends import packages, tf1_runtime
from ferry_core import events
from ferry_core.errors import UserError
from support import scripts

pytestmark = [pytest.mark.tf1, pytest.mark.servers]

EXAMPLES = scripts.HERE.parents[1] / "examples"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "printed"),
    [("session", r"radius (1\.[7-9]|2\.[0-3])"), ("keras_fit", r"accuracy (0\.8[5-9]|0\.9|1)")],
)
def test_an_example_learns_in_jax_and_passes_parity(spawn, name, printed):
    output, said = spawn("run", "--strict", "--seed=1", EXAMPLES / f"{name}.py").communicate()
    assert re.search(printed, output) and "of the time in JAX" in said, said
    assert "PASSED" in spawn("parity", "run", "--steps=4", EXAMPLES / f"{name}.py").communicate()[0]


def test_a_notebook_runs_on_the_installed_kernel(cli, workdir, monkeypatch):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(workdir))
    monkeypatch.setenv("IPYTHONDIR", str(workdir))
    monkeypatch.setenv("UV_OFFLINE", "1")
    try:
        folder = packages.ensure(["ipykernel"], None, events.ignore)
    except UserError:
        pytest.skip("ipykernel is not installed; `make setup` does that")
    assert str(workdir / "kernels" / "ferry") in cli("kernel", "install").stdout
    command = [tf1_runtime.ensure(), scripts.HERE / "tf1_notebook.py", folder, EXAMPLES / "line.ipynb"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "slope 3.00" in done.stdout and "Running on " in done.stdout, done.stderr

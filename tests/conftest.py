"""What every test shares: no way out to a cloud, eight CPU devices, public data, and the command."""

import functools
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import settings

from ferry import backends
from ferry.backends import tf1_runtime
from ferry_core import network
from ferry_core.faults import Clock
from support import tf1_child

os.environ.update(
    JAX_PLATFORMS=os.environ.get("JAX_PLATFORMS", "cpu"),
    JAX_NUM_CPU_DEVICES="8",
    # Tiny models take far longer to compile than to run. `make test-all` leaves the optimizer on.
    JAX_DISABLE_MOST_OPTIMIZATIONS=os.environ.get("JAX_DISABLE_MOST_OPTIMIZATIONS", "1"),
    PYTHONDONTWRITEBYTECODE="",  # or each of hundreds of processes would compile ferry anew
    TPU_SKIP_MDS_QUERY="1",
    HF_HUB_OFFLINE="1",  # `make setup` does the downloads
    STORAGE_EMULATOR_HOST="http://127.0.0.1:1",  # so that a stray gs:// path never looks for Google
    RAY_USAGE_STATS_ENABLED="0",
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

TESTS = Path(__file__).parent
SHORTEST_WAIT = 0.02


def pytest_runtest_setup(item):
    if item.get_closest_marker("servers") and not network.loopback_only():
        pytest.skip("starts servers, so it needs a loopback-only network namespace: run `make test`")
    if item.get_closest_marker("tf1") and not tf1_runtime.is_supported():
        pytest.skip("TensorFlow 1.15 has no build for this machine")


@pytest.fixture(scope="session")
def reference():
    """Outputs recorded from the original programs; see its MANIFEST.md. Never write here."""
    return TESTS / "reference"


@pytest.fixture(scope="session")
def public_data():
    """Other people's data sets, which are not part of the project."""
    folder = Path(os.environ.get("FERRY_TEST_DATA", TESTS.parent.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"no public data in {folder}; set FERRY_TEST_DATA")
    return folder


@pytest.fixture
def case(workdir):
    """Copy one of the cases made after public bug reports, which are not part of the project, to the current folder."""
    folder = Path(os.environ.get("FERRY_TEST_CASES", TESTS.parent.parent / "shared" / "cases"))
    if not folder.is_dir():
        pytest.skip(f"no cases in {folder}; set FERRY_TEST_CASES")
    return lambda name: shutil.copytree(
        folder / "files" / name, workdir, dirs_exist_ok=True, copy_function=shutil.copyfile
    )


@pytest.fixture(scope="session", params=[pytest.param("tf1", marks=pytest.mark.tf1), "jax"])
def backend_name(request):
    return request.param


@pytest.fixture(scope="session")
def backend(backend_name):
    """Each back end, started once."""
    with backends.start(backend_name) as started:
        yield started


@pytest.fixture(scope="session")
def tf1():
    """TF 1.15, started once."""
    if not tf1_runtime.is_supported():
        pytest.skip("TensorFlow 1.15 has no build for this machine")
    child = tf1_child.Child(tf1_runtime.ensure())
    yield child
    child.close()


@pytest.fixture(scope="session")
def filled_by(tf1, tmp_path_factory):
    """The folder that a program of a module in `support` has filled, once for all tests. Never write there."""

    @functools.cache
    def build(module, program, *arguments):
        folder = tmp_path_factory.mktemp(program)
        tf1.call(f"{module}.build", program, str(folder), *arguments)
        return folder

    return build


@pytest.fixture(scope="session")
def old_run(filled_by):
    return functools.partial(filled_by, "tf1_runs")


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    """An empty current folder."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def waits(monkeypatch):
    """Makes ferry's waits pass at once. The list holds how long each would have been."""
    waited = []

    def sleep(clock, seconds):
        waited.append(seconds)
        if clock.interrupted.wait(SHORTEST_WAIT):
            raise KeyboardInterrupt

    monkeypatch.setattr(Clock, "sleep", sleep)
    monkeypatch.setattr(Clock, "now", lambda clock: time.monotonic() + sum(waited))
    return waited


@pytest.fixture
def cli(workdir, capsys):
    """Run `ferry WORDS...` in this process. The result has returncode, stdout and stderr."""
    from ferry_launch.main import main

    def run(*words, status=0):
        capsys.readouterr()
        result = subprocess.CompletedProcess(words, main([str(word) for word in words]), *capsys.readouterr())
        assert status in (None, result.returncode), (
            f"exit {result.returncode}\n{result.stdout}\n{result.stderr}"
        )
        return result

    return run


@pytest.fixture
def spawn(workdir):
    """Start `ferry WORDS...` as a process of its own, as a user would. It is killed when the test ends."""
    started = []

    def start(*words, env=None, **popen):
        environment = {name: value for name, value in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"}
        popen = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **popen}
        command = [sys.executable, "-m", "ferry_launch", *map(str, words)]
        started.append(subprocess.Popen(command, env={**environment, **(env or {})}, **popen))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def graphs():
    """The runs of tests/recorded_graphs, with TF's results, as `make setup` builds them. Never write here."""
    folder = Path(os.environ.get("FERRY_TEST_GRAPHS", TESTS.parent / ".venv" / "graphs"))
    if not any(folder.glob("*/case.json")):
        pytest.skip(f"no recorded graphs in {folder}; see tests/recorded_graphs/README.md")
    return folder

"""Right programs pass, however their sums cancel, drift or cross a threshold."""

import functools

import pytest

from ferry import parity

pytestmark = pytest.mark.tf1


@pytest.fixture(scope="session")
def saved(tf1, tmp_path_factory):
    @functools.cache
    def build(program, seed=0):
        folder = tmp_path_factory.mktemp(program)
        tf1.call("tf1_parity_runs.build", program, str(folder), seed)
        return folder

    return build


@pytest.fixture
def check(saved, workdir):
    return lambda program, **flags: parity.check_graph(
        saved(program) / "run", batches=str(saved(program) / "batches.npz"), **flags
    )


@pytest.mark.parametrize("program", ["channels_first"])
def test_a_right_program_passes(check, program):
    result = check(program)
    assert result.passed, result.summary()

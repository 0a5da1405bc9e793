"""Programs that were written for GPUs, on two of JAX's CPU devices."""

import pytest

from support import scripts

pytestmark = [pytest.mark.tf1, pytest.mark.servers]

PROGRAMS = ["questions", "mirrored", "keras_towers", "cudnn", "grouped_convolution", "horovod"]


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    ours, said = scripts.under_ferry(
        tmp_path_factory.mktemp("gpus"), "gpus", *PROGRAMS, flags=["--max_cores=2"]
    )
    assert said.count("WARNING: TF 1.15") == said.count("since it calls Python") == 1, said
    return ours


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_gives_what_its_twin_for_a_cpu_does(seen, name):
    assert seen[name][0] == scripts.approx(seen[name][1])

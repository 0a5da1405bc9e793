"""Programs that were written for GPUs, on two of JAX's CPU devices."""

import pytest

from support import scripts

pytestmark = [pytest.mark.tf1, pytest.mark.servers]

PROGRAMS = ["questions", "mirrored", "keras_towers", "cudnn", "horovod"]


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    flags = ["--max_cores=2", "--strict"]
    return scripts.under_ferry(tmp_path_factory.mktemp("gpus"), "gpus", *PROGRAMS, flags=flags)[0]


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_gives_what_its_twin_for_a_cpu_does(seen, name):
    assert seen[name][0] == scripts.approx(seen[name][1])

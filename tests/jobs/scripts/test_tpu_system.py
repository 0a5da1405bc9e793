"""Programs that drive a TPU themselves, and the corners of TPUEstimator, held to what a TPU's documents say."""

import re
from pathlib import Path

import numpy as np
import pytest

from ferry_cloud.storage import streaming
from ferry_launch.main import main
from support import bucket, scripts

pytestmark = [pytest.mark.tf1, pytest.mark.servers]

EXAMPLE = Path(__file__).parents[3] / "examples" / "tpu_loop.py"
# Calls of 3, 0 and 1 iterations. At the end of a call, both cores take the first one's sum.
LOOP = [[6, 60, 0, 0, 4, 40], [[2, 10, 20, 1], [6, 30, 60, 3], [12, 60, 120, 6], [40, 46, 184, 10]], 10]
QUICK = {
    "system": [[2, 2, 2], 8],
    "resolved": ["job", 1, "grpc://localhost:1"],
    "reset_and_connected": True,
    "too_few_examples": [True, True],
    "one_core_and_eight": [28, [28 * (core + 1) for core in range(8)], 56],
    "both_ends_in_one_call": [3, 6, 21, 51],  # and then in three calls
    "loop_v1": LOOP,
    "sums": [-8 * 28, ["sums/ferry-shards-2.npz"]],  # with a stop after the second step
}
SLOW = {
    "loop_v2": LOOP,
    "sums_in_short_loops": -2 * 28,  # a TPU dropped the other shards' sums after the second step
    "trained_and_evaluated": ["global_step", "loss"],
    "own_estimator": -8 * 28,
    "two_hosts": [[0] * 8 + [1] * 8] * 2,
    "wide_shards": [-(1 + 3 + 5 + 7), [4, 2, 3]],
}


def test_a_program_finds_a_tpu_system(tmp_path):
    assert scripts.under_ferry(tmp_path, "tpu_system", *QUICK, flags=["--strict"])[0] == QUICK


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--max_cores=8", "--backend=tf1"])
def test_so_it_does_on_eight_devices_and_on_tensorflow(tmp_path, flag):
    assert scripts.under_ferry(tmp_path, "tpu_system", *QUICK, *SLOW, flags=[flag])[0] == QUICK | SLOW


@pytest.mark.slow
def test_keras_trains_under_a_tpu_strategy(tmp_path):
    x, weight = np.arange(16) / 4, 0.0
    for _ in range(2):
        weight -= 0.01 * np.mean(2 * x * x * (weight - 3))
    seen, _ = scripts.under_ferry(tmp_path, "tpu_system", "keras")
    assert seen["keras"] == scripts.approx([float(weight), (weight * x[:8]).tolist()])


@pytest.mark.slow
def test_the_example_learns_resumes_and_passes_parity(workdir, capfd):
    def printed(*flags, steps):
        assert main(["run", "--seed=1", *flags, str(EXAMPLE), f"--train_steps={steps}"]) == 0
        return [float(each) for each in re.findall(r"(?:loss|accuracy) (\S+)", capfd.readouterr().out)]

    whole = printed(steps=100)
    Path("spiral").rename("whole")
    assert printed("--max_cores=8", steps=40)[:2] == pytest.approx(whole[:2], abs=1e-3)
    assert printed("--max_cores=8", "--fsdp", steps=100) == pytest.approx(whole[2:], abs=1e-2)
    assert whole[-1] > 0.9
    assert main(["parity", "run", "--steps=3", str(EXAMPLE), "--train_steps=120"]) == 0


@pytest.mark.slow
def test_a_dataset_that_is_larger_than_the_cache_is_read_whole(workdir, monkeypatch):
    with bucket.emulated(monkeypatch, workdir) as runs:
        for number in range(4):
            runs.client.write(f"data/{number}.txt", f"{number}\n-\n".encode())
        monkeypatch.setenv(streaming.BOUND_VARIABLE, "1e-8")
        seen, _ = scripts.under_ferry(workdir, "tpu_system", "streamed")
    assert seen["streamed"] == ["0-1-2-3-" * 2, "0\n-\n"]

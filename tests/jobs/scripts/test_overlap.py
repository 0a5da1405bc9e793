"""The host runs ahead of the device, and only the moment of an error shows it."""

import json
import signal
import subprocess
from pathlib import Path

import pytest

from ferry.scripts import compiling
from ferry_launch.main import main
from support import scripts

pytestmark = [pytest.mark.tf1, pytest.mark.servers]

SCRIPT = scripts.HERE / "tf1_script_overlap.py"
UNROLLED = """
import tensorflow as tf

x = weight = tf.Variable(tf.eye(8))
for _ in range(1500):
    x = tf.tanh(tf.matmul(x, weight) + x)
train, session = tf.train.GradientDescentOptimizer(1).minimize(tf.reduce_sum(x)), tf.Session()
session.run(weight.initializer)
session.run(train)
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    names = "bad_rows", "bad_row_before_closing", "one_array_for_every_batch", "large_batches", "loops"
    return scripts.under_ferry(tmp_path_factory.mktemp("overlap"), "overlap", *names, flags=["--strict"])[0]


def test_the_first_error_of_a_call_that_fetches_nothing_comes_with_the_next_and_no_step_is_lost(seen):
    assert seen["bad_rows"] == [[[4, True], [6, True]], [3, 1, 2, 0]]
    assert seen["bad_row_before_closing"] == "raised"


def test_a_program_may_change_its_array_as_soon_as_a_call_returns(seen):
    every_third = 2**0 + 2**3 + 2**6 + 2**9
    assert seen["one_array_for_every_batch"] == [[2**12 - 1 - every_third], [2**4], [every_third], [0]]


def test_a_batch_that_was_read_ahead_goes_to_whoever_asks_next_until_the_iterator_starts_again(seen):
    assert seen["large_batches"] == [0, 1, -2, 3, 4, 0, 1, 2, 3, 4, 5]


def test_hooks_run_once_a_loop_which_a_save_cuts_and_its_length_changes_no_bit(seen):
    single, looped = seen["loops"]["1"], seen["loops"]["4"]
    assert single.pop("seen") == list(range(1, 15)) and looped.pop("seen") == [4, 6, 8, 12, 14]
    assert looped == single and looped["saved"] == [0, 6, 12, 14] and len(looped["logged"]) == 14


@pytest.mark.slow
def test_a_loop_ends_with_the_data_and_follows_the_global_step(tmp_path):
    short, timed, single, looped = scripts.under_ferry(tmp_path, "overlap", "odd_loops")[0]["odd_loops"]
    assert short["saved"] == [0, 6, 9] and short["logged"] == timed["logged"][:9]
    assert timed["seen"] == [6, 12, 14] and len(looped["seen"]) < len(single["seen"])
    assert (looped["logged"], looped["bits"]) == (single["logged"], single["bits"])


@pytest.mark.slow
def test_a_cpu_hands_a_call_whose_shapes_keep_changing_to_tensorflow_and_loses_no_step(tmp_path):
    seen, said = scripts.under_ferry(tmp_path, "overlap", "changing_shapes")
    assert seen["changing_shapes"] == sum(range(30)) and "since its shapes keep changing" in said


@pytest.mark.slow
def test_a_cpu_compiles_a_long_recurrence_only_once_it_has_run_often(workdir, monkeypatch, capfd):
    for name, value in {"NODES": 5, "PRODUCTS": 4, "WAIT": 3}.items():
        monkeypatch.setattr(compiling, f"UNROLLED_{name}", value)
    assert main(["run", str(SCRIPT), "unrolled"]) == 0
    printed, said = capfd.readouterr()
    assert json.loads(printed) == scripts.approx(scripts.on_tensorflow(workdir, "overlap", "unrolled"))
    assert said.index("takes over 3 calls of") < said.index("Running on")


@pytest.mark.slow
def test_the_error_of_a_programs_last_call_is_not_lost(spawn):
    process = spawn("run", SCRIPT, "bad_row_at_the_end")
    assert "which had returned at once" in process.communicate()[1] and process.returncode == 1


@pytest.mark.slow
def test_a_signal_ends_a_compilation(spawn):
    Path("unrolled.py").write_text(UNROLLED)
    process = spawn("run", "--strict", "unrolled.py", stdout=subprocess.DEVNULL)
    assert any(line.startswith("Compiling GradientDescent") for line in process.stderr)
    process.send_signal(signal.SIGTERM)
    said = process.communicate()[1]
    assert "stopped while compiling" in said and "Running on" not in said and process.returncode == 1

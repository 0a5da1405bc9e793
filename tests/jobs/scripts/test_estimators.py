"""Estimator programs whose results depend on when, where and how often a node runs."""

import json
import re
from pathlib import Path

import pytest

from ferry_convert import open_checkpoint
from support import scripts

pytestmark = [pytest.mark.tf1, pytest.mark.servers]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    names = "trials", "epochs", "open_predict", "python_input", "draw_on_both_sides", "sweep", "wide_and_deep"
    return scripts.under_ferry(tmp_path_factory.mktemp("estimators"), "estimators", *names)


def test_an_open_predict_answers_the_request_of_the_moment(run):
    assert run[0]["open_predict"] == [10, 20, 30, 40]


def test_python_that_both_sides_use_runs_once(run):
    assert run[0]["python_input"] == [[number, 10 * number] for number in range(6)]


def test_a_draw_that_both_sides_use_is_made_once(run):
    gap, kinds = run[0]["draw_on_both_sides"]
    assert gap == 0 and kinds > 1


def test_trials_calls_and_inner_datasets_draw_anew(run):
    weights, samples, inner = run[0]["trials"]
    assert len(set(weights)) == len(set(samples)) == 2 and inner == 16


def test_an_iterator_that_starts_again_and_a_function_that_is_called_again_draw_anew(run):
    assert run[0]["epochs"] == 8


def test_the_printed_seed_repeats_a_run_and_another_run_has_another(run, tmp_path):
    seed = re.search(r"--seed=\d+", run[1])[0]
    assert (
        scripts.under_ferry(tmp_path, "estimators", "trials", flags=[seed])[0]["trials"] == run[0]["trials"]
    )
    assert seed != "--seed=0"


def test_a_sweep_catches_divergence_and_no_bad_weights_are_saved(run):
    assert run[0]["sweep"] == ["diverged", True, "trained", True]


def test_a_canned_model_with_sparse_and_crossed_columns_trains_in_jax(run, tmp_path):
    theirs = scripts.on_tensorflow(tmp_path, "estimators", "wide_and_deep")
    assert run[0]["wide_and_deep"] == scripts.approx(theirs["wide_and_deep"]) and "WARNING: TF" not in run[1]


def test_a_stop_saves_through_the_scripts_own_hook_and_listener(spawn):
    process = spawn("run", scripts.HERE / "tf1_script_estimators.py", "stop")
    step = int(re.search(r"stopped at step (\d+), and saved", process.communicate()[1])[1])
    saved = open_checkpoint(f"own/mine-{step}")
    assert saved["master"] == saved["global_step"] == step >= 5
    assert (
        not list(Path("stop").glob("*.index")) and json.loads(Path("stop/ferry-run.json").read_text())["seed"]
    )

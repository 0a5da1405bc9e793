"""`ferry parity graph`: the engine passes, and a wrong op planted in it fails at its node."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from ferry import parity
from ferry.graph.runners import JaxRunner
from ferry_graph.ops import OPS
from ferry_parity.graph import nodes
from support import graph_runs

pytestmark = pytest.mark.tf1


@pytest.fixture
def plain(old_run, workdir):
    np.savez("batches.npz", **graph_runs.batches())
    return old_run("plain") / "run"


def test_a_tpu_graph_passes_on_its_own_data_with_dropout_on(cli, old_run):
    old = old_run("on_two_shards")
    said = cli("parity", "graph", old / "run", f"--data=data={old}/data", "--report=report").stdout
    found = json.loads(Path("report/parity.json").read_text())
    assert "PASSED" in said and found["passed"] and "on 2 shards" in Path("report/parity.html").read_text()
    rows = {row["name"]: row for row in found["rows"]}
    assert rows["dropout/Cast"]["size"] == pytest.approx(0.75**0.5, abs=0.1)
    assert {row["kind"] for row in found["rows"]} >= {"activation", "loss", "gradient", "update"}
    assert len(found["candidate"]["losses"]) == 3


def test_draws_that_only_tensorflow_can_make_are_fed_to_both_sides(old_run, workdir):
    old = old_run("word_vectors")
    result = parity.check_graph(old / "run", data={"data": old / "data"}, steps=2)
    assert result.passed and "update" in {row.kind for row in result.rows}, result.summary()


def test_a_wrong_op_fails_at_its_node(cli, plain, plant):
    plant("TanhGrad", lambda gradient: gradient * 1.0001)
    said = cli("parity", "graph", plain, "--batches=batches.npz", "--report=report", status=1).stdout
    first = json.loads(Path("report/parity.json").read_text())["first_divergence"]
    assert first["name"] == "gradients/hidden/Tanh_grad/TanhGrad" and f"is {first['name']} (TanhGrad)" in said


def test_a_wrong_update_fails_at_its_variable_and_names_its_node(plain, plant):
    plant("ApplyMomentum", lambda written: (written[0] + 1e-5, written[1]))
    result = parity.check_graph(plain, batches="batches.npz", steps=1)
    assert (result.first_divergence.kind, result.first_divergence.name) == ("update", "hidden/kernel")
    assert "Momentum/update_hidden/kernel/ApplyMomentum" in result.summary()


def test_a_check_that_only_jax_fails_is_a_difference(plain, monkeypatch):
    def fussy(x, check):
        check(x.sum() > np.inf, "too small")
        return x

    monkeypatch.setitem(OPS, "Tanh", replace(OPS["Tanh"], function=fussy, keywords=frozenset({"check"})))
    first = parity.check_graph(plain, batches="batches.npz", steps=1).first_divergence
    assert (first.name, first.note) == ("hidden/Tanh", "only JAX fails its check: too small")


def test_in_a_graph_too_large_to_watch_whole_the_node_is_still_found(plain, plant, monkeypatch):
    monkeypatch.setattr(nodes, "MAX_TENSORS", 6)
    plant("Tanh", lambda y: y * 1.0001)
    result = parity.check_graph(plain, batches="batches.npz", steps=1)
    assert result.first_divergence.name == "hidden/Tanh" and "fit in memory" in result.summary()


def test_an_op_that_only_magnifies_rounding_is_no_failure(old_run, plant, workdir):
    plant("Exp", lambda y: y * np.float32(1 - 2**-22))  # within rounding, and enough to cross the threshold
    result = parity.check_graph(old_run("with_threshold") / "run", steps=2)
    assert next(row.name for row in result.rows if row.note) == "GreaterEqual"
    assert all(row.status == "agrees" for row in result.rows), result.summary()


def test_a_wrong_op_below_one_that_magnifies_rounding_is_still_found(old_run, plant, workdir):
    plant("Exp", lambda y: y * np.float32(1 - 2**-22))
    plant("ApplyGradientDescent", lambda written: [written[0] * 1.00001])
    result = parity.check_graph(old_run("with_threshold") / "run", steps=1)
    assert (result.first_divergence.kind, result.first_divergence.name) == ("update", "weights")


def test_one_wrong_number_in_an_update_is_found(plain, plant):
    plant("ApplyMomentum", lambda written: (written[0].at[(0,) * written[0].ndim].add(1e-4), written[1]))
    result = parity.check_graph(plain, batches="batches.npz", steps=1)
    assert (result.first_divergence.kind, result.first_divergence.name) == ("update", "hidden/kernel")


def test_a_step_of_several_calls_passes_and_a_wrong_op_in_its_loop_is_named(old_run, plant, workdir):
    np.save("tokens.npy", graph_runs.tokens())
    flags = {"batches": "tokens.npy", "train_op": "reset,add,add,apply", "feed": {"keep": 0.7}, "steps": 1}
    assert parity.check_graph(old_run("language_model") / "run", **flags).passed
    plant("Tanh", lambda y: y * 1.001)
    result = parity.check_graph(old_run("language_model") / "run", **flags)
    assert result.first_divergence.name == "rnn/while/basic_rnn_cell/Tanh"


@pytest.mark.parametrize("is_luck", [True, False])
def test_free_runs_that_part_pass_only_if_that_step_agrees_from_tensorflows_state(
    plain, monkeypatch, is_luck
):
    numbers, train = [], JaxRunner.train

    def disturbed(runner, batch, number, *calls):
        result = train(runner, batch, number, *calls)
        numbers.append(number)
        if number == numbers[0] + 2 and (numbers.count(number) == 1 or not is_luck):
            runner.assign({"hidden/kernel": np.asarray(runner.variables()["hidden/kernel"]) * 1.01})
        return result

    monkeypatch.setattr(JaxRunner, "train", disturbed)
    result = parity.check_graph(plain, batches="batches.npz", steps=4)
    assert result.passed == is_luck and "The free runs part at step 4" in " ".join(result.notes)

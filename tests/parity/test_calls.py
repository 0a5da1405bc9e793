"""Calls in lock step: rounding passes, and a wrong value, a stale state or a repeated side effect fails."""

import json
from dataclasses import replace

import numpy as np
import pytest
from tensorboard.compat.proto.summary_pb2 import Summary

from ferry_core import nudging
from ferry_core.errors import UserError
from ferry_parity import report
from ferry_parity.calls import CallCheck, Outcome, Series
from ferry_parity.comparison import AGREES, DIFFERS, Row

RANDOM = np.random.default_rng(0)
X, OTHER_X = RANDOM.normal(size=(2, 32, 16)).astype(np.float32)
BEFORE = {"w": RANDOM.normal(size=(16, 64)).astype(np.float32), "step": np.array(2**60)}


def train(before=BEFORE, x=X, dtype=np.float32):
    """One step of a ReLU layer. In float64 it stands for a machine that rounds otherwise."""
    w, x = before["w"].astype(dtype), x.astype(dtype)
    active = x @ w > 0
    loss = np.float32(np.mean(x @ w * active))
    summary = Summary(value=[{"tag": "loss", "simple_value": loss}]).SerializeToString()
    fetched = {
        "loss:0": loss,
        "summary:0": summary,
        "active:0": active,
        "names:0": np.array([b"a", b"b"], object),
    }
    after = {"w": (w - x.T @ active / 8).astype(np.float32), "step": before["step"] + 1}
    return Outcome(fetched, after, {"next": 1})


def checked(candidate, x=X, before=BEFORE):
    check = CallCheck(1, before, train(before, x), candidate, terms=x.size, trainable={"w"}, loss="loss:0")
    while (draw := check.next_draw()) is not None:
        moved = {name: nudging.nudged(value, draw) for name, value in before.items()}
        check.add_twin(train(moved, nudging.nudged(x, draw)))
    return check


def result_of(check):
    series = Series()
    series.add("train", check)
    return series.result()


def changed(part, name, change):
    outcome = train()
    getattr(outcome, part)[name] = change(getattr(outcome, part).get(name))
    return outcome


def test_other_rounding_passes_and_is_reported(tmp_path):
    result = result_of(checked(train(dtype=np.float64)))
    report.write(tmp_path, result, None)
    found = json.loads((tmp_path / "parity.json").read_text())
    assert found["passed"] and found["candidate"]["losses"] == [pytest.approx(train().fetched["loss:0"])]
    assert [row["kind"] for row in found["rows"]] == [
        "count",
        "loss",
        "fetch",
        "fetch",
        "fetch",
        "slot",
        "update",
    ]


def one_number_off(w):
    w[3, 5] += 0.01
    return w


@pytest.mark.parametrize(
    ("candidate", "place"),
    [
        (changed("counts", "next", lambda count: 2), "side effect next"),
        (changed("counts", "print", lambda count: 1), "side effect print"),
        (train(x=OTHER_X), "loss:0"),
        (train({**BEFORE, "w": BEFORE["w"] * np.float32(1.001)}), "loss:0"),
        (changed("fetched", "loss:0", np.float64), "loss:0"),
        (
            changed("fetched", "summary:0", lambda _: train(x=OTHER_X).fetched["summary:0"]),
            "fetch summary:0[loss]",
        ),
        (changed("fetched", "names:0", lambda names: names[::-1]), "fetch names:0"),
        (changed("fetched", "active:0", lambda active: active[1:]), "fetch active:0"),
        (changed("fetched", "active:0", lambda active: None), "fetch active:0"),
        (changed("variables", "step", lambda step: step + 1), "slot step"),
        (changed("variables", "w", one_number_off), "update w"),
        (changed("variables", "w", lambda w: w * np.float32("nan")), "update w"),
        (Outcome(train().fetched, {"step": BEFORE["step"] + 1}, {"next": 1}), "update w"),
    ],
)
def test_a_fault_fails_at_its_place(candidate, place, tmp_path):
    result = result_of(checked(candidate))
    assert f"first differ at {place} in call 1" in result.summary()
    report.write(tmp_path, result, None)


def test_a_relu_that_rounds_the_other_way_passes():
    flips = 0
    for row in range(len(X)):
        x, w = X.copy(), BEFORE["w"][:, row].astype(np.float64)
        x[row] -= x[row] @ w / (w @ w) * w  # which puts one unit on its threshold
        other = train(x=x, dtype=np.float64)
        flips += (other.fetched["active:0"] != train(x=x).fetched["active:0"]).any()
        assert checked(other, x).passed
    assert flips > 2


@pytest.mark.parametrize("status", [AGREES, DIFFERS])
def test_floors_come_from_a_search_only_if_that_passed(status):
    candidate = train(x=OTHER_X)
    candidate.variables["w"] += np.float32(1e-4)
    check = checked(candidate, OTHER_X)
    check.allow_for([Row("pinned", 1, "update", "w", (16, 64), 1.0, 1e-4, 1e-4, status)])
    assert check.passed == (status == AGREES)


def test_a_summary_takes_the_floor_of_the_node_that_it_reports():
    loss = float(train().fetched["loss:0"])
    drifted = Summary(value=[{"tag": "loss", "simple_value": loss * 1.001}]).SerializeToString()
    check = checked(changed("fetched", "summary:0", lambda _: drifted))
    for size, passes in (2 * loss, False), (loss, True):
        check.allow_for([Row("pinned", 1, "activation", "Mean", (), size, 1e-3, 1e-3, AGREES)])
        assert check.passed == passes


def test_a_reference_that_does_not_repeat_itself_is_no_pass():
    check = CallCheck(1, BEFORE, train(), train(x=OTHER_X))
    while check.next_draw() is not None:
        check.add_twin(train(x=-X))
    with pytest.raises(UserError, match="does not repeat"):
        result_of(check)


def test_a_search_that_fails_only_in_its_free_run_fails_the_series(tmp_path):
    passed, series = result_of(checked(train())), Series()
    series.add("train", CallCheck(1, BEFORE, train(), train()))
    result = series.result(
        replace(passed, rows=[Row("free", 3, "loss", "loss", (), 1.0, 0.1, 1e-7, DIFFERS)])
    )
    assert str(result.first_divergence) == "loss in free step 3"
    report.write(tmp_path, result, None)


def test_a_reference_that_diverges_is_no_pass():
    before = {**BEFORE, "w": BEFORE["w"] * np.float32("nan")}
    with pytest.raises(UserError, match="fills w with NaN in call 1"):
        result_of(checked(train(before), before=before))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_nudge_keeps_ties_and_round_numbers_and_a_pair_is_opposite(dtype):
    kept = np.array([0, 1, -0.5, 5000, np.inf, np.nan], dtype)
    np.testing.assert_array_equal(nudging.nudged(kept, 2), kept)
    x = np.tile(RANDOM.uniform(0.26, 0.3, 200), (2, 1)).astype(dtype)
    moves = [(nudging.nudged(x, draw) - x) / np.spacing(x) for draw in range(4)]
    assert set(moves[0].flat) == {-1, 1} and set(moves[2].flat) == {-nudging.FAR, nudging.FAR}
    assert (
        (moves[0][0] == moves[0][1]).all() and (moves[0] != moves[1]).any() and (moves[2] == -moves[3]).all()
    )

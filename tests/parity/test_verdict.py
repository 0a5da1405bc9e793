"""The rules of the comparison, on traces made by hand."""

import dataclasses
import json
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferry.parity import Trace, compare_traces
from ferry_core import traces
from ferry_core.errors import UserError

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(300, 70)).astype(np.float32)
WOBBLE = RANDOM.normal(size=X.shape)


def trace(*tensors, noise=None, label="mine", **facts):
    """`noise` is per number."""
    made = Trace(label, **facts)
    for tensor in tensors:
        made.add(*tensor)
    for key, entry in made.entries.items():
        made.entries[key] = dataclasses.replace(entry, noise=noise and noise * np.prod(entry.shape) ** 0.5)
    return made


def reference(*tensors):
    return trace(*tensors, noise=1e-6, label="theirs", complete=True)


@pytest.mark.parametrize(
    "tensor",
    [X, np.ones((2000, 768)), np.tile(X[0], (9000, 1)), np.eye(traces.BUCKETS)],
    ids=["random", "constant", "equal rows", "diagonal"],
)
def test_a_fold_keeps_the_norm(tensor):
    assert np.linalg.norm(traces.fold(tensor)) == pytest.approx(np.linalg.norm(tensor), rel=0.1)


@given(st.integers(0, 599_999))
def test_a_fold_misses_no_number(index):
    tensor = np.zeros(600_000, np.float32)
    tensor[index] = 1
    assert np.abs(traces.fold(tensor)).sum() == 1


def test_the_fold_is_the_documented_one():
    tensor = RANDOM.normal(size=600_000)
    signs = np.random.RandomState(0).randint(2, size=2**21 + 261376, dtype=np.int32) * 2 - 1
    i = np.arange(tensor.size)
    documented = np.bincount(i % 1021, tensor * signs[i // 261376 * 104729 % 2**21 + i % 261376])
    np.testing.assert_allclose(traces.fold(tensor), documented, atol=1e-12)


def test_a_nudge_moves_every_number_but_zero_to_a_neighbour():
    weights = np.append(X, np.float32([0.0, -0.0, 1.0]))
    moved = traces.nudge(weights)
    up, down = (moved == np.nextafter(weights, np.float32(edge)) for edge in (np.inf, -np.inf))
    assert np.array_equal(up | down, weights != 0) and np.array_equal(moved == 0, weights == 0)
    assert up.mean() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(("floors", "passes"), [(8, True), (12, False)])
def test_the_limit_is_ten_floors(floors, passes):
    result = compare_traces(
        reference(("activation", "x", X)), trace(("activation", "x", X + floors * 1e-6 * WOBBLE))
    )
    assert result.passed == passes
    assert result.rows[0].ratio == pytest.approx(floors, rel=0.1)


def test_a_noisy_port_cannot_raise_its_own_floor():
    noisy = trace(("activation", "x", X + 1e-3 * WOBBLE), noise=1.0)
    assert not compare_traces(reference(("activation", "x", X)), noisy).passed


def test_the_first_divergence_follows_the_computation_and_not_the_order_of_adding():
    tensors = [("update", "w"), ("gradient", "w"), ("activation", "x")]
    result = compare_traces(reference(*[(*t, X) for t in tensors]), trace(*[(*t, -X) for t in tensors]))
    assert [row.kind for row in result.rows] == ["activation", "gradient", "update"]
    assert result.first_divergence.name == "x"


@pytest.mark.parametrize(("kind", "passes"), [("update", True), ("gradient", False)])
def test_only_an_update_is_forgiven_a_few_outliers(kind, passes):
    wrong = X.copy()
    wrong[0, :8] = 1
    assert compare_traces(reference((kind, "w", X)), trace((kind, "w", wrong))).passed == passes


def test_a_step_count_must_be_exact():
    result = compare_traces(
        reference(("slot", "global_step", 10**7)), trace(("slot", "global_step", 10**7 + 1))
    )
    assert not result.passed


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_numbers_that_are_not_finite_never_pass(tmp_path, bad):
    broken = ("update", "w", np.where(X[5, 5] == X, bad, X))
    theirs, mine = reference(("update", "w", X)), trace(broken)
    for each, loss in ((theirs, 1.0), (mine, bad)):
        each.add("loss", "loss", loss, free=True)
    assert "NaN or infinity" in compare_traces(theirs, mine, report=tmp_path).summary()
    assert json.loads((tmp_path / "parity.json").read_text(), parse_constant=pytest.fail)["passed"] is False
    with pytest.raises(UserError, match="theirs itself holds NaN or infinity in update w"):
        compare_traces(reference(broken), mine)


def test_a_nudged_run_that_diverges_gives_no_floor():
    assert not compare_traces(trace(("logits", "x", X), noise=np.inf), trace(("logits", "x", 2 * X))).passed


def test_tf1_is_the_reference_in_either_order():
    tf1 = trace(("gradient", "w", X), noise=1e-4, label="TF 1.15", about={"recorded by": "ferry"})
    jax = trace(("gradient", "w", X + 1e-4 * WOBBLE), noise=1e-6, label="JAX")
    assert compare_traces(jax, tf1).passed


@pytest.mark.parametrize("decay", [0.0, 0.01])
def test_a_decay_of_three_roundings_is_seen_and_another_order_of_it_passes(decay):
    weights, rate = X / 25, np.float32(2e-5)
    step = rate * np.sign(WOBBLE, dtype=np.float32)
    theirs = weights - (step + rate * np.float32(0.01) * weights)
    mine = weights * (1 - rate * np.float32(decay)) - step
    pair = [[("weight", "w", weights), ("update", "w", after - weights)] for after in (theirs, mine)]
    result = compare_traces(trace(*pair[0], noise=1e-10), trace(*pair[1]))
    assert result.passed == bool(decay) and ("weight decay" in result.summary()) != result.passed


def test_a_wrong_shape_is_named():
    result = compare_traces(reference(("gradient", "w", X)), trace(("gradient", "w", X.T)))
    assert "[300, 70] and [70, 300]" in result.summary()


def test_a_partial_trace_is_told_what_it_left_out_and_a_complete_one_fails():
    both = reference(("logits", "logits", X), ("gradient", "w", X))
    partial = compare_traces(both, trace(("logits", "logits", X)))
    assert partial.passed and "lacks 1 of 2 tensors" in partial.summary()
    assert compare_traces(both, trace(("logits", "logits", X), complete=True)).first_divergence.name == "w"


def test_a_misspelt_name_fails():
    result = compare_traces(
        reference(("activation", "x", X)), trace(("activation", "x", X), ("activation", "y", X))
    )
    assert "missing from theirs" in result.summary() and not result.passed


def test_nothing_in_common_is_no_pass():
    with pytest.raises(UserError, match="no computed tensor in common"):
        compare_traces(reference(("weight", "w", X), ("gradient", "w", X)), trace(("weight", "w", X)))
    with pytest.raises(UserError, match="carries no noise floor"):
        compare_traces(trace(("gradient", "w", X)), reference(("gradient", "w", X)))


def test_a_trace_survives_its_file(tmp_path):
    tokens = np.arange(5000).reshape(2, -1)
    saved = trace(
        ("input", "tokens", tokens), ("gradient", "w", X), noise=1e-6, about={"où": "ici"}, complete=True
    )
    saved.save(tmp_path / "é.trace")
    loaded = Trace.load(tmp_path / "é.trace")
    assert (loaded.about, loaded.complete) == (saved.about, True)
    assert np.array_equal(loaded.get("input", "tokens"), tokens)
    assert compare_traces(loaded, saved).rows == compare_traces(saved, saved).rows
    with pytest.raises(UserError, match="only a fold"):
        loaded.get("gradient", "w")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header: header.update(version=2), "a newer ferry"),
        (lambda header: header.update(tensors=[]), "where its tensors need 0"),
        (lambda header: header.update(tensors=7), "not a whole trace"),
        (lambda header: header["tensors"][0].update(kind="other"), "a bad entry"),
        (lambda header: header["tensors"][0].update(noise=float("inf")), "a bad entry"),
        (lambda header: header["tensors"][0].update(shape=[10**400]), "a bad entry"),
    ],
)
def test_a_bad_header_is_refused(tmp_path, change, message):
    reference(("gradient", "w", X)).save(tmp_path / "good")
    with zipfile.ZipFile(tmp_path / "good") as good, zipfile.ZipFile(tmp_path / "bad", "w") as bad:
        header = json.loads(good.read("trace.json"))
        change(header)
        bad.writestr("trace.json", json.dumps(header))
        bad.writestr("values.f64", good.read("values.f64"))
    with pytest.raises(UserError, match=message):
        Trace.load(tmp_path / "bad")


def test_a_damaged_file_is_refused_or_reads_the_same(tmp_path):
    saved, path = reference(("gradient", "w", X[0, :9])), tmp_path / "trace"
    saved.save(path)
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            try:
                loaded = Trace.load(path)
            except UserError as error:
                assert str(path) in str(error)
            else:
                assert compare_traces(loaded, saved).rows == compare_traces(saved, saved).rows


def test_the_page_needs_no_other_file_and_keeps_text_as_text(tmp_path):
    name = '</td><img src=x onerror="$&">'
    theirs = trace(("activation", name, X), noise=1e-6, label=name, about={"model": name, name: name})
    compare_traces(theirs, trace(("activation", name, -X), label=name), report=tmp_path)
    page = (tmp_path / "parity.html").read_text()
    assert "<svg" in page and "&lt;img src=x" in page
    assert not any(word in page for word in ("<img", "<link", "href=", "://", "url("))


def test_a_vector_whose_own_noise_was_luckily_small_takes_that_of_its_like():
    def ratio(other):
        theirs = reference(("gradient", "bert/layer_0/gamma", X[0]))
        theirs.entries |= trace(("gradient", other, X[0]), noise=1e-5).entries
        return compare_traces(theirs, trace(("gradient", "bert/layer_0/gamma", X[0] + 2e-5))).rows[0].ratio

    assert ratio("bert/layer_1/gamma") == pytest.approx(2, rel=0.01)
    assert ratio("bert/layer_1/beta") == pytest.approx(20, rel=0.01)

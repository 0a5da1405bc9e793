"""cuDNN's layers and the sums across GPUs, against equivalents on TF 1.15's CPU."""

from pathlib import Path

import numpy as np
import pytest

from ferry_graph import parse_graph
from ferry_graph.engine import Session
from support.programs import assert_close

pytestmark = pytest.mark.tf1


def run(tf1, name, *arguments):
    meta, state, feeds, names, expected = tf1.call(f"tf1_programs_gpus.{name}", *arguments)
    result = Session(parse_graph(meta, Path(name)), state).run(names, feeds)
    return [result[each] for each in names], expected


@pytest.mark.parametrize(
    "case",
    [
        ("recurrent", "gru", 2, [4, 1, 3], False),
        ("recurrent", "lstm", 1, [2, 4, 1], True, 2),
        pytest.param(("recurrent", "lstm", 2), marks=pytest.mark.slow),
        pytest.param(("recurrent", "rnn_tanh", 2), marks=pytest.mark.slow),
        pytest.param(("recurrent", "rnn_relu", 1), marks=pytest.mark.slow),
        ("keras_lstm",),
        ("collectives",),
    ],
    ids=str,
)
def test_it_gives_what_its_equivalent_gives(tf1, case):
    for at, (ours, theirs) in enumerate(zip(*run(tf1, *case), strict=True)):
        assert_close(ours, theirs, 1e-4, f"result {at}")


def test_dropout_between_layers_has_one_mask_both_ways_and_none_in_inference(tf1):
    (mask, gradient, inferred), _ = run(tf1, "dropout")
    np.testing.assert_allclose(np.unique(mask), [0, 4 / 3])
    assert np.mean(mask == 0) == pytest.approx(0.25, abs=0.05)
    np.testing.assert_array_equal(gradient, mask)
    assert (inferred == 1).all()

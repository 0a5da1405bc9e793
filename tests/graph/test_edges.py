"""On awkward data the engine gives what TF 1.15 gives, and fails where it fails."""

from pathlib import Path

import numpy as np
import pytest

from ferry_core.errors import JobFailed, UserError
from ferry_graph import parse_graph
from ferry_graph.engine import Session
from support.programs import assert_close

pytestmark = pytest.mark.tf1


def run(name, meta, feeds, outputs):
    graph = parse_graph(meta, Path(name))
    result = Session(graph, dict.fromkeys(graph.variables, np.float32([1, 2, 3]))).run(outputs, feeds)
    return [result[each] for each in outputs]


def test_bad_data_fails_the_step(tf1):
    messages = {}
    for name, (*case, expected) in tf1.call("tf1_edges.record", "RAISING").items():
        assert expected is None, name
        # A slice's bounds are known while tracing.
        with pytest.raises(UserError if name == "slice" else JobFailed) as raised:
            run(name, *case)
        messages[name] = str(raised.value)
    assert messages["floor_divide"].endswith("floordiv: Integer division by zero")
    assert "Expected size[0] in [0, 2], but got 5" in messages["slice"]


def test_gaps_nan_and_overflow_give_tensorflows_values(tf1):
    for name, (*case, expected) in tf1.call("tf1_edges.record", "GIVING").items():
        for ours, theirs in zip(run(name, *case), expected, strict=True):
            assert_close(ours, theirs, 0, name)


def test_a_node_that_is_pinned_to_a_gpu_behaves_as_there(tf1):
    recorded = tf1.call("tf1_edges.record", "ON_A_GPU")
    assert {name: run(name, *case)[0].tolist() for name, (*case, _) in recorded.items()} == {
        "gather": [[3, 4], [0, 0], [0, 0]],
        "gather_gradient": [0, 1],
        "gather_nd": [2, 0, 0],
        "scatter_nd": [2, 0],
        "pool": [1, 0],
    }


def test_one_seed_gives_other_draws_in_another_call_and_on_a_tpu(tf1):
    for name, (*case, _) in tf1.call("tf1_edges.record", "DRAWING").items():
        assert len(np.unique(run(name, *case))) == 8, name

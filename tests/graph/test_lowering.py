"""Each small program, lowered for accelerators that are not here."""

import pytest

from ferry_graph import Call, Computation, find_step, read_graph
from ferry_graph.inputs import find_inputs
from support import lowering, programs

pytestmark = [pytest.mark.tf1, pytest.mark.slow]

PROGRAMS = [
    (kind, name) for kind in ("control", "sizes", "variables", "layers") for name in programs.names(kind)
]


@pytest.mark.parametrize(("kind", "name"), PROGRAMS)
def test_a_program_needs_no_host_and_no_64_bits_of_ours(tf1, tmp_path, kind, name):
    fetches, train, *_ = tf1.call(
        "tf1_recording.record", f"tf1_programs_{kind}", name, False, str(tmp_path), 0
    )
    graph = read_graph(tmp_path)
    step = Computation(graph, (Call((train,), tuple(fetches), find_inputs(graph, [train, *fetches])),))
    lowering.assert_native(step, step.feeds(programs.batch(tf1)))


@pytest.mark.parametrize(
    "program", [("sums", True), ("memory",), ("slices",), ("dense", 32), ("resnet",), ("sampled",)]
)
def test_a_tpu_graph_needs_no_host_and_no_64_bits_of_ours(tf1, tmp_path, program):
    tf1.call("tf1_tpu_graphs.save", program[0], str(tmp_path), False, *program[1:])
    step = find_step(read_graph(tmp_path))
    lowering.assert_native(step, lowering.blank_feeds(step))

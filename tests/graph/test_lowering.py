"""Each small program and each example, lowered for accelerators that are not here."""

import json
from pathlib import Path

import pytest

from ferry_graph import Call, Computation, find_step, read_graph
from ferry_graph.engine import Session
from ferry_graph.inputs import find_inputs
from support import lowering, programs

pytestmark = [pytest.mark.tf1, pytest.mark.slow]

EXAMPLES = sorted(path for path in (Path(__file__).parents[2] / "examples").iterdir() if path.is_file())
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


@pytest.mark.servers
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_needs_no_host_and_no_64_bits_of_ours(cli, monkeypatch, example):
    execute, lowered = Session.execute, set()

    def lower_first(session, graph, calls, feeds, constants, *others):
        step = Computation(graph, calls, constants)
        if calls not in lowered:
            lowering.assert_native(step, feeds, session.read(step.variables))
            lowered.add(calls)
        return execute(session, graph, calls, feeds, constants, *others)

    if example.suffix == ".ipynb":
        cells = [
            cell["source"] for cell in json.loads(example.read_text())["cells"] if cell["cell_type"] == "code"
        ]
        example = Path("cells.py")
        example.write_text("\n".join(line.rstrip() for cell in cells for line in cell if line[0] != "%"))
    monkeypatch.setattr(Session, "execute", lower_first)
    cli("run", "--strict", "--steps=2", example, *(["--use_tpu"] if example.stem == "shapes" else []))
    assert any(call.targets for calls in lowered for call in calls)

"""Finding a run's graph and checkpoint, in every form, and what damage to them gives."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from tensorboard.compat.proto.meta_graph_pb2 import MetaGraphDef
from tensorboard.compat.proto.types_pb2 import DT_FLOAT

from ferry_convert import open_checkpoint, write_checkpoint
from ferry_core.errors import UserError
from ferry_graph import find_graph, find_step, opsets, read_graph, reading, restore, to_checkpoint
from ferry_graph.engine import OP_NAMES, initial_state
from support import programs

pytestmark = pytest.mark.tf1


@pytest.fixture(scope="module")
def original(tf1, tmp_path_factory):
    programs.save(tf1, folder := tmp_path_factory.mktemp("run"), "runs", "unmarked")
    return folder


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


@pytest.mark.parametrize(
    "name", ["", "checkpoint", "model", "model.meta", "model.index", "model.data-00000-of-00001"]
)
def test_any_of_a_runs_files_leads_to_it(original, name):
    graph = read_graph(original / name)
    assert (graph.path, graph.checkpoint) == (original / "model.meta", original / "model")


def test_a_save_without_a_graph_takes_the_latest_graph(run):
    for step in (9, 10):
        shutil.copy(run / "model.meta", run / f"old-{step}.meta")
    (run / "model.meta").unlink()
    assert (read_graph(run).path, read_graph(run).checkpoint) == (run / "old-10.meta", run / "model")


def test_what_is_absent_is_named(run):
    for file in (*run.glob("*.index"), run / "checkpoint"):
        file.unlink()
    with pytest.raises(UserError, match="no checkpoint beside it"):
        restore(read_graph(run))
    (run / "model.meta").unlink()
    assert find_graph(run) is None
    with pytest.raises(UserError, match="has no graph"):
        read_graph(run)
    with pytest.raises(UserError, match="no such run"):
        read_graph(run / "absent")


def test_reading_and_finding_the_step_load_no_jax(original):
    code = "import sys, ferry_graph as f; f.find_step(f.read_graph(sys.argv[1])); print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, original], text=True) == "False\n"


def test_damage_gives_a_user_error_or_nothing(run):
    # TensorFlow writes a map's entries in a new order each time, which would undo the seed.
    content = MetaGraphDef.FromString((run / "model.meta").read_bytes()).SerializeToString(deterministic=True)
    random, refused = np.random.default_rng(0), 0
    for trial in range(300):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[random.integers(len(content), size=2)] ^= random.integers(1, 8, 2, np.uint8)
        (run / "model.meta").write_bytes(damaged[: None if trial % 10 else random.integers(len(content))])
        try:
            restore(find_step(read_graph(run)).graph)
        except UserError:
            refused += 1
    assert refused > 50


def damage_the_global_steps_entry(meta):
    meta.collection_def["global_step"].bytes_list.value[:] = [b"\xff"]


def empty_the_float_constants(meta):
    for node in meta.graph_def.node:
        if node.op == "Const" and node.attr["dtype"].type == DT_FLOAT:
            del node.attr["value"]


@pytest.mark.parametrize("damage", [damage_the_global_steps_entry, empty_the_float_constants])
def test_damage_to_what_is_decoded_on_demand_names_the_file(run, damage):
    meta = MetaGraphDef.FromString((run / "model.meta").read_bytes())
    damage(meta)
    (run / "model.meta").write_bytes(meta.SerializeToString())
    with pytest.raises(UserError, match=r"model\.meta: is damaged"):
        find_step(read_graph(run))


@pytest.mark.parametrize(
    ("source", "message"), [("absent", "not in the graph"), ("total", "depends on itself")]
)
def test_a_broken_edge_is_named(run, source, message):
    meta = MetaGraphDef.FromString((run / "model.meta").read_bytes())
    next(node for node in meta.graph_def.node if node.name == "logits").input[0] = source
    (run / "model.meta").write_bytes(meta.SerializeToString())
    with pytest.raises(UserError, match=f"model.meta: is damaged.*{message}"):
        read_graph(run)


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_NODES"])
def test_the_limits_are_stated(original, monkeypatch, limit):
    monkeypatch.setattr(reading, limit, 10)
    with pytest.raises(UserError, match=r"limit .*is 10"):
        read_graph(original)


def test_variables_that_the_checkpoint_lacks_start_from_their_initializers(original):
    graph = read_graph(original)
    state = initial_state(graph)
    assert set(state) - set(restore(graph)) == {"w/Momentum", "w/ExponentialMovingAverage"}
    assert not state["w/Momentum"].any()
    np.testing.assert_array_equal(state["w/ExponentialMovingAverage"], state["w"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: {"other": saved["w"]}, "none of the graph's variables"),
        (lambda saved: {"table": saved["table"]}, "lacks the weight w"),
        (lambda saved: {**saved, "w": saved["table"]}, r"has w in shape \(7, 3\)"),
    ],
)
def test_another_models_checkpoint_is_refused(run, change, message):
    write_checkpoint(run / "model", change(dict(open_checkpoint(run))), "tf1")
    with pytest.raises(UserError, match=message):
        restore(read_graph(run))


@pytest.mark.parametrize("name", ["partitioned_variables", "renamed_by_the_saver"])
def test_the_programs_own_saver_restores_what_is_written(tf1, tmp_path, name):
    graph = programs.save(tf1, tmp_path, "variables", name)
    changed = {name: np.asarray(value + 1) for name, value in initial_state(graph).items()}
    write_checkpoint(tmp_path / "new", to_checkpoint(graph, changed), "tf1")
    np.testing.assert_equal(tf1.call("tf1_recording.resume", str(graph.path), str(tmp_path / "new")), changed)


def test_a_function_can_name_each_output_of_each_op(tf1):
    arguments = tf1.call("tf1_recording.output_arguments")
    several = {op: names for op, names in arguments.items() if op in OP_NAMES and len(names) > 1}
    assert {op: opsets.output_names(op)[: len(names)] for op, names in several.items()} == several

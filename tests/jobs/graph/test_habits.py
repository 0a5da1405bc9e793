"""What a program did around its graph: ferry does the same and ends with TensorFlow's variables, or it asks."""

import functools
import json
import shlex
from pathlib import Path

import jax
import numpy as np
import pytest

import ferry
from ferry_convert import open_checkpoint
from ferry_graph import find_step, read_graph, safety
from support.graph_runs import assert_same_run, losses, metrics

pytestmark = pytest.mark.tf1
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def habit(filled_by):
    return functools.partial(filled_by, "tf1_habits")


@pytest.fixture
def train(cli):
    def run(old, *flags, out="new", fed=True, status=0):
        batches = [f"--batches={old}/batches.npz"] if fed else []
        said = cli("graph", "train", old / "run", f"--out={out}", *batches, *flags, status=status).stderr
        assert status == 0 or not Path(out).exists()
        return said

    return run


def assert_unbroken(old, new="new", unbroken="unbroken"):
    expected, actual = open_checkpoint(old / unbroken), open_checkpoint(new)
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], 1e-4, 1e-5, err_msg=name)


@pytest.mark.parametrize("backend", ["jax", slow("tf1")])
def test_moving_averages_and_the_count_of_steps_run_with_the_train_op(habit, train, backend):
    train(old := habit("separate_updates"), f"--backend={backend}")
    assert_unbroken(old)
    assert find_step(read_graph(old / "run"), update_ops=["none"]).update_ops == ()


def test_any_other_update_is_a_choice(habit, train):
    old = habit("clipped")
    assert "when they ran: clip; --update_ops=" in train(old, status=2)
    train(old, "--update_ops=clip")
    assert_unbroken(old)
    assert find_step(read_graph(old / "run"), update_ops=["auto"]).left_out == ("clip",)


@pytest.mark.parametrize(
    "kind", ["placeholder", slow("inverted"), "variable", slow("resource variable"), slow("v2")]
)
def test_a_switch_is_set_to_training(habit, train, kind):
    said = train(old := habit("with_switch", kind))
    assert f"switch={'false' if kind == 'inverted' else 'true'}" in said
    assert_unbroken(old)


def test_a_flag_or_a_batch_overrides_a_switch_and_a_resume_keeps_the_flags(habit, train):
    old = habit("with_switch", "placeholder")
    train(old, "--feed=switch=false", "--learning_rate=1e-3", "--steps=4")
    train(old, "--steps=6", fed=False)
    assert [line["learning_rate"] for line in metrics("new")] == pytest.approx([1e-3] * 4)
    np.savez("off.npz", switch=np.zeros(4, bool), **np.load(old / "batches.npz"))
    train(old, "--batches=off.npz", "--learning_rate=1e-3", out="batched")
    np.testing.assert_allclose(losses("new"), losses("batched"), 1e-6)
    name = "batch_normalization/moving_mean"
    np.testing.assert_array_equal(open_checkpoint("new")[name], open_checkpoint(old / "run")[name])


def test_a_setting_that_the_program_may_have_changed_is_a_choice(habit, train):
    old = habit("with_settings")
    assert "would now be: keep=1.0, kept=1.0, scale=2.0; give each" in train(old, status=2)
    np.savez("typo.npz", onn=np.zeros(4), **np.load(old / "batches.npz"))
    given = "--feed=keep=0.5,kept=1,scale=2"
    assert "has onn, which the graph lacks" in train(old, given, "--batches=typo.npz", status=2)
    train(old, given)


@pytest.mark.parametrize(
    ("kind", "backend"),
    [("looped", "jax"), slow("unrolled", "jax"), slow("open", "jax"), slow("open", "tf1")],
)
def test_a_recurrent_state_is_a_choice_and_is_carried_across_a_resume(habit, train, kind, backend):
    old = habit("recurrent", kind)
    assert "--carry=auto" in train(old, status=2)
    train(old, "--carry=auto", "--steps=4", f"--backend={backend}")
    train(old, "--steps=6")
    assert_unbroken(old)


@pytest.mark.parametrize("kind", ["own", "own, unrolled"])
def test_a_state_that_the_program_could_not_reach_is_no_choice(habit, kind):
    assert not find_step(read_graph(habit("recurrent", kind) / "run")).carried


def test_weights_that_the_checkpoint_lacks_are_not_made_up_unasked(habit, train):
    old = habit("without_its_table")
    assert "lacks the weights table; --initialize" in train(old, status=2)
    train(old, "--initialize")


@pytest.mark.parametrize("kind", ["initializer", slow("handle")])
def test_the_training_set_is_a_choice(cli, habit, train, kind):
    old = habit("two_datasets", kind)
    assert "training set: test, training; name" in train(old, fed=False, status=2)
    assert json.loads(cli("inspect", old / "run", "--json").stdout)["graph"]["choices"] == {
        "iterator": ["test", "training"]
    }
    train(old, "--iterator=training", "--steps=6", fed=False)
    assert_unbroken(old)


@pytest.mark.slow
def test_whole_arrays_go_to_the_pipelines_initializer_in_each_epoch(habit, train):
    old = habit("fed_arrays")
    assert "its pipeline's settings, which would now be: rows=1" in train(old, fed=False, status=2)
    assert "needs a value for whole" in train(old, "--feed=rows=8", fed=False, status=2)
    train(old, f"--batches={old}/whole.npz", "--feed=rows=8")
    assert_unbroken(old)
    train(old, "--epochs=2", fed=False)
    assert len(losses("new")) == 8


def test_a_saved_table_is_used_and_stays_in_the_save(habit, train, tf1):
    train(old := habit("saved_table"), "--steps=4", "--max_to_keep=1", fed=False)
    train(old, "--steps=6", fed=False)
    assert_unbroken(old)
    assert tf1.call("tf1_habits.restored", str(Path("new").absolute())) == [b"a note"]


@pytest.mark.parametrize("flags", [[], slow(["--sloppy"])])
def test_queue_runners_read_a_folder_that_was_on_windows(habit, train, flags):
    old = habit("queues", False)
    assert r"reads no file at E:\wrok" in train(old, r"--data=E:\wrok=data", fed=False, status=2)
    assert "The data ends after step 6" in train(old, rf"--data=E:\work={old}/data", *flags, fed=False)
    assert_unbroken(old)


@pytest.mark.slow
def test_a_shuffling_queue_resumes_exactly(habit, train):
    old = habit("queues", True)
    for out, last in (("whole", 6), ("parts", 4), ("parts", 6)):
        train(old, f"--data=E:/work={old}/data", f"--steps={last}", out=out, fed=False)
    assert_same_run("whole", "parts")


@pytest.mark.parametrize(
    ("kind", "backend"),
    [("horovod", "jax"), ("replicas", "jax"), slow("horovod", "tf1"), slow("replicas", "tf1")],
)
def test_one_worker_of_several_trains_alone(habit, train, kind, backend):
    train(old := habit("one_of_several", kind), f"--backend={backend}")
    assert_unbroken(old)


def test_text_is_looked_up_by_tensorflow_from_the_pipeline_or_from_batches(cli, habit, train):
    old = habit("text_columns")
    assert "can ferry run it yes\n" in cli("inspect", old / "run").stdout
    train(old, "--steps=6", fed=False)
    assert_unbroken(old)
    train(old, f"--batches={old}/rows.npz", out="fed")
    assert_unbroken(old, "fed")


@pytest.mark.parametrize("kind", ["middle", slow("loop"), slow("table"), slow("decoder")])
def test_tensorflow_runs_the_ops_that_the_engine_lacks(habit, train, kind):
    old = habit("lacking_ops", kind)
    assert "TF 1.15 runs " in train(old, f"--data={old}/words.txt={old}/moved.txt")
    assert_unbroken(old)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "op"), [("middle", "FractionalAvgPool"), ("decoder", "CTCBeamSearchDecoder")]
)
def test_inspect_and_parity_take_a_step_in_stages(cli, habit, kind, op):
    old = habit("lacking_ops", kind)
    said = cli("inspect", old / "run").stdout
    assert f"left to TF 1.15  {op}" in said and "can ferry run it yes" in said
    cli("parity", "graph", old / "run", f"--batches={old}/batches.npz", "--steps=2")
    assert (
        "gradients/conv2d_1/Conv2D_grad/Conv2DBackpropInput" in Path("parity-report/parity.json").read_text()
    )


@pytest.mark.slow
def test_a_step_that_changes_a_table_is_refused(habit, train):
    assert "keeps state outside its variables" in train(habit("lacking_ops", "changed table"), status=2)


@pytest.mark.slow
def test_a_cond_between_two_pipelines_takes_the_one_for_training(habit, train):
    train(old := habit("pipeline_in_a_cond"), "--steps=6", fed=False)
    assert_unbroken(old)


def test_a_single_file_checkpoint_and_an_input_of_no_columns_train(habit, train):
    train(old := habit("single_file"))
    assert_unbroken(old)


@pytest.mark.slow
def test_a_compiled_keras_file_trains_and_comes_back_as_one(cli, habit):
    old = habit("keras")
    for last in (4, 6):
        cli(
            "graph", "train", old / "model.h5", f"--batches={old}/batches.npz", "--out=new", f"--steps={last}"
        )
    assert_unbroken(old, "new/model.h5", "unbroken.h5")
    with_code = habit("keras", True) / "model.h5"
    assert "has a Lambda layer" in cli("graph", "train", with_code, "--out=other", status=2).stderr


@pytest.mark.slow
def test_a_keras_file_from_tf_2_trains_as_it_did_there(cli, habit):
    old = habit("keras_of_tf2")
    cli("graph", "train", old / "model.h5", f"--batches={old}/batches.npz", "--out=new")
    assert_unbroken(old, "new/model.h5", "unbroken.h5")


def test_the_loss_of_a_graph_from_tf_2_is_found(habit):
    assert find_step(read_graph(habit("saved_by_tf2") / "run")).loss == "loss:0"


@pytest.mark.slow
def test_inspect_finds_a_custom_op_in_a_tf1_pipeline(cli, habit, monkeypatch):
    monkeypatch.setattr(safety, "is_from_tf2", lambda graph: False)
    assert "RepeatDatasetV9, which" in cli("inspect", habit("saved_by_tf2", "RepeatDatasetV9") / "run").stdout


@pytest.mark.slow
def test_a_graph_from_tf_2_runs_on_tf_1_or_inspect_asks_for_batches(cli, habit, train):
    train(old := habit("saved_by_tf2"), "--steps=6", "--backend=tf1", fed=False)
    assert_unbroken(old)
    said = cli("inspect", habit("saved_by_tf2", "RepeatDatasetV9") / "run").stdout
    assert "RepeatDatasetV9, which TF 1.15 lacks" in said and "--batches=BATCHES.npz" in said


@pytest.mark.parametrize(
    ("file", "named"),
    [("saved", "a SavedModel"), ("saved/saved_model.pb", "a SavedModel"), ("frozen.pb", "frozen")],
)
def test_inspect_names_a_graph_for_serving_and_what_can_be_done_with_it(cli, habit, file, named):
    said = cli("inspect", habit("exported") / file).stdout
    assert (
        named in said and "no: it has no op that trains" in said and "`ferry.load_graph` gives out:0" in said
    )


def test_inspect_says_only_what_it_is_sure_of_and_its_command_runs(cli, habit):
    def graph(kind, *flags):
        return json.loads(cli("inspect", habit("hard_to_tell", kind) / "run", "--json", *flags).stdout)[
            "graph"
        ]

    assert graph("penalty")["optimizers"][0]["settings"] == {"learning_rate": 0.01, "epsilon": 1e-7}
    refused = graph("refused", f"--batches={habit('hard_to_tell', 'refused')}/batches.npz")
    assert refused["runnable"] is False and "--backend=tf1" in refused["instead"] and not refused["command"]
    assert graph("seven rows")["runnable"] is None
    settled = graph("seven rows", f"--batches={habit('hard_to_tell', 'seven rows')}/batches.npz")
    assert settled["runnable"] is True
    cli(*shlex.split(settled["command"])[1:])
    assert len(losses("new")) == 1


def test_load_graph_gives_tensorflows_values_in_64_bits_or_refuses(habit):
    graph = ferry.load_graph(habit("wide_numbers") / "run")
    large, small = {"ids": np.int64([2**40 + 5])}, {"ids": np.int64([123456])}
    for name, batch, expected in (
        ("row", large, 781),
        ("cross", small, 368),
        ("age", {"time": 1.6e9 + 51}, 50),
    ):
        function = graph.function(name)
        assert function(graph.state, batch) == expected
        with pytest.raises(ferry.UserError, match="needs 64 bits"):
            jax.jit(functools.partial(function, batch=batch))(graph.state)
    assert jax.jit(graph.function("row"))(graph.state, small) == 456

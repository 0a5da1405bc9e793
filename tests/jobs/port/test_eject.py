"""`ferry eject` writes a project that trains as TensorFlow did, and that needs nothing of ferry."""

import ast
import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import ferry
from ferry.runs.recording import read_metrics
from ferry_graph import find_step, read_graph
from ferry_graph.eject import project

pytestmark = pytest.mark.tf1

ROOT = Path(__file__).parents[3]
# Runs a file as `python FILE` does, where ferry cannot be imported. TensorFlow is not installed beside it.
ALONE = """
import os, runpy, sys
class Absent:
    def find_spec(self, name, *_):
        if name.startswith("ferry"):
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Absent())
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def source(folder):
    step = find_step(read_graph(folder / "run"), carry="none")
    batch = {name: arrays[0] for name, arrays in np.load(folder / "batches.npz").items()}
    return project.write(step, 2, batch, None).files


def train(folder, *flags, devices=1, status=0):
    environment = os.environ | {"XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}"}
    words = [sys.executable, "-c", ALONE, f"{folder}/train.py", "--out=trained", *map(str, flags)]
    done = subprocess.run(words, capture_output=True, text=True, env=environment)
    assert done.returncode == status, done.stderr
    return done


def losses():
    return [json.loads(line)["loss"] for line in Path("trained/metrics.jsonl").read_text().splitlines()]


def check_project(folder, batches, expected, first_step):
    """Two steps on eight devices, and the rest after a resume on one."""
    train(folder, f"--batches={batches}", f"--steps={first_step + 2}", devices=8)
    assert len(losses()) == 2
    train(folder, f"--batches={batches}")
    np.testing.assert_allclose(losses(), expected, rtol=0, atol=1e-4)
    for command in (["check"], ["format", "--check"]):
        subprocess.run([sys.executable, "-m", "ruff", *command, "--no-cache"], cwd=folder, check=True)
    assert not list(Path(folder).rglob("*.meta"))


def test_a_project_gives_tensorflows_losses_and_is_never_written_over(cli, small_run):
    old = small_run("clipped_batch_norm")
    words = ("eject", old / "run", f"--batches={old}/batches.npz", "--out=mine")
    assert "of those of TF 1.15" in cli(*words).stdout
    train("mine", f"--batches={old}/batches.npz")
    np.testing.assert_allclose(losses(), np.load(old / "losses.npy"), rtol=0, atol=1e-4)
    assert "momentum: float = 0.9" in Path("mine/model.py").read_text()
    assert "optax.clip_by_global_norm(100.0)" in Path("mine/train.py").read_text()
    Path("mine/model.py").write_text("edited")
    assert "overwrites nothing" in cli(*words, status=2).stderr
    assert Path("mine/model.py").read_text() == "edited"


@pytest.mark.parametrize(
    ("program", "sizes", "loop"),
    [
        ("fused_transformer", (4, 24), "for block in self.blocks"),
        ("keras_layers", (3, 6), "for block in self.blocks"),
        ("unrolled_lstm", (4, 9), "@nnx.scan"),
    ],
)
def test_a_larger_model_has_the_same_code(small_run, program, sizes, loop):
    small, large = (source(small_run(program, size)) for size in sizes)
    assert loop in small["model.py"]
    for name in ("model.py", "train.py"):
        assert re.sub(r"\b\d+\b", "", small[name]) == re.sub(r"\b\d+\b", "", large[name])


def test_an_infinity_in_an_optimizers_formula_is_not_its_rate(small_run):
    code = source(small_run("keras_rmsprop"))["train.py"]
    assert "optax.scale_by_rms(decay=0.9, eps=1e-07" in code and "scale_by_learning_rate(0.01)" in code


def test_a_graphs_names_stay_out_of_the_code(small_run, tmp_path):
    old = small_run("odd", "names")
    attack = b'");import os;("'
    meta = (old / "run/model-2.meta").read_bytes()
    (tmp_path / "run").mkdir()
    (tmp_path / 'run/a"""b.meta').write_bytes(meta.replace(b"import.os", attack[:9]))
    (tmp_path / "batches.npz").write_bytes((old / "batches.npz").read_bytes())
    for folder in (old, tmp_path):
        tree = ast.parse(source(folder)["model.py"])
        stored = [
            x.attr for x in ast.walk(tree) if isinstance(x, ast.Attribute) and isinstance(x.ctx, ast.Store)
        ]
        assert len(stored) == len(set(stored)) >= 3 and not {"train", "class"} & set(stored)
        assert "os" not in {
            alias.name for x in ast.walk(tree) if isinstance(x, ast.Import) for alias in x.names
        }


@pytest.mark.parametrize(
    ("kind", "status", "words"),
    [
        ("determinant", 2, "MatrixDeterminant at volume"),
        ("slope", 2, "computed from gradients"),
        ("compacted", 2, "selects rows by a mask at kept/"),
        ("add sign", 2, "trains with AddSign"),
        ("sign", 2, "changes the gradient of hidden/kernel at signed"),
        pytest.param("straight through", 1, "changes hidden/", marks=pytest.mark.slow),
    ],
)
def test_what_cannot_be_written_is_refused_by_name_and_leaves_nothing(cli, small_run, kind, status, words):
    old = small_run("odd", kind)
    said = cli("eject", old / "run", f"--batches={old}/batches.npz", "--out=mine", status=status).stderr
    assert words in said and not os.listdir()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "right", "wrong", "words"),
    [
        ("train.py", "decay=0.5", "decay=0.51", "step 1 changes"),
        ("model.py", "float = 0.9", "float = 0.91", "moving_"),
    ],
)
def test_a_small_mistake_in_the_code_fails_the_check(
    workdir, small_run, monkeypatch, file, right, wrong, words
):
    def mistaken(*given, write=project.write):
        found = write(*given)
        assert right in found.files[file]
        return dataclasses.replace(
            found, files={**found.files, file: found.files[file].replace(right, wrong)}
        )

    monkeypatch.setattr(project, "write", mistaken)
    old = small_run("clipped_batch_norm")
    with pytest.raises(ferry.JobFailed, match=words):
        ferry.eject_graph(old / "run", "mine", batches=old / "batches.npz")
    assert not os.listdir()


def test_the_guides_code_is_what_eject_writes(graphs):
    step = find_step(read_graph(graphs / "gpt2" / "run"))
    written = project.write(step, 4, {"Placeholder": np.zeros((2, 9), np.int32)}, None).files
    tokens = "".join("".join(written.values()).split()).replace("'", '"')
    (block,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "eject.md").read_text("utf-8"), re.DOTALL)
    assert all("".join(part.split()) in tokens for part in block.split("\n\n\n"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "size"), [("fused_transformer", 2), ("keras_layers", 3), ("unrolled_lstm", 4)]
)
def test_a_small_programs_project_trains_and_resumes(workdir, small_run, program, size):
    old = small_run(program, size)
    ferry.eject_graph(old / "run", "mine", batches=old / "batches.npz", carry="none")
    check_project("mine", old / "batches.npz", np.load(old / "losses.npy"), 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "code"),
    [
        (["resampled_images"], "kernel_dilation=(2, 2)"),
        (["fine_tuned"], "nnx.RMSNorm"),
        (["table", "momentum"], "on_seen_rows(optax.trace("),
        (["table", "ftrl"], "on_seen_rows(by_rule("),
        (["table", "nadam"], "by_rule("),
        (["table", "lazy"], "on_seen_rows(scale_by_tf_adam("),
        (["own_optimizer"], "def update_rule(weight, grad, mean, peak"),
        (["towers"], "optax.scale(0.5)"),
        (["adversarial"], "def generator_loss("),
        (["decoder"], "@nnx.scan"),
        (["functional_loop"], "@nnx.scan"),
        (["old_tutorial"], "@nnx.scan"),
        (["long_trained"], "scale_by_tf_adam("),
        (["floored_logarithm"], "1e-10"),
        (["graph_convolution"], "segment_sum"),
    ],
    ids=str,
)
def test_a_habit_is_written_and_gives_tensorflows_losses(workdir, small_run, program, code):
    old = small_run(*program)
    turns = {"train_op": ["judge", "fool"]} if program == ["adversarial"] else {}
    ferry.eject_graph(old / "run", "mine", batches=old / "batches.npz", carry="none", **turns)
    assert code in Path("mine/model.py").read_text() + Path("mine/train.py").read_text()
    train("mine", f"--batches={old}/batches.npz")
    np.testing.assert_allclose(losses(), np.load(old / "losses.npy"), rtol=0, atol=1e-4)
    subprocess.run([sys.executable, "-m", "ruff", "check", "--no-cache"], cwd="mine", check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "code"),
    [
        (["table", "adamw"], "nnx.Linear("),  # TensorFlow's decay races with the forward pass
        (["channels_first"], "BatchNorm("),
        (["sampled", "nce_loss"], "hide_hits=False"),
        (["sampled", "sampled_softmax_loss"], "hide_hits=True"),
    ],
    ids=str,
)
def test_a_graph_whose_own_run_cannot_be_repeated_passes_the_check_against_tensorflow(
    workdir, small_run, program, code
):
    old, said = small_run(*program), []
    ejection = ferry.eject_graph(old / "run", "mine", batches=old / "batches.npz", on_event=said.append)
    assert "of those of TF 1.15" in ejection.summary() and code in Path("mine/model.py").read_text()
    assert not [each for each in said if getattr(each, "warning", False)]


def test_candidates_come_as_often_as_when_they_are_drawn_one_by_one():
    (code,) = [
        x for x in project.template("helpers.py").split("\n\n\n") if x.startswith("def sample_candidates")
    ]
    exec(code, scope := {"jax": jax, "jnp": jax.numpy})
    chances, runs = np.array([0.6, 0.25, 0.1, 0.04, 0.01], np.float32), 4000
    keys = jax.random.split(jax.random.key(0), runs)
    sampled, expected = jax.jit(
        jax.vmap(lambda key: scope["sample_candidates"](key, jax.numpy.array(chances), 3))
    )(keys)
    draws = np.random.default_rng(0).choice(5, (runs, 200), p=chances / chances.sum())
    firsts = np.array([np.sort(np.unique(row, return_index=True)[1])[:3] for row in draws])
    shares = [np.bincount(np.ravel(x)) / runs for x in (sampled, np.take_along_axis(draws, firsts, 1))]
    np.testing.assert_allclose(*shares, atol=0.03)
    tries = firsts[:, -1:] + 1
    np.testing.assert_allclose(
        expected.mean(0), np.where(tries == 3, 3 * chances, 1 - (1 - chances) ** tries).mean(0), rtol=0.05
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "bert_classifier",
        "bert_pretraining",
        "bert_pretraining_tpu8",
        "albert",
        "gpt2",
        "gpt2_accumulate",
        "resnet",
        "lstm_dynamic",
    ],
)
def test_a_recorded_graphs_project_trains_and_resumes(workdir, graphs, name):
    old = graphs / name
    case = json.loads((old / "case.json").read_text())
    flags = {"train_op": case["train"], "loss": case["loss"]} if "micro_batch" in case else {}
    ejection = ferry.eject_graph(old / "run", "mine", batches=old / "batches.npz", **flags)
    assert ejection.model_lines < 250
    check_project("mine", old / "batches.npz", np.load(old / "expected.npz")["loss"], 4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fork_untied_head", "fork_relu_lneps", "fork_adam_betas"])
def test_a_forks_project_trains_and_resumes(workdir, graphs, name):
    old = graphs / name
    ferry.eject_graph(old / "checkpoint" / "run1", "mine", batches=old / "batches.npy")
    first = int(next(Path("mine/start").iterdir()).name)
    # Not the losses that were recorded with the run: those of one fork hold a race of TensorFlow's, of 2e-4.
    theirs = ferry.train_graph(
        old / "checkpoint" / "run1", out="tf1", batches=old / "batches.npy", backend="tf1"
    )
    check_project("mine", old / "batches.npy", [line["loss"] for line in read_metrics(theirs)], first)


@pytest.mark.slow
def test_dropout_gives_the_same_losses_on_any_number_of_devices(workdir, small_run):
    old, found = small_run("dropped"), []
    ferry.eject_graph(old / "run", "mine", batches=old / "batches.npz")
    for devices, seed in ((1, 0), (8, 0), (1, 1)):
        train("mine", f"--batches={old}/batches.npz", f"--seed={seed}", devices=devices)
        found.append(losses())
        shutil.rmtree("trained")
    np.testing.assert_allclose(found[0], found[1], rtol=0, atol=1e-5)
    assert not np.allclose(found[0], found[2], rtol=0, atol=1e-3)


@pytest.mark.slow
def test_a_project_reads_the_records_that_its_graph_parsed_and_passes_its_own_test(workdir, graphs):
    old = graphs / "bert_classifier"
    records = old / "run" / "train.tf_record"
    ferry.eject_graph(old / "run", "mine", data={"run": old / "run"})
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"], cwd="mine", check=True)
    train("mine", "--tfrecords", records, "--steps=8", "--batch_size=3")
    assert len(losses()) == 4 and min(losses()) > 0.3 and max(losses()) < 1.5
    Path("cut").write_bytes(records.read_bytes()[:-7])
    assert "cut short" in train("mine", "--tfrecords", "cut", status=1).stderr


SCRIPT = """
import numpy as np, tensorflow as tf
x, keep = tf.placeholder(tf.float32, [None, 3], "x"), tf.placeholder(tf.float32, [], "keep")
tf.set_random_seed(0)
loss = tf.reduce_mean(tf.square(tf.layers.dense(tf.nn.dropout(tf.layers.dense(x, 5, tf.tanh), keep), 1) - 1))
weights = tf.trainable_variables()
sums = [tf.Variable(tf.zeros(each.shape), False) for each in weights]
reset = tf.group([each.assign(tf.zeros_like(each)) for each in sums])
add = tf.group([each.assign_add(g) for each, g in zip(sums, tf.gradients(loss, weights))])
apply = tf.train.AdamOptimizer(0.1).apply_gradients([(each / 3, w) for each, w in zip(sums, weights)])
batches, seen = np.random.RandomState(0).randn(5, 3, 4, 3), open("seen.txt", "w", 1)
np.save("batches.npy", batches)
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for batch in batches:
        session.run(reset)
        print([session.run([loss, add], {x: rows, keep: 1.0})[0] for rows in batch][-1], file=seen)
        session.run(apply)
"""


@pytest.mark.slow
def test_a_script_shows_its_feeds_and_the_order_of_its_calls(cli):
    Path("old.py").write_text(SCRIPT)
    assert "before the script" in cli("eject", "old.py", "--out=mine", status=2).stderr
    cli("eject", "--out=mine", "old.py")
    assert "MICRO_BATCHES = 3" in Path("mine/data.py").read_text()
    check_project("mine", "batches.npy", np.loadtxt("seen.txt"), 0)


TURNS = """
import numpy as np, tensorflow as tf
tf.set_random_seed(0)
z = tf.placeholder(tf.float32, [None, 2], "z")
score = tf.layers.dense(tf.layers.dense(z, 3, tf.tanh, name="actor"), 1, name="critic")
judged, fooled = tf.reduce_mean(tf.square(score - z[:, :1])), tf.reduce_mean(tf.square(score - 1))
judge = tf.train.AdamOptimizer(0.1).minimize(judged, var_list=tf.trainable_variables("critic"))
fool = tf.train.AdamOptimizer(0.1, 0.5).minimize(fooled, var_list=tf.trainable_variables("actor"))
batches, seen = np.random.RandomState(0).randn(5, 6, 4, 2), open("seen.txt", "w", 1)
np.save("batches.npy", batches)
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for *others, last in batches:
        for rows in others:
            session.run(judge, {z: rows})
        print(session.run(fooled, {z: last}), file=seen)
        session.run(fool, {z: last})
"""


@pytest.mark.slow
def test_a_script_that_trains_a_critic_five_times_for_each_other_update_keeps_both(cli):
    Path("old.py").write_text(TURNS)
    cli("eject", "--out=mine", "old.py")
    assert "for at in range(5):" in Path("mine/train.py").read_text()
    check_project("mine", "batches.npy", np.loadtxt("seen.txt"), 0)

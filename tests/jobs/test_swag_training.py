"""Whole runs. Each back end's start and compilation are dear, so the tests share a few."""

import dataclasses
import json
import os
import shutil
import signal
import subprocess

import numpy as np
import pytest

from ferry.backends import tf1_runtime
from ferry.runs.recording import read_metrics
from ferry.swag import rounds
from ferry.swag.run import run_swag
from ferry_convert import configs, open_checkpoint, write_checkpoint
from ferry_core import checkpoints, events
from ferry_core.errors import JobFailed
from support import swag


def column(folder, name="loss"):
    return [line[name] for line in read_metrics(folder) if name in line]


def notes(heard):
    return "\n".join(event.text for event in heard if isinstance(event, events.Note))


def cut_back(source, folder, step):
    """A copy of a run, as if it had been killed some time after saving `step`."""
    shutil.copytree(source, folder)
    checkpoints.discard(folder, [each for each in checkpoints.stored(folder) if each.step > step])
    return folder


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    """Flags for the recorded model without its second layer, which compiles in half the time."""
    folder, plan = tmp_path_factory.mktemp("one_layer"), swag.plan(layers=1)
    write_checkpoint(
        folder / "bert_model.ckpt", open_checkpoint(swag.MODEL).only(plan.weight_shapes()), "tf1"
    )
    configs.write(folder, plan.config)
    shutil.copy(swag.MODEL / "vocab.txt", folder)
    return {**swag.TRAINING, "model_name": folder, "num_train_epochs": 1}


@pytest.fixture(scope="module")
def recorded_runs(tmp_path_factory):
    done = {}

    def run_on(backend):
        if backend not in done:
            folder = tmp_path_factory.mktemp("swag") / f"résumé of {backend}"
            flags = {"predict_val": True, "predict_test": True, "save_every": 3, "backend": backend}
            done[backend] = folder, run_swag(**swag.TRAINING, **flags, output_dir=folder)
        return done[backend]

    return run_on


def test_losses_rates_and_weights_are_the_recorded_runs(recorded_runs, backend_name):
    folder, _ = recorded_runs(backend_name)
    np.testing.assert_allclose(column(folder), swag.history()["loss"], atol=swag.LOSS_TOLERANCE, rtol=0)
    np.testing.assert_allclose(column(folder, "learning_rate"), swag.history()["learning_rate"], rtol=1e-5)
    final = np.load(swag.RECORDED / "final_onehot.npz")
    assert swag.largest_gap(open_checkpoint(folder), final) < swag.WEIGHT_TOLERANCE


def test_the_outputs_are_the_tutorials(recorded_runs, backend_name):
    folder, result = recorded_runs(backend_name)
    for name, split in [("val-probs", "val"), ("val-probs-1", "val"), ("test-probs", "test")]:
        ours = np.load(folder / f"{name}.npy")
        assert ours.dtype == np.float32
        np.testing.assert_allclose(ours, swag.softmax(swag.logits(f"final_onehot_{split}")), atol=1e-4)
    assert (folder / "valaccs.csv").read_text() == (swag.RECORDED / "output_dir" / "valaccs.csv").read_text()
    assert column(folder, "val_accuracy") == [6 / 11, 4 / 11]
    assert (result.step, result.val_accuracy, result.untrained_head) == (20, 4 / 11, False)


def test_the_last_five_saves_hold_what_the_originals_held(recorded_runs, backend_name):
    folder, _ = recorded_runs(backend_name)
    assert [(each.step, each.backend) for each in checkpoints.stored(folder)] == [
        (step, backend_name) for step in (10, 12, 15, 18, 20)
    ]
    listing = json.loads((swag.RECORDED / "output_dir_listing.json").read_text())
    final = open_checkpoint(folder)
    assert {name: list(shape) for name, shape in final.shapes.items()} == listing["checkpoint_variables"]
    assert final["global_step"].dtype == np.int64
    if backend_name == "tf1":
        assert {"graph.pbtxt", "checkpoint", "train.tf_record", "val.tf_record"} <= set(os.listdir(folder))


@pytest.mark.tf1
def test_a_run_goes_on_in_mid_epoch_on_the_other_back_end(recorded_runs, backend_name, tmp_path):
    source, _ = recorded_runs({"tf1": "jax", "jax": "tf1"}[backend_name])
    folder, heard = cut_back(source, tmp_path / "run", 12), []
    run_swag(
        on_event=heard.append,
        **{**swag.TRAINING, "model_name": None},
        backend=backend_name,
        output_dir=folder,
    )
    assert [event.step for event in heard if isinstance(event, events.Step)] == list(range(13, 21))
    assert "weights: step 12 of this run" in notes(heard)
    np.testing.assert_allclose(column(folder), swag.history()["loss"], atol=swag.LOSS_TOLERANCE, rtol=0)
    assert (folder / "valaccs.csv").read_text() == (source / "valaccs.csv").read_text()
    assert swag.largest_gap(open_checkpoint(folder), open_checkpoint(source)) < swag.WEIGHT_TOLERANCE
    assert len(checkpoints.stored(folder)) <= 5


def test_the_same_command_again_trains_nothing_says_so_and_makes_up_a_missed_validation(
    recorded_runs, tmp_path
):
    source, first = recorded_runs("jax")
    folder, heard = cut_back(source, tmp_path / "run", 20), []
    for name in ("valaccs.csv", "metrics.jsonl"):
        (folder / name).write_text("".join((source / name).read_text().splitlines(True)[:-1]))
    again = run_swag(on_event=heard.append, **{**swag.TRAINING, "seed": 1}, output_dir=folder)
    assert "nothing to train: the run is at step 20" in notes(heard)
    assert "--seed 0 -> 1" in notes(heard)
    assert again == dataclasses.replace(first, output_dir=str(folder), test_accuracy=None, files=())
    assert (folder / "valaccs.csv").read_text() == (source / "valaccs.csv").read_text()
    assert column(folder, "val_accuracy") == column(source, "val_accuracy")


@pytest.fixture(scope="module")
def worker():
    """A TF1 worker in a process of its own: its address, and the process."""
    script = """import tensorflow as tf
server = tf.train.Server.create_local_server()
print(tf.compat.as_str(server.target), flush=True)
server.join()"""
    command = [tf1_runtime.ensure(), "-I", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            address = process.stdout.readline().strip()
            assert address.startswith("grpc://localhost:")
            yield address, process
        finally:
            process.kill()


@pytest.mark.tf1
@pytest.mark.servers
@pytest.mark.slow
def test_eight_shards_agree_between_a_worker_with_a_bucket_and_eight_devices_and_differ_from_one(
    worker, one_layer, tmp_path, monkeypatch
):
    # TensorFlow reaches file:// through the same calls as gs://.
    monkeypatch.setattr(rounds, "BUCKET_SCHEMES", ("file://",))
    monkeypatch.setattr(rounds, "cache_folder", lambda purpose: tmp_path / purpose)
    sharded = {**one_layer, "train_batch_size": 8, "shuffle": True, "seed": 3}
    on_worker = {**sharded, "shards": 8, "master": worker[0], "output_dir": f"file://{tmp_path}/tf1"}
    assert run_swag(**on_worker).backend == "tf1"
    run_swag(**sharded, shards=8, max_cores=8, output_dir=tmp_path / "jax")
    run_swag(**sharded, shards=1, output_dir=tmp_path / "one")
    tf1, jax, one = (tmp_path / name for name in ("tf1", "jax", "one"))
    np.testing.assert_allclose(column(tf1), column(jax), atol=swag.LOSS_TOLERANCE, rtol=0)
    assert swag.largest_gap(open_checkpoint(tf1), open_checkpoint(jax)) < swag.WEIGHT_TOLERANCE
    assert swag.largest_gap(open_checkpoint(one), open_checkpoint(jax)) > 10 * swag.WEIGHT_TOLERANCE
    np.testing.assert_allclose(np.load(tf1 / "val-probs-0.npy"), np.load(jax / "val-probs-0.npy"), atol=1e-4)

    # From the bucket alone the run resumes, and when its worker dies it fails and does not hang.
    def kill_the_worker(event):
        if isinstance(event, events.Step):
            steps.append(event.step)
            worker[1].kill()

    shutil.rmtree(tmp_path / "bucket_runs")
    steps = []
    with pytest.raises(JobFailed, match=r"TensorFlow could not|does not answer"):
        run_swag(
            on_event=kill_the_worker,
            **{**on_worker, "num_train_epochs": 9, "train_batch_size": 1, "shards": 1},
        )
    assert steps[0] == 6


def test_a_signal_saves_and_the_resumed_run_draws_the_same_dropout(backend_name, one_layer, tmp_path):
    def interrupt(event):
        if isinstance(event, events.Step) and event.step == 2:
            signal.raise_signal(signal.SIGTERM)

    data = tmp_path / "train.jsonl"
    data.write_text("".join((swag.RECORDED / "data.jsonl").read_text().splitlines(True)[:40]))
    flags = {**one_layer, "input_data": data, "train_batch_size": 1, "dropout": 0.1, "shuffle": True}
    flags |= {"backend": backend_name, "save_every": 1}
    with pytest.raises(JobFailed, match=r"stopped at step \d+ of 39, and saved") as stopped:
        run_swag(on_event=interrupt, **flags, dropout_masks=backend_name, output_dir=tmp_path / "first")
    step = checkpoints.stored(tmp_path / "first")[-1].step
    assert f"step {step} " in str(stopped.value) and 2 <= step < 39
    released = {
        "tf1": [2.498303, 0.149398],
        "jax": [5.401329, 3.80513],
    }  # by 0.1.0, whose runs must go on alike
    assert column(tmp_path / "first")[:2] == pytest.approx(released[backend_name], abs=5e-5)

    folder = cut_back(tmp_path / "first", tmp_path / "second", step - 1)
    record = json.loads((tmp_path / "first" / "job.json").read_text())
    del record["flags"]["dropout_masks"]  # as 0.1.0 wrote it
    (folder / "job.json").write_text(json.dumps(record))
    run_swag(**{**flags, "save_every": 100}, output_dir=folder)
    assert column(folder)[:step] == column(tmp_path / "first")
    assert len(column(folder)) > step


@pytest.mark.tf1
@pytest.mark.parametrize(
    "flags",
    [
        {"shards": 2, "accumulate_gradients": 2},
        pytest.param({"max_cores": 3, "optimizer": "adamw"}, marks=pytest.mark.slow),
    ],
    ids=["shards", "devices and adamw"],
)
def test_the_back_ends_train_alike_with_dropout_on(flags, tmp_path):
    flags = {
        **swag.TRAINING,
        "dropout": 0.1,
        "num_train": 24,
        "num_train_epochs": 1,
        "learning_rate": 1e-4,
        **flags,
    }
    for name in ("tf1", "jax"):
        run_swag(**flags, backend=name, output_dir=tmp_path / name)
    assert column(tmp_path / "tf1") == pytest.approx(column(tmp_path / "jax"), abs=5e-5)


def test_adamw_corrects_the_bias_that_makes_berts_first_step_long(one_layer, tmp_path):
    flags = {
        **one_layer,
        "num_train": one_layer["train_batch_size"],
        "num_train_epochs": 1,
        "warmup_proportion": 0,
    }
    moved = {}
    for name in ("bert", "adamw"):
        run_swag(**{**flags, "learning_rate": 1e-3}, optimizer=name, output_dir=tmp_path / name)
        bias = "bert/pooler/dense/bias"
        moved[name] = np.abs(
            open_checkpoint(tmp_path / name)[bias] - open_checkpoint(flags["model_name"])[bias]
        ).max()
    assert moved == pytest.approx({"bert": 1e-3 * 0.1 / 0.001**0.5, "adamw": 1e-3}, rel=0.02)


def test_a_diverged_run_fails_and_saves_nothing_broken(backend_name, one_layer, tmp_path):
    flags = {**one_layer, "learning_rate": 1e30, "save_every": 1, "backend": backend_name}
    with pytest.raises(JobFailed, match=r"diverged: .* at step 3"):
        run_swag(**flags, output_dir=tmp_path)
    assert checkpoints.stored(tmp_path)[-1].step == 2
    assert all(np.isfinite(tensor).all() for tensor in open_checkpoint(tmp_path).values())

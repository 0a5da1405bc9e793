"""`ferry gpt2 train` as a user meets it: what it refuses, and what it leaves in the run's folder."""

import json
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest

from ferry import JobFailed, backends
from ferry.gpt2.presets import build_job
from ferry.runs.recording import read_metrics
from ferry_convert import open_checkpoint
from ferry_core import checkpoints
from support import gpt2

RUN = Path("checkpoint/run1")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--learning_rat=1"], "there is no flag --learning_rat; did you mean --learning_rate?"),
        (["--dtype=float8"], "--dtype is one of float32, bfloat16, float16"),
        (["--dataset=short.npz"], "short.npz: holds 33 tokens; windows of 32 need chunks of at least 34"),
        (["--dataset=wide.npz"], "wide.npz"),
        (["--dataset=absent.npz"], "absent.npz"),
        (["--batch_size=6", "--max_cores=4"], "--batch_size 6 does not divide among 4 cores"),
        (["--learning_rate_period=1e10"], "--learning_rate_period must be at most"),
        (["--learning_rate_initial_step=2147483647"], "--learning_rate_initial_step must be at most"),
        (["--sample_ctx=33"], "more than the model's n_ctx, 32"),
        (["--n_ctx=16"], "model/wpe is [32, 32], not [16, 32]; --truncate_weights"),
        (["--n_head=5"], "does not divide into n_head 5"),
        (["--restore_from=absent"], "absent"),
        (["--platform=tpu"], "JAX cannot use tpu here"),
        (["--config=shakespear"], "there is no config 'shakespear'"),
        (["--config=bad.toml"], "bad.toml: there is no flag --batchsize; did you mean --batch_size?"),
        (["--fresh_model", "--n_layer=900", "--n_embd=32768"], "weights; the limit is"),
        (["--run_name=caf\udce9"], "name is not UTF-8"),
        (["--config=empty.toml"], "empty.toml: sets no flag"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(cli, flags, message):
    np.savez("short.npz", np.arange(33))
    np.savez("wide.npz", np.arange(513))
    Path("bad.toml").write_text("batchsize = 2")
    Path("empty.toml").touch()
    said = cli(*gpt2.TRAIN, *flags, status=2).stderr.splitlines()
    assert said[-1].startswith("ferry: ") and message in said[-1]
    assert not Path("checkpoint").exists()


def test_a_state_larger_than_the_machine_is_refused_at_once(cli, backend_name):
    flags = ("--fresh_model", "--n_layer=20", "--n_embd=16384", f"--backend={backend_name}")
    if psutil.virtual_memory().total > 770e9:
        pytest.skip("this machine could hold it")
    assert "optimizer state take 773" in cli(*gpt2.TRAIN, *flags, status=2).stderr
    assert not Path("checkpoint").exists()


def test_a_device_out_of_memory_gets_a_hint():
    with pytest.raises(JobFailed, match=r"out of memory .* smaller batch"), backends.start("jax") as backend:
        backend.run(lambda: jax.jit(lambda: jax.numpy.ones((2**25, 2**25)))().block_until_ready())


def test_a_run_with_an_accent_in_its_name_saves_under_an_ascii_locale(spawn, backend_name):
    plain = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    process = spawn(*gpt2.TRAIN, "--steps=1", "--run_name=é 1", f"--backend={backend_name}", env=plain)
    assert "saved checkpoint/é 1/" in process.communicate()[1]
    assert open_checkpoint("checkpoint/é 1")["ferry/step"] == 1


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        (np.zeros((2, 4, 8), np.float32), "not whole numbers"),
        (np.full((2, 4, 8), 512), "holds the id 512"),
        (np.zeros((2, 4, 40), np.int32), "cannot give windows of 40 tokens"),
        (np.zeros((1, 4, 8), np.int32), "too few for --steps 2"),
    ],
)
def test_bad_batches_are_refused(cli, batches, message):
    np.save("b.npy", batches)
    assert (
        message
        in cli("gpt2", "train", "--model_name", gpt2.MODEL, "--batches=b.npy", "--steps=2", status=2).stderr
    )


def test_a_run_folder_holds_metrics_samples_and_the_best_checkpoint(cli, backend_name):
    reporting = ("--val_every=2", "--val_batch_count=2", "--keep_best", "--sample_every=3", "--sample_num=2")
    others = ("--save_graph", "--debug_print_trainable_vars", "--device=0", "--init_tpu", "--save_time=1e-9")
    said = cli(
        *gpt2.TRAIN, f"--backend={backend_name}", "--steps=4", "--run_name=1.10", *reporting, *others
    ).stderr
    run = Path("checkpoint/1.10")

    assert f"Without effect on {backend_name}: --device" in said and "model/ln_f/g [32]" in said
    lines = read_metrics(run)
    assert [(line["step"], "loss" in line) for line in lines] == [
        (1, 1),
        (2, 1),
        (2, 0),
        (3, 1),
        (4, 1),
        (4, 0),
    ]
    best = min((line for line in lines if "val_loss" in line), key=lambda line: line["val_loss"])
    assert json.loads((run / "best/best.json").read_text()) == best
    assert [each.step for each in checkpoints.stored(run / "best")] == [best["step"]]
    assert json.loads(cli("inspect", run / "best", "--json").stdout)["heads"] == 2
    assert [each.step for each in checkpoints.stored(run)] == [1, 2, 3, 4]
    assert (run / "samples/samples-3").read_text("utf-8").count("======== SAMPLE") == 2
    board = b"".join(path.read_bytes() for path in run.glob("events.out.*"))
    assert all(tag in board for tag in (b"val_loss", b"learning_rate", b"samples"))
    assert (run / ("graph" if backend_name == "tf1" else "train_step.mlir")).exists()
    for name in ("encoder.json", "vocab.bpe"):
        assert (run / name).read_bytes() == (gpt2.MODEL / name).read_bytes()


def test_text_trains_like_its_token_file(cli, monkeypatch, workdir):
    monkeypatch.setenv("FERRY_CACHE", str(workdir / "cache"))
    text = gpt2.RECORDED / "text" / "a.txt"
    cli("tokenize", text, "a.npz", "--model_name", gpt2.MODEL)
    for name, dataset in (("text", text), ("tokens", "a.npz")):
        cli(*gpt2.TRAIN, "--dataset", dataset, "--steps=3", "--run_name", name)
    assert gpt2.losses("checkpoint/text") == gpt2.losses("checkpoint/tokens") != []


def test_a_config_is_a_preset_that_flags_override(cli):
    Path("data/shakespeare").mkdir(parents=True)
    for split in ("train", "val"):
        np.load(gpt2.DATASET)["arr_0"].astype(np.uint16).tofile(f"data/shakespeare/{split}.bin")
    small = ("--sample_ctx=16", "--steps=2", "--val_every=2", "--val_batch_count=1")
    cli("gpt2", "train", "--config", "shakespeare", "--model_name", gpt2.MODEL, *small)

    lines = read_metrics(Path("out-shakespeare"))
    assert [line["learning_rate"] for line in lines[:2]] == pytest.approx([0, 1e-4 / 2000])
    assert lines[0]["loss"] > 7  # naming a model asks for its weights; random ones would give ln 512
    assert open_checkpoint("out-shakespeare/best")["ferry/step"] == 2


def test_a_toml_config_builds_on_a_preset(workdir):
    Path("mine.toml").write_bytes(
        'config = "shakespeare"\r\nsteps = 100\r\nlearning_rate = 2e-3\r\n'.encode("utf-16")
    )
    job = build_job({"config": "mine.toml", "batch_size": "2", "steps": "7"})
    assert (job.run_name, job.steps, job.data.batch_size, job.model.fresh_model) == ("./out-mine", 7, 2, True)
    assert (job.schedule.learning_rate_decay_steps, job.schedule.learning_rate_min) == (100, 2e-4)

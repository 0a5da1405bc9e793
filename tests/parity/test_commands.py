"""`ferry parity`, as a user runs it."""

import json

import numpy as np
import pytest

from ferry import parity
from ferry.backends import tf1_runtime
from ferry.parity.gpt2 import prepare as prepare_gpt2
from ferry.parity.swag import prepare as prepare_swag
from ferry_convert import configs, open_checkpoint, write_checkpoint
from ferry_core import events, options
from ferry_core.gpt2.hparams import Hparams
from support import bucket, gpt2, swag

TINY = ("--model_name", gpt2.MODEL, "--dataset", gpt2.DATASET, "--batch_size=4")


@pytest.mark.tf1
def test_a_run_is_checked_from_its_checkpoint_on_the_steps_that_it_would_take(cli, workdir):
    def state():
        return {path: path.stat().st_mtime_ns for path in (workdir / "checkpoint").rglob("*")}

    cli("gpt2", "train", *TINY, "--steps=2")
    before = state()
    done = cli("parity", "gpt2", *TINY, "--steps=2", "--dropout=0.1", "--dtype=bfloat16", "--report=out")
    assert "PASSED" in done.stdout and all(
        "not with --dtype=bfloat16" in said for said in (done.stdout, done.stderr)
    )
    assert state() == before

    report = json.loads((workdir / "out" / "parity.json").read_text())
    assert (report["passed"], report["first_divergence"]) == (True, None)
    assert report["reference"]["about"]["tensorflow"] == "1.15.5"
    assert report["candidate"]["about"]["matrix precision"] == "highest"
    assert report["command"] in (workdir / "out" / "parity.html").read_text()
    assert report["reference"]["about"]["dropout and noise"].startswith("on")
    cli("gpt2", "train", *TINY, "--steps=4", "--dropout=0.1")
    np.testing.assert_allclose(report["reference"]["losses"], gpt2.losses("checkpoint/run1")[2:], rtol=1e-6)


def test_a_recorded_trace_has_dropout_only_if_asked_and_is_not_compared_with_the_other_kind(cli):
    record = ("parity", "record", "gpt2", *TINY, "--backend=jax", "--steps=1", "--dropout=0.1")
    assert "--keep_dropout keeps" in cli(*record, "--out=off").stderr
    cli(*record, "--out=on", "--keep_dropout")
    assert "only one of the traces has dropout on" in cli("parity", "compare", "off", "on", status=2).stderr


@pytest.mark.tf1
def test_a_swarm_that_does_not_average_parts_in_its_second_round(cli):
    done = cli("parity", "gpt2", *TINY, "--workers=2", "--jax_set=no_averaging=true", "--json", status=1)
    first = json.loads(done.stdout)["first_divergence"]
    assert (first["phase"], first["step"], first["name"]) == ("free", 3, "loss")


@pytest.mark.tf1
def test_traces_recorded_apart_are_compared_and_are_those_of_the_original(cli):
    flags = options.to_words(swag.TRAINING)
    cli("parity", "record", "swag", *flags, "--backend=tf1", "--out=tf1.trace")
    cli("parity", "record", "swag", *flags, "--backend=jax", "--out=jax.trace")
    assert "PASSED" in cli("parity", "compare", "tf1.trace", "jax.trace").stdout
    assert "PASSED" in cli("parity", "compare", "jax.trace", "tf1.trace").stdout
    losses = list(parity.Trace.load("tf1.trace").losses().values())
    np.testing.assert_allclose(losses, swag.history()["loss"][:4], atol=swag.LOSS_TOLERANCE)


def test_a_port_of_ones_own_is_checked_against_a_trace(workdir):
    flags = {"model_name": gpt2.MODEL, "dataset": gpt2.DATASET, "batch_size": 4, "steps": 1}
    parity.record_gpt2(backend="jax", out="reference.trace", **flags)
    reference, weights = parity.Trace.load("reference.trace"), open_checkpoint(gpt2.MODEL)

    def port(epsilon):
        mine = parity.Trace("NumPy")
        x = weights["model/wte"][reference.get("input", "tokens")[0]] + weights["model/wpe"]
        mine.add("activation", "model/embeddings", x)
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)
        mine.add("activation", "model/h0/ln_1", x * weights["model/h0/ln_1/g"] + weights["model/h0/ln_1/b"])
        return mine

    assert parity.compare_traces(reference, port(1e-5), report="report").passed
    assert parity.compare_traces(reference, port(1e-6)).first_divergence.name == "model/h0/ln_1"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("gpt2", *TINY, "--jax_set=gelu"), "takes NAME=VALUE"),
        (("gpt2", *TINY, "--jax_set=gleu=erf"), "takes NAME=VALUE"),
        (("gpt2", *TINY, "--jax_set=gelu=relu"), "gelu is one of erf, tanh"),
        (("gpt2", *TINY, "--steps=0"), "at least 1"),
        (("gpt2", *TINY, "--report=taken/out"), "cannot be written to"),
        (("gpt2", "--model_name", gpt2.MODEL), "--dataset is required"),
        (("swag",), "--input_data is required"),
        (("record", "gpt2", *TINY, "--out=new"), "--backend=tf1"),
        (("record", "gpt2", *TINY, "--out=taken", "--backend=jax"), "already exists"),
        (("record", "gpt2", *TINY, "--out=new", "--backend=tf1", "--jax_set=gelu=erf"), "only JAX"),
        (("compare", "taken", "taken"), "taken: is not a whole trace"),
        (("compare", "absent", "taken"), "absent: cannot be read"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(cli, workdir, monkeypatch, words, message):
    monkeypatch.setattr(tf1_runtime, "is_supported", lambda: True)
    (workdir / "taken").write_text("mine")
    assert message in cli("parity", *words, status=2).stderr
    assert [path.name for path in workdir.iterdir()] == ["taken"]


def test_without_tf1_the_way_round_is_named(cli, monkeypatch):
    monkeypatch.setattr(tf1_runtime, "is_supported", lambda: False)
    assert "ferry parity record" in cli("parity", "gpt2", *TINY, status=2).stderr


@pytest.mark.servers
def test_a_run_in_a_bucket_is_where_the_steps_start(workdir, monkeypatch):
    with bucket.emulated(monkeypatch, workdir) as cloud:
        flags = {"run_name": cloud.put(gpt2.MODEL, "run1"), "dataset": cloud.put(gpt2.DATASET, "data.npz")}
        assert prepare_gpt2(flags, events.ignore)[0].hparams == gpt2.HPARAMS
        flags = swag.TRAINING | {"output_dir": cloud.put(swag.RECORDED / "output_dir", "swag")}
        assert prepare_swag(flags, events.ignore)[1].step == 20


@pytest.mark.tf1
def test_the_bias_of_tfs_softmax_counts_as_noise(workdir):
    """As in a trained model: many small probabilities beside a large one, and embeddings with a common part."""
    hparams = Hparams(n_ctx=4, n_embd=4, n_head=1, n_layer=1)
    weights = {name: np.zeros(shape, np.float32) for name, shape in hparams.weight_shapes().items()}
    weights["model/ln_f/b"][0], weights["model/wte"][0, 0], weights["model/wte"][:, 1] = 1, 17, 1000
    write_checkpoint(workdir / "model" / "model.ckpt", weights, "tf1")
    configs.write(workdir / "model", hparams)
    np.save("batches.npy", np.ones((1, 1, 4), np.int32))
    flags = {"model_name": "./model", "batches": "batches.npy", "optimizer": "sgd"}
    reference, exact = parity.record_gpt2(backend="tf1", out="tf1.trace", **flags), parity.Trace("arithmetic")
    exact.add("gradient", "model/ln_f/b", [17 / (1 + 50256 * np.exp(-17)), 0, 0, 0])
    (row,) = parity.compare_traces(reference, exact).rows
    assert row.error > 1000 * 2**-24 * row.size, "the kernel's bias is far above plain rounding"
    assert row.ratio < 2

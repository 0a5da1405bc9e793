import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from ferry.weights import conversion, models
from ferry_convert import open_checkpoint, write_checkpoint
from ferry_convert.formats import WRITABLE
from ferry_core.gpt2.hparams import Hparams
from support import tensors
from support.tensors import fingerprint


@pytest.fixture
def tiny(reference):
    return reference / "gpt2/models/tiny"


@pytest.fixture
def swarm_run(reference):
    return reference / "gpt2/checkpoint/run1"


@pytest.fixture
def tiny_bert(reference):
    return reference / "bert/uncased_L-12_H-768_A-12"


@pytest.mark.parametrize("model", ["tiny", "tiny_bert"])
def test_a_model_that_has_been_through_every_format_is_the_same_files(cli, request, workdir, model):
    source = previous = request.getfixturevalue(model)
    for number, format in enumerate([*WRITABLE, "tf1"]):
        cli("convert", previous, number, "--to", format, "--model_name", source)
        previous = workdir / str(number)
    for path in source.iterdir():
        if path.suffix != ".json":
            assert (previous / path.name).read_bytes() == path.read_bytes(), path.name


def test_tf1_and_orbax_keep_a_whole_run(cli, reference):
    run = reference / "bert/output_dir"
    cli("convert", run, "run.orbax")
    done = json.loads(cli("convert", "run.orbax", "back/model.ckpt-20", "--json").stdout)
    assert (len(done["written"]), done["left_out"]) == (124, [])
    assert Path("back/model.ckpt-20.index").read_bytes() == (run / "model.ckpt-20.index").read_bytes()


@pytest.mark.parametrize("format", ["hf", "hdf5", "npz"])
def test_what_a_format_cannot_hold_is_said(cli, tiny, format):
    weights = dict(open_checkpoint(tiny))
    extra = {"model/wte/Adam": weights["model/wte"], "global_step": np.array(3), "my/gate": np.ones(1)}
    write_checkpoint("run/model-3", weights | extra, "tf1")
    said = cli("convert", "run", "out", "--to", format, "--model_name", tiny).stderr
    for line in ("optimizer state: model/wte/Adam", "run position: global_step", "unknown: my/gate"):
        assert f"left out, as {line}" in said
    assert fingerprint(open_checkpoint("out")) == fingerprint(weights)


def test_hf_needs_the_head_count_and_says_where_it_came_from(cli, swarm_run, tiny, workdir):
    assert "give --n_head" in cli("convert", swarm_run, "out", "--to=hf", status=2).stderr
    assert not list(workdir.iterdir())
    said = cli("convert", swarm_run, "out", "--to=hf", "--model_name", tiny).stdout
    assert f"2 attention heads, from {tiny / 'hparams.json'}" in said
    assert {"config.json", "vocab.json", "merges.txt"} < {path.name for path in Path("out").iterdir()}


def test_nanos_true_head_count_is_what_gets_written(cli, reference):
    result = cli("convert", reference / "nano", "out", "--to=tf1")
    assert "jax-nanoGPT computes a third" in result.stdout and "no vocabulary is written" in result.stderr
    assert models.read_hparams(Path("out")) == Hparams(96, 16, 24, 2, 2)


@pytest.mark.parametrize("lost", [("model/h0/",), ("model/h1/",), ("model/wte", "model/wpe")])
def test_missing_weights_are_named_and_can_be_taken_from_the_base_model(cli, swarm_run, tiny, lost):
    kept = {name: value for name, value in open_checkpoint(swarm_run).items() if not name.startswith(lost)}
    write_checkpoint("model-9.hdf5", kept, "hdf5")
    words = ("convert", "model-9.hdf5", "out", "--to=tf1", "--model_name", tiny)
    assert lost[0] in cli(*words, status=2).stderr
    assert lost[0] in cli(*words, "--fill_from", tiny).stderr
    assert fingerprint(open_checkpoint("out")) == fingerprint(dict(open_checkpoint(tiny)) | kept)


def test_gaps_are_not_filled_from_another_model(cli, swarm_run, reference):
    said = cli("convert", swarm_run, "out.npz", "--fill_from", reference / "nano", status=2).stderr
    assert "is another model" in said


def test_an_unfamiliar_model_converts_but_not_to_hf(cli):
    values = {"encoder/kernel": np.ones((2, 2)), "encoder/kernel/Adam": np.zeros((2, 2))}
    write_checkpoint("other/model.ckpt", values, "tf1")
    cli("convert", "other", "out.npz")
    assert list(np.load("out.npz")) == ["encoder/kernel"]
    assert "neither GPT-2 nor BERT" in cli("convert", "other", "hub", "--to=hf", status=2).stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["taken", "--to=hf"], "already exists"),
        (["taken/notes.npz"], "already exists"),
        (["taken/notes.npz/below", "--to=tf1"], "notes.npz: cannot be written to"),
        (["out"], "--to is one of"),
        (["out", "--to=msgpack"], "--to is one of"),
        (["out.npz", "--to=hdf5"], "is named as npz"),
        ([".", "--to=hf"], "name a new folder"),
        (["gs://bucket/out", "--to=hf"], "local path"),
        (["out", "--to=hf", "--model_name=tny"], "there is no model tny"),
    ],
)
def test_a_bad_request_changes_nothing(cli, tiny, workdir, words, message):
    (workdir / "taken").mkdir()
    (workdir / "taken/notes.npz").write_text("mine")
    assert message in cli("convert", tiny, *words, status=2).stderr
    assert [path.name for path in workdir.rglob("*")] == ["taken", "notes.npz"]
    assert (workdir / "taken/notes.npz").read_text() == "mine"


def test_damage_found_midway_leaves_no_destination(cli, tiny, workdir):
    cli("convert", tiny, "source", "--to=tf1")
    data = workdir / "source/model.ckpt.data-00000-of-00001"
    data.write_bytes(data.read_bytes()[:-4] + b"oops")
    assert "model/wte fails its checksum" in cli("convert", "source", "out", "--to=hf", status=2).stderr
    assert [path.name for path in workdir.iterdir()] == ["source"]


def test_transformers_loads_our_exports_and_computes_the_originals_outputs(
    reference, tiny, tiny_bert, workdir
):
    python = os.environ.get("FERRY_PEERS_PYTHON") or pytest.skip("set FERRY_PEERS_PYTHON, with transformers")
    conversion.convert(tiny, "gpt2", "hf")
    conversion.convert(tiny_bert, "bert", "hf")
    script = Path(tensors.__file__).with_name("transformers_peer.py")
    subprocess.run([python, "-I", script, reference, "gpt2", "bert", "theirs.npz"], check=True)

    theirs, gpt2 = np.load("theirs.npz"), np.load(reference / "gpt2/logits.npz")
    np.testing.assert_allclose(theirs["gpt2_logits"], gpt2["logits"], atol=2e-5)
    np.testing.assert_array_equal(theirs["greedy"], gpt2["greedy"])
    assert len(str(theirs["greedy_text"])) >= 32
    tokenized = json.loads((reference / "gpt2/tokenization.json").read_bytes())
    assert theirs["gpt2_ids"].tolist() == tokenized["python_encoder_a"]

    bert = np.load(reference / "bert/logits.npz")["init_default_val"]
    np.testing.assert_allclose(theirs["bert_logits"], bert, atol=2e-5)
    pieces = (tiny_bert / "vocab.txt").read_text(encoding="utf-8").split("\n")
    word, ids = json.loads(str(theirs["bert_word"]))
    assert [pieces[id] for id in ids] == ["[CLS]", word, "[SEP]"]

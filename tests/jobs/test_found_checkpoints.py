"""Checkpoints as people have them: under other names, in archives, as pointers, with their own vocabulary."""

import io
import json
import re
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from flax import serialization, traverse_util

from ferry import UserError
from ferry.gpt2 import start
from ferry.gpt2.inference_options import Runtime, Weights
from ferry.runs import folders
from ferry.swag.prepare import prepare
from ferry_convert import archives, open_checkpoint, open_model, write_checkpoint
from ferry_convert.bundle.table import MAGIC
from ferry_core import events
from support import gpt2, swag
from support.tensors import fingerprint, gpt2_logits

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 123456\n"
SCORE = ("swag", "run", "--predict_val", "--max_seq_length=32")


@pytest.fixture(autouse=True)
def unpacked(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("archives")
    monkeypatch.setattr("ferry.runs.buckets.cache_folder", lambda name: folder)
    return folder


def copy_model(source, folder, rename=str):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.ckpt*", "checkpoint"))
    write_checkpoint(
        f"{folder}/model-1", {rename(name): value for name, value in open_checkpoint(source).items()}, "tf1"
    )


@pytest.mark.parametrize(
    ("model", "rename", "note"),
    [
        (gpt2.MODEL, "tower_0/net/{}".format, "scope tower_0/net/"),
        (swag.MODEL, "bert/{}".format, "scope bert/"),
        (swag.MODEL, lambda name: "module/" + name.replace("LayerNorm", "layer_normalization_7"), "Keras"),
    ],
)
def test_other_names_are_read_as_the_usual_ones_and_can_be_kept(cli, model, rename, note):
    copy_model(model, "run", rename)
    stored = fingerprint(open_checkpoint("run"))
    assert sorted(stored) == sorted(map(rename, open_checkpoint(model)))
    assert note in cli("convert", "run", "usual.npz").stderr
    assert fingerprint(open_checkpoint("usual.npz")) == fingerprint(open_checkpoint(model))
    cli("convert", "run", "kept", "--to=tf1", "--keep_names")
    folders.save_job(Path("run"), folders.SavedJob("graph", "jax", {}))
    cli("convert", "run", "graphs", "--to=tf1")
    assert fingerprint(open_checkpoint("kept")) == fingerprint(open_checkpoint("graphs")) == stored


def test_a_scoped_run_without_a_graph_migrates(cli):
    copy_model(gpt2.MODEL, "run", "module/{}".format)
    cli(
        "migrate",
        "run",
        "--out=new",
        "--parity=False",
        f"--model_name={gpt2.MODEL}",
        f"--dataset={gpt2.DATASET}",
    )
    stock = open_checkpoint(gpt2.MODEL)
    assert fingerprint(open_checkpoint("new").only(stock)) == fingerprint(stock)


def test_of_two_models_neither_is_chosen(cli):
    weights = open_checkpoint(gpt2.MODEL)
    write_checkpoint(
        "two.npz",
        {f"{who}/{name}": weights[name] for who in ("student", "teacher") for name in weights},
        "npz",
    )
    assert "each of student/, teacher/" in cli("convert", "two.npz", "out", "--to=hf", status=2).stderr


def test_both_back_ends_load_a_scoped_model(cli, backend_name):
    copy_model(gpt2.MODEL, "run", "module/{}".format)
    model = start.find(
        Weights(restore_from="run", model_name="run"), Runtime(backend=backend_name), events.ignore
    )
    with start.loaded(model, events.ignore) as member:
        assert fingerprint(member.read(list(open_checkpoint(gpt2.MODEL)))) == fingerprint(
            open_checkpoint(gpt2.MODEL)
        )


@pytest.mark.parametrize("shards", [1, 2])
def test_transformers_flax_weights_are_read(cli, shards):
    cli("convert", gpt2.MODEL, "hub", "--to=hf")
    Path("hub/model.safetensors").unlink()
    weights, tree = open_checkpoint(gpt2.MODEL), {}
    for name, value in weights.items():
        path = re.sub(
            r"^model/(h(\d))?",
            lambda match: f"transformer/h/{match[2]}" if match[1] else "transformer/",
            name,
        )
        scope, leaf = (path, "") if path.endswith("e") else path.rsplit("/", 1)
        leaf = {"": "embedding", "w": "kernel", "g": "scale", "b": "bias"}[leaf]
        tree[f"{scope}/{leaf}"] = value[0].T if leaf == "kernel" else value
    names = [f"flax_model-0000{n}-of-00002.msgpack" for n in (1, 2)] if shards > 1 else ["flax_model.msgpack"]
    for number, name in enumerate(names):
        part = traverse_util.unflatten_dict(dict(list(tree.items())[number::shards]), sep="/")
        Path("hub", name).write_bytes(serialization.msgpack_serialize(part))
    if shards > 1:
        Path("hub/flax_model.msgpack.index.json").write_text(
            json.dumps({"weight_map": dict(enumerate(names))})
        )
    assert fingerprint(open_checkpoint("hub")) == fingerprint(weights)


@pytest.mark.parametrize("kind", ["tar", "gztar", "xztar", "zip"])
def test_an_archive_stands_for_its_model(cli, kind):
    shutil.copytree(gpt2.MODEL, "packed/checkpoint/run1")
    Path("packed/checkpoint/run1/counter").write_text("41\n")
    archive = shutil.make_archive("run", kind, "packed")
    assert json.loads(cli("inspect", archive, "--json").stdout)["counter"] == 41
    assert "unpacking" not in cli("convert", archive, "out.npz").stderr
    assert fingerprint(open_checkpoint("out.npz")) == fingerprint(open_checkpoint(gpt2.MODEL))
    Path("a.txt").write_text("Once")
    ids = [cli("tokenize", "a.txt", "-", "--model_name", name).stdout for name in (archive, gpt2.MODEL)]
    assert ids[0] == ids[1]
    Path(archive).write_bytes(Path(archive).read_bytes()[:20000])
    assert "is damaged" in cli("inspect", archive, status=2).stderr


def tar_of(path, *members):
    with tarfile.open(path, "w") as archive:
        for name, fields in members:
            member = tarfile.TarInfo(name)
            for field, value in fields.items():
                setattr(member, field, value)
            archive.addfile(member, io.BytesIO(bytes(member.size)))


def test_an_archive_writes_nothing_outside_its_folder(cli, workdir, unpacked):
    outside = workdir / "outside"
    outside.mkdir()
    (outside / "mine").write_text("mine")
    link, hard = (
        {"type": kind, "linkname": str(path)}
        for kind, path in [(tarfile.SYMTYPE, outside), (tarfile.LNKTYPE, outside / "mine")]
    )
    one = {"size": 1}
    tar_of("links.tar", ("link", link), ("link/a", one), ("hard", hard), ("hard", one), (f"{outside}/b", one))
    assert "holds no checkpoint" in cli("inspect", "links.tar", status=2).stderr
    tar_of("up.tar", ("../c", one))
    with zipfile.ZipFile("up.zip", "w") as archive:
        archive.writestr("a\\..\\..\\c", "c")
    for name in ("up.tar", "up.zip"):
        assert "leads out of its folder" in cli("inspect", name, status=2).stderr
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("mine", "mine")]
    assert not any(path.is_symlink() or path.name == "c" for path in unpacked.rglob("*"))


def test_an_archive_past_a_limit_is_refused_before_its_bytes_are_read(cli, monkeypatch, unpacked):
    huge = tarfile.TarInfo("huge")
    huge.size = archives.MAX_BYTES + 1
    Path("huge.tar").write_bytes(huge.tobuf())  # and none of its bytes
    assert "would unpack to at least 137,438,953,473 bytes" in cli("inspect", "huge.tar", status=2).stderr
    monkeypatch.setattr(archives, "ALWAYS_INFLATED_BYTES", 1000)
    with zipfile.ZipFile("zeros.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("zeros", bytes(1 << 20))
    with tarfile.open("header.tgz", "w:gz", pax_headers={"comment": "a" * (1 << 20)}):
        pass
    for name in ("zeros.zip", "header.tgz"):
        assert "the limit for its size" in cli("inspect", name, status=2).stderr
    monkeypatch.setattr(archives, "MAX_FILES", 2)
    tar_of("many.tar", *((name, {}) for name in "abc"))
    assert "limit of 2 files" in cli("inspect", "many.tar", status=2).stderr
    assert not any(path.is_dir() for path in unpacked.iterdir())


TRAIN = ("gpt2", "train", "--model_name=model", "--steps=1")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        *(
            (f"model/{name}", ("inspect", "model"))
            for name in ("model.ckpt.index", "model.ckpt.data-00000-of-00001", "hparams.json")
        ),
        *(
            (name, ("inspect", name))
            for name in ("a.tar", "a.zip", "a.hdf5", "a.safetensors", "a.msgpack", "a.npz")
        ),
        *(
            (name, (*TRAIN, "--dataset", name))
            for name in ("a.txt", "a.npz", "a.bin", "a.parquet", "a.tfrecords", "a.jsonl.gz")
        ),
        ("a.npy", (*TRAIN, "--batches=a.npy")),
        ("model/vocab.bpe", (*TRAIN, "--dataset", gpt2.DATASET)),
        *((name, (*SCORE, "--output_dir=run", "--input_data", name)) for name in ("val.csv", "val.parquet")),
    ],
)
def test_a_git_lfs_pointer_is_named_as_one(cli, name, words):
    shutil.copytree(gpt2.MODEL, "model")
    Path(name).write_text(POINTER)
    assert (
        f"{name}: is a Git LFS pointer, not the file itself; run `git lfs pull`"
        in cli(*words, status=2).stderr
    )


def test_a_pointer_inside_an_orbax_folder_is_named(cli):
    write_checkpoint("a.orbax", {"x": np.ones(2)}, "orbax")
    next(path for path in Path("a.orbax").glob("*/**/*") if path.parent.name == "d").write_text(POINTER)
    assert "git lfs pull" in cli("inspect", "a.orbax", status=2).stderr


def test_a_damaged_v1_checkpoint_is_named_as_one(cli):
    Path("model.ckpt-7").write_bytes(bytes(100) + MAGIC)
    assert "model.ckpt-7: is damaged, or is not a single-file" in cli("inspect", ".", status=2).stderr


def test_a_runs_own_vocabulary_is_kept_and_never_replaced(cli):
    write_checkpoint("old/model-1", open_checkpoint(gpt2.MODEL), "tf1")
    Path("old/sp.model").write_bytes(b"\n\x0e\n\x05<unk>")
    Path("text.txt").write_text("Once upon a time")
    base = ("--model_name", gpt2.MODEL)
    assert "old/sp.model" in cli("convert", "old", "new", "--to=tf1", *base).stderr
    assert "old/sp.model" in cli(*gpt2.TRAIN, "--restore_from=old", "--steps=0").stderr
    for folder in ("new", "checkpoint/run1"):
        assert Path(folder, "sp.model").exists() and not Path(folder, "encoder.json").exists()
    for words in (
        ("sample",),
        ("eval", "--dataset=text.txt"),
        ("train", "--dataset=text.txt", "--run_name=two"),
    ):
        assert "old/sp.model" in cli("gpt2", *words, "--restore_from=old", *base, status=2).stderr
    assert "new/sp.model" in cli("tokenize", "text.txt", "--model_name=new", status=2).stderr


def test_swag_takes_the_gelu_vocabulary_and_casing_of_its_first_weights(cli):
    def prepared(**flags):
        notes = []
        found = prepare(swag.plan(init_checkpoint="mine", **flags).job, None, notes.append)
        return found, " ".join(note.text for note in notes if getattr(note, "warning", False))

    cli("convert", swag.MODEL, "mine", "--to=tf1", "--gelu=tanh")
    pieces = [*Path("mine/vocab.txt").read_text().splitlines()[:-1], "A"]
    Path("mine/vocab.txt").write_text("\n".join(pieces))
    found, warned = prepared(model_name=None)
    assert (found.plan.job.gelu, found.tokenizer.pieces[-1], found.tokenizer.lower_case) == (
        "tanh",
        "A",
        False,
    )
    assert not warned

    found, warned = prepared(gelu="erf")
    assert (found.plan.job.gelu, found.tokenizer.lower_case) == ("erf", True)
    assert "mine/bert_model.ckpt has its own" in warned and "--gelu=erf overrides" in warned

    Path("mine/bert_config.json").unlink()
    shutil.copytree(swag.MODEL, Path("models", swag.MODEL.name))
    with pytest.raises(UserError, match="has another vocabulary"):
        prepared(model_name=None)


# The cases made after public bug reports.


def test_case_lfs_pointers(cli, case):
    case("lfs-pointers")
    for words in (
        ("inspect", "model"),
        ("gpt2", "train", "--model_name=whole", "--dataset=dataset.npz", "--steps=1"),
    ):
        assert re.search("is a Git LFS pointer.*git lfs pull", cli(*words, status=2).stderr)


def test_case_bert_under_module_scope(cli, case):
    case("bert-under-module-scope")
    assert "the scope module/ is taken off" in cli("convert", "out", "new", "--to=hf").stderr
    kinds = [tensor["kind"] for tensor in json.loads(cli("inspect", "out", "--json").stdout)["tensors"]]
    assert (kinds.count("weight"), kinds.count("optimizer state"), len(kinds)) == (25, 50, 76)
    for model in ("out", "new"):
        cli(*SCORE, "--model_name", model, "--input_data=data", f"--output_dir=from-{model}")
    np.testing.assert_array_equal(np.load("from-out/val-probs.npy"), np.load("from-new/val-probs.npy"))


def test_case_own_vocabulary_replaced(cli, case):
    case("own-vocabulary-replaced")
    assert "sp.model" in cli("convert", "checkpoint/run1", "new", "--to=hf", "--model_name=micro").stderr
    assert {path.name for path in Path("new").iterdir()} == {
        "config.json",
        "model.safetensors",
        "sp.model",
        "sp.vocab",
    }


def test_case_unnamed_containers(cli, case):
    case("unnamed-containers")
    assert re.search(r"GPT-2.*\ncounter +2,", cli("inspect", "checkpoint_run1.tar").stdout, re.DOTALL)
    assert all("GPT-2" in cli("inspect", name).stdout for name in ("v1", "v1/model.ckpt"))


def test_case_squad_head_dropped(cli, case):
    case("squad-head-dropped")
    for flags, activation in ((), "gelu_new"), (("--gelu=erf",), "gelu"):
        said = cli("convert", "out", activation, "--to=hf", *flags).stderr
        config = json.loads(Path(activation, "config.json").read_text())
        assert (config["architectures"], config["hidden_act"]) == (["BertForQuestionAnswering"], activation)
        assert ("tanh form (gelu_new) is assumed" in said) == (not flags)
        assert b'"qa_outputs.weight"' in Path(activation, "model.safetensors").read_bytes()


def test_case_bert_without_pooler(cli, case):
    case("bert-without-pooler")
    for words in (("inspect", "bert"), ("convert", "bert", "new", "--to=hf")):
        assert "has no pooler" in cli(*words).stderr


def test_case_hub_flax_weights(cli, case):
    case("hub-flax-weights")
    cli("convert", "gpt2", "new", "--to=tf1")
    expected = np.load("expected.npz")
    np.testing.assert_allclose(
        gpt2_logits(dict(open_checkpoint("new")), expected["tokens"], 3), expected["logits"], atol=1e-5
    )
    cli("convert", "bert", "new2", "--to=hf")
    stored = serialization.msgpack_restore(Path("bert/flax_model.msgpack").read_bytes())
    np.testing.assert_array_equal(
        open_checkpoint("new2")["bert/pooler/dense/kernel"], stored["pooler"]["dense"]["kernel"]
    )


def test_case_keras_layer_norm_names(cli, case):
    case("keras-layer-norm-names")
    cli("convert", "bert", "new", "--to=hf")
    stored = open_checkpoint("bert")["bert/encoder/layer_0/output/layer_normalization_2/gamma"]
    np.testing.assert_array_equal(open_model("new")["bert/encoder/layer_0/output/LayerNorm/gamma"], stored)

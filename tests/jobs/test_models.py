import hashlib
import json
import shutil

import numpy as np
import pytest
from huggingface_hub import constants, try_to_load_from_cache
from safetensors.numpy import load_file

from ferry.weights import conversion, models
from ferry_convert import open_checkpoint
from ferry_core.errors import UserError
from ferry_core.gpt2.hparams import STOCK, Hparams
from support.tensors import fingerprint

TINY = Hparams(n_vocab=512, n_ctx=32, n_embd=32, n_head=2, n_layer=2)
# The files that OpenAI published, which tiktoken also checks by these hashes.
OPENAI_SHA256 = {"encoder.json": "196139668be63f3b", "vocab.bpe": "1ce1664773c50f3e"}


@pytest.fixture(autouse=True)
def own_cache(workdir, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("FERRY_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def tiny(reference):
    return reference / "gpt2/models/tiny"


@pytest.fixture
def snapshot(tiny, tmp_path_factory, monkeypatch):
    """A Hub cache whose only model is `someone/tiny`."""
    cache = tmp_path_factory.mktemp("hub")
    repo, commit = cache / "models--someone--tiny", "0" * 40
    conversion.convert(tiny, repo / "snapshots" / commit, "hf")
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    return repo / "snapshots" / commit


def cached(repo, name):
    path = try_to_load_from_cache(repo, name)
    return (
        path if isinstance(path, str) else pytest.skip(f"{repo} is not in the Hub's cache: run `make setup`")
    )


def hashes(folder):
    return {name: hashlib.sha256((folder / name).read_bytes()).hexdigest()[:16] for name in OPENAI_SHA256}


def test_117M_is_openais_own_folder(cli, workdir, public_data):
    cached("openai-community/gpt2", "model.safetensors")
    assert cli("download", "117M").stdout == "models/117M\n"
    ours, openais = workdir / "models/117M", public_data / "checkpoints/openai_117M"
    for name in ("model.ckpt.index", "checkpoint", "hparams.json"):
        assert (ours / name).read_bytes().strip() == (openais / name).read_bytes().strip()
    assert (ours / "model.ckpt.index").read_bytes() == (openais / "model.ckpt.index").read_bytes()
    assert hashes(ours) == OPENAI_SHA256
    shutil.rmtree(ours)


def test_bert_comes_in_googles_layout():
    stored = load_file(cached("google/bert_uncased_L-2_H-128_A-2", "model.safetensors"))
    folder = models.bert_folder("uncased_L-2_H-128_A-2")
    weights, config = open_checkpoint(folder / "bert_model.ckpt"), models.read_bert_config(folder)
    assert config.weight_shapes().items() <= weights.shapes.items() and len(weights) == len(stored)
    query = stored["bert.encoder.layer.1.attention.self.query.weight"]
    np.testing.assert_array_equal(weights["bert/encoder/layer_1/attention/self/query/kernel"], query.T)
    assert (folder / "vocab.txt").read_text(encoding="utf-8").split("\n")[101] == "[CLS]"


def test_a_vocabulary_is_had_without_weights(workdir):
    cached("openai-community/gpt2", "vocab.json")
    assert hashes(models.gpt2_vocabulary("1558M")) == OPENAI_SHA256
    assert not list(workdir.iterdir())


def test_a_hub_id_is_made_once_by_processes_that_race(snapshot, spawn, tiny, workdir):
    (workdir / "models/someone/.tiny.1.tmp").mkdir(parents=True)  # from a download that was killed
    racers = [spawn("download", "someone/tiny") for _ in range(3)]
    said = [racer.communicate(timeout=120)[1] for racer in racers]
    assert [racer.returncode for racer in racers] == [0, 0, 0], said
    assert "".join(said).count("making") == 1
    assert [path.name for path in (workdir / "models/someone").iterdir()] == ["tiny"]
    assert fingerprint(open_checkpoint("models/someone/tiny")) == fingerprint(open_checkpoint(tiny))


def test_a_failed_download_leaves_no_folder(snapshot, workdir):
    weights = snapshot / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(UserError, match=r"model\.safetensors: is damaged"):
        models.gpt2_folder("someone/tiny")
    assert not list(workdir.iterdir())


def test_a_model_that_is_there_is_kept_and_a_partial_one_is_not_called_done(snapshot, tiny, workdir):
    folder = shutil.copytree(tiny, workdir / "models/117M")
    assert models.download("117M").samefile(folder) and models.read_hparams(folder) == TINY
    (folder / "model.ckpt.data-00000-of-00001").write_bytes(b"half")
    with pytest.raises(UserError, match=r"cut short.*delete models/117M"):
        models.download("117M")


def test_a_tokenizer_saved_as_one_file_is_enough(snapshot, tiny):
    merges = [line.split() for line in (snapshot / "merges.txt").read_text(encoding="utf-8").splitlines()[1:]]
    ids = json.loads((snapshot / "vocab.json").read_bytes())
    (snapshot / "tokenizer.json").write_text(json.dumps({"model": {"vocab": ids, "merges": merges}}))
    (snapshot / "vocab.json").unlink()
    folder = models.gpt2_folder("someone/tiny")
    assert (folder / "vocab.bpe").read_bytes() == (tiny / "vocab.bpe").read_bytes()
    assert json.loads((folder / "encoder.json").read_bytes()) == ids


def test_a_folder_in_the_hubs_layout_serves_as_it_is(snapshot, tiny):
    assert models.gpt2_folder(str(snapshot)) == snapshot
    assert models.read_hparams(snapshot) == TINY
    assert (models.gpt2_vocabulary(snapshot) / "vocab.bpe").read_bytes() == (tiny / "vocab.bpe").read_bytes()


def test_models_comes_before_the_current_folder(tiny, workdir):
    shutil.copytree(tiny, workdir / "mine")
    assert str(models.gpt2_folder("mine")) == "mine"
    shutil.copytree(tiny, workdir / "models/mine")
    assert str(models.gpt2_folder("mine")) == str(models.gpt2_vocabulary("mine")) == "models/mine"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("117m", "did you mean 117M"),
        ("models/tny", "there is no model models/tny"),
        ("../elsewhere", "there is no model"),
        ("", "name is empty"),
        ("345M", "not in the Hub's cache, and the Hub is out of reach"),
    ],
)
def test_a_name_that_cannot_be_had_gets_one_line(snapshot, workdir, name, message):
    with pytest.raises(UserError, match=message):
        models.gpt2_folder(name)
    assert not list(workdir.iterdir())


def test_the_wrong_kind_of_model_is_refused(snapshot):
    with pytest.raises(UserError, match="is a gpt2 model, not bert"):
        models.bert_folder("someone/tiny")


def test_stock_sizes_need_no_download(snapshot):
    assert models.stated_config("774M", "gpt2").config == STOCK["774M"]


def test_hparams_are_read_as_people_save_them(workdir):
    text = '{"n_vocab": 512, "n_ctx": 32.0,\r\n"n_embd": 32, "n_head": 2, "n_layer": 2, "res_dropout": 0}'
    (workdir / "hparams.json").write_text(text, encoding="utf-16")
    assert models.read_hparams(workdir) == TINY


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "no such file"),
        ("{", "not JSON"),
        ('{"n_vocab": 5, "n_ctx": 4, "n_embd": 4, "n_layer": 1}', "lacks n_head"),
        ('{"n_vocab": 5, "n_ctx": 4, "n_embd": 4, "n_head": 3, "n_layer": 1}', "does not divide"),
    ],
)
def test_bad_hparams_are_refused_by_name(workdir, text, cause):
    if text:
        (workdir / "hparams.json").write_text(text)
    with pytest.raises(UserError, match=f"hparams.json.*{cause}"):
        models.read_hparams(workdir)

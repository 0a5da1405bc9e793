import json
import shutil
from pathlib import Path

import pytest
from tensorboard.compat.proto.meta_graph_pb2 import MetaGraphDef

from ferry.runs import buckets
from ferry_cloud.storage.store import Bucket
from ferry_convert import open_checkpoint, write_checkpoint
from ferry_core import events
from ferry_core.errors import UserError
from ferry_tokenize import sources
from ferry_tokenize.options import Mode
from support import gpt2

pytestmark = pytest.mark.servers


@pytest.fixture
def downloads(monkeypatch):
    keys, download = [], Bucket.download
    monkeypatch.setattr(
        Bucket, "download", lambda self, key, path: (keys.append(key), download(self, key, path))
    )
    return keys


def texts(dataset):
    local = buckets.local_dataset(dataset, events.ignore)
    return [Path(source.path).read_text() for source in sources.find([local], Mode())]


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        ("gs://runs/data/a.txt", "a"),
        ("gs://runs/data/", "abcé"),
        ("gs://runs/data/*.txt", "aé"),
        ("gs://runs/data/**/*.txt", "acé"),
        ("gs://runs/data/é #1.txt, gs://runs/data2/d.txt", "éd"),
    ],
)
def test_a_dataset_means_what_it_would_on_disk_and_nothing_else_is_copied(
    bucket, downloads, dataset, expected
):
    objects = {"a.txt": "a", "a.txt.bak": "b", "sub/c.txt": "c", "é #1.txt": "é", ".hidden": "h", "sub/": ""}
    for name, text in objects.items():
        bucket.client.write(f"data/{name}", text.encode())
    bucket.client.write("data2/d.txt", b"d")
    assert "".join(texts(dataset)) == expected
    assert len(downloads) <= len(expected) + ("**" in dataset)


def test_a_dataset_is_copied_once_and_again_when_it_changes(bucket, downloads, workdir):
    bucket.client.write("data/a.txt", b"old")
    bucket.client.write("data/b.txt", b"gone")
    assert texts("gs://runs/data") == texts("gs://runs/data") == ["old", "gone"]
    assert len(downloads) == 2
    bucket.client.write("data/a.txt", b"new")
    bucket.client.delete("data/b.txt")
    assert texts("gs://runs/data") == ["new"]
    assert len(list(workdir.rglob("*.txt"))) == 1


def test_a_dataset_too_large_for_the_disk_is_refused_before_any_of_it_is_copied(
    bucket, downloads, monkeypatch
):
    bucket.client.write("a.txt", b"text")
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=10**7)
    )
    with pytest.raises(UserError, match=r"gs://runs/a.txt: needs 0.27 GB .* 0.01 GB are free.*FERRY_CACHE"):
        texts("gs://runs/a.txt")
    assert not downloads


@pytest.mark.parametrize("name", ["", "/", "/model.ckpt", "/model.ckpt.index", "/checkpoint"])
def test_a_checkpoint_goes_by_any_of_its_names(bucket, cli, name):
    url = bucket.put(gpt2.MODEL, "models/tiny")
    found = json.loads(cli("inspect", url + name, "--json").stdout)
    assert (found["path"], found["heads_from"]) == (f"{url}/model.ckpt", f"{url}/hparams.json")
    assert found["verified"] and not found["problems"]


def test_of_a_folder_only_the_latest_whole_checkpoint_is_copied(bucket, downloads, workdir):
    for step in (1, 2, 3):
        write_checkpoint(workdir / f"run/model.ckpt-{step}.orbax", open_checkpoint(gpt2.MODEL), "orbax")
    (workdir / "run/model.ckpt-3.orbax/_METADATA").unlink()
    url = bucket.put(workdir / "run", "run")
    assert open_checkpoint(buckets.local_checkpoint(url, events.ignore)).path.name == "model.ckpt-2.orbax"
    assert {key.split("/")[1] for key in downloads} == {"model.ckpt-2.orbax"}


def test_an_old_swarm_run_converts_from_a_bucket_without_its_base_models_weights(bucket, cli, downloads):
    run, model = bucket.put(gpt2.RECORDED / "checkpoint/run1", "old"), bucket.put(gpt2.MODEL, "tiny")
    assert f"{run}/model-437.hdf5" in cli("convert", run, "hf", "--to=hf", "--model_name", model).stdout
    old = open_checkpoint(gpt2.RECORDED / "checkpoint/run1")
    assert (open_checkpoint("hf")["model/wte"] == old["model/wte"]).all()
    assert not [key for key in downloads if "ckpt" in key]
    sharded = bucket.put("hf", "hub") + "/model.safetensors"
    assert json.loads(cli("inspect", sharded, "--json").stdout)["heads"] == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["inspect", "gs://runs/absent"], "gs://runs/absent: there is no such checkpoint"),
        (["inspect", "gs://other/run"], "gs://other: there is no such bucket"),
        (["inspect", "gs://runs/a/../b"], "is not of the form gs://BUCKET/PATH"),
        (["inspect", "gs://runs/bad.hdf5"], "gs://runs/bad.hdf5: is damaged"),
        ([*gpt2.TRAIN, "--dataset=gs://runs/absent.npz"], "gs://runs/absent.npz: there is no such file"),
        ([*gpt2.TRAIN, "--run_name=gs://runs"], "is a whole bucket"),
        ([*gpt2.TRAIN, "--run_name=s3://runs/a"], "is not on this machine"),
        (
            [*gpt2.TRAIN, "--run_name=gs://runs/a", "--restore_from=gs://runs/a"],
            "gs://runs/a: holds no checkpoint",
        ),
        (["convert", gpt2.MODEL, "gs://runs/out", "--to=hf"], "is not on this machine"),
    ],
)
def test_a_bad_path_is_named_as_it_was_given_and_leaves_nothing(bucket, cli, words, message):
    bucket.client.write("bad.hdf5", b"not HDF5")
    assert message in cli(*words, status=2).stderr
    assert [entry.key for entry in bucket.client.entries("")] == ["bad.hdf5"]


def test_missing_credentials_are_explained(cli, monkeypatch, workdir):
    monkeypatch.delenv("STORAGE_EMULATOR_HOST", raising=False)
    # Google's library stops at a named file that is absent, and asks no server.
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(workdir / "absent.json"))
    assert "gcloud auth application-default login" in cli("inspect", "gs://runs/a", status=2).stderr


def test_a_conversion_finds_the_graph_and_the_own_vocabulary_in_a_bucket(bucket, cli):
    write_checkpoint("run/model-1", open_checkpoint(gpt2.MODEL), "tf1")
    Path("run/sp.model").write_bytes(b"\n\x0e\n\x05<unk>")
    graph = MetaGraphDef()
    graph.graph_def.node.add(name="x", op="Placeholder").attr["dtype"].type = "DT_FLOAT"
    graph.graph_def.node.add(name="model/h0/mlp/Relu", op="Relu", input=["x"]).attr["T"].type = "DT_FLOAT"
    Path("run/model-1.meta").write_bytes(graph.SerializeToString())
    said = cli("convert", bucket.put("run", "run"), "out", "--to=hf", "--model_name", gpt2.MODEL).stdout
    assert "the activation is relu, from gs://runs/run/model-1.meta" in said
    assert {path.name for path in Path("out").iterdir()} == {"config.json", "model.safetensors", "sp.model"}

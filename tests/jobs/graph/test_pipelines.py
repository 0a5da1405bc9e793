"""A graph's own tf.data pipeline, and what it may not do."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from ferry_cloud.storage import store, streaming
from ferry_core.errors import JobFailed
from support import bucket as buckets
from support.graph_runs import assert_same_run, losses, metrics

pytestmark = pytest.mark.tf1


def test_an_estimators_run_goes_on_from_its_moved_data_and_back_to_its_program(cli, old_run, tf1, workdir):
    old = old_run("estimator")
    words = ("graph", "train", old / "run")
    assert f"try --data=data={old}/data" in cli(*words, "--out=whole", status=2).stderr
    words += (f"--data=data={old}/data",)
    said = cli(*words, "--out=whole", "--steps=10").stderr
    assert "learning rate is 0 at step 9" in said and "see --sloppy" in said
    cli(*words, "--out=parts", "--steps=5")
    cli(*words, "--out=parts", "--steps=10")
    assert_same_run("whole", "parts")

    assert tf1.call("tf1_runs.build", "estimator", str(workdir), "parts", 12) == 12
    cli(*words, "--out=parts", "--steps=13", "--sloppy", "--learning_rate=0.5")
    assert [line["step"] for line in metrics("parts")] == [*range(3, 11), 13]
    assert metrics("parts")[-1]["learning_rate"] == 0.5 and Path("parts/model.ckpt-12.index").exists()


def test_each_shard_gets_its_batch_from_the_hosts_pipeline_until_that_ends(cli, old_run):
    old = old_run("on_two_shards")
    said = cli(
        "graph", "train", old / "run", f"--data=data={old}/data", "--out=piped", "--max_cores=2"
    ).stderr
    assert "The data ends after step 3" in said and "on 2 shards" in said
    x = np.random.RandomState(0).normal(size=(3, 2, 4, 3))
    np.savez("same.npz", x=x, y=x.sum(-1) > 0)
    cli("graph", "train", old / "run", "--batches=same.npz", "--out=fed")
    np.testing.assert_allclose(losses("piped"), losses("fed"), atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "said"),
    [
        ("python", "calls Python"),
        ("python in the step", "calls Python"),
        ("cache", "writes files"),
        ("write", "writes files"),
        ("bucket", "--data=gs://runs=NEW"),
        ("fed names", "--feed=names=VALUE"),
    ],
)
def test_what_may_not_run_is_refused_on_both_back_ends(cli, old_run, backend_name, kind, said):
    shutil.copytree(old_run("with_pipeline", kind), ".", dirs_exist_ok=True)
    assert said in cli("graph", "train", "run", "--out=new", f"--backend={backend_name}", status=2).stderr
    assert not list(Path().glob("touched*")) and not Path("new").exists()


def test_an_address_that_the_graph_computes_never_reaches_tensorflows_clients(cli, old_run):
    said = cli(
        "graph", "train", old_run("with_pipeline", "computed address") / "run", "--out=new", status=2
    ).stderr
    assert "reads unknown://host/train.tfrecord, which is not on this machine" in said


def test_paths_move_when_they_are_read_from_a_file_or_fed(cli, old_run):
    listed, fed = old_run("with_pipeline", "listed"), old_run("with_pipeline", "fed names")
    shutil.copytree(listed / "data", "my data,v2")
    moves = ("--data=data=my data,v2", "--data=/old/disk=my data,v2")
    cli("graph", "train", listed / "run", *moves, "--out=listed")
    cli("graph", "train", fed / "run", f"--feed=names={fed}/data/train.tfrecord", "--out=fed")
    assert len(losses("listed")) == len(losses("fed")) == 6


def test_the_steps_before_a_damaged_record_are_saved(cli, old_run):
    shutil.copytree(old_run("with_pipeline", "listed") / "data", "data")
    records = Path("data/train.tfrecord")
    records.write_bytes(records.read_bytes()[: records.stat().st_size * 3 // 5])
    run = old_run("with_pipeline", "fed names") / "run"
    said = cli("graph", "train", run, f"--feed=names={records}", "--out=new", status=2).stderr
    assert "step 3: saved" in said and "truncated record" in said


@pytest.mark.servers
def test_the_run_its_data_and_the_output_may_be_in_a_bucket(cli, old_run, monkeypatch, workdir):
    old = old_run("with_pipeline", "bucket")
    with buckets.emulated(monkeypatch, workdir) as bucket:
        run, _ = bucket.put(old / "run", "old"), bucket.put(old / "data", "data")
        assert json.loads(cli("inspect", run, "--json").stdout)["graph"]["files"] == [
            "gs://runs/data/train.tfrecord"
        ]
        words = ("graph", "train", run, "--out=gs://runs/new", "--max_to_keep=1")
        assert "saved gs://runs/new/model.ckpt-2" in cli(*words, "--steps=2").stderr
        buckets.new_machine(monkeypatch, workdir / "other")
        cli(*words, "--steps=None")
        assert [name for name in bucket.names("new") if name.endswith(".meta")] == ["model.ckpt-6.meta"]
        copy = bucket.get("new", workdir / "copy")
        cli("graph", "train", old / "run", f"--data=gs://runs={old}", "--out=local")
    assert_same_run(copy, "local")


@pytest.mark.slow
@pytest.mark.servers
def test_a_dataset_that_is_larger_than_the_cache_is_streamed(cli, old_run, monkeypatch, workdir):
    old, download, copies = old_run("word_vectors"), store.Bucket.download, []
    words = ("graph", "train", old / "run", "--steps=6")
    cli(*words, f"--data=data={old}/data", "--out=local")

    def noting(bucket, key, path):
        copies.append((key, any(folder.name.startswith("copy-") for folder in path.parents)))
        download(bucket, key, path)

    def failing(bucket, key, path):
        raise JobFailed(f"{key} is gone")

    with buckets.emulated(monkeypatch, workdir) as bucket:
        words += (f"--data=data={bucket.put(old / 'data', 'data')}",)
        monkeypatch.setenv(streaming.BOUND_VARIABLE, "1e-8")
        monkeypatch.setattr(store.Bucket, "download", noting)
        cli(*words, "--out=streamed")
        monkeypatch.setattr(store.Bucket, "download", failing)
        assert ".txt is gone" in cli(*words, "--out=failed", status=1).stderr
    assert sorted(copies) == [("data/part-0.txt", True), ("data/part-1.txt", True), ("data/vocab.txt", False)]
    assert_same_run("streamed", "local")

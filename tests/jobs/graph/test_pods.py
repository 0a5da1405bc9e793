"""`ferry graph train` on two hosts."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from ferry_convert import open_checkpoint
from support import gpt2, graph_runs, pods
from support.bucket import emulated
from support.graph_runs import assert_same_run, metrics

pytestmark = [pytest.mark.tf1, pytest.mark.servers]


@pytest.mark.slow
def test_two_hosts_resume_a_run_in_a_bucket_and_end_where_one_does(cli, spawn, old_run, monkeypatch, workdir):
    np.savez("batches.npz", **graph_runs.batches())
    with emulated(monkeypatch, workdir) as bucket:
        old, batches = bucket.put(old_run("plain") / "run", "old"), bucket.put("batches.npz", "batches.npz")
        words = ("graph", "train", old, f"--batches={batches}", "--save_every=1", "--max_to_keep=2")
        cli(*words, "--out=gs://runs/r", "--steps=4")
        hosts = pods.start(spawn, *words, "--out=gs://runs/r", "--steps=7", "--fsdp")
        for host in hosts:
            said = host.communicate(timeout=240)[1]
            assert host.returncode == 0 and "4 x cpu on 2 hosts, products in float32" in said, said
            assert ("step 7: saved gs://runs/r/" in said) == (host is hosts[0])
        assert bucket.checkpoints("r") == [6, 7]
        cli(*words, "--out=alone")
        assert_same_run(bucket.get("r", workdir / "copy"), "alone", 1e-5)


@pytest.mark.slow
def test_sigterm_to_the_second_host_makes_the_first_save(spawn, old_run, workdir):
    np.savez("batches.npz", **{name: np.repeat(x, 20_000, 0) for name, x in graph_runs.batches().items()})
    hosts = pods.start(
        spawn, "graph", "train", old_run("plain") / "run", "--batches=batches.npz", "--out=new"
    )
    gpt2.wait_until(lambda: Path("new/metrics.jsonl").exists() and metrics("new"), hosts[0])
    hosts[1].terminate()
    assert [host.wait(120) for host in hosts] == [1, 1]
    assert open_checkpoint("new").path.name == f"model.ckpt-{metrics('new')[-1]['step']}"


@pytest.mark.slow
def test_only_the_first_host_reads_a_pipeline_to_its_end(cli, spawn, old_run, workdir):
    old = old_run("with_pipeline", "plain")
    shutil.copytree(old / "data", "first/data")
    Path("second").mkdir()
    words = ("graph", "train", old / "run")
    hosts = pods.start(spawn, *words, f"--out={workdir}/pod", "--sloppy", folders=["first", "second"])
    for host in hosts:
        said = host.communicate(timeout=400)[1]
        assert host.returncode == 0 and "The data ends after step 6" in said, said
    cli(*words, f"--data=data={old}/data", "--out=alone", "--sloppy")
    assert_same_run("pod", "alone", 1e-5)

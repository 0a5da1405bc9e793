import json
import socket

import numpy as np
import pytest

from ferry_convert import open_checkpoint
from support import gpt2
from support.bucket import new_cache, new_machine

pytestmark = pytest.mark.servers
TRAIN = (*gpt2.TRAIN, "--optimizer=adam", "--batch_size=4", "--save_every=1", "--max_to_keep=2")


def test_a_gpt2_run_goes_on_from_a_new_machine_as_if_never_stopped(bucket, cli, monkeypatch, workdir):
    cli(*TRAIN, "--steps=4", "--run_name=./local")
    model, data = bucket.put(gpt2.MODEL, "tiny"), bucket.put(gpt2.DATASET, "data.npz")
    words = (
        *TRAIN,
        "--model_name",
        model,
        "--restore_from",
        f"{model}/",
        "--dataset",
        data,
        "--run_name=gs://runs/r",
    )
    assert "step 2: saved gs://runs/r/model.ckpt-2.orbax" in cli(*words, "--steps=2").stderr
    new_machine(monkeypatch, workdir / "other")
    said = cli(*words, "--steps=4").stderr
    assert "Resuming from gs://runs/r/model.ckpt-2.orbax" in said and "Changed" not in said
    assert not list((workdir / "other").rglob("model.ckpt*"))  # the first weights were not needed again

    run = bucket.get("r", workdir / "copy")
    assert gpt2.losses(run) == gpt2.losses("local")
    assert bucket.checkpoints("r") == [3, 4]
    assert json.loads((run / "job.json").read_text())["flags"]["dataset"] == data

    sample = ("gpt2", "sample", "--top_k=1", "--length=4", "--nsamples=1", "--checkpoint_step=3")
    assert cli(*sample, "--run_name=gs://runs/r").stdout == cli(*sample, "--run_name=./local").stdout
    scored = cli("gpt2", "eval", "--restore_from=gs://runs/r", "--dataset", data, "--limit=64", "--json")
    assert json.loads(scored.stdout)["checkpoint"] == "gs://runs/r/model.ckpt-4.orbax"


@pytest.mark.tf1
def test_tf1_trains_gpt2_in_a_bucket_too(bucket, cli):
    cli(*TRAIN, "--backend=tf1", "--steps=3", "--run_name=gs://runs/r")
    assert bucket.checkpoints("r") == [2, 3]
    assert json.loads(cli("inspect", "gs://runs/r", "--json").stdout)["position"]["ferry/step"] == 3


@pytest.mark.slow
def test_a_swag_run_is_scored_from_a_new_machine(bucket, cli, monkeypatch, reference, workdir):
    model = bucket.put(reference / "bert/uncased_L-12_H-768_A-12", "bert")
    data = bucket.put(reference / "bert/data.jsonl", "data.jsonl")
    words = ("swag", "run", "--input_data", data, "--output_dir=gs://runs/r", "--max_seq_length=40", "--json")
    training = ("--do_train", "--num_train=8", "--train_batch_size=4", "--num_train_epochs=2")
    first = ("--model_name", model, "--init_checkpoint", f"{model}/bert_model.ckpt")
    trained = json.loads(cli(*words, *training, *first).stdout)
    new_machine(monkeypatch, workdir / "other")
    scored = json.loads(cli(*words, "--predict_val").stdout)
    assert (scored["step"], scored["val_accuracy"]) == (4, trained["val_accuracy"])
    assert scored["files"] == ["gs://runs/r/val-probs.npy"]
    assert {"val-probs.npy", "valaccs.csv", "metrics.jsonl", "vocab.txt"} <= set(bucket.names("r"))


@pytest.mark.slow
def test_each_host_of_a_pod_uploads_its_own_shards(bucket, cli, spawn, workdir):
    cli(*TRAIN, "--steps=1", "--run_name=gs://runs/r")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        pod = {"FERRY_COORDINATOR": f"127.0.0.1:{probe.getsockname()[1]}", "FERRY_NUM_HOSTS": "2"}
    words = (*TRAIN, "--steps=3", "--fsdp", "--run_name=gs://runs/r", "--restore_from=gs://runs/r")
    hosts = [
        spawn(*words, env={**pod, "FERRY_HOST_ID": str(n), "FERRY_CACHE": new_cache(workdir / f"disk{n}")})
        for n in (0, 1)
    ]
    for host in hosts:
        said = host.communicate(timeout=240)[1]
        assert host.returncode == 0, said
        assert ("step 3: saved gs://" in said) == (host is hosts[0]) and "absl" not in said

    assert bucket.checkpoints("r") == [2, 3]
    assert len([name for name in bucket.names("r/model.ckpt-3.orbax/model.wte") if name[0].isdigit()]) == 2
    cli(*TRAIN, "--steps=3", "--run_name=./alone")
    together, alone = open_checkpoint(bucket.get("r", workdir / "copy")), open_checkpoint("alone")
    assert together.keys() == alone.keys()
    for name in alone:
        np.testing.assert_allclose(
            *(gpt2.without_key_bias(name, each[name]) for each in (together, alone)), atol=2e-5
        )

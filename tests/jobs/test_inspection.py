import json
from collections import Counter

import numpy as np
import pytest

from ferry_convert import open_checkpoint, write_checkpoint


@pytest.fixture
def weights(reference):
    return dict(open_checkpoint(reference / "gpt2/models/tiny"))


def test_a_run_is_described_for_people_and_for_programs(cli, reference):
    words = (
        "inspect",
        reference / "bert/output_dir",
        "--model_name",
        reference / "bert/uncased_L-12_H-768_A-12",
    )
    text = cli(*words, "--tensors").stdout
    assert "global_step 20" in text and "bert/pooler/dense/bias/adam_m" in text
    found = json.loads(cli(*words, "--json").stdout)
    assert (found["family"], found["heads"], found["position"]) == ("bert", 2, {"global_step": 20})
    kinds = Counter(tensor["kind"] for tensor in found["tensors"])
    assert kinds == {"weight": 41, "optimizer state": 82, "run position": 1}


def test_missing_and_diverged_weights_fail_the_check_by_name(cli, weights):
    del weights["model/ln_f/b"]
    weights["model/wpe"][3, 3] = np.nan
    write_checkpoint("m.npz", weights, "npz")
    said = cli("inspect", "m.npz", status=1).stderr
    assert "missing: model/ln_f/b" in said and "NaN or infinity in model/wpe" in said


def test_an_index_without_its_data_is_still_described(cli, weights, workdir):
    write_checkpoint("m", weights, "tf1")
    (workdir / "m.data-00000-of-00001").unlink()
    result = cli("inspect", "m", status=1)
    assert "n_layer 2" in result.stdout
    assert len(result.stderr.splitlines()) == 1 and "m.data-00000-of-00001: is missing" in result.stderr
    assert "names and shapes only" in cli("inspect", "m", "--verify=false").stdout


def test_unknown_tensors_are_listed_without_their_control_codes(cli, weights):
    write_checkpoint("m", weights | {"my/\x1b[2Jgate": np.ones(2)}, "tf1")
    assert "my/\\x1b[2Jgate  unknown" in cli("inspect", "m").stdout


@pytest.mark.tf1
def test_a_runs_graph_is_described(cli, old_run):
    run = old_run("estimator") / "run"
    graph = json.loads(cli("inspect", run, "--json").stdout)["graph"]
    assert [(each["feature"], each["shape"]) for each in graph["inputs"]] == [("x", [4, 3]), ("y", [4])]
    assert (graph["train_op"], graph["files"], graph["runnable"]) == (["Adam"], ["data/train.tfrecord"], True)
    assert "beta2 0.99," in cli("inspect", run / "graph.pbtxt").stdout
    assert "--train_op among reset, add, apply" in cli("inspect", old_run("language_model") / "run").stdout
    assert "no: it needs ops" in cli("inspect", old_run("with_pipeline", "python in the step") / "run").stdout


@pytest.mark.parametrize("content", [b"", b"\xff" * 9, b"\x12\x0a\x0a\x08\x0a\x01a\x12\x03Add"])
def test_a_damaged_graph_does_not_hide_its_checkpoint(cli, weights, workdir, content):
    write_checkpoint("m", weights, "tf1")
    assert json.loads(cli("inspect", "m", "--json").stdout)["graph"] is None
    (workdir / "m.meta").write_bytes(content)
    said = cli("inspect", "m").stdout
    assert "n_layer 2" in said and "can ferry run it no: " in said

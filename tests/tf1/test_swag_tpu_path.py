"""No TPU Node exists any more. These tests build its graphs, and run its step through XLA on the CPU."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from ferry.backends import tf1_runtime
from ferry_core.gpt2.hparams import Hparams
from ferry_core.swag.config import BertConfig
from support import swag

pytestmark = pytest.mark.tf1


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tpu_path")


@pytest.fixture(scope="module")
def found(folder):
    tests = Path(__file__).parent.parent
    paths = [tests, *(tf1_runtime.package_folder(name).parent for name in ("ferry_core", "ferry_tf1"))]
    done = subprocess.run(
        [tf1_runtime.ensure(), "-m", "support.swag_on_tf1", folder],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths)), "NO_GCE_CHECK": "True"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout)


def test_the_training_graph_is_replicated_fed_by_each_host_and_summed_across_cores(found):
    graph, weights = found["train"], swag.plan(layers=1).weight_shapes()
    assert graph["replicas"] == 16
    assert len(graph["feeding_hosts"]) == 2
    assert graph["sums"] == len(weights) + 1  # the other is of the loss and norm
    assert {"InfeedDequeueTuple", "OneHot", "BitwiseXor"} <= set(graph["on_tpu"])
    assert not {"UnsortedSegmentSum", "Bitcast", "PyFunc"} & set(graph["on_tpu"])


def test_a_tpu_saves_the_variables_that_the_original_saved(found):
    listing = json.loads((swag.RECORDED / "output_dir_listing.json").read_text())
    assert found["train"]["saved"] == sorted(n for n in listing["checkpoint_variables"] if "layer_1" not in n)


@pytest.mark.parametrize(("name", "cores"), [("predict", 8), ("pod_predict", 16)])
def test_the_prediction_graph_builds_on_one_host_and_on_several(found, name, cores):
    assert found[name]["replicas"] == cores
    assert "OutfeedEnqueueTuple" in found[name]["on_tpu"]
    assert found[name]["saved"] == sorted([*swag.plan(layers=1).weight_shapes(), "global_step"])


def test_building_for_a_tpu_looks_up_and_calls_no_host(found):
    assert found["hosts_asked"] == 0


def test_two_hosts_between_them_feed_each_step_once_across_an_epochs_end(found):
    expected = swag.plan(train_batch_size=8, shuffle=True).batches(4, 6)
    fed = np.hstack([np.reshape(host["rows"], (2, 4)) for host in found["hosts"]])
    np.testing.assert_array_equal(fed, expected)
    assert [host["places"] for host in found["hosts"]] == [[0, 1, 2, 3] * 2, [4, 5, 6, 7] * 2]


def test_the_tpus_step_through_xla_reproduces_the_recorded_run_from_accumulated_halves(found):
    recorded, (losses, norms, rates) = swag.history(), np.transpose(found["xla"]["ring"])
    np.testing.assert_allclose(found["xla"]["losses"], recorded["loss"], atol=swag.LOSS_TOLERANCE)
    np.testing.assert_array_equal(losses, found["xla"]["losses"])
    np.testing.assert_allclose(norms, recorded["true_gradient_norm"], rtol=1e-4)
    np.testing.assert_allclose(rates, recorded["learning_rate"], rtol=1e-5)
    assert found["xla"]["weight_gap"] < swag.WEIGHT_TOLERANCE


def test_cores_that_share_a_shard_clip_it_as_one(found):
    alone, shared = found["shared_shard"]["norms"]
    assert 1 < shared == pytest.approx(swag.history()["true_gradient_norm"][0], rel=1e-5)
    assert alone == pytest.approx(shared, rel=1e-6)
    assert found["shared_shard"]["gap"] < 1e-7


def test_a_name_is_resolved_through_the_cloud_tpu_client(found):
    lookups = found["lookups"]
    node = "projects/my-project/locations/us-central1-b/nodes/my-tpu"
    assert lookups["ready"] == ["grpc://127.0.0.2:8470", node]
    assert lookups["address"] == "grpc://127.0.0.2:8470"
    assert "PREEMPTED" in lookups["preempted"]
    assert "cannot find the TPU my-tpu" in lookups["absent"]


def test_adam_has_no_bias_correction(found):
    assert found["forward"]["first_update"] == pytest.approx(-3.162, abs=1e-3)


def test_bfloat16_rounds_the_logits_a_little(found):
    gap = np.abs(found["forward"]["bfloat16"] - swag.logits("init_default_val")).max()
    assert 1e-4 < gap < 0.1


def test_without_a_getter_the_models_make_the_variables_of_their_checkpoints(found):
    bert = BertConfig(num_hidden_layers=1)
    shapes = {**Hparams(n_layer=1).weight_shapes(), **bert.weight_shapes(), **bert.head_shapes()}
    assert [(name, tuple(shape)) for name, shape in found["own_variables"]] == list(shapes.items())

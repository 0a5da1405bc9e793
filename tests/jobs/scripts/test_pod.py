"""`ferry run` on two hosts."""

import io
import os
import pickle
import re
from pathlib import Path

import pytest

from ferry.runs.recording import read_metrics
from ferry_core import checkpoints, wire
from ferry_core.scripts import Signature
from support import gpt2, pods
from support.bucket import emulated

pytestmark = [pytest.mark.tf1, pytest.mark.servers]

SCRIPT = """
import sys
import numpy as np
import tensorflow as tf

tpu, rows = tf.contrib.tpu, np.random.RandomState(0).randn(64, 200).astype(np.float32)

def input_fn(params):
    return tf.data.Dataset.from_tensor_slices((rows, rows[:, :100])).repeat().batch(params["batch_size"], True)

def model_fn(features, labels, mode, params):
    loss = tf.reduce_mean((tf.layers.dense(features, 100) - labels) ** 2)
    optimizer = tpu.CrossShardOptimizer(tf.train.MomentumOptimizer(0.5, 0.9))
    return tpu.TPUEstimatorSpec(mode, loss=loss, train_op=optimizer.minimize(loss, tf.train.get_global_step()))

config = tpu.RunConfig(model_dir=sys.argv[1], tpu_config=tpu.TPUConfig(10, 2))
estimator = tpu.TPUEstimator(model_fn, config=config, train_batch_size=16, eval_batch_size=16)
estimator.train(input_fn, max_steps=int(sys.argv[2]))
print("score", estimator.evaluate(input_fn, steps=2)["loss"])
"""


def scores(printed):
    return [float(each) for each in re.findall(r"score (\S+)", printed)]


def losses(folder):
    return [line["loss"] for line in read_metrics(Path(folder))]


def test_the_first_host_runs_the_script_and_both_compute_what_one_does(spawn, workdir, monkeypatch):
    (workdir / "train.py").write_text(SCRIPT)
    with emulated(monkeypatch, workdir) as bucket:
        hosts = pods.start(
            spawn, "run", "--max_cores=2", "--fsdp", "--seed=1", "train.py", "gs://runs/r", 5, cores=None
        )
        alone = spawn("run", "--seed=1", "train.py", "alone", 5)
        (printed, said), (other, _), (expected, _) = (
            each.communicate(timeout=400) for each in (*hosts, alone)
        )
        bucket.get("r", workdir / "together")
    assert [host.returncode for host in hosts] == [0, 0] and "2 x cpu on 2 hosts" in said, said
    assert (
        scores(printed) == pytest.approx(scores(expected), rel=1e-5) and scores(printed) and not scores(other)
    )
    assert losses("together") == pytest.approx(losses("alone"), rel=1e-5) and len(losses("alone")) == 5
    assert checkpoints.stored(workdir / "together")[-1].step == 5


@pytest.mark.slow
def test_sigterm_to_every_host_saves(spawn, workdir):
    (workdir / "train.py").write_text(SCRIPT)
    hosts = pods.start(spawn, "run", "train.py", "out", 10**6, cores=None)
    gpt2.wait_until(lambda: losses("out"), hosts[0])
    for host in reversed(hosts):
        host.terminate()
    assert [host.wait(120) for host in hosts] == [1, 0]
    assert checkpoints.stored(Path("out"))[-1].step == len(losses("out"))


def test_a_message_from_another_host_can_name_no_function():
    message = io.BytesIO()
    wire.send(message, ("device", os.getcwd))
    with pytest.raises(pickle.UnpicklingError, match="getcwd"):
        wire.receive(io.BytesIO(message.getvalue()), only=[Signature])

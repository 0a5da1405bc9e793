"""`ferry parity run` holds a session to the program's own whole calls."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from ferry.scripts.device import Device
from ferry_core.scripts import HostStage

pytestmark = [pytest.mark.tf1, pytest.mark.servers]

SCRIPT = """
import numpy as np, tensorflow as tf

rows = np.random.randn(64, 3).astype(np.float32)
x = tf.data.Dataset.from_tensor_slices(rows).batch(4).make_one_shot_iterator().get_next()
x += tf.py_func(lambda: np.float32(np.random.rand()), [], tf.float32)
hidden = tf.nn.dropout(tf.layers.dense(tf.reshape(x, [4, 3]), 5, tf.tanh), rate=0.3)
loss = tf.reduce_mean(hidden ** 2)
kernel = tf.trainable_variables()[0]
tf.summary.scalar("loss", loss), tf.summary.histogram("kernel", kernel)
train, summaries = tf.train.AdamOptimizer(0.1).minimize(loss), tf.summary.merge_all()
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for step in range(16):
        session.run([loss, train, summaries])
        kernel.load(session.run(kernel) / 2)
        tf.train.Saver().save(session, "run/model", step)
    open("finished", "w")
"""


@pytest.fixture
def parity(cli):
    Path("train.py").write_text(SCRIPT)
    return lambda status: json.loads(
        cli("parity", "run", "--json", "--steps=3", "train.py", status=status).stdout
    )


def differing(report):
    return [row for row in report["rows"] if row["status"] == "differs"]


def test_a_session_program_passes_and_ends_without_a_save(parity):
    report = parity(0)
    counted = {row["name"] for row in report["rows"] if row["kind"] == "count"}
    assert report["passed"] and counted == {"IteratorGetNext", "PyFunc"}
    assert re.search("Compared 3 of the calls of Adam", str(report["notes"]))
    assert not Path("finished").exists() and not Path("run").exists()


def test_a_node_that_runs_twice_fails(parity, monkeypatch):
    def plan(self, *args, original=Device.plan):
        made = original(self, *args)
        return replace(made, stages=[made.stages[0], *made.stages]) if made.trains else made

    monkeypatch.setattr(Device, "plan", plan)
    assert differing(parity(1))[0]["kind"] == "count"


def test_a_stale_variable_fails(parity, monkeypatch):
    def plan(self, *args, original=Device.plan):
        made = original(self, *args)
        forgetful = [
            replace(x, written=()) if isinstance(x, HostStage) and self._compiler._histories else x
            for x in made.stages
        ]
        return replace(made, stages=forgetful)

    monkeypatch.setattr(Device, "plan", plan)
    assert differing(parity(1))[0]["step"] == 2


@pytest.mark.slow
def test_a_stale_batch_fails(parity, monkeypatch):
    batches = []

    def run(self, number, inputs, *args, original=Device.run):
        batches.append(inputs)
        return original(self, number, batches[0], *args)

    monkeypatch.setattr(Device, "run", run)
    assert differing(parity(1))[0]["step"] == 2


def test_a_script_that_fails_is_no_verdict(cli):
    Path("train.py").write_text("raise SystemExit(1)")
    assert "ended with status 1" in cli("parity", "run", "train.py", status=2).stderr

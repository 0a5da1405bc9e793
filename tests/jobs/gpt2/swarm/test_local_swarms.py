"""`--workers=N`, with a real process for each member."""

import sys

import numpy as np
import pytest

from ferry import backends
from ferry.backends.cache import cache_folder
from ferry.gpt2 import prepare, presets
from ferry.gpt2.swarm import connect
from ferry.runs.recording import read_metrics
from ferry_convert import open_checkpoint
from ferry_core import events, network
from support import gpt2, swarm

FLAGS = {"optimizer": "adam", "batch_size": 2, "sample_every": 0}
TRAIN = (*gpt2.TRAIN, *(f"--{name}={value}" for name, value in FLAGS.items()))


@pytest.mark.servers
@pytest.mark.tf1
@pytest.mark.slow
def test_three_members_in_lockstep_agree_across_back_ends_and_leave_nothing_running(spawn, workdir):
    flags = ("--workers=3", "--sync_every=2", "--steps=60", "--learning_rate=1e-3", "--outer_momentum=0.5")
    for name in ("tf1", "jax"):
        process = spawn(*TRAIN, *flags, f"--backend={name}", f"--run_name={name}")
        swarm.until(lambda name=name: swarm.status(name)["members"], process)
        started = swarm.descendants(process)
        assert {member["pid"] for member in swarm.status(name)["members"]} - {None} <= set(started)
        assert process.wait(swarm.PATIENCE) == 0, process.stderr.read()
        assert len(started) > 3 and not swarm.living(started)
    tf1, jax = (read_metrics(workdir / "checkpoint" / name) for name in ("tf1", "jax"))
    assert [line["member"] for line in tf1] == ["worker0", "worker1", "worker2"] * 20
    np.testing.assert_allclose(
        [line["loss"] for line in tf1], [line["loss"] for line in jax], rtol=0, atol=1e-4
    )
    assert tf1[-1]["loss"] < tf1[0]["loss"] - 0.5
    first, tf1, jax = map(open_checkpoint, (gpt2.MODEL, "checkpoint/tf1", "checkpoint/jax"))
    for name in gpt2.HPARAMS.weight_shapes():
        ours, theirs = (gpt2.without_key_bias(name, each[name] - first[name]) for each in (tf1, jax))
        assert np.linalg.norm(ours - theirs) < 1e-3 * np.linalg.norm(ours), name


def in_a_coordinator(backend_name, function, plan):
    on_tf1 = backend_name == "tf1"
    with backends.start("tf1") if on_tf1 else connect.ray_driver(True, False, events.ignore) as child:
        extra = () if on_tf1 else (cache_folder,)
        connected = child.create("gpt2.swarm.fleets:connect", plan.job, plan.hparams, *extra)
        return child.call(swarm.in_child(child, function), connected, plan)


@pytest.mark.servers
@pytest.mark.slow
def test_a_killed_a_frozen_and_a_poisoned_member_are_all_replaced(backend_name):
    flags = {"model_name": gpt2.MODEL, "dataset": gpt2.DATASET, "workers": 3, "transfer_dtype": "bfloat16"}
    job = presets.build_job(FLAGS | flags | {"member_timeout": 12, "seed": 7})
    plan, _ = prepare.prepare(job, None, events.ignore)
    found = in_a_coordinator(backend_name, "befall", plan)
    assert any(note.startswith("worker0 is lost") for note in found["notes"])
    assert any(note.startswith("worker2: ") and "will be replaced" in note for note in found["notes"])
    assert found["finite"] == found["at_the_mean"] == [True] * 3
    assert min(found["updates"]) > 0
    losses, before = np.array(found["losses"]), found["steps_before"]
    assert len(losses) > before + 3 and losses[-3:].mean() < losses[:3].mean()
    assert len(set(found["pids"])) >= 5
    swarm.until(lambda: not swarm.living(found["pids"]))


@pytest.mark.servers
@pytest.mark.tf1
def test_a_replaced_member_leaves_no_thread_or_descriptor_behind():
    flags = {"model_name": gpt2.MODEL, "dataset": gpt2.DATASET, "workers": 1, "sync_every": 1, "n_layer": 1}
    plan, _ = prepare.prepare(
        presets.build_job(flags | {"optimizer": "sgd", "sample_every": 0}), None, events.ignore
    )
    before, after = in_a_coordinator("tf1", "replace_often", plan)
    assert (after <= before + 1).all()


def test_without_a_private_network_the_members_open_no_port(backend_name, cli, monkeypatch):
    monkeypatch.setattr(network, "loopback_only", lambda: False)
    monkeypatch.setattr(network, "can_isolate", lambda: False)
    result = cli(*TRAIN, "--workers=2", "--steps=8", f"--backend={backend_name}")
    assert "open no port" in result.stderr and "grpc://" not in result.stderr
    assert len(gpt2.losses("checkpoint/run1")) == 8
    assert "model/wte/Adam" in open_checkpoint("checkpoint/run1")


@pytest.mark.parametrize(
    "flags, words",
    [
        (("--targets=tpeu0",), "is not an address"),
        (("--backend=tf1", "--ray_address=127.0.0.1:1"), "is for JAX"),
        (("--targets=127.0.0.1:1", "--workers=2"), "only one"),
    ],
)
def test_flags_that_name_no_one_swarm_are_refused_before_any_work(cli, workdir, flags, words):
    assert words in cli(*TRAIN, *flags, status=2).stderr
    assert not list(workdir.iterdir())


def test_without_ray_the_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "-m uv pip install 'ray>=" in cli(*TRAIN, "--ray_address=127.0.0.1:1", status=2).stderr

"""Several processes, each with its own devices, train one model."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from ferry.runs.hosts import Host
from ferry_core import checkpoints
from support import gpt2, pods

pytestmark = pytest.mark.servers

TRAIN = (
    *gpt2.TRAIN,
    "--batch_size=8",
    "--dropout=0.1",
    "--learning_rate=1e-3",
    "--val_every=3",
    "--val_batch_count=1",
)
RUN = Path("checkpoint/run1")


@pytest.mark.parametrize("fsdp", [pytest.param(False, marks=pytest.mark.slow), True])
def test_two_hosts_give_one_hosts_losses_and_resume_as_one(cli, spawn, fsdp):
    for host in pods.start(spawn, *TRAIN, "--steps=6", "--sample_every=4", f"--fsdp={fsdp}"):
        said = host.communicate()[1]
        assert host.returncode == 0 and "4 x cpu on 2 hosts" in said, said
    cli(*TRAIN, "--steps=9")
    cli(*TRAIN, "--steps=9", "--run_name=alone")
    np.testing.assert_allclose(gpt2.losses(RUN), gpt2.losses("checkpoint/alone"), rtol=0, atol=1e-5)


@pytest.mark.slow
def test_sigterm_to_one_host_saves_on_all_and_a_dead_host_ends_the_rest(spawn):
    hosts = pods.start(spawn, *TRAIN, "--sample_every=0", env={"FERRY_CACHE": "cache"})
    gpt2.wait_until(lambda: gpt2.losses(RUN), hosts[0])
    hosts[1].terminate()
    assert [host.wait(120) for host in hosts] == [0, 0]
    saved = len(gpt2.losses(RUN))
    assert [each.step for each in checkpoints.stored(RUN)] == [saved]
    assert not list(Path("cache").glob("jax/*"))  # it would serve the first host alone, and can hang the pod

    hosts = pods.start(spawn, *TRAIN, "--sample_every=0", env={"FERRY_HOST_TIMEOUT": "10"})
    gpt2.wait_until(lambda: len(gpt2.losses(RUN)) > saved, hosts[0])
    hosts[1].kill()
    hosts[0].communicate(timeout=120)
    assert hosts[0].returncode != 0


def on_a_pod(spawn, *words):
    """What the first host prints, and says. The other prints nothing."""
    hosts = pods.start(spawn, "gpt2", *words, cores=None)
    (printed, said), (other, _) = (host.communicate(timeout=240) for host in hosts)
    assert [host.returncode for host in hosts] == [0, 0] and "on 2 hosts" in said, said
    assert not other
    return printed, said


def test_two_hosts_sample_what_one_does_from_the_first_hosts_seed(cli, spawn):
    words = ("sample", f"--model_name={gpt2.MODEL}", "--length=12", "--nsamples=3", "--batch_size=3")
    printed, said = on_a_pod(spawn, *words)
    assert printed == cli("gpt2", *words, re.search(r"--seed=\d+", said)[0]).stdout


@pytest.mark.slow
def test_two_hosts_score_what_one_does(cli, spawn):
    words = ("eval", f"--model_name={gpt2.MODEL}", f"--dataset={gpt2.DATASET}", "--limit=150", "--json")
    together, alone = json.loads(on_a_pod(spawn, *words)[0]), json.loads(cli("gpt2", *words).stdout)
    assert together == {**alone, "figures": pytest.approx(alone["figures"], rel=1e-6)}


def test_a_pod_takes_no_prompts_from_a_terminal(cli, monkeypatch):
    monkeypatch.setattr("ferry.runs.hosts.join", lambda *given: Host(0, 2))
    said = cli("gpt2", "sample", f"--model_name={gpt2.MODEL}", "--interactive", status=2).stderr
    assert "every host of a pod" in said

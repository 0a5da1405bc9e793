"""`--ray_address`, on a real cluster of a head and nodes that come and go."""

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from ferry.runs.recording import read_metrics
from ferry_convert import open_checkpoint
from ferry_core import checkpoints
from support import gpt2, swarm

RUN = Path("checkpoint/run1")
HOST = "127.0.0.2"  # Ray would swap 127.0.0.1 for the address of an outer network
ANY_PORTS = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]


class Cluster:
    def __init__(self, folder):
        self._folder, self._nodes = folder, []
        (folder / "token").write_text(secrets.token_hex(32))
        self.settings = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(folder / "token"),
        }
        with socket.create_server((HOST, 0)) as probe:
            self.port = probe.getsockname()[1]
        self.address = f"{HOST}:{self.port}"

    def start(self, *flags):
        command = [
            sys.executable,
            "-u",
            "-m",
            "ray.scripts.scripts",
            "start",
            "--block",
            "--num-cpus=0",
            *ANY_PORTS,
        ]
        log = self._folder / f"node{len(self._nodes)}.log"
        with log.open("w") as file:
            environment = os.environ | self.settings | {"JAX_NUM_CPU_DEVICES": "2"}
            node = subprocess.Popen(
                [*command, f"--node-ip-address={HOST}", *flags],
                env=environment,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        self._nodes.append(node)
        swarm.until(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()
        return node

    def start_head(self):
        self.start("--head", f"--port={self.port}", "--include-dashboard=false", f"--temp-dir={self._folder}")

    def start_member(self):
        return self.start(f"--address={self.address}", '--resources={"ferry_member": 1}')

    def kill(self, node):
        with contextlib.suppress(psutil.NoSuchProcess):
            for pid in [node.pid, *swarm.descendants(node)]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        node.wait()

    def close(self):
        for node in self._nodes:
            if node.returncode is None:
                self.kill(node)


@pytest.fixture
def cluster():
    with (
        tempfile.TemporaryDirectory(
            dir="/tmp", ignore_cleanup_errors=True
        ) as folder,  # sockets need a short path
        contextlib.closing(Cluster(Path(folder))) as made,
    ):
        made.start_head()
        yield made


@pytest.mark.servers
@pytest.mark.slow
def test_a_run_waits_for_nodes_and_outlives_them_and_its_coordinator(cluster, spawn, cli):
    train = (
        *gpt2.TRAIN,
        "--optimizer=adam",
        "--batch_size=2",
        "--sample_every=0",
        f"--ray_address={cluster.address}",
    )
    Path("wrong").write_text("0" * 64)
    mistaken = spawn(*train, env=cluster.settings | {"RAY_AUTH_TOKEN_PATH": "wrong"})
    assert mistaken.wait(swarm.PATIENCE) == 2 and "token is missing or wrong" in mistaken.stderr.read()

    process = spawn(*train, env=cluster.settings)
    swarm.until(lambda: swarm.status()["running"], process)
    assert swarm.states() == []  # the head is no member
    node = cluster.start_member()
    swarm.until(lambda: swarm.status()["cycles"] >= 2, process)
    cluster.kill(node)
    (saved,) = swarm.until(lambda: checkpoints.stored(RUN), process)
    assert (open_checkpoint(saved.path)["model/wte"] != open_checkpoint(gpt2.MODEL)["model/wte"]).any()

    cluster.start_member()
    swarm.until(lambda: "training" in swarm.states(), process)
    swarm.trains_on(process)
    cli("swarm", "control", "run1", "save")
    swarm.until(lambda: len(checkpoints.stored(RUN)) == 2, process)
    working = swarm.descendants(process) + [each["pid"] for each in swarm.status()["members"] if each["pid"]]
    process.kill()
    process.wait()
    swarm.until(lambda: not swarm.living(working))

    step = checkpoints.stored(RUN)[-1].step
    process = spawn(*train, env=cluster.settings)
    swarm.until(lambda: swarm.status()["running"] and swarm.status()["step"] > step, process)
    process.terminate()
    assert process.wait(swarm.PATIENCE) == 0, process.stderr.read()
    last = checkpoints.stored(RUN)[-1]
    assert [line["step"] for line in read_metrics(RUN)] == list(range(1, last.step + 1))
    # Adam began anew with the second node. A save on order may hold steps that were not yet counted.
    assert last.step - saved.step <= open_checkpoint(last.path)["optimizer_step"] < last.step

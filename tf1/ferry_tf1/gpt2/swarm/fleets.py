"""Where TF1 members come from: the user's targets, or this machine."""

from __future__ import annotations

import collections
import contextlib
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any, Iterable, Sequence

from ferry_core import network, options
from ferry_core.errors import UserError
from ferry_core.gpt2.hparams import Hparams
from ferry_core.gpt2.job import Job
from ferry_core.gpt2.swarm.coordinator import ConnectedSwarm
from ferry_core.gpt2.swarm.fleet import MemberLost, Tensors, Workers
from ferry_core.gpt2.swarm_options import Target
from ferry_core.swag.job import Tpu
from ferry_tf1 import saving
from ferry_tf1.gpt2 import cores
from ferry_tf1.gpt2.swarm.remote import Graphs, Remote, knock
from ferry_tf1.swag import master


def connect(job: Job, hparams: Hparams, in_process: bool = False) -> ConnectedSwarm:
    return ConnectedSwarm(
        Local(job, hparams, in_process) if job.swarm.workers else Targets(job, hparams), job.swarm
    )


class _Sessions:
    """See `ferry_core.gpt2.swarm.fleet.Fleet`."""

    backend = "tf1"

    def __init__(self, job: Job, hparams: Hparams) -> None:
        self._job, self._hparams, self._graphs = job, hparams, Graphs()

    def open_checkpoint(self, path: Path) -> Tensors:
        return saving.Bundle(path)

    def write_checkpoint(self, path: Path, names: Sequence[str], parts: Iterable[Tensors]) -> None:
        saving.save(path, parts)


class Targets(_Sessions):
    is_local = False

    def __init__(self, job: Job, hparams: Hparams, tpu_api: Any = None) -> None:
        super().__init__(job, hparams)
        self._names, self._tpu_api = job.swarm.target_names(), tpu_api
        self._connecting: dict[str, threading.Lock] = {}
        self._tenants: dict[str, set[object]] = collections.defaultdict(set)

    def names(self) -> Sequence[str]:
        return self._names

    def name_for(self, text: str) -> str:
        return str(self._job.swarm.target(text))

    def connect(self, name: str) -> Remote:
        target, job = self._job.swarm.target(name), self._job
        address = self._address(target)
        refusal = knock(address)  # a session would wait half a minute for a closed port
        if refusal:
            raise MemberLost(f"no TF 1.15 server answers ({refusal.strerror or refusal})")
        if target.first_core is not None:
            job = options.override(job, skip_cores=target.first_core)
        with self._connecting.setdefault(address, threading.Lock()):
            tenants, tenant = self._tenants[address], object()
            if tenants:  # initializing a TPU wipes it, and `::CORE` lets members share one
                job = options.override(job, init_tpu=False)
            remote = Remote(job, self._hparams, address, self._graphs, lambda: tenants.discard(tenant))
            tenants.add(tenant)
        return remote

    def _address(self, target: Target) -> str:
        """Looked up for each connection, because a TPU that is made again gets a new address."""
        if not target.needs_lookup:
            return target.where
        flags = self._job.swarm
        node = Tpu(
            use_tpu=True, tpu_name=target.where, tpu_zone=flags.tpu_zone, gcp_project=flags.gcp_project
        )
        try:
            return master.resolve(node, self._tpu_api)
        except UserError as error:  # a preempted TPU has no address
            raise MemberLost(str(error)) from None


class Local(_Sessions, Workers):
    """A server for each member, replaced when it is lost. Where others could reach its port, a session here."""

    def __init__(self, job: Job, hparams: Hparams, in_process: bool) -> None:
        self._in_process = in_process or not network.loopback_only()
        _Sessions.__init__(self, job, hparams)
        Workers.__init__(self, job.swarm.workers)
        # TF cannot cancel a call to a dead server. It keeps its thread and sockets until that port answers again.
        self._ports: dict[str, str] = {}

    def connect(self, name: str) -> Remote:
        if self._in_process:
            return Remote(self._job, self._hparams, "", self._graphs, lambda: None)
        script = Path(__file__).with_name("server.py")
        port = self._ports.pop(name, "0")
        command = [sys.executable, "-I", str(script), port, str(cores.cpus_needed(self._job)), "--attached"]
        with contextlib.ExitStack() as stack:
            server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            stack.enter_context(server)
            stack.callback(server.kill)
            target = server.stdout.readline().strip() if server.stdout else ""
            if not target:
                raise MemberLost(f"its server ended with status {server.wait()}")
            self._ports[name] = target.rpartition(":")[2]
            ending = contextlib.ExitStack()
            remote = Remote(self._job, self._hparams, target, self._graphs, ending.close)
            ending.enter_context(stack.pop_all())
        remote.pid = server.pid
        return remote

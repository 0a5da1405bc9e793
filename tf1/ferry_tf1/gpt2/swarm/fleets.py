"""Where TF1 members come from: the user's targets, or this machine."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import socket
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any, Callable, Iterable, Mapping, Sequence
from urllib.parse import urlsplit

import numpy as np
import tensorflow as tf

from ferry_core import network, options
from ferry_core.errors import UserError
from ferry_core.gpt2.hparams import Hparams
from ferry_core.gpt2.job import Job
from ferry_core.gpt2.member import Sampling, trained_names
from ferry_core.gpt2.swarm.connection import in_background
from ferry_core.gpt2.swarm.coordinator import ConnectedSwarm
from ferry_core.gpt2.swarm.fleet import MemberLost, Tensors, Workers
from ferry_core.gpt2.swarm_options import Target
from ferry_core.swag.job import Tpu
from ferry_tf1 import saving
from ferry_tf1.gpt2 import cores
from ferry_tf1.gpt2.graph import Graph
from ferry_tf1.gpt2.member import Member
from ferry_tf1.swag import master

KNOCK_SECONDS = 3


def knock(target: str) -> OSError | None:
    """Why a target's port cannot be reached, if it cannot."""
    try:
        if target:
            address = urlsplit(target)
            socket.create_connection((address.hostname, address.port or 0), KNOCK_SECONDS).close()
    except OSError as error:
        return error
    return None


class Anchor:
    """One weight's share of the swarm's deltas, on the target's host so that the cores keep their memory."""

    def __init__(self, graph: Graph, name: str) -> None:
        copies = [replica.state[name] for replica in graph.replicas]
        with tf.device("/device:CPU:0"):
            anchor = tf.Variable(graph.feeds[name], name=f"anchor/{name}", use_resource=True)
            self.change = _encode(copies[0] - anchor)
            self.encoded = tf.placeholder(tf.uint16, anchor.shape)
            moved = anchor + _decode(self.encoded)
        self.set = [anchor.initializer, *graph.writes[name]]
        self.move = [variable.assign(moved, read_value=False) for variable in (anchor, *copies)]


def _encode(change: tf.Tensor) -> tf.Tensor:
    """By hand, because TF 1.15's cast to bfloat16 truncates."""
    bits = tf.bitcast(change, tf.int32)
    odd = tf.bitwise.bitwise_and(tf.bitwise.right_shift(bits, 16), 1)
    rounded = tf.where_v2(tf.is_nan(change), bits, bits + 0x7FFF + odd)
    return tf.cast(tf.bitwise.right_shift(rounded, 16), tf.uint16)


def _decode(encoded: tf.Tensor) -> tf.Tensor:
    return tf.bitcast(tf.bitwise.left_shift(tf.cast(encoded, tf.int32), 16), tf.float32)


class WholeGraph(Graph):
    """Built in full and then closed. A graph that grew would be locked by any session that froze while it did."""

    def __init__(self, job: Job, hparams: Hparams, devices: Sequence[str | None]) -> None:
        super().__init__(job, hparams, devices)
        self.train_step()
        self.all_finite()
        self.reset_optimizer()
        if job.validation.val_every:
            self.scorer()
        if job.samples.sample_every > 0:
            self.generator(Sampling.in_float32(1.0, job.samples.top_k, job.samples.top_p))
        anchored = trained_names(job, hparams) if job.swarm.transfer_dtype == "bfloat16" else []
        self.anchors = self.part("anchors", lambda: {name: Anchor(self, name) for name in anchored})
        self.graph.finalize()


class Graphs:
    """One graph for each set of cores, however many members use it."""

    def __init__(self) -> None:
        self._graphs: dict[tuple[str | None, ...], WholeGraph] = {}
        self._building = threading.Lock()

    def __call__(self, job: Job, hparams: Hparams, devices: tuple[str | None, ...]) -> WholeGraph:
        with self._building:
            if devices not in self._graphs:
                self._graphs[devices] = WholeGraph(job, hparams, devices)
            return self._graphs[devices]


class Remote(Member):
    """See `ferry_core.gpt2.swarm.fleet.Remote`."""

    graph: WholeGraph
    pid: int | None = None

    def __init__(
        self, job: Job, hparams: Hparams, target: str, graphs: Graphs, release: Callable[[], None]
    ) -> None:
        super().__init__(job, hparams, target, graphs)
        self._release, self._is_closed = release, False

    def run(self, fetches: Any, feeds: Mapping[Any, Any] | None = None) -> Any:
        """TF waits for a dead server to come back, so while a call is out we see whether its port has closed."""
        answer: concurrent.futures.Future[Any] = concurrent.futures.Future()

        def call() -> None:
            try:
                answer.set_result(Member.run(self, fetches, feeds))
            except Exception as error:
                answer.set_exception(error)

        in_background(call)
        while not concurrent.futures.wait([answer], KNOCK_SECONDS).done:
            if self._is_closed or isinstance(knock(self.target), ConnectionRefusedError):
                raise MemberLost("its server has gone")
        return answer.result()

    def write_anchor(self, tensors: Tensors) -> None:
        feeds = {self.graph.feeds[name]: value for name, value in tensors.items()}
        self.run([self.graph.anchors[name].set for name in tensors], feeds)

    def read_deltas(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        return self.run({name: self.graph.anchors[name].change for name in names})

    def write_deltas(self, encoded: Tensors) -> None:
        anchors = {name: self.graph.anchors[name] for name in encoded}
        feeds = {anchor.encoded: encoded[name] for name, anchor in anchors.items()}
        self.run([anchor.move for anchor in anchors.values()], feeds)

    def close(self) -> None:
        self._is_closed = True
        self._release()  # first, since closing a session on a frozen server can take long
        super().close()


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

"""Where JAX members come from: the nodes of a Ray cluster, or actors on this machine.

The process must have the environment that `ferry.gpt2.swarm.connect` gives it.
"""

from __future__ import annotations

import logging
import socket
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ferry_core import allocator
from ferry_core.errors import JobFailed, UserError
from ferry_core.gpt2.hparams import Hparams
from ferry_core.gpt2.job import Job
from ferry_core.gpt2.swarm.coordinator import ConnectedSwarm
from ferry_core.gpt2.swarm.fleet import MemberLost, Workers
from ferry_jax.gpt2.swarm.actor import Actor, Handle
from ferry_jax.gpt2.swarm.storage import Storage

RESOURCE = "ferry_member"
ACCELERATORS = ("GPU", "TPU")
LIST_SECONDS = 1.0


class Local(Storage, Workers):
    """An actor for each member, replaced when it is lost."""

    def __init__(self, job: Job, hparams: Hparams, cache_folder: Callable[[str], Path]) -> None:
        super().__init__(job.swarm.workers)
        self._start = (job, hparams, cache_folder)

    def connect(self, name: str) -> Any:
        return Handle(Actor.remote(), True, *self._start)  # type: ignore[attr-defined]


class Cluster(Storage):
    """A member for each living node that offers `RESOURCE`. `cache_folder` is called on that node."""

    is_local = False

    def __init__(self, job: Job, hparams: Hparams, cache_folder: Callable[[str], Path]) -> None:
        self._start = (job, hparams, cache_folder)
        self._nodes: dict[str, dict[str, Any]] = {}
        self._listed_at = -LIST_SECONDS

    def names(self) -> Sequence[str]:
        if time.monotonic() - self._listed_at >= LIST_SECONDS:
            offering = [
                node for node in ray.nodes() if node["Alive"] and node["Resources"].get(RESOURCE, 0) >= 1
            ]
            self._nodes = {f"{node['NodeManagerAddress']}/{node['NodeID'][:6]}": node for node in offering}
            self._listed_at = time.monotonic()
        return sorted(self._nodes)

    def name_for(self, text: str) -> str:
        if text not in self._nodes:
            hint = (
                f"a node joins by itself, after `ray start --address=... --resources='{{\"{RESOURCE}\": 1}}'`"
            )
            raise UserError(f"no node of the cluster is called {text!r}", hint=hint)
        return text

    def connect(self, name: str) -> Any:
        node = self._nodes.get(name)
        if node is None:
            raise MemberLost("its node has gone")
        # Ray hides from an actor the accelerators that it has not asked for.
        held = {kind: node["Resources"].get(kind, 0) for kind in ACCELERATORS}
        actor = Actor.options(  # type: ignore[attr-defined]
            num_gpus=held.pop("GPU"),
            resources={RESOURCE: 1, **{kind: count for kind, count in held.items() if count}},
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
        ).remote()
        return Handle(actor, False, *self._start)


KNOCK_SECONDS = 10
_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}


def connect(job: Job, hparams: Hparams, cache_folder: Callable[[str], Path]) -> ConnectedSwarm:
    if job.swarm.ray_address:
        allocator.share_one_arena()  # too late once Ray has started its threads
        _join(job.swarm.ray_address)
        return ConnectedSwarm(Cluster(job, hparams, cache_folder), job.swarm)
    try:  # no accelerators are declared, so Ray hands none out and the members share what there is
        ray.init(
            "local",
            num_cpus=0,
            num_gpus=0,
            include_dashboard=False,
            _temp_dir=tempfile.gettempdir(),
            **_QUIET,
        )
    except Exception as error:  # Ray raises a bare one when a busy machine takes over 30 s
        raise JobFailed(f"Ray did not start ({' '.join(str(error).split())})") from None
    return ConnectedSwarm(Local(job, hparams, cache_folder), job.swarm)


def _join(address: str) -> None:
    host, _, port = address.rpartition(":")
    try:  # Ray would try a closed port for many minutes
        socket.create_connection((host.strip("[]"), int(port)), KNOCK_SECONDS).close()
    except OSError as error:
        raise JobFailed(f"{address}: no Ray cluster answers ({error.strerror or error})") from None
    try:
        ray.init(address, **_QUIET)
    except ray.exceptions.AuthenticationError:
        hint = "start it with RAY_AUTH_MODE=token, and name the same token's file in RAY_AUTH_TOKEN_PATH"
        raise UserError("the cluster's token is missing or wrong", address, hint=hint) from None
    except (
        ConnectionError,
        RuntimeError,
    ) as error:  # such as another version of Ray, or no node on this machine
        raise JobFailed(f"{address}: cannot join the cluster ({' '.join(str(error).split())})") from None

"""Choose where a swarm's coordinator runs, and connect it to its members."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import secrets
from collections.abc import Callable, Iterator

from ferry import backends
from ferry.backends.cache import cache_folder
from ferry.backends.child import Child
from ferry_core import events, network
from ferry_core.errors import UserError
from ferry_core.gpt2.hparams import Hparams
from ferry_core.gpt2.job import Job
from ferry_core.gpt2.plan import Plan
from ferry_core.gpt2.swarm.coordinator import ConnectedSwarm, Ending
from ferry_core.installation import install_hint

_RAY = {"RAY_AUTH_MODE": "token", "RAY_USAGE_STATS_ENABLED": "0"}
_LOCAL_RAY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes the node's address loopback
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
    "RAY_EXPERIMENTAL_NOSET_TPU_VISIBLE_CHIPS": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # or the first member would take most of a GPU's memory
}


def is_wanted(backend_name: str, job: Job) -> bool:
    swarm = job.swarm
    return bool(swarm.workers or swarm.ray_address or (backend_name == "tf1" and swarm.targets))


@contextlib.contextmanager
def connect(
    backend_name: str, job: Job, hparams: Hparams, emit: events.Emit
) -> Iterator[Callable[[Plan], Ending]]:
    """Connect to the members, and yield the function that trains a plan on them."""
    _check(backend_name, job)
    swarm = job.swarm
    must_isolate = bool(swarm.workers) and not network.loopback_only()
    in_process = must_isolate and not network.can_isolate()
    if in_process:
        emit(
            events.Note(
                "This system grants no private network, so the members share one process and open no port"
            )
        )
    isolate = must_isolate and not in_process
    backend: backends.Backend
    with contextlib.ExitStack() as stack:
        if backend_name == "tf1":
            cloud = bool(swarm.tpu_zone and swarm.gcp_project)
            backend = stack.enter_context(backends.start("tf1", emit, isolate=isolate, cloud=cloud))
            connected = backend.create("gpt2.swarm.fleets:connect", job, hparams, in_process)
        elif in_process:
            backend = stack.enter_context(backends.start("jax", emit))
            connected = backend.create("gpt2.swarm.in_process:connect", job, hparams)
            stack.callback(connected.close)  # a child ends with all that it holds, and this process does not
        else:
            backend = stack.enter_context(ray_driver(not swarm.ray_address, isolate, emit))
            connected = backend.create("gpt2.swarm.fleets:connect", job, hparams, cache_folder)
        yield lambda plan: backend.run(ConnectedSwarm.train, connected, plan, backend.emitter)


def ray_driver(is_local: bool, isolate: bool, emit: events.Emit) -> Child:
    """A process for the coordinator. A local swarm gets a new token, which never reaches the disk.

    Ray listens on every interface, reads its settings once on import, takes over signals and ends a driver
    whose cluster has gone. A child can have a private network and its own environment.
    """
    if importlib.util.find_spec("ray") is None:
        raise UserError("a swarm on JAX needs Ray", hint=install_hint("swarm"))
    local = _LOCAL_RAY | {"RAY_AUTH_TOKEN": secrets.token_hex(32)} if is_local else {}
    title = "the coordinator, which cannot outlast Ray's head,"
    return Child("jax", title, os.environ | _RAY | local, emit, isolate=isolate)


def _check(backend_name: str, job: Job) -> None:
    swarm = job.swarm
    if backend_name == "tf1" and swarm.ray_address:
        raise UserError(
            "--ray_address is for JAX", hint="add --backend=jax, or name TF1 servers with --targets"
        )
    if backend_name == "tf1" and swarm.workers and swarm.targets:
        raise UserError("--workers and --targets name two different swarms; give only one")
    if backend_name == "jax" and job.placement.pod:
        raise UserError("--pod trains one model on many hosts, and a swarm many models; give only one")

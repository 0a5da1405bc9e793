"""Choose where a swarm's coordinator runs, and connect it to its members."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from ferry import backends
from ferry.gpt2.swarm import driver
from ferry_core import events, network
from ferry_core.errors import UserError
from ferry_core.gpt2.hparams import Hparams
from ferry_core.gpt2.job import Job
from ferry_core.gpt2.plan import Plan
from ferry_core.gpt2.swarm.coordinator import Ending, Muster


def is_wanted(backend_name: str, job: Job) -> bool:
    swarm = job.swarm
    return bool(swarm.workers or swarm.ray_address or (backend_name == "tf1" and swarm.targets))


@contextlib.contextmanager
def muster(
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
    if backend_name == "jax" and not in_process:
        driver.require_ray()
        with driver.start(job, hparams) as started:
            yield lambda plan: started.train(plan, emit)
        return
    isolate, cloud = must_isolate and not in_process, bool(swarm.tpu_zone and swarm.gcp_project)
    with (
        backends.start(backend_name, emit, isolate=isolate, cloud=cloud) as backend,
        contextlib.ExitStack() as stack,
    ):
        if backend_name == "tf1":
            mustered = backend.create("gpt2.swarm.fleets:muster", job, hparams, in_process)
        else:
            mustered = backend.create("gpt2.swarm.in_process:muster", job, hparams)
            # A TF1 child ends with all that it holds, and this process does not.
            stack.callback(mustered.close)
        yield lambda plan: backend.run(Muster.train, mustered, plan, backend.emitter)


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

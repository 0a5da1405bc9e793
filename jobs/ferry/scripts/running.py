"""`ferry run`, on one host or on each of a pod's."""

from __future__ import annotations

from ferry.runs import hosts
from ferry.scripts import pod
from ferry.scripts.options import Job
from ferry.scripts.server import Server, name_of
from ferry_core import events, options


def run_script(job: Job, emit: events.Emit) -> int:
    """Returns the script's exit status."""
    name_of(job.program)  # refuses a missing script before the hosts wait for one another
    if job.backend == "tf1" and (idle := options.changed(job.devices)):
        emit(events.Note("Without effect on tf1: " + " ".join(f"--{name}" for name in idle)))
    host = hosts.join(job.backend or "jax", job.devices.placement, job.devices.max_cores)
    kind = Server if host.count == 1 else pod.Leader if host.is_first else pod.Follower
    with kind(job, emit) as server:
        return server.run()

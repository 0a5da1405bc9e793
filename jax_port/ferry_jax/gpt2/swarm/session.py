"""Start Ray on this machine, or join a cluster. The process must have `ferry.gpt2.swarm.driver`'s environment."""

from __future__ import annotations

import logging
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray

from ferry_core.errors import JobFailed, UserError
from ferry_core.gpt2.hparams import Hparams
from ferry_core.gpt2.job import Job
from ferry_core.gpt2.swarm.coordinator import Muster
from ferry_jax.gpt2.swarm import fleets

KNOCK_SECONDS = 10
_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}


def muster(job: Job, hparams: Hparams, scratch: Path, cache_folder: Callable[[str], Path]) -> Muster:
    if job.swarm.ray_address:
        _join(job.swarm.ray_address)
        return Muster(fleets.Cluster(job, hparams, cache_folder), job.swarm)
    try:  # no accelerators are declared, so Ray hands none out and the members share what there is
        ray.init("local", num_cpus=0, num_gpus=0, include_dashboard=False, _temp_dir=str(scratch), **_QUIET)
    except Exception as error:  # Ray raises a bare one when a busy machine takes over 30 s
        raise JobFailed(f"Ray did not start ({' '.join(str(error).split())})") from None
    return Muster(fleets.Local(job, hparams, cache_folder), job.swarm)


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

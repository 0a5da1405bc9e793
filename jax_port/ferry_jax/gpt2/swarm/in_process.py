"""A local swarm without Ray, for a system on which Ray's ports could not be kept private."""

from __future__ import annotations

from typing import Any

from ferry_core.gpt2.hparams import Hparams
from ferry_core.gpt2.job import Job
from ferry_core.gpt2.swarm.coordinator import ConnectedSwarm
from ferry_core.gpt2.swarm.fleet import Hosted, Workers
from ferry_jax import devices
from ferry_jax.gpt2.member import Member
from ferry_jax.gpt2.swarm.storage import Storage


class InProcess(Storage, Workers):
    def __init__(self, job: Job, hparams: Hparams) -> None:
        super().__init__(job.swarm.workers)
        self._job, self._hparams = job, hparams
        # Once, before the members' threads race to.
        devices.choose(job.cores.max_cores, job.placement.platform)

    def connect(self, name: str) -> Any:
        return Hosted(Member(self._job, self._hparams))


def connect(job: Job, hparams: Hparams) -> ConnectedSwarm:
    return ConnectedSwarm(InProcess(job, hparams), job.swarm)

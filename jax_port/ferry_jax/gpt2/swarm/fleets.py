"""Where JAX members come from: the nodes of a Ray cluster, or actors on this machine."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ferry_core.errors import UserError
from ferry_core.gpt2.hparams import Hparams
from ferry_core.gpt2.job import Job
from ferry_core.gpt2.swarm.fleet import Lost, Workers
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
            raise Lost("its node has gone")
        # Ray hides from an actor the accelerators that it has not asked for.
        held = {kind: node["Resources"].get(kind, 0) for kind in ACCELERATORS}
        actor = Actor.options(  # type: ignore[attr-defined]
            num_gpus=held.pop("GPU"),
            resources={RESOURCE: 1, **{kind: count for kind, count in held.items() if count}},
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
        ).remote()
        return Handle(actor, False, *self._start)

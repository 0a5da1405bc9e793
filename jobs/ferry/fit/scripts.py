"""A script's step: the script runs as under `ferry parity run`, up to its first training call."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ferry.fit import graphs
from ferry.fit.options import ScriptJob
from ferry.graph.options import TrainingDevices
from ferry.scripts.device import Device
from ferry.scripts.options import Job
from ferry.scripts.stores import JaxStore, Store
from ferry.scripts.watching import Enough, Watcher
from ferry_convert.checkpoint import Tensors
from ferry_core import events
from ferry_core.accelerators import Accelerator, Memory
from ferry_core.errors import UserError
from ferry_graph import Computation
from ferry_graph.analysis import calls
from ferry_graph.runner import Result


def measure(accelerator: Accelerator, job: ScriptJob) -> Memory:
    """This runs in the compiler's process."""
    with _Watcher(Job(program=job.program, devices=TrainingDevices(max_cores=1)), events.ignore) as watcher:
        watcher.watch(1)
    if not watcher.found:
        raise UserError("has no training call that JAX would run", watcher.name)
    step, batch, variables = watcher.found[0]
    return graphs.measure(accelerator, step, variables, [dict(batch)], job.devices, atomic=True)


class _Watcher(Watcher):
    def __init__(self, job: Job, emit: events.Emit) -> None:
        super().__init__(job, emit)
        self.found: list[tuple[Computation, Tensors, Mapping[str, Any]]] = []

    def _device(self, backend: str, host_seed: int, store: Store, seed: int) -> Device:
        return super()._device(backend, host_seed, _Store(self._jax_devices, self.found), seed)


class _Store(JaxStore):
    def __init__(self, devices: Sequence[Any], found: list[Any]) -> None:
        super().__init__(devices, "highest")
        self._found = found

    def execute(
        self, computation: Computation, batch: Tensors, fixed: Tensors, seed: int, number: int
    ) -> Result:
        if not calls.trains(computation.graph, computation.nodes):
            return super().execute(computation, batch, fixed, seed, number)
        variables = {name: self._session.variables[name] for name in computation.variables}
        self._found.append((dataclasses.replace(computation, constants=fixed), batch, variables))
        raise Enough

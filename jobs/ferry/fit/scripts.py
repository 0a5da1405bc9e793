"""A script's step: the script runs as under `ferry parity run`, up to its first training call.

An Estimator's step is planned before that. If its graph states every shape, no weight is made and no data is read.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ferry.fit import graphs
from ferry.fit.options import ScriptJob
from ferry.graph.options import TrainingDevices
from ferry.scripts.device import Device
from ferry.scripts.options import Job
from ferry.scripts.stores import Begun, JaxStore, Store
from ferry.scripts.watching import Enough, Watcher
from ferry_convert.checkpoint import Tensors
from ferry_core import events
from ferry_core.accelerators import Accelerator, Memory
from ferry_core.errors import UserError
from ferry_core.scripts import DeviceStage
from ferry_graph import Computation
from ferry_graph.analysis import calls
from ferry_graph.staging import stages


def measure(accelerator: Accelerator, job: ScriptJob) -> Memory:
    """This runs in the compiler's process."""
    with _Watcher(Job(program=job.program, devices=TrainingDevices(max_cores=1)), events.ignore) as watcher:
        watcher.watch(1)
    if not watcher.found:
        raise UserError("has no training call that JAX would run", watcher.name)
    step, batch, variables = watcher.found[0]
    return graphs.measure(accelerator, step, variables, [dict(batch)], job.devices, atomic=True)


class _Watcher(Watcher):
    needs_only_shapes = True

    def __init__(self, job: Job, emit: events.Emit) -> None:
        super().__init__(job, emit)
        self.found: list[tuple[Computation, Tensors, Mapping[str, Any]]] = []

    def device(self, session: int, method: str, *args: Any) -> Any:
        result = super().device(session, method, *args)
        planned = result.stages if method == "plan" and result.trains and not result.loops else ()
        numbers = [stage.number for stage in planned if isinstance(stage, DeviceStage)]
        for step in (self.devices[session].planner.parts[number].computation for number in numbers):
            variables = {name: step.graph.variables[name] for name in step.variables}
            if calls.trains(step.graph, step.nodes) and _states_every_shape(step):
                self.found.append((step, graphs.blank_batch(step), variables))
                raise Enough
        return result

    def _device(self, backend: str, host_seed: int, store: Store, seed: int) -> Device:
        return super()._device(backend, host_seed, _Store(self._jax_devices, self.found), seed)


def _states_every_shape(step: Computation) -> bool:
    """And has no input whose value decides what is compiled."""
    shapes = [x.shape for x in step.inputs] + [step.graph.variables[name].shape for name in step.variables]
    has_switch = any(each.dtype == bool and each.shape == () for each in step.inputs)
    is_stated = all(shape is not None and None not in shape for shape in shapes)
    return is_stated and not has_switch and not stages.deciding_shapes(step)


class _Store(JaxStore):
    def __init__(self, devices: Sequence[Any], found: list[Any]) -> None:
        super().__init__(devices, "highest")
        self._found = found

    def execute(
        self, computation: Computation, batch: Tensors, fixed: Tensors, seed: int, number: int
    ) -> Begun:
        if not calls.trains(computation.graph, computation.nodes):
            return super().execute(computation, batch, fixed, seed, number)
        variables = {name: self._session.variables[name] for name in computation.variables}
        self._found.append((dataclasses.replace(computation, constants=fixed), batch, variables))
        raise Enough

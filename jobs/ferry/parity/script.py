"""`ferry parity run`: a script runs up to its first training step, and that step is compared as a saved graph's is."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ferry.graph.options import TrainingDevices
from ferry.parity.graph import compare_step
from ferry.parity.options import DEFAULT_STEPS, ScriptSteps
from ferry.scripts.options import Job
from ferry.scripts.running import Server
from ferry_convert.checkpoint import Tensors
from ferry_core import events, files, options
from ferry_core.errors import UserError
from ferry_graph import Step
from ferry_graph.analysis.optimizers import find_optimizers
from ferry_graph.runner import Batch
from ferry_parity import report as reports
from ferry_parity.comparison import Result


def check_script(job: ScriptSteps, report: Path, emit: events.Emit) -> Result | int:
    """The result or, if the script failed before it trained, its exit status."""
    files.check_writable(report)
    devices = TrainingDevices(job.devices.max_cores, job.devices.platform, "highest")
    try:
        with _Taking(Job(program=job.program, devices=devices), emit) as server:
            status = server.run(job.length.steps or DEFAULT_STEPS)
    except _Taken as taken:
        step, state, batches, first = taken.step, taken.state, taken.batches, taken.first
    else:
        if status:
            return status
        hint = "give it the flags with which it trains"
        raise UserError(
            "ended without a training step, so there is nothing to compare", server.name, hint=hint
        )
    origin = f"the script's own, at step {first:,}"
    result = compare_step(step, state, origin, batches, first, job.program.seed, job.devices, emit)
    flags = {name.rstrip("_"): value for name, value in options.changed(job).items() if name != "script"}
    reports.write(
        report, result, shlex.join(["ferry", "parity", "run", *options.to_words(flags), *job.program.script])
    )
    return result


@dataclass
class _Taken(Exception):
    """Ends the script."""

    step: Step
    state: Tensors
    batches: Sequence[Batch]
    first: int


class _Taking(Server):
    def claim(self, session: int, model_dir: str) -> None:
        """Nothing is written there, so the run may be training meanwhile."""

    def compare(
        self, session: int, part: int, batches: Sequence[Batch], first: int, rate: str | None
    ) -> None:
        device = self.devices[session]
        step = device.parts[part].step
        step = replace(step, optimizers=find_optimizers(step.graph, step.nodes), learning_rate=rate)
        raise _Taken(step, {name: device.arrived[name] for name in step.variables}, batches, first)

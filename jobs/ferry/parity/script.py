"""`ferry parity run`: each of a script's first calls runs as under `ferry run`, and then whole on TF 1.15."""

from __future__ import annotations

import itertools
import shlex
from pathlib import Path
from typing import Any

from ferry.graph.options import TrainingDevices
from ferry.parity.graph import compare_step
from ferry.parity.options import DEFAULT_STEPS, ScriptSteps
from ferry.scripts.options import Job
from ferry.scripts.watching import Enough, Sample, Sampling, Watcher
from ferry_convert.checkpoint import Tensors
from ferry_core import events, files, options
from ferry_core.errors import UserError
from ferry_parity import report as reports
from ferry_parity.calls import CallCheck, Outcome, Series
from ferry_parity.comparison import Result


def check_script(job: ScriptSteps, report: Path, emit: events.Emit) -> Result:
    files.check_writable(report)
    with _Judge(job, emit) as judge:
        judge.watch(job.length.steps or DEFAULT_STEPS)
    result = judge.result()
    flags = {name.rstrip("_"): value for name, value in options.changed(job).items() if name != "script"}
    words = options.to_words(flags | {"seed": judge.settings.seed})
    reports.write(report, result, shlex.join(["ferry", "parity", "run", *words, *job.program.script]))
    return result


class _Judge(Watcher):
    def __init__(self, job: ScriptSteps, emit: events.Emit) -> None:
        devices = TrainingDevices(job.devices.max_cores, job.devices.platform, "highest")
        super().__init__(Job(program=job.program, devices=devices), emit)
        self._asked, self._series, self._calls = job, Series(), itertools.count(1)
        self._pending: tuple[str, CallCheck, Sample | None] | None = None
        self._search: Result | None = None  # of the call that differs
        self._has_compared_training = False

    def compare(
        self, session: int, label: str, before: Tensors, theirs: Any, ours: Any, terms: int, loss: str | None
    ) -> int | None:
        """Returns the nudge with which the reference must run again, if any."""
        device, number = self.devices[session], next(self._calls)
        assert isinstance(device, Sampling)
        trainable = [name for name, each in device.planner.graph.variables.items() if each.trainable]
        outcomes = Outcome(*theirs), Outcome(*ours)
        check = CallCheck(number, before, *outcomes, terms=terms, trainable=trainable, loss=loss)
        self._pending = label, check, device.take_last(before, number)
        return self._next_draw()

    def add_twin(self, twin: Any) -> int | None:
        assert self._pending
        self._pending[1].add_twin(twin and Outcome(*twin))
        return self._next_draw()

    def _next_draw(self) -> int | None:
        assert self._pending
        label, check, sample = self._pending
        if (draw := check.next_draw()) is not None:
            return draw
        search = self._node_by_node(sample) if sample and not check.passed else None
        if search:
            check.allow_for(search.rows)
        self._series.add(label, check)
        if sample and self.training and sample.computation is self.training.computation:
            self._has_compared_training = True
        if not check.passed:
            self._search, self.training = search, None
            raise Enough
        return None

    def cannot_compare(self, label: str, message: str) -> None:
        cause = " ".join(message.split())[:300]
        raise UserError(f"has a call of {label} that TF 1.15 cannot run whole ({cause})", self.name)

    def result(self) -> Result:
        search = self._node_by_node(self.training) if self.training else self._search
        if search and self.training and not self._has_compared_training:  # a TPU's step, or cuDNN's
            return search
        result = self._series.result(search)
        if search:
            result.reference.about |= search.reference.about
            result.candidate.about |= search.candidate.about
        return result

    def _node_by_node(self, sample: Sample) -> Result:
        sample = sample.with_sizes_fixed()
        step, origin = sample.with_loss(self.loss), "the script's own"
        seed, devices = self.settings.seed, self._asked.devices
        return compare_step(
            step, sample.variables, origin, sample.batches, sample.number, seed, devices, self._emit
        )

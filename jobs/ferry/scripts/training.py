"""An Estimator's `model_dir`: the settings that it remembers, and the log of a call of `train`."""

from __future__ import annotations

import math
import time
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from ferry.runs.recording import Recorder
from ferry_core import events, files, options, textfiles
from ferry_core.errors import UserError
from ferry_core.training import Metrics, StepReporter

SETTINGS_FILE, SETTINGS_FORMAT = "ferry-run.json", 1


@dataclass(frozen=True)
class Settings:
    """Those that change the arithmetic. They are not in `job.json`, since the folder stays the script's own."""

    backend: str
    seed: int
    shards: int | None
    precision: str
    trial: int = 0  # how many other folders the script had trained in before it came to this one

    def resuming(self, path: Path, given: dict[str, Any], emit: events.Emit) -> Settings:
        """With what the file at `path` holds, but for the flags that are `given`."""
        if not path.exists():
            return self
        stored = textfiles.read_json(path)
        kinds = {"backend": str, "seed": int, "shards": int | None, "precision": str, "trial": int}
        if not isinstance(stored, dict) or stored.get("format") != SETTINGS_FORMAT:
            raise UserError(
                "is damaged, or from a newer ferry", path, hint="delete it to go on with the flags given"
            )
        stored = {each.name: stored[each.name] for each in fields(self) if each.name in stored}
        if wrong := [name for name, value in stored.items() if not isinstance(value, kinds[name])]:
            raise UserError(f"has {stored[wrong[0]]!r} for {wrong[0]}", path, hint="correct it there")
        kept = {name: x for name, x in stored.items() if name not in given and x != getattr(self, name)}
        if flags := options.to_words({name: x for name, x in kept.items() if name != "trial"}):
            emit(events.Note(f"Kept from the run: {' '.join(flags)}"))
        if changes := [
            f"--{name} {x} -> {given[name]}" for name, x in stored.items() if given.get(name, x) != x
        ]:
            emit(events.Note(f"Changed since the run's last command: {', '.join(changes)}"))
        return replace(self, **kept)

    def write(self, path: Path) -> None:
        files.write_json(path, {"format": SETTINGS_FORMAT, **asdict(self)})


class Training:
    """One call of `train`: its lines in `metrics.jsonl`, and its speed."""

    def __init__(self, folder: Path, start: int, emit: events.Emit) -> None:
        self._emit, self._recorder = emit, Recorder(folder, start, emit, board=False)
        self._reporter: StepReporter | None = None
        self._times: list[float] = []  # when the first step ended, and the latest
        self._count, self._waited, self._step = 0, 0.0, start  # after the first step, which compiles
        self.must_stop = False

    @property
    def has_begun(self) -> bool:
        return bool(self._times)

    def report(self, step: int, last_step: int | None, loss: float, rate: float, waited: float) -> None:
        if self._times:
            self._count, self._waited = self._count + 1, self._waited + waited
        self._times[1:] = [time.monotonic()]
        self._reporter = self._reporter or StepReporter(self._recorder.emit, last_step)
        # A program that accumulates gradients may count only some of its runs. A loss that diverged is its to answer.
        if step != self._step and math.isfinite(loss):
            self._reporter.report(step, Metrics(loss, rate))
        self._step = step

    def close(self) -> None:
        self._recorder.close()
        if self._count:
            seconds = self._times[1] - self._times[0]
            waited = (
                f", {self._waited / seconds:.1%} of it waiting for input"
                if math.isfinite(self._waited)
                else ""
            )
            self._emit(events.Note(f"After the first, a step took {seconds / self._count:.4g} s{waited}"))

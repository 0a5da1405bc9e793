"""`ferry run`, top to bottom: start the script on TF 1.15, and answer its calls until it ends."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ferry import backends
from ferry.backends import packages
from ferry.graph import runners
from ferry.runs import buckets, folders, hosts
from ferry.runs.recording import METRICS_FILE, Recorder
from ferry.scripts.device import Device
from ferry.scripts.options import Job, Script
from ferry_cloud.storage.overlay import Overlay
from ferry_convert.checkpoint import Tensors
from ferry_core import events, files, options, stopping, textfiles
from ferry_core.errors import JobFailed, UserError
from ferry_core.hardware import precision_for
from ferry_core.scripts import Program, Setup
from ferry_graph import Step

SETTINGS_FILE, SETTINGS_FORMAT = "ferry-run.json", 1
_DOING = {"train": "Training", "eval": "Evaluating", "infer": "Predicting"}


def run_script(job: Job, emit: events.Emit) -> int:
    """Returns the script's exit status."""
    emit(events.Note(f"--backend={job.backend}"))
    if job.backend == "tf1" and (idle := options.changed(job.devices)):
        emit(events.Note("Without effect on tf1: " + " ".join(f"--{name}" for name in idle)))
    with _server_for(job)(job, emit) as server:
        status = server.run()
    if status == 0 and not server.has_run:
        emit(events.Note("The script ran no Estimator, so all of it ran on TF 1.15's CPU", warning=True))
    return status


def _server_for(job: Job) -> type[Server]:
    _name(job.program)  # refuses a missing script before the hosts wait for one another
    host = hosts.join(job.backend, job.devices.placement, job.devices.max_cores)
    if host.count == 1:
        return Server
    from ferry.scripts import pod

    return pod.Leader if host.is_first else pod.Follower


class Server(contextlib.ExitStack):
    """The script's process calls the public methods but `run`. Each of its sessions has a number."""

    def __init__(self, job: Job, emit: events.Emit) -> None:
        super().__init__()
        self._job, self._emit = job, emit
        self.name = _name(job.program)
        self.devices: dict[int, Device] = {}
        self._stacks: dict[int, contextlib.ExitStack] = {}
        self._numbers = itertools.count()
        self._said: set[str] = set()
        self._training: _Training | None = None
        self._jax_devices: Sequence[Any] = ()
        self._buckets: Overlay | None = None
        self.has_run = False

    def run(self, compared_steps: int = 0) -> int:
        job, script = self._job, self._job.program
        layer = packages.ensure(script.with_, self._emit)
        setup = Setup(
            script.script, job.backend, script.shards, job.steps, script.seed, layer, compared_steps
        )
        self.enter_context(stopping.on_stop(self._stop))
        if job.backend == "jax":
            self._choose_devices()
        # Parity's standard output is its result.
        with backends.tf1_child(self._emit, stdout=2 if compared_steps else 1) as child:
            return child.serve(self, child.find("scripts.main:run"), setup)

    def _choose_devices(self) -> None:
        ours, asked = self.enter_context(backends.start("jax", self._emit)), self._job.devices
        self.enter_context(ours.find("devices:explaining_exhaustion")())
        self._jax_devices = ours.find("devices:choose")(asked.max_cores, asked.platform)

    def _stop(self) -> None:
        if self._training is None or self._training.step is None:
            raise JobFailed("stopped; the same command goes on from the last save")
        self._training.must_stop = True

    def note(self, text: str, warning: bool = False) -> None:
        if text not in self._said:
            self._said.add(text)
            self._emit(events.Note(text, warning))

    def refuse(self, cause: str, hint: str | None = None) -> None:
        raise UserError(cause, self.name, hint=hint)

    def open(self, program: Program, is_split: bool) -> tuple[int, str | None]:
        """The session's number, and the tensor of its learning rate."""
        number, self.has_run = next(self._numbers), True
        stack = self._stacks[number] = self.enter_context(contextlib.ExitStack())

        def start(step: Step, values: Tensors) -> runners.Runner:
            seed = self._job.program.seed
            runner: runners.Runner
            if self._job.backend == "jax":
                precision = precision_for(self._job.devices.precision)
                runner = runners.JaxRunner(step, values, seed, self._jax_devices, precision)
            else:
                runner = runners.Tf1Runner(
                    stack.enter_context(runners.sealed_tf1(self._emit)), step, values, seed
                )
            shards = f", as {step.graph.shards} shards" * (step.graph.shards > 1)
            self.note(f"{_DOING[program.mode]} on {runner.description}{shards}")
            return runner

        device = self.devices[number] = Device(program, self.name, self._job.backend, start, self._emit)
        if program.mode != "train":
            return number, None
        if is_split:
            device.check()
        self.claim(number, program.model_dir)
        return number, device.learning_rate()

    def claim(self, session: int, model_dir: str) -> None:
        stack, folder = self._stacks[session], Path(model_dir)
        if buckets.is_url(model_dir):
            folder = self._overlay().claim(model_dir)
            self.local([f"{model_dir}/{name}" for name in (METRICS_FILE, SETTINGS_FILE)], "change")
        stack.enter_context(folders.claim(folder))
        self._record_settings(folder / SETTINGS_FILE)
        self._training = stack.enter_context(contextlib.closing(_Training(folder, self._emit)))
        stack.callback(setattr, self, "_training", None)

    def _record_settings(self, path: Path) -> None:
        """Those that change the arithmetic. Not in `job.json`, since the folder stays the script's own."""
        job = self._job
        now: dict[str, Any] = {"backend": job.backend, "seed": job.program.seed, "shards": job.program.shards}
        if job.backend == "jax":
            now["precision"] = precision_for(job.devices.precision)
        with contextlib.suppress(UserError):  # only the note is lost with the file
            folders.note_changes(
                folders.SavedJob("run", job.backend, textfiles.read_json(path)), now, (), self._emit
            )
        files.write_json(path, {"format": SETTINGS_FORMAT, **now})

    def local(self, urls: Sequence[str], use: str) -> list[str]:
        return self._overlay().local(urls, use)

    def _overlay(self) -> Overlay:
        if self._buckets is None:
            self._buckets = self.enter_context(contextlib.closing(buckets.overlay(self._emit)))
        return self._buckets

    def device(self, session: int, method: str, *args: Any) -> Any:
        return getattr(self.devices[session], method)(*args)

    def begin(self, step: int, last_step: int | None) -> None:
        assert self._training
        self._training.begin(step, last_step)

    def report(self, step: int, loss: float, rate: float, waited: float) -> bool:
        """Returns whether the script must save and call `stopped`."""
        assert self._training
        self._training.report(step, loss, rate, waited)
        if self._buckets:
            self._buckets.sync(if_due=True)
        return self._training.must_stop

    def saved(self, step: int, path: str) -> None:
        if self._buckets:
            self._buckets.sync(then=events.Saved(step, path))
        else:
            self._emit(events.Saved(step, path))

    def stopped(self, step: int) -> None:
        raise JobFailed(f"stopped at step {step}, and saved; the same command goes on from there")

    def close_session(self, session: int) -> None:
        training = self._training
        del self.devices[session]
        self._stacks.pop(session).close()
        if training and not self._training:
            training.sum_up()
            if training.must_stop:  # the signal came during the last save
                self._stop()


class _Training:
    """One call of `train`: its lines in `metrics.jsonl`, and its speed."""

    def __init__(self, folder: Path, emit: events.Emit) -> None:
        self._folder, self._emit = folder, emit
        self._recorder: Recorder | None = None
        self._last_step: int | None = None
        self._times: list[float] = []  # when the first step ended, and the latest
        self._count, self._waited = 0, 0.0  # after the first, which compiles
        self.step: int | None = None
        self.must_stop = False

    def begin(self, step: int, last_step: int | None) -> None:
        self._recorder, self._last_step = Recorder(self._folder, step, self._emit, board=False), last_step

    def report(self, step: int, loss: float, rate: float, waited: float) -> None:
        assert self._recorder
        if not math.isfinite(loss):
            raise JobFailed(
                f"the loss is {loss} at step {step}; the run stops, and its checkpoints are untouched"
            )
        if self._times:
            self._count, self._waited = self._count + 1, self._waited + waited
        self._times[1:] = [time.monotonic()]
        if step != self.step:  # a program that accumulates gradients may count only some of its runs
            self._recorder.emit(events.Step(step, loss, rate, last_step=self._last_step))
        self.step = step

    def sum_up(self) -> None:
        if self._count:
            seconds = self._times[1] - self._times[0]
            waited = f", {self._waited / seconds:.1%} of it waiting for input" * math.isfinite(self._waited)
            self._emit(events.Note(f"After the first, a step took {seconds / self._count:.4g} s{waited}"))

    def close(self) -> None:
        if self._recorder:
            self._recorder.close()


def _name(script: Script) -> Path:
    """For messages. Refuses a script that is not there."""
    if script.script[0] == "-m":
        return Path(script.script[1])
    if not os.path.exists(script.script[0]):
        raise UserError("there is no such script", script.script[0], hint="name a module with -m")
    return Path(script.script[0])

"""Starts the script on TF 1.15, and answers its calls until it ends."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from ferry import backends
from ferry.backends import packages, waiting
from ferry.backends.child import Child, Early
from ferry.graph import runners
from ferry.runs import buckets, folders
from ferry.runs.recording import METRICS_FILE
from ferry.scripts.device import Device
from ferry.scripts.options import Job, Script
from ferry.scripts.planning import Planner
from ferry.scripts.stores import JaxStore, Store, Tf1Store
from ferry.scripts.training import SETTINGS_FILE, Settings, Training
from ferry_cloud.storage.overlay import Overlay
from ferry_core import events, stopping
from ferry_core.errors import JobFailed, UserError
from ferry_core.hardware import precision_for
from ferry_core.scripts import Setup
from ferry_graph.passes.seeding import number_for
from ferry_jax import devices as jax_devices

_STOPPED = "stopped; the same command goes on from the last save"

T = TypeVar("T")


class _Abandoned(Exception):
    """Passes through the device, which would answer a `JobFailed` by leaving the call to the script."""


class Server(contextlib.ExitStack):
    """The script's process calls the public methods but `run`. Each of its sessions has a number."""

    needs_only_shapes = False

    def __init__(self, job: Job, emit: events.Emit) -> None:
        super().__init__()
        self._job, self._emit, self.name = job, emit, name_of(job.program)
        asked = {"backend": job.backend, "seed": job.program.seed, "shards": job.program.shards}
        self._given = {
            name: x for name, x in (asked | {"precision": job.devices.precision}).items() if x is not None
        }
        seed = secrets.randbits(31) if job.program.seed is None else job.program.seed
        self.settings = Settings(
            job.backend or "jax", seed, job.program.shards, precision_for(job.devices.precision)
        )
        self.devices: dict[int, Device] = {}
        self._folders: dict[str, Settings] = {}
        self._stacks: dict[int, contextlib.ExitStack] = {}
        self.insists = job.strict
        self._numbers, self._claimed = itertools.count(), self.enter_context(contextlib.ExitStack())
        self._said: set[str] = set()
        self._training: Training | None = None
        self._has_trained = self._is_compiling = False
        self._jax_devices: Sequence[Any] = ()
        self._buckets: Overlay | None = None
        self._child: Child | None = None

    def run(self, compared_steps: int = 0) -> int:
        """Returns the script's exit status."""
        script, settings = self._job.program, self.settings
        folder = packages.ensure(script.with_, script.as_of, self._emit)
        self.enter_context(stopping.on_signal(self._stop))
        if settings.backend == "jax":
            self._choose_devices()
        sizes = script.shards, self._job.steps, settings.seed, len(self._jax_devices)
        setup = Setup(script.script, settings.backend, *sizes, folder, compared_steps, self.needs_only_shapes)
        # Parity's standard output is its result.
        with backends.tf1_child(self._emit, stdout=2 if compared_steps else 1) as self._child:
            try:
                status = self._child.serve(self, self._child.find("scripts.main:run"), setup)
            except _Abandoned:
                raise waiting.StoppedCompiling from None
        if self._has_trained and status - 128 in stopping.SIGNALS:
            raise JobFailed(_STOPPED)
        return status

    def _choose_devices(self) -> None:
        self.enter_context(backends.start("jax", self._emit))
        self.enter_context(jax_devices.explaining_exhaustion())
        self._jax_devices = jax_devices.choose(self._job.devices.max_cores, self._job.devices.platform)

    def _stop(self, number: int, is_repeated: bool) -> None:
        """An Estimator saves first. Any other program gets the signal, since only it knows how it saves."""
        if self._training and self._training.has_begun and not (is_repeated and self._training.must_stop):
            self._training.must_stop = True
        elif is_repeated and self._is_compiling:
            raise waiting.StoppedCompiling
        elif self._child is None:
            raise JobFailed(_STOPPED)
        else:
            self._child.signal(number)

    def patiently(self, work: Callable[[], T]) -> T:
        self._is_compiling = True
        try:
            return waiting.until(lambda: bool(self._child and self._child.has_ended), work)
        except waiting.StoppedCompiling:
            raise _Abandoned from None
        finally:
            self._is_compiling = False

    def note(self, text: str, warning: bool = False) -> None:
        if text not in self._said:
            self._said.add(text)
            self._emit(events.Note(text, warning))

    def sum_up(self, lines: Sequence[str]) -> None:
        for line in lines:
            self._emit(events.Note(line))

    def refuse(self, cause: str, hint: str | None = None) -> None:
        raise UserError(cause, self.name, hint=hint)

    def fall_back(self, text: str) -> None:
        if self._job.strict:
            self.refuse(f"--strict forbids this: {text}")
        self.note(text, warning=True)

    def shards_for(self, model_dir: str) -> int | None:
        return self._settings_for(model_dir).shards

    def _settings_for(self, model_dir: str) -> Settings:
        key = model_dir if buckets.is_url(model_dir) else os.path.realpath(model_dir)
        if key not in self._folders:
            path = f"{model_dir}/{SETTINGS_FILE}"
            stored = Path(self.local([path], "read")[0] if buckets.is_url(path) else path)
            fresh = replace(self.settings, trial=len(self._folders))
            self._folders[key] = fresh.resuming(stored, self._given, self._emit)
        return self._folders[key]

    def open(self, model_dir: str | None, start: int | None) -> int:
        """A new session's number. An Estimator's has a `model_dir`, and if it trains, the step from which."""
        number, settings = next(self._numbers), self._settings_for(model_dir) if model_dir else self.settings
        self.note(f"--backend={settings.backend} --seed={settings.seed}")
        # Training draws on the device by its step alone, so that a resume goes on as the run would have.
        seed = number_for(settings.seed, settings.trial, "train" if start is not None else number)
        self.create(number, settings.backend, settings.precision, number_for(seed, start, number), seed)
        self.devices[number].planner.starts_once = model_dir is not None
        return number

    def create(self, number: int, backend: str, precision: str, host_seed: int, seed: int) -> None:
        stack = self._stacks[number] = self.enter_context(contextlib.ExitStack())
        store: Store = (
            JaxStore(self._jax_devices, precision, self._job.devices.fsdp)
            if backend == "jax"
            else Tf1Store(lambda: stack.enter_context(runners.sealed_tf1(self._emit)))
        )
        self.devices[number] = self._device(backend, host_seed, store, seed >> 30)

    def _device(self, backend: str, host_seed: int, store: Store, seed: int) -> Device:
        return Device(Planner(self.name, backend, host_seed, self.fall_back), store, seed, self)

    def device(self, session: int, method: str, *args: Any) -> Any:
        return getattr(self.devices[session], method)(*args)

    def close_session(self, session: int) -> None:
        del self.devices[session]
        self._stacks.pop(session).close()

    def claim(self, model_dir: str, start: int) -> None:
        """An Estimator is about to train there."""
        folder, settings = Path(model_dir), self._settings_for(model_dir)
        if buckets.is_url(model_dir):
            folder = self._overlay().claim(model_dir)
            self.local([f"{model_dir}/{name}" for name in (METRICS_FILE, SETTINGS_FILE)], "change")
        self._claimed.enter_context(folders.claim(folder))
        settings.write(folder / SETTINGS_FILE)
        self._training = self._claimed.enter_context(contextlib.closing(Training(folder, start, self._emit)))
        self._has_trained = True

    def report(self, step: int, last_step: int | None, loss: float, rate: float, waited: float) -> Early:
        """Answers whether the script must save, and stop."""
        assert self._training
        if self._buckets:  # while the script waits, and so writes nothing
            self._buckets.sync(if_due=True)
        record = functools.partial(self._training.report, step, last_step, loss, rate, waited)
        return Early(self._training.must_stop, record)

    def release(self) -> bool:
        """The Estimator has ended its training. Returns whether it was told to stop, if only during its last save."""
        training, self._training = self._training, None
        self._claimed.close()
        return bool(training and training.must_stop)

    def saved(self, step: int, path: str) -> None:
        if self._buckets:
            self._buckets.sync(then=events.Saved(step, path))
        else:
            self._emit(events.Saved(step, path))

    def stopped(self, step: int) -> None:
        raise JobFailed(f"stopped at step {step}, and saved; the same command goes on from there")

    def local(self, urls: Sequence[str], use: str) -> list[str]:
        return self._overlay().local(urls, use)

    def open_file(self, path: str) -> str:
        return self._overlay().open(path)

    def _overlay(self) -> Overlay:
        if self._buckets is None:
            self._buckets = self.enter_context(contextlib.closing(buckets.overlay(self._emit)))
        return self._buckets


def name_of(script: Script) -> Path:
    """For messages. Refuses a script that is not there."""
    if script.script[0] == "-m":
        return Path(script.script[1])
    if not os.path.exists(script.script[0]):
        raise UserError("there is no such script", script.script[0], hint="name a module with -m")
    return Path(script.script[0])

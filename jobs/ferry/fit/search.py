"""Measure a step and, if it does not fit, look for flags that do."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ferry.fit import compiler
from ferry.fit.graphs import GraphStep
from ferry.fit.options import FitJob, ScriptJob
from ferry.fit.steps import Flags, Gpt2Step, SwagStep
from ferry_core import events, options
from ferry_core.accelerators import Memory
from ferry_core.gpt2.job import Job
from ferry_core.swag.job import SwagJob


@dataclass(frozen=True)
class Attempt:
    flags: Flags  # changed from those given
    memory: Memory

    @property
    def words(self) -> str:
        return " ".join(options.to_words(self.flags))


@dataclass(frozen=True)
class Fit:
    memory: Memory  # with the flags as given
    attempts: tuple[Attempt, ...]  # each lighter than the last, up to the first that fits

    @property
    def fits(self) -> bool:
        return self.memory.fits

    @property
    def remedy(self) -> Attempt | None:
        return next((attempt for attempt in self.attempts if attempt.memory.fits), None)


def fit(job: FitJob, emit: events.Emit) -> Fit:
    accelerator, training = job.accelerator, job.training
    kind: Any = {Job: Gpt2Step, SwagJob: SwagStep}.get(type(training), GraphStep)
    step = kind.of(accelerator, training, emit)
    # A script's own log says why it failed.
    with compiler.start(accelerator, quiet=not isinstance(training, ScriptJob)) as measure:
        return search(step, measure, emit)


def search(step: Gpt2Step | SwagStep | GraphStep, measure: compiler.Measure, emit: events.Emit) -> Fit:
    given, attempts = options.flatten(step.job), []
    emit(
        events.Note(f"Compiling the training step for a {step.accelerator.name}; a large model takes minutes")
    )
    first = memory = measure(*step.request())
    while not memory.fits and (change := step.lighter(memory)):
        step = step.changed(change)
        flags = {name: value for name, value in options.flatten(step.job).items() if value != given[name]}
        emit(events.Note(f"That needs {describe(memory)}. Trying {' '.join(options.to_words(flags))}"))
        memory = measure(*step.request())
        attempts.append(Attempt(flags, memory))
    return Fit(first, tuple(attempts))


def describe(memory: Memory) -> str:
    bound = "at least " if not memory.compiled else "about " if memory.estimated else ""
    return f"{bound}{memory.needed / 2**30:.2f} of {memory.capacity / 2**30:.2f} GiB"

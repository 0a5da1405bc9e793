"""Start the back end and the members of a run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from ferry import backends
from ferry.gpt2.swarm import starting
from ferry_core import events, options
from ferry_core.gpt2 import loop
from ferry_core.gpt2.hparams import Hparams
from ferry_core.gpt2.job import Job
from ferry_core.gpt2.plan import Plan
from ferry_core.gpt2.swarm.coordinator import Ending


@contextlib.contextmanager
def assemble(
    backend_name: str, job: Job, hparams: Hparams, emit: events.Emit
) -> Iterator[Callable[[Plan], int]]:
    """Choose the cores, which may be refused, and yield the function that trains a plan on them.

    That returns the step up to which the job is done.
    """
    if starting.is_wanted(backend_name, job):
        with starting.muster(backend_name, job, hparams, emit) as train:
            yield lambda plan: _done_up_to(train(plan), plan)
        return
    if idle := [f"--{name}" for name in options.changed(job.swarm) if name != "targets"]:
        emit(events.Note(f"Without effect outside a swarm: {' '.join(idle)}"))
    with backends.start(backend_name, emit) as backend:
        member = backend.create("gpt2.member:Member", job, hparams)
        yield lambda plan: backend.run(loop.train_alone, member, plan, backend.emitter)


def _done_up_to(ending: Ending, plan: Plan) -> int:
    """An order to quit waives the remaining steps, or a supervisor would start the run again."""
    return max(ending.step, plan.job.steps or 0) if ending.was_told_to_quit else ending.step

"""A GPT-2 plan as the subject of a trace, for one member or for a swarm in lock-step."""

from __future__ import annotations

import dataclasses
import itertools
import threading
from pathlib import Path
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

import numpy as np

from ferry_core import events, tracing
from ferry_core.checkpoints import in_parts
from ferry_core.compat import Protocol
from ferry_core.errors import JobFailed, UserError
from ferry_core.gpt2.job import Schedule
from ferry_core.gpt2.member import Member, StepInfo, optimizer_shapes
from ferry_core.gpt2.plan import Cursor, Plan, Start, starting_tensors
from ferry_core.gpt2.swarm.coordinator import ConnectedSwarm
from ferry_core.gpt2.swarm.fleet import Hosted, Workers
from ferry_core.traces import Entry
from ferry_core.tracing import WATCHED_TOKENS, Taken, Tensors


class Tracer(Protocol):
    """A back end's view into one of its members."""

    member: Member

    def describe(self) -> dict[str, str]:
        """The devices and the versions of libraries."""

    def widen_softmax(self, is_wide: bool) -> None:
        """Have the member's steps take the softmax over the vocabulary in float64, where the back end can."""

    def activations(self, tokens: np.ndarray) -> Tensors:
        """Of [row, token], in the order of computation."""

    def step(self, batch: np.ndarray, info: StepInfo) -> Taken:
        """The member's step, with its gradients."""


def record(plan: Plan, steps: int, with_noise: bool, emit: events.Emit, *tracers: Tracer) -> list[Entry]:
    """With several `tracers`, the free run is that of a swarm in lock-step."""
    run = TracedRun(plan, steps, *tracers)

    def widen(is_wide: bool) -> None:
        for tracer in tracers:
            tracer.widen_softmax(is_wide)

    return tracing.record(run, with_noise, f"tracing {tracers[0].member.backend}", emit, widen)


class TracedRun:
    """See `ferry_core.tracing.TracedRun`."""

    def __init__(self, plan: Plan, steps: int, tracer: Tracer, *others: Tracer) -> None:
        self._others = [other.member for other in others]
        self._tracer, self._member, self._plan = tracer, tracer.member, plan
        self.steps, self.peak_rate = steps, plan.job.schedule.learning_rate
        self.weights = plan.hparams.weight_shapes()
        self.slots = optimizer_shapes(plan.job, plan.hparams)
        cursor, self._draws = Cursor(plan), []
        for _ in range(steps):
            batch, info = cursor.draw()
            self._draws.append((np.asarray(batch), info))
            cursor.count()

    def starting_weights(self) -> Iterator[Tensors]:
        return itertools.islice(self._starting_state(), self._parts_of_weights())

    def restart_optimizer(self) -> None:
        if not self._plan.start.with_optimizer:
            self._member.reset_optimizer()
            return
        for part in itertools.islice(self._starting_state(), self._parts_of_weights(), None):
            self._member.write(part)

    def read(self, names: Sequence[str]) -> Tensors:
        return self._member.read(names)

    def write(self, tensors: Tensors) -> None:
        self._member.write(tensors)

    def inputs(self, step: int) -> Tensors:
        return {"tokens": self._draws[step][0]}

    def activations(self, step: int) -> Tensors:
        windows = self._draws[step][0][0]
        tokens = windows[:, :-1] if self._plan.job.data.shifted_targets else windows
        return self._tracer.activations(tokens[: max(WATCHED_TOKENS // tokens.shape[1], 1)])

    def pinned_step(self, step: int) -> Taken:
        batch, info = self._draws[step % self.steps]
        return self._tracer.step(batch, _warmed_up(info, self._plan.job.schedule) if step else info)

    def free_run(self) -> Iterator[Taken]:
        outcomes = self._in_lock_step() if self._others else itertools.starmap(self._member.step, self._draws)
        return (Taken(float(outcome.loss), float(outcome.learning_rate), {}) for outcome in outcomes)

    def _in_lock_step(self) -> Iterable[Any]:
        """The swarm starts from what the first member now holds, which may have been nudged."""
        plan, first = self._plan, _AsCheckpoint(self._member, [*self.weights, *self.slots])
        job = dataclasses.replace(plan.job, steps=plan.start.position.step + self.steps)
        begin = Start(Path(), with_optimizer=True, position=plan.start.position)
        return lockstep(dataclasses.replace(plan, job=job, start=begin), first, *self._others).steps[
            : self.steps
        ]

    def _starting_state(self) -> Iterator[Tensors]:
        return starting_tensors(
            self._plan.start, self._plan.job, self._plan.hparams, self._member.open_checkpoint
        )

    def _parts_of_weights(self) -> int:
        return len(list(in_parts(self.weights)))


class _AsCheckpoint:
    """A member for which every checkpoint is its own state as it was."""

    def __init__(self, member: Member, names: list[str]) -> None:
        self._member, self._state = member, member.read(names)
        self.shapes = {name: tensor.shape for name, tensor in self._state.items()}

    def open_checkpoint(self, path: Path) -> Any:
        return self

    def __getitem__(self, name: str) -> np.ndarray:
        return self._state[name]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._member, name)


def _warmed_up(info: StepInfo, schedule: Schedule) -> StepInfo:
    end = schedule.learning_rate_warmup - schedule.learning_rate_initial_step
    return dataclasses.replace(info, step=max(info.step, end), counter=max(info.counter, end))


class LockStepResult(NamedTuple):
    steps: list[events.Step]  # member i took steps i + 1, i + 1 + N, and so on
    weights: dict[str, np.ndarray]  # the last mean; with --no_averaging, the first member's

    @property
    def losses(self) -> list[float]:
        return [step.loss for step in self.steps]


def lockstep(plan: Plan, *members: Member) -> LockStepResult:
    """Load `plan.start` into the members, and train to `--steps` as `--workers=N --sync_every=H` would.

    Each member is called from a thread of its own. From outside a back end:
    `backend.call(lockstep, plan, *members)`.
    """
    if not plan.job.swarm.sync_every or plan.job.steps is None:
        raise UserError("a run in lock-step needs --sync_every and --steps")
    seen: list[events.Event] = []
    cursor = Cursor(plan)
    with ConnectedSwarm(_Ready(members), plan.job.swarm).coordinating(cursor, plan, seen.append) as group:
        group.load(threading.Event())
        while cursor.step < plan.job.steps:
            group.advance(plan.job.steps)
            for event in seen:
                if isinstance(event, events.Note) and event.warning:  # a result without a member is no result
                    raise JobFailed(event.text)
        group.settle(is_last=True)
    return LockStepResult([event for event in seen if isinstance(event, events.Step)], group.averaged.weights)


class _Ready(Workers):
    def __init__(self, members: Sequence[Member]) -> None:
        super().__init__(len(members))
        self._members = dict(zip(self.names(), members))
        self.backend = members[0].backend

    def connect(self, name: str) -> Any:
        return Hosted(self._members[name])

    def open_checkpoint(self, path: Path) -> Tensors:
        return self._members["worker0"].open_checkpoint(path)

    def write_checkpoint(self, path: Path, names: Sequence[str], parts: Iterable[Tensors]) -> None:
        raise TypeError("ready-made members are never saved")

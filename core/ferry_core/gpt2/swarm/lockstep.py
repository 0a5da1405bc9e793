"""A swarm of ready-made members in this process: the real coordinator, with no port, no Ray and no files."""

from __future__ import annotations

import threading
from pathlib import Path
from typing import Any, Iterable, NamedTuple, Sequence

import numpy as np

from ferry_core import events
from ferry_core.errors import JobFailed, UserError
from ferry_core.gpt2.member import Member
from ferry_core.gpt2.plan import Cursor, Plan
from ferry_core.gpt2.swarm.coordinator import ConnectedSwarm
from ferry_core.gpt2.swarm.fleet import Hosted, Tensors, Workers


class Result(NamedTuple):
    steps: list[events.Step]  # member i took steps i + 1, i + 1 + N, and so on
    weights: dict[str, np.ndarray]  # the last mean; with --no_averaging, the first member's

    @property
    def losses(self) -> list[float]:
        return [step.loss for step in self.steps]


def lockstep(plan: Plan, *members: Member) -> Result:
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
    return Result([event for event in seen if isinstance(event, events.Step)], group.averaged.weights)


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

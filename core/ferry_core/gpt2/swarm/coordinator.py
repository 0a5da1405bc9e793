"""The swarm as the training loop sees it."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Iterator, NamedTuple, Sequence

from ferry_core import events
from ferry_core.errors import UserError
from ferry_core.gpt2 import loop
from ferry_core.gpt2.plan import Course, Plan
from ferry_core.gpt2.swarm import orders
from ferry_core.gpt2.swarm.averaging import Averager
from ferry_core.gpt2.swarm.desk import Desk
from ferry_core.gpt2.swarm.fleet import Fleet
from ferry_core.gpt2.swarm.joining import Joining
from ferry_core.gpt2.swarm.leader import Leader
from ferry_core.gpt2.swarm.options import Swarm
from ferry_core.gpt2.swarm.pace import Free, InStep
from ferry_core.gpt2.swarm.roster import TRAINING, Roster, Seat
from ferry_core.gpt2.swarm.shared import Shared


class Ending(NamedTuple):
    step: int
    was_told_to_quit: bool


class Muster:
    """A swarm whose members are connected and hold nothing yet. Making one writes nothing, and may be refused."""

    def __init__(self, fleet: Fleet, options: Swarm) -> None:
        self.roster, self.shared = Roster(fleet, options.member_timeout), Shared(options)
        self.joining = Joining(self.roster, self.shared)
        try:
            self.joining.muster(wait_for_all=bool(options.sync_every))
        except BaseException:
            self.close()
            raise

    def train(self, plan: Plan, emit: events.Emit) -> Ending:
        course = Course(plan)
        with self.coordinating(course, plan, emit) as team:
            desk = Desk(plan.folder, team.status, team.obey)
            with desk.attended():
                return Ending(loop.train(team, course, plan, emit), team.is_quitting)

    @contextlib.contextmanager
    def coordinating(self, course: Course, plan: Plan, emit: events.Emit) -> Iterator[Coordinator]:
        with contextlib.closing(self), contextlib.closing(Coordinator(self, course, plan, emit)) as team:
            yield team

    def close(self) -> None:
        self.roster.close()


class Coordinator:
    """See `ferry_core.gpt2.loop.Team`. Only the loop's thread emits; `status` and `obey` are for any thread."""

    def __init__(self, muster: Muster, course: Course, plan: Plan, emit: events.Emit) -> None:
        self.roster, self.shared, self._joining = muster.roster, muster.shared, muster.joining
        self._course, self._plan, self._emit = course, plan, emit
        self.averager = Averager(self.roster, self.shared, plan)
        pace = InStep if plan.job.swarm.sync_every else Free
        self._pace = pace(self.roster, self.averager, course, plan, emit)
        self._save_orders: list[str] = []
        self._obeying = threading.Lock()
        self._by_loss = self._is_deserted = self.is_quitting = False

    def begin(self) -> None:
        self._joining.found(self._plan)
        self._pace.begin()
        self._report()

    def advance(self, course: Course) -> None:
        self._pace.advance()
        self._report()

    def settle(self, is_last: bool) -> None:
        (self._pace.finish if is_last else self._pace.settle)()
        self._report()

    def leader(self) -> Leader:
        return Leader(self.roster, self._pace, self.shared, self._plan, self._by_loss)

    def agree(self, stop: bool, save: bool) -> Sequence[bool]:
        with self._obeying:
            ordered, self._save_orders = self._save_orders, []
        self._by_loss = "save_lowest_loss" in ordered
        was_deserted, self._is_deserted = self._is_deserted, not self.roster.present(TRAINING)
        if self._is_deserted and not was_deserted:
            save = save or self.roster.has_trained
            self._emit(events.Note("no member is training; the run waits for one", warning=True))
        return stop or self.is_quitting, save or bool(ordered)

    def close(self) -> None:
        self._pace.close()

    def _report(self) -> None:
        while self.roster.notes:
            self._emit(self.roster.notes.popleft())
        if self.roster.failure:
            raise self.roster.failure

    def status(self) -> dict[str, Any]:
        with self.roster.changed:
            members = [_describe(seat) for seat in self.roster.seats.values()]
        return {
            "backend": self.roster.fleet.backend,
            "step": self._course.step,
            "learning_rate": self._rate(),
            "tokens_per_second": round(sum(member["tokens_per_second"] for member in members), 1),
            "cycles": self.averager.cycles,
            "cycle_seconds": round(self.averager.cycle_seconds, 3),
            "bytes_moved": self.averager.bytes_moved,
            "members": members,
        }

    def obey(self, command: str, values: Sequence[str]) -> str:
        """Carry out a checked order, and say what was done."""
        with self._obeying:
            answer = self._carry_out(command, values)
        self.roster.note(answer)
        return answer

    def _carry_out(self, command: str, values: Sequence[str]) -> str:
        if command in ("save", "save_lowest_loss"):
            self._save_orders.append(command)
            return "Saving"
        if command == "quit":
            self.is_quitting = True
            return "Saving, and then quitting"
        if command in ("add", "remove"):
            names = (self.roster.add if command == "add" else self.roster.remove)(values)
            return f"{'Adding' if command == 'add' else 'Removed'} {', '.join(names)}"
        if command.startswith("print_"):
            return "\n".join(orders.summary(self.status()))
        base = self._plan.job.schedule.learning_rate
        if not base:
            raise UserError("the run's --learning_rate is 0, and commands can only scale it")
        if command == "learning_rate":
            self._course.rate_scale = float(values[0]) / base
        else:
            self._course.rate_scale *= orders.RATE_FACTORS[command]
        return f"The learning rate is now {self._rate():.4g}"

    def _rate(self) -> float:
        """Under a schedule, its peak."""
        return self._plan.job.schedule.learning_rate * self._course.rate_scale


def _describe(seat: Seat) -> dict[str, Any]:
    return {
        "name": seat.name,
        "state": seat.state,
        "steps": seat.steps,
        "loss": seat.loss,
        "tokens_per_second": round(seat.tokens_per_second, 1),
        "cores": seat.cores,
        "pid": seat.link.remote.pid if seat.link and seat.link.has_done("connect") else None,
        "reason": seat.reason or None,
    }

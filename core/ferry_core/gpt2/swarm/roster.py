"""Who is in the swarm, and in what state.

joining -> fresh -> training        A fresh member gets the mean, and gives nothing to it yet.
   ^         |         |
   +--- lost or sick --+            Sick: its numbers are no longer finite.
"""

from __future__ import annotations

import collections
import math
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Callable, Sequence

from ferry_core import events
from ferry_core.errors import JobFailed, UserError
from ferry_core.gpt2.swarm.fleet import Fleet, Lost
from ferry_core.gpt2.swarm.link import TRANSFERS_AT_ONCE, Link, in_background

JOINING, FRESH, TRAINING, LOST, SICK = "joining", "fresh", "training", "lost", "sick"
WATCH_SECONDS = 0.2
RETRY_SECONDS = (0.5, 10.0)  # the pause before a member is tried again doubles from the one to the other
STRIKES, STEPS_TO_FORGIVE = 3, 100
LOSS_DECAY = 0.99  # of the running loss, as in the original


@dataclass(eq=False)
class Seat:
    """A member's place in the swarm, which outlasts its connections."""

    name: str
    number: int
    state: str = LOST
    link: Link | None = None
    cores: str = ""
    reason: str = ""  # why it is lost or sick
    steps: int = 0  # counted ones, since the coordinator started
    loss: float | None = None
    tokens_per_second: float = 0.0
    strikes: int = 0  # times that it fell sick without a long sound spell between
    sound_steps: int = 0
    retry_at: float = 0.0
    pause: float = RETRY_SECONDS[0]
    _running: list[float] = field(default_factory=lambda: [0.0, 0.0])

    def record(self, loss: float, tokens_per_second: float) -> None:
        self.loss, self.tokens_per_second = loss, tokens_per_second
        self._running = [LOSS_DECAY * self._running[0] + loss, LOSS_DECAY * self._running[1] + 1]
        self.pause = RETRY_SECONDS[0]
        self.sound_steps += 1
        if self.sound_steps >= STEPS_TO_FORGIVE:
            self.strikes = 0

    @property
    def running_loss(self) -> float:
        return self._running[0] / self._running[1] if self._running[1] else math.inf


class Roster:
    """Any thread may call this. `changed` guards all of it, and is notified of every change."""

    def __init__(self, fleet: Fleet, timeout: float) -> None:
        self.fleet, self.timeout = fleet, timeout
        self.changed = threading.Condition()
        self.seats: dict[str, Seat] = {}
        self.notes: collections.deque[events.Note] = collections.deque()  # for the main thread to emit
        self.failure: Exception | None = None  # for it to raise
        self.has_trained = False
        self._transfers = threading.Semaphore(TRANSFERS_AT_ONCE)
        self._added: list[str] = []
        self._removed: set[str] = set()
        self._numbers: dict[str, int] = {}
        self._closed = threading.Event()

    def present(self, *states: str) -> list[tuple[Seat, Link]]:
        """The connected members in these states, in a fixed order."""
        with self.changed:
            seats = [seat for seat in self.seats.values() if seat.state in states]
            return [(seat, seat.link) for seat in seats if seat.link and seat.link.is_open]

    def note(self, text: str, warning: bool = False) -> None:
        self.notes.append(events.Note(text, warning))

    def fail(self, error: Exception) -> None:
        with self.changed:
            self.failure = self.failure or error
            self.changed.notify_all()

    def guarded(self, work: Callable[..., object], *args: Any) -> threading.Thread:
        """Work in the background. An error there ends the run, instead of leaving it to limp."""

        def run() -> None:
            try:
                work(*args)
            except Exception as error:
                self.fail(error)

        return in_background(run)

    def watch(self, join: Callable[[Seat], None]) -> None:
        """Until `close`: enforce deadlines, look for new members, and start `join` for those that are due."""

        def enforce() -> None:
            while not self._closed.wait(WATCH_SECONDS):
                for _, link in self.present(JOINING, FRESH, TRAINING, LOST, SICK):
                    link.enforce_deadline()

        def recruit() -> None:
            while not self._closed.is_set():
                self.call_roll()
                for seat in self._due():
                    self.guarded(join, seat)
                self._closed.wait(WATCH_SECONDS)

        self.guarded(enforce)
        self.guarded(recruit)

    def call_roll(self) -> None:
        offered = self.fleet.names()
        with self.changed:
            wanted = dict.fromkeys(name for name in (*offered, *self._added) if name not in self._removed)
            for name in wanted:
                if name not in self.seats:
                    self.seats[name] = Seat(name, self._numbers.setdefault(name, len(self._numbers)))
            for seat in [seat for seat in self.seats.values() if seat.name not in wanted]:
                self._dismiss(seat)

    def _due(self) -> Sequence[Seat]:
        with self.changed:
            now = time.monotonic()
            due = [
                seat for seat in self.seats.values() if seat.state in (LOST, SICK) and seat.retry_at <= now
            ]
            for seat in due:
                seat.retry_at = math.inf  # until this attempt has failed
            return due

    def connect(self, seat: Seat) -> tuple[Link, Future[str]]:
        """A new link, and the call that opens it."""
        with self.changed:
            if self._closed.is_set() or self.seats.get(seat.name) is not seat:
                raise Lost("it has left")
            seat.link = Link(self.timeout, self._transfers, lambda link, error: self._lose(seat, link, error))
            if not seat.reason:  # one that is only being tried again is still lost
                seat.state = JOINING
            return seat.link, seat.link.connect(lambda: self.fleet.connect(seat.name))

    def move(self, seat: Seat, link: Link, state: str) -> bool:
        """Change a seat's state, unless `link` has been cut."""
        with self.changed:
            if seat.link is not link or not link.is_open:
                return False
            seat.state, seat.reason = state, ""
            self._trust_someone()
            return True

    def mark_sick(self, seat: Seat, link: Link, reason: str) -> None:
        with self.changed:
            if seat.link is not link or seat.state not in (FRESH, TRAINING):
                return
            seat.strikes, seat.sound_steps = seat.strikes + 1, 0
            self._set_aside(seat, SICK, reason)
            seats = self.seats.values()
            relapsing = all(each.strikes >= STRIKES for each in seats if each.state != LOST)
            if relapsing or all(each.state == SICK for each in seats):
                cause = f"{seat.name}: {reason}, and no member is sound"
                self.fail(JobFailed(f"{cause}; the run stops, and its checkpoints are untouched"))
            else:
                self.note(f"{seat.name}: {reason}; its weights and optimizer state will be replaced", True)

    def add(self, texts: Sequence[str]) -> list[str]:
        names = list(dict.fromkeys(map(self.fleet.name_for, texts)))
        with self.changed:
            for name in filter(self.seats.__contains__, names):
                raise UserError(f"{name} is in the swarm already")
            self._added += [name for name in names if name not in self._removed]
            self._removed -= set(names)
        return names

    def remove(self, texts: Sequence[str]) -> list[str]:
        names = list(
            dict.fromkeys(text if text in self.seats else self.fleet.name_for(text) for text in texts)
        )
        with self.changed:
            for name in sorted(set(names) - set(self.seats)):
                raise UserError(f"{name} is not in the swarm", hint="see `ferry swarm status`")
            self._removed.update(names)
            for name in names:
                self._dismiss(self.seats[name])
        return names

    def close(self) -> None:
        """Sessions are closed, since a server would keep their variables. A frozen one gets two seconds."""
        self._closed.set()
        with self.changed:
            links = [seat.link for seat in self.seats.values() if seat.link]
            for seat in self.seats.values():
                seat.link = None
        goodbyes, deadline = [link.cut(Lost("the run has ended")) for link in links], time.monotonic() + 2
        for goodbye in filter(None, goodbyes):
            goodbye.join(max(deadline - time.monotonic(), 0))

    def _dismiss(self, seat: Seat) -> None:
        del self.seats[seat.name]
        link, seat.link = seat.link, None
        if link:
            link.cut(Lost("it has left"))
        self.note(f"{seat.name} has left the swarm")
        self._trust_someone()

    def _lose(self, seat: Seat, link: Link, error: Exception) -> None:
        with self.changed:
            if seat.link is not link:
                return
            if not isinstance(error, Lost) and not self.has_trained:
                self.fail(error)  # a batch that does not fit, say: trying again would not help
            reason = (str(error).strip() or repr(error)).splitlines()[0]
            if seat.state != LOST and (self.has_trained or seat.state != JOINING):
                self.note(f"{seat.name} is lost: {reason}", warning=True)
            seat.link = None
            self._set_aside(seat, LOST, reason)

    def _set_aside(self, seat: Seat, state: str, reason: str) -> None:
        seat.state, seat.reason, seat.tokens_per_second = state, reason, 0.0
        seat.retry_at, seat.pause = time.monotonic() + seat.pause, min(2 * seat.pause, RETRY_SECONDS[1])
        self._trust_someone()

    def _trust_someone(self) -> None:
        """Fresh members wait for a mean, and without a trusted member there would never be one."""
        if not self.present(TRAINING):
            for seat, _ in self.present(FRESH)[:1]:
                seat.state = TRAINING
        self.changed.notify_all()

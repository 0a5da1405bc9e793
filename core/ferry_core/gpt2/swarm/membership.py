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
from ferry_core.gpt2.swarm.connection import TRANSFERS_AT_ONCE, Connection, in_background
from ferry_core.gpt2.swarm.fleet import Fleet, MemberLost

JOINING, FRESH, TRAINING, LOST, SICK = "joining", "fresh", "training", "lost", "sick"
WATCH_SECONDS = 0.2
RETRY_SECONDS = (0.5, 10.0)  # the pause before a member is tried again doubles from the one to the other
STRIKES, STEPS_TO_FORGIVE = 3, 100
LOSS_DECAY = 0.99  # of the running loss, as in the original


@dataclass(eq=False)
class MemberState:
    """A member's place in the swarm, which outlasts its connections."""

    name: str
    number: int
    state: str = LOST
    connection: Connection | None = None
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


class Membership:
    """Any thread may call this. `changed` guards all of it, and is notified of every change."""

    def __init__(self, fleet: Fleet, timeout: float) -> None:
        self.fleet, self.timeout = fleet, timeout
        self.changed = threading.Condition()
        self.members: dict[str, MemberState] = {}
        self.notes: collections.deque[events.Note] = collections.deque()  # for the main thread to emit
        self.failure: Exception | None = None  # for it to raise
        self.has_trained = False
        self.stop = threading.Event()  # once it is set, no member is waited for long
        self._transfers = threading.Semaphore(TRANSFERS_AT_ONCE)
        self._added: list[str] = []
        self._removed: set[str] = set()
        self._numbers: dict[str, int] = {}
        self._closed = threading.Event()

    def present(self, *states: str) -> list[tuple[MemberState, Connection]]:
        """The connected members in these states, in a fixed order."""
        with self.changed:
            members = [member for member in self.members.values() if member.state in states]
            return [
                (member, member.connection)
                for member in members
                if member.connection and member.connection.is_open
            ]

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

    def watch(self, join: Callable[[MemberState], None]) -> None:
        """Until `close`: enforce deadlines, look for new members, and start `join` for those that are due."""

        def enforce() -> None:
            while not self._closed.wait(WATCH_SECONDS):
                peers = [connection for _, connection in self.present(TRAINING)]
                for _, connection in self.present(JOINING, FRESH, TRAINING, LOST, SICK):
                    connection.enforce_deadline(peers, self.stop.is_set())

        def recruit() -> None:
            while not self._closed.is_set():
                self.refresh()
                for member in self._due():
                    self.guarded(join, member)
                self._closed.wait(WATCH_SECONDS)

        self.guarded(enforce)
        self.guarded(recruit)

    def refresh(self) -> None:
        offered = self.fleet.names()
        with self.changed:
            wanted = dict.fromkeys(name for name in (*offered, *self._added) if name not in self._removed)
            for name in wanted:
                if name not in self.members:
                    self.members[name] = MemberState(name, self._numbers.setdefault(name, len(self._numbers)))
            for member in [member for member in self.members.values() if member.name not in wanted]:
                self._dismiss(member)

    def _due(self) -> Sequence[MemberState]:
        with self.changed:
            now = time.monotonic()
            due = [
                member
                for member in self.members.values()
                if member.state in (LOST, SICK) and member.retry_at <= now
            ]
            for member in due:
                member.retry_at = math.inf  # until this attempt has failed
            return due

    def connect(self, member: MemberState) -> tuple[Connection, Future[str]]:
        """A new connection, and the call that opens it."""
        with self.changed:
            if self._closed.is_set() or self.members.get(member.name) is not member:
                raise MemberLost("it has left")
            member.connection = Connection(
                self.timeout, self._transfers, lambda connection, error: self._lose(member, connection, error)
            )
            if not member.reason:  # one that is only being tried again is still lost
                member.state = JOINING
            return member.connection, member.connection.connect(lambda: self.fleet.connect(member.name))

    def move(self, member: MemberState, connection: Connection, state: str) -> bool:
        """Change a member's state, unless `connection` has been cut."""
        with self.changed:
            if member.connection is not connection or not connection.is_open:
                return False
            member.state, member.reason = state, ""
            self._trust_someone()
            return True

    def mark_sick(self, member: MemberState, connection: Connection, reason: str) -> None:
        with self.changed:
            if member.connection is not connection or member.state not in (FRESH, TRAINING):
                return
            member.strikes, member.sound_steps = member.strikes + 1, 0
            self._set_aside(member, SICK, reason)
            members = self.members.values()
            relapsing = all(each.strikes >= STRIKES for each in members if each.state != LOST)
            if relapsing or all(each.state == SICK for each in members):
                cause = f"{member.name}: {reason}, and no member is sound"
                self.fail(JobFailed(f"{cause}; the run stops, and its checkpoints are untouched"))
            else:
                self.note(f"{member.name}: {reason}; its weights and optimizer state will be replaced", True)

    def add(self, texts: Sequence[str]) -> list[str]:
        names = list(dict.fromkeys(map(self.fleet.name_for, texts)))
        with self.changed:
            for name in filter(self.members.__contains__, names):
                raise UserError(f"{name} is in the swarm already")
            self._added += [name for name in names if name not in self._removed]
            self._removed -= set(names)
        return names

    def remove(self, texts: Sequence[str]) -> list[str]:
        names = list(
            dict.fromkeys(text if text in self.members else self.fleet.name_for(text) for text in texts)
        )
        with self.changed:
            for name in sorted(set(names) - set(self.members)):
                raise UserError(f"{name} is not in the swarm", hint="see `ferry swarm status`")
            self._removed.update(names)
            for name in names:
                self._dismiss(self.members[name])
        return names

    def close(self) -> None:
        """Sessions are closed, since a server would keep their variables. A frozen one gets two seconds."""
        self._closed.set()
        with self.changed:
            connections = [member.connection for member in self.members.values() if member.connection]
            for member in self.members.values():
                member.connection = None
        goodbyes, deadline = (
            [connection.cut(MemberLost("the run has ended")) for connection in connections],
            time.monotonic() + 2,
        )
        for goodbye in filter(None, goodbyes):
            goodbye.join(max(deadline - time.monotonic(), 0))

    def _dismiss(self, member: MemberState) -> None:
        del self.members[member.name]
        connection, member.connection = member.connection, None
        if connection:
            connection.cut(MemberLost("it has left"))
        self.note(f"{member.name} has left the swarm")
        self._trust_someone()

    def _lose(self, member: MemberState, connection: Connection, error: Exception) -> None:
        with self.changed:
            if member.connection is not connection:
                return
            if not isinstance(error, MemberLost) and not self.has_trained:
                self.fail(error)  # a batch that does not fit, say: trying again would not help
            reason = (str(error).strip() or repr(error)).splitlines()[0]
            if member.state != LOST and (self.has_trained or member.state != JOINING):
                self.note(f"{member.name} is lost: {reason}", warning=True)
            member.connection = None
            self._set_aside(member, LOST, reason)

    def _set_aside(self, member: MemberState, state: str, reason: str) -> None:
        member.state, member.reason, member.tokens_per_second = state, reason, 0.0
        member.retry_at, member.pause = (
            time.monotonic() + member.pause,
            min(2 * member.pause, RETRY_SECONDS[1]),
        )
        self._trust_someone()

    def _trust_someone(self) -> None:
        """Fresh members wait for a mean, and without a trusted member there would never be one."""
        if not self.present(TRAINING):
            for member, _ in self.present(FRESH)[:1]:
                member.state = TRAINING
        self.changed.notify_all()

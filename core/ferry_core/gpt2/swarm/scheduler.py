"""Who takes a step when: each member as fast as it can, or all in lock-step."""

from __future__ import annotations

import collections
import functools
import math
import threading
import time
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from ferry_core import events
from ferry_core.gpt2.plan import Cursor, Plan
from ferry_core.gpt2.swarm.averaging import Averager
from ferry_core.gpt2.swarm.connection import Connection
from ferry_core.gpt2.swarm.fleet import Remote
from ferry_core.gpt2.swarm.membership import FRESH, TRAINING, WATCH_SECONDS, Membership, MemberState

STEP = "step"
# A loop that is this far behind the members catches up, and does only once what fell due meanwhile.
BEHIND_SECONDS = 10.0


class Taken(NamedTuple):
    member: MemberState
    loss: float
    learning_rate: float
    tokens_per_second: float
    ended: float


class Scheduler:
    """What the two schedulers share: handing out steps, and counting those that end well."""

    def __init__(
        self, membership: Membership, averager: Averager, cursor: Cursor, plan: Plan, emit: events.Emit
    ) -> None:
        self._membership, self._averager, self._cursor, self._emit = membership, averager, cursor, emit
        self._job, self._tokens = plan.job, plan.tokens_per_step
        self._taken: collections.deque[Taken] = collections.deque()  # and not yet counted
        self._averaged_at = cursor.step
        self.held: Connection | None = None  # the leader takes no steps while it saves, validates or samples

    def begin(self) -> None:
        """Start what runs in the background. The members hold the run's state by now."""

    def advance(self, next_stop: float) -> None:
        """Count a step, or return after a short wait for one. After `next_stop` the leader has work."""
        raise NotImplementedError

    def settle(self) -> None:
        """Count the steps that have been taken."""
        while self._taken:
            self._count()

    def finish(self) -> None:
        """Come to rest, with every member at the mean."""
        self.settle()
        if self._cursor.step > self._averaged_at:
            self._averager.cycle_at_rest()
            self._averaged_at = self._cursor.step

    def close(self) -> None:
        """Stop what `begin` started."""

    def _last_step(self) -> float:
        return math.inf if self._job.steps is None else self._job.steps

    def _start(self, member: MemberState, connection: Connection, ahead: int) -> Future[Taken]:
        batch, info = self._cursor.draw(member.number, ahead)
        windows, began = np.asarray(batch), time.monotonic()

        def step(remote: Remote) -> Taken:
            loss, rate = map(float, remote.step(windows, info))
            now = time.monotonic()
            return Taken(member, loss, rate, self._tokens / max(now - began, 1e-9), now)

        return connection.submit(STEP, step)

    def _accept(self, connection: Connection, stepping: Future[Taken], counts: bool) -> None:
        if stepping.exception() is not None:
            return
        taken = stepping.result()
        if not math.isfinite(taken.loss):
            self._membership.mark_sick(taken.member, connection, f"the loss is {taken.loss}")
            return
        taken.member.record(taken.loss, taken.tokens_per_second)
        if counts:
            self._membership.has_trained = True
            self._taken.append(taken)

    def _count(self) -> None:
        with self._membership.changed:
            member, loss, rate, speed, _ = self._taken.popleft()
            self._cursor.count()
            member.steps += 1
        self._emit(events.Step(self._cursor.step, loss, rate, speed, self._job.steps, member.name))


class LockStep(Scheduler):
    """Rounds, in which each member takes a step. Batches, counts and sums all go in the members' order."""

    def __init__(
        self, membership: Membership, averager: Averager, cursor: Cursor, plan: Plan, emit: events.Emit
    ) -> None:
        super().__init__(membership, averager, cursor, plan, emit)
        self._rounds = 0
        self._had_turn: set[MemberState] = set()

    def advance(self, next_stop: float) -> None:
        if not self._taken:
            self._play(next_stop)
        if self._taken:
            self._count()

    def _play(self, next_stop: float) -> None:
        """The rest of a round, or as much of it as comes before the loop's next stop."""
        with self._membership.changed:
            if not self._membership.changed.wait_for(
                lambda: self._membership.present(TRAINING), WATCH_SECONDS
            ):
                return
        waiting = [
            (member, connection)
            for member, connection in self._membership.present(TRAINING)
            if member not in self._had_turn
        ]
        players = waiting[: int(min(len(waiting), next_stop - self._cursor.step))]
        steps = [self._start(member, connection, ahead) for ahead, (member, connection) in enumerate(players)]
        for (member, connection), stepping in zip(players, steps):
            self._accept(connection, stepping, counts=True)
            self._had_turn.add(member)
        if len(players) == len(waiting):
            self._rounds += 1
            self._had_turn.clear()
            if self._rounds % self._job.swarm.sync_every == 0:
                self._averager.cycle_at_rest()
                self._averaged_at = self._cursor.step + len(self._taken)


class Asynchronous(Scheduler):
    """The original's: a member's next step starts when its last one ends, and averaging goes on beside them."""

    def __init__(
        self, membership: Membership, averager: Averager, cursor: Cursor, plan: Plan, emit: events.Emit
    ) -> None:
        super().__init__(membership, averager, cursor, plan, emit)
        self._stepping: set[Connection] = set()
        self._counting = 0  # of those, the steps that will count
        self._limit: float = 0  # no step past this one is handed out
        self._stop = threading.Event()

    def begin(self) -> None:
        self._averaging = self._membership.guarded(self._average)

    def advance(self, next_stop: float) -> None:
        changed = self._membership.changed
        with changed:
            self.held = None
            self._limit = next_stop if self._waits_for_leader() else self._last_step()
            for member, connection in self._membership.present(TRAINING, FRESH):
                self._keep_busy(member, connection)
            if not self._taken:
                changed.wait(WATCH_SECONDS)
            is_behind = bool(self._taken) and time.monotonic() - self._taken[0].ended > BEHIND_SECONDS
            count = len(self._taken) if is_behind else min(len(self._taken), 1)
        for _ in range(count):
            self._count()

    def settle(self) -> None:
        if self._waits_for_leader():
            self._pause()
        for _ in range(len(self._taken)):
            self._count()

    def finish(self) -> None:
        self._pause()
        self.close()
        self._averaging.join()
        super().finish()

    def close(self) -> None:
        self._limit = 0
        self._stop.set()

    def _waits_for_leader(self) -> bool:
        """Where waiting idles no other machine, a save or a score is of exactly the step that it names."""
        return self._membership.fleet.is_local or len(self._membership.members) == 1

    def _pause(self) -> None:
        with self._membership.changed:
            self._limit = 0
            self._membership.changed.wait_for(lambda: not self._counting)

    def _keep_busy(self, member: MemberState, connection: Connection) -> None:
        ahead = self._counting + len(self._taken)
        is_able = connection.is_open and member.state in (TRAINING, FRESH) and connection is not self.held
        if is_able and connection not in self._stepping and self._cursor.step + ahead < self._limit:
            counts = member.state == TRAINING
            self._stepping.add(connection)
            self._counting += counts
            self._start(member, connection, ahead).add_done_callback(
                functools.partial(self._ended, member, connection, counts)
            )

    def _ended(
        self, member: MemberState, connection: Connection, counts: bool, stepping: Future[Taken]
    ) -> None:
        with self._membership.changed:
            self._stepping.remove(connection)
            self._counting -= counts
            try:
                self._accept(connection, stepping, counts)
                self._keep_busy(member, connection)
            except Exception as error:  # a future would swallow it
                self._membership.fail(error)
            self._membership.changed.notify_all()

    def _average(self) -> None:
        def is_free(connection: Connection) -> bool:
            """A first step compiles, and a slice should not wait for that."""
            return connection.has_done(STEP) and connection is not self.held

        while not self._stop.is_set():
            self._averager.cycle_under_way(is_free, self._stop)

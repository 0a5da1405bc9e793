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
from ferry_core.gpt2.plan import Course, Plan
from ferry_core.gpt2.swarm.averaging import Averager
from ferry_core.gpt2.swarm.fleet import Remote
from ferry_core.gpt2.swarm.link import Link
from ferry_core.gpt2.swarm.roster import FRESH, TRAINING, WATCH_SECONDS, Roster, Seat

STEP = "step"
# A loop that is this far behind the members catches up, and does only once what fell due meanwhile.
BEHIND_SECONDS = 10.0


class Taken(NamedTuple):
    seat: Seat
    loss: float
    learning_rate: float
    tokens_per_second: float
    ended: float


class Pace:
    """What the two paces share: handing out steps, and counting those that end well."""

    def __init__(
        self, roster: Roster, averager: Averager, course: Course, plan: Plan, emit: events.Emit
    ) -> None:
        self._roster, self._averager, self._course, self._emit = roster, averager, course, emit
        self._job, self._tokens = plan.job, plan.tokens_per_step
        self._taken: collections.deque[Taken] = collections.deque()  # and not yet counted
        self._averaged_at = course.step
        self.held: Link | None = None  # the leader takes no steps while it saves, validates or samples

    def begin(self) -> None:
        """Start what runs in the background. The members hold the run's state by now."""

    def advance(self) -> None:
        """Count a step, or return after a short wait for one."""
        raise NotImplementedError

    def settle(self) -> None:
        """Count the steps that have been taken."""
        while self._taken:
            self._count()

    def finish(self) -> None:
        """Come to rest, with every member at the mean."""
        self.settle()
        if self._course.step > self._averaged_at:
            self._averager.cycle_at_rest()
            self._averaged_at = self._course.step

    def close(self) -> None:
        """Stop what `begin` started."""

    def _last_step(self) -> float:
        return math.inf if self._job.steps is None else self._job.steps

    def _next_stop(self) -> float:
        """The next step after which the loop has work for the leader."""
        job, step = self._job, self._course.step
        periods = (job.validation.val_every, job.saving.save_every, job.samples.sample_every)
        return min([self._last_step(), *(step - step % every + every for every in periods if every > 0)])

    def _start(self, seat: Seat, link: Link, ahead: int) -> Future[Taken]:
        batch, clock = self._course.draw(seat.number, ahead)
        windows, began = np.asarray(batch), time.monotonic()

        def step(remote: Remote) -> Taken:
            loss, rate = map(float, remote.step(windows, clock))
            now = time.monotonic()
            return Taken(seat, loss, rate, self._tokens / max(now - began, 1e-9), now)

        return link.submit(STEP, step)

    def _accept(self, link: Link, stepping: Future[Taken], counts: bool) -> None:
        if stepping.exception() is not None:
            return
        taken = stepping.result()
        if not math.isfinite(taken.loss):
            self._roster.mark_sick(taken.seat, link, f"the loss is {taken.loss}")
            return
        taken.seat.record(taken.loss, taken.tokens_per_second)
        if counts:
            self._roster.has_trained = True
            self._taken.append(taken)

    def _count(self) -> None:
        with self._roster.changed:
            seat, loss, rate, speed, _ = self._taken.popleft()
            self._course.count()
            seat.steps += 1
        self._emit(events.Step(self._course.step, loss, rate, speed, self._job.steps, seat.name))


class InStep(Pace):
    """Rounds, in which each member takes a step. Batches, counts and sums all go in the members' order."""

    def __init__(
        self, roster: Roster, averager: Averager, course: Course, plan: Plan, emit: events.Emit
    ) -> None:
        super().__init__(roster, averager, course, plan, emit)
        self._rounds = 0
        self._had_turn: set[Seat] = set()

    def advance(self) -> None:
        if not self._taken:
            self._play()
        if self._taken:
            self._count()

    def _play(self) -> None:
        """The rest of a round, or as much of it as comes before the loop's next stop."""
        with self._roster.changed:
            if not self._roster.changed.wait_for(lambda: self._roster.present(TRAINING), WATCH_SECONDS):
                return
        waiting = [
            (seat, link) for seat, link in self._roster.present(TRAINING) if seat not in self._had_turn
        ]
        players = waiting[: int(min(len(waiting), self._next_stop() - self._course.step))]
        steps = [self._start(seat, link, ahead) for ahead, (seat, link) in enumerate(players)]
        for (seat, link), stepping in zip(players, steps):
            self._accept(link, stepping, counts=True)
            self._had_turn.add(seat)
        if len(players) == len(waiting):
            self._rounds += 1
            self._had_turn.clear()
            if self._rounds % self._job.swarm.sync_every == 0:
                self._averager.cycle_at_rest()
                self._averaged_at = self._course.step + len(self._taken)


class Free(Pace):
    """The original's: a member's next step starts when its last one ends, and averaging goes on beside them."""

    def __init__(
        self, roster: Roster, averager: Averager, course: Course, plan: Plan, emit: events.Emit
    ) -> None:
        super().__init__(roster, averager, course, plan, emit)
        self._stepping: set[Link] = set()
        self._counting = 0  # of those, the steps that will count
        self._limit: float = 0  # no step past this one is handed out
        self._stop = threading.Event()

    def begin(self) -> None:
        self._averaging = self._roster.guarded(self._average)

    def advance(self) -> None:
        changed = self._roster.changed
        with changed:
            self.held = None
            self._limit = self._next_stop() if self._waits_for_leader() else self._last_step()
            for seat, link in self._roster.present(TRAINING, FRESH):
                self._keep_busy(seat, link)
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
        return self._roster.fleet.is_local or len(self._roster.seats) == 1

    def _pause(self) -> None:
        with self._roster.changed:
            self._limit = 0
            self._roster.changed.wait_for(lambda: not self._counting)

    def _keep_busy(self, seat: Seat, link: Link) -> None:
        ahead = self._counting + len(self._taken)
        is_able = link.is_open and seat.state in (TRAINING, FRESH) and link is not self.held
        if is_able and link not in self._stepping and self._course.step + ahead < self._limit:
            counts = seat.state == TRAINING
            self._stepping.add(link)
            self._counting += counts
            self._start(seat, link, ahead).add_done_callback(
                functools.partial(self._ended, seat, link, counts)
            )

    def _ended(self, seat: Seat, link: Link, counts: bool, stepping: Future[Taken]) -> None:
        with self._roster.changed:
            self._stepping.remove(link)
            self._counting -= counts
            try:
                self._accept(link, stepping, counts)
                self._keep_busy(seat, link)
            except Exception as error:  # a future would swallow it
                self._roster.fail(error)
            self._roster.changed.notify_all()

    def _average(self) -> None:
        def is_free(link: Link) -> bool:
            """A first step compiles, and a slice should not wait for that."""
            return link.has_done(STEP) and link is not self.held

        while not self._stop.is_set():
            self._averager.cycle_under_way(is_free, self._stop)

"""How members get their state: the founders from the run's start, and later ones from another member."""

from __future__ import annotations

import concurrent.futures
import contextlib
import operator
import threading
import time
from typing import Iterable, Iterator

from ferry_core.errors import JobFailed
from ferry_core.gpt2 import start
from ferry_core.gpt2.member import in_parts, state_shapes
from ferry_core.gpt2.plan import Plan
from ferry_core.gpt2.swarm.fleet import Lost, Tensors
from ferry_core.gpt2.swarm.link import TRANSFER, Link
from ferry_core.gpt2.swarm.roster import FRESH, JOINING, TRAINING, WATCH_SECONDS, Roster, Seat
from ferry_core.gpt2.swarm.shared import Shared

MUSTER_SECONDS = 30.0  # for servers that were started along with the run
COPIES_AT_ONCE = 2  # each holds a part of the state in the coordinator's memory


class Joining:
    def __init__(self, roster: Roster, shared: Shared) -> None:
        self._roster, self._shared = roster, shared
        self._founders: list[tuple[Seat, Link]] = []
        self._plan: Plan | None = None  # set once the founders are chosen
        self._founded = threading.Event()
        self._copies = threading.Semaphore(COPIES_AT_ONCE)

    def muster(self, wait_for_all: bool) -> None:
        """Connect to those on offer. Fails if there are some and none answers, or if one refuses the job."""
        roster = self._roster
        roster.call_roll()
        roster.watch(self._join)
        deadline = time.monotonic() + min(MUSTER_SECONDS, roster.timeout)
        with roster.changed:
            while True:
                if roster.failure:
                    raise roster.failure
                ready = {seat for seat, link in self._founders if link.is_open}
                absent = [seat for seat in roster.seats.values() if seat not in ready]
                may_go_on = time.monotonic() > deadline or (ready and not wait_for_all)
                if not absent or (may_go_on and all(seat.reason for seat in absent)):
                    break
                roster.changed.wait(WATCH_SECONDS)
        if absent and not ready:
            others = f" (nor do the {len(absent) - 1} others answer)" if len(absent) > 1 else ""
            raise JobFailed(f"{absent[0].name}: {absent[0].reason}{others}")
        for seat in absent:
            roster.note(f"{seat.name}: {seat.reason}; it can join later", warning=True)

    def found(self, plan: Plan) -> None:
        """Load the start, reading it once for all. These members are equal, so none is fresh."""
        roster, weights = self._roster, plan.hparams.weight_shapes()
        with roster.changed:
            self._plan = plan

        def keeping_weights() -> Iterator[Tensors]:
            for part in self._start(plan):
                self._shared.weights.update({name: part[name] for name in part if name in weights})
                yield part

        _fill([link for _, link in self._founders], keeping_weights())
        if plan.start.checkpoint and plan.start.with_optimizer:
            self._shared.restore_momentum(roster.fleet.open_checkpoint(plan.start.checkpoint))
        for seat, link in sorted(self._founders, key=lambda founder: founder[0].number):
            if roster.move(seat, link, TRAINING):
                roster.note(f"{seat.name} trains on {seat.cores}")
        self._founders = []
        self._founded.set()

    def _join(self, seat: Seat) -> None:
        """If the link is cut on the way, the roster tries again later."""
        roster = self._roster
        with contextlib.suppress(Lost):
            link = seat.link or self._connect(seat)
            with roster.changed:
                if not roster.move(seat, link, JOINING):
                    return
                plan = self._plan
                if plan is None:
                    self._founders.append((seat, link))
                    return
            self._founded.wait()
            with self._copies:
                source = self._copy_state(link, plan)
            if roster.move(seat, link, TRAINING if plan.job.swarm.no_averaging else FRESH):
                roster.note(f"{seat.name} has joined, with {source}")

    def _connect(self, seat: Seat) -> Link:
        link, connecting = self._roster.connect(seat)
        seat.cores = connecting.result()
        return link

    def _copy_state(self, link: Link, plan: Plan) -> str:
        """Fill a member from the best source that proves sound, and say which it was."""
        roster, shapes = self._roster, state_shapes(plan.job, plan.hparams)
        for seat, donor in sorted(roster.present(TRAINING), key=lambda each: -each[0].steps):
            if seat.state == TRAINING:
                reads = (operator.methodcaller("read", part) for part in in_parts(shapes))
                with contextlib.suppress(Lost):
                    _fill([link], (donor.submit(TRANSFER, read).result() for read in reads))
                    if link.submit("check", operator.methodcaller("is_finite")).result():
                        return f"the weights and optimizer state of {seat.name}"
                    roster.mark_sick(seat, donor, "its state is not finite")
            if not link.is_open:
                raise Lost("the member is gone")
        if not roster.has_trained:
            _fill([link], self._start(plan))
            return "the starting state"
        _fill([link], self._shared.parts())
        return "the coordinator's copy of the weights and a new optimizer state"

    def _start(self, plan: Plan) -> Iterator[Tensors]:
        return start.tensors(plan.start, plan.job, plan.hparams, self._roster.fleet.open_checkpoint)


def _fill(links: list[Link], parts: Iterable[Tensors]) -> None:
    """Whatever optimizer state the parts do not bring is zero."""
    for link in links:
        link.submit("reset", operator.methodcaller("reset_optimizer"))
    for part in parts:
        concurrent.futures.wait(
            [link.submit(TRANSFER, operator.methodcaller("write", part)) for link in links]
        )

"""How members get their state: the founders from the run's start, and later ones from another member."""

from __future__ import annotations

import concurrent.futures
import contextlib
import operator
import threading
import time
from typing import Iterable, Iterator

from ferry_core.checkpoints import in_parts
from ferry_core.errors import JobFailed
from ferry_core.gpt2.member import state_shapes
from ferry_core.gpt2.plan import Plan, starting_tensors
from ferry_core.gpt2.swarm.averaging import AveragedWeights
from ferry_core.gpt2.swarm.connection import TRANSFER, Connection
from ferry_core.gpt2.swarm.fleet import MemberLost, Tensors
from ferry_core.gpt2.swarm.membership import FRESH, JOINING, TRAINING, WATCH_SECONDS, Membership, MemberState

CONNECT_SECONDS = 30.0  # for servers that were started along with the run


class Joining:
    def __init__(self, membership: Membership, averaged: AveragedWeights) -> None:
        self._membership, self._averaged = membership, averaged
        self._founders: list[tuple[MemberState, Connection]] = []
        self._plan: Plan | None = None  # set once the founders are chosen
        self._founded = threading.Event()
        self._copying = threading.Lock()  # a copy holds a part of the state in the coordinator's memory

    def connect(self, wait_for_all: bool) -> None:
        """Connect to those on offer. Fails if there are some and none answers, or if one refuses the job."""
        membership = self._membership
        membership.refresh()
        membership.watch(self._join)
        deadline = time.monotonic() + min(CONNECT_SECONDS, membership.timeout)
        with membership.changed:
            while True:
                if membership.failure:
                    raise membership.failure
                ready = {member for member, connection in self._founders if connection.is_open}
                absent = [member for member in membership.members.values() if member not in ready]
                may_go_on = time.monotonic() > deadline or (ready and not wait_for_all)
                if not absent or (may_go_on and all(member.reason for member in absent)):
                    break
                membership.changed.wait(WATCH_SECONDS)
        if absent and not ready:
            others = f" (nor do the {len(absent) - 1} others answer)" if len(absent) > 1 else ""
            raise JobFailed(f"{absent[0].name}: {absent[0].reason}{others}")
        for member in absent:
            membership.note(f"{member.name}: {member.reason}; it can join later", warning=True)

    def found(self, plan: Plan) -> None:
        """Load the start, reading it once for all. These members are equal, so none is fresh."""
        membership, weights = self._membership, plan.hparams.weight_shapes()
        with membership.changed:
            self._plan = plan

        def keeping_weights() -> Iterator[Tensors]:
            for part in self._start(plan):
                self._averaged.weights.update({name: part[name] for name in part if name in weights})
                yield part

        _fill([connection for _, connection in self._founders], keeping_weights())
        if plan.start.checkpoint and plan.start.with_optimizer:
            self._averaged.restore_momentum(membership.fleet.open_checkpoint(plan.start.checkpoint))
        for member, connection in sorted(self._founders, key=lambda founder: founder[0].number):
            if membership.move(member, connection, TRAINING):
                membership.note(f"{member.name} trains on {member.cores}")
        self._founders = []
        self._founded.set()

    def _join(self, member: MemberState) -> None:
        """If the connection is cut on the way, the membership tries again later."""
        membership = self._membership
        with contextlib.suppress(MemberLost):
            connection = member.connection or self._connect(member)
            with membership.changed:
                if not membership.move(member, connection, JOINING):
                    return
                plan = self._plan
                if plan is None:
                    self._founders.append((member, connection))
                    return
            self._founded.wait()
            with self._copying:
                source = self._copy_state(connection, plan)
            if membership.move(member, connection, TRAINING if plan.job.swarm.no_averaging else FRESH):
                membership.note(f"{member.name} has joined, with {source}")

    def _connect(self, member: MemberState) -> Connection:
        connection, connecting = self._membership.connect(member)
        member.cores = connecting.result()
        return connection

    def _copy_state(self, connection: Connection, plan: Plan) -> str:
        """Fill a member from the best source that proves sound, and say which it was."""
        membership, shapes = self._membership, state_shapes(plan.job, plan.hparams)
        for member, donor in sorted(membership.present(TRAINING), key=lambda each: -each[0].steps):
            if member.state == TRAINING:
                reads = (operator.methodcaller("read", part) for part in in_parts(shapes))
                with contextlib.suppress(MemberLost):
                    _fill([connection], (donor.submit(TRANSFER, read).result() for read in reads))
                    if connection.submit("check", operator.methodcaller("is_finite")).result():
                        return f"the weights and optimizer state of {member.name}"
                    membership.mark_sick(member, donor, "its state is not finite")
            if not connection.is_open:
                raise MemberLost("the member is gone")
        if not membership.has_trained:
            _fill([connection], self._start(plan))
            return "the starting state"
        _fill([connection], self._averaged.parts())
        return "the coordinator's copy of the weights and a new optimizer state"

    def _start(self, plan: Plan) -> Iterator[Tensors]:
        return starting_tensors(plan.start, plan.job, plan.hparams, self._membership.fleet.open_checkpoint)


def _fill(connections: list[Connection], parts: Iterable[Tensors]) -> None:
    """Whatever optimizer state the parts do not bring is zero."""
    for connection in connections:
        connection.submit("reset", operator.methodcaller("reset_optimizer"))
    for part in parts:
        concurrent.futures.wait(
            [connection.submit(TRANSFER, operator.methodcaller("write", part)) for connection in connections]
        )

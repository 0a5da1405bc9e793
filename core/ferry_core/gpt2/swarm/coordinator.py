"""The swarm as the training loop sees it, and the member that stands for it."""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
import threading
from pathlib import Path
from typing import Any, Callable, Iterator, NamedTuple, Sequence, TypeVar

import numpy as np

from ferry_core import allocator, events
from ferry_core.checkpoints import in_parts
from ferry_core.errors import UserError
from ferry_core.gpt2 import loop
from ferry_core.gpt2.loop import NoLiveMember
from ferry_core.gpt2.member import Sampling, Scores, state_shapes
from ferry_core.gpt2.plan import Cursor, Plan
from ferry_core.gpt2.swarm import commands
from ferry_core.gpt2.swarm.averaging import AveragedWeights, Averager
from ferry_core.gpt2.swarm.commands import ControlFolder
from ferry_core.gpt2.swarm.connection import TRANSFER, Connection
from ferry_core.gpt2.swarm.fleet import Fleet, MemberLost, Tensors
from ferry_core.gpt2.swarm.joining import Joining
from ferry_core.gpt2.swarm.membership import TRAINING, Membership, MemberState
from ferry_core.gpt2.swarm.scheduler import Asynchronous, LockStep, Scheduler
from ferry_core.gpt2.swarm_options import Swarm

T = TypeVar("T")


class Ending(NamedTuple):
    step: int
    was_told_to_quit: bool


class ConnectedSwarm:
    """A swarm whose members are connected and hold nothing yet. Making one writes nothing, and may be refused."""

    def __init__(self, fleet: Fleet, options: Swarm) -> None:
        if not fleet.is_local:  # there may be hundreds of members, and each gets a thread
            allocator.share_one_arena()
        self.membership, self.averaged = Membership(fleet, options.member_timeout), AveragedWeights(options)
        self.joining = Joining(self.membership, self.averaged)
        try:
            self.joining.connect(wait_for_all=bool(options.sync_every))
        except BaseException:
            self.close()
            raise

    def train(self, plan: Plan, emit: events.Emit) -> Ending:
        with self.coordinating(Cursor(plan), plan, emit) as group:
            control_folder = ControlFolder(plan.folder, group.status, group.execute)
            with control_folder.watching():
                return Ending(group.train(), group.is_quitting)

    @contextlib.contextmanager
    def coordinating(self, cursor: Cursor, plan: Plan, emit: events.Emit) -> Iterator[Coordinator]:
        with contextlib.closing(self), contextlib.closing(Coordinator(self, cursor, plan, emit)) as group:
            yield group

    def close(self) -> None:
        self.membership.close()


class Coordinator(loop.MemberGroup):
    """Only the loop's thread emits; `status` and `execute` are for any thread."""

    def __init__(self, swarm: ConnectedSwarm, cursor: Cursor, plan: Plan, emit: events.Emit) -> None:
        self.membership, self.averaged, self._joining = swarm.membership, swarm.averaged, swarm.joining
        super().__init__(cursor, plan, self.membership.fleet.backend, emit)
        self.averager = Averager(self.membership, self.averaged, plan)
        scheduler = LockStep if plan.job.swarm.sync_every else Asynchronous
        self._scheduler = scheduler(self.membership, self.averager, cursor, plan, emit)
        self._save_commands: list[str] = []
        self._executing = threading.Lock()
        self._by_loss = self._is_deserted = self.is_quitting = False

    def load(self, stop: threading.Event) -> None:
        self.membership.stop = stop
        self._joining.found(self._plan)
        self._scheduler.begin()
        self._report()

    def advance(self, limit: int | None) -> bool:
        self._scheduler.advance(math.inf if limit is None else limit)
        self._report()
        return True

    def settle(self, is_last: bool) -> None:
        (self._scheduler.finish if is_last else self._scheduler.settle)()
        self._report()

    def leader(self) -> Leader:
        return Leader(self.membership, self._scheduler, self.averaged, self._plan, self._by_loss)

    def agree(self, stop: bool, save: bool) -> Sequence[bool]:
        with self._executing:
            commanded, self._save_commands = self._save_commands, []
        self._by_loss = "save_lowest_loss" in commanded
        was_deserted, self._is_deserted = self._is_deserted, not self.membership.present(TRAINING)
        if self._is_deserted and not was_deserted:
            save = save or self.membership.has_trained
            self._emit(events.Note("no member is training; the run waits for one", warning=True))
        return stop or self.is_quitting, save or bool(commanded)

    def close(self) -> None:
        self._scheduler.close()

    def _report(self) -> None:
        while self.membership.notes:
            self._emit(self.membership.notes.popleft())
        if self.membership.failure:
            raise self.membership.failure

    def status(self) -> dict[str, Any]:
        with self.membership.changed:
            members = [_describe(member) for member in self.membership.members.values()]
        return {
            "backend": self.membership.fleet.backend,
            "step": self._cursor.step,
            "learning_rate": self._rate(),
            "tokens_per_second": round(sum(member["tokens_per_second"] for member in members), 1),
            "cycles": self.averager.cycles,
            "cycle_seconds": round(self.averager.cycle_seconds, 3),
            "bytes_moved": self.averager.bytes_moved,
            "members": members,
        }

    def execute(self, command: str, values: Sequence[str]) -> str:
        """Carry out a checked order, and say what was done."""
        with self._executing:
            answer = self._carry_out(command, values)
        self.membership.note(answer)
        return answer

    def _carry_out(self, command: str, values: Sequence[str]) -> str:
        if command in ("save", "save_lowest_loss"):
            self._save_commands.append(command)
            return "Saving"
        if command == "quit":
            self.is_quitting = True
            return "Saving, and then quitting"
        if command in ("add", "remove"):
            names = (self.membership.add if command == "add" else self.membership.remove)(values)
            return f"{'Adding' if command == 'add' else 'Removed'} {', '.join(names)}"
        if command.startswith("print_"):
            return "\n".join(commands.summary(self.status()))
        base = self._plan.job.schedule.learning_rate
        if not base:
            raise UserError("the run's --learning_rate is 0, and commands can only scale it")
        if command == "learning_rate":
            self._cursor.rate_scale = float(values[0]) / base
        else:
            self._cursor.rate_scale *= commands.RATE_FACTORS[command]
        return f"The learning rate is now {self._rate():.4g}"

    def _rate(self) -> float:
        """Under a schedule, its peak."""
        return self._plan.job.schedule.learning_rate * self._cursor.rate_scale


def _describe(member: MemberState) -> dict[str, Any]:
    return {
        "name": member.name,
        "state": member.state,
        "steps": member.steps,
        "loss": member.loss,
        "tokens_per_second": round(member.tokens_per_second, 1),
        "cores": member.cores and member.cores.partition(", products in ")[0],
        "pid": member.connection.remote.pid
        if member.connection and member.connection.has_done("connect")
        else None,
        "reason": member.reason or None,
    }


class Leader:
    """The member that saves, validates and samples for the swarm. If it dies meanwhile, another takes over.

    As in the original, it is the one with the most steps. See `ferry_core.gpt2.loop.Leader`.
    """

    def __init__(
        self,
        membership: Membership,
        scheduler: Scheduler,
        averaged: AveragedWeights,
        plan: Plan,
        by_loss: bool = False,
    ) -> None:
        self._membership, self._scheduler, self._averaged, self._by_loss = (
            membership,
            scheduler,
            averaged,
            by_loss,
        )
        self._shapes = state_shapes(plan.job, plan.hparams)
        self._chosen: tuple[MemberState, Connection] | None = None

    def is_finite(self) -> bool:
        """`save` passes over members that are not, and the shared weights always are."""
        return True

    def score(self, tokens: np.ndarray, positions: np.ndarray | None = None) -> Scores:
        return self._ask(
            lambda connection: connection.submit(
                "score", lambda remote: remote.score(tokens, positions)
            ).result()
        )

    def generate(
        self, prompts: np.ndarray, length: int, sampling: Sampling, seed: int
    ) -> Iterator[np.ndarray]:
        def columns(connection: Connection) -> list[np.ndarray]:
            # A call for each token, so that each has a deadline, however long the sample.
            tokens = connection.submit(
                "sample", lambda remote: remote.generate(prompts, length, sampling, seed)
            ).result()
            return [connection.submit("token", lambda _: next(tokens)).result() for _ in range(length)]

        return iter(self._ask(columns))

    def save_graph(self, folder: Path) -> None:
        self._ask(
            lambda connection: connection.submit("graph", lambda remote: remote.save_graph(folder)).result()
        )

    def save(self, path: Path, extras: Tensors) -> None:
        """The state comes over the connection, so no member needs to see the run's folder."""
        extras = {**extras, **self._averaged.momentum_to_save()}
        write = self._membership.fleet.write_checkpoint

        def from_member(connection: Connection) -> None:
            reads = (operator.methodcaller("read", part) for part in in_parts(self._shapes))
            parts = (self._sound(connection.submit(TRANSFER, read).result()) for read in reads)
            write(path, [*self._shapes, *extras], itertools.chain(parts, [extras]))

        try:
            self._ask(from_member, is_save=True)
        except NoLiveMember:
            if self._membership.failure:
                raise self._membership.failure from None
            write(path, [*self._averaged.weights, *extras], itertools.chain(self._averaged.parts(), [extras]))

    def wait_for_save(self) -> None:
        """`save` has already waited."""

    def _sound(self, part: Tensors) -> Tensors:
        for name, value in part.items():
            if self._chosen and not np.isfinite(value).all():
                self._membership.mark_sick(*self._chosen, f"{name} is not finite")
                raise MemberLost(name)
        return part

    def _ask(self, work: Callable[[Connection], T], is_save: bool = False) -> T:
        # Bounded, because members that the work itself brings down would keep coming back for more.
        for _ in range(len(self._membership.members)):
            with self._membership.changed:
                able = self._membership.present(TRAINING)
                if not able or (self._membership.stop.is_set() and not is_save):
                    break
                if self._chosen is None or self._chosen not in able:
                    self._chosen = min(
                        able, key=lambda each: each[0].running_loss if self._by_loss else -each[0].steps
                    )
                connection = self._scheduler.held = self._chosen[1]
            with contextlib.suppress(MemberLost):
                return work(connection)
        raise NoLiveMember

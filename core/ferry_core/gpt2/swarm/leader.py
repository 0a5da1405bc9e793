"""The member that saves, validates and samples for the swarm. If it dies meanwhile, another takes over."""

from __future__ import annotations

import contextlib
import itertools
import operator
from pathlib import Path
from typing import Callable, Iterator, TypeVar

import numpy as np

from ferry_core.checkpoints import in_parts
from ferry_core.gpt2.loop import NoLiveMember
from ferry_core.gpt2.member import Sampling, Scores, state_shapes
from ferry_core.gpt2.plan import Plan
from ferry_core.gpt2.swarm.averaging import AveragedWeights
from ferry_core.gpt2.swarm.connection import TRANSFER, Connection
from ferry_core.gpt2.swarm.fleet import MemberLost, Tensors
from ferry_core.gpt2.swarm.membership import TRAINING, Membership, MemberState
from ferry_core.gpt2.swarm.scheduler import Scheduler

T = TypeVar("T")


class Leader:
    """See `ferry_core.gpt2.loop.Leader`. As in the original, it is the member with the most steps."""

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

"""The member that saves, validates and samples for the swarm. If it dies meanwhile, another takes over."""

from __future__ import annotations

import contextlib
import itertools
import operator
from pathlib import Path
from typing import Callable, Iterator, TypeVar

import numpy as np

from ferry_core.gpt2.loop import Unattended
from ferry_core.gpt2.member import Sampling, Scores, in_parts, state_shapes
from ferry_core.gpt2.plan import Plan
from ferry_core.gpt2.swarm.fleet import Lost, Tensors
from ferry_core.gpt2.swarm.link import TRANSFER, Link
from ferry_core.gpt2.swarm.pace import Pace
from ferry_core.gpt2.swarm.roster import TRAINING, Roster, Seat
from ferry_core.gpt2.swarm.shared import Shared

T = TypeVar("T")


class Leader:
    """See `ferry_core.gpt2.saves.Leader`. As in the original, it is the member with the most steps."""

    def __init__(self, roster: Roster, pace: Pace, shared: Shared, plan: Plan, by_loss: bool = False) -> None:
        self._roster, self._pace, self._shared, self._by_loss = roster, pace, shared, by_loss
        self._shapes = state_shapes(plan.job, plan.hparams)
        self._chosen: tuple[Seat, Link] | None = None
        self.backend = roster.fleet.backend

    def is_finite(self) -> bool:
        """`save` passes over members that are not, and the shared weights always are."""
        return True

    def score(self, tokens: np.ndarray, positions: np.ndarray | None = None) -> Scores:
        return self._ask(
            lambda link: link.submit("score", lambda remote: remote.score(tokens, positions)).result()
        )

    def generate(
        self, prompts: np.ndarray, length: int, sampling: Sampling, seed: int
    ) -> Iterator[np.ndarray]:
        def columns(link: Link) -> list[np.ndarray]:
            # A call for each token, so that each has a deadline, however long the sample.
            tokens = link.submit(
                "sample", lambda remote: remote.generate(prompts, length, sampling, seed)
            ).result()
            return [link.submit("token", lambda _: next(tokens)).result() for _ in range(length)]

        return iter(self._ask(columns))

    def save_graph(self, folder: Path) -> None:
        self._ask(lambda link: link.submit("graph", lambda remote: remote.save_graph(folder)).result())

    def save(self, path: Path, extras: Tensors) -> None:
        """The state comes over the link, so no member needs to see the run's folder."""
        extras = {**extras, **self._shared.momentum_to_save()}
        write = self._roster.fleet.write_checkpoint

        def from_member(link: Link) -> None:
            reads = (operator.methodcaller("read", part) for part in in_parts(self._shapes))
            parts = (self._sound(link.submit(TRANSFER, read).result()) for read in reads)
            write(path, [*self._shapes, *extras], itertools.chain(parts, [extras]))

        try:
            self._ask(from_member)
        except Unattended:
            if self._roster.failure:
                raise self._roster.failure from None
            write(path, [*self._shared.weights, *extras], itertools.chain(self._shared.parts(), [extras]))

    def wait_for_save(self) -> None:
        """`save` has already waited."""

    def _sound(self, part: Tensors) -> Tensors:
        for name, value in part.items():
            if self._chosen and not np.isfinite(value).all():
                self._roster.mark_sick(*self._chosen, f"{name} is not finite")
                raise Lost(name)
        return part

    def _ask(self, work: Callable[[Link], T]) -> T:
        # Bounded, because members that the work itself brings down would keep coming back for more.
        for _ in range(len(self._roster.seats)):
            with self._roster.changed:
                able = self._roster.present(TRAINING)
                if not able:
                    break
                if self._chosen is None or self._chosen not in able:
                    self._chosen = min(
                        able, key=lambda each: each[0].running_loss if self._by_loss else -each[0].steps
                    )
                link = self._pace.held = self._chosen[1]
            with contextlib.suppress(Lost):
                return work(link)
        raise Unattended

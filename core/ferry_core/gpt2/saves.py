"""Saving a run: when it is due, and what follows once a checkpoint is whole."""

from __future__ import annotations

import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Callable, Iterator, Mapping

import numpy as np

from ferry_core import checkpoints, events, files
from ferry_core.checkpoints import BEST_FILE, BEST_FOLDER
from ferry_core.errors import JobFailed
from ferry_core.gpt2.member import Protocol, Sampling, Scores
from ferry_core.gpt2.plan import Plan, Position


class Leader(Protocol):
    """The part of a `Member` that stands for a whole run."""

    backend: str

    def is_finite(self) -> bool: ...

    def score(self, tokens: np.ndarray, positions: np.ndarray | None = None) -> Scores: ...

    def generate(
        self, prompts: np.ndarray, length: int, sampling: Sampling, seed: int
    ) -> Iterator[np.ndarray]: ...

    def save(self, path: Path, extras: Mapping[str, np.ndarray]) -> None: ...

    def wait_for_save(self) -> None: ...

    def save_graph(self, folder: Path) -> None: ...


class Saves:
    """At most one save is under way. Older checkpoints go only after it is whole."""

    def __init__(self, plan: Plan, emit: events.Emit) -> None:
        self._plan, self._emit = plan, emit
        self._saved_step = plan.start.position.step if plan.start.resumed else None
        self._saved_at = time.monotonic()
        self._waiter = ThreadPoolExecutor(1)
        self._under_way: Future[events.Saved] | None = None
        self._best_loss = plan.best_loss

    def is_overdue(self) -> bool:
        return 0 < self._plan.job.saving.save_time * 60 <= time.monotonic() - self._saved_at

    def save(self, member: Leader, position: Position) -> None:
        self._saved_at = time.monotonic()
        if position.step == self._saved_step:
            return
        self._saved_step = position.step
        folder = self._plan.folder

        def tidy() -> None:
            # The original wrote the examples seen so far, and resumed from one more.
            files.write_text(folder / "counter", f"{position.counter - 1}\n")
            checkpoints.prune(folder, max(self._plan.job.saving.max_to_keep, 0))

        self._begin(member, position, folder, tidy)

    def save_if_best(self, member: Leader, position: Position, loss: float) -> None:
        folder = self._plan.folder / BEST_FOLDER
        path = checkpoints.path_for(folder, position.step, member.backend)
        if not loss < self._best_loss or any(each.path == path for each in checkpoints.stored(folder)):
            return
        self._best_loss = loss

        def tidy() -> None:
            files.write_json(folder / BEST_FILE, {"step": position.step, "val_loss": loss})
            checkpoints.discard(folder, [each for each in checkpoints.own(folder) if each.path != path])
            checkpoints.prune(folder, keep=1)

        self._begin(member, position, folder, tidy)

    def _begin(self, member: Leader, position: Position, folder: Path, tidy: Callable[[], None]) -> None:
        self.finish()
        # A loss comes from before its update, so a finite loss does not vouch for the weights after it.
        if not member.is_finite():
            raise JobFailed(
                f"the weights are not finite after step {position.step}; the run stops without saving them"
            )
        path = checkpoints.path_for(folder, position.step, member.backend)
        if self._plan.is_writer:
            checkpoints.reserve(path)
        member.save(path, position.to_tensors())

        def wait() -> events.Saved:
            member.wait_for_save()
            if self._plan.is_writer:
                tidy()
            return events.Saved(position.step, str(path))

        self._under_way = self._waiter.submit(wait)

    def poll(self) -> None:
        """Report a save that has ended meanwhile, or raise its error."""
        if self._under_way and self._under_way.done():
            self.finish()

    def finish(self) -> None:
        under_way, self._under_way = self._under_way, None
        if under_way:
            self._emit(under_way.result())

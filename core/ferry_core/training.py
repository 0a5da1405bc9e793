"""The one training loop, with its reports and its saves.

A trainer that ferry drives is a `Trainer`, and goes to `train`. Where TensorFlow drives, a hook calls the
`StepReporter` and the `CheckpointManager` itself.
"""

from __future__ import annotations

import abc
import math
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Callable, NamedTuple, Optional, Sequence

import numpy as np

from ferry_core import checkpoints, events, files
from ferry_core.errors import JobFailed
from ferry_core.stopping import stop_request

Wait = Callable[[], None]
# Writes a checkpoint. If that goes on in the background, it returns what waits for it, on any thread.
Write = Callable[[Path], Optional[Wait]]


class Diverged(JobFailed):
    """A step's loss or gradient norm is not finite."""


class Metrics(NamedTuple):
    """Of one call: each is a scalar, or has an entry for each of its steps. They may still be on a device."""

    loss: Any
    learning_rate: Any = math.nan
    gradient_norm: Any = 0.0


class StepReporter:
    """Checks each step's metrics, and emits them with the speed."""

    def __init__(
        self, emit: events.Emit, last_step: int | None, peak_tokens_per_second: float | None = None
    ) -> None:
        self._emit, self._last_step, self._peak = emit, last_step, peak_tokens_per_second
        self._under_way: tuple[int, Callable[[], Metrics], int] | None = None
        self._since = time.monotonic()

    def start_clock(self) -> None:
        """Call this before a step, so that time spent on saves and samples does not count against it."""
        if self._under_way is None:
            self._since = time.monotonic()

    def defer(self, step: int, read: Callable[[], Metrics], tokens: int = 0) -> None:
        """Report a call once the next has started, so that the devices never wait for a log line."""
        self.flush()
        self._under_way = step, read, tokens

    def flush(self) -> None:
        """Wait for the deferred call, and report it."""
        if self._under_way is not None:
            (step, read, tokens), self._under_way = self._under_way, None
            self.report(step, read(), tokens)

    def report(self, step: int, metrics: Metrics, tokens: int = 0) -> None:
        """Report a call that ended with `step`, and read `tokens` in all."""
        self.flush()
        columns = np.broadcast_arrays(*(np.asarray(each, np.float64).ravel() for each in metrics))
        now = time.monotonic()
        speed, self._since = tokens / max(now - self._since, 1e-9), now
        share = speed / self._peak if self._peak else None
        rows = np.transpose(columns).tolist()
        for number, (loss, rate, norm) in enumerate(rows, step - len(rows) + 1):
            for name, value in (("loss", loss), ("gradient norm", norm)):
                if not math.isfinite(value):
                    raise Diverged(
                        f"training diverged: the {name} is {value} at step {number}; "
                        "the run stops, and its checkpoints are untouched"
                    )
            self._emit(events.Step(number, loss, rate, speed, self._last_step, share_of_peak=share))


class SavePolicy(NamedTuple):
    """When to save, and how many saves stay. 0 or less turns a limit off."""

    every: int = 0
    minutes: float = 0
    keep: int = 0


class CheckpointManager:
    """Reserves, writes and prunes. At most one save is under way, and older ones go only once it is whole."""

    def __init__(
        self,
        folder: Path,
        backend: str,
        policy: SavePolicy,
        emit: events.Emit,
        saved_step: int | None = None,
        is_writer: bool = True,
    ) -> None:
        """`saved_step` needs no save. Every host of a pod may write its part, but one tends the folder."""
        self.policy = policy
        self._folder, self._backend, self._emit, self._is_writer = folder, backend, emit, is_writer
        self._saved_step, self._saved_at = saved_step, time.monotonic()
        self._waiter = ThreadPoolExecutor(1)
        self._under_way: Future[events.Saved] | None = None

    def is_overdue(self) -> bool:
        return 0 < self.policy.minutes * 60 <= time.monotonic() - self._saved_at

    def save(self, step: int, write: Write) -> None:
        if step != self._saved_step:
            self._saved_step = step
            self._begin(
                self._folder, step, write, lambda: checkpoints.prune(self._folder, max(self.policy.keep, 0))
            )
        self._saved_at = time.monotonic()

    def save_as_best(self, step: int, write: Write, val_loss: float) -> None:
        """Replace the checkpoint under `best/`."""
        folder = self._folder / checkpoints.BEST_FOLDER
        path = checkpoints.path_for(folder, step, self._backend)

        def replace_former() -> None:
            files.write_json(folder / checkpoints.BEST_FILE, {"step": step, "val_loss": val_loss})
            checkpoints.discard(folder, [each for each in checkpoints.own(folder) if each.path != path])
            checkpoints.prune(folder, keep=1)

        if all(each.path != path for each in checkpoints.stored(folder)):
            self._begin(folder, step, write, replace_former)

    def poll(self) -> None:
        """Report a save that has ended meanwhile, or raise its error."""
        if self._under_way and self._under_way.done():
            self.finish()

    def finish(self) -> None:
        """Wait for the save that is under way, and report it."""
        under_way, self._under_way = self._under_way, None
        if under_way:
            self._emit(under_way.result())

    def _begin(self, folder: Path, step: int, write: Write, prune: Callable[[], None]) -> None:
        self.finish()
        path = checkpoints.path_for(folder, step, self._backend)
        if self._is_writer:
            checkpoints.reserve(path)
        wait = write(path)

        def complete() -> events.Saved:
            if wait:
                wait()
            if self._is_writer:
                prune()
            return events.Saved(step, str(path))

        if wait:
            self._under_way = self._waiter.submit(complete)
        else:
            self._emit(complete())


class Trainer(abc.ABC):
    """A model with its data, as the loop sees it. Only the abstract methods must be written."""

    reporter: StepReporter
    saves: CheckpointManager

    @property
    @abc.abstractmethod
    def step(self) -> int:
        """The steps that the run has taken, those under way included."""

    @abc.abstractmethod
    def advance(self, limit: int | None) -> bool:
        """Train on, for one step or many, and tell `reporter`. False if the data has ended.

        The loop next has work after step `limit`.
        """

    @abc.abstractmethod
    def write(self, path: Path) -> Wait | None:
        """A `Write` of the present state. It must refuse weights that are not finite."""

    def begin(self, stop: threading.Event) -> None:
        """Do what comes before the first step. A signal will set `stop`."""

    def agree(self, stop: bool, save: bool) -> Sequence[bool]:
        """Whether to stop and to save. A pod's hosts must decide alike, and a swarm has reasons of its own."""
        return stop, save

    def settle(self, is_last: bool) -> None:
        """Count the steps that others have under way, ahead of a save that is off the schedule or is the last."""

    def is_intact_after(self, error: Exception) -> bool:
        """Whether the state is still that of `step`, so that the run can save before it fails."""
        return False


class Hook(NamedTuple):
    """Work to do every so many steps; with 0 or less, never."""

    every: int
    run: Callable[[], None]


NEVER = Hook(0, lambda: None)


class Reached(NamedTuple):
    """Where a stretch of training ended. That step is saved."""

    step: int
    stopped: bool  # a signal asked to stop, if only during the last step or save


def train(
    trainer: Trainer, last_step: int | None, validation: Hook = NEVER, sampling: Hook = NEVER
) -> Reached:
    """Train to `last_step`, to the end of the data, or until a signal asks to stop. Then save."""
    reporter, saves = trainer.reporter, trainer.saves
    periods = [every for every in (saves.policy.every, validation.every, sampling.every) if every > 0]

    def is_finished() -> bool:
        return last_step is not None and trainer.step >= last_step

    def limit() -> int | None:
        due = [(trainer.step // every + 1) * every for every in periods]
        return min(due if last_step is None else [*due, last_step], default=None)

    def is_due(every: int) -> bool:
        return every > 0 and trainer.step // every > before // every

    def run(hook: Hook) -> None:
        if is_due(hook.every):
            reporter.flush()
            hook.run()

    def save() -> None:
        reporter.flush()  # a step whose loss is not finite is never saved
        saves.save(trainer.step, trainer.write)

    with stop_request() as stop:
        trainer.begin(stop)
        stopping = False
        try:
            while not stopping and not is_finished():
                before = trainer.step
                reporter.start_clock()
                if not trainer.advance(limit()):
                    break
                stopping, overdue = trainer.agree(stop.is_set(), saves.is_overdue())
                if overdue:
                    trainer.settle(is_last=False)
                if stopping or is_finished():
                    trainer.settle(is_last=True)
                if stopping:  # first, since the machine may be about to go
                    save()
                run(validation)  # before the save, since a resume would not make up for it
                if overdue or is_due(saves.policy.every):
                    save()
                if not stopping:
                    run(sampling)
                saves.poll()
            save()
        except Exception as error:
            if trainer.is_intact_after(error):
                save()
            raise
        finally:
            saves.finish()
        return Reached(trainer.step, stopping or stop.is_set())

"""The training loop of a graph, on either back end and from any source of batches."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ferry.graph.options import Saving
from ferry.graph.saves import Position
from ferry.graph.sources import Source
from ferry_core import events
from ferry_core.errors import JobFailed, UserError
from ferry_core.stopping import stop_request
from ferry_graph import Step
from ferry_graph.runner import Result, Runner


@dataclass
class Loop:
    step: Step
    runner: Runner
    source: Source
    saving: Saving
    save: Callable[[Position], object] | None  # returns the save's path. Of a pod only the first host saves
    emit: events.Emit
    begin: Callable[[], None] = lambda: None  # called once the first step has proved to run
    any_host: Callable[..., Sequence[bool]] = lambda *flags: flags  # a pod's hosts must stop at the same step

    def run(self, position: Position, last: int | None) -> tuple[int, bool]:
        """Train to step `last`, to the end of the data, or until a signal. Saves.

        Returns the step reached, and whether a signal cut the run short.
        """
        first, saved, saved_at = position.step, position.step, time.monotonic()
        reporter = _Reporter(self.step, self.source.tokens, last, self.emit)
        batches = itertools.islice(self.source.items, None if last is None else last - first)

        def save() -> None:
            nonlocal saved, saved_at
            reporter.flush()
            if self.save and position.step != saved:
                self.emit(events.Saved(position.step, str(self.save(position))))
                saved, saved_at = position.step, time.monotonic()

        with stop_request() as stop:
            while not (is_stopping := self.any_host(stop.is_set())[0]):
                item = None
                try:
                    if (item := next(batches, None)) is None:
                        break
                    result = self.runner.train(item[0], position.step)
                except (UserError, JobFailed) as error:
                    if item is None or isinstance(
                        error, UserError
                    ):  # no variable has changed since the last step
                        save()
                    raise
                if position.step == first:
                    self.begin()
                position = Position(position.step + 1, {**position.data, **item[1]})
                reporter.add(position.step, result)
                every, minutes = self.saving.save_every, self.saving.save_time
                if (
                    every > 0 and position.step % every == 0
                ) or 0 < minutes * 60 <= time.monotonic() - saved_at:
                    save()
            save()
            return position.step, is_stopping and position.step != last


class _Reporter:
    """Reads each step's loss once the next has started, so that the devices never wait for a log line."""

    def __init__(self, step: Step, tokens: int, last: int | None, emit: events.Emit) -> None:
        self._step, self._tokens, self._last, self._emit = step, tokens, last, emit
        self._under_way: tuple[int, Result] | None = None
        self._since, self._has_warned = time.monotonic(), False

    def add(self, number: int, result: Result) -> None:
        self.flush()
        self._under_way = number, result

    def flush(self) -> None:
        if self._under_way is None:
            return
        (number, result), self._under_way = self._under_way, None
        if self._step.loss not in result:
            raise JobFailed(f"the loss, {self._step.loss}, lies in a branch that step {number} did not take")
        if not math.isfinite(loss := result.scalar(self._step.loss)):
            raise JobFailed(
                f"the loss is {loss} at step {number}; the run stops, and its checkpoints are untouched"
            )
        name = self._step.learning_rate
        rate = result.scalar(name) if name and name in result else math.nan
        if rate == 0 and number > 1 and not self._has_warned and name not in self._step.constants:
            self._has_warned = True
            text = f"the graph's learning rate is 0 at step {number}, so no weight moves; --learning_rate replaces it"
            self._emit(events.Note(text, warning=True))
        now = time.monotonic()
        seconds, self._since = max(now - self._since, 1e-9), now
        self._emit(events.Step(number, loss, rate, self._tokens / seconds, self._last))

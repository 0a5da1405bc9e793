"""Events as a person sees them. They go to standard error, which leaves standard output to results."""

from __future__ import annotations

import json
import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich import progress
from rich.console import Console
from rich.filesize import decimal

from ferry_core import events
from ferry_launch import streams

LOG_SECONDS = 10.0  # between progress lines, where there is no terminal to draw a bar on


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=str))


@contextmanager
def showing() -> Iterator[events.Emit]:
    """An `Emit` that draws a progress bar on a terminal, and writes plain lines to a log."""
    display = _Display()
    try:
        yield display.show
    finally:
        display.end_bar()


class _Display:
    def __init__(self) -> None:
        stream: Any = streams.Lossy(sys.stderr)
        self._console = Console(file=stream, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar: progress.Progress | None = None
        self._label = ""
        self._logged_at = time.monotonic()

    def show(self, event: events.Event) -> None:
        match event:
            case events.Note(text, warning=True):
                self._console.print(f"WARNING: {text}", style="bold yellow")
            case events.Note(text):
                self._console.print(text)
            case events.Saved(step, path):
                self._console.print(f"step {step}: saved {path}")
            case events.Validation(step, scores):
                self._console.print(f"step {step}: " + ", ".join(f"{k} {v:.4f}" for k, v in scores.items()))
            case events.Progress(label, done, total, unit):
                amounts = [
                    decimal(n) if unit == "bytes" else f"{n:,}" for n in (done, total) if n is not None
                ]
                detail = " of ".join(amounts) + ("" if unit == "bytes" else f" {unit}")
                self._advance(label, done, total, detail.rstrip())
            case events.Step(step, last_step=last_step):
                self._advance(
                    "training", step, last_step, _describe(event), log=step <= 10 or step == last_step
                )

    def _advance(self, label: str, done: int, total: int | None, detail: str, log: bool = False) -> None:
        if not self._console.is_terminal:
            if log or time.monotonic() - self._logged_at >= LOG_SECONDS:
                self._console.print(f"{label}: {detail}")
                self._logged_at = time.monotonic()
            return
        if self._bar is None or label != self._label:
            self.end_bar()
            self._label = label
            self._bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(bar_width=20),
                progress.TextColumn("{task.fields[detail]}", markup=False),
                progress.TimeRemainingColumn(),
                console=self._console,
                redirect_stdout=False,
            )
            self._bar.add_task(label, total=total, completed=done, detail=detail)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=done, total=total, detail=detail)
        if done == total:
            self.end_bar()

    def end_bar(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None


def _describe(event: events.Step) -> str:
    parts = [f"step {event.step}", f"loss {event.loss:.4f}"]
    if not math.isnan(event.learning_rate):
        parts.append(f"rate {event.learning_rate:.3g}")
    if event.tokens_per_second:
        parts.append(f"{event.tokens_per_second:,.0f} tokens/s")
    if event.share_of_peak:
        parts.append(f"{event.share_of_peak:.0%} of peak")
    return "  ".join([event.member, *parts] if event.member else parts)

"""Write a run's events to `metrics.jsonl` and to TensorBoard."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from ferry_core import events, files
from ferry_core.errors import as_given

METRICS_FILE = "metrics.jsonl"


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The sound lines of a run's `metrics.jsonl`."""
    return [line for line in _lines(folder / METRICS_FILE) if line]


def _lines(path: Path) -> Iterator[dict[str, Any] | None]:
    """None for each damaged line. A last one that a kill cut short is no damage."""
    for text in path.read_bytes().splitlines(keepends=True) if path.exists() else ():
        try:
            line = json.loads(text)
        except (ValueError, RecursionError):
            line = None
        if isinstance(line, dict) and isinstance(line.get("step"), int):
            yield line
        elif text.strip() and text.endswith((b"\n", b"\r")):
            yield None


def keep_damaged(path: Path, emit: events.Emit) -> None:
    """Call this before a log is written again without its damaged lines."""
    copy = next(each for n in itertools.count(1) if not (each := Path(f"{path}.damaged-{n}")).exists())
    files.write_bytes(copy, path.read_bytes())
    emit(events.Note(f"{as_given(path)}: damaged lines are left out; {copy.name} keeps them", warning=True))


class Recorder:
    def __init__(self, folder: Path, from_step: int, listener: events.Emit, board: bool = True) -> None:
        """Without `board`, TensorBoard is left to a program that writes its own events."""
        self._folder, lines = folder, list(_lines(folder / METRICS_FILE))
        if None in lines:
            keep_damaged(folder / METRICS_FILE, listener)
        # Steps after the checkpoint are about to be taken again, so their old lines go.
        kept = [line for line in lines if line and line["step"] <= from_step]
        files.write_text(folder / METRICS_FILE, "".join(json.dumps(line) + "\n" for line in kept))
        self._metrics = (folder / METRICS_FILE).open("a", encoding="utf-8", buffering=1)
        # Not a SummaryWriter: on a full disk its thread dies, and the next event then waits for ever.
        with files.writing(folder):
            self._board = EventsWriter(str(folder / "events")) if board else None
        # Tells TensorBoard to hide what an earlier run logged after this step.
        self._to_board(from_step + 1, session_log=SessionLog(status=SessionLog.START))
        self._listener = listener

    def emit(self, event: events.Event) -> None:
        """Record an event, and pass it on."""
        if isinstance(event, events.Step):
            scalars = {"loss": event.loss, "learning_rate": event.learning_rate}
            if math.isnan(event.learning_rate):
                del scalars["learning_rate"]
            speed = (
                {"tokens_per_second": round(event.tokens_per_second, 1)} if event.tokens_per_second else {}
            )
            self._write(event.step, scalars | speed, {"member": event.member} if event.member else {})
        elif isinstance(event, events.Validation):
            self._write(event.step, dict(event.scores), {})
        self._listener(event)

    def add_text(self, tag: str, text: str, step: int) -> None:
        # TensorBoard reads Markdown; an indented block stays text.
        self._to_board(
            step, summary=summary.text(tag, "".join(f"    {line}\n" for line in text.splitlines()))
        )

    def _write(self, step: int, scalars: dict[str, float], labels: dict[str, str]) -> None:
        with files.writing(self._folder / METRICS_FILE):
            self._metrics.write(json.dumps({"step": step, **scalars, **labels}) + "\n")
        for name, value in scalars.items() if self._board else ():
            self._to_board(step, summary=summary.scalar(name, value))

    def _to_board(self, step: int, **content: Any) -> None:
        if self._board is None:
            return
        with files.writing(self._folder):
            self._board.write_event(Event(wall_time=time.time(), step=step, **content))
            self._board.flush()

    def close(self) -> None:
        for log in filter(None, (self._metrics, self._board)):
            with contextlib.suppress(OSError):  # each write was flushed, and a failure has been reported
                log.close()


@contextlib.contextmanager
def recording(folder: Path, from_step: int, listener: events.Emit) -> Iterator[Recorder]:
    """Record a run that continues after `from_step`."""
    with contextlib.closing(Recorder(folder, from_step, listener)) as recorder:
        yield recorder

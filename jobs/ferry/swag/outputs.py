"""The tutorial's result files, and predictions for a test set without labels."""

from __future__ import annotations

import csv
import dataclasses
import io
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ferry.runs.recording import keep_damaged
from ferry_core import events, files
from ferry_core.errors import JobFailed
from ferry_core.swag.features import Features
from ferry_core.swag.plan import ACCURACIES_FILE, PREDICTIONS_FILE, Round

_FORMULA = re.compile(r"(?!-\d+$)[-+=@]")  # what a spreadsheet would run
_COLUMNS = [*(field.name for field in dataclasses.fields(Round)), "acc"]


@dataclasses.dataclass(frozen=True)
class Scores:
    """A model's answers to one split."""

    logits: np.ndarray  # [questions, choices]
    features: Features

    def __post_init__(self) -> None:
        broken = (~np.isfinite(self.logits)).any(axis=-1).sum()
        if broken:
            raise JobFailed(
                f"the scores of {broken:,} questions are not finite, so the weights have diverged"
            )

    def probabilities(self) -> np.ndarray:
        odds = np.exp(self.logits - self.logits.max(axis=-1, keepdims=True), dtype=np.float64)
        return (odds / odds.sum(axis=-1, keepdims=True)).astype(np.float32)

    def accuracy(self) -> float | None:
        """A tie is wrong. Argmax favours the first choice, which in the tutorial's format is the answer."""
        if not self.features.labelled:
            return None
        right = np.arange(len(self.logits)), self.features.labels
        as_high = self.logits >= self.logits[right][:, None]
        # Equal sequences tie, even if their places in a batch made their last bits differ.
        ids = self.features.input_ids
        same = (ids == ids[right][:, None]).all(axis=-1)
        return float(((as_high | same).sum(axis=-1) == 1).mean())

    def write_probabilities(self, path: Path) -> Path:
        buffer = io.BytesIO()
        np.save(buffer, self.probabilities())
        files.write_bytes(path, buffer.getvalue())
        return path

    def write_predictions(self, folder: Path, ids: Sequence[str]) -> Path:
        texts, table = ["'" + each if _FORMULA.match(each) else each for each in ids], io.StringIO()
        rows = zip(texts, self.logits.argmax(axis=-1), strict=True)
        csv.writer(table, lineterminator="\n").writerows([("id", "pred"), *rows])
        files.write_text(folder / PREDICTIONS_FILE, table.getvalue())
        return folder / PREDICTIONS_FILE


class Accuracies:
    """`valaccs.csv`, for a run that goes on from `step`."""

    def __init__(self, folder: Path, step: int, emit: events.Emit) -> None:
        self.path = folder / ACCURACIES_FILE
        text = self.path.read_text("utf-8-sig", errors="replace") if self.path.exists() else ""
        rows = [
            cells for line in text.splitlines() if line.strip() and (cells := line.split(",")) != _COLUMNS
        ]
        sound = [
            cells for cells in rows if len(cells) == len(_COLUMNS) and re.fullmatch(r"[0-9]{1,18}", cells[1])
        ]
        self._lines = {int(cells[1]): ",".join(cells) for cells in sound if int(cells[1]) <= step}
        self._is_damaged, self._emit = sound != rows, emit

    def has(self, step: int) -> bool:
        return step in self._lines

    def add(self, round: Round, accuracy: float) -> None:
        if self._is_damaged:
            keep_damaged(self.path, self._emit)
            self._is_damaged = False
        self._lines[round.num_steps] = ",".join(map(str, (*dataclasses.astuple(round), accuracy)))
        files.write_text(self.path, "\n".join([",".join(_COLUMNS), *self._lines.values(), ""]))

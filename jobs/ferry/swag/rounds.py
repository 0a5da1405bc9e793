"""Train round by round, validate after each, then predict; and the tutorial's files of results."""

from __future__ import annotations

import csv
import dataclasses
import hashlib
import io
import operator
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ferry import backends
from ferry.backends import Backend
from ferry.backends.cache import cache_folder
from ferry.runs.hosts import Host
from ferry.runs.recording import keep_damaged
from ferry.swag.prepare import Prepared
from ferry_core import events, files
from ferry_core.errors import JobFailed, UserError
from ferry_core.swag.config import HEAD_WEIGHTS
from ferry_core.swag.features import Features
from ferry_core.swag.plan import ACCURACIES_FILE, PREDICTIONS_FILE, Round
from ferry_core.training import Reached

BUCKET_SCHEMES = ("gs://",)

_FORMULA = re.compile(r"(?!-\d+$)[-+=@]")  # what a spreadsheet would run
_COLUMNS = [*(field.name for field in dataclasses.fields(Round)), "acc"]


def is_bucket(output_dir: str) -> bool:
    return output_dir.startswith(BUCKET_SCHEMES)


@dataclass(frozen=True)
class Destination:
    """Where a run's files go.

    A TF1 worker's bucket can hold no lock, and only TensorFlow talks to it. So such a run also has a folder in
    the cache, where the small files are written before they are copied up.
    """

    folder: Path
    bucket: str | None = None

    @classmethod
    def named(cls, output_dir: str) -> Destination:
        if is_bucket(output_dir):
            if not files.is_plain(output_dir):
                raise UserError(
                    "TensorFlow would read this name as a glob", output_dir, hint="leave out *?[] and \\"
                )
            bucket = output_dir.rstrip("/")
            return cls(cache_folder("bucket_runs") / hashlib.sha256(bucket.encode()).hexdigest()[:16], bucket)
        if "://" in output_dir:
            raise UserError("is neither a local folder nor gs://", output_dir)
        return cls(Path(output_dir).expanduser())

    def shown(self, path: Path) -> str:
        """Where the user finds a file of `folder`."""
        return f"{self.bucket}/{path.name}" if self.bucket else str(path)

    def copy_up(self, backend: Backend) -> None:
        self._copy(backend, [(str(path), self.shown(path)) for path in self.folder.glob("[!.]*")])

    def copy_down(self, backend: Backend, paths: Iterable[Path]) -> None:
        self._copy(backend, [(self.shown(path), str(path)) for path in paths])

    def _copy(self, backend: Backend, pairs: list[tuple[str, str]]) -> None:
        if self.bucket:
            backend.call(backend.find("swag.trainer:copy_existing"), pairs)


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


@dataclasses.dataclass(frozen=True)
class SwagResult:
    """What a call did. The scores are those of the weights after `step`."""

    backend: str
    output_dir: str
    step: int
    untrained_head: bool = False
    val_accuracy: float | None = None
    test_accuracy: float | None = None
    files: tuple[str, ...] = ()  # of predictions


class Rounds:
    def __init__(
        self, prepared: Prepared, place: Destination, host: Host, backend: backends.Backend, emit: events.Emit
    ) -> None:
        self._prepared, self._place, self._backend, self._emit = prepared, place, backend, emit
        self._host = host  # every host of a pod scores, and the first writes
        self._at = Reached(prepared.start.step, stopped=False)
        self._scores: dict[str, Scores] = {}  # of the present weights
        folder = place.bucket or place.folder
        self._trainer = backend.create(
            "swag.trainer:Trainer", prepared.plan, prepared.splits, prepared.start, folder, backend.emitter
        )

    def finish(self) -> SwagResult:
        actions = self._prepared.plan.job.actions
        if actions.do_train:
            self._train()
        written = self._predict()
        accuracies = {split: scores.accuracy() for split, scores in self._scores.items()}
        return SwagResult(
            backend=self._backend.name,
            output_dir=str(actions.output_dir),
            step=self._at.step,
            untrained_head=not self._at.step and HEAD_WEIGHTS in self._prepared.start.fresh,
            val_accuracy=accuracies.get("val"),
            test_accuracy=accuracies.get("test"),
            files=tuple(map(self._place.shown, written)),
        )

    def _train(self) -> None:
        accuracies = Accuracies(self._place.folder, self._at.step, self._emit)
        for round in self._prepared.plan.rounds():
            if round.num_steps > self._at.step:
                self._scores.clear()
                self._at = self._backend.run(operator.methodcaller("train", round.num_steps), self._trainer)
            if self._at.stopped:
                self._place.copy_up(self._backend)
                reached = f"step {self._at.step} of {self._prepared.plan.steps}"
                raise JobFailed(f"stopped at {reached}, and saved; the same command goes on from there")
            # This also makes up for a round that was saved, and cut short before it was validated.
            if (
                round.num_steps == self._at.step
                and "val" in self._prepared.splits
                and not self._host.first_hosts(accuracies.has(round.num_steps))
            ):
                self._validate(round, accuracies)
            self._place.copy_up(self._backend)

    def _validate(self, round: Round, accuracies: Accuracies) -> None:
        scores = self._score("val")
        accuracy = scores.accuracy()
        assert accuracy is not None
        self._emit(events.Validation(round.num_steps, {"val_accuracy": accuracy}))
        if self._host.is_first:
            scores.write_probabilities(self._place.folder / f"val-probs-{round.num_epochs}.npy")
            accuracies.add(round, accuracy)

    def _predict(self) -> list[Path]:
        actions, folder = self._prepared.plan.job.actions, self._place.folder
        asked = {"val": actions.predict_val, "test": actions.predict_test}
        scores = {split: self._score(split) for split in asked if asked[split]}
        if not self._host.is_first:
            return []
        written = [each.write_probabilities(folder / f"{split}-probs.npy") for split, each in scores.items()]
        if actions.predict_test and not self._prepared.splits["test"].labelled:
            written.append(self._score("test").write_predictions(folder, self._prepared.test_ids))
        return written

    def _score(self, split: str) -> Scores:
        if split not in self._scores:
            self._scores[split] = Scores(self._trainer.score(split), self._prepared.splits[split])
        return self._scores[split]

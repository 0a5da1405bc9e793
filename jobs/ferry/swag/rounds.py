"""Drive a back end's trainer: train round by round, validate after each, then predict."""

from __future__ import annotations

import dataclasses
import operator
from pathlib import Path

from ferry import backends
from ferry.runs.hosts import Host
from ferry.swag.destination import Destination
from ferry.swag.outputs import Accuracies, Scores
from ferry.swag.prepare import Prepared
from ferry_core import events
from ferry_core.errors import JobFailed
from ferry_core.swag.config import HEAD_WEIGHTS
from ferry_core.swag.plan import Round
from ferry_core.training import Reached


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

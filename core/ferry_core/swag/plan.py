"""What both back ends must agree on before any arithmetic: the model, the steps and each step's questions."""

from __future__ import annotations

import dataclasses
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Iterable, Mapping

import numpy as np

from ferry_core.errors import UserError
from ferry_core.events import Event
from ferry_core.swag.config import HEAD_WEIGHTS, BertConfig
from ferry_core.swag.job import SwagJob
from ferry_core.training import SavePolicy

HEAD_DROPOUT = 0.1  # the tutorial's head ignored the config's rate
HEAD_DEVIATION = 0.02
CHECKPOINTS_KEPT = 5
ACCURACIES_FILE, PREDICTIONS_FILE = "valaccs.csv", "test-predictions.csv"


@dataclass(frozen=True)
class Round:
    """A validation round. The fields are the columns of `valaccs.csv`."""

    iteration: int
    num_steps: int
    num_epochs: int  # the epochs finished before this round's own
    val_round: int


@dataclass(frozen=True)
class Plan:
    job: SwagJob
    config: BertConfig  # with --dropout applied
    head_dropout: float
    questions: int  # in the training set

    @classmethod
    def make(cls, job: SwagJob, config: BertConfig, questions: int) -> Plan:
        rate = job.training.dropout
        if rate is not None:
            config = dataclasses.replace(config, hidden_dropout_prob=rate, attention_probs_dropout_prob=rate)
        plan = cls(job, config, HEAD_DROPOUT if rate is None else rate, questions)
        if job.actions.do_train and not plan.steps_per_epoch:
            raise UserError(
                f"one step takes {plan.questions_per_step} questions, and there are {questions} to train on",
                job.data.input_data,
                hint="lower --train_batch_size",
            )
        return plan

    @property
    def has_dropout(self) -> bool:
        return any(
            (self.head_dropout, self.config.hidden_dropout_prob, self.config.attention_probs_dropout_prob)
        )

    @property
    def questions_per_step(self) -> int:
        return self.job.training.train_batch_size * self.job.training.accumulate_gradients

    @property
    def steps_per_epoch(self) -> int:
        return self.questions // self.questions_per_step

    @property
    def steps(self) -> int:
        return self.steps_per_epoch * self.job.training.num_train_epochs

    @property
    def warmup_steps(self) -> int:
        return int(self.steps * self.job.training.warmup_proportion)

    @property
    def save_policy(self) -> SavePolicy:
        return SavePolicy(every=self.job.actions.save_every, keep=CHECKPOINTS_KEPT)

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        return {**self.config.weight_shapes(), **self.config.head_shapes()}

    def rounds(self) -> list[Round]:
        per_epoch = min(self.job.actions.vals_per_epoch, self.steps_per_epoch)
        return [
            Round(index, (index + 1) * self.steps_per_epoch // per_epoch, *divmod(index, per_epoch))
            for index in range(per_epoch * self.job.training.num_train_epochs)
        ]

    def batches(self, start: int, stop: int) -> np.ndarray:
        """The rows of the training set that take the run from step `start` to `stop`: [steps, questions].

        They follow from the step alone, so `global_step` is all the data position that a checkpoint needs.
        """
        first, skipped = divmod(start, self.steps_per_epoch)
        epochs = [self._epoch(epoch) for epoch in range(first, stop // self.steps_per_epoch + 1)]
        return np.concatenate(epochs)[skipped : skipped + stop - start]

    def _epoch(self, epoch: int) -> np.ndarray:
        order = np.arange(self.questions, dtype=np.int32)
        if self.job.training.shuffle:
            # RandomState, because NumPy promises that its stream never changes.
            np.random.RandomState([self.job.training.seed, epoch]).shuffle(order)
        whole = self.steps_per_epoch * self.questions_per_step
        return order[:whole].reshape(self.steps_per_epoch, -1)


@dataclass(frozen=True)
class Start:
    """The state that a run starts from: the tensors in `fresh`, and every other one from `checkpoint`."""

    checkpoint: Path | None
    fresh: Mapping[str, np.ndarray]
    step: int = 0  # above 0, the checkpoint's optimizer state is taken too


@dataclass(frozen=True)
class WorkerLost(Event):
    """A call to a dead or frozen TF1 worker never returns, so whoever hears this must end the job."""

    cause: str


def fresh_weights(names: Iterable[str], plan: Plan) -> dict[str, np.ndarray]:
    """Drawn here, from the seed and each name, so that both back ends start from the same."""
    shapes = plan.weight_shapes()

    def draw(name: str) -> np.ndarray:
        if len(shapes[name]) == 1:
            return np.full(shapes[name], name.endswith("/gamma"), np.float32)
        random = np.random.RandomState([plan.job.training.seed, zlib.crc32(name.encode())])
        values = random.standard_normal(shapes[name])
        outside = np.abs(values) > 2
        while outside.any():  # TF's truncated normal
            values[outside] = random.standard_normal(outside.sum())
            outside = np.abs(values) > 2
        deviation = HEAD_DEVIATION if name == HEAD_WEIGHTS else plan.config.initializer_range
        return (values * deviation).astype(np.float32)

    return {name: draw(name) for name in names}

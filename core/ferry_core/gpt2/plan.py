"""A job with its inputs prepared: the state that it starts from, and its position as it runs."""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

import numpy as np

from ferry_core.checkpoints import in_parts
from ferry_core.errors import UserError
from ferry_core.gpt2.batches import Batch, Corpus, FixedBatches, RandomBatches, Shape
from ferry_core.gpt2.hparams import OPTIMIZER_STEP, Hparams
from ferry_core.gpt2.job import Job
from ferry_core.gpt2.member import Member, StepInfo, optimizer_shapes

FORMAT = 1
_TF_ADAM_POWER = "beta2_power"  # how tf.train.AdamOptimizer counts its updates


@dataclass(frozen=True)
class Position:
    """How far a run has come. Stored as tensors under `ferry/`, so that every format can carry it."""

    step: int = 0
    counter: int = 1
    seed: int = 0
    rate_scale: float = 1.0
    data: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    scaled_rate: float | None = None  # the --learning_rate to which a swarm's commands applied `rate_scale`

    def to_tensors(self) -> dict[str, np.ndarray]:
        whole = {"format": FORMAT, "step": self.step, "counter": self.counter, "seed": self.seed}
        tensors = {f"ferry/{name}": np.array(value, np.int64) for name, value in whole.items()}
        tensors["ferry/rate_scale"] = np.array(self.rate_scale, np.float64)
        if self.rate_scale != 1 and self.scaled_rate is not None:
            tensors["ferry/scaled_rate"] = np.array(self.scaled_rate, np.float64)
        return {**tensors, "ferry/data": self.data} if self.data.size else tensors

    @classmethod
    def read(cls, checkpoint: Any) -> Position | None:
        """None if another trainer wrote the checkpoint."""
        if "ferry/format" not in checkpoint.shapes:
            return None
        if checkpoint["ferry/format"] > FORMAT:
            raise UserError("a newer ferry wrote this checkpoint", checkpoint.path, hint="upgrade ferry")
        step, counter, seed = (int(checkpoint[f"ferry/{name}"]) for name in ("step", "counter", "seed"))
        data = checkpoint["ferry/data"] if "ferry/data" in checkpoint.shapes else np.zeros(0, np.int64)
        rate = float(checkpoint["ferry/scaled_rate"]) if "ferry/scaled_rate" in checkpoint.shapes else None
        return cls(step, counter, seed, float(checkpoint["ferry/rate_scale"]), data, rate)


@dataclass(frozen=True)
class Start:
    checkpoint: Path | None = None  # without one, the weights are random
    base: Path | None = None  # gives the weights that the checkpoint lacks
    with_optimizer: bool = False
    position: Position = field(default_factory=Position)
    resumed: bool = False  # the checkpoint is the run's own


def has_optimizer(shapes: Mapping[str, Any], job: Job, hparams: Hparams) -> bool:
    """Whether a checkpoint with these tensors holds all the state of the job's optimizer."""
    slots = {name: shape for name, shape in optimizer_shapes(job, hparams).items() if name != OPTIMIZER_STEP}
    counts_updates = OPTIMIZER_STEP in shapes or _TF_ADAM_POWER in shapes
    return counts_updates and all(
        name in shapes and tuple(shapes[name]) == shape for name, shape in slots.items()
    )


def starting_tensors(
    start: Start, job: Job, hparams: Hparams, open_checkpoint: Callable[[Path], Any]
) -> Iterator[dict[str, np.ndarray]]:
    """The starting weights, then any optimizer state, a part at a time."""
    sources = [open_checkpoint(path) for path in (start.checkpoint, start.base) if path]
    weights = hparams.weight_shapes()

    def weight(name: str) -> np.ndarray:
        if not sources:
            return random_weight(name, weights[name], start.position.seed)
        stored = np.asarray(next(source[name] for source in sources if name in source.shapes), np.float32)
        # Flatten, then cut or repeat: the original's --truncate_weights. The job was refused without it.
        return stored if stored.shape == weights[name] else np.resize(stored, weights[name])

    def slot(name: str) -> np.ndarray:
        return (
            updates_seen(sources[0]) if name == OPTIMIZER_STEP else np.asarray(sources[0][name], np.float32)
        )

    for part in in_parts(weights):
        yield {name: weight(name) for name in part}
    for part in in_parts(optimizer_shapes(job, hparams) if start.with_optimizer else {}):
        yield {name: slot(name) for name in part}


def load_start(member: Member, start: Start, job: Job, hparams: Hparams) -> None:
    if not start.with_optimizer:
        member.reset_optimizer()
    for part in starting_tensors(start, job, hparams, member.open_checkpoint):
        member.write(part)


def random_weight(name: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Drawn here, so that both back ends and all members start a fresh model from the same numbers."""
    if len(shape) == 1:
        return np.full(shape, name.endswith("/g"), np.float32)
    deviation = 0.01 if name == "model/wpe" else 0.02
    # RandomState, because its stream is the only one that NumPy keeps the same in every version.
    return (
        np.random.RandomState([seed, zlib.crc32(name.encode())])
        .normal(0, deviation, shape)
        .astype(np.float32)
    )


def updates_seen(checkpoint: Any) -> np.ndarray:
    if OPTIMIZER_STEP in checkpoint.shapes:
        return np.array(checkpoint[OPTIMIZER_STEP], np.int64)
    # TF stores 0.999^(t + 1). By the time that underflows, the bias correction has long been 1.
    power = max(float(checkpoint[_TF_ADAM_POWER]), float(np.finfo(np.float32).tiny))
    return np.array(round(math.log(power) / math.log(np.float32(0.999))) - 1, np.int64)


def batch_shape(job: Job, hparams: Hparams) -> Shape:
    context = hparams.n_ctx if job.data.sample_ctx < 0 else job.data.sample_ctx
    length, span = (context + 1, context + 1) if job.data.shifted_targets else (context, hparams.n_ctx)
    return Shape(job.optimizer.accumulate_gradients, job.data.batch_size, length, span)


@dataclass(frozen=True)
class Plan:
    """Everything that the loop needs, all of it checked."""

    job: Job  # with what the flags left open settled, as `job.json` records it
    hparams: Hparams
    start: Start
    folder: Path  # where checkpoints go
    train_files: tuple[Path, ...] = ()  # none with --batches
    val_files: tuple[Path, ...] = ()
    batches: Path | None = None
    best_loss: float = math.inf  # of the checkpoint under best/
    hosts: int = 1
    is_writer: bool = True  # of a pod's hosts, one tends the folder

    @property
    def shape(self) -> Shape:
        return batch_shape(self.job, self.hparams)

    @property
    def context(self) -> int:
        """The tokens of a window that the model reads."""
        return self.shape.length - self.job.data.shifted_targets

    @property
    def tokens_per_step(self) -> int:
        return self.shape.accumulated * self.shape.rows * self.context


class Cursor:
    """The run's one moving position: its step, its counter and its place in the data."""

    def __init__(self, plan: Plan) -> None:
        at = plan.start.position
        self.step, self.counter, self.seed, self.rate_scale = at.step, at.counter, at.seed, at.rate_scale
        self._rate = plan.job.schedule.learning_rate
        self._examples = plan.shape.accumulated * plan.shape.rows
        self._batches = (
            FixedBatches(plan.batches, plan.shape)
            if plan.batches
            else RandomBatches(Corpus.open(plan.train_files), plan.shape, at.seed)
        )
        self._batches.seek(at.data)

    def draw(self, member: int = 0, ahead: int = 0) -> tuple[Batch, StepInfo]:
        """The arguments for a member's next step, which follows `ahead` steps that are not counted yet."""
        step, counter = self.step + ahead, self.counter + ahead * self._examples
        return self._batches.next(step), StepInfo(step, counter, self.seed, member, self.rate_scale)

    def count(self) -> None:
        """Count one step as taken."""
        self.step += 1
        self.counter += self._examples

    def position(self) -> Position:
        return Position(
            self.step, self.counter, self.seed, self.rate_scale, self._batches.position(), self._rate
        )

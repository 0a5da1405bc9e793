"""What the loop needs of a back end: one copy of the model and its optimizer, on one or more cores."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Iterator, Mapping, NamedTuple, Sequence, SupportsFloat

import numpy as np

from ferry_core.compat import Protocol
from ferry_core.errors import UserError
from ferry_core.gpt2 import hparams as names
from ferry_core.gpt2.hparams import Hparams
from ferry_core.gpt2.job import Job

if TYPE_CHECKING:
    from ferry_core.gpt2.batches import Batch

# float16 would flush small gradients to zero, so the loss is multiplied by this and the gradients divided.
FLOAT16_LOSS_SCALE = 256.0
_VANISHING = 1e-10


@dataclass(frozen=True)
class StepInfo:
    """Where in the run a step falls. Members keep no time of their own."""

    step: int = 0  # steps finished before this one
    counter: int = 1  # examples seen, plus one: the original's count
    seed: int = 0
    member: int = 0
    rate_scale: float = 1.0  # what commands have done to the learning rate

    def keys(self, count: int) -> np.ndarray:
        """A random key, two uint32, for each of the step's accumulated batches."""
        return random_keys(count, self.seed, self.step, self.member)


def random_keys(count: int, *entropy: int) -> np.ndarray:
    return np.random.SeedSequence(list(entropy)).generate_state(2 * count).reshape(count, 2)


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 takes the likeliest token
    top_k: int = 0
    top_p: float = 0.0

    @classmethod
    def in_float32(cls, temperature: float, top_k: int, top_p: float) -> Sampling:
        """Settings so extreme that float32 would overflow, or round them to 0, are taken to their limit."""
        is_greedy = temperature < _VANISHING or 0 < top_p < _VANISHING
        return cls(0.0 if is_greedy else min(temperature, 1 / _VANISHING), top_k, top_p)


class Outcome(NamedTuple):
    """Of one step. It may still be under way: `float()` waits for it."""

    loss: SupportsFloat
    learning_rate: SupportsFloat


class Scores(NamedTuple):
    losses: np.ndarray  # the cross-entropy of each scored token
    greedy: np.ndarray  # whether it was the likeliest one


class Member(Protocol):
    """Made as `Member(job, hparams)`, which chooses cores and loads nothing. Tensors go by TF1 name."""

    backend: str

    def describe(self) -> str:
        """The cores, for the user."""

    def peak_flops(self) -> float | None:
        """Of all the cores together, where that is known."""

    def open_checkpoint(self, path: Path) -> Mapping[str, np.ndarray]:
        """A lazy view, with `.shapes`, of a checkpoint in the back end's own format."""

    def read(self, names: Sequence[str]) -> dict[str, np.ndarray]: ...

    def write(self, tensors: Mapping[str, np.ndarray]) -> None: ...

    def reset_optimizer(self) -> None:
        """Set every slot, and the count of updates, to zero."""

    def is_finite(self) -> bool:
        """Whether every weight and slot is."""

    def step(self, batch: Batch, info: StepInfo) -> Outcome:
        """One update on [accumulated batch, row, token]."""

    def score(self, tokens: np.ndarray, positions: np.ndarray | None = None) -> Scores:
        """Score `tokens[row, positions[row, k]]` given the tokens before it. By default, all but the first."""

    def generate(
        self, prompts: np.ndarray, length: int, sampling: Sampling, seed: int
    ) -> Iterator[np.ndarray]:
        """Continue [row, token] prompts, yielding one token for each row at a time."""

    def save(self, path: Path, extras: Mapping[str, np.ndarray]) -> None:
        """Start to write the state and `extras`. Training may go on as soon as this returns."""

    def wait_for_save(self) -> None:
        """Return when the last save is whole on disk. May be called from another thread."""

    def save_graph(self, folder: Path) -> None: ...

    def any_host(self, *flags: bool) -> Sequence[bool]:
        """Whether each flag is set on any host of a pod. All hosts call this once a step, and may get a late answer."""


def trained_names(job: Job, hparams: Hparams) -> list[str]:
    frozen = names.EMBEDDINGS if job.optimizer.only_train_transformer_layers else ()
    final = names.FINAL_NORM if job.optimizer.freeze_final_norm else ()
    return [name for name in hparams.weight_shapes() if name not in (*frozen, *final)]


def optimizer_shapes(job: Job, hparams: Hparams) -> dict[str, tuple[int, ...]]:
    """The optimizer's whole state."""
    weights = hparams.weight_shapes()
    shapes = {
        f"{name}/{slot}": shape
        for name in trained_names(job, hparams)
        for slot, shape in names.slot_shapes(job.optimizer.optimizer, weights[name]).items()
    }
    return {**shapes, names.OPTIMIZER_STEP: ()}


def state_shapes(job: Job, hparams: Hparams) -> dict[str, tuple[int, ...]]:
    return {**hparams.weight_shapes(), **optimizer_shapes(job, hparams)}


def check_fits_this_machine(job: Job, hparams: Hparams, hosts: int = 1) -> None:
    """For a state in the CPU's memory, where the system would kill the process without a word."""
    numbers = sum(int(np.prod(shape, dtype=np.int64)) for shape in state_shapes(job, hparams).values())
    needed, present = (
        4 * numbers / hosts / 1e9,
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9,
    )
    if needed > present:
        cause = f"the weights and optimizer state take {needed:,.1f} GB, and this machine has {present:,.1f}"
        raise UserError(cause, hint="use a smaller model, --optimizer=ada or a larger machine")


def cores_for(batch_size: int, available: int) -> int:
    """How many cores to use: no more than there are rows, and all with the same number of rows."""
    cores = min(batch_size, available)
    if batch_size % cores:
        fewer = max(count for count in range(1, cores) if batch_size % count == 0)
        hint = f"use --batch_size={batch_size + -batch_size % cores} or --max_cores={fewer}"
        raise UserError(f"--batch_size {batch_size} does not divide among {cores} cores", hint=hint)
    return cores

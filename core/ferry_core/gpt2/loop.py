"""GPT-2 on the training loop, for either back end and any number of members."""

from __future__ import annotations

import abc
import contextlib
import functools
import pdb
import threading
from pathlib import Path
from typing import Iterator, Mapping, Sequence

import numpy as np

from ferry_core import events, files, training
from ferry_core.compat import Protocol
from ferry_core.errors import JobFailed
from ferry_core.gpt2.batches import Corpus, DatasetChanged, Windows
from ferry_core.gpt2.hparams import Hparams
from ferry_core.gpt2.member import Member, Sampling, Scores, state_shapes, trained_names
from ferry_core.gpt2.plan import Cursor, Plan, load_start

VALIDATION_SEED = 1  # fixed, so that validation losses compare across steps and across runs


class NoLiveMember(Exception):
    """A swarm has no leader to ask: every member is away, or the run is stopping and may only save."""


class Leader(Protocol):
    """The part of a `Member` that stands for a whole run."""

    def is_finite(self) -> bool: ...

    def score(self, tokens: np.ndarray, positions: np.ndarray | None = None) -> Scores: ...

    def generate(
        self, prompts: np.ndarray, length: int, sampling: Sampling, seed: int
    ) -> Iterator[np.ndarray]: ...

    def save(self, path: Path, extras: Mapping[str, np.ndarray]) -> None: ...

    def wait_for_save(self) -> None: ...

    def save_graph(self, folder: Path) -> None: ...


class MemberGroup(training.Trainer):
    """The members that train a run: one, or a swarm, whose `advance` may count no step or many."""

    def __init__(
        self, cursor: Cursor, plan: Plan, backend: str, emit: events.Emit, peak_flops: float | None = None
    ) -> None:
        self._cursor, self._plan, self._emit = cursor, plan, emit
        peak = peak_flops and peak_flops / plan.hparams.training_flops(plan.context)
        self.reporter = training.StepReporter(emit, plan.job.steps, peak)
        saving, saved = plan.job.saving, cursor.step if plan.start.resumed else None
        policy = training.SavePolicy(saving.save_every, saving.save_time, saving.max_to_keep)
        self.saves = training.CheckpointManager(plan.folder, backend, policy, emit, saved, plan.is_writer)
        self._corpus, self._best_loss = Corpus.open(plan.val_files), plan.best_loss

    @abc.abstractmethod
    def load(self, stop: threading.Event) -> None:
        """Give the members the plan's starting state."""

    @abc.abstractmethod
    def leader(self) -> Leader:
        """The member that stands for the run."""

    def train(self) -> int:
        """Train to the job's last step, or until a signal asks to stop. Saves, and returns the step reached."""
        job = self._plan.job
        validation = training.Hook(job.validation.val_every, self._validate)
        sampling = training.Hook(job.samples.sample_every, self._sample)
        reached = training.train(self, job.steps, validation, sampling)
        if reached.stopped and job.debugging.debug_on_ctrlc:
            pdb.set_trace()
        return reached.step

    @property
    def step(self) -> int:
        return self._cursor.step

    def begin(self, stop: threading.Event) -> None:
        self.load(stop)
        with contextlib.suppress(NoLiveMember):
            _show_internals(self, self._plan, self._emit)

    def write(self, path: Path) -> training.Wait:
        return self._write_from(self.leader(), path)

    def _write_from(self, leader: Leader, path: Path) -> training.Wait:
        position = self._cursor.position()
        # A loss comes from before its update, so a finite loss does not vouch for the weights after it.
        if not leader.is_finite():
            raise JobFailed(
                f"the weights are not finite after step {position.step}; the run stops without saving them"
            )
        leader.save(path, position.to_tensors())

        def wait() -> None:
            leader.wait_for_save()
            if self._plan.is_writer and path.parent == self._plan.folder:
                # The original wrote the examples seen so far, and resumed from one more.
                files.write_text(path.parent / "counter", f"{position.counter - 1}\n")

        return wait

    def is_intact_after(self, error: Exception) -> bool:
        # A pod's hosts may notice at different steps, and can save only together.
        return isinstance(error, DatasetChanged) and self._plan.hosts == 1

    def _validate(self) -> None:
        with contextlib.suppress(NoLiveMember):
            leader = self.leader()
            loss = validation_loss(leader, self._corpus, self._plan)
            self._emit(events.Validation(self.step, {"val_loss": loss}))
            if self._plan.job.saving.keep_best and loss < self._best_loss:
                self._best_loss = loss
                self.saves.save_as_best(self.step, functools.partial(self._write_from, leader), loss)

    def _sample(self) -> None:
        with contextlib.suppress(NoLiveMember):
            self._emit(samples(self.leader(), self._cursor, self._plan))


class SingleMember(MemberGroup):
    """One `Member`, which may span a pod."""

    def __init__(self, member: Member, plan: Plan, emit: events.Emit) -> None:
        super().__init__(Cursor(plan), plan, member.backend, emit, member.peak_flops())
        self._member = member

    def load(self, stop: threading.Event) -> None:
        self._emit(events.Note(f"Training on {self._member.describe()}"))
        load_start(self._member, self._plan.start, self._plan.job, self._plan.hparams)

    def advance(self, limit: int | None) -> bool:
        outcome = self._member.step(*self._cursor.draw())
        self._cursor.count()
        self.reporter.defer(self.step, lambda: training.Metrics(*outcome), self._plan.tokens_per_step)
        if isinstance(outcome.loss, float):  # the back end has already waited for it
            self.reporter.flush()
        return True

    def leader(self) -> Member:
        return self._member

    def agree(self, stop: bool, save: bool) -> Sequence[bool]:
        return self._member.any_host(stop, save)


def train_alone(member: Member, plan: Plan, emit: events.Emit) -> int:
    return SingleMember(member, plan, emit).train()


def validation_loss(member: Leader, corpus: Corpus, plan: Plan) -> float:
    options, shape, random = plan.job.validation, plan.shape, np.random.RandomState(VALIDATION_SEED)
    losses = []
    for _ in range(options.val_batch_count):
        starts = np.array([[corpus.draw(random, shape.span) for _ in range(options.val_batch_size)]])
        losses.append(
            member.score(np.asarray(Windows(corpus, starts, shape.length))[0]).losses.mean(dtype=np.float64)
        )
    return float(np.mean(losses))


def samples(member: Leader, cursor: Cursor, plan: Plan) -> events.Sampled:
    """Continuations of the end-of-text token, which is the last one unless the vocabulary is padded."""
    options, hparams = plan.job.samples, plan.hparams
    length = hparams.n_ctx - 1 if options.sample_length < 0 else options.sample_length
    prompts = np.full((options.sample_num, 1), min(hparams.n_vocab, Hparams.n_vocab) - 1, np.int32)
    sampling = Sampling.in_float32(1.0, options.top_k, options.top_p)
    columns = [
        column.tolist() for column in member.generate(prompts, length, sampling, cursor.seed + cursor.step)
    ]
    return events.Sampled(cursor.step, tuple(zip(*columns)))


def _show_internals(group: MemberGroup, plan: Plan, emit: events.Emit) -> None:
    debugging, shapes = plan.job.debugging, state_shapes(plan.job, plan.hparams)
    listed = trained_names(plan.job, plan.hparams) if debugging.debug_print_trainable_vars else []
    for name in shapes if debugging.debug_print_all_vars else listed:
        emit(events.Note(f"{name} {list(shapes[name])}"))
    if debugging.save_graph and plan.is_writer:
        group.leader().save_graph(plan.folder)
    if debugging.debug_before_training:
        pdb.set_trace()

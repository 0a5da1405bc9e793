"""The one GPT-2 training loop, for either back end and any number of members."""

from __future__ import annotations

import contextlib
import math
import pdb
import threading
import time
from typing import Sequence

import numpy as np

from ferry_core import events
from ferry_core.errors import JobFailed
from ferry_core.gpt2.batches import Corpus, DatasetChanged, Windows
from ferry_core.gpt2.hparams import Hparams
from ferry_core.gpt2.member import Member, Outcome, Protocol, Sampling, state_shapes, trained_names
from ferry_core.gpt2.plan import Cursor, Plan, load_start
from ferry_core.gpt2.saves import Leader, Saves
from ferry_core.stopping import stop_request

VALIDATION_SEED = 1  # fixed, so that validation losses compare across steps and across runs


class NoLiveMember(Exception):
    """A swarm has no leader to ask: every member is away, or the run is stopping and may only save."""


class MemberGroup(Protocol):
    """The members that train a run, as the loop sees them."""

    def begin(self, stop: threading.Event) -> None:
        """Load the plan's starting state. A signal will set `stop`."""

    def advance(self, cursor: Cursor) -> None:
        """Train on, and emit each step that `cursor` counts: one as a rule, but a swarm may count none or many."""

    def settle(self, is_last: bool) -> None:
        """Count the steps that are under way, ahead of a save that is off the schedule or is the last."""

    def leader(self) -> Leader:
        """The member that stands for the run, with every counted step finished and reported."""

    def agree(self, stop: bool, save: bool) -> Sequence[bool]:
        """Whether to stop and to save. A pod's hosts must decide alike, and a swarm has reasons of its own."""


def train_alone(member: Member, plan: Plan, emit: events.Emit) -> int:
    return train(SingleMember(member, plan, emit), Cursor(plan), plan, emit)


def train(group: MemberGroup, cursor: Cursor, plan: Plan, emit: events.Emit) -> int:
    """Train to the job's last step, or until a signal asks to stop. Saves, and returns the step reached."""
    job, saves, corpus = plan.job, Saves(plan, emit), Corpus.open(plan.val_files)

    def is_finished() -> bool:
        return job.steps is not None and cursor.step >= job.steps

    def is_due(every: int) -> bool:
        return every > 0 and cursor.step // every > before // every

    with stop_request() as stop:
        group.begin(stop)
        with contextlib.suppress(NoLiveMember):
            _show_internals(group, plan, emit)
        try:
            stopping = False
            while not stopping and not is_finished():
                before = cursor.step
                group.advance(cursor)
                stopping, overdue = group.agree(stop.is_set(), saves.is_overdue())
                if overdue:
                    group.settle(is_last=False)
                if stopping or is_finished():
                    group.settle(is_last=True)
                if stopping:  # first, since the machine may be about to go
                    saves.save(group.leader(), cursor.position())
                if is_due(job.validation.val_every):
                    with contextlib.suppress(NoLiveMember):
                        _validate(group.leader(), corpus, cursor, saves, plan, emit)
                if overdue or is_due(job.saving.save_every):
                    saves.save(group.leader(), cursor.position())
                if is_due(job.samples.sample_every) and not stopping:
                    with contextlib.suppress(NoLiveMember):
                        emit(samples(group.leader(), cursor, plan))
                saves.poll()
            saves.save(group.leader(), cursor.position())
        except DatasetChanged:
            if plan.hosts == 1:  # a pod's hosts may notice at different steps, and can save only together
                saves.save(group.leader(), cursor.position())
            raise
        finally:
            saves.finish()
    if stopping and job.debugging.debug_on_ctrlc:
        pdb.set_trace()
    return cursor.step


def _validate(
    leader: Leader, corpus: Corpus, cursor: Cursor, saves: Saves, plan: Plan, emit: events.Emit
) -> None:
    loss = validation_loss(leader, corpus, plan)
    emit(events.Validation(cursor.step, {"val_loss": loss}))
    if plan.job.saving.keep_best:
        saves.save_if_best(leader, cursor.position(), loss)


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


class SingleMember:
    """Starts each step before it reads the loss of the one before, so the cores never wait for a log line."""

    def __init__(self, member: Member, plan: Plan, emit: events.Emit) -> None:
        self._member, self._plan, self._emit = member, plan, emit
        self._under_way: tuple[int, Outcome] | None = None
        self._since = 0.0
        self._tokens, peak = plan.tokens_per_step, member.peak_flops()
        self._seconds_at_peak = (
            self._tokens * plan.hparams.training_flops(plan.context) / peak if peak else None
        )

    def begin(self, stop: threading.Event) -> None:
        self._emit(events.Note(f"Training on {self._member.describe()}"))
        load_start(self._member, self._plan.start, self._plan.job, self._plan.hparams)

    def advance(self, cursor: Cursor) -> None:
        if self._under_way is None:
            self._since = time.monotonic()
        outcome = self._member.step(*cursor.draw())
        cursor.count()
        self._report()
        self._under_way = (cursor.step, outcome)
        if isinstance(outcome.loss, float):  # the back end has already waited for it
            self._report()

    def settle(self, is_last: bool) -> None:
        self._report()

    def leader(self) -> Member:
        self._report()
        return self._member

    def agree(self, stop: bool, save: bool) -> Sequence[bool]:
        return self._member.any_host(stop, save)

    def _report(self) -> None:
        if self._under_way is None:
            return
        (step, outcome), self._under_way = self._under_way, None
        loss, rate = float(outcome.loss), float(outcome.learning_rate)
        if not math.isfinite(loss):
            raise JobFailed(
                f"the loss is {loss} at step {step}; the run stops, and its checkpoints are untouched"
            )
        now = time.monotonic()
        seconds, self._since = max(now - self._since, 1e-9), now
        share = self._seconds_at_peak and self._seconds_at_peak / seconds
        self._emit(
            events.Step(step, loss, rate, self._tokens / seconds, self._plan.job.steps, share_of_peak=share)
        )

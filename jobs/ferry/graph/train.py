"""`ferry graph train`, top to bottom: find the step, open its data, load it on a back end, run the loop."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ferry.backends.waiting import StoppedCompiling
from ferry.graph import pod, prepare, runners, saves
from ferry.graph.options import Job, TrainingDevices, as_words
from ferry.graph.saves import Position, Writer
from ferry.graph.sources import Source, open_source
from ferry.runs import buckets, folders, hosts, resuming, settings
from ferry.runs.recording import recording
from ferry_core import events, files, options, training
from ferry_core.errors import JobFailed, UserError, as_given, some
from ferry_graph import Graph, Step, restore
from ferry_graph.runner import Result, Runner

KIND = "graph"


def train_graph(
    run: str | os.PathLike[str], *, on_event: events.Emit = events.ignore, **flags: Any
) -> Path | str:
    """Go on with a TF1 run, given the flags of `ferry graph train`. Returns the new folder or `gs://` path."""
    flags = options.parse(Job, as_words({"run": run, **flags}))
    job = options.build(Job, flags)
    if not buckets.is_url(job.out):
        _train_in(Path(job.out).expanduser(), flags, on_event)
        return Path(job.out).expanduser()
    host = hosts.join(job.backend or "jax", job.devices.placement, job.devices.max_cores)
    with buckets.working_folder(job.out, host, on_event) as (folder, mirroring):
        _train_in(folder, flags, mirroring)
    return job.out


def _train_in(folder: Path, flags: Mapping[str, Any], emit: events.Emit) -> None:
    saved, kept = folders.saved_job(folder, KIND), folders.resumed_job(folder, KIND)
    job = settings.build(Job, flags, kept, emit)
    if saved is None:
        _check_apart(job.run, folder)
    files.check_writable(folder)
    backend, announcement = folders.choose_backend(job.backend, saved, names_tf1=False)
    emit(announcement)
    if backend == "tf1" and (idle := options.changed(options.split(TrainingDevices, flags)[0])):
        emit(events.Note("Without effect on tf1: " + " ".join(f"--{name}" for name in idle)))
    host = hosts.join(backend, job.devices.placement, job.devices.max_cores)
    voting = functools.partial(host.voting, job.devices.placement, job.devices.max_cores)

    with contextlib.ExitStack() as stack:
        claim = functools.cache(lambda: host.is_first and stack.enter_context(folders.claim(folder)))
        if folder.exists():  # a new run's folder is made only once its first step has run
            claim()
        graph, resumed = prepare.graph_to_train(job, folder, emit)
        step, feeds = prepare.choose_step(graph, job.choices, emit, job.data)
        runners.check(backend, step)
        # Every variable that is stored: the old program's saver also wants those that are not in the step.
        restored, start = restore(step.graph), _start(step, resumed)
        if (lost := prepare.lost_weights(step, restored)) and not job.saving.initialize:
            hint = "--initialize starts them from their initializers"
            raise UserError(f"lacks the weights {some(lost)}", graph.checkpoint, hint=hint)
        if job.steps is not None and start.step >= job.steps:
            if not resumed:
                hint = "--steps is the step to stop at, and counts the old run's"
                raise UserError(
                    f"is at step {start.step}, so --steps={job.steps} leaves none", job.run, hint=hint
                )
            emit(events.Note(f"{as_given(folder)} is already at step {start.step}; raise --steps to go on"))
            return
        opening = functools.partial(open_source, step, job.data, feeds, start.data, start.step, emit, job.run)
        source = stack.enter_context(
            pod.from_first_host(opening, step, host, voting()) if host.count > 1 else opening()
        )
        if source.remaining == 0:
            emit(events.Note(f"{as_given(folder)} is at step {start.step}, where its data ends"))
            return
        prepare.note_start(step, restored, start.step, emit)
        runner = stack.enter_context(runners.start(backend, step, restored, job.data.seed, job.devices, emit))
        emit(events.Note(f"Training on {runner.description}"))
        if host.count > 1:
            claim()
            host.check_shared(folder)
        relay = events.Relay(emit)

        def open_folder() -> None:
            if host.is_first:
                claim()
                resuming.take_over(folder, start.step, emit)
                saves.copy_side_files(graph, folder, start.step)
                _write_job(folder, job, backend, graph, source, saved if resumed else None, emit)
                relay.emit = stack.enter_context(recording(folder, start.step, emit)).emit

        ends = [job.steps, None if source.remaining is None else start.step + source.remaining]
        last = min((end for end in ends if end is not None), default=None)
        policy = training.SavePolicy(job.saving.save_every, job.saving.save_time, job.saving.max_to_keep)
        trainer = _Trainer(
            step,
            runner,
            source,
            start,
            writer=Writer(step.graph) if host.is_first else None,
            reporter=training.StepReporter(relay, last),
            saves=training.CheckpointManager(folder, "tf1", policy, relay, start.step, host.is_first),
            open_folder=functools.cache(open_folder),
            vote=voting(),
            emit=relay,
        )
        reached, was_stopped = training.train(trainer, last)
        host.gather(0)  # a host that left now would end the first in the middle of its save
    if was_stopped and last not in (None, reached):
        raise JobFailed(
            f"stopped at step {reached} of {last}, and saved; the same command goes on from there"
        )
    if not was_stopped and reached != (job.steps or last):
        emit(events.Note(f"The data ends after step {reached}"))


@dataclass
class _Trainer(training.Trainer):
    training_step: Step
    runner: Runner
    source: Source
    position: Position
    writer: Writer | None  # of a pod, only the first host has one
    reporter: training.StepReporter
    saves: training.CheckpointManager
    open_folder: Callable[[], None]  # once the first step has proved to run
    vote: Callable[..., Sequence[bool]]
    emit: events.Emit
    is_reading: bool = False
    has_noted_rate: bool = False

    @property
    def step(self) -> int:
        return self.position.step

    def advance(self, limit: int | None) -> bool:
        self.is_reading = True
        item = next(self.source.items, None)
        self.is_reading = False
        if item is None:
            return False
        batch, place = item
        result = self.runner.train(batch, self.step)
        self.open_folder()
        self.position = Position(self.step + 1, {**self.position.data, **place})
        self.reporter.defer(
            self.step, functools.partial(self._metrics, result, self.step), self.source.tokens
        )
        return True

    def write(self, path: Path) -> None:
        variables = self.runner.variables()
        if self.writer:
            self.writer.write(path, variables, self.position)

    def agree(self, stop: bool, save: bool) -> Sequence[bool]:
        return self.vote(stop, save)

    def is_intact_after(self, error: Exception) -> bool:
        """A batch is read and checked, and its step compiled, before any variable changes."""
        return isinstance(error, UserError | StoppedCompiling) or (
            self.is_reading and isinstance(error, JobFailed)
        )

    def _metrics(self, result: Result, number: int) -> training.Metrics:
        step, name = self.training_step, self.training_step.learning_rate
        if step.loss not in result:
            raise JobFailed(f"the loss, {step.loss}, lies in a branch that step {number} did not take")
        rate = result.scalar(name) if name and name in result else math.nan
        schedule_has_ended = rate == 0 and number > 1 and name not in step.constants
        if schedule_has_ended and not self.has_noted_rate:
            self.has_noted_rate = True
            text = f"the graph's learning rate is 0 at step {number}, so no weight moves"
            self.emit(events.Note(f"{text}; --learning_rate replaces it", warning=True))
        return training.Metrics(result.scalar(step.loss), rate)


def _start(step: Step, resumed: bool) -> Position:
    start, checkpoint = saves.read_position(step), step.graph.checkpoint
    if resumed and checkpoint:  # the folder's saves are in the order of their names
        return replace(start, step=saves.step_in_name(checkpoint))
    return replace(start, data={kind: at for kind, at in start.data.items() if kind != "batches"})


def _check_apart(run: str, folder: Path) -> None:
    if buckets.is_url(run):
        is_same = as_given(folder) in (run.rstrip("/"), run.rpartition("/")[0])
    else:
        given = Path(run).expanduser()
        home = given if given.is_dir() else given.parent
        exists = given.exists() or Path(f"{given}.index").exists()
        is_same = exists and folder.exists() and folder.samefile(home)
    if is_same:
        raise UserError("holds the old run, which is only read", folder, hint="choose another --out")


def _write_job(
    folder: Path,
    job: Job,
    backend: str,
    graph: Graph,
    source: Source,
    resumed: folders.SavedJob | None,
    emit: events.Emit,
) -> None:
    flags = options.flatten(job) | {"backend": backend, "precision": job.devices.placement.precision}
    settings.note_changes(options.build(Job, flags), resumed, emit)
    if resumed and Path(job.run) not in (Path(str(resumed.flags.get("run", job.run))), Path(job.out)):
        text = f"RUN changed to {job.run}, but {job.out} keeps its own weights"
        emit(events.Note(text, warning=True))
    folders.note_inputs(folder, None, source.digests, resumed, emit)
    origin = (resumed and resumed.origin) or as_given(graph.checkpoint or graph.path)
    folders.save_job(folder, folders.SavedJob(KIND, backend, flags, origin))

"""`ferry graph train`, top to bottom: find the step, open its data, load it on a back end, run the loop."""

from __future__ import annotations

import contextlib
import functools
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from ferry.graph import prepare, runners, saves
from ferry.graph.loop import Loop
from ferry.graph.options import Job, build
from ferry.graph.sources import Source, open_source
from ferry.runs import buckets, folders, hosts, resuming
from ferry.runs.recording import recording
from ferry_core import events, files, options
from ferry_core.errors import JobFailed, UserError, as_given
from ferry_graph import Graph, restore

KIND = "graph"
# Flags that are expected to differ from one command of a run to the next.
_PASSING = {"run", "out", "steps", "backend", "restore_from"}


def train_graph(
    run: str | os.PathLike[str], *, on_event: events.Emit = events.ignore, **flags: Any
) -> Path | str:
    """Go on with a TF1 run, given the flags of `ferry graph train`. Returns the new folder or `gs://` path."""
    return train(build(Job, {"run": run, **flags}), on_event)


def train(job: Job, emit: events.Emit) -> Path | str:
    if not buckets.is_url(job.out):
        _train_in(Path(job.out).expanduser(), job, emit)
        return Path(job.out).expanduser()
    host = hosts.join(job.backend or "jax", job.devices.placement, job.devices.max_cores)
    with buckets.working_folder(job.out, host, emit) as (folder, mirroring):
        _train_in(folder, job, mirroring)
    return job.out


def _train_in(folder: Path, job: Job, emit: events.Emit) -> None:
    saved = folders.saved_job(folder, KIND)
    if saved is None:
        _check_apart(job.run, folder)
    files.check_writable(folder)
    backend, announcement = folders.choose_backend(job.backend, saved, names_tf1=False)
    emit(announcement)
    if backend == "tf1" and (idle := options.changed(job.devices)):
        emit(events.Note("Without effect on tf1: " + " ".join(f"--{name}" for name in idle)))
    host = hosts.join(backend, job.devices.placement, job.devices.max_cores)
    if host.count > 1 and job.data.sloppy:
        raise UserError("--sloppy would give each host of a pod other batches", hint="leave it out")

    with contextlib.ExitStack() as stack:
        claim = functools.cache(lambda: host.is_first and stack.enter_context(folders.claim(folder)))
        if folder.exists():  # a new run's folder is made only once its first step has run
            claim()
        graph, resumed = prepare.graph_to_train(job, folder, emit)
        step, feeds = prepare.choose_step(graph, job.choices, emit, job.data)
        graph = step.graph
        runners.check(backend, step)
        # Every variable that is stored: the old program's saver also wants those that are not in the step.
        restored, start = restore(graph), saves.read_position(step)
        if resumed and graph.checkpoint:  # the folder's saves are in the order of their names
            start = replace(start, step=saves.step_in_name(graph.checkpoint))
        else:
            start = replace(start, data={kind: at for kind, at in start.data.items() if kind != "batches"})
        if job.steps is not None and start.step >= job.steps:
            if not resumed:
                hint = "--steps is the step to stop at, and counts the old run's"
                raise UserError(
                    f"is at step {start.step}, so --steps={job.steps} leaves none", job.run, hint=hint
                )
            emit(events.Note(f"{as_given(folder)} is already at step {start.step}; raise --steps to go on"))
            return
        source = stack.enter_context(
            open_source(step, job.data, feeds, start.data, start.step, emit, job.run)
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
        others, relay = saves.other_tensors(graph), events.Relay(emit)

        def begin() -> None:
            if not host.is_first:
                return
            claim()
            resuming.take_over(folder, start.step, emit)
            saves.copy_side_files(graph, folder, start.step)
            _write_job(folder, job, backend, graph, source, saved if resumed else None, emit)
            relay.emit = stack.enter_context(recording(folder, start.step, emit)).emit

        def save(position: saves.Position) -> Path:
            return saves.save(folder, graph, runner.variables(), position, others, job.saving.max_to_keep)

        ends = [job.steps, None if source.remaining is None else start.step + source.remaining]
        last = min((end for end in ends if end is not None), default=None)
        any_host = host.voting(job.devices.placement, job.devices.max_cores)
        loop = Loop(step, runner, source, job.saving, save if host.is_first else None, relay, begin, any_host)
        reached, was_stopped = loop.run(start, last)
        host.gather(0)  # a host that left now would end the first in the middle of its save
    if was_stopped and last is not None:
        raise JobFailed(
            f"stopped at step {reached} of {last}, and saved; the same command goes on from there"
        )
    if not was_stopped and reached != (job.steps or last):
        emit(events.Note(f"The data ends after step {reached}"))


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
    folders.note_changes(resumed, flags, _PASSING, emit)
    if resumed and Path(job.run) not in (Path(str(resumed.flags.get("run", job.run))), Path(job.out)):
        text = f"RUN changed to {job.run}, but {job.out} keeps its own weights"
        emit(events.Note(text, warning=True))
    folders.note_inputs(folder, None, source.digests, resumed, emit)
    origin = (resumed and resumed.origin) or as_given(graph.checkpoint or graph.path)
    folders.save_job(folder, folders.SavedJob(KIND, backend, flags, origin))

"""`ferry gpt2 train`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from pathlib import Path
from typing import Any

from ferry import buckets
from ferry.gpt2 import members, preparing, presets, run_folder, staging
from ferry.run import hosts, runs
from ferry.run.recording import recording
from ferry_core import events, options
from ferry_core.errors import JobFailed, UserError
from ferry_core.gpt2.job import Job, Tf1
from ferry_core.gpt2.plan import Plan
from ferry_core.hardware import Placement

_IDLE = {"device", "save_on_ctrlc"}
_IDLE_ON = {
    "tf1": _IDLE | {flag.name for flag in options.declared(Placement)},
    "jax": _IDLE
    | {flag.name for flag in options.declared(Tf1)}
    | {"targets", "tpu_zone", "gcp_project", "skip_cores", "coreless"},
}


def train_gpt2(*, on_event: events.Emit = events.ignore, **flags: Any) -> Path | str:
    """Train or resume a run, given the flags of `ferry gpt2 train`. Returns its folder or `gs://` path."""
    return train(presets.build_job(flags), on_event)


def train(job: Job, listener: events.Emit) -> Path | str:
    with buckets.named_as_given(listener) as emit:
        if not buckets.is_url(job.run_name):
            return _train_in(presets.run_folder(job.run_name), job, emit)
        host = hosts.join(job.backend or "jax", job.placement, job.cores.max_cores)
        with buckets.working_folder(job.run_name, host, emit) as (folder, mirroring):
            _train_in(folder, job, mirroring)
        return job.run_name


def _train_in(folder: Path, job: Job, emit: events.Emit) -> Path:
    saved = runs.saved_job(folder, "gpt2")
    backend, announcement = runs.choose_backend(job.backend, saved, names_tf1=bool(job.swarm.targets))
    emit(announcement)
    if idle := sorted(_IDLE_ON[backend] & options.changed(job).keys()):
        emit(events.Note(f"Without effect on {backend}: " + " ".join(f"--{name}" for name in idle)))
    host = hosts.join(backend, job.placement, job.cores.max_cores)

    with contextlib.ExitStack() as stack:
        claim = functools.cache(lambda: host.is_first and stack.enter_context(runs.claim(folder)))
        if folder.exists():  # a new run's folder is made only once the job has passed every check
            claim()
        plan, vocabulary_folder = preparing.prepare(staging.for_training(job, folder, emit), folder, emit)
        plan = _on_host(plan, host, backend)
        job, first_step = plan.job, plan.start.position.step
        if job.steps is not None and first_step >= job.steps:
            if plan.start.resumed:
                emit(events.Note(f"{folder} is already at step {first_step}; raise --steps to go on"))
                return folder
            if first_step > job.steps:
                hint = "raise --steps, or take only its weights with --model_name"
                raise UserError(
                    f"is at step {first_step}, past --steps {job.steps}", plan.start.checkpoint, hint=hint
                )

        relay = events.Relay(emit)
        run = stack.enter_context(members.assemble(backend, job, plan.hparams, relay))
        claim()
        host.check_shared(folder)
        if host.is_first:
            run_folder.write(plan, vocabulary_folder, saved, emit)
            recorder = stack.enter_context(recording(folder, first_step, emit))
            relay.emit = run_folder.with_samples(recorder, folder, vocabulary_folder)
        start = stack.enter_context(preparing.readable_start(plan.start, backend))
        reached = run(dataclasses.replace(plan, start=start))
    if job.steps is not None and reached < job.steps:
        raise JobFailed(
            f"stopped at step {reached} of {job.steps}, and saved; the same command goes on from there"
        )
    return folder


def _on_host(plan: Plan, host: hosts.Host, backend: str) -> Plan:
    """All hosts of a pod take the seed that the first one picked."""
    seed = host.first_hosts(plan.start.position.seed)
    start = dataclasses.replace(plan.start, position=dataclasses.replace(plan.start.position, seed=seed))
    job = options.override(plan.job, seed=seed, backend=backend)
    return dataclasses.replace(plan, job=job, start=start, is_writer=host.is_first)

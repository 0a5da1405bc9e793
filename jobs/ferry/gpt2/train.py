"""`ferry gpt2 train`, top to bottom: pick the back end, join the pod, prepare the plan, run the loop."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ferry import backends
from ferry.data import datasets
from ferry.gpt2 import presets
from ferry.gpt2.prepare import prepare
from ferry.gpt2.sample import Stream
from ferry.gpt2.start import foreign_vocabulary, origin, readable_start, require_stock
from ferry.gpt2.swarm import connect
from ferry.runs import buckets, folders, hosts, resuming, settings
from ferry.runs.recording import Recorder, recording
from ferry_convert import configs
from ferry_convert.vocabulary import OPENAI_FILES
from ferry_core import checkpoints, events, files, options
from ferry_core.errors import JobFailed, UserError, as_given
from ferry_core.gpt2 import loop
from ferry_core.gpt2.job import Job, Model, Tf1
from ferry_core.gpt2.plan import Plan
from ferry_core.hardware import Placement
from ferry_tokenize.bpe import Bpe

_IDLE = {"device", "save_on_ctrlc"}
_IDLE_ON = {
    "tf1": _IDLE | {flag.name for flag in options.declared(Placement)},
    "jax": _IDLE
    | {flag.name for flag in options.declared(Tf1)}
    | {"targets", "tpu_zone", "gcp_project", "skip_cores", "coreless"},
}


def train_gpt2(*, on_event: events.Emit = events.ignore, **flags: Any) -> Path | str:
    """Train or resume a run, given the flags of `ferry gpt2 train`. Returns its folder or `gs://` path."""
    flags = options.parse(Job, flags)
    given = presets.with_config(flags)
    run_name = given.get("run_name", Job.run_name)
    if not buckets.is_url(run_name):
        return _train_in(presets.run_folder(run_name), flags, on_event)
    host = hosts.join(
        given.get("backend") or "jax", options.split(Placement, given)[0], given.get("max_cores")
    )
    with buckets.working_folder(run_name, host, on_event) as (folder, mirroring):
        _train_in(folder, flags, mirroring)
    return run_name


def _train_in(folder: Path, flags: Mapping[str, Any], emit: events.Emit) -> Path:
    saved, resumed = folders.saved_job(folder, "gpt2"), folders.resumed_job(folder, "gpt2")
    given = presets.with_config(flags, resumed)
    job = settings.build(Job, given, resumed, emit)
    backend, announcement = folders.choose_backend(job.backend, saved, names_tf1=bool(job.swarm.targets))
    emit(announcement)
    if idle := sorted(_IDLE_ON[backend] & options.changed(job).keys() & given.keys()):
        emit(events.Note(f"Without effect on {backend}: " + " ".join(f"--{name}" for name in idle)))
    host = hosts.join(backend, job.placement, job.cores.max_cores)

    with contextlib.ExitStack() as stack:
        claim = functools.cache(lambda: host.is_first and stack.enter_context(folders.claim(folder)))
        if folder.exists():  # a new run's folder is made only once the job has passed every check
            claim()
        plan, vocabulary = prepare(job, folder, emit, host)
        if not resumed:
            require_stock(plan.start, emit)
        if _is_finished(plan, emit):
            return folder
        relay = events.Relay(emit)
        run = stack.enter_context(_members(backend, plan, relay))
        claim()
        host.check_shared(folder)
        if host.is_first:
            resuming.take_over(folder, plan.start.position.step, emit)
            _write_model_files(plan, vocabulary)
            _write_job(plan, backend, resumed, emit)
            recorder = stack.enter_context(recording(folder, plan.start.position.step, emit))
            relay.emit = _with_samples(recorder, folder, vocabulary)
        start = stack.enter_context(readable_start(plan.start, backend))
        reached, last = run(dataclasses.replace(plan, start=start)), plan.job.steps
    if last is not None and reached < last:
        raise JobFailed(
            f"stopped at step {reached} of {last}, and saved; the same command goes on from there"
        )
    return folder


def _is_finished(plan: Plan, emit: events.Emit) -> bool:
    start, step, last = plan.start, plan.start.position.step, plan.job.steps
    if last is not None and step >= last and start.resumed:
        emit(events.Note(f"{as_given(plan.folder)} is already at step {step}; raise --steps to go on"))
        return True
    if last is not None and step > last:
        hint = "raise --steps, or take only its weights with --model_name"
        raise UserError(f"is at step {step}, past --steps {last}", start.checkpoint, hint=hint)
    return False


@contextlib.contextmanager
def _members(backend_name: str, plan: Plan, emit: events.Emit) -> Iterator[Callable[[Plan], int]]:
    """Choose the cores, which may be refused. Yields what trains on them, and returns the step that is done."""
    job = plan.job
    if connect.is_wanted(backend_name, job):
        with connect.connect(backend_name, job, plan.hparams, emit) as train_swarm:

            def run(plan: Plan) -> int:
                # A command to quit waives the remaining steps, or a supervisor would start the run again.
                step, was_told_to_quit = train_swarm(plan)
                return max(step, job.steps or 0) if was_told_to_quit else step

            yield run
        return
    if idle := [f"--{name}" for name in options.changed(job.swarm) if name != "targets"]:
        emit(events.Note(f"Without effect outside a swarm: {' '.join(idle)}"))
    with backends.start(backend_name, emit) as backend:
        member = backend.create("gpt2.member:Member", job, plan.hparams)
        yield lambda plan: backend.run(loop.train_alone, member, plan, backend.emitter)


def _write_model_files(plan: Plan, vocabulary: Path | None) -> None:
    """Make the folder enough, by itself, to resume, sample or convert the run. Another trainer's files stay."""
    folder = plan.folder
    has_begun = bool(checkpoints.stored(folder)) or not (folder / folders.JOB_FILE).exists()
    if not (has_begun and (folder / configs.OWN_FILE["gpt2"]).exists()):
        configs.write(folder, plan.hparams)
    for name in OPENAI_FILES:
        if vocabulary and not (has_begun and (folder / name).exists()):
            files.write_bytes(folder / name, (vocabulary / name).read_bytes())
    if not vocabulary and (foreign := foreign_vocabulary(plan.start, plan.job.model.model_name)):
        foreign.write(folder)


def _write_job(plan: Plan, backend: str, resumed: folders.SavedJob | None, emit: events.Emit) -> None:
    model, flags = plan.job.model, options.flatten(plan.job) | {"backend": backend}
    settings.note_changes(plan.job, resumed, emit)
    inputs: dict[str, Sequence[Path]] = {
        "--dataset": plan.train_files,
        "--batches": [plan.batches] if plan.batches else [],
    }
    inputs["--val_dataset"] = plan.val_files if plan.job.validation.val_dataset else ()
    digests = {flag: datasets.digest(paths) for flag, paths in inputs.items() if paths}
    named = None if resumed and model.model_name == Model.model_name else model.model_name
    folders.note_inputs(plan.folder, named, digests, resumed, emit)
    began = (resumed and resumed.origin) or origin(model)
    preset = presets.read(plan.job.config) if plan.job.config else resumed.preset if resumed else None
    folders.save_job(plan.folder, folders.SavedJob("gpt2", backend, flags, began, preset))


def _with_samples(recorder: Recorder, folder: Path, vocabulary: Path | None) -> events.Emit:
    """Record events, and turn sampled ids into text for the terminal, `samples/` and TensorBoard."""
    load = functools.cache(Bpe.load)

    def decode(ids: Sequence[int]) -> str:
        if vocabulary is None:
            return " ".join(map(str, ids))
        stream = Stream(load(vocabulary))
        return "".join(map(stream.add, ids)) + stream.finish()

    def emit(event: events.Event) -> None:
        recorder.emit(event)
        if isinstance(event, events.Sampled):
            text = "".join(
                f"======== SAMPLE {n} ========\n{decode(ids)}\n" for n, ids in enumerate(event.rows, 1)
            )
            files.write_text(folder / "samples" / f"samples-{event.step}", text)
            recorder.add_text("samples", text, event.step)
            recorder.emit(events.Note(text))

    return emit

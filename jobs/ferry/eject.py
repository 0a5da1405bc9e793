"""`ferry eject`: write a run's model as a Flax project, and keep it only if it trains as the graph does.

JAX and the graph are imported late, because `ferry --help` reads the flags here.
"""

from __future__ import annotations

import itertools
import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ferry.graph.options import RUN_HELP, Choices, Data, build
from ferry.scripts.options import Script
from ferry_core import events, files
from ferry_core.errors import JobFailed, UserError
from ferry_core.options import REQUIRED, group, option

if TYPE_CHECKING:
    from ferry_graph import Node, Step
    from ferry_graph.eject.project import Project
    from ferry_graph.runner import Batch

STEPS = 5  # that are compared, and recorded for the project's test
_DEPENDENCIES = ("flax", "jax", "numpy", "optax", "orbax-checkpoint")


@dataclass(frozen=True)
class Job:
    run: str = option(REQUIRED, RUN_HELP, positional=True)
    out: str = option(REQUIRED, "A new folder for the project.")
    choices: Choices = group(Choices)
    data: Data = group(Data)


@dataclass(frozen=True)
class ScriptJob:
    out: str = option(REQUIRED, "A new folder for the project.")
    loss: str | None = option(None, "The tensor to report as the loss.")
    program: Script = group(Script)


@dataclass(frozen=True)
class Ejection:
    folder: Path
    model_lines: int
    compared: Sequence[str]  # in sentences, as in the project's README

    def summary(self) -> str:
        return "\n".join(
            [*self.compared, f"Wrote {self.folder}, with a model.py of {self.model_lines} lines."]
        )


def eject_graph(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    on_event: events.Emit = events.ignore,
    **flags: Any,
) -> Ejection:
    """Write the run's model, optimizer and state as a Flax project in `out`. The keywords are the command's flags."""
    return eject(build(Job, {"run": run, "out": out, **flags}), on_event)


def eject(job: Job, emit: events.Emit) -> Ejection:
    from ferry.graph import prepare, saves
    from ferry.graph.sources import open_source
    from ferry_graph import engine
    from ferry_graph.eject.project import with_early_loss

    out = _check_new(job.out)
    step, feeds = prepare.choose_step(prepare.open_graph(job.run, emit), job.choices, emit, job.data)
    step, number = with_early_loss(step), saves.read_position(step).step
    with open_source(step, job.data, feeds, {}, number, emit) as source:
        batches = [batch for batch, _ in itertools.islice(source.items, STEPS)]
    state = engine.initial_state(step.graph, _variables(step), job.data.seed)
    return _eject_step(step, state, number, batches, _pipeline(step, feeds, job.data.iterator), out, emit)


def eject_script(job: ScriptJob, emit: events.Emit) -> Ejection:
    """The project goes on from where the script's first training call began."""
    from ferry.scripts.first_steps import first_steps
    from ferry_graph import engine
    from ferry_graph.eject.project import with_early_loss

    out = _check_new(job.out)
    found = first_steps(job.program, STEPS, job.loss, emit)
    step = with_early_loss(found.step)
    state = found.state | engine.initialize(
        step.graph, [x for x in step.variables if x not in found.state], 0, found.state
    )
    number = int(state[step.global_step]) if step.global_step else 0
    return _eject_step(step, state, number, found.batches, _pipeline(step, {}), out, emit)


def _pipeline(step: Step, feeds: Mapping[str, Any], iterators: Sequence[str] = ()) -> list[Node]:
    """The nodes that make its batches, with their functions'. Without them, the README says what a batch holds."""
    from ferry_graph.passes.pipeline import find_pipeline

    try:
        graph = find_pipeline(step, feeds, iterators).graph
    except UserError:
        return []
    return list(graph.with_functions(graph.nodes.values()))


def _check_new(out: str) -> Path:
    folder = Path(out).expanduser()
    if folder.is_symlink() or (folder.exists() and (not folder.is_dir() or any(folder.iterdir()))):
        raise UserError(
            "exists already, and ferry eject overwrites nothing", folder, hint="choose another --out"
        )
    files.check_writable(folder)
    files.check_utf8_name(folder)
    return folder


def _variables(step: Step) -> list[str]:
    """The step's, and the moving averages beside its weights, which it may not read."""
    scopes = {name.rpartition("/")[0] for name in step.variables} - {""}
    beside = (
        name
        for name, each in step.graph.variables.items()
        if name.rpartition("/")[0] in scopes and each.shape and not each.local
    )
    return list(dict.fromkeys([*step.variables, *beside]))


def _eject_step(
    step: Step,
    state: Mapping[str, Any],
    number: int,
    batches: Sequence[Batch],
    pipeline: Sequence[Node],
    out: Path,
    emit: events.Emit,
) -> Ejection:
    """`state` holds the variables after `number` steps, and `batches` are those of the next steps."""
    import numpy as np

    from ferry.parity.checking import describe_start
    from ferry_graph import check_runnable
    from ferry_graph.eject import names, project, readme
    from ferry_graph.passes import noise
    from ferry_parity.port.ejected import Ejected

    if not batches or not step.inputs:
        raise UserError("has no batch to check the project on", step.graph.path, hint="give --batches")
    step, batches = project.with_settings(step, batches)
    state = dict(state)
    written = project.write(step, number, batches[0], state, pipeline)
    check_runnable(step.graph, step.nodes)
    for variable in written.recipe.left_out[:1]:
        emit(events.Note(f"the project does not keep {variable} and its like: see its README", warning=True))
    steady = replace(step, graph=noise.steadied(noise.without_dropout(step.graph)))
    name = names.snake(out.absolute().name).replace("_", "-") or "model"
    with files.replacing(out.absolute()) as folder:
        _write_sources(folder, written, name)
        emit(events.Note("Checking the project against the graph"))
        ejected = Ejected(written, folder, steady, state, number)
        ejected.save()
        found = ejected.compare(batches, emit)
        if found.failure:
            raise _mismatch(step, found.failure)
        reference, losses = _recorded(steady, state, number, batches, found.engine_losses, emit)
        gap = float(np.max(np.abs(np.subtract(losses, found.losses))))
        if not gap <= found.tolerance:
            raise _mismatch(step, f"its losses are {found.losses}, and those of {reference} are {losses}")
        (folder / "recorded").mkdir()
        taken = [ejected.batch(batch) for batch in batches]
        if len({tuple(x.shape for x in batch.values()) for batch in taken}) > 1:
            taken, losses = taken[:1], losses[:1]  # an .npz holds one shape for all steps
        arrays: dict[str, Any] = {key: [batch[key] for batch in taken] for key in taken[0]}
        np.savez_compressed(folder / "recorded" / "batches.npz", **arrays)
        record = {"recorded_with": reference, "losses": losses, "tolerance": float(f"{found.tolerance:.2g}")}
        (folder / "recorded" / "losses.json").write_text(json.dumps(record, indent=2) + "\n")
        compared = [
            f"On one batch, {found.layers:,} activations, the loss and the gradients agree with the graph's.",
            f"Over {len(batches)} steps, {found.tensors:,} weights, statistics and optimizer slots change alike.",
            f"The losses of those steps are within {gap:.1g} of those of {reference}.",
            *(["Dropout was off."] if written.has_dropout else []),
            *([f"Random numbers were all {noise.STEADY}."] if written.noise else []),
        ]
        origin = (
            describe_start(step.graph.checkpoint, number, False)
            if step.graph.checkpoint
            else step.graph.path.name
        )
        (folder / "README.md").write_text(
            readme.readme(written, name, origin, compared, step.constants, step.graph.shards), "utf-8"
        )
        lines = len((folder / "model.py").read_text("utf-8").splitlines())
    return Ejection(out, lines, compared)


def _mismatch(step: Step, detail: str) -> JobFailed:
    return JobFailed(
        f"{step.graph.path}: the Flax code does not train as the graph does, so it was not kept: {detail}"
    )


def _write_sources(folder: Path, written: Project, name: str) -> None:
    from ferry_graph.eject.project import template

    pins = ", ".join(f'"{each}>={metadata.version(each)}"' for each in _DEPENDENCIES)
    folder.mkdir()
    for file, text in {
        **written.files,
        "pyproject.toml": template("pyproject.toml", name=name, dependencies=pins),
    }.items():
        (folder / file).write_text(text, "utf-8")
    for command in (["check", "--fix-only", "--select=F401,I"], ["format"]):
        done = subprocess.run(
            [sys.executable, "-m", "ruff", *command, "--no-cache", "--no-respect-gitignore", "."],
            cwd=folder,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise JobFailed(f"ruff cannot format the project: {done.stdout}{done.stderr}")


def _recorded(
    step: Step,
    state: Mapping[str, Any],
    number: int,
    batches: Sequence[Batch],
    fallback: Sequence[float],
    emit: events.Emit,
) -> tuple[str, list[float]]:
    """Who gave the losses, and those. TensorFlow's CPU lacks some kernels, such as those for NCHW."""
    from ferry.graph import runners

    try:
        with runners.sealed_tf1(emit) as child:
            runner = runners.Tf1Runner(child, step, {name: state[name] for name in step.variables}, 0)
            return "TF 1.15", [
                runner.train(batch, number + at).scalar(step.loss) for at, batch in enumerate(batches)
            ]
    except (UserError, JobFailed) as error:
        emit(
            events.Note(
                f"TF 1.15 cannot run the graph here, so the test holds ferry's own losses: {error}",
                warning=True,
            )
        )
        return "the graph in JAX", list(fallback)

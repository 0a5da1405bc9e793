"""Write a step as a Flax project, and keep it only if it trains as the graph does."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from ferry_convert.checkpoint import Checkpoint
from ferry_core import events, files
from ferry_core.errors import JobFailed, UserError
from ferry_graph import Node, Step
from ferry_graph.eject import names, project, readme, settling
from ferry_graph.eject.project import Project
from ferry_graph.engine.coverage import check_runnable
from ferry_graph.passes import candidates, noise
from ferry_graph.runner import Batch, Runner
from ferry_parity.port.ejected import Ejected

_DEPENDENCIES = ("flax", "jax", "numpy", "optax", "orbax-checkpoint")

OnTensorFlow = Callable[[Step, Mapping[str, Any]], AbstractContextManager[Runner]]


@dataclass(frozen=True)
class Start:
    step: Step
    state: Checkpoint  # the variables after `number` steps, each read when it is needed
    number: int
    origin: str  # for the README


@dataclass(frozen=True)
class Ejection:
    folder: Path
    model_lines: int
    compared: Sequence[str]  # in sentences, as in the project's README

    def summary(self) -> str:
        return "\n".join(
            [*self.compared, f"Wrote {self.folder}, with a model.py of {self.model_lines} lines."]
        )


def write_checked(
    start: Start,
    batches: Sequence[Batch],
    pipeline: Sequence[Node],
    out: Path,
    on_tensorflow: OnTensorFlow,
    emit: events.Emit,
) -> Ejection:
    """`batches` are those of the next steps, and `pipeline` the nodes that made them."""
    step, state, number = start.step, start.state, start.number
    if not batches or not step.inputs:
        raise UserError("has no batch to check the project on", step.graph.path, hint="give --batches")
    step, batches = settling.with_settings(step, batches)
    written = project.write(step, number, batches[0], state, pipeline)
    check_runnable(step.graph, step.nodes)
    for variable in written.left_out[:1]:
        emit(events.Note(f"the project does not keep {variable} and its like: see its README", warning=True))
    steady = replace(step, graph=candidates.steadied(noise.steadied(noise.without_dropout(step.graph))))
    name = names.snake(out.absolute().name).replace("_", "-") or "model"
    with files.replacing(out.absolute()) as folder:
        _write_sources(folder, written, name)
        emit(events.Note("Checking the project against the graph"))
        # First, because this process keeps some of the memory that it has used.
        recorded = _recorded(replace(start, step=steady), batches, on_tensorflow, emit)
        ejected = Ejected(written, folder, steady, state, number)
        ejected.save()
        if not ejected.takes_any_rows(batches[0]):
            emit(
                events.Note(
                    "the project takes only batches of the graph's size: see its README", warning=True
                )
            )
            written = replace(written, has_fixed_rows=True)
        agreeing, failure = ejected.compare_layers(batches[0], emit)
        if failure:
            raise _mismatch(step, failure)
        found = ejected.compare_training(batches, recorded, emit)
        if found.failure:
            raise _mismatch(step, found.failure)
        reference, losses = "TF 1.15" if recorded else "the graph in JAX", found.expected
        gap = float(np.max(np.abs(np.subtract(losses, found.losses))))
        (folder / "recorded").mkdir()
        taken = [ejected.batch(batch) for batch in batches]
        if len({tuple(x.shape for x in batch.values()) for batch in taken}) > 1:
            taken, losses = taken[:1], losses[:1]  # an .npz holds one shape for all steps
        arrays: dict[str, Any] = {key: [batch[key] for batch in taken] for key in taken[0]}
        np.savez_compressed(folder / "recorded" / "batches.npz", **arrays)
        record = {"recorded_with": reference, "losses": losses, "tolerance": float(f"{found.tolerance:.2g}")}
        (folder / "recorded" / "losses.json").write_text(json.dumps(record, indent=2) + "\n")
        size = f", which reach {largest:.2g}," if (largest := max(map(abs, found.expected))) > 100 else ""
        compared = [
            f"On one batch, {agreeing} agree with the graph's.",
            f"Over {len(batches)} steps, {found.tensors:,} weights, statistics and optimizer slots change alike.",
            f"The losses of those steps{size} are within {gap:.1g} of those of {reference}.",
            *(["Dropout was off."] if written.has_dropout else []),
            *([f"Random numbers were all {noise.STEADY}."] if written.noise else []),
        ]
        (folder / "README.md").write_text(
            readme.readme(written, name, start.origin, compared, step.constants, step.graph.shards), "utf-8"
        )
        lines = len((folder / "model.py").read_text("utf-8").splitlines())
    return Ejection(out, lines, compared)


def _mismatch(step: Step, detail: str) -> JobFailed:
    return JobFailed(
        f"{step.graph.path}: the Flax code does not train as the graph does, so it was not kept: {detail}"
    )


def _write_sources(folder: Path, written: Project, name: str) -> None:
    pins = ", ".join(f'"{each}>={metadata.version(each)}"' for each in _DEPENDENCIES)
    folder.mkdir()
    for file, text in {
        **written.files,
        "pyproject.toml": project.template("pyproject.toml", name=name, dependencies=pins),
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
    start: Start, batches: Sequence[Batch], on_tensorflow: OnTensorFlow, emit: events.Emit
) -> list[float] | None:
    """TensorFlow's losses, unless it cannot run here."""
    step = start.step
    try:
        with on_tensorflow(step, start.state.only(step.variables)) as runner:
            results = (runner.train(batch, start.number + at) for at, batch in enumerate(batches))
            return [result.scalar(step.loss) for result in results]
    except (UserError, JobFailed) as error:
        emit(
            events.Note(
                f"TF 1.15 cannot run the graph here, so ferry's own losses are recorded: {error}",
                warning=True,
            )
        )
        return None

"""`ferry eject`: write a run's model as a Flax project, and keep it only if it trains as the graph does.

JAX and the graph are imported late, because `ferry --help` reads the flags here.
"""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ferry.graph.options import RUN_HELP, Choices, Data, build
from ferry.scripts.options import Script
from ferry_core import events, files
from ferry_core.errors import UserError
from ferry_core.options import REQUIRED, group, option

if TYPE_CHECKING:
    from ferry_graph import Node, Step
    from ferry_graph.runner import Batch, Runner
    from ferry_parity.port.ejection import Ejection

STEPS = 5  # that are compared, and recorded for the project's test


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
    from ferry_graph.eject.settling import with_early_loss

    out = _check_new(job.out)
    step, feeds = prepare.choose_step(prepare.open_graph(job.run, emit), job.choices, emit, job.data)
    step, number = with_early_loss(step), saves.read_position(step).step
    with open_source(step, job.data, feeds, {}, number, emit) as source:
        batches = [batch for batch, _ in itertools.islice(source.items, STEPS)]
    state = engine.initial_state(step.graph, _variables(step), job.data.seed)
    return _write(step, state, number, batches, _pipeline(step, feeds, job.data.iterator), out, emit)


def eject_script(job: ScriptJob, emit: events.Emit) -> Ejection:
    """The project goes on from where the script's first training call began."""
    from ferry.scripts.first_steps import first_steps
    from ferry_graph import engine
    from ferry_graph.eject.settling import with_early_loss

    out = _check_new(job.out)
    found = first_steps(job.program, STEPS, job.loss, emit)
    step = with_early_loss(found.step)
    state = found.state | engine.initialize(
        step.graph, [x for x in step.variables if x not in found.state], 0, found.state
    )
    number = int(state[step.global_step]) if step.global_step else 0
    return _write(step, state, number, found.batches, _pipeline(step, {}), out, emit)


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


def _write(
    step: Step,
    state: Mapping[str, Any],
    number: int,
    batches: Sequence[Batch],
    pipeline: Sequence[Node],
    out: Path,
    emit: events.Emit,
) -> Ejection:
    from ferry.graph import runners
    from ferry.parity.checking import describe_start
    from ferry_convert.checkpoint import Checkpoint, LazyTensor
    from ferry_parity.port.ejection import Start, write_checked

    @contextlib.contextmanager
    def on_tensorflow(steady: Step, variables: Mapping[str, Any]) -> Iterator[Runner]:
        with runners.sealed_tf1(emit) as child:
            yield runners.Tf1Runner(child, steady, variables, 0)

    graph = step.graph
    held = (
        state
        if isinstance(state, Checkpoint)
        else Checkpoint(
            graph.path, "tf1", {name: LazyTensor(x.shape, x.dtype, x.view) for name, x in state.items()}
        )
    )
    origin = describe_start(graph.checkpoint, number, False) if graph.checkpoint else graph.path.name
    return write_checked(Start(step, held, number, origin), batches, pipeline, out, on_tensorflow, emit)

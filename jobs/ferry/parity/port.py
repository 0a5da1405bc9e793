"""`ferry parity port`: open the run and the user's port, and hand both to `ferry_parity.port`.

JAX and the graph are imported late, because `ferry --help` reads the flags here.
"""

from __future__ import annotations

import importlib.util
import itertools
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ferry.graph.options import RUN_HELP, Choices, Data, build
from ferry_core import events, files
from ferry_core.errors import UserError
from ferry_core.options import REQUIRED, group, option

if TYPE_CHECKING:
    from ferry.parity.checking import AnyPath
    from ferry_graph import Graph, Step
    from ferry_parity.port.candidate import Function
    from ferry_parity.port.result import PortResult

_PARTS = ("model", "function", "loss_fn", "optimizer")


@dataclass(frozen=True)
class Comparing:
    """What to compare."""

    output: str | None = option(
        None, "The tensor that the port's result must match. Default: the loss or the logits."
    )
    weight_map: str | None = option(
        None, "A weights.json, to be used as it is. What it leaves out is proposed."
    )
    steps: int = option(2, "Batches to compare on.", minimum=1, maximum=1000)
    choices: Choices = group(Choices)
    data: Data = group(Data)


@dataclass(frozen=True)
class Job:
    run: str = option(REQUIRED, RUN_HELP, positional=True)
    comparing: Comparing = group(Comparing)


def check_port(
    run: AnyPath,
    model: Any,
    function: Function,
    *,
    loss_fn: Function | None = None,
    optimizer: Any = None,
    report: AnyPath | None = None,
    on_event: events.Emit = events.ignore,
    **flags: Any,
) -> PortResult:
    """Load the run's weights into a copy of `model`, and hold `function(model, batch)` to the run's graph.

    With `loss_fn(model, batch)` gradients are compared too, and with an Optax `optimizer` its slots and updates.
    The other keywords are the flags of `ferry parity port`.
    """
    from ferry.graph import prepare, saves
    from ferry.graph.sources import open_source
    from ferry.parity.checking import describe_start
    from ferry_parity.port.check import Port, check
    from ferry_parity.port.reference import Reference

    _check_arguments(function, loss_fn, optimizer, flags)
    job, emit = build(Job, {"run": run, **flags}).comparing, on_event
    if report is not None:
        files.check_writable(Path(report))
    graph = prepare.open_graph(os.fspath(run), emit)
    step, feeds = _step_to_check(graph, job.choices, job.data, job.output, optimizer is not None, emit)
    number = saves.read_position(step).step
    with open_source(step, job.data, feeds, {}, number, emit) as source:
        batches = [batch for batch, _ in itertools.islice(source.items, job.steps)]
    if not batches:
        raise UserError("there is no batch to compare on", job.data.batches)

    reference = Reference(step, job.output, job.data.seed)
    start = describe_start(graph.checkpoint, number, False)
    fixed_map, folder = (None if path is None else Path(path) for path in (job.weight_map, report))
    return check(
        reference, Port(model, function, loss_fn, optimizer), batches, number, start, fixed_map, folder, emit
    )


def _check_arguments(function: Any, loss_fn: Any, optimizer: Any, flags: Mapping[str, Any]) -> None:
    if not callable(function) or not (loss_fn is None or callable(loss_fn)):
        raise UserError("the port's function and its loss_fn must be functions of (model, batch)")
    if callable(flags.get("loss")):
        raise UserError("loss names the graph's tensor", hint="give the port's loss as loss_fn")
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise UserError(f"optimizer must be an Optax transformation, not {type(optimizer).__name__}")


def _step_to_check(
    graph: Graph, choices: Choices, data: Data, output: str | None, updates: bool, emit: events.Emit
) -> tuple[Step, dict[str, Any]]:
    """Unless updates are compared, a graph needs no train op, and the step is its forward pass."""
    from ferry.graph import prepare
    from ferry_graph import Call, Choice, Step, blocks
    from ferry_graph.analysis import candidates
    from ferry_graph.feeding import as_constants
    from ferry_graph.graph import tensor_name
    from ferry_graph.inputs import find_inputs

    if output and blocks.find_frames(graph.nodes)[graph.node(output).name]:
        raise UserError(f"computes {output} inside a loop, once for each iteration", graph.path)
    try:
        return prepare.choose_step(graph, choices, emit, data)
    except Choice:
        found = candidates.find_losses(graph, graph.nodes, graph.nodes)
        loss = choices.loss or (found[0] if len(found) == 1 else output)
        if updates or not loss:
            raise
    feeds = {tensor_name(name): value for name, value in choices.feeds().items()}
    constants = as_constants(graph, {name: x for name, x in feeds.items() if not isinstance(x, str)})
    wanted = tuple(map(tensor_name, filter(None, (loss, output))))
    call = Call((), wanted, find_inputs(graph, wanted, constants))
    return Step(graph, (call,), constants, loss=wanted[0]), feeds


def load(port: str) -> dict[str, Any]:
    """Call the user's `my_port.py:build`. As with `python my_port.py`, the file's folder is on the import path."""
    file, name = (port, "build") if port.endswith(".py") else port.rpartition(":")[::2]
    path = Path(file or port).expanduser()
    spec = importlib.util.spec_from_file_location("_ferry_port", path.resolve()) if path.is_file() else None
    if not (spec and spec.loader):
        raise UserError("is not a Python file", path, hint="name the port as FILE.py:FUNCTION")
    sys.path.insert(0, str(path.resolve().parent))
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not callable(function := getattr(module, name, None)):
        raise UserError(f"has no function {name}", path)
    built = function()
    if isinstance(built, tuple | list) and len(built) <= len(_PARTS):
        built = dict(zip(_PARTS, built, strict=False))
    if not (isinstance(built, Mapping) and {*_PARTS[:2]} <= built.keys() <= {*_PARTS}):
        raise UserError(f"its {name}() must return (model, function) or ({', '.join(_PARTS)})", path)
    return dict(built)

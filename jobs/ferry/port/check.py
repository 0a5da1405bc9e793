"""`ferry parity port`: map the weights, compare the forward pass on each batch, and then training."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

from ferry.graph import prepare, saves
from ferry.graph.options import build
from ferry.graph.sources import open_source
from ferry.parity.checking import AnyPath, describe_start
from ferry.port import weightmap
from ferry.port.candidate import Candidate
from ferry.port.flow import Flow
from ferry.port.forward import Forward
from ferry.port.layouts import squeezed
from ferry.port.mapping import Mapped, map_weights
from ferry.port.models import Arrays, Function
from ferry.port.options import Job
from ferry.port.reference import Reference, step_to_check
from ferry.port.result import PortResult
from ferry.port.training import Training, slot_arrays
from ferry_convert.inventory import some
from ferry_core import events, files
from ferry_core.errors import UserError
from ferry_core.installation import DISTRIBUTION
from ferry_core.tracing import PINNED_STEPS
from ferry_parity import report as reports
from ferry_parity.comparison import DIFFERS, Row
from ferry_parity.trace import Trace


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
    _check_arguments(function, loss_fn, optimizer, flags)
    job, emit = build(Job, {"run": run, **flags}).comparing, on_event
    if report is not None:
        files.check_writable(Path(report))
    graph = prepare.open_graph(os.fspath(run), emit)
    step, feeds = step_to_check(graph, job.choices, job.output, optimizer is not None, emit)
    number = saves.read_position(step).step
    with open_source(step, job.data, feeds, {}, number, emit) as source:
        batches = [batch for batch, _ in itertools.islice(source.items, job.steps)]
    if not batches:
        raise UserError("there is no batch to compare on", job.data.batches)

    reference = Reference(step, job.output, job.data.seed)
    functions = [function, *([loss_fn] if loss_fn and loss_fn is not function else [])]
    known = set(map(squeezed, reference.shapes.values()))
    candidate = Candidate(model, functions, reference.named(reference.feeds(batches[0])), known)
    fixed = weightmap.read(Path(job.weight_map), candidate.shapes, reference.shapes) if job.weight_map else {}
    trains = loss_fn is not None or optimizer is not None
    targets = _targets(reference, candidate, batches[0], trains)

    mapped = map_weights(reference, candidate, batches[0], targets, fixed, emit)
    arrays = candidate.arrays(mapped.sources, reference.values)
    rows, notes = _compare_forward(reference, candidate, mapped, arrays, batches, targets, emit)
    rows += mapped.lacking(trains)
    names = " and ".join(
        dict.fromkeys(f"{_kind(reference, name)}{name.removesuffix(':0')}" for name in targets)
    )
    compared = f"{names}, for {len(batches)} batch{'es' * (len(batches) > 1)}"
    training = Training(reference, candidate, mapped.sources, optimizer)
    if trains := trains and not any(row.status == DIFFERS for row in rows):
        emit(events.Note("Comparing gradients" + " and updates" * training.compares_updates))
        rows += training.rows(batches[:PINNED_STEPS], number, mapped.port.flow)
        compared += ", and on gradients" + " and updates" * training.compares_updates
        notes += training.notes
    notes += _limits(reference, trains, trains and training.compares_updates)

    held = slot_arrays(reference, candidate, mapped.sources, reference.state)
    result = PortResult(
        *_sides(reference, candidate, batches[0], number),
        rows,
        [*mapped.notes(), *notes],
        compared=compared,
        weight_map=mapped.texts(),
        unused_variables=mapped.unused,
        unmapped_parameters=mapped.unmapped,
        model=candidate.model.loaded(jax.device_put(arrays)),
        slots={kind: candidate.model.parameters(each) for kind, each in held.items()},
        opt_state=optimizer and training.opt_state(reference.state, number),
    )
    if report is not None:
        _write(Path(report), result, mapped, reference, job.weight_map)
    return result


def _check_arguments(function: Any, loss_fn: Any, optimizer: Any, flags: Arrays) -> None:
    if not callable(function) or not (loss_fn is None or callable(loss_fn)):
        raise UserError("the port's function and its loss_fn must be functions of (model, batch)")
    if callable(flags.get("loss")):
        raise UserError("loss names the graph's tensor", hint="give the port's loss as loss_fn")
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise UserError(f"optimizer must be an Optax transformation, not {type(optimizer).__name__}")


def _targets(reference: Reference, candidate: Candidate, batch: Arrays, trains: bool) -> list[str]:
    """The graph's tensor for each of the port's functions."""
    ours, slots = reference.tape(reference.feeds(batch), reference.values)
    shapes = {name: ours.types[slot].shape for name, slot in slots.items()}
    found, loss = (
        [candidate.first_tape.types[x].shape for x in candidate.first_tape.results],
        reference.step.loss,
    )
    if trains and math.prod(found[-1]) != math.prod(shapes[loss]):
        cause = f"the port's loss is {list(found[-1])}, and the graph's {loss} is {list(shapes[loss])}"
        raise UserError(cause, hint="to compare training, give a loss_fn that returns the loss")
    return [reference.target(found[0], shapes), loss][: len(found)]


def _kind(reference: Reference, tensor: str) -> str:
    return "the loss " if tensor == reference.step.loss else "" if reference.output else "the logits "


def _compare_forward(
    reference: Reference,
    candidate: Candidate,
    mapped: Mapped,
    arrays: Arrays,
    batches: Sequence[Arrays],
    targets: list[str],
    emit: events.Emit,
) -> tuple[list[Row], list[str]]:
    rows: list[Row] = []
    weights = {name: candidate.part(arrays, name) for name in candidate.shapes}
    for number, batch in enumerate(batches, 1):
        emit(events.Progress("comparing activations", number - 1, len(batches), "batches"))
        feeds = reference.feeds(batch)
        ours = (number == 1 and mapped.activations) or reference.activations(feeds, targets)
        port = Flow(candidate.tape(reference.named(feeds), arrays))
        forward = Forward(reference, ours, port, weights, mapped.sources, number)
        rows += forward.rows(targets)
        if any(row.status == DIFFERS for row in rows):
            return rows, []
    emit(events.Progress("comparing activations", len(batches), len(batches), "batches"))
    paired, count = forward.coverage()
    note = f"Of the inputs of {count:,} layers, {count - paired:,} have no exact partner. Padding may be why."
    return rows, [note] * (paired < count)


def _limits(reference: Reference, trains: bool, compares_updates: bool) -> Iterator[str]:
    if reference.shards > 1:
        yield f"The first of the graph's {reference.shards} shards was compared."
    if reference.random_ops:
        yield f"No port can repeat the draws of {some(reference.random_ops)}; give them a value with --feed."
    left = ["dropout, which was off"] * reference.has_dropout + ["gradients"] * (not trains)
    left += ["the optimizer"] * (not compares_updates)
    if any(not reference.graph.variables[name].trainable for name in reference.weights):
        left.append("how moving averages change")
    if left:
        yield f"Not compared: {'; '.join(left)}."


def _sides(reference: Reference, candidate: Candidate, batch: Arrays, number: int) -> tuple[Trace, Trace]:
    graph = reference.graph
    about = {
        "start": describe_start(graph.checkpoint, number, False),
        "batch": ", ".join(f"{name} {list(x.shape)}" for name, x in reference.feeds(batch).items())
        or "no input",
        "ferry": metadata.version(DISTRIBUTION),
        "jax": jax.__version__,
    }
    return (
        Trace("the graph", about={"model": f"the graph in {graph.path.name}, run by JAX", **about}),
        Trace("the port", about={"model": candidate.model.kind, **about}),
    )


def _write(folder: Path, result: PortResult, mapped: Mapped, reference: Reference, given: str | None) -> None:
    """A map that the user gave is never written over."""
    reports.write(folder, result, None)
    path = folder / weightmap.FILE
    if not (given and path.exists() and path.samefile(given)):
        weightmap.write(path, mapped.sources, reference.shapes, mapped.unused)

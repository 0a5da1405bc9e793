"""Map the weights, compare the forward pass on each batch, and then training."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

from ferry_core import events
from ferry_core.errors import UserError, some
from ferry_core.installation import DISTRIBUTION
from ferry_core.tracing import PINNED_STEPS
from ferry_parity import report as reports
from ferry_parity.comparison import DIFFERS, Row
from ferry_parity.port import weightmap
from ferry_parity.port.candidate import Arrays, Candidate, Function
from ferry_parity.port.forward import Forward
from ferry_parity.port.mapping import Mapped, map_weights
from ferry_parity.port.reference import Reference
from ferry_parity.port.result import PortResult
from ferry_parity.port.tape import Flow
from ferry_parity.port.training import Training, slot_arrays
from ferry_parity.port.weightmap import squeezed
from ferry_parity.trace import Trace


@dataclass(frozen=True)
class Port:
    """`function(model, batch)` is held to the graph. `loss_fn` adds gradients, and an Optax `optimizer` its updates."""

    model: Any
    function: Function
    loss_fn: Function | None = None
    optimizer: Any = None


def check(
    reference: Reference,
    port: Port,
    batches: Sequence[Arrays],
    number: int,
    start: str,
    fixed_map: Path | None = None,
    report: Path | None = None,
    emit: events.Emit = events.ignore,
) -> PortResult:
    """`number` is the checkpoint's step, and `start` names it in the report. `fixed_map` is used as it is."""
    function, loss_fn, optimizer = port.function, port.loss_fn, port.optimizer
    functions = [function, *([loss_fn] if loss_fn and loss_fn is not function else [])]
    known = set(map(squeezed, reference.shapes.values()))
    candidate = Candidate(port.model, functions, reference.named(reference.feeds(batches[0])), known)
    fixed = weightmap.read(fixed_map, candidate.shapes, reference.shapes) if fixed_map else {}
    trains = loss_fn is not None or optimizer is not None
    targets = _targets(reference, candidate, batches[0], trains)

    mapped = map_weights(reference, candidate, batches[0], targets, fixed, emit)
    arrays = candidate.arrays(mapped.sources, reference.values)
    rows, notes = _compare_forward(reference, candidate, mapped, arrays, batches, targets, emit)
    rows += mapped.lacking(trains)
    names = " and ".join(
        dict.fromkeys(f"{_kind(reference, name)}{name.removesuffix(':0')}" for name in targets)
    )
    compared = f"{names}, for {len(batches)} {'batches' if len(batches) > 1 else 'batch'}"
    training = Training(reference, candidate, mapped.sources, optimizer)
    if trains := trains and not any(row.status == DIFFERS for row in rows):
        emit(events.Note(f"Comparing {training.subject}"))
        rows += training.rows(batches[:PINNED_STEPS], number, mapped.port.flow)
        compared += f", and on {training.subject}"
    averages = [] if any(row.status == DIFFERS for row in rows) else training.averages(batches[0], number)
    rows += averages
    compared += ", and on moving averages" if averages else ""
    notes += [
        *training.notes,
        *_limits(reference, trains, trains and training.compares_updates, bool(averages)),
    ]

    model, opt_state, resumed = candidate.model.loaded(jax.device_put(arrays)), None, None
    if optimizer is not None:
        opt_state, resumed = candidate.model.resumed(
            model, optimizer, training.opt_state(reference.state, number), number
        )
    held = slot_arrays(reference, candidate, mapped.sources, reference.state)
    result = PortResult(
        *_sides(reference, candidate, batches[0], start),
        rows,
        [*mapped.notes(), *notes],
        compared=compared,
        weight_map=mapped.texts(),
        unused_variables=mapped.unused,
        unmapped_parameters=mapped.unmapped,
        model=model,
        slots={kind: candidate.model.parameters(each) for kind, each in held.items()},
        opt_state=opt_state,
        optimizer=resumed,
        doubt=mapped.doubt() if any(row.status == DIFFERS for row in rows) else None,
    )
    if report is not None:
        _write(report, result, mapped, reference, fixed_map)
    return result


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
    return rows, [note] if paired < count else []


def _limits(
    reference: Reference, trains: bool, compares_updates: bool, compares_averages: bool
) -> Iterator[str]:
    if reference.shards > 1:
        yield f"The first of the graph's {reference.shards} shards was compared."
    if reference.random_ops:
        yield f"No port can repeat the draws of {some(reference.random_ops)}; give them a value with --feed."
    skipped = {
        "dropout, which was off": reference.has_dropout,
        "gradients": not trains,
        "the optimizer": not compares_updates,
        "how moving averages change": not compares_averages
        and any(not reference.graph.variables[x].trainable for x in reference.weights),
    }
    left = [what for what, is_skipped in skipped.items() if is_skipped]
    if left:
        yield f"Not compared: {'; '.join(left)}."


def _sides(reference: Reference, candidate: Candidate, batch: Arrays, start: str) -> tuple[Trace, Trace]:
    graph = reference.graph
    about = {
        "start": start,
        "batch": ", ".join(f"{name} {list(x.shape)}" for name, x in reference.feeds(batch).items())
        or "no input",
        "ferry": metadata.version(DISTRIBUTION),
        "jax": jax.__version__,
    }
    return (
        Trace("the graph", about={"model": f"the graph in {graph.path.name}, run by JAX", **about}),
        Trace("the port", about={"model": candidate.model.kind, **about}),
    )


def _write(
    folder: Path, result: PortResult, mapped: Mapped, reference: Reference, given: Path | None
) -> None:
    """A map that the user gave is never written over."""
    reports.write(folder, result, None)
    path = folder / weightmap.FILE
    if not (given and path.exists() and path.samefile(given)):
        weightmap.write(path, mapped.sources, reference.shapes, mapped.unused)

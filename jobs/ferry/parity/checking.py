"""Record, compare and report, for either model."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from ferry import backends
from ferry.backends import tf1_runtime
from ferry.parity.options import Changes
from ferry_core import events, files, options
from ferry_core.errors import UserError
from ferry_core.installation import DISTRIBUTION
from ferry_core.traces import Entry, Key
from ferry_parity import report as reports
from ferry_parity.comparison import LABELS, Result, compare
from ferry_parity.trace import Trace

AnyPath = str | os.PathLike[str]
ON = "on, with the same draws on both sides"


@dataclass(frozen=True)
class Side:
    """A job whose inputs have passed every check."""

    model: str  # gpt2 or swag
    about: Mapping[str, str]
    # Given a back end, replacements for JAX's numerics and whether to measure noise: what ran, and its entries.
    trace: Callable[[backends.Backend, Mapping[str, Any], bool], tuple[Mapping[str, str], list[Entry]]]


class Replaced(events.Note):
    """Names settings of the user's that the verdict does not cover, so the report repeats it."""


Prepare = Callable[[Mapping[str, Any], events.Emit], Side]


def check(
    prepare: Prepare, flags: Mapping[str, Any], changes: Changes, report: AnyPath, emit: events.Emit
) -> Result:
    """One back end after the other, so that only one model is in memory."""
    if not tf1_runtime.is_supported():
        hint = "run `ferry parity record` on an x86 machine and here, then `ferry parity compare`"
        raise UserError("TensorFlow 1.15 has no build for this machine", hint=hint)
    files.check_writable(Path(report))
    replaced: list[str] = []

    def noting(event: events.Event) -> None:
        if isinstance(event, Replaced):
            replaced.append(f"{event.text}.")
        emit(event)

    ours = prepare(flags, noting)
    theirs = prepare({**flags, **changes.flags}, events.ignore) if changes.flags else ours
    reference = _trace(ours, "tf1", Changes(), with_noise=True, emit=emit)
    result = _verdict(reference, _trace(theirs, "jax", changes, with_noise=False, emit=emit), replaced)
    words = ["parity", ours.model, *_words(flags), *changes.words()]
    reports.write(Path(report), result, _command(words))
    return result


def record(
    prepare: Prepare,
    flags: Mapping[str, Any],
    changes: Changes,
    out: AnyPath,
    emit: events.Emit,
    keep_dropout: bool,
) -> Trace:
    backend = flags.get("backend")
    if backend not in backends.NAMES:
        raise UserError("say which back end to record", hint="give --backend=tf1 or --backend=jax")
    if backend == "tf1" and changes.words():
        raise UserError("--jax_set changes only JAX", hint="drop it, or give --backend=jax")
    if Path(out).exists():
        raise UserError("already exists", out, hint="remove it, or choose another --out")
    files.check_writable(Path(out).parent)
    side = prepare({**flags, **changes.flags}, emit)
    trace = _trace(side, backend, changes, with_noise=True, emit=emit)
    words = ["parity", "record", side.model, f"--backend={backend}", *_words(flags), *changes.words()]
    if keep_dropout:
        words.append("--keep_dropout")
    trace.about["recorded by"] = _command(words)
    trace.save(out)
    return trace


def compare_traces(
    reference: Trace | AnyPath, candidate: Trace | AnyPath, *, report: AnyPath | None = None
) -> Result:
    """Hold `candidate` to the noise floor that `reference` carries. Each is a trace or its file.

    Of ferry's own two back ends, TF 1.15 is the reference in either order.
    """
    pair = (reference, candidate)
    ours, theirs = (given if isinstance(given, Trace) else Trace.load(given) for given in pair)
    if len({ON in trace.about.values() for trace in (ours, theirs) if "ferry" in trace.about}) > 1:
        raise UserError(
            "only one of the traces has dropout on", hint="give --keep_dropout to both or to neither"
        )
    # Only the floor of TF 1.15 covers the rounding of its softmax.
    if (ours.label, theirs.label) == (LABELS["jax"], LABELS["tf1"]) and "recorded by" in theirs.about:
        ours, theirs = theirs, ours
    result = _verdict(ours, theirs)
    if report is not None:
        files.check_writable(Path(report))
        paths = [os.fspath(given) for given in pair if not isinstance(given, Trace)]
        for name in (reports.JSON_FILE, reports.PAGE_FILE):
            files.check_not_an_input(Path(report, name), paths)
        reports.write(
            Path(report), result, _command(["parity", "compare", *paths]) if len(paths) == 2 else None
        )
    return result


def turned_off(given: Mapping[str, Any], needed: Mapping[str, Any], emit: events.Emit) -> None:
    """Name the user's settings that parity replaces."""
    if replaced := {
        name: value for name, value in given.items() if value and value != needed.get(name, value)
    }:
        words = " ".join(options.to_words(replaced))
        hint = "; --keep_dropout keeps dropout and noise" if "dropout" in needed else ""
        emit(
            Replaced(
                f"Parity runs on this machine, in float32 and with JAX's masks, so not with {words}{hint}"
            )
        )


def describe_start(checkpoint: Path | None, step: int, with_optimizer: bool) -> str:
    """Without the rest of the path, since reports get published."""
    weights = f"{checkpoint.absolute().parent.name}/{checkpoint.name}" if checkpoint else "random weights"
    start = f"{weights}, step {step:,}"
    return f"{start}, with optimizer state" if with_optimizer else start


def _verdict(reference: Trace, candidate: Trace, notes: Sequence[str] = ()) -> Result:
    result = compare(reference, candidate, notes)
    if first := result.first_divergence:
        entry = reference.entries.get(Key(first.phase, first.step, first.kind, first.name))
        if entry and not np.isfinite(entry.values).all():
            cause = (
                f"{reference.label} itself holds NaN or infinity in {first}, which leaves nothing to compare"
            )
            raise UserError(cause, hint="use fewer --steps, or settings with which it trains")
    return result


def _trace(side: Side, name: str, changes: Changes, *, with_noise: bool, emit: events.Emit) -> Trace:
    with backends.start(name, emit) as backend:
        ran, entries = side.trace(backend, changes.numerics, with_noise)
    about = {**side.about, **ran, "ferry": metadata.version(DISTRIBUTION)}
    if changes.words():
        about["changed"] = " ".join(changes.words())
    return Trace(LABELS[name], entries, about=about, complete=True)


def _words(flags: Mapping[str, Any]) -> list[str]:
    return options.to_words({name: value for name, value in flags.items() if name != "backend"})


def _command(words: Sequence[str]) -> str:
    return shlex.join(["ferry", *words])

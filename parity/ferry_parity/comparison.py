"""Compare two traces in the order of computation, and give the verdict."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ferry_core.errors import UserError
from ferry_core.traces import KINDS, Entry, Key, distance
from ferry_parity import floors
from ferry_parity.floors import MARGIN
from ferry_parity.trace import Trace, describe

LABELS = {"tf1": "TF 1.15", "jax": "JAX"}
AGREES, DIFFERS, UNJUDGED = "agrees", "differs", "unjudged"
STAGES = {
    "weight": "starting weights",
    "input": "inputs",
    "count": "side effects",
    "fetch": "fetched values",
    "activation": "activations",
    "logits": "logits",
    "loss": "loss",
    "gradient": "gradients",
    "rate": "learning rate",
    "optimizer": "optimizer's nodes",
    "slot": "optimizer slots",
    "update": "weight updates",
}
_DECAY = "its error is in proportion to the weight, as that of a wrong weight decay is"
CURVE = "free-running losses"


@dataclass(frozen=True)
class Row:
    """One tensor of one step. `size`, `error` and `floor` are root mean squares over its numbers."""

    phase: str
    step: int
    kind: str
    name: str
    shape: tuple[int, ...]
    size: float
    error: float
    floor: float
    status: str
    note: str = ""

    @property
    def ratio(self) -> float:
        """The error, in floors."""
        if not math.isfinite(self.error) or not self.floor > 0:
            return 0.0 if self.error == 0 else math.inf
        return self.error / self.floor

    @property
    def stage(self) -> str:
        return CURVE if (self.phase, self.kind) == ("free", "loss") else STAGES[self.kind]

    def __str__(self) -> str:
        return describe(Key(self.phase, self.step, self.kind, self.name))

    def explain(self) -> str:
        if not math.isfinite(self.ratio):
            return self.note or "it should be exactly equal, and is not"
        sizes = f"it is off by {self.error:.2g} in values of about {self.size:.2g}"
        said = f"{sizes}, which is {times(self.ratio)} times the noise floor of {self.floor:.2g}"
        return f"{said}; {_DECAY}" if self.note == _DECAY else said


@dataclass(frozen=True)
class Stage:
    """The rows of one kind."""

    name: str
    count: int
    differing: int
    worst: float  # in floors


@dataclass(frozen=True)
class Result:
    reference: Trace
    candidate: Trace
    rows: Sequence[Row]
    notes: Sequence[str] = ()

    @property
    def passed(self) -> bool:
        return self.first_divergence is None

    @property
    def first_divergence(self) -> Row | None:
        return next((row for row in self.rows if row.status == DIFFERS), None)

    @property
    def judged(self) -> list[Row]:
        return [row for row in self.rows if row.status != UNJUDGED]

    def stages(self) -> list[Stage]:
        groups = {
            name: [row for row in self.judged if row.stage == name] for name in (*STAGES.values(), CURVE)
        }
        return [
            Stage(name, len(rows), sum(row.status == DIFFERS for row in rows), max(row.ratio for row in rows))
            for name, rows in groups.items()
            if rows
        ]

    def headline(self) -> str:
        pair = f"{self.reference.label} and {self.candidate.label}"
        if self.passed:
            return f"{pair} agree on all {len(self.judged):,} tensors"
        return f"{pair} first differ at {self.first_divergence}"

    def detail(self) -> str:
        """One sentence on the first divergence or, without one, on the closest call."""
        if first := self.first_divergence:
            cause = first.explain()
            return f"{cause[0].upper()}{cause[1:]}."
        worst = max(self.judged, key=lambda row: row.ratio)
        return (
            f"The largest difference is {times(worst.ratio)} times the noise floor; the limit is {MARGIN:g}."
        )

    def summary(self) -> str:
        lines = [f"{'':21}{'tensors':>8}{'differ':>8}{'worst / floor':>15}"]
        lines += [f"{s.name:21}{s.count:8,}{s.differing:8,}{times(s.worst):>15}" for s in self.stages()]
        verdict = f"{'PASSED' if self.passed else 'FAILED'}: {self.headline()}."
        return "\n".join([*lines, "", *self.notes, verdict, self.detail()])


def times(ratio: float) -> str:
    if not math.isfinite(ratio):
        return "inf"
    return f"{ratio:.1f}" if ratio < 100 else f"{ratio:,.0f}" if ratio < 1e6 else f"{ratio:.0e}"


def compare(reference: Trace, candidate: Trace, notes: Iterable[str] = ()) -> Result:
    """Hold `candidate` to the noise floor that `reference` carries."""
    ours, theirs = reference.entries, candidate.entries
    if all(entry.noise is None for entry in ours.values()):
        hint = "give first the trace that `ferry parity record` made"
        raise UserError(f"the reference, {reference.label}, carries no noise floor", hint=hint)
    if not any(key in ours and key.kind not in ("weight", "input", "rate") for key in theirs):
        raise UserError(f"{reference.label} and {candidate.label} have no computed tensor in common")
    found = floors.floors(ours)
    zeros = floors.zero_gradients(ours, found)
    lacking = {key for key in ours if key not in theirs and not candidate.complete}
    rows = [
        _judge(ours[key], theirs[key], found[key], zeros, ours.get(Key("start", 0, "weight", key.name)))
        if key in ours and key in theirs
        else _unmatched(ours[key], candidate)
        if key in ours
        else _unmatched(theirs[key], reference)
        for key in _in_order([*ours, *(key for key in theirs if key not in ours)])
        if key not in lacking
    ]
    notes = list(notes)
    if lacking:
        notes.append(
            f"{candidate.label} lacks {len(lacking):,} of {len(ours):,} tensors, which were not compared."
        )
    return Result(reference, candidate, rows, notes)


def _in_order(keys: Sequence[Key]) -> list[Key]:
    return sorted(keys, key=lambda key: (key.phase == "free", key.step, KINDS.index(key.kind)))


def row_of(entry: Entry, error: float, floor: float, status: str, note: str = "") -> Row:
    root = math.sqrt(max(math.prod(entry.shape), 1))
    return Row(*entry.key, entry.shape, floors.size(entry) / root, error / root, floor / root, status, note)


def status_of(error: float, floor: float) -> str:
    return AGREES if floors.agrees(error, floor) else DIFFERS


def _unmatched(entry: Entry, other: Trace) -> Row:
    return row_of(entry, math.inf, 0.0, DIFFERS, f"it is missing from {other.label}")


def _judge(ours: Entry, theirs: Entry, floor: float, zeros: set[Key], start: Entry | None) -> Row:
    if ours.shape != theirs.shape:
        return row_of(
            ours, math.inf, floor, DIFFERS, f"the shapes are {list(ours.shape)} and {list(theirs.shape)}"
        )
    error, key = distance(ours, theirs), ours.key
    if not math.isfinite(error):
        return row_of(ours, error, floor, DIFFERS, "it holds NaN or infinity")
    weight = key.name.rpartition("/")[0] if key.kind == "slot" else key.name
    if key.kind in ("slot", "update") and key._replace(kind="gradient", name=weight) in zeros:
        return row_of(ours, error, floor, UNJUDGED, "it follows from a gradient that is only rounding")
    status = status_of(error, floor)
    if (
        key.kind == "update"
        and status == AGREES
        and not floors.agrees(along := floors.along_weight(ours, theirs, start), floor)
    ):
        return row_of(ours, error, floor * error / along, DIFFERS, _DECAY)
    if key.kind == "input" and status == DIFFERS:
        return row_of(ours, error, floor, status, "the two were given different data, or another --seed")
    return row_of(ours, error, floor, status, "its true value is zero" if key in zeros else "")

"""Calls that ran both ways from one state: what each fetched, what it changed, and which side effects it had.

check = CallCheck(number, before, reference, candidate, terms=largest_input.size)
while (draw := check.next_draw()) is not None:
    check.add_twin(run_the_reference_again(draw))  # with `nudging.nudged(x, draw)` for each variable and input
series.add("train_op, loss", check)
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.summary_pb2 import Summary

from ferry_convert.checkpoint import Tensors
from ferry_core import nudging
from ferry_core.errors import UserError
from ferry_core.traces import ROUNDING, Key
from ferry_graph.protos import decode_tensor
from ferry_parity import floors
from ferry_parity.comparison import AGREES, DIFFERS, LABELS, UNJUDGED, Result, Row, row_of, status_of
from ferry_parity.measuring import FLUSHED, Noise, entry_of, gap, is_exact, norm, rounding
from ferry_parity.trace import Trace

_ALIKE = 1e-4  # of their size: how far two runs of one tensor on the reference are taken to be apart at most


@dataclass(frozen=True)
class Outcome:
    """One run of a call."""

    fetched: Mapping[str, Any]  # arrays of any dtype, or bytes, by their tensors' names
    variables: Tensors  # afterwards; one that is left out has not changed
    counts: Mapping[str, int] = field(default_factory=dict)  # how often each node with a side effect ran


class _Floats:
    """Held to their noise."""

    def __init__(self, key: Key, ours: np.ndarray, theirs: np.ndarray, start: np.ndarray | None, terms: int):
        self._ours, self._theirs = entry_of(key, ours, start), entry_of(key, theirs, start)
        self._noise = Noise(self._ours, self._theirs)
        share = max(rounding(ours.dtype), ROUNDING)
        self._least = max(
            share * floors.running_sum(terms) * floors.size(self._ours),
            share * norm(ours),  # a change is rounded along with its variable
            FLUSHED * math.sqrt(ours.size),
        )

    def add_twin(self, value: np.ndarray | None, start: np.ndarray | None) -> None:
        self._noise.add(None if value is None else entry_of(self._ours.key, value, start))

    def raise_floor(self, per_number: float) -> None:
        self._least = max(self._least, per_number * math.sqrt(math.prod(self._ours.shape)))

    def row(self) -> Row:
        error, floor = gap(self._ours, self._theirs), max(self._noise.floor, self._least)
        is_noise = floors.agrees(floors.size(self._ours), self._noise.floor)
        if is_noise and floors.agrees(error, floor) and not floors.agrees(error, self._least):
            return row_of(self._ours, error, floor, UNJUDGED, "a nudge moves it by as much as it is large")
        return row_of(self._ours, error, floor, status_of(error, floor))


class _Exact:
    """Whole numbers and text must be equal, but in the places that the reference's own rounding decides."""

    def __init__(self, key: Key, ours: np.ndarray, theirs: np.ndarray) -> None:
        self._key, self._ours, self._theirs = key, ours, theirs
        self._unequal = np.asarray(ours != theirs)

    def add_twin(self, value: np.ndarray | None, start: np.ndarray | None) -> None:
        if value is not None and value.shape == self._ours.shape:
            self._unequal = self._unequal & (value == self._ours)

    def row(self) -> Row:
        if not self._unequal.any():
            return Row(*self._key, self._ours.shape, 0.0, 0.0, 0.0, AGREES)
        at = tuple(map(int, np.unravel_index(self._unequal.argmax(), self._ours.shape)))
        ours, theirs = (repr(each.item(at))[:60] for each in (self._ours, self._theirs))
        place = f" at {list(at)}" if at else ""
        return _unequal(self._key, f"it holds {theirs}{place}, and should hold {ours}", self._ours.shape)


class CallCheck:
    """Call `number`, from the variables in `before`, which must not change while twins are added.

    `terms` is the size of the call's largest input: a loss or a gradient may be a sum of so many. `trainable` tells
    weights from other variables in the report, and `loss` names the fetch that is one.
    """

    def __init__(
        self,
        number: int,
        before: Tensors,
        reference: Outcome,
        candidate: Outcome,
        *,
        terms: int = 1,
        trainable: Collection[str] | None = None,
        loss: str | None = None,
        phase: str = "call",
    ) -> None:
        self.number, self._before, self._terms, self._draws = number, before, terms, 0
        self._fetches: dict[str, _Floats | _Exact | Row] = {}
        self._variables: dict[str, _Floats | _Exact | Row] = {}
        self._counts = [
            _count(
                Key(phase, number, "count", name),
                reference.counts.get(name, 0),
                candidate.counts.get(name, 0),
            )
            for name in {**reference.counts, **candidate.counts}
        ]
        ours, theirs = dict(_parts(reference.fetched)), dict(_parts(candidate.fetched))
        for name in ours | theirs:
            key = Key(phase, number, "loss" if name == loss else "fetch", name)
            self._fetches[name] = self._pair(key, ours.get(name), theirs.get(name), None)
        self.losses = [float(np.mean(each[loss])) for each in (ours, theirs) if loss and loss in each]
        self.diverged: str | None = None  # a weight that the reference leaves with NaN
        weights = {
            name: trainable is None or name in trainable
            for name in (*reference.variables, *candidate.variables)
        }
        for name in sorted(weights, key=weights.__getitem__):
            start = _array(before.get(name))
            after = [_array(each.variables.get(name, start)) for each in (reference, candidate)]
            if weights[name] and after[0] is not None and np.any(after[0] != after[0]):
                self.diverged = name
            if not all(_is_same(each, start) for each in after):
                key = Key(phase, number, "update" if weights[name] else "slot", name)
                self._variables[name] = self._pair(key, after[0], after[1], start)

    def next_draw(self) -> int | None:
        """The nudge with which to run the reference again, or None. A call near its limit asks for more."""
        rows = (each.row() for each in self._compared() if not isinstance(each, Row))
        is_open = any(floors.is_close(row.error, row.floor) for row in rows)
        is_short = self._draws < nudging.NEAR_DRAWS or self._draws % 2
        return self._draws if is_short or (is_open and self._draws < nudging.DRAWS) else None

    def add_twin(self, twin: Outcome | None) -> None:
        """The reference's run from `next_draw`, or None if that raised an error."""
        fetched = dict(_parts(twin.fetched)) if twin else {}
        for name, compared in self._fetches.items():
            if not isinstance(compared, Row):
                compared.add_twin(fetched.get(name), None)
        for name, compared in self._variables.items():
            if not isinstance(compared, Row):
                start = nudging.nudged(_array(self._before.get(name)), self._draws)
                after = _array(twin.variables.get(name, start)) if twin else None
                compared.add_twin(after, start)
        self._draws += 1

    def allow_for(self, rows: Iterable[Row]) -> None:
        """Take over the floors of a node-by-node comparison of this same call, if it found nothing wrong.

        It sees rounding that no nudge brings out, such as the drift of a sum of equal terms.
        """
        rows = [row for row in rows if row.phase == "pinned"]
        if any(row.status == DIFFERS for row in rows):
            return
        rows = [row for row in rows if row.step == rows[0].step]
        changes = {row.name: row.floor for row in rows if row.kind in ("slot", "update")}
        for name, compared in self._variables.items():
            if isinstance(compared, _Floats):
                compared.raise_floor(changes.get(name, 0.0))
        # A fetch is known by its size, since it may be an alias of a node, or a summary of one.
        for compared in self._fetches.values():
            if isinstance(compared, _Floats):
                size = compared.row().size
                alike = (row for row in rows if abs(row.size - size) <= min(row.floor, _ALIKE * size))
                compared.raise_floor(max((row.floor for row in alike), default=0.0))

    def rows(self) -> list[Row]:
        """Side effects, fetches and variables, in that order."""
        return [*self._counts, *(each if isinstance(each, Row) else each.row() for each in self._compared())]

    @property
    def passed(self) -> bool:
        return all(row.status != DIFFERS for row in self.rows())

    def _compared(self) -> list[_Floats | _Exact | Row]:
        return [*self._fetches.values(), *self._variables.values()]

    def _pair(
        self, key: Key, ours: np.ndarray | None, theirs: np.ndarray | None, start: np.ndarray | None
    ) -> _Floats | _Exact | Row:
        if ours is None or theirs is None:
            return _unequal(key, f"it is missing from {LABELS['tf1' if ours is None else 'jax']}")
        if ours.shape != theirs.shape:
            return _unequal(key, f"the shapes are {list(ours.shape)} and {list(theirs.shape)}", ours.shape)
        if ours.dtype != theirs.dtype:
            return _unequal(key, f"the dtypes are {ours.dtype} and {theirs.dtype}", ours.shape)
        return (
            _Exact(key, ours, theirs)
            if is_exact(ours.dtype)
            else _Floats(key, ours, theirs, start, self._terms)
        )


class Series:
    """A program's calls so far. It keeps their rows, and none of their arrays."""

    def __init__(self) -> None:
        self._rows: list[Row] = []
        self._numbers: dict[str, list[int]] = {}
        self._traces = [Trace(label, complete=True) for label in LABELS.values()]
        self._diverged: str | None = None

    def add(self, label: str, check: CallCheck) -> None:
        """`label` says which kind of call it is, for example by its fetches."""
        self._rows += check.rows()
        self._numbers.setdefault(label, []).append(check.number)
        if check.diverged and not self._diverged:
            self._diverged = f"{check.diverged} with NaN in call {check.number}"
        if len(check.losses) == len(self._traces):
            for trace, loss in zip(self._traces, check.losses, strict=True):
                trace.add("loss", "loss", loss, step=len(trace.entries) + 1, free=True)

    def result(self, search: Result | None = None, notes: Sequence[str] = ()) -> Result:
        """`search` compared a call node by node. If it found a node that differs, that leads the report."""
        if not self._rows:
            raise UserError("the program made no call that fetches a value or changes a variable")
        kinds = [
            f"Compared {len(numbers)} of the calls of {label}, from call {numbers[0]}."
            for label, numbers in self._numbers.items()
        ]
        found = [
            row for row in (search.rows if search else ()) if row.phase == "pinned" or row.status == DIFFERS
        ]
        said = [*kinds, *(search.notes if search else ()), *notes]
        result = Result(self._traces[0], self._traces[1], [*found, *self._rows], said)
        if first := next((row for row in self._rows if row.status == DIFFERS), None):
            label = next(label for label, numbers in self._numbers.items() if first.step in numbers)
            return replace(
                result, notes=[*said, f"The first call that differs is call {first.step}, of {label}."]
            )
        if result.passed and self._diverged:
            cause = f"TF 1.15 itself fills {self._diverged}, which leaves nothing to compare"
            raise UserError(cause, hint="give the program settings with which it trains")
        updates = {row.status for row in self._rows if row.kind == "update" and row.floor}
        if result.passed and (updates == {UNJUDGED} or not result.judged):
            raise UserError(
                "TF 1.15 does not repeat the program's results, which leaves nothing to hold JAX to"
            )
        return result


def _count(key: Key, ours: int, theirs: int) -> Row:
    if ours != theirs:
        return _unequal(key, f"its count of runs is {theirs}, and should be {ours}")
    return Row(*key, (), ours, 0.0, 0.0, AGREES)


def _unequal(key: Key, note: str, shape: tuple[int, ...] = ()) -> Row:
    return Row(*key, shape, 0.0, math.inf, 0.0, DIFFERS, note)


def _array(value: Any) -> np.ndarray | None:
    if value is None:
        return None
    array = np.asarray(
        value, object if isinstance(value, bytes) else None
    )  # NumPy's own text drops final zeros
    return array.astype(object) if array.dtype.kind in "SU" else array


def _is_same(one: np.ndarray | None, other: np.ndarray | None) -> bool:
    return one is other or (one is not None and other is not None and np.array_equal(one, other))


def _parts(fetched: Mapping[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    """A summary is text that holds rounded numbers, so each of its values is compared by itself."""
    for name, value in fetched.items():
        if (array := _array(value)) is None:
            continue
        if not (values := _summary_values(array)):
            yield name, array
        for each in values:
            yield f"{name}[{each.tag}]", _numbers_in(each)


def _summary_values(array: np.ndarray) -> Sequence[Any]:
    if array.shape or not isinstance(text := array.item(), bytes):
        return ()
    try:
        values = Summary.FromString(text).value
    except DecodeError:
        return ()
    return values if all(each.tag and each.WhichOneof("value") for each in values) else ()


def _numbers_in(value: Any) -> np.ndarray:
    """Rounding moves a histogram's counts and a picture's bytes, so those are left out."""
    match value.WhichOneof("value"):
        case "simple_value":
            return np.array(value.simple_value, np.float32)
        case "histo":
            count = max(value.histo.num, 1)
            spread = math.sqrt(value.histo.sum_squares / count)
            return np.array([value.histo.min, value.histo.max, value.histo.sum / count, spread], np.float32)
        case "tensor":
            return decode_tensor(value.tensor)
        case _:
            return np.array([value.image.height, value.image.width, value.audio.length_frames])

"""One step of a graph from the same state on both sides, and the search for the first node that differs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ferry_convert.checkpoint import Checkpoint, LazyTensor, Tensors, without_bfloat16
from ferry_core import events
from ferry_core.errors import JobFailed
from ferry_core.traces import ROUNDING, Entry, Key, distance, nudge
from ferry_graph import Call, Node, Step, opsets
from ferry_graph.graph import node_name, output_index
from ferry_graph.ops import OPS
from ferry_graph.runner import Batch, Runner
from ferry_parity import floors
from ferry_parity.comparison import AGREES, DIFFERS, Row, row_of, status_of
from ferry_parity.floors import FEW, agrees
from ferry_parity.graph.nodes import Watchable, rounding, run_alone, sources, spread

MAX_RUNS = 8  # of one step, in search of a node
_FLUSHED = float(np.finfo(np.float32).tiny)  # a kernel may take any smaller number for 0
_HANDED_ON = 2.0  # a square doubles its input's error


@dataclass(frozen=True)
class Backends:
    """How to start a step on each side, from given variables. The reference is also told what will be fetched."""

    reference: Callable[[Step, Tensors, Sequence[str]], Runner]
    candidate: Callable[[Step, Tensors], Runner]


@dataclass(frozen=True)
class Sides:
    step: Step
    reference: Runner
    candidate: Runner

    def fetching(self, tensors: Sequence[str], last: bool = False) -> list[Call]:
        """The step's calls, with each tensor fetched by the first that computes it, or the `last`."""
        step, left, calls = self.step, list(tensors), []
        for call in step.calls[::-1] if last else step.calls:
            runs = {node.name for node in step.graph.needed([*call.targets, *call.fetches], step.constants)}
            own = [name for name in left if node_name(name) in runs]
            calls.append(replace(call, fetches=tuple(dict.fromkeys([*call.fetches, *own]))))
            left = [name for name in left if node_name(name) not in runs]
        return calls[::-1] if last else calls


def nudged(state: Tensors) -> Tensors:
    """Each array is made when it is looked up. A scalar stays, since it may count steps."""
    lazy = {
        name: LazyTensor(x.shape, x.dtype, partial(nudge, x) if x.dtype == np.float32 and x.ndim else x.view)
        for name, x in state.items()
    }
    return Checkpoint(Path(), "tf1", lazy)


class _Seen(NamedTuple):
    entries: dict[str, Entry]
    values: dict[str, np.ndarray]
    variables: dict[str, np.ndarray]


@dataclass(frozen=True)
class _Measured:
    ours: Entry  # with its noise
    theirs: Entry
    least: float  # the floor that its dtype sets
    rounding: float


class PinnedStep:
    """A tensor is known here by its name, and a variable's change by its node's name.

    In a large graph only some tensors fit in memory. The step is then run again for those above the first that differs.
    """

    def __init__(
        self,
        sides: Sides,
        watchable: Mapping[str, Watchable],
        state: Tensors,
        batch: Batch,
        number: int,
        label: int,
        emit: events.Emit,
    ) -> None:
        self.sides, self.state, self.batch, self.number, self.label = sides, state, batch, number, label
        self._step, self._graph, self._watchable, self._emit = sides.step, sides.step.graph, watchable, emit
        self._measured: dict[str, _Measured] = {}
        self._values: tuple[dict[str, np.ndarray], dict[str, np.ndarray]] = ({}, {})  # of the latest run
        self._magnified: dict[str, float] = {}  # each one's error, as a share of it
        self._asked: set[str] = set()
        self._is_last = False  # whether a call that is repeated is watched the last time, or the first
        self.after = state  # as the reference leaves it
        self.culprit: Node | None = None

    def compare(self) -> list[Row]:
        watched = spread(list(self._watchable), self._watchable)
        loss = self._graph.origin(self._step.loss)
        watched += [loss] * (loss in self._watchable and loss not in watched)
        for run in range(MAX_RUNS):
            self._measure(watched, with_variables=not run)
            rows = self._judge()
            differing = [name for name, row in rows.items() if row.status == DIFFERS]
            if not differing or not self._lacks(differing[0]):
                break
            watched = self._above(differing, rows)
        targets = [call.targets for call in self._step.calls]
        if (
            differing
            and differing[0] in self._writers
            and len(set(targets)) < len(targets)
            and not self._is_last
        ):
            self._is_last, self._measured, self._magnified, self._asked = True, {}, {}, set()
            return self.compare()
        self.culprit = self._nodes(differing[0])[-1] if differing else None
        self._values = ({}, {})
        if loss in rows:
            rows[loss] = replace(rows[loss], kind="loss")
        return list(rows.values())

    def notes(self) -> list[str]:
        notes, seen = [], len(self._asked)
        if seen < len(self._watchable):
            notes.append(
                f"Of the step's {len(self._watchable):,} tensors, {seen:,} fit in memory and were compared."
            )
        if self._magnified:
            first, count = next(iter(self._magnified)).removesuffix(":0"), len(self._magnified)
            who = first + f" and {count - 1} more" * (count > 1)
            notes.append(
                f"In pinned step {self.label}, rounding is magnified by {who}, which raises later floors."
            )
        if self.culprit:
            notes.append(f"The first node that differs is {self.culprit.name} ({self.culprit.op}).")
        return notes

    @cached_property
    def _writers(self) -> dict[str, list[Node]]:
        """For each variable that the step may change."""
        writers: dict[str, list[Node]] = {}
        for node in self._step.nodes:
            if opsets.writes(node.op) or node.op in self._graph.functions or node.attrs.functions():
                count = OPS[node.op].updates if node.op in OPS else 1 if opsets.writes(node.op) else None
                for name in map(node_name, sources(self._graph, node)[:count]):
                    if name in self.state:
                        writers.setdefault(name, []).append(node)
        return writers

    def _nodes(self, name: str) -> list[Node]:
        return self._writers.get(name) or [self._graph.node(name)]

    def _inputs(self, name: str) -> list[str]:
        found = (each for node in self._nodes(name) for each in sources(self._graph, node))
        return [each for each in found if each in self._watchable]

    def _lacks(self, name: str) -> bool:
        """Whether another run is needed to see what went into it."""
        wanted = [*self._inputs(name), *([name] if name in self._watchable else [])]
        return any(x not in self._values[0] and (x in self._measured or x not in self._asked) for x in wanted)

    def _above(self, differing: Sequence[str], rows: Mapping[str, Row]) -> list[str]:
        """The first differing tensors, their inputs, and a spread of those between them and the ones that agree."""
        close: dict[str, None] = {}
        for name in differing:
            close |= dict.fromkeys(each for each in (name, *self._inputs(name)) if each in self._watchable)
            if len(spread(list(close), self._watchable, 0.5)) < len(close) or len(close) > 200:
                break
        agreed = [name for name, row in rows.items() if row.status == AGREES and name in self._watchable]
        above = self._graph.needed([node.name for node in self._nodes(differing[0])], self._step.constants)
        unseen = [x for x in self._watchable if x not in self._asked]
        names = {node.name for node in above}
        cleared = {node.name for node in self._graph.needed(agreed, self._step.constants)}
        between = [name for name in unseen if node_name(name) in names and node_name(name) not in cleared]
        return list(dict.fromkeys([*close, *spread(between, self._watchable, 0.5)]))

    def _measure(self, watched: Sequence[str], with_variables: bool) -> None:
        self._asked.update(watched)
        self._values = ({}, {})
        written = list(self._writers) if with_variables else []

        def run(runner: Runner, state: Tensors, names: Sequence[str], done: int) -> _Seen:
            self._emit(events.Progress(f"pinned step {self.label}", done, 3, "runs"))
            runner.assign(state)
            result = runner.train(self.batch, self.number, self.sides.fetching(names, self._is_last))
            values = {name: without_bfloat16(result[name]) for name in names if name in result}
            variables = runner.variables() if written else {}
            variables = {name: variables[name] for name in written}
            entries = {name: self._entry(name, value, state) for name, value in (values | variables).items()}
            return _Seen(entries, values, variables)

        def run_reference(names: Sequence[str]) -> tuple[dict[str, Entry], _Seen]:
            twins = run(self.sides.reference, nudged(self.state), names, 1).entries
            return twins, run(self.sides.reference, self.state, names, 2)

        theirs = run(self.sides.candidate, self.state, watched, 0)._replace(variables={})
        try:
            twins, ours = run_reference(list(theirs.values))
        except JobFailed:  # TensorFlow gives nothing from a branch that it does not take
            twins, ours = run_reference(
                [name for name in theirs.values if not self._watchable[name].is_conditional]
            )
        self._emit(events.Progress(f"pinned step {self.label}", 3, 3, "runs"))
        for name, entry in ours.entries.items():
            noise = distance(entry, twins[name]) if entry.shape == twins[name].shape else 0.0
            if name in self._watchable:
                share, whole = self._watchable[name].rounding, floors.size(entry)
            else:  # a change is rounded along with its variable
                share, whole = rounding(self.state[name].dtype), _norm(ours.variables[name])
            entry = replace(entry, noise=noise if math.isfinite(noise) else 0.0)
            self._measured[name] = _Measured(entry, theirs.entries[name], share * whole, share)
        self._values = (ours.values, theirs.values)
        self.after = {
            **self.after,
            **{name: x.astype(self.state[name].dtype, copy=False) for name, x in ours.variables.items()},
        }

    def _entry(self, name: str, value: np.ndarray, start: Tensors) -> Entry:
        value = without_bfloat16(value)
        if name in self._watchable:
            kind = self._watchable[name].kind
        else:
            kind = "update" if self._graph.variables[name].trainable else "slot"
            if value.shape == start[name].shape and value.dtype.kind == "f":
                value = value - without_bfloat16(start[name])
        if value.dtype.kind == "c":
            value = np.stack([value.real, value.imag], -1)
        elif value.dtype.kind == "f" and not np.isfinite(value).all():
            # A mask may hold infinities, and a Select may drop NaNs. Both sides must have them in the same places.
            value = np.nan_to_num(value, nan=0.123, posinf=1.23, neginf=-1.23)
        return Entry.of(Key("pinned", self.label, kind, name.removesuffix(":0")), value)

    def _judge(self) -> dict[str, Row]:
        order = [name for name in self._watchable if name in self._measured]
        order += sorted(self._writers, key=lambda name: self._graph.variables[name].trainable)
        inherited, rows, has_differed = self._inherited(), {}, False
        for name in order:
            measured = self._measured[name]
            ours, theirs, note = measured.ours, measured.theirs, ""
            floor = self._floor(name, max(inherited.get(node.name, 0.0) for node in self._nodes(name)))
            if ours.shape != theirs.shape:
                error, note = math.inf, f"the shapes are {list(ours.shape)} and {list(theirs.shape)}"
            else:
                error = distance(ours, theirs)
            is_new = not agrees(error, floor) and not has_differed and name not in self._magnified
            if is_new and math.isfinite(error) and self._only_magnifies(name, floor):
                self._magnified[name] = error / max(floors.size(ours), error)
                inherited = self._inherited()
            if name in self._magnified:
                floor, note = (
                    max(floor, error),
                    "it only magnifies its inputs' rounding",
                )
            has_differed |= not agrees(error, floor)
            rows[name] = row_of(ours, error, floor, status_of(error, floor), note)
        return rows

    def _inherited(self) -> dict[str, float]:
        """For each node, the largest share of error that magnified rounding or half precision above it explains."""
        shares = {node_name(name): x.rounding for name, x in self._watchable.items() if x.rounding > ROUNDING}
        shares |= {
            node_name(name): share for name, share in self._magnified.items() if name in self._watchable
        }
        for node in self._step.nodes if shares else ():
            if node.op == "ReadVariableOp":  # only the writes that come before it have their shares by now
                writers = self._writers.get(node_name(sources(self._graph, node)[0]), ())
                shares[node.name] = max((shares.get(each.name, 0.0) for each in writers), default=0.0)
            shares[node.name] = max(
                shares.get(name, 0.0) for name in (node.name, *map(node_name, node.inputs))
            )
        return shares

    def _floor(self, name: str, share: float) -> float:
        measured = self._measured[name]
        count, size = math.prod(measured.ours.shape), floors.size(measured.ours)
        inputs = [self._measured[each].ours for each in self._inputs(name) if each in self._measured]
        terms = max((self._watchable[each].size for each in self._inputs(name)), default=1) / max(count, 1)
        least = measured.least * floors.running_sum(terms)
        if count < FEW:  # so few can agree with their twins by luck, though their terms cancel
            least = max(
                [least, *(measured.rounding * floors.size(x) for x in inputs if math.prod(x.shape) > count)]
            )
        return max(measured.ours.noise or 0.0, least, share * size, _FLUSHED * math.sqrt(count))

    def _only_magnifies(self, name: str, floor: float) -> bool:
        """A ReLU's gradient or a comparison turns rounding into a whole difference, whose size is luck.

        That is all if the engine's op, by itself, gives each side's result from that side's inputs. A node that cannot
        be run so may only hand on what its inputs differ by.
        """
        measured = self._measured[name]
        if self._lacks(name):
            return False
        if self._reproduces(name, self._values[1], measured.theirs, floor):
            return self._reproduces(name, self._values[0], measured.ours, floor)
        inputs = [self._measured[each] for each in self._inputs(name) if each in self._measured]
        gaps = [(distance(each.ours, each.theirs), floors.size(each.ours)) for each in inputs]
        handed = [max(gap, gap / size * floors.size(measured.ours)) for gap, size in gaps if size]
        return distance(measured.ours, measured.theirs) <= _HANDED_ON * sum(handed)

    def _reproduces(self, name: str, values: Tensors, expected: Entry, floor: float) -> bool:
        node, *others = self._nodes(name)
        given = {**self.state, **self._step.constants, **self._step.feeds(self.batch)[-1], **values}
        if others or (results := run_alone(self._graph, node, given)) is None:
            return False
        is_tensor = name in self._watchable
        index = output_index(name) if is_tensor else sources(self._graph, node).index(f"{name}:0")
        alone = self._entry(name, results[index], self.state)
        return alone.shape == expected.shape and agrees(distance(expected, alone), floor)


def _norm(value: np.ndarray) -> float:
    flat = np.nan_to_num(without_bfloat16(value), posinf=0, neginf=0).ravel()
    return math.sqrt(abs(np.einsum("i,i", flat, flat.conj(), dtype=np.result_type(flat, np.float64))))

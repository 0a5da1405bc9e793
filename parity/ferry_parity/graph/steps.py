"""One step of a graph from the same state on both sides, and the search for the first node that differs."""

from __future__ import annotations

import math
import re
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ferry_convert.checkpoint import Tensors, without_bfloat16
from ferry_core import events
from ferry_core.errors import JobFailed, some
from ferry_core.nudging import DRAWS, NEAR_DRAWS
from ferry_core.traces import ROUNDING, Entry, Key
from ferry_graph import Node, Step, opsets
from ferry_graph.engine import CheckFailed
from ferry_graph.graph import node_name, output_index
from ferry_graph.ops import OPS
from ferry_graph.runner import Batch, Runner
from ferry_parity import floors
from ferry_parity.comparison import AGREES, DIFFERS, UNJUDGED, Row, row_of, status_of
from ferry_parity.floors import FEW, MARGIN, agrees
from ferry_parity.graph.alone import Alone
from ferry_parity.graph.nodes import Watchable, sources, spread
from ferry_parity.graph.sides import Sides, nudged
from ferry_parity.measuring import FLUSHED, Noise, entry_of, gap, norm, rounding

MAX_RUNS = 8  # of one step, in search of a node
_HANDED_ON = 2.0  # a square doubles its input's error

MAGNIFIES = "it only magnifies its inputs' rounding"
ROUNDS = "the two kernels round differently, and agree in float64"


class _Seen(NamedTuple):
    entries: dict[str, Entry]
    values: dict[str, np.ndarray]
    variables: dict[str, np.ndarray]


@dataclass(frozen=True)
class _Measured:
    ours: Entry
    theirs: Entry
    noise: Noise
    rounding: float  # of its dtype, as a share of a number
    whole: float  # the size of what is rounded, which for a change is its variable

    @property
    def error(self) -> float:
        return gap(self.ours, self.theirs)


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
        self._excused: dict[
            str, str
        ] = {}  # over their limits, each with the reason why that is only rounding
        self._wrong: set[str] = set()  # whose ops differ even by themselves
        self._asked: set[str] = set()
        self._is_last = False  # whether a call that is repeated is watched the last time, or the first
        self.after = state  # as the reference leaves it
        self.culprit: Node | None = None

    def compare(self) -> list[Row]:
        try:
            return self._search()
        except CheckFailed as failure:
            self._run_reference([])  # if that fails too, there is nothing to compare
            self.culprit = self._graph.nodes.get(failure.node)
            key = Key("pinned", self.label, "activation", failure.node)
            return [
                Row(*key, (), 0.0, math.inf, 0.0, DIFFERS, f"only JAX fails its check: {failure.message}")
            ]

    def _search(self) -> list[Row]:
        watched = spread(list(self._watchable), self._watchable)
        loss = self._graph.origin(self._step.loss) if isinstance(self._step, Step) else ""
        if loss in self._watchable and loss not in watched:
            watched.append(loss)
        for _ in range(MAX_RUNS):
            self._measure(watched)
            rows, differing = self._judge()
            if not differing or not self._lacks(differing[0]):
                break
            watched = self._above(differing, rows)
        # No op was shown to be wrong, so a threshold that is out of sight, as in a loop, may have been crossed.
        for draw in range(NEAR_DRAWS, DRAWS, 2):
            is_open = any(floors.is_close(rows[name].error, rows[name].floor) for name in self._twinned(rows))
            if differing[0] not in self._wrong if differing else is_open:
                self._add_noise(range(draw, draw + 2))
                rows, differing = self._judge()
        targets = [call.targets for call in self._step.calls]
        repeats_a_call = len(set(targets)) < len(targets)
        if differing and differing[0] in self._writers and repeats_a_call and not self._is_last:
            self._is_last, self._measured, self._excused, self._asked = True, {}, {}, set()
            return self._search()
        self.culprit = self._nodes(differing[0])[-1] if differing else None
        self._values = ({}, {})
        if loss in rows:
            rows[loss] = replace(rows[loss], kind="loss")
        return list(rows.values())

    def _twinned(self, names: Iterable[str]) -> list[str]:
        """Those that further nudges would measure."""
        return [name for name in names if name in self._values[0] or name in self._writers]

    def notes(self) -> list[str]:
        notes, seen = [], len(self._asked)
        if seen < len(self._watchable):
            notes.append(
                f"Of the step's {len(self._watchable):,} tensors, {seen:,} fit in memory and were compared."
            )
        if self._excused:
            who = some((name.removesuffix(":0") for name in self._excused), 1)
            notes.append(f"In pinned step {self.label}, a closer look found only rounding at {who}.")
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

    def _measure(self, watched: Sequence[str]) -> None:
        self._asked.update(watched)
        self._values = ({}, {})
        self._progress(0)
        theirs = self._run(self.sides.candidate, watched)._replace(variables={})
        self._progress(1)
        ours = self._run_reference(list(theirs.values))
        for name, entry in ours.entries.items():
            if name in self._watchable:
                share, whole = self._watchable[name].rounding, floors.size(entry)
            else:
                share, whole = rounding(self.state[name].dtype), norm(ours.variables[name])
            other = theirs.entries[name]
            self._measured[name] = _Measured(entry, other, Noise(entry, other), share, whole)
        self._values = (ours.values, theirs.values)
        after = {name: x.astype(self.state[name].dtype, copy=False) for name, x in ours.variables.items()}
        self.after = {**self.state, **after}
        self._progress(2)
        self._add_noise(range(NEAR_DRAWS))
        self._progress(2 + NEAR_DRAWS)

    def _progress(self, done: int) -> None:
        self._emit(events.Progress(f"pinned step {self.label}", done, 2 + NEAR_DRAWS, "runs"))

    def _add_noise(self, draws: range) -> None:
        for draw in draws:
            twins = self._run_reference(list(self._values[0]), draw).entries
            for name in (*self._values[0], *self._writers):
                self._measured[name].noise.add(twins.get(name))

    def _run_reference(self, names: Sequence[str], draw: int | None = None) -> _Seen:
        try:
            return self._run(self.sides.reference, names, draw)
        except JobFailed:  # TensorFlow gives nothing from a branch that it does not take
            certain = [name for name in names if not self._watchable[name].is_conditional]
        try:
            return self._run(self.sides.reference, certain, draw)
        except JobFailed:
            if draw is None:
                raise
            return _Seen({}, {}, {})  # one of the graph's checks refuses the nudged numbers

    def _run(self, runner: Runner, names: Sequence[str], draw: int | None = None) -> _Seen:
        state, batch = (each if draw is None else nudged(each, draw) for each in (self.state, self.batch))
        runner.assign(state)
        result = runner.train(batch, self.number, self.sides.fetching(names, self._is_last))
        values = {name: without_bfloat16(result[name]) for name in names if name in result}
        variables = runner.variables()
        variables = {name: variables[name] for name in self._writers}
        entries = {name: self._entry(name, value, state) for name, value in (values | variables).items()}
        return _Seen(entries, values, variables)

    def _entry(self, name: str, value: np.ndarray, start: Tensors) -> Entry:
        if name in self._watchable:
            return entry_of(
                Key("pinned", self.label, self._watchable[name].kind, name.removesuffix(":0")), value
            )
        kind = "update" if self._graph.variables[name].trainable else "slot"
        return entry_of(Key("pinned", self.label, kind, name), value, start[name])

    def _judge(self) -> tuple[dict[str, Row], list[str]]:
        """The rows, and the names of those that differ."""
        order = [name for name in self._watchable if name in self._measured]
        order += sorted(self._writers, key=lambda name: self._graph.variables[name].trainable)
        rows: dict[str, Row] = {}
        differing: list[str] = []
        magnified = None
        for name in order:
            measured, floor = self._measured[name], self._floor(name)
            ours, error = measured.ours, measured.error
            is_close = name not in self._excused and floors.is_close(error, floor)
            if is_close and not differing and math.isfinite(error) and not self._lacks(name):
                self._look_closer(name, floor)
            if name in self._excused:
                rows[name], magnified = (
                    row_of(ours, error, max(floor, error), AGREES, self._excused[name]),
                    None,
                )
            elif not math.isfinite(error):
                note = f"the shapes are {list(ours.shape)} and {list(measured.theirs.shape)}"
                rows[name] = row_of(ours, error, floor, DIFFERS, note)
            elif not agrees(error, floor) and name not in self._wrong:
                magnified = magnified or self._magnified()
                rows[name] = self._below_magnified(name, floor, magnified)
            else:
                rows[name] = row_of(ours, error, floor, status_of(error, floor))
            if rows[name].status == DIFFERS:
                differing.append(name)
        return rows, differing

    def _floor(self, name: str) -> float:
        measured = self._measured[name]
        count, size = math.prod(measured.ours.shape), floors.size(measured.ours)
        if not measured.rounding:
            return 0.0
        terms = self._watchable[name].terms if name in self._watchable else 1
        carried = max(self._carried.get(node.name, 0.0) for node in self._nodes(name))
        least = [measured.rounding * floors.running_sum(terms) * measured.whole, carried * size]
        if count < FEW:  # so few can agree with their twins by luck, though their terms cancel
            inputs = [self._measured[each].ours for each in self._inputs(name) if each in self._measured]
            least += [measured.rounding * floors.size(x) for x in inputs if math.prod(x.shape) > count]
        return max(measured.noise.floor, FLUSHED * math.sqrt(count), *least)

    @cached_property
    def _carried(self) -> dict[str, float]:
        """For each node, the rounding of the longest sum or the narrowest dtype above it, which no nudge shows."""
        return self._handed_down(
            {
                name: max(
                    x.rounding, min(x.rounding, ROUNDING) * floors.running_sum(x.terms) * self._offset(name)
                )
                for name, x in self._watchable.items()
            }
        )

    def _offset(self, name: str) -> float:
        """A batch norm's sum drifts by a share of the mean, and its output is in units of the spread."""
        node = self._graph.node(name)
        mean, variance = (self._values[0].get(f"{node.name}:{at}") for at in (3, 4))
        if mean is None or variance is None or not re.fullmatch(r"FusedBatchNorm(V.)?", node.op):
            return 1.0
        ratios = np.square(mean, dtype=float) / (variance + node.attrs.get("epsilon", 1e-4))
        return math.sqrt(1 + np.mean(ratios)) if ratios.size and np.isfinite(ratios).all() else 1.0

    def _magnified(self) -> dict[str, float]:
        """For each node, the largest excused error above it."""
        excused = {name: self._measured[name] for name in self._excused if name in self._watchable}
        return self._handed_down(
            {name: x.error / max(floors.size(x.ours), x.error, FLUSHED) for name, x in excused.items()}
        )

    def _handed_down(self, of_tensors: Mapping[str, float]) -> dict[str, float]:
        """From shares of some tensors, the largest at or above each node."""
        shares: dict[str, float] = {}
        for name, share in of_tensors.items():
            shares[node_name(name)] = max(share, shares.get(node_name(name), 0.0))
        for node in self._step.nodes:
            above = [node.name, *map(node_name, node.inputs)]
            if node.op == "ReadVariableOp":  # only the writes that come before it have their shares by now
                above += [x.name for x in self._writers.get(node_name(sources(self._graph, node)[0]), ())]
            shares[node.name] = max(shares.get(name, 0.0) for name in above)
        return shares

    def _below_magnified(self, name: str, floor: float, magnified: Mapping[str, float]) -> Row:
        """A node that cannot be looked at closer may differ by as much as an excused one above it."""
        measured, share = self._measured[name], max(magnified[node.name] for node in self._nodes(name))
        floor = max(floor, share * floors.size(measured.ours))
        status = status_of(measured.error, floor)
        if status == AGREES and agrees(1.0, share):
            return row_of(measured.ours, measured.error, floor, UNJUDGED, "it follows from mere rounding")
        return row_of(measured.ours, measured.error, floor, status)

    def _look_closer(self, name: str, floor: float) -> None:
        """A ReLU's gradient, a comparison or a sum that cancels turns rounding into a difference whose size is luck.

        That is all if the engine's op, by itself, gives each side's result from that side's inputs. A node that cannot
        be run so may only hand on what its inputs differ by.
        """
        measured = self._measured[name]
        ours, theirs = (self._alone(name, values) for values in self._values)
        is_faithful = theirs is not None and agrees(
            self._gap(name, theirs.on_engine(), measured.theirs), floor
        )
        if ours and is_faithful and agrees(self._gap(name, ours.on_engine(), measured.ours), floor):
            self._excused[name] = MAGNIFIES
        elif ours and theirs and self._only_rounds(name, ours.in_float64(), theirs.in_float64(), floor):
            self._excused[name] = ROUNDS
        elif is_faithful:
            self._wrong.add(name)
        else:
            inputs = [self._measured[each] for each in self._inputs(name) if each in self._measured]
            gaps = [(each.error, floors.size(each.ours)) for each in inputs]
            handed = [max(error, error / size * floors.size(measured.ours)) for error, size in gaps if size]
            if measured.error <= _HANDED_ON * sum(handed):
                self._excused[name] = MAGNIFIES

    def _only_rounds(self, name: str, ours: Alone, theirs: Alone, floor: float) -> bool:
        """Whether the two ops are one function in float64, from which neither side is further than rounding can be.

        A sum of n equal terms rounds the same way each time, and may drift by n / 2 roundings.
        """
        measured = self._measured[name]
        if name in self._writers or not measured.rounding:
            return False
        if (exact := ours.on_reference(self.sides.backends)) is None:
            return False
        if not agrees(self._gap(name, ours.on_engine(), self._entry(name, exact, {})), floor):
            return False
        terms = self._watchable[name].terms
        partial_sums = max(measured.whole, theirs.partial_sums(terms))
        drift = max(floor, min(measured.rounding, ROUNDING) * terms / 2 * partial_sums / MARGIN)
        own = self._gap(name, exact, measured.ours)
        # TensorFlow's exp(x) - 1 and its kin round a number near 1, however small their result is.
        if not agrees(own, max(drift, measured.rounding * math.sqrt(exact.size))):
            return False
        return bool(agrees(self._gap(name, theirs.on_engine(), measured.theirs), max(own, drift)))

    def _alone(self, name: str, values: Tensors) -> Alone | None:
        node, *others = self._nodes(name)
        feeds = self._step.feeds(self.batch)[:: -1 if self._is_last else 1]
        given = {**self.state, **self._step.constants, **ChainMap(*feeds), **values}
        output = (
            output_index(name) if name in self._watchable else sources(self._graph, node).index(f"{name}:0")
        )
        return None if others else Alone.find(self._graph, node, output, given)

    def _gap(self, name: str, value: np.ndarray | None, expected: Entry) -> float:
        return math.inf if value is None else gap(expected, self._entry(name, value, self.state))

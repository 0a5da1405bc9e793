"""Where shapes tie, the activations decide: the map is changed for as long as more of the graph gets a partner."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ferry.port import matching
from ferry.port.matching import Activations, Pair
from ferry.port.moves import moves
from ferry.port.proposal import Proposer
from ferry.port.tape import PRODUCTS, Op, Values
from ferry.port.weightmap import Source, Sources
from ferry_core import events

REACH = 3  # products that a value may lie beyond the last agreement, and still be computed
MAX_TRIALS = 200  # at one place

Load = Callable[[str, Source | None], Any]


@dataclass(frozen=True)
class _Run:
    pairs: list[Pair]
    misses: Mapping[int, int]  # for each slot, the products between it and the last agreement
    score: tuple[int, int]


class Search:
    def __init__(self, proposer: Proposer, activations: Activations, load: Load, emit: events.Emit) -> None:
        self._proposer, self._activations, self._load, self._emit = proposer, activations, load, emit
        self._flow, self._tape = proposer.port.flow, proposer.port.flow.tape
        self._watched = matching.watched(self._flow)
        self._wins: list[Hashable] = []

    def improve(self, sources: Sources, fixed: Collection[str]) -> Sources:
        tape, uses = self._tape, self._flow.uses
        values = tape.given | {tape.weights[name]: self._load(name, sources[name]) for name in uses}
        values |= {slot: self._load(name, None) for name, slot in tape.weights.items() if name not in uses}
        run = self._run(values, range(len(tape.ops)), _Run([], {}, (0, 0)))
        while suspects := [name for name in self._suspects(run) if name not in fixed]:
            self._emit(
                events.Progress("mapping weights", list(uses).index(suspects[0]), len(uses), "weights")
            )
            if not (better := self._better(sources, suspects, fixed, values, run)):
                break
            move, run = better
            sources = sources | move
            values |= {tape.weights[name]: self._load(name, source) for name, source in move.items()}
        return sources

    def _better(
        self, sources: Sources, suspects: list[str], fixed: Collection[str], values: Values, run: _Run
    ) -> tuple[Sources, _Run] | None:
        tape, tried = self._tape, {}
        for kind, move in itertools.islice(moves(self._proposer, sources, suspects), MAX_TRIALS):
            move = {name: source for name, source in move.items() if source != sources[name]}
            if move and all(name in self._flow.uses and name not in fixed for name in move):
                tried[frozenset(move.items())] = kind, move
        # What no move changes is computed once.
        changing = {tape.weights[name] for _, move in tried.values() for name in move}
        places = []
        for at, op in enumerate(tape.ops):
            if not changing.isdisjoint(op.inputs):
                changing.update(op.outputs)
                places.append(at)
        needed = {slot for at in places for slot in tape.ops[at].inputs} - changing
        values = values | tape.run(values, needed, tape.above(needed))
        for kind, move in sorted(tried.values(), key=lambda pair: pair[0] not in self._wins):
            loaded = {tape.weights[name]: self._load(name, source) for name, source in move.items()}
            if (trial := self._run(values | loaded, places, run)).score > run.score:
                self._wins.append(kind)
                return move, trial
        return None

    def _run(self, values: Values, places: Iterable[int], before: _Run) -> _Run:
        places = list(places)
        again = {slot for at in places for slot in self._tape.ops[at].outputs}
        pairs, misses = [pair for pair in before.pairs if pair.theirs not in again], dict(before.misses)

        def is_lost(op: Op) -> bool:
            count = max((misses.get(slot, 0) for slot in op.inputs), default=0) + (op.name in PRODUCTS)
            misses.update(dict.fromkeys(op.outputs, count))
            return count > REACH

        def watch(slot: int, value: Any) -> None:
            if slot in self._watched and (found := self._activations.partners(slot, value)):
                pairs.extend(found)
                if any(pair.kind != "near" for pair in found):
                    misses[slot] = 0

        self._tape.run(values, (), places, watch, is_lost)
        ours = self._activations.flow.tape
        agreeing = [pair for pair in pairs if pair.kind != "near"]
        exact = [pair for pair in agreeing if pair.kind != "partly"]
        reached = [len(ours.above(pair.ours for pair in each)) for each in (agreeing, exact)]
        return _Run(pairs, misses, (reached[0], reached[1]))

    def _suspects(self, run: _Run) -> list[str]:
        """The parameters around the first values that lead to no agreement. None, if every layer leads to one."""
        tape, uses = self._tape, self._flow.uses
        cleared = tape.above(
            pair.theirs for pair in run.pairs if pair.kind in ("same", "transposed", "partly")
        )
        if all(use.at in cleared for use in uses.values()):
            return []
        stuck = [
            at
            for at, op in enumerate(tape.ops)
            if at not in cleared
            and self._flow.is_activation(op.outputs[0])
            and run.misses[op.outputs[0]] <= 1
        ]
        depths = dict.fromkeys(stuck, 0)
        for at in range(max(stuck, default=-1), -1, -1):
            if at in depths and (depth := depths[at] + (tape.ops[at].name in PRODUCTS)) < REACH:
                for parent in (tape.makers[x] for x in tape.ops[at].inputs if x in tape.makers):
                    depths[parent] = min(depth, depths.get(parent, depth))
        return sorted(
            (name for name, use in uses.items() if use.at in depths), key=lambda x: depths[uses[x].at]
        )

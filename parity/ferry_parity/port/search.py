"""Where shapes tie, the activations decide: the map is changed for as long as more of the graph gets a partner."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ferry_core import events
from ferry_parity.port import matching
from ferry_parity.port.candidate import is_in_flax_cell
from ferry_parity.port.matching import Activations, Pair
from ferry_parity.port.proposal import Proposer, Side
from ferry_parity.port.tape import PRODUCTS, Op, Values
from ferry_parity.port.weightmap import Piece, Source, Sources, arranged, merged

Move = tuple[Hashable, Sources]  # with its kind, which the same change in another layer shares
Lane = tuple[Piece, ...]  # the columns of a kernel and its bias that make one result: a query, or a gate

_RIVALS = 4
_MAX_LANES = 4  # of which every order is tried
_MAX_HEADS = 128


def moves(proposer: Proposer, sources: Sources, suspects: Sequence[str]) -> Iterator[Move]:
    graph, port = proposer.graph, proposer.port
    variables = [each for name in suspects if (source := sources[name]) for each in source.variables]
    for lanes in dict.fromkeys(filter(None, (_lanes(graph, name, sources) for name in variables))):
        yield from _reordered(proposer, sources, lanes)
        yield from _interleaved(port, sources, lanes)
    for variable in dict.fromkeys(variables):
        yield "rows", _other_rows(graph, sources, variable)
    for name in suspects:
        if source := sources[name]:
            for other in arranged(source.pieces, port.shapes[name]):
                yield other.transpose, {name: other}
    for name in suspects:
        rivals = [
            x for x in proposer.ranked(name, sources, {}) if x.pieces != getattr(sources[name], "pieces", ())
        ]
        for place, rival in enumerate(rivals[:_RIVALS]):
            yield ("rival", place), _swapped(proposer, sources, name, rival)


def _swapped(proposer: Proposer, sources: Sources, name: str, rival: Source) -> Sources:
    """Whoever had the rival's pieces is proposed anew, and so are the vectors of the layers that change."""
    port, changed = proposer.port, {name}
    for other, source in sources.items():
        if source and any(a.overlaps(b) for a in source.pieces for b in rival.pieces):
            changed.add(other)
    kernels: dict[str, str | None] = {}
    for other, use in port.flow.uses.items():
        kernels[other] = (
            other
            if port.is_matrix(other)
            else next(
                (each for each in reversed(kernels) if each in use.upstream and kernels[each] == each), None
            )
        )
    kept = {x: source for x, source in sources.items() if x not in changed and kernels.get(x) not in changed}
    return proposer.propose(kept | {name: rival})


def _lanes(graph: Side, kernel: str, sources: Sources) -> tuple[Lane, ...]:
    if kernel not in graph.flow.uses or graph.flow.uses[kernel].role != "product":
        return ()

    def layer(name: str) -> Lane:
        return tuple(map(graph.whole, filter(None, (name, graph.biases.get(name)))))

    width = graph.shapes[kernel][-1]
    used = [
        x.shape[-1] for source in sources.values() if source for x in source.pieces if x.variable == kernel
    ]
    if (count := len(graph.split(kernel)) or width // min(used)) > 1 and width % count == 0:
        edges = itertools.pairwise(range(0, width + 1, width // count))
        return tuple(tuple(piece.cut(-1, *span) for piece in layer(kernel)) for span in edges)
    lanes = tuple(layer(name) for group in graph.siblings if kernel in group for name in group)
    return lanes if len(set(map(len, lanes))) < 2 else tuple(lane[:1] for lane in lanes)


def _reordered(proposer: Proposer, sources: Sources, lanes: Sequence[Lane]) -> Iterator[Move]:
    """Flax's own LSTM cells have no forget bias to set, so for them it is folded into the weights."""
    if len(lanes) > _MAX_LANES:
        return
    port, variables = proposer.port, {piece.variable for lane in lanes for piece in lane}
    users = {name: x for name, x in sources.items() if x and variables.intersection(x.variables)}
    ops = [port.flow.tape.ops[port.flow.uses[name].at] for name in users if name in port.flow.uses]
    offsets = proposer.graph.split(lanes[0][0].variable) if any(map(is_in_flax_cell, ops)) else []
    if len(offsets) != len(lanes):
        offsets = [0.0] * len(lanes)

    def moved(piece: Piece, order: Sequence[int]) -> Iterator[Piece]:
        if piece.variable not in variables:
            yield piece
        for lane, to in zip(lanes, order, strict=True):
            for is_bias, (old, new) in enumerate(zip(lane, lanes[to], strict=True)):
                if piece.overlaps(old):
                    (low, high), shift = old.spans[-1], new.spans[-1][0] - old.spans[-1][0]
                    start, stop = max(piece.spans[-1][0], low), min(piece.spans[-1][1], high)
                    cut = piece.cut(-1, start + shift, stop + shift)
                    yield replace(cut, variable=new.variable, offset=offsets[to] * is_bias)

    for order in itertools.permutations(range(len(lanes))):
        yield (
            order,
            {
                name: replace(source, pieces=merged([x for y in source.pieces for x in moved(y, order)]))
                for name, source in users.items()
            },
        )


def _interleaved(port: Side, sources: Sources, lanes: Sequence[Lane]) -> Iterator[Move]:
    """A fused projection may hold each head's query, key and value together."""
    count, width = len(lanes), lanes[0][0].shape[-1]
    variables = {piece.variable for lane in lanes for piece in lane}
    fused = {
        name: source
        for name, source in sources.items()
        if source and variables.issuperset(source.variables) and source.joined_shape[-1] == count * width
    }
    seen = {size for each in port.flow.tape.types if len(each.shape) > 3 for size in each.shape}
    for heads in sorted(size for size in seen if 1 < size <= _MAX_HEADS and width % size == 0):
        move: Sources = {}
        for name, source in fused.items():
            rows = math.prod(source.joined_shape[:-1])
            order = (2, 1, 3, 0) if port.flow.uses[name].sums_last_axis else (0, 2, 1, 3)
            move[name] = Source(source.pieces, (rows, count, heads, width // heads), order)
        yield ("heads", heads), move


def _other_rows(graph: Side, sources: Sources, variable: str) -> Sources:
    """Of a kernel for [input, state], the two bands of rows change places."""
    shape = graph.shapes[variable]

    def mirrored(piece: Piece) -> Piece:
        if piece.variable != variable or len(shape) < 2:
            return piece
        return piece.cut(-2, shape[-2] - piece.spans[-2][1], shape[-2] - piece.spans[-2][0])

    return {name: replace(x, pieces=tuple(map(mirrored, x.pieces))) for name, x in sources.items() if x}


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

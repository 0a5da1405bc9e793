"""Pair a port's activations with the graph's by value, up to a reshape or a transpose.

Neither side's activations are kept. Of each of the graph's there remain its root mean square, in which every number
counts, and a sample of short runs of numbers. A port's value is looked up by the first, and confirmed by the second.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ferry_core.traces import ROUNDING
from ferry_parity.floors import FEW, agrees, running_sum
from ferry_parity.port.tape import LAYOUTS, PRODUCTS, Flow, Op, Tape, Values
from ferry_parity.port.weightmap import Shape

RUNS, RUN = 128, 16
ITERATIONS = 16  # of a loop in the graph, that are watched
NEAR = 0.01  # a value that is off by less than this share is the same quantity, computed wrongly
_VARIED = 100  # floors, by which a tensor's numbers must vary for its agreement to mean something
_MAX_AXES = 5


@dataclass(frozen=True)
class Sample:
    shape: Shape
    size: float  # the root mean square
    numbers: np.ndarray
    floor: float = 0.0


@dataclass(frozen=True)
class Pair:
    ours: int  # the graph's slot
    theirs: int  # the port's
    error: float
    kind: str  # same, transposed, partly (in some rows, as where padding differs) or near (which is not agreement)
    share: float = 1.0  # of the rows, that agree


def rms(array: np.ndarray) -> float:
    flat = array.ravel()
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64) / max(flat.size, 1))


@functools.lru_cache(maxsize=256)
def positions(count: int) -> np.ndarray:
    if count <= RUNS * RUN:
        return np.arange(count)
    starts = np.sort(np.random.default_rng(0).choice(count // RUN, RUNS, replace=False))
    return (starts[:, None] * RUN + np.arange(RUN)).ravel()


def sample_of(value: Any) -> Sample:
    array = as_numbers(value)
    return Sample(array.shape, rms(array), array.ravel()[positions(array.size)].astype(np.float64))


def as_numbers(value: Any) -> np.ndarray:
    array = np.asarray(value)
    return array if array.dtype in (np.float32, np.float64) else array.astype(np.float32)


@functools.lru_cache(maxsize=256)
def _transposed_positions(ours: Shape, theirs: Shape) -> np.ndarray:
    """Where the sample of a tensor in our shape lies in one of theirs, for each transposition between the two."""
    at, found = positions(math.prod(ours)), []
    ours, theirs = (tuple(size for size in shape if size > 1) for shape in (ours, theirs))
    for order in itertools.permutations(range(len(ours))) if 1 < len(ours) <= _MAX_AXES else ():
        index = np.unravel_index(at, ours)
        found.append(np.ravel_multi_index([index[x] for x in order], [ours[x] for x in order]))
    for order in itertools.permutations(range(len(theirs))) if 1 < len(theirs) <= _MAX_AXES else ():
        index = np.unravel_index(at, [theirs[x] for x in order])
        found.append(np.ravel_multi_index([index[x] for x in np.argsort(order)], theirs))
    return np.stack(found or [at])


def watched(flow: Flow) -> set[int]:
    """The activations with numbers of their own, and what goes into products."""
    slots = {x for op in flow.tape.ops if op.name not in LAYOUTS for x in op.outputs}
    slots |= {x for op in flow.tape.ops if op.name in PRODUCTS for x in op.inputs}
    return {slot for slot in slots if flow.is_activation(slot) and flow.tape.size(slot) >= FEW}


def _drifting(tape: Tape) -> Tape:
    """A running sum drifts, and in the same way however its terms are nudged.

    So sums over the batch, as in a batch norm, are moved that far. Those along the last axis are taken in parallel.
    """
    random = np.random.default_rng(0)

    def drifted(op: Op) -> Op:
        (terms,), (total,) = op.inputs, op.outputs
        like = tape.types[total]
        if like.dtype != np.float32 or len(tape.types[terms].shape) - 1 in op.params["axes"]:
            return op
        drift = ROUNDING * running_sum(tape.size(terms) / max(tape.size(total), 1))
        factors = (1 + drift * random.standard_normal(like.shape)).astype(np.float32)
        return replace(
            op, function=lambda x, **params: np.asarray(np.asarray(op.function(x, **params)) * factors)
        )

    return replace(tape, ops=[drifted(op) if op.name == "reduce_sum" else op for op in tape.ops])


class Activations:
    """The graph's, on one batch. Each one's floor is how far it moves when every weight moves by its last bit."""

    def __init__(self, flow: Flow, weights: Mapping[str, Any], nudged: Mapping[str, Any]) -> None:
        tape = flow.tape
        self.flow = flow
        self.samples: dict[int, Sample] = {}
        slots = {x for x in watched(flow) if tape.ops[tape.makers[x]].iteration < ITERATIONS}

        def first(slot: int, value: Any) -> None:
            if slot in slots and math.isfinite((sample := sample_of(value)).size):
                self.samples[slot] = sample

        def second(slot: int, value: Any) -> None:
            if sample := self.samples.pop(slot, None):
                twin = as_numbers(value).ravel()[positions(value.size)]
                least = ROUNDING * max(sample.size, rms(sample.numbers))
                floor = max(rms(twin - sample.numbers), least)
                if sample.numbers.std() > _VARIED * floor:
                    self.samples[slot] = Sample(sample.shape, sample.size, sample.numbers, floor)

        self.results: Values = tape.run(tape.start(weights), tape.results, watch=first)
        self.twins: Values = _drifting(tape).run(tape.start(nudged), tape.results, watch=second)
        by_count = defaultdict(list)
        for slot in self.samples:
            by_count[tape.size(slot)].append(slot)
        self._tables = {
            count: (
                np.array(same),
                *np.array([(self.samples[x].size, self.samples[x].floor) for x in same]).T,
            )
            for count, same in by_count.items()
        }
        self._layer_inputs = flow.layer_inputs()
        products = (op for op in tape.ops if op.name in PRODUCTS)
        landmarks = {x for op in products for x in (*op.inputs, *op.outputs)}
        self._landmarks = {count: [x for x in same if x in landmarks] for count, same in by_count.items()}

    def partners(self, slot: int, value: Any, theirs: Sample | None = None) -> list[Pair]:
        """Those that the port's value in `slot` agrees with or, if there are none, those that it resembles."""
        if value.size not in self._tables:
            return []
        theirs, flat = theirs or sample_of(value), as_numbers(value).ravel()
        if not math.isfinite(theirs.size):
            return []
        slots, sizes, floors = self._tables[value.size]
        pairs = []
        for ours in slots[agrees(abs(sizes - theirs.size), floors)].tolist():
            sample, kind = self.samples[ours], "same"
            if not agrees(error := rms(theirs.numbers - sample.numbers), sample.floor):
                gaps = flat[_transposed_positions(sample.shape, theirs.shape)] - sample.numbers
                error, kind = math.sqrt(np.square(gaps).mean(1).min()), "transposed"
            if agrees(error, sample.floor):
                pairs.append(Pair(ours, slot, max(error, abs(sample.size - theirs.size)), kind))
        return pairs or [x for ours in self._landmarks[value.size] if (x := self._like(ours, slot, theirs))]

    def _like(self, ours: int, slot: int, theirs: Sample) -> Pair | None:
        sample = self.samples[ours]
        gaps, run = theirs.numbers - sample.numbers, math.gcd(RUN, sample.numbers.size)
        error = max(rms(gaps), abs(sample.size - theirs.size))
        errors = np.sqrt(np.square(gaps).reshape(-1, run).mean(1))
        is_close = agrees(errors, sample.floor)
        varies = sample.numbers.reshape(-1, run).std(1) > _VARIED * sample.floor
        share = float((is_close & varies).mean())
        if is_close.all() or (share and np.median(errors[~is_close]) > NEAR * sample.size):
            return Pair(ours, slot, error, "partly", share)
        is_near = ours in self._layer_inputs and error < NEAR * sample.numbers.std()
        return Pair(ours, slot, error, "near") if is_near else None

"""One batch through the graph and through the port: a row for each node that has a partner, and the verdict."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ferry_core.traces import ROUNDING
from ferry_graph.graph import node_name
from ferry_parity.comparison import AGREES, DIFFERS, Row, status_of
from ferry_parity.floors import FEW, running_sum
from ferry_parity.port import divergence, matching
from ferry_parity.port.candidate import Arrays, place
from ferry_parity.port.divergence import EXACT, Spot, explain
from ferry_parity.port.matching import Activations, Pair, Sample, as_numbers, rms
from ferry_parity.port.reference import Reference
from ferry_parity.port.result import Divergence, describe
from ferry_parity.port.tape import PRODUCTS, Flow
from ferry_parity.port.weightmap import Piece, Sources, arranged


class Forward:
    def __init__(
        self,
        reference: Reference,
        graph: Activations,
        port: Flow,
        weights: Arrays,
        sources: Sources,
        number: int,
    ) -> None:
        self._reference, self._graph, self._port = reference, graph, port
        self._sources, self._number = sources, number
        self._pairs: list[Pair] = []
        self._samples: dict[int, Sample] = {}
        watched = matching.watched(port)

        def watch(slot: int, value: Any) -> None:
            if slot in watched:
                self._samples[slot] = sample = matching.sample_of(value)
                self._pairs += graph.partners(slot, value, sample)

        self._results = port.tape.run(port.tape.start(weights), port.tape.results, watch=watch)

    def rows(self, targets: list[str]) -> list[Row]:
        """`targets` are the tensors in the graph's results."""
        ends = list(zip(self._graph.flow.tape.results, self._port.tape.results, strict=True))
        outputs = [self._output(name, *slots) for name, slots in zip(targets, ends, strict=True)]
        rows = dict(self._agreeing())
        failed = [(slots, row) for slots, row in zip(ends, outputs, strict=True) if row.status == DIFFERS]
        near = divergence.near_misses(self._pairs, self._port)
        if near or failed:
            slots, output = failed[0] if failed else (ends[0], None)
            at, row = self._divergence((near[0].ours, near[0].theirs) if near else slots, output)
            rows[at] = row
        return [row for _, row in sorted(rows.items())] + outputs

    def coverage(self) -> tuple[int, int]:
        """Of the layers' inputs that can be told apart, how many have a partner, and how many there are."""
        inputs = self._graph.flow.layer_inputs() & self._graph.samples.keys()
        return len(inputs & {pair.ours for pair in self._pairs if pair.kind in EXACT}), len(inputs)

    def _node(self, slot: int) -> str:
        tape = self._graph.flow.tape
        return self._reference.node_of(tape.ops[tape.makers[slot]])

    def _row(self, pair: Pair, status: str) -> Row:
        sample, name = self._graph.samples[pair.ours], self._node(pair.ours)
        partner = describe(**place(self._port, self._port.tape.makers[pair.theirs]))
        numbers = sample.size, pair.error, sample.floor
        return Row("pinned", self._number, "activation", name, sample.shape, *numbers, status, partner)

    def _agreeing(self) -> Iterator[tuple[int, Row]]:
        """For each node, its last value that has a partner, with the closest of those."""
        exact = sorted(
            (x for x in self._pairs if x.kind in EXACT), key=lambda x: (x.ours, -x.error, -x.theirs)
        )
        for pair in {self._node(pair.ours): pair for pair in exact}.values():
            yield self._graph.flow.tape.makers[pair.ours], self._row(pair, AGREES)

    def _output(self, name: str, ours: int, theirs: int) -> Row:
        """Every number is compared."""
        graph = self._graph
        expected, twin = (
            as_numbers(each[ours]).astype(np.float64, copy=False) for each in (graph.results, graph.twins)
        )
        found, size = as_numbers(self._results[theirs]), rms(expected)
        ways = arranged([Piece.whole(name, expected.shape)], found.shape)
        laid = [way.make({name: expected}, found.shape) for way in ways] or [expected.reshape(found.shape)]
        with np.errstate(invalid="ignore"):
            error = min(rms(np.where(each == found, 0, each - found)) for each in laid)
            floor = max(
                rms(np.where(twin == expected, 0, twin - expected)), ROUNDING * size if size < math.inf else 0
            )
        tape, is_loss = graph.flow.tape, name == self._reference.step.loss
        products = [x for at in sorted(tape.above([ours])) if (x := tape.ops[at]).name in PRODUCTS]
        logits = [graph.samples[x.outputs[0]] for x in products if x.outputs[0] in graph.samples][-1:]
        # A few numbers can agree with their twins by luck. A loss is a mean of terms as noisy as the logits.
        for each in logits if is_loss or expected.size < FEW else ():
            terms = max(math.prod(each.shape[:-1]) / expected.size, 1)
            floor = max(floor, each.floor / math.sqrt(terms), ROUNDING * size * running_sum(terms))
        kind = "loss" if is_loss else "activation" if self._reference.output else "logits"
        status, note = status_of(error, floor), ""
        if not math.isfinite(error):
            note = "it holds NaN or infinity"
        elif status == DIFFERS and found.size == 1 and size:
            note = f"the port gives {found.item():.7g}, which is {found.item() / expected.item():.5g} times the graph's"
        return Row(
            "pinned", self._number, kind, node_name(name), expected.shape, size, error, floor, status, note
        )

    def _divergence(self, ends: tuple[int, int], output: Row | None) -> tuple[int, Divergence]:
        graph, port = self._graph.flow, self._port
        parting = divergence.find(graph, port, ends, self._pairs, self._sources)
        slot = graph.tape.ops[parting.ours].outputs[0]
        hints = explain(
            Spot(graph, parting.ours, self._graph.samples),
            Spot(port, parting.theirs, self._samples),
            parting,
        )
        if parting.last and parting.last.kind not in EXACT:
            first = min(pair.ours for pair in parting.evidence if pair.kind not in EXACT)
            hints.append(
                f"From {self._node(first)} on only some rows agree, which is harmless if the others are padding."
            )
        if output and output.note and not any(map(graph.applies_weight, graph.tape.ops[parting.ours :])):
            hints.append(f"For {output.name}, {output.note}.")
        name, sample = self._node(slot), self._graph.samples.get(slot)
        last = self._row(parting.last, AGREES) if parting.last else None
        size, floor = (sample.size, sample.floor) if sample else (0.0, 0.0)
        key, shape = ("pinned", self._number, "activation", name), graph.tape.types[slot].shape
        return parting.ours, Divergence(
            *key,
            shape,
            size,
            math.inf,
            floor,
            DIFFERS,
            "no value of the port matches it",
            scope=name.rpartition("/")[0],
            last_agreement=f"{last.name} and {last.note}" if last else None,
            traps=tuple(hints),
            **place(port, parting.theirs),
        )

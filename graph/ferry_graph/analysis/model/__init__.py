"""A graph's model as typed layers and plain arithmetic. The outline prints it, and `eject` writes it as Flax.

`lifting` turns nodes into `terms`, `recurrence` rolls up unrolled RNNs, and `simplify` undoes TF1's detours.
`recognition` then finds the `layers` with the matcher in `patterns`, and `recipe` reads the optimizer of
each of the step's `turns` with it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ferry_graph import opsets
from ferry_graph.analysis.model import layers, loops, recognition, recurrence, terms
from ferry_graph.analysis.model.lifting import Lifter
from ferry_graph.analysis.model.simplify import simplify
from ferry_graph.analysis.model.terms import Term
from ferry_graph.analysis.optimizers import written
from ferry_graph.graph import Node


@dataclass(frozen=True)
class Model:
    results: Sequence[Term]
    constants: Mapping[str, np.ndarray]  # the large ones, by their nodes' names
    states: Mapping[
        str, Term
    ]  # the next value of each variable that the model writes, such as an RNN's state

    @property
    def layers(self) -> list[layers.Layer]:
        return list(
            dict.fromkeys(
                term["layer"]
                for term in terms.walk([*self.results, *self.states.values()])
                if "layer" in term.attrs
            )
        )


def given(values: Mapping[str, np.ndarray]) -> dict[str, Term]:
    """Terms for the tensors that are fed the same value in every step. A flag that is on is the mode."""
    return {
        name: terms.leaf("train", "mode", (), terms.BOOL)
        if value.dtype == terms.BOOL and not value.shape and value
        else terms.const(value, value.dtype)
        for name, value in values.items()
    }


def find_model(lift: Lifter, tensors: Sequence[str], running: Sequence[Node] = ()) -> Model:
    """What computes these tensors. Of the graph's writes, only those among `running` move a batch norm's averages."""
    graph, ran = lift.graph, {node.name for node in running}
    results = [lift(tensor) for tensor in tensors]
    read = {term["variable"] for term in terms.walk(results) if term.op == "weight"}
    writes = [x for x in graph.nodes.values() if opsets.writes(x.op) and "Apply" not in x.op]
    trained = {written(graph, x) for x in running if opsets.writes(x.op) and "Apply" in x.op}
    averaged, states = [], {}
    for node in sorted(writes, key=lambda node: node.name in ran):
        name, new = written(graph, node), lift(f"{node.name}:0")
        if (
            name not in graph.variables
            or "gradient" in new.sources
            or "weight" not in new.sources
            or not new.shape
        ):
            continue
        if recognition.average_of(old := lift(f"{name}:0"), new):
            averaged.append((node, old, new))
        elif node.name in ran and name in read - trained:
            states[name] = new
    count = len(results) + len(states)
    simple = simplify(
        recurrence.rolled([*results, *states.values(), *(x for _, *pair in averaged for x in pair)])
    )
    averages, moved = {}, {written(graph, node) for node, *_ in averaged if node.name in ran}
    for old, new in zip(simple[count::2], simple[count + 1 :: 2], strict=True):
        if found := recognition.average_of(old, new):
            statistic, average = found
            is_moved = average.variable.variable in moved
            averages[statistic] = average if is_moved else recognition.Average(average.variable, 1.0, 1.0)
    roots, constants = recognition.find_layers(simple[:count], averages, states)
    roots = loops.pruned(roots)
    return Model(roots[: len(results)], constants, dict(zip(states, roots[len(results) :], strict=True)))

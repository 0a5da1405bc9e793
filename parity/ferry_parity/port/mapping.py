"""The weight map of one check: proposed, put to the activations, and what is left over on either side."""

from __future__ import annotations

import math
import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferry_core import events
from ferry_core.errors import some
from ferry_parity.comparison import DIFFERS
from ferry_parity.port import weightmap
from ferry_parity.port.candidate import Arrays, Candidate, place
from ferry_parity.port.matching import Activations
from ferry_parity.port.proposal import Proposer, Side
from ferry_parity.port.reference import Reference
from ferry_parity.port.result import Divergence
from ferry_parity.port.search import Search
from ferry_parity.port.tape import Flow
from ferry_parity.port.weightmap import Sources

_JITTER = 0.05


@dataclass(frozen=True)
class Mapped:
    sources: Sources  # in the order of first use
    graph: Side
    port: Side
    revised: list[str]  # the parameters for which the activations overruled shapes and names
    activations: Activations | None  # of the first batch, if the search ran on the checkpoint's own values
    given: Collection[str]  # the parameters that the user's own map has

    @property
    def unused(self) -> list[str]:
        return list(weightmap.unused(self.sources, self.graph.shapes, self.graph.shapes))

    @property
    def unmapped(self) -> list[str]:
        return [name for name, source in self.sources.items() if source is None]

    def texts(self) -> dict[str, str | None]:
        return {
            name: source.text(self.graph.shapes, self.port.shapes[name]) if source else None
            for name, source in self.sources.items()
        }

    def doubt(self) -> str | None:
        """Why the map, and not the port, may be at fault. A port that only lacks a weight leaves no such trace."""
        taken = {name for source in self.sources.values() if source for name in source.variables}
        unused = [name for name in self.unused if name in self.graph.flow.uses]
        unmapped = [name for name in self.unmapped if name in self.port.flow.uses and name not in self.given]
        if cut := [name for name in unused if name in taken]:
            return f"it uses only a part of {some(cut)}"
        return (
            f"it has no place for {some(unused)}, and no source for {some(unmapped)}"
            if unused and unmapped
            else None
        )

    def notes(self) -> Iterator[str]:
        unchecked = [x for x, source in self.sources.items() if source and x not in self.port.flow.uses]
        for text, names in {
            "The activations, and not the names, decided the source of": self.revised,
            "The result does not depend on these, so they are mapped by name alone:": unchecked,
            "Left over in the graph:": self.unused,
            "Left over in the port, with their own values:": self.unmapped,
        }.items():
            if names:
                yield f"{text} {some(names, limit=len(names) if text.startswith('Left') else 3)}."

    def lacking(self, trains: bool) -> Iterator[Divergence]:
        """A bias of zeros changes no activation, but a model without it is another model."""
        used = {name: source for name, source in self.sources.items() if name in self.port.flow.uses}
        taken = {variable for source in used.values() if source for variable in source.variables}
        for name in self.graph.flow.uses:
            if name not in taken and name not in self.graph.statistics:
                yield _lacking(
                    name,
                    self.graph.shapes[name],
                    "no parameter that the port uses takes it",
                    module="missing",
                )
        for name, source in used.items() if trains else ():
            if source is None and name not in self.port.statistics:
                where = {**place(self.port.flow, self.port.flow.uses[name].at), "module": name}
                yield _lacking(
                    name,
                    self.port.shapes[name],
                    "the port trains it, and the graph has no such variable",
                    **where,
                )


def _lacking(name: str, shape: tuple[int, ...], note: str, **where: Any) -> Divergence:
    scope = name.rpartition("/")[0]
    return Divergence("start", 0, "weight", name, shape, 0.0, math.inf, 0.0, DIFFERS, note, scope, **where)


def map_weights(
    reference: Reference,
    candidate: Candidate,
    batch: Arrays,
    targets: list[str],
    fixed: Sources,
    emit: events.Emit,
) -> Mapped:
    flow, trained = Flow(candidate.first_tape), set(candidate.model.trained)
    jittered = {} if fixed.keys() >= flow.uses.keys() else _told_apart(reference.values, reference.read)
    values = reference.values | jittered
    activations = reference.activations(reference.feeds(batch), targets, values if jittered else None)
    variables = reference.graph.variables
    graph = Side(
        activations.flow, reference.shapes, {x for x in reference.shapes if not variables[x].trainable}
    )
    port = Side(flow, candidate.shapes, {x for x in candidate.shapes if candidate.array_of(x) not in trained})
    proposer = Proposer(graph, port)
    proposed = proposer.propose(fixed)
    search = Search(proposer, activations, lambda name, source: candidate.load(name, source, values), emit)
    sources = search.improve(proposed, fixed)
    revised = [name for name in sources if sources[name] != proposed[name]]
    settled = {x: source for x, source in sources.items() if source or x in fixed or x not in port.statistics}
    return Mapped(
        sources | proposer.by_name(settled),
        graph,
        port,
        revised,
        None if jittered else activations,
        fixed.keys(),
    )


def _told_apart(values: Mapping[str, np.ndarray], among: list[str]) -> dict[str, np.ndarray]:
    """Other values for the variables that hold one number throughout, as fresh biases do, and so would all tie."""
    flat = {
        name: x for name in among if name in values and (x := values[name]).size > 1 and x.min() == x.max()
    }
    return {
        name: x + (_JITTER * np.random.default_rng(zlib.crc32(name.encode())).random(x.shape)).astype(x.dtype)
        for name, x in flat.items()
    }

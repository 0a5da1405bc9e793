"""A first weight map, from shapes, from each weight's place in the flow of the data, and from names."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from ferry_parity.port.tape import Flow
from ferry_parity.port.weightmap import (
    MAX_PARTS,
    Piece,
    Shape,
    Shapes,
    Source,
    Sources,
    arranged,
    layouts,
    parts,
    squeezed,
)

_SYNONYMS = {
    "kernel": "w weight weights matrix",
    "bias": "b beta biases offset shift",
    "scale": "g gamma gain",
    "query": "q wq bq queries",
    "key": "k wk bk keys",
    "value": "v wv bv values",
    "output": "o wo bo out",
    "variance": "var",
    "norm": "ln bn layernorm batchnorm",
    "attention": "attn att mha",
    "embedding": "embed embeddings emb table",
    "position": "pos positions wpe",
    "word": "tok token tokens words wte",
}
_CANONICAL = {word: name for name, words in _SYNONYMS.items() for word in words.split()}


@dataclass(frozen=True, eq=False)
class Side:
    """The weights of the graph or of the port. Those that the output needs are in `flow.uses`."""

    flow: Flow
    shapes: Shapes
    statistics: Collection[str]  # the weights that are known not to be trained

    def is_matrix(self, name: str) -> bool:
        return len(squeezed(self.shapes[name])) > 1 or self.flow.uses[name].role == "product"

    def whole(self, name: str) -> Piece:
        return Piece.whole(name, self.shapes[name])

    @cached_property
    def biases(self) -> dict[str, str]:
        """For each kernel, the vector that is added straight to its product."""
        uses, found = self.flow.uses, {}
        products = {self.flow.tape.ops[use.at].outputs[0]: name for name, use in uses.items()}
        for name, use in uses.items():
            if use.role == "shift" and not self.is_matrix(name) and use.operand in products:
                found[products[use.operand]] = name
        return {kernel: x for kernel, x in found.items() if self.shapes[kernel][-1:] == self.shapes[x][-1:]}

    def split(self, kernel: str) -> list[float]:
        """If the graph splits this layer's result: for each part, the constant that it then adds."""
        tape = self.flow.tape
        slot = tape.ops[self.flow.uses[self.biases.get(kernel, kernel)].at].outputs[0]
        while len(readers := tape.readers[slot]) == 1 and readers[0].name == "reshape":
            slot = readers[0].outputs[0]
        return [
            sum(tape.scalar(x) or 0.0 for op in tape.readers[part] if op.name == "add" for x in op.inputs)
            for op in readers
            if op.name in ("split", "slice")
            for part in op.outputs
        ]

    def is_lane(self, part: Piece) -> bool:
        """Whether these are the columns of one part of a layer whose result is split, as a fused query's are."""
        kernel = next((x for x, bias in self.biases.items() if bias == part.variable), part.variable)
        whole = self.shapes[part.variable]
        return part.shape[:-1] == whole[:-1] and part.shape[-1] * len(self.split(kernel)) == whole[-1]

    @cached_property
    def siblings(self) -> list[list[str]]:
        """Kernels of one shape that are applied to the same values, as query, key and value are."""
        groups = defaultdict(list)
        for name, use in self.flow.uses.items():
            if use.role == "product":
                groups[use.upstream, self.shapes[name]].append(name)
        return [group for group in groups.values() if 1 < len(group) <= MAX_PARTS]


@functools.cache
def _words(name: str) -> frozenset[str]:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)
    return frozenset(_CANONICAL.get(word.lower(), word.lower()) for word in words)


def likeness(one: str, other: str) -> float:
    """From 0 to 1."""
    return len(_words(one) & _words(other)) / max(len(_words(one) | _words(other)), 1)


class Proposer:
    def __init__(self, graph: Side, port: Side) -> None:
        self.graph, self.port = graph, port
        self._matrices = frozenset(filter(graph.is_matrix, graph.flow.uses))
        self._order = {name: place for place, name in enumerate(graph.flow.uses)}
        self._fillings: dict[Shape, list[list[Source]]] = {}

    def propose(self, fixed: Mapping[str, Source | None]) -> Sources:
        """A source for each parameter that the output needs. No two share a number, unless `fixed` says so."""
        sources = dict(fixed)
        taken = _by_variable(sources)
        for is_strict in (True, False):
            for name in self.port.flow.uses:
                if name not in sources and (best := self.ranked(name, sources, taken, is_strict)):
                    sources[name] = best[0]
                    for piece in best[0].pieces:
                        taken[piece.variable].append((name, piece))
        return {name: sources.get(name) for name in (*self.port.flow.uses, *fixed)}

    def ranked(
        self,
        name: str,
        sources: Sources,
        taken: Mapping[str, list[tuple[str, Piece]]],
        is_strict: bool = False,
    ) -> list[Source]:
        """What could fill this parameter and is not taken, the likeliest first."""
        graph, use = self.graph, self.port.flow.uses[name]
        before = [
            source for each in self.port.flow.uses if each in use.upstream and (source := sources.get(each))
        ]
        passed = {variable for source in before for variable in source.variables if variable in self._order}
        expected = passed.union(*(graph.flow.uses[variable].upstream for variable in passed))
        costs = []
        for choices in self._fill(self.port.shapes[name]):
            pieces, variables = choices[0].pieces, choices[0].variables
            if any(piece.overlaps(other) for piece in pieces for _, other in taken.get(piece.variable, ())):
                continue
            first = graph.flow.uses[variables[0]]
            apart = expected ^ frozenset().union(*(graph.flow.uses[each].upstream for each in variables))
            matrices = len(apart.difference(variables) & self._matrices)
            if is_strict and self._is_foreign(name, variables[0], matrices):
                continue
            cost = 2 * matrices + 0.1 * len(apart) + 1e-4 * self._order[variables[0]]
            cost += 0.8 * (first.role != use.role) - likeness(name, variables[0]) * (len(pieces) == 1)
            cost += 2 * (name in self.port.statistics) * (variables[0] not in graph.statistics)
            cost += 0.3 * (squeezed(choices[0].joined_shape) != squeezed(self.port.shapes[name]))
            if pieces[0] != graph.whole(variables[0]):
                cost += (0.5 if graph.is_lane(pieces[0]) else 1.5) + self._misfit(
                    name, pieces[0], before, taken
                )
            is_turned = (
                first.sums_last_axis != use.sums_last_axis and len(squeezed(self.port.shapes[name])) == 2
            )
            costs.append((cost, choices[-1] if is_turned else choices[0]))
        return [source for _, source in sorted(costs, key=lambda pair: pair[0])]

    def _is_foreign(self, name: str, variable: str, layers_apart: int) -> bool:
        """A bias that the graph lacks, or a table such as a mask, must not take what belongs to another."""
        ours, theirs = self.graph.flow.uses[variable], self.port.flow.uses[name]
        if name in self.port.statistics and variable not in self.graph.statistics:
            return True
        if not self.port.is_matrix(name):
            return layers_apart > 0 or ours.role != theirs.role
        return ours.role == "product" != theirs.role and bool(ours.upstream)

    def _misfit(
        self, name: str, part: Piece, before: list[Source], taken: Mapping[str, list[tuple[str, Piece]]]
    ) -> float:
        """A bias takes the columns of its kernel, and kernels that read the same values take the same rows."""
        if not self.port.is_matrix(name):
            return 0.05 * bool(before and before[-1].pieces[0].spans[-1:] != part.spans[-1:])
        uses = self.port.flow.uses
        band = part.cut(-1, 0, self.graph.shapes[part.variable][-1])
        return 0.05 * any(
            piece.spans[:-1] != part.spans[:-1]
            if uses[other].operand == uses[name].operand
            else band.overlaps(piece)
            for other, piece in taken.get(part.variable, ())
            if other in uses
        )

    def _fill(self, shape: Shape) -> list[list[Source]]:
        """For each choice of pieces, its layouts."""
        if shape not in self._fillings:
            found = (arranged(pieces, shape) for pieces in self._pieces(shape))
            self._fillings[shape] = list(filter(None, found))
        return self._fillings[shape]

    def _pieces(self, shape: Shape) -> Iterator[list[Piece]]:
        graph = self.graph
        for name in graph.flow.uses:
            if graph.is_matrix(name) or len(squeezed(shape)) < 4:
                yield [graph.whole(name)]
            if graph.is_matrix(name) == (len(squeezed(shape)) > 1) or name in graph.biases.values():
                yield from ([part] for part in parts(graph.whole(name), shape))
        for kernels in graph.siblings:
            for group in (kernels, [graph.biases[name] for name in kernels if name in graph.biases]):
                if group and (count := math.prod(shape) // math.prod(graph.shapes[group[0]])) > 1:
                    yield from (
                        list(map(graph.whole, names)) for names in itertools.combinations(group, count)
                    )

    def by_name(self, sources: Sources) -> Sources:
        """For parameters that the output does not need, such as moving averages while a batch norm is training.

        One goes with the variables beside those of its own layer or, failing that, with the most like name.
        """
        taken = _by_variable(sources)
        free = [name for name in self.graph.shapes if name not in taken]
        scopes: dict[str, set[str]] = defaultdict(set)
        for name, source in sources.items():
            scopes[_parent(name)].update(map(_parent, source.variables if source else ()))
        pairs = [
            (2 * (_parent(variable) in scopes[_parent(name)]) + likeness(name, variable), name, variable)
            for name, shape in self.port.shapes.items()
            if name not in sources
            for variable in free
            if layouts(self.graph.shapes[variable], shape)
        ]
        found: Sources = {}
        for score, name, variable in sorted(pairs, key=lambda pair: -pair[0]):
            if score >= 0.3 and name not in found and variable in free:
                found[name] = arranged([self.graph.whole(variable)], self.port.shapes[name])[0]
                free.remove(variable)
        return {name: found.get(name) for name in self.port.shapes if name not in sources}


def _parent(name: str) -> str:
    """Linen keeps a layer's parameters and its statistics in two trees."""
    return re.sub(r"^(params|batch_stats)/", "", name.rpartition("/")[0])


def _by_variable(sources: Mapping[str, Source | None]) -> dict[str, list[tuple[str, Piece]]]:
    taken = defaultdict(list)
    for name, source in sources.items():
        for piece in source.pieces if source else ():
            taken[piece.variable].append((name, piece))
    return taken

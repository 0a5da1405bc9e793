"""Terms gathered into blocks and loops: by the graph's scopes where it has them, and else by what repeats."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ferry_graph.analysis.model import layers, terms
from ferry_graph.analysis.model.sizes import (
    Size,
    same,
)
from ferry_graph.analysis.model.terms import Term
from ferry_graph.eject import expressions, names
from ferry_graph.eject.expressions import Expression

INLINE = ("const", "read", "train")  # written out wherever they are used
_LOOP_VARIABLES = ("carry", "row", "time")
_LONGEST_PERIOD = 48  # statements, of a block that no scope marks
_LEAST_LAYERS, _LEAST_LAYERS_IF_ALONE = 2, 4


@dataclass(eq=False)
class Statement:
    inputs: list[Term]
    outputs: list[Term]

    @property
    def terms(self) -> list[Term]:
        raise NotImplementedError

    @cached_property
    def layers(self) -> list[layers.Layer]:
        """Those with weights, in the order of their first use."""
        used = (each.attrs.get("layer") for term in self.terms for each in (*inline_args(term), term))
        return [layer for layer in dict.fromkeys(used) if layer and layer.weights]


@dataclass(eq=False)
class Op(Statement):
    term: Term

    @property
    def terms(self) -> list[Term]:
        return [self.term]


@dataclass(eq=False)
class Compound(Statement):
    body: list[Statement]

    @property
    def terms(self) -> list[Term]:
        return [term for statement in self.body for term in statement.terms]


@dataclass(eq=False)
class Scan(Compound):
    term: Term
    variables: list[Term]  # the loop's own, that one iteration is given

    @property
    def terms(self) -> list[Term]:
        return [*super().terms, self.term]


@dataclass(eq=False)
class Block(Compound):
    """One call of a module. Blocks with the same `form` can be instances of one class."""

    name: str
    kind: str  # a name for its class
    form: Any = field(default=None, repr=False)
    stores: Mapping[layers.Layer, Term] = field(
        default_factory=dict
    )  # the states that it writes when it is done


@dataclass(eq=False)
class Repeat(Compound):
    """Calls of one form, each on what the one before gave. `carried` maps their inputs' places to their outputs'."""

    name: str
    carried: dict[int, int]

    @property
    def is_shared(self) -> bool:
        return self.body[0].layers == self.body[1].layers


def inline_args(term: Term) -> list[Term]:
    return [arg for arg in term.args if arg.op in INLINE]


def _values(used: Iterable[Term]) -> list[Term]:
    return [term for term in dict.fromkeys(used) if term.op not in INLINE]


def has_size(size: int, among: Sequence[Term]) -> bool:
    """Whether it can be computed from these terms' shapes."""
    if not isinstance(size, Size) or any(same(size, each) for term in among for each in term.shape):
        return True
    return bool(size.args) and all(has_size(arg, among) for arg in size.args)


class _Anonymous:
    """A scope that numbers what it meets, so that the same code reads the same under any names."""

    def __init__(self, inputs: Sequence[Term] = ()) -> None:
        self.numbers: dict[Any, int] = {term: at for at, term in enumerate(inputs)}
        self.sizes: list[Size] = []

    def value(self, term: Term) -> Expression:
        return expressions.render(term, self) if term.op in INLINE else Expression(f"v{self.number(term)}")

    def size(self, size: Size) -> Expression:
        self.sizes.append(size)
        return Expression(repr(size))

    def holder(self, holder: Any) -> str:
        flags = [
            getattr(holder, name, None) for name in ("transposed", "centered", "frozen", "bessel", "causal")
        ]
        return f"{type(holder).__name__}{self.number(holder)}{list(holder.weights)}{flags}"

    def features(self, term: Term) -> str:
        return expressions.literal(term.shape[-1], self)

    def number(self, thing: Any) -> int:
        return self.numbers.setdefault(thing, len(self.numbers))

    def form(self, statement: Statement) -> Any:
        if isinstance(statement, Op):
            own: Any = expressions.render(statement.term, self).text
        elif isinstance(statement, Scan):
            axes = tuple(x.attrs.get("axis") for x in (*statement.variables, statement.term))
            own = (*map(self.form, statement.body), *(self.value(x) for x in statement.term.args), axes)
        elif isinstance(statement, Repeat):
            first = statement.body[0]
            own = first.form if isinstance(first, Block) else _Anonymous().form(first), statement.is_shared
        elif isinstance(statement, Block):
            own = statement.form
        return own, tuple(map(self.number, statement.inputs)), tuple(map(self.number, statement.outputs))


def _settings(statement: Statement) -> Any:
    """What its constructor would be given."""
    held = (
        holder
        for term in statement.terms
        for each in (*inline_args(term), term)
        if (holder := expressions.holder_of(each))
    )
    return [
        replace(layer, **{name: weight.shape for name, weight in layer.weights.items()}) for layer in held
    ]


class Builder:
    """`inside` are the terms of one function, and `results` those that it returns."""

    def __init__(self, inside: Sequence[Term], results: Sequence[Term], inputs: Sequence[Term]) -> None:
        self._inside, self._results, self._inputs = inside, results, inputs
        self._users = terms.users(inside)
        self._alone: Collection[Any] = ()
        self._counts: Counter[Any] = Counter()

    def flat(self) -> Block:
        return self._block("", self._statements(self._inside), self._results)

    def nested(self) -> Block:
        """A small block stays one only if it repeats, which a first try shows."""
        statements = self._statements(self._inside)
        self._grouped(statements, 0)
        self._alone = {form for form, count in self._counts.items() if count == 1}
        body = self._grouped(statements, 0)
        return self._block("", body, self._results)

    def _statements(self, given: Sequence[Term]) -> list[Statement]:
        scans = [term for term in given if term.op == "scan"]
        loops = {term["loop"] for term in scans}
        found: list[Statement] = []
        for term in given:
            if term.op in (*INLINE, *_LOOP_VARIABLES, "item") or not loops.isdisjoint(term.sources):
                continue
            items = {user["at"]: user for user in self._users[term] if user.op == "item"}
            outputs = [
                items.get(at) or terms.item(term, at) for at in range(len(term.attrs.get("results", ())))
            ] or [term]
            found.append(
                self._scan(term, given, outputs)
                if term.op == "scan"
                else Op(_values(term.args), outputs, term)
            )
        return found

    def _scan(self, term: Term, given: Sequence[Term], outputs: list[Term]) -> Scan:
        inside = [each for each in given if term["loop"] in each.sources]
        variables = [each for each in inside if each.op in _LOOP_VARIABLES and each["loop"] == term["loop"]]
        needed = [arg for each in (*inside, term) for arg in each.args if term["loop"] not in arg.sources]
        return Scan(_values(needed), outputs, self._statements(inside), term, variables)

    def _block(self, name: str, body: list[Statement], results: Sequence[Term] | None = None) -> Block:
        made = [term for statement in body for term in statement.outputs]
        inputs = _values(term for statement in body for term in statement.inputs if term not in set(made))
        inputs.sort(key=lambda term: not term.is_activation)
        block = Block(inputs, [], body, name, names.camel(name) if name else "")
        block.outputs = list(results) if results is not None else self._used_outside(made, block)
        scope = _Anonymous(inputs)
        block.form = (*map(scope.form, body), tuple(map(scope.value, block.outputs)))
        for size in scope.sizes:
            inputs += [
                term for term in self._inputs if not has_size(size, inputs) and _shares_axis(size, term)
            ][:1]
        return block

    def _used_outside(self, made: Iterable[Term], statement: Statement) -> list[Term]:
        own = set(statement.terms)
        own |= {
            user
            for term in own
            for user in self._users.get(term, ())
            if user.op in _LOOP_VARIABLES and user["loop"] in {x.attrs.get("loop") for x in own}
        }
        return [
            term for term in made if term in self._results or not own.issuperset(self._users.get(term, ()))
        ]

    def _grouped(self, statements: list[Statement], depth: int) -> list[Statement]:
        scopes = {statement: _scope(statement, depth) for statement in statements}
        # What no weight has touched yet, such as a mask, stays outside unless one scope alone uses it.
        aside: list[Statement] = []
        readers: dict[Term, set[str | None]] = {}
        for statement in reversed(statements):
            if not any(term.is_activation for term in statement.outputs):
                wanted = set().union(*(readers.get(term, {None}) for term in statement.outputs))
                if wanted != {scopes[statement]} or scopes[statement] is None:
                    scopes[statement] = None
                    aside.insert(0, statement)
            for term in statement.inputs:
                readers.setdefault(term, set()).add(scopes[statement])
        found, everything = list(aside), len({layer for each in statements for layer in each.layers})
        for scope, members in itertools.groupby(
            (each for each in statements if each not in set(aside)), scopes.get
        ):
            group = list(members)
            count = len({layer for each in group for layer in each.layers})
            if scope is None or count < _LEAST_LAYERS:
                found += group
            else:
                is_all = count == everything and not any(x.layers for x in statements if x not in set(group))
                found += self._scoped(scope, self._grouped(group, depth + 1), is_all)
        return self._repeats(self._unmarked(self._repeats(self._residual(found))))

    def _scoped(self, scope: str, body: list[Statement], is_all: bool) -> list[Statement]:
        """A scope's statements as one block, unless a class would add nothing."""
        weighted = [statement for statement in body if statement.layers]
        if len(weighted) == 1 and isinstance(only := weighted[0], Block | Repeat):
            if isinstance(only, Block) and not is_all:
                only.name = scope
            return body
        if is_all:
            return body
        # A convolution with its norm is the same class whether or not an activation follows.
        last = body[-1]
        after = (
            body[-1:]
            if len(body) == 3 and isinstance(last, Op) and layers.layer_of(last.term, layers.Activation)
            else []
        )
        block = self._block(scope, body[: len(body) - len(after)])
        inner = terms.common_scopes(statement.terms[-1].name for statement in weighted)
        block.kind = names.camel(inner[-1]) if inner and names.stem(scope) == "unit" else block.kind
        self._counts[block.form] += 1
        return (
            body
            if block.form in self._alone and len(block.layers) < _LEAST_LAYERS_IF_ALONE
            else [block, *after]
        )

    def _residual(self, statements: list[Statement]) -> list[Statement]:
        """Blocks for the stretches in which the data forks and joins again, if they have their like."""
        last_read = {term: at for at, statement in enumerate(statements) for term in statement.inputs}
        stretches: list[list[Statement]] = [[]]
        live = {term for statement in statements[:1] for term in statement.inputs if term.is_activation}
        for at, statement in enumerate(statements):
            is_activation = isinstance(statement, Op) and layers.layer_of(statement.term, layers.Activation)
            is_after_join = (
                not stretches[-1] and len(stretches) > 1 and len(stretches[-2]) > 2 and is_activation
            )
            stretches[-2 if is_after_join else -1].append(statement)
            live = {
                x
                for x in (*live, *statement.outputs)
                if x.is_activation and last_read.get(x, len(statements)) > at
            }
            stretches += [[]] if len(live) <= 1 and stretches[-1] else []
        blocks = {
            at: self._block("block", stretch)
            for at, stretch in enumerate(stretches)
            if sum(bool(each.layers) for each in stretch) >= _LEAST_LAYERS
        }
        counts, found = Counter(block.form for block in blocks.values()), list[Statement]()
        for at, stretch in enumerate(stretches):
            is_block = at in blocks and counts[blocks[at].form] > 1
            found += [replace(blocks[at], kind="")] if is_block else stretch
        return found

    def _unmarked(self, statements: list[Statement]) -> list[Statement]:
        """Blocks for the stretches that repeat, where no scope marks them, as in Keras."""
        while True:
            kinds = list(map(_kind, statements))
            tries = sorted(_periods(kinds), key=lambda each: (-each[1] * (each[2] - 1), each[1], each[0]))
            for start, period, count in tries:
                parts = [statements[start + at * period : start + (at + 1) * period] for at in range(count)]
                weighted = sum(bool(each.layers) for each in parts[0])
                if not parts[0][0].layers or (weighted < _LEAST_LAYERS and count < 3):
                    continue
                blocks = [self._block("block", part) for part in parts]
                is_chain = all(_carried(one, other) for one, other in itertools.pairwise(blocks))
                if is_chain and len({block.form for block in blocks}) == 1 and len(blocks[0].outputs) == 1:
                    for block in blocks:
                        block.kind = ""
                    statements = [
                        *statements[:start],
                        *self._repeats(list(blocks)),
                        *statements[start + period * count :],
                    ]
                    break
            else:
                return statements

    def _repeats(self, statements: list[Statement]) -> list[Statement]:
        runs: list[list[Statement]] = []
        for statement in statements:
            if runs and self._goes_on(runs[-1], statement):
                runs[-1].append(statement)
            else:
                runs.append([statement])
        found: list[Statement] = []
        for first, *others in runs:
            if others:
                name = first.name if isinstance(first, Block) else "layer"
                first = Repeat(
                    first.inputs, others[-1].outputs, [first, *others], name, _carried(first, others[0])
                )
            found.append(first)
        return found

    def _goes_on(self, run: Sequence[Statement], statement: Statement) -> bool:
        last = run[-1]
        if not (isinstance(last, Block) and isinstance(statement, Block) and last.form == statement.form):
            return False
        carried, is_shared = _carried(last, statement), last.layers == statement.layers
        if run[1:] and (carried != _carried(run[0], run[1]) or is_shared != (run[0].layers == last.layers)):
            return False
        both = Compound([], [], [last, statement])
        return (
            len(set(carried.values())) == len(carried) == len(last.outputs)
            and (is_shared or set(last.layers).isdisjoint(statement.layers))
            and _settings(last) == _settings(statement)
            and not self._used_outside(last.outputs, both)
        )


def _shares_axis(size: int, term: Term) -> bool:
    return isinstance(size, Size) and (
        any(same(size, x) for x in term.shape) or any(_shares_axis(x, term) for x in size.args)
    )


def _scope(statement: Statement, depth: int) -> str | None:
    scopes = statement.terms[-1].name.split("/")[:-1]
    return scopes[depth] if depth < len(scopes) else None


def _kind(statement: Statement) -> Any:
    if isinstance(statement, Op):
        return statement.term.op, type(statement.term.attrs.get("layer"))
    return statement.form if isinstance(statement, Block) else id(statement)


def _periods(kinds: Sequence[Any]) -> Iterator[tuple[int, int, int]]:
    """Where a stretch of two or more is followed by its like: its start, its length, and how many there are."""
    numbers: Mapping[Any, int] = {kind: at for at, kind in enumerate(kinds)}
    coded = [numbers[kind] for kind in kinds]
    for period in range(2, min(_LONGEST_PERIOD, len(coded) // 2) + 1):
        matching = 0  # how many in a row, from `start` on, are like the one a period later
        for start in range(len(coded) - period - 1, -1, -1):
            matching = matching + 1 if coded[start] == coded[start + period] else 0
            if matching >= period and len(set(coded[start : start + period])) > 1:
                yield start, period, matching // period + 1


def _carried(one: Statement, other: Statement) -> dict[int, int]:
    """Empty unless each input of `other` is either the same as that of `one`, or one of its outputs."""
    pairs = list(enumerate(zip(one.inputs, other.inputs, strict=False)))
    carried = {at: one.outputs.index(new) for at, (_, new) in pairs if new in one.outputs}
    return carried if all(at in carried or old is new for at, (old, new) in pairs) else {}

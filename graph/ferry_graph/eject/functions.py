"""A block's statements as the lines of a function: what is nested, what gets a name, and which."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ferry_graph.analysis.model import layers, terms
from ferry_graph.analysis.model.sizes import (
    Size,
    same,
)
from ferry_graph.analysis.model.terms import Term
from ferry_graph.eject import expressions, names
from ferry_graph.eject.expressions import Expression, Unwritable
from ferry_graph.eject.structure import INLINE, Block, Op, Repeat, Scan, Statement

_WIDTH, _CALLS = 84, 2  # of an expression that is nested in another: its characters, and its calls of layers
_AXES = ("batch_size", "length", "width", "depth")


class Holders(Protocol):
    """How a function reaches modules."""

    def path(self, holder: Any) -> str: ...

    def extras(self, block: Block) -> list[str]:
        """The arguments of a call that are not arrays."""

    def depth(self, repeat: Repeat) -> str: ...

    def field(self, term: Term) -> str | None:
        """The config's field for its last axis."""


@dataclass(frozen=True)
class Hints:
    """Names for terms whose role is known. Those that `insist` are never nested."""

    names: Mapping[Term, str]
    insist: Collection[Term]


class Function:
    def __init__(
        self, given: Mapping[Term, str], holders: Holders, hints: Hints, outer: Function | None = None
    ) -> None:
        self._holders, self._hints, self._outer = holders, hints, outer
        self._given, self._names = dict(given), dict(given)
        self._nested: dict[Term, Statement] = {}
        self._live: Collection[str] = ()  # the names that a nested function reads
        self._sizes: dict[str, tuple[str, str]] = {}  # each one's name, and where it is read

    def value(self, term: Term) -> Expression:
        if term.op in INLINE:
            return expressions.render(term, self)
        if term in self._nested:
            return self._expression(self._nested[term])
        if term in self._names or not self._outer:
            return Expression(self._names.get(term, "x"))
        return self._outer.value(term)

    def holder(self, holder: Any) -> str:
        return self._holders.path(holder)

    def features(self, term: Term) -> str:
        return self._holders.field(term) or expressions.literal(term.shape[-1], self)

    def size(self, size: Size) -> Expression:
        if self._outer:
            return self._outer.size(size)
        if repr(size) not in self._sizes:
            places = (
                (name, term, at)
                for term, name in self._given.items()
                for at, x in enumerate(term.shape)
                if same(x, size)
            )
            if not (place := next(places, None)):
                if not size.args:
                    raise Unwritable("has a size that ferry cannot trace back to an input")
                parts = (
                    self.size(arg) if isinstance(arg, Size) else Expression(str(arg)) for arg in size.args
                )
                return functools.reduce(functools.partial(expressions.binary, size.op), parts)
            name, term, at = place
            wish = "height" if (at, term.rank) == (1, 4) else _AXES[min(at, len(_AXES) - 1)]
            taken = {*self._given.values(), *(each for each, _ in self._sizes.values())}
            self._sizes[repr(size)] = names.first_free([wish], taken), f"{name}.shape[{at}]"
        return Expression(self._sizes[repr(size)][0])

    def _expression(self, statement: Statement) -> Expression:
        if isinstance(statement, Op):
            return expressions.render(statement.term, self)
        assert isinstance(statement, Block)
        return Expression(
            self._call(self.holder(statement), statement, [self.value(x).text for x in statement.inputs])
        )

    def _call(self, callee: str, block: Block, args: Sequence[str]) -> str:
        return f"{callee}({', '.join([*args, *self._holders.extras(block)])})"

    def lines(
        self,
        body: Sequence[Statement],
        results: Sequence[Term],
        returned: Callable[[list[str]], str] = ", ".join,
        stores: Mapping[Any, Term] | None = None,
    ) -> list[str]:
        stores = stores or {}
        # What reads a state is computed before that is written.
        self._choose_nested(body, [*results, *stores.values()] * 2 if stores else results)
        kept = [statement for statement in body if statement not in set(self._nested.values())]
        last_use = {term: at for at, statement in enumerate(kept) for term in self._reads(statement.inputs)}
        last_use |= dict.fromkeys(self._reads([*results, *stores.values()]), len(kept))
        lines: list[str] = []
        for at, statement in enumerate(kept):
            live = {name for term, name in self._names.items() if last_use.get(term, -1) > at}
            if isinstance(statement, Repeat):
                lines += self._repeat(statement, live)
            elif isinstance(statement, Scan):
                lines += self._scan(statement, live, last_use)
            else:
                text = self._expression(statement).text
                lines.append(f"{', '.join(self._bind(statement, live, last_use, at))} = {text}")
        lines += [f"{self.holder(layer)}[...] = {self.value(term).text}" for layer, term in stores.items()]
        lines.append(f"return {returned([self.value(term).text for term in results])}")
        return [*(f"{name} = {source}" for name, source in self._sizes.values()), *lines]

    def _choose_nested(self, body: Sequence[Statement], results: Sequence[Term]) -> None:
        uses = Counter(results)
        for statement in body:
            uses.update(statement.term.args if isinstance(statement, Op) else statement.inputs)
            if isinstance(statement, Scan):
                uses.update(
                    Counter(x.args[0] for x in statement.variables if x.args) - Counter(statement.inputs)
                )
            # A loop's body would compute it again each time.
            uses.update(_closed_over(statement))
        for statement in body:
            if isinstance(statement, Op | Block):
                while (nested := [x for x in statement.inputs if x in self._nested]) and self._is_crowded(
                    statement
                ):
                    del self._nested[max(nested, key=lambda term: len(self.value(term).text))]
                first, *others = statement.outputs
                if (
                    not others
                    and uses[first] == 1
                    and (first not in self._hints.insist or list(results) == [first])
                ):
                    self._nested[first] = statement
        while results[1:] and len(", ".join(self.value(term).text for term in results)) > _WIDTH:
            if not self._nested.pop(max(results, key=lambda term: len(self.value(term).text)), None):
                break

    def _is_crowded(self, statement: Statement) -> bool:
        text = self._expression(statement).text
        return len(text) > _WIDTH or len(re.findall(r"(?:self|nnx|optax)\.[\w.]+\(", text)) > _CALLS

    def _reads(self, given: Sequence[Term]) -> Iterator[Term]:
        for term in given:
            yield from self._reads(self._nested[term].inputs) if term in self._nested else [term]

    def _taken(self, live: Collection[str]) -> set[str]:
        """A nested function leaves the names around it alone."""
        outer = self._outer._taken(self._outer._live) if self._outer else set()
        return {*live, *outer, *(name for name, _ in self._sizes.values())}

    def _bind(self, statement: Statement, live: set[str], last_use: Mapping[Term, int], at: int) -> list[str]:
        found = []
        for term in statement.outputs:
            if term not in last_use:
                found.append("_")
                continue
            self._names[term] = names.first_free(
                self._wishes(term, statement, last_use[term] - at), self._taken(live)
            )
            live.add(self._names[term])
            found.append(self._names[term])
        return found

    def _wishes(self, term: Term, statement: Statement, lifetime: int) -> list[str]:
        if term in self._hints.names:
            hint = self._hints.names[term]
            return [hint, f"new_{hint}", hint] if self._outer else [hint]
        holder = statement if isinstance(statement, Block) else expressions.holder_of(term)
        own = self.holder(holder).rpartition(".")[2] if holder and statement.layers else ""
        if term.dtype == terms.BOOL or (term.op == "cast" and term.args[0].dtype == terms.BOOL):
            return ["mask" if term.shape else "holds"]
        if not term.is_activation and term.op in ("broadcast", "one_hot"):
            return ["targets" if term.op == "one_hot" else "zeros" if term.args[0].number == 0 else "filled"]
        if "cross_entropy" in term.behind("sum", "mean", "mul", "reshape").op and term.shape:
            return ["losses"]
        if term.sources == {"step"}:
            is_count = term.behind("cast", "add").dtype.kind == "i"
            return ["count" if is_count else "rate"]
        if term.is_activation and term.shape:
            return ["x", *([own] if lifetime > 2 else []), "y", "z", own, "h"]
        inherited = [
            self._names[arg]
            for arg in self._reads(statement.inputs)
            if arg in self._names and not arg.is_activation
        ]
        scopes = [names.stem(part) for part in term.name.split("/")[-2::-1]]
        if term.sources == {"weight"} and term.rank == 2:
            return ["table"]
        if term.is_activation:
            return [*(f"{scope}_loss" for scope in scopes[:1] if "loss" not in scope and scope), "loss"]
        if term.op == "item" and (whole := self._given.get(term.behind("item", "split"))):
            return [f"{names.snake(whole.removeprefix('batch'))}{term['at'] + 1}"]
        return [own, *filter(str.isidentifier, inherited[:1]), "scale" if not term.shape else "value"]

    def _repeat(self, repeat: Repeat, live: set[str]) -> list[str]:
        first, lines = repeat.body[0], []
        assert isinstance(first, Block)
        args = [self.value(term).text for term in repeat.inputs]
        live |= {arg for at, arg in enumerate(args) if at not in repeat.carried}
        for at, output in repeat.carried.items():
            name = names.first_free([*filter(str.isidentifier, [args[at]]), "x", "y"], self._taken(live))
            lines += [] if name == args[at] else [f"{name} = {args[at]}"]
            self._names[repeat.outputs[output]] = args[at] = name
            live.add(name)
        targets = ", ".join(self._names[term] for term in repeat.outputs)
        if repeat.is_shared:
            return [
                *lines,
                f"for _ in range({self._holders.depth(repeat)}):",
                f"    {targets} = {self._call(self.holder(first), first, args)}",
            ]
        path = self.holder(repeat)
        each = names.first_free(
            [names.stem(path.rpartition(".")[2]).removesuffix("s"), "layer"], self._taken(live)
        )
        return [*lines, f"for {each} in {path}:", f"    {targets} = {self._call(each, first, args)}"]

    def _scan(self, scan: Scan, live: set[str], last_use: Mapping[Term, int]) -> list[str]:
        count, term = scan.term["states"], scan.term
        states, stepped = term.args[:count], [each for each in scan.variables if each.op != "carry"]
        self._live = {self._names[each] for each in _closed_over(scan) if each in self._names}
        given: dict[Term, str] = {}
        for each in (*states, *stepped):
            usual = "done" if each.dtype == terms.BOOL else "h"
            wishes = {"time": ["t"], "row": ["x", "y"], "carry": [self._hints.names.get(each, usual)]}[
                each.op
            ]
            given[each] = names.first_free(wishes, self._taken({*self._live, *given.values()}))

        def packed(parts: Sequence[str]) -> str:
            return parts[0] if len(parts) == 1 else f"({', '.join(parts)})" if parts else "None"

        inner = Function(given, self._holders, self._hints, self)
        body = inner.lines(
            scan.body, term.args[count:], lambda parts: f"{packed(parts[:count])}, {packed(parts[count:])}"
        )
        header, state = (
            [],
            given[states[0]] if count == 1 else names.first_free(["state"], self._taken(self._live)),
        )
        header += [f"{', '.join(given[each] for each in states)} = {state}"] if count > 1 else []
        starts = packed([self.value(each.args[0]).text for each in states])
        rows = [
            self._rows(each, term)
            if each.op == "row"
            else f"jnp.arange({expressions.literal(term.shape[0], self)})"
            for each in stepped or [term]
        ]
        targets = self._bind(scan, live, last_use, 0)
        last = "_" if set(targets[:count]) <= {"_"} else packed(targets[:count])
        holders = map(expressions.holder_of, scan.terms)
        draws = any(
            isinstance(x, layers.Dropout | layers.Attention) or x is expressions.NOISE for x in holders
        )
        axes = [
            "SHARED" if draws else "None",
            "nnx.Carry",
            *(str(each.attrs.get("axis", 0)) for each in stepped or [term]),
        ]
        own = self._holders.path(None)
        return [
            "",
            f"@nnx.scan(in_axes=({', '.join(axes)}), out_axes=(nnx.Carry, {term['axis']}))",
            f"def step({own}, {state}, {', '.join(given[each] for each in stepped) or '_'}):",
            *(f"    {line}" for line in (*header, *body)),
            "",
            f"{last}, {packed(targets[count:]).replace('None', '_')} = step({own}, {starts}, {', '.join(rows)})",
        ]

    def _rows(self, row: Term, scan: Term) -> str:
        """Those of a sequence that the loop reaches."""
        sequence, length = (
            self.value(row.args[0]),
            expressions.literal(scan.shape[0], self)
            if row.args[0].shape[row["axis"]] != scan.shape[0]
            else "",
        )
        return (
            f"{sequence.within(expressions.ATOM)}[{':, ' if row['axis'] else ''}:{length}]"
            if length
            else sequence.text
        )


def _closed_over(statement: Statement) -> list[Term]:
    """What a loop's body reads from outside, unchanged, in each iteration."""
    if isinstance(statement, Repeat):
        return [term for at, term in enumerate(statement.inputs) if at not in statement.carried]
    if isinstance(statement, Scan):
        return [arg for term in statement.terms for arg in term.args if arg in statement.inputs]
    return []

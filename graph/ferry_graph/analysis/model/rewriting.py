"""Two ways to apply a table of rules to terms. A rule gives a better term, or None."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ferry_graph.analysis.model.terms import Term, walk

Rule = Callable[[Term], Term | None]


class Interner:
    """Makes equal terms one object, and gives a new term the place of the node that it stands for."""

    def __init__(self) -> None:
        self._known: dict[Any, Term] = {}
        self._own: set[Term] = set()

    def __call__(self, term: Term, name: str, position: int) -> Term:
        if term in self._own:
            return term
        args = tuple(self(arg, name, position) for arg in term.args)
        attrs = [
            x.tobytes() if isinstance(x, np.ndarray) and x.dtype != object else x for x in term.attrs.values()
        ]
        key = term.op, args, repr((term.shape, term.dtype, attrs))
        if key not in self._known:
            name, position = (term.name, term.position) if term.name else (name, position)
            self._known[key] = Term(
                term.op, args, term.shape, term.dtype, term.attrs, term.sources, name, position
            )
            self._own.add(self._known[key])
        return self._known[key]


def rewrite(roots: Sequence[Term], rules: Sequence[Rule]) -> list[Term]:
    """Apply the rules from the inputs up, and again to whatever they build, until none applies."""
    intern, done = Interner(), dict[Term, Term]()

    def visit(term: Term, place: Term) -> Term:
        if term not in done:
            args = [visit(arg, place) for arg in term.args]
            own = term if term.name else place
            rebuilt = Term(term.op, tuple(args), term.shape, term.dtype, term.attrs, term.sources)
            new = intern(rebuilt, own.name, own.position)
            if new not in done:
                better = next(filter(None, (rule(new) for rule in rules)), new)
                done[new] = new if better is new else visit(better, new)
            done[term] = done[new]
        return done[term]

    for term in walk(roots):
        visit(term, term)
    return [done[root] for root in roots]


def rewrite_largest(roots: Sequence[Term], rules: Sequence[Rule]) -> list[Term]:
    """Apply one rule to each term, from the results down, so that a pattern wins over its own parts."""
    live, found = set(roots), dict[Term, Term]()
    ordered = walk(roots)
    old = set(ordered)
    for term in reversed(ordered):
        if term in live:
            if better := next(filter(None, (rule(term) for rule in rules)), None):
                found[term] = better
            live.update(walk([better], old.__contains__) if better else term.args)
    intern, done = Interner(), dict[Term, Term]()

    def rebuilt(term: Term, place: Term) -> Term:
        if term in done:
            return done[term]
        new = Term(
            term.op,
            tuple(rebuilt(arg, place) for arg in term.args),
            term.shape,
            term.dtype,
            term.attrs,
            term.sources,
        )
        return intern(new, place.name, place.position)

    for term in ordered:
        if term in live:
            done[term] = rebuilt(found.get(term, term), term)
    return [done[root] for root in roots]

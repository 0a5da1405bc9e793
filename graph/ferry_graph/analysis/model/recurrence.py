"""Roll an RNN that its program unrolled back into one scan. Its steps show by the kernel that they share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ferry_graph.analysis.model import rewriting, terms
from ferry_graph.analysis.model.loops import carry, row, scan
from ferry_graph.analysis.model.terms import Term, reshape, transpose

_LEAST_STEPS = 3


@dataclass
class _Step:
    """The last step's terms, which stand for those of every step."""

    body: set[Term] = field(default_factory=set)
    states: dict[Term, Term] = field(default_factory=dict)  # what it takes from the step before, and hands on
    rows: dict[Term, int] = field(default_factory=dict)  # what it takes from a sequence, along which axis


def rolled(roots: Sequence[Term]) -> list[Term]:
    roots, tried = list(roots), set[str]()
    while True:
        ordered = terms.walk(roots)
        users = terms.users(ordered)
        for kernel in (term for term in ordered if term.op == "weight" and term["variable"] not in tried):
            tried.add(kernel["variable"])
            uses = [user for user in users[kernel] if user.op in ("matmul", "conv") and user.is_activation]
            if len(uses) >= _LEAST_STEPS and (changes := _roll(uses, ordered, users)):
                new = rewriting.rewrite_largest(roots, [changes.get])
                if sum(kernel.name in (arg.name for arg in term.args) for term in terms.walk(new)) < len(
                    uses
                ):
                    roots = new
                    break
        else:
            return roots


def _alike(one: Term, other: Term) -> bool:
    attrs = [repr({key: x for key, x in term.attrs.items() if key != "node"}) for term in (one, other)]
    return (one.op, one.shape, len(one.args), attrs[0]) == (other.op, other.shape, len(other.args), attrs[1])


def _time_axis(one: Term, other: Term) -> int | None:
    """If they are different steps of one sequence."""
    if one.op != "index" or other.op != "index" or one.args != other.args or one.shape != other.shape:
        return None
    axis = len(one["key"]) - 1
    return axis if one["key"][:axis] == other["key"][:-1] == (slice(None),) * axis else None


def _roll(
    uses: Sequence[Term], ordered: Sequence[Term], users: Mapping[Term, list[Term]]
) -> dict[Term, Term] | None:
    # From the kernel's last two uses, forwards to where those steps end.
    earlier = {uses[-1]: uses[-2]}
    for term in (term for term in ordered if term.order > uses[-1].order):
        for at, arg in enumerate(term.args):
            for other in users[earlier[arg]] if arg in earlier else ():
                same_weights = all(
                    x is y or x.sources != {"weight"} for x, y in zip(term.args, other.args, strict=False)
                )
                if (
                    other.order < uses[-1].order
                    and _alike(term, other)
                    and other.args[at] is earlier[arg]
                    and same_weights
                ):
                    earlier[term] = other
    last = max(earlier, key=lambda term: term.order)
    joins = [x for x in users[last] if x.op in ("concat", "stack") and x.args[-2:] == (earlier[last], last)]
    if not (step := _last_step(last, earlier[last])) or not step.rows or not step.states:
        return None

    steps: list[dict[Term, Term]] = []
    handed = {new: new for new in step.states.values()}
    for back in range(1, len(uses) + 1):
        output = {last: joins[0].args[-back]} if joins and back <= len(joins[0].args) else {}
        if not (bound := _bind(step, handed | output)):
            return None
        steps.insert(0, bound)
        handed = {new: bound[old] for old, new in step.states.items()}
    if joins and len(joins[0].args) != len(steps):
        return None
    return _as_scan(step, steps, last, joins)


def _last_step(last: Term, before: Term) -> _Step | None:
    """Walk back through both steps at once. What the later one reads of the earlier is the state."""
    step, pairs, later = _Step(), {last: before}, dict[Term, Term]()
    while pairs:
        one = max(pairs, key=lambda term: term.order)
        other = pairs.pop(one)
        if one in later:
            step.states[one] = later[one]
        elif one is other:
            continue
        elif (axis := _time_axis(one, other)) is not None:
            step.rows[one] = axis
        elif _alike(one, other) and one.args:
            step.body.add(one)
            later[other] = one
            pairs |= dict(zip(one.args, other.args, strict=True))
        else:
            return None
    return step


def _bind(step: _Step, ends: Mapping[Term, Term]) -> dict[Term, Term] | None:
    """For each term of the last step, its counterpart in the step that has these ends."""
    bound, todo = dict[Term, Term](), list(ends.items())
    while todo:
        one, other = todo.pop()
        if one in bound or not (one in step.body or one in step.states or one in step.rows):
            if bound.get(one, one) is not other:
                return None
            continue
        bound[one] = other
        if one in step.body:
            if not _alike(one, other):
                return None
            todo += zip(one.args, other.args, strict=True)
    return bound if bound.keys() >= {*step.states, *step.rows} else None


def _as_scan(
    step: _Step, steps: Sequence[Mapping[Term, Term]], last: Term, joins: Sequence[Term]
) -> dict[Term, Term] | None:
    loop, inside = f"loop of {last.name}", dict[Term, Term]()
    for old in step.states:
        start = steps[0][old]
        inside[old] = carry(
            loop, terms.broadcast(start.args[0], old.shape) if start.op == "broadcast" else start, old.name
        )
    for taken, axis in step.rows.items():
        if any(_time_axis(taken, bound[taken]) != axis for bound in steps):
            return None
        places = [
            part.start or 0 if isinstance(part := bound[taken]["key"][-1], slice) else part for bound in steps
        ]
        (whole,) = taken.args
        sequence = transpose(whole, [axis, *(at for at in range(whole.rank) if at != axis)])
        if sorted(places) != list(range(whole.shape[axis])) or places not in (
            sorted(places),
            sorted(places)[::-1],
        ):
            return None
        sequence = terms.index(sequence, [slice(None, None, -1)]) if places[0] else sequence
        inside[taken] = reshape(row(loop, sequence), taken.shape)
    for term in sorted(step.body, key=lambda term: term.order):
        inside[term] = term.with_args(*(inside.get(arg, arg) for arg in term.args))
    handed = sorted(step.states.items(), key=lambda pair: pair[1].order)
    states = [(inside[old], inside[new]) for old, new in handed]
    results = scan(loop, len(steps), states, [inside[last]] if joins else [])
    changes = {new: result for (_, new), result in zip(handed, results, strict=False)}
    for join in joins:
        axis = join["axis"] % join.rank
        stacked = transpose(results[-1], [*range(1, axis + 1), 0, *range(axis + 1, last.rank + 1)])
        changes[join] = reshape(stacked, join.shape)
    return changes

"""A loop as one `scan` term, if it runs a number of times that the shapes decide."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ferry_graph.analysis.model import rewriting, terms
from ferry_graph.analysis.model.lifts import NotLifted, ints
from ferry_graph.analysis.model.terms import FLOAT, INT, Term, const, leaf, make
from ferry_graph.graph import Node


def carry(loop: str, start: Term, name: str) -> Term:
    """A loop's state, as one iteration sees it. It counts as an activation, whatever it starts from."""
    return Term(
        "carry",
        (start,),
        start.shape,
        start.dtype,
        {"loop": loop, "id": name},
        start.sources | {loop, "input", "weight"},
    )


def row(loop: str, sequence: Term, axis: int = 0) -> Term:
    shape = (*sequence.shape[:axis], *sequence.shape[axis + 1 :])
    return leaf("row", loop, shape, sequence.dtype, sequence, loop=loop, axis=axis)


def scan(loop: str, length: int, states: Sequence[tuple[Term, Term]], outputs: Sequence[Term]) -> list[Term]:
    """The last value of each state, which is a carry with its next value, and then each output for all steps."""
    results = [(x.shape, x.dtype) for x, _ in states] + [((length, *x.shape), x.dtype) for x in outputs]
    args = [*(x for x, _ in states), *(x for _, x in states), *outputs]
    whole = make("scan", args, (length,), INT, loop=loop, axis=0, states=len(states), results=tuple(results))
    return [terms.item(whole, at) for at in range(len(results))]


def count_steps(loop: str, condition: Term, following: Sequence[Term]) -> tuple[int, list[Term]]:
    """Also gives the rows' own lengths, if it stops after the longest. Further steps would only compute padding.

    `following` are the next values of the loop's variables.
    """
    tests, fixed, lengths, others = [condition], [], [], []
    for test in tests:
        if test.op == "logical_and":
            tests += test.args
        elif test.op == "less" and test.args[0].op == "time":
            if terms.static(limit := test.args[1]) is not None:
                fixed += ints(limit)
            elif (
                limit.op == "minimum" and limit.args[1].op == "maximum" and limit.args[1].args[1].op == "max"
            ):
                lengths.append(limit.args[1].args[1].args[0])  # as in dynamic_rnn
            else:
                others.append(limit)
        elif test.op == "logical_not" and test.args[0].op == "all":  # as in dynamic_decode
            inside = terms.walk(following, lambda term: loop not in term.sources or term.op == "carry")
            ends = [x.args[1] for x in inside if x.op == "greater_equal" and x.args[0].sources == {loop}]
            read = [x.args[0].shape[0] for x in inside if x.op == "take" and x.args[1].sources == {loop}]
            fixed, lengths = fixed + read, lengths + [x for x in ends if x.rank == 1]
            others += [] if read and ends else [test]
        else:
            others.append(test)
    if not fixed or not all(x.op == "max" and x.args[0] in lengths for x in others):
        raise NotLifted("its loop runs until the data says so")
    return min(fixed, key=lambda size: (size, len(repr(size)))), lengths


def final_values(loop: str, length: int, variables: Mapping[str, tuple[Term, Term]]) -> dict[str, Term]:
    """`variables` has each one as an iteration sees it, and its next value."""
    states = {
        name: pair for name, pair in variables.items() if pair[0].op == "carry" and pair[1].op != "write"
    }
    outputs = {name: new.args[0] for name, (_, new) in variables.items() if new.op == "write"}
    results = scan(loop, length, list(states.values()), list(outputs.values()))
    return dict.fromkeys(variables, const(length, INT)) | dict(zip([*states, *outputs], results, strict=True))


def pruned(roots: Sequence[Term]) -> list[Term]:
    """Without the states and outputs of loops that nothing needs."""
    used: dict[Term, set[int]] = {}
    for term in (x for x in terms.walk(roots) if x.op == "item" and x.args[0].op == "scan"):
        used.setdefault(term.args[0], set()).add(term["at"])

    def needed(old: Term) -> tuple[Term, list[int]]:
        count, kept = old["states"], sorted(used[old])
        for at in kept:  # a state is needed if a needed result reads it
            inside = terms.walk(
                [old.args[count + at]], lambda x: x.op == "carry" or old["loop"] not in x.sources
            )
            kept += [x for x in range(count) if old.args[x] in inside and x not in kept]
        kept.sort()
        states = [old.args[at] for at in kept if at < count]
        attrs = {**old.attrs, "states": len(states), "results": tuple(old["results"][at] for at in kept)}
        return make(
            "scan", [*states, *(old.args[count + at] for at in kept)], old.shape, old.dtype, **attrs
        ), kept

    smaller = {old: needed(old) for old in used}

    def rule(term: Term) -> Term | None:
        new, kept = smaller.get(term.args[0], (None, [])) if term.op == "item" else (None, [])
        return new and terms.item(new, kept.index(term["at"]))

    return rewriting.rewrite_largest(roots, [rule]) if used else list(roots)


def tensor_array(node: Node, *args: Term) -> Term | Sequence[Term]:
    """An array's flow stands for its contents, stacked."""
    kind = node.op.removeprefix("TensorArray").removesuffix("V3")
    if not kind:
        return [leaf("array", "array", (), FLOAT, node=node.name)] * 2
    if kind == "Size":
        return const(args[1].shape[0], INT)
    at: Any = args[1]
    if kind in ("Scatter", "Gather") and at.op == "arange" and at["range"][0] == 0:
        return args[2]
    if kind == "Write" and at.op == "time":
        return make("write", [args[2]], args[2].shape, args[2].dtype)
    if kind == "Read" and at.op == "time":
        return row(at["loop"], args[2])
    if kind == "Read" and not at.sources <= {"size"}:
        return make("take", [args[2], at], args[2].shape[1:], args[2].dtype, axis=0)
    if kind == "Read":
        (place,) = ints(at)
        return terms.index(args[2], [-1 if place == args[2].shape[0] - 1 else place])
    raise NotLifted("the array is not filled one step at a time")


def tensor_list(node: Node, *args: Term) -> Term | None:
    """TF 2's arrays."""
    kind = node.op.removeprefix("TensorList")
    if kind in ("FromTensor", "Stack"):
        return args[0]
    if kind == "GetItem" and args[1].op == "time":
        return row(args[1]["loop"], args[0])
    if kind == "SetItem" and args[1].op == "time":
        return make("write", [args[2]], args[2].shape, args[2].dtype)
    return None

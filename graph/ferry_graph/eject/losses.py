"""Where the model ends and its loss begins, what their values are called, and the loss as a function."""

from __future__ import annotations

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ferry_graph.analysis.model import layers, patterns, rewriting, terms
from ferry_graph.analysis.model.layers import layer_of
from ferry_graph.analysis.model.terms import Term
from ferry_graph.analysis.step import Step
from ferry_graph.eject import expressions, names
from ferry_graph.eject.classes import Reach
from ferry_graph.eject.functions import Function, Hints
from ferry_graph.eject.modules import Modules
from ferry_graph.eject.structure import Block, Builder
from ferry_graph.eject.training import source
from ferry_graph.inputs import Input

_LOSSES = ("cross_entropy", "tf_cross_entropy", "sparse_cross_entropy", "sigmoid_cross_entropy")
PENALTIES = {"l2_loss": "optax.l2_loss(w)", "square": "jnp.square(w)", "abs": "jnp.abs(w)"}
_UNTELLING = ("dense", "loss", "logits", "einsum", "while", "cond", "")  # scopes
_UNNAMED_INPUT = re.compile(
    r"placeholder|iterator_get_next|dequeue|input|(.*_)?queue_dequeue.*|batch|shuffle_batch"
)


def scalars(results: Sequence[Term], counts: Sequence[int]) -> list[Term]:
    """Each turn's objective, from so many of the results, and then the loss that is reported.

    Of a loss for each example, those are the sum and the mean.
    """
    sums = iter(terms.reduce("sum", part, range(part.rank)) for part in results)
    add = functools.partial(terms.elementwise, "add")
    objectives = [functools.reduce(add, itertools.islice(sums, count)) for count in counts]
    return [*objectives, terms.reduce("mean", results[-1], range(results[-1].rank))]


def with_tensorflows_gradients(results: Sequence[Term], fed: Mapping[str, Any]) -> list[Term]:
    """Its fused cross entropy takes each row of labels to sum to 1. Where those of `fed` do not, that shows."""

    def rule(term: Term) -> Term | None:
        if term.op != "cross_entropy" or "fused" not in term.attrs:
            return None
        labels = term.args[1]
        given = {x: fed[x["input"].name] for x in terms.walk([labels]) if x.op == "input"}
        sums = np.atleast_1d(patterns.value(labels, given)).sum(-1)
        return (
            terms.make("tf_cross_entropy", term.args, term.shape, term.dtype)
            if (abs(sums - 1) > 1e-5).any()
            else None
        )

    return rewriting.rewrite_largest(results, [rule])


def with_penalties(results: Sequence[Term]) -> tuple[list[Term], dict[str, tuple[str, list[str]]]]:
    """A sum of like regularizers, one for each weight, becomes one term, however deep the model is."""
    found: dict[str, tuple[str, list[str]]] = {}

    def rule(term: Term) -> Term | None:
        if term.op != "add" or term.shape:
            return None
        groups, others = defaultdict(list), []
        for part in _summands(term):
            inner, factor = patterns.scaling(part)
            each = inner.args[0] if inner.op == "sum" and not inner.shape else inner
            each, weighting = (each, 1.0) if each is inner else patterns.scaling(each)
            if each.op in PENALTIES and (read := each.args[0].behind("reshape", "transpose")).op == "read":
                groups[each.op, patterns.short(factor * weighting, 7)].append(
                    (read["layer"].weights[read["role"]].variable, part)
                )
            else:
                others.append(part)
        if not any(len(members) > 2 for members in groups.values()):
            return None
        for (kind, factor), members in groups.items():
            if len({name for name, _ in members}) < max(len(members), 3):
                others += [part for _, part in members]
                continue
            name = names.first_free(["l1_penalty" if kind == "abs" else "l2_penalty"], found)
            found[name] = kind, [variable for variable, _ in members]
            penalty = terms.leaf("penalty", "weight", (), terms.FLOAT, function=name)
            others.append(penalty if factor == 1 else terms.elementwise("mul", factor, penalty))
        total = others[0]
        for other in others[1:]:
            total = terms.elementwise("add", total, other)
        return total

    return rewriting.rewrite_largest(results, [rule]), found


def _summands(total: Term) -> Iterator[Term]:
    todo = [total]
    while todo:
        if (term := todo.pop()).op == "add":
            todo += term.args[::-1]
        else:
            yield term


def model_part(ordered: Sequence[Term], stored: Sequence[Term]) -> list[Term]:
    """Everything up to the last layers. What follows is the loss."""
    ends = [
        x for x in ordered if x.op in ("scan", "random") or (expressions.holder_of(x) and x.op == "layer")
    ]
    ends += [
        x
        for x in ordered
        if x.is_activation
        and any(arg.sources == {"weight"} and (arg.shape or x.shape or arg.op == "read") for arg in x.args)
    ]
    inside = set(terms.walk([*ends, *stored]))
    users = terms.users(ordered)
    for term in ordered:
        follows = term.args and term.args[0] in inside and term.args[0].is_activation
        is_squeeze = (
            term.op == "reshape"
            and term.rank < term.args[0].rank
            and set(term.args[0].shape) - set(term.shape) == {1}
        )
        is_residual = (
            term.op == "add" and term.rank > 1 and all(x in inside and x.is_activation for x in term.args)
        )
        is_end = follows and len(users[term.args[0]]) == 1 and (is_squeeze or layer_of(term))
        if is_residual or is_end or (term.op == "item" and term.args[0] in inside):
            inside.add(term)
    return [term for term in ordered if term in inside and term.op not in ("input", "step")]


def input_names(results: Sequence[Term], step: Step) -> dict[Term, str]:
    """A name for each, in the graph's order. Rewriting may have left several terms for one input."""
    ordered = terms.walk(results)
    users, found, taken = terms.users(ordered), {}, dict[Input, str]()
    for term in sorted(
        (x for x in ordered if x.op == "input"), key=lambda x: (*step.inputs, x["input"]).index(x["input"])
    ):
        described = term["input"]
        near = [term, *users[term], *(x for user in users[term] for x in users[user])]
        is_label = any(x.op in _LOSSES for x in near) and not any(x.op == "layer" for x in users[term])
        is_token = any(layer_of(x, layers.Embed) for x in near)
        role = "tokens" if is_token else "labels" if is_label else "images" if term.rank == 4 else "inputs"
        own = names.snake(described.feature or described.name.partition(":")[0].rpartition("/")[2])
        is_keras = re.fullmatch(
            r"(dense|conv\w*|embedding|flatten|lstm|activation|probs|reshape)(_\d+)?_(input|target)", own
        )
        is_telling = not _UNNAMED_INPUT.fullmatch(names.stem(own)) and not is_keras
        if described not in taken:
            taken[described] = names.first_free(
                [own if is_telling else "", "labels" if own.endswith("_target") else role], taken.values()
            )
        found[term] = taken[described]
    return found | {term: "step" for term in ordered if term.op == "step"}


def value_names(ordered: Sequence[Term], outputs: Sequence[Term], fed: Mapping[Term, str]) -> Hints:
    found, insist = (
        {term: name if name != "step" else "step_number" for term, name in fed.items()},
        set(outputs),
    )
    for term in ordered:
        if layer := layer_of(term, layers.Attention):
            found |= dict(zip(term.args, ("q", "k", "v", f"attention_{layer.takes}"), strict=False))
            insist |= {*term.args[:3]}
        elif layer_of(term, layers.LSTMCell):
            found |= {arg: name for arg, name in zip(term.args[1:], "ch", strict=True) if arg.op == "carry"}
        elif term.op == "item" and layer_of(term.args[0], layers.LSTMCell):
            found[term] = "ch"[term["at"]]
        elif term.op == "scan":
            count = term["states"]
            found |= {
                new: found[old]
                for old, new in zip(term.args[:count], term.args[count:], strict=False)
                if old in found and new not in found
            }
        elif term.op == "item" and term.args[0].op == "random":
            found |= {term: ("sampled", "expected")[term["at"]], term.args[0].args[0]: "chances"}
        elif term.op == "sum" and term.dtype.kind == "i" and term.rank == 1:
            found[term] = "lengths"
    return Hints(found | _output_names(ordered, outputs, fed), insist)


def _output_names(
    ordered: Sequence[Term], outputs: Sequence[Term], fed: Mapping[Term, str]
) -> dict[Term, str]:
    """Outputs of one kind are told apart by their scopes, or by an input that only one follows from, or by numbers."""
    scored = {
        x.args[0].behind("index", "reshape") for x in ordered if x.op in (*_LOSSES, "softmax", "log_softmax")
    }
    kinds = {term: "logits" if term.behind("reshape") in scored else "outputs" for term in outputs}
    found = dict(kinds)
    for kind in ("logits", "outputs"):
        alike = [term for term in outputs if kinds[term] == kind]
        scopes = [[names.stem(part) for part in term.name.split("/")[-2::-1]] for term in alike]
        words = [
            [*(x for x in own if x not in _UNTELLING), *(fed[x] for x in terms.walk([term]) if x in fed)]
            for term, own in zip(alike, scopes, strict=True)
        ]
        for at, (term, own) in enumerate(zip(alike, words, strict=True) if alike[1:] else (), 1):
            telling = next((x for x in own if sum(x in other for other in words) == 1), None)
            found[term] = f"{telling}_{kind}" if telling else f"{kind}{at}"
    return found


def loss_function(
    name: str,
    results: Sequence[Term],
    root: Block,
    modules: Modules,
    keys: Mapping[Term, str],
    hints: Hints,
) -> str:
    """What the loss shares with the model, such as a mask, it computes again."""
    own = [
        x for x in terms.walk(results, root.outputs.__contains__) if x not in root.outputs and x not in keys
    ]
    block = Builder(own, results, []).flat()
    lines = Function(keys, Reach(modules, modules.root, own="model"), hints).lines(
        [root, *block.body], results
    )
    if results[1:]:
        lines.insert(0, '"""What is minimized, and what is reported."""')
    returned = "tuple[jax.Array, jax.Array]" if results[1:] else "jax.Array"
    mode = ", train: bool = True" if any(re.search(r"\btrain\b", line) for line in lines) else ""
    return source(f"def {name}(model: Model, batch: Batch{mode}) -> {returned}:", lines)

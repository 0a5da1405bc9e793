"""The pattern of each layer."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferry_graph.analysis.model import patterns, rewriting, terms
from ferry_graph.analysis.model.attention import attention
from ferry_graph.analysis.model.layers import (
    Activation,
    BatchNorm,
    Conv,
    Dense,
    Dropout,
    Embed,
    Layer,
    LayerNorm,
    LSTMCell,
    Parameter,
    Weight,
    applied,
    layer_of,
)
from ferry_graph.analysis.model.lifts import call
from ferry_graph.analysis.model.patterns import computes, cuts, probes, short, value
from ferry_graph.analysis.model.simplify import simplify
from ferry_graph.analysis.model.terms import ELEMENTWISE, Shape, Term, make, reshape


@dataclass(frozen=True)
class Average:
    """`variable = momentum * variable + (1 - momentum) * gain * statistic`."""

    variable: Weight
    momentum: float
    gain: float


def weight_of(term: Term, shape: Shape | None = None) -> Weight | None:
    inner = term.behind("reshape")
    is_transposed = inner.op == "transpose" and inner.rank == 2 and inner.args[0].op == "weight"
    source = inner.args[0] if is_transposed else inner
    return Weight(source["variable"], shape or term.shape, is_transposed) if source.op == "weight" else None


def _vector(term: Term, size: int) -> Weight | None:
    """A weight with one number for each feature."""
    return weight_of(term, (size,)) if term.shape[-1:] == (size,) == (math.prod(term.shape),) else None


def _unwrapped(term: Term) -> Term:
    while term.op in ("reshape", "stop_gradient", "cond"):
        term = term.args[1 if term.op == "cond" else 0]
    return term


def average_of(variable: Term, new: Term) -> tuple[Term, Average] | None:
    """The batch's statistic that a write keeps a moving average of."""
    behind = terms.walk(
        [new], lambda term: term.op == "mean" or term.op not in (*ELEMENTWISE, "reshape", "stop_gradient")
    )
    statistics = [term for term in behind if term.op == "mean"]
    if len(statistics) != 1 or not (weight := weight_of(variable, (math.prod(variable.shape),))):
        return None
    (statistic,), (old, seen) = statistics, probes(2)
    momentum, share = (float(np.ravel(value(new, {variable: x, statistic: 1.0 - x}))[0]) for x in (1.0, 0.0))
    if not computes(new, {variable: old, statistic: seen}, momentum * old + share * seen):
        return None
    return statistic, Average(weight, short(momentum), share / (1 - momentum) if momentum < 1 else 1.0)


class _Finder:
    def __init__(self, averages: Mapping[Term, Average]) -> None:
        self._averages = averages
        self.owners: dict[str, Layer] = {}

    def _claimed(self, layer: Layer, like: Term, *args: Term, **attrs: Any) -> Term | None:
        """A variable belongs to one layer. Its other uses stay plain arithmetic."""
        names = [weight.variable for weight in layer.weights.values()]
        if len(set(names)) < len(names) or any(self.owners.get(name, layer) != layer for name in names):
            return None
        self.owners |= dict.fromkeys(names, layer)
        return applied(layer, like, *args, **attrs)

    def mode(self, term: Term) -> Term | None:
        """Dropout and batch norm know the mode themselves, so a cond around them goes."""
        if term.op != "cond":
            return None
        _, training, otherwise = term.args
        if training.op == "dropout" and training.args[0] is otherwise:
            return _dropout(training)
        found = self.norm(training)
        return found if found and layer_of(found, BatchNorm) else None

    def embedding(self, term: Term) -> Term | None:
        if term.op == "take" and term["axis"] == 0:
            table, ids = term.args
        elif term.op == "matmul" and term.args[0].op == "one_hot":
            table, ids = term.args[1], term.args[0].args[0]
        else:
            return None
        is_table = table.op == "weight" and table.rank == 2 and table.shape[0] > 1
        return self._claimed(Embed(Weight(table["variable"], table.shape)), term, ids) if is_table else None

    def product(self, term: Term) -> Term | None:
        """A dense layer or a convolution, with its bias."""
        for inner, added in (term.args, term.args[::-1]) if term.op == "add" else [(term, None)]:
            if inner.op not in ("matmul", "conv", "conv_transpose") or inner.args[0].sources <= {"weight"}:
                continue
            x, kernel, bias = (
                inner.args[0],
                weight_of(inner.args[1]),
                _vector(added, term.shape[-1]) if added else None,
            )
            if not kernel or (added and not bias) or (inner.op == "matmul" and len(kernel.shape) != 2):
                continue
            if inner.op == "matmul":
                return self._claimed(Dense(kernel, bias), term, x)
            return self._claimed(Conv(kernel, bias, transposed=inner.op != "conv", **inner.attrs), term, x)
        return None

    def norm(self, term: Term) -> Term | None:
        if term.op not in ("add", "sub", "mul", "div") or not term.is_activation:
            return None
        for edge in cuts(term, lambda each: each.op == "cond", 14):
            weights = [each for each in edge if weight_of(each)]
            statistics = [each for each in edge if _unwrapped(each).op == "mean"]
            others = [each for each in edge if each not in weights and each not in statistics]
            fits = len(others) == 1 and 0 < len(edge) - 1 <= 4 and others[0].shape == term.shape
            if fits and (found := self._norm(term, others[0], statistics, weights)):
                return found
        return None

    def _norm(self, term: Term, x: Term, statistics: Sequence[Term], weights: Sequence[Term]) -> Term | None:
        inside = terms.walk([term], {x, *statistics, *weights}.__contains__)
        roots = [each for each in inside if each.op in ("rsqrt", "sqrt") and each is not x]
        if len(roots) != 1 or not (axes := {_unwrapped(each)["axes"] for each in statistics} or {()}):
            return None
        numbers = dict(zip(("x", "mean", "var", "scale", "bias"), probes(5), strict=True))
        numbers["square"] = numbers["var"] + numbers["mean"] ** 2
        roles = {_statistic_role(_unwrapped(each), x): each for each in statistics}
        if None in roles or len(axes) > 1:
            return None
        if roles.keys() == {"square"}:
            numbers |= {"mean": np.zeros(1), "var": numbers["square"]}
        open_roles = ("scale", "bias") if statistics else ("mean", "var", "scale", "bias")
        for chosen in itertools.permutations(open_roles, len(weights)):
            named = roles | dict(zip(chosen, weights, strict=True))
            epsilon = short(value(roots[0].args[0], dict.fromkeys(named.values(), 0.0)))
            expected = (numbers["x"] - numbers["mean"]) / np.sqrt(numbers["var"] + epsilon)
            expected = expected * (numbers["scale"] if "scale" in named else 1) + (
                numbers["bias"] if "bias" in named else 0
            )
            if computes(
                term,
                {x: numbers["x"]} | {each: numbers[role or ""] for role, each in named.items()},
                expected,
                1.0,
            ):
                return self._norm_layer(term, x, named, min(axes), epsilon)
        return None

    def _norm_layer(
        self, term: Term, x: Term, named: Mapping[Any, Term], axes: Shape, epsilon: float
    ) -> Term | None:
        held = {role: _vector(each, x.shape[-1]) for role, each in named.items() if weight_of(each)}
        scale, bias = held.get("scale"), held.get("bias")
        if None in held.values():
            return None
        if axes == (-1,) and ("mean" in named or not bias):
            return self._claimed(LayerNorm(scale, bias, epsilon, "mean" in named), term, x)
        if not axes and (mean := held.get("mean")) and (var := held.get("var")):
            return self._claimed(BatchNorm(scale, bias, mean, var, epsilon, frozen=True), term, x)
        averages = [self._averages.get(_unwrapped(named[role])) for role in ("mean", "var") if role in named]
        if axes != tuple(range(x.rank - 1)) or len(averages) < 2 or not (averages[0] and averages[1]):
            return None
        count = math.prod(x.shape[:-1])
        bessel = round(math.log(averages[1].gain) / math.log(count / (count - 1))) if count > 1 else 0
        layer = BatchNorm(
            scale, bias, averages[0].variable, averages[1].variable, epsilon, averages[0].momentum, bessel
        )
        return self._claimed(layer, term, x)

    def lstm(self, term: Term) -> Term | None:
        """Its new cell state, or its output."""
        if term.op == "mul" and {arg.op for arg in term.args} == {"tanh", "sigmoid"}:
            gate, squashed = sorted(term.args, key=lambda arg: arg.op)
            if (
                gate.args[0].op == "item"
                and gate.args[0]["at"] == 3
                and (state := self.lstm(squashed.args[0]))
            ):
                return terms.item(state.args[0], 1)
        if term.op != "add":
            return None
        for edge in cuts(term, most=9):
            gates = [each for each in edge if each.op == "item" and each.args[0].op == "split"]
            gates = [gate for gate in gates if len(gate.args[0]["results"]) == 4]
            if len(edge) == 4 and sorted(gate["at"] for gate in gates) == [0, 1, 2]:
                return self._lstm(
                    term, sorted(gates, key=lambda gate: gate["at"]), next(x for x in edge if x not in gates)
                )
        return None

    def _lstm(self, term: Term, gates: Sequence[Term], state: Term) -> Term | None:
        total = gates[0].args[0].args[0]
        if (
            total.op != "add"
            or total.args[0].op != "matmul"
            or (joined := total.args[0].args[0]).op != "concat"
        ):
            return None
        kernel, bias = weight_of(total.args[0].args[1]), _vector(total.args[1], total.shape[-1])
        kept = value(term, {gates[0]: 0.0, gates[1]: 0.0, gates[2]: 0.0, state: 1.0})
        forget_bias = round(float(np.log(kept / (1 - kept))), 5) if 0 < kept < 1 else math.nan
        i, g, f, c = numbers = probes(4)
        expected = ELEMENTWISE["sigmoid"](f + forget_bias) * c + ELEMENTWISE["sigmoid"](i) * np.tanh(g)
        if not (
            kernel and bias and computes(term, dict(zip([*gates, state], numbers, strict=True)), expected)
        ):
            return None
        if len(joined.args) != 2 or joined.args[1].shape != term.shape:
            return None
        results = ((term.shape, term.dtype),) * 2
        cell = self._claimed(
            LSTMCell(kernel, bias, forget_bias), term, joined.args[0], state, joined.args[1], results=results
        )
        return cell and terms.item(cell, 0)


def _statistic_role(mean: Term, x: Term) -> str | None:
    (of,) = mean.args
    if of is x:
        return "mean"
    is_square = (
        of.op == "square"
        or (of.op == "pow" and of.args[1].number == 2)
        or (of.op == "mul" and of.args[0] is of.args[1])
    )
    if not is_square or of.args[0] is x:
        return "square" if is_square else None
    centered = of.args[0]
    is_centered = centered.op == "sub" and centered.args[0] is x and _unwrapped(centered.args[1]).args == (x,)
    return "var" if is_centered and _unwrapped(centered.args[1]).attrs.get("axes") == mean["axes"] else None


def _activation(term: Term) -> Term | None:
    if term.op in ELEMENTWISE and term.is_activation and (found := patterns.activation(term)):
        return applied(Activation(*found[1:]), term, found[0])
    return None


def _dropout(term: Term) -> Term | None:
    return (
        applied(Dropout(term["rate"], term["shared"]), term, *term.args, node=term["node"])
        if term.op == "dropout"
        else None
    )


def _softmax(term: Term) -> Term | None:
    """Written out, with or without its shift by the largest number."""
    if (
        term.op != "div"
        or term.args[0].op != "exp"
        or term.args[1].op != "sum"
        or term.args[1].args[0] is not term.args[0]
    ):
        return None
    x = term.args[0].args[0]
    if (
        x.op == "sub"
        and (top := x.args[1].behind("stop_gradient")).op == "max"
        and top.args[0] is x.args[0]
        and top.attrs == term.args[1].attrs
    ):
        x = x.args[0]
    return (
        make("softmax", [x], x.shape, x.dtype)
        if term.args[1].attrs == {"axes": (-1,), "keepdims": True}
        else None
    )


def _logsumexp(term: Term) -> Term | None:
    """TensorFlow shifts it by the largest number, where that is finite."""
    if term.op != "add" or term.args[0].op != "log" or (total := term.args[0].args[0]).op != "sum":
        return None
    if total.args[0].op != "exp" or (shifted := total.args[0].args[0]).op != "sub":
        return None
    x, shift = shifted.args
    if shift.op != "stop_gradient" or term.args[1].behind("reshape") is not shift:
        return None
    options = {"keepdims": True} if total["keepdims"] else {}
    return call(
        "nnx.logsumexp",
        [x],
        term.shape,
        axis=total["axes"] if total["axes"][1:] else total["axes"][0],
        **options,
    )


def _cross_entropy(term: Term) -> Term | None:
    if (
        term.op == "neg"
        and (total := term.args[0]).op == "sum"
        and total.attrs == {"axes": (-1,), "keepdims": False}
    ):
        for logs, labels in itertools.permutations(total.args[0].args) if total.args[0].op == "mul" else ():
            if logs.op == "log_softmax" and labels.shape == logs.shape:
                return make("cross_entropy", [logs.args[0], labels], term.shape, term.dtype)
    if term.op == "add" and term.args[1].op == "log1p":
        for edge in (edge for edge in cuts(term, most=14) if len(edge) == 1):  # its labels are one number
            softplus = np.logaddexp(patterns.GRID, 0)
            label = short(1 - value(term, {edge[0]: 1e6}) / 1e6)
            if label and computes(term, {edge[0]: patterns.GRID}, softplus - label * patterns.GRID, 1.0):
                labels = terms.broadcast(terms.const(label), term.shape)
                return make("sigmoid_cross_entropy", [edge[0], labels], term.shape, term.dtype)
        for edge in (edge for edge in cuts(term, most=14) if len(edge) == 2):
            for logits, labels in itertools.permutations(edge):
                given = {logits: patterns.GRID, labels: 0.3}
                if computes(term, given, np.logaddexp(patterns.GRID, 0) - 0.3 * patterns.GRID):
                    return make("sigmoid_cross_entropy", [logits, labels], term.shape, term.dtype)
    return None


def _plain_uses(
    owners: dict[str, Layer], constants: dict[str, np.ndarray], states: Collection[str]
) -> Callable[[Term], Term | None]:
    """A rule that makes each remaining variable, and each large constant, a read from the layer that holds it."""

    def rule(term: Term) -> Term | None:
        table = term.args[1].args[0] if term.op == "matmul" and term.args[1].op == "transpose" else term
        if table is not term and table.op == "read" and isinstance(table["layer"], Embed):
            return applied(table["layer"], term, term.args[0], method="attend")
        is_constant = term.op == "const" and math.prod(term.shape) > 16 and not term.sources
        if term.op != "weight" and not is_constant:
            return None
        name = term.name if is_constant else term["variable"]
        constants.update({name: term["value"]} if is_constant else {})
        layer = owners.setdefault(
            name,
            Parameter(
                Weight(name, term.shape),
                "constant" if is_constant else "state" if name in states else "weight",
            ),
        )
        role, held = next(pair for pair in layer.weights.items() if pair[1].variable == name)
        read = Term("read", (), held.shape, term.dtype, {"layer": layer, "role": role}, term.sources)
        return (
            terms.swapped(reshape(read, term.shape[::-1])) if held.transposed else reshape(read, term.shape)
        )

    return rule


def find_layers(
    roots: Sequence[Term], averages: Mapping[Term, Average], states: Collection[str]
) -> tuple[list[Term], dict[str, np.ndarray]]:
    """The same results, computed by layers, and the large constants that they need."""
    finder, constants = _Finder(averages), dict[str, np.ndarray]()
    for term in terms.walk(roots):  # a table that is also the last kernel belongs to its embedding
        finder.embedding(term)

    rules = (finder.mode, finder.embedding, finder.lstm, finder.norm, finder.product)
    roots = rewriting.rewrite_largest(
        roots, (*rules, _softmax, _logsumexp, _cross_entropy, _activation, _dropout)
    )
    roots = simplify(rewriting.rewrite(roots, [attention]))
    return simplify(rewriting.rewrite(roots, [_plain_uses(finder.owners, constants, states)])), constants

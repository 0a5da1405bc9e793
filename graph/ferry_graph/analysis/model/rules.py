"""An optimizer that Optax lacks, as a formula that is the same for weights of any shape."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ferry_graph.analysis.model import rewriting, terms
from ferry_graph.analysis.model.terms import ELEMENTWISE, FLOAT, REDUCTIONS, Term
from ferry_graph.analysis.model.updates import Stage, Unrecognized, Update

_MEAN, _SQUARE = "m = beta1 * m + (1 - beta1) * grad", "v = beta2 * v + (1 - beta2) * square(grad)"
_RATE = "rate = rate * sqrt(1 - power2) / (1 - power1)"
# For TensorFlow's Apply ops: the names of their slots, and their formulas. Plain Adam is not written this way.
_STOCK = {
    "Adam": (
        "m v power1 power2",
        _MEAN,
        _SQUARE,
        _RATE,
        "var = var - rate * (beta1 * m + (1 - beta1) * grad) / (sqrt(v) + epsilon)",
    ),
    "AdamWithAmsgrad": (
        "m v v_max power1 power2",
        _MEAN,
        _SQUARE,
        _RATE,
        "v_max = maximum(v_max, v)",
        "var = var - rate * m / (sqrt(v_max) + epsilon)",
    ),
    "AdaMax": (
        "m v power1",
        _MEAN,
        "v = maximum(beta2 * v, abs(grad))",
        "var = var - rate / (1 - power1) * m / (v + epsilon)",
    ),
    "Ftrl": (
        "accum linear",
        "before = accum ** (0 - rate_power)",
        "accum = accum + square(grad)",
        "linear = linear + grad - (accum ** (0 - rate_power) - before) / rate * var",
        "var = (clip(linear, 0 - l1, l1) - linear) / (accum ** (0 - rate_power) / rate + 2 * l2)",
    ),
    "ProximalAdagrad": (
        "accum",
        "accum = accum + square(grad)",
        "rate = rate / sqrt(accum)",
        "var = var - rate * grad",
        "var = sign(var) * maximum(abs(var) - rate * l1, 0) / (1 + rate * l2)",
    ),
}


@dataclass(frozen=True)
class Rule:
    arguments: tuple[Term, ...]  # the weight, its gradient and its slots
    results: tuple[Term, ...]  # the new weight and slots
    slots: tuple[str, ...] = field(compare=False)  # a name for each

    def __str__(self) -> str:
        return f"of its own, with {len(self.slots)} slots"


class Rules:
    """Equal formulas give equal rules."""

    def __init__(self) -> None:
        self._intern = rewriting.Interner()

    def stock(self, kind: str, inputs: Mapping[str, Term], slots: Sequence[Term]) -> Update:
        if kind not in _STOCK:
            raise Unrecognized(f"trains with {kind}, which ferry cannot write in Optax")
        names, *lines = _STOCK[kind]
        old = {**inputs, **dict(zip(names.split(), slots, strict=True))}
        values, kept = dict(old), [name for name in names.split() if not name.startswith("power")]
        for name, text in (line.split(" = ") for line in lines):
            values[name] = terms.formula(text, **values)
        if not (found := self.of(old["var"], {old[x]: values[x] for x in ("var", *kept)}, old["grad"], kept)):
            raise Unrecognized(f"trains with {kind}, and with settings that change")
        return found

    def of(
        self, weight: Term, new: Mapping[Term, Term], gradient: Term, names: Sequence[str] = ()
    ) -> Update | None:
        """It may work number by number, and on sums over a whole weight."""
        slots = [term for term in new if term is not weight]
        given = [weight, gradient, *slots]
        copies = {
            x: self._own(terms.leaf("argument", "weight", (), FLOAT, at=at)) for at, x in enumerate(given)
        }
        for term in terms.walk(new.values(), copies.__contains__):
            if term in copies:
                continue
            args = [copies[arg] for arg in term.args]
            if term.op in ("reshape", "broadcast", "densify") or (
                term.op == "minimum" and args[1].number == math.inf
            ):
                copies[term] = args[0]
            elif term.op in (*REDUCTIONS, "l2_loss") and set(term.shape) <= {1}:
                copies[term] = self._own(terms.make(term.op, args, (), term.dtype, axes=(), keepdims=False))
            elif term.op in ELEMENTWISE or (term.op in ("const", "step", "input") and not term.shape):
                copies[term] = self._own(
                    Term(term.op, tuple(args), (), term.dtype, term.attrs, term.sources - {"gradient"})
                )
            else:
                return None
        variables = [term["variable"] for term in slots]
        named = tuple(names or (name.rpartition("/")[2] for name in variables))
        rule = Rule(tuple(copies[x] for x in given), tuple(copies[new[x]] for x in (weight, *slots)), named)
        return Update((Stage("rule", (("rule", rule),)),), {str(at): x for at, x in enumerate(variables)})

    def _own(self, term: Term) -> Term:
        return self._intern(term, "", 0)

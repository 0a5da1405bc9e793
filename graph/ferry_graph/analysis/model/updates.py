"""One weight's update as a chain of stages, in Optax's terms: clipping, an optimizer's rule, decay and the rate."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ferry_graph.analysis.model import patterns, terms
from ferry_graph.analysis.model.patterns import GRID, computes, cuts, short, value
from ferry_graph.analysis.model.terms import Term

_PROBE_STEP, _PROBE_RATE = 7, 0.37


class Unrecognized(Exception):
    """What a step does that has no counterpart in Optax, as a clause."""


@dataclass(frozen=True)
class Stage:
    """Its settings are numbers and flags, or terms that follow from the step's number or from the batch."""

    name: str
    pairs: tuple[tuple[str, Any], ...] = ()
    lazy: bool = False  # whether it leaves the rows of a table alone that were not looked up

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.pairs)


def stage(name: str, **settings: Any) -> Stage:
    plain = {
        key: x if not isinstance(x, Term) or x.number is None else short(x.number, 7)
        for key, x in settings.items()
    }
    return Stage(name, tuple(plain.items()))


@dataclass(frozen=True)
class Update:
    stages: tuple[Stage, ...]
    slots: Mapping[str, str] = field(default_factory=dict)  # the variable for each field of Optax's state
    negated: tuple[str, ...] = ()  # the fields that Optax keeps with the other sign
    adam_offset: int = 0  # how many more steps Adam has counted than the run
    by_rows: bool = False  # whether a global norm takes its gradient before duplicate rows are summed


def stock_update(
    kind: str, inputs: Mapping[str, Term], slots: Sequence[str], nesterov: bool, step: Term
) -> Update | None:
    """For one of TensorFlow's Apply ops, if Optax has its like."""
    rate = stage("rate", learning_rate=inputs["rate"])
    if kind == "GradientDescent":
        return Update((rate,))
    if kind in ("Momentum", "KerasMomentum"):
        trace = stage("momentum", decay=inputs["momentum"], nesterov=nesterov)
        return Update((trace, rate) if kind == "Momentum" else (rate, trace), {"trace": slots[0]})
    if kind == "Adam" and not nesterov:
        adam = stage("adam", b1=inputs["beta1"], b2=inputs["beta2"], eps=inputs["epsilon"], correction="tf")
        powers = [term for term in terms.walk([inputs["slot"]]) if term.op == "pow"]
        offset = round(float(value(powers[0].args[1], {step: 0}))) - 1 if powers else 0
        return Update((adam, rate), {"mu": slots[0], "nu": slots[1]}, adam_offset=offset)
    if kind in ("Adagrad", "AdagradV2"):
        return Update((stage("adagrad", eps=inputs.get("epsilon", 0.0)), rate), {"sum_of_squares": slots[0]})
    if kind == "Adadelta":
        return Update(
            (stage("adadelta", rho=inputs["rho"], eps=inputs["epsilon"]), rate),
            {"e_g": slots[0], "e_x": slots[1]},
        )
    if kind in ("RMSProp", "CenteredRMSProp"):
        is_centered = kind != "RMSProp"
        rms = stage(
            "centered rms" if is_centered else "rms",
            decay=inputs["decay"],
            eps=inputs["epsilon"],
            eps_in_sqrt=True,
        )
        held = dict(zip(("mu", "nu") if is_centered else ("nu",), slots, strict=False))
        if inputs["momentum"].number == 0:
            return Update((rms, rate), held)
        trace = stage("momentum", decay=inputs["momentum"], nesterov=False)
        return Update((rms, rate, trace), {**held, "trace": slots[-1]}, ("trace",))
    return None


def _run(stages: Sequence[Stage], w: Any, g: Any, state: dict[str, Any], count: int, rate: float) -> Any:
    """What Optax would add to the weight. `state` is changed."""
    for each in stages:
        given = each.settings
        if each.name == "rate":
            g = -rate * g
        elif each.name == "decay":
            g = g + given["weight_decay"] * w
        elif each.name == "trust ratio":
            g = g * np.linalg.norm(np.ravel(w)) / np.linalg.norm(np.ravel(g))
        elif each.name == "momentum":
            state["trace"] = given["decay"] * state["trace"] + g
            g = given["decay"] * state["trace"] + g if given["nesterov"] else state["trace"]
        elif each.name == "rms":
            state["nu"] = given["decay"] * state["nu"] + (1 - given["decay"]) * g**2
            g = g / (
                np.sqrt(state["nu"] + given["eps"])
                if given["eps_in_sqrt"]
                else np.sqrt(state["nu"]) + given["eps"]
            )
        elif each.name == "adagrad":
            state["sum_of_squares"] = state["sum_of_squares"] + g**2
            g = g / (np.sqrt(state["sum_of_squares"]) + given["eps"])
        elif each.name == "adadelta":
            state["e_g"] = given["rho"] * state["e_g"] + (1 - given["rho"]) * g**2
            g = g * np.sqrt(state["e_x"] + given["eps"]) / np.sqrt(state["e_g"] + given["eps"])
            state["e_x"] = given["rho"] * state["e_x"] + (1 - given["rho"]) * g**2
        else:
            state["mu"] = given["b1"] * state["mu"] + (1 - given["b1"]) * g
            state["nu"] = given["b2"] * state["nu"] + (1 - given["b2"]) * g**2
            first, second = (1 - given[key] ** count if given["correction"] else 1 for key in ("b1", "b2"))
            epsilon = given["eps"] * (math.sqrt(second) if given["correction"] == "optax" else 1)
            g = math.sqrt(second) / first * state["mu"] / (np.sqrt(state["nu"]) + epsilon)
    return g


def _rules(
    decays: Sequence[float], numbers: Sequence[float]
) -> Iterator[tuple[tuple[str, ...], list[Stage]]]:
    """The chains that keep slots with these decays, each with its fields. `numbers` are the formula's constants."""
    rate, small = Stage("rate"), [0.0, *(number for number in numbers if 0 < number < 1)]
    if not decays:
        yield (), [rate]
    for flag in (False, True) if len(decays) == 1 else ():
        trace = stage("momentum", decay=decays[0], nesterov=flag)
        yield from ((("trace",), chain) for chain in ([trace, rate], [rate, trace]))
        yield from (
            (("nu",), [stage("rms", decay=decays[0], eps=eps, eps_in_sqrt=flag), rate]) for eps in small
        )
        yield from ((("sum_of_squares",), [stage("adagrad", eps=eps), rate]) for eps in small)
    for eps in small if len(decays) == 2 and max(decays) < 1 else ():
        yield ("e_g", "e_x"), [stage("adadelta", rho=decays[0], eps=eps), rate]
        for correction, decay, trust in itertools.product(("tf", "optax", None), small, (False, True)):
            chain = [stage("adam", b1=decays[0], b2=decays[1], eps=eps, correction=correction)]
            chain += [stage("decay", weight_decay=decay)] if decay else []
            yield ("mu", "nu"), [*chain, *([Stage("trust ratio")] if trust else []), rate]


def entries(new: Sequence[Term]) -> list[Term]:
    """The terms through which all that is known of gradients reaches these new values, the last first."""
    edge, found = set(new), list[Term]()
    while edge and (last := max(edge, key=lambda term: term.order)).op not in ("gradient", "accumulated"):
        edge = edge - {last} | {arg for arg in last.args if "gradient" in arg.sources}
        found += edge if len(edge) == 1 else ()
    return found


class HandWritten:
    """Tells an optimizer that is spelt out in plain ops by what it does to probes."""

    def __init__(self, step: Term, offsets: Sequence[int]) -> None:
        self._step, self._offsets = step, offsets
        self._known: dict[Any, tuple[list[Stage], tuple[str, ...], tuple[int, ...], int, int] | None] = {}

    def find(self, weight: Term, new: Mapping[Term, Term], gradient: Term) -> Update | None:
        """`new` has the next value of the weight and of each of its slots."""
        slots = [term for term in new if term is not weight]
        inside = _in_use_order([new[weight], *(new[slot] for slot in slots)], gradient)
        slots = sorted(slots, key=inside.index)
        rates = [
            term
            for term in inside
            if not term.shape and term.sources <= {"step", "input"} and term.dtype.kind == "f"
        ]
        formula = tuple((term.op if term is not gradient else "", term.number) for term in inside)
        if formula not in self._known:
            tries = (self._search(weight, slots, new, gradient, rates, offset) for offset in self._offsets)
            # With the wrong count, the bias correction would pass for a part of the rate.
            self._known[formula] = min(
                filter(None, tries), key=lambda x: len(terms.walk([rates[x[3]]])), default=None
            )
        if not (found := self._known[formula]):
            return None
        chain, fields, order, rate, offset = found
        stages = tuple(
            stage("rate", learning_rate=_positive(rates[rate])) if each.name == "rate" else each
            for each in chain
        )
        return Update(
            stages,
            {name: slots[at]["variable"] for name, at in zip(fields, order, strict=True)},
            adam_offset=offset,
        )

    def _search(
        self,
        weight: Term,
        slots: Sequence[Term],
        new: Mapping[Term, Term],
        gradient: Term,
        rates: Sequence[Term],
        offset: int,
    ) -> Any:
        """`offset` is how many more steps a bias correction would have counted than the run."""
        # Some of the probes are tiny, so that an epsilon shows.
        shape = (12, *[2] * (weight.rank - 1))[: weight.rank or 1]
        w, g, *held = patterns.probes(2 + len(slots), shape)
        sizes = np.geomspace(1e-9, 1, 12).reshape(-1, *[1] * (len(shape) - 1))
        g, held = g * sizes, [each * sizes**2 for each in held]
        fixed = {term: _PROBE_RATE for term in rates if term.op == "input"} | {
            self._step: _PROBE_STEP - offset
        }
        idle = fixed | dict.fromkeys([weight, gradient, *slots], 0.0)
        decays = [short(value(new[slot], idle | {slot: 1.0})) for slot in slots]
        numbers = sorted({short(term.number) for term in rates if term.number})
        for order in itertools.permutations(range(len(slots))):
            seen = []
            for term in rates:
                given = fixed | {weight: w, gradient: g} | dict(zip(slots, held, strict=True))
                given |= {term: _PROBE_RATE} if term.number is None else {}
                seen.append([value(new[weight], given) - w, *(value(new[slots[at]], given) for at in order)])
            for fields, chain in _rules([decays[at] for at in order], numbers):
                for rate, term in enumerate(rates):
                    state = {name: held[at] for name, at in zip(fields, order, strict=True)}
                    with np.errstate(all="ignore"):
                        change = _run(
                            chain,
                            w,
                            g,
                            state,
                            _PROBE_STEP + 1,
                            _PROBE_RATE if term.number is None else abs(term.number),
                        )
                        pairs = zip(seen[rate], [change, *state.values()], (1e-14, 0, 0), strict=False)
                        is_close = all(np.all(abs(x - y) <= 1e-4 * abs(y) + least) for x, y, least in pairs)
                        if is_close and np.isfinite(change).all():  # Keras's formulas hold an infinity
                            return chain, fields, order, rate, offset
        return None


def _positive(rate: Term) -> Term:
    """A formula may add minus the rate, which is then one constant."""
    return rate if rate.number is None else terms.const(abs(rate.number))


def _in_use_order(roots: Sequence[Term], gradient: Term) -> list[Term]:
    """Depth first, so that the same formula gives the same order for every weight."""
    found: dict[Term, None] = {}
    todo = list(roots)[::-1]
    while todo:
        if (term := todo.pop()) not in found:
            found[term] = None
            todo += () if term is gradient else term.args[::-1]
    return list(found)


def with_gradient(update: Update, weight: Term, gradient: Term, is_sparse: bool) -> Update:
    """Add the stages between `tf.gradients` and the optimizer."""
    while gradient.op != "gradient":
        if gradient.op == "densify":
            gradient, is_sparse = gradient.args[0], True
            continue
        if share := _share_of_towers(gradient):
            scaling = [stage("scale", step_size=share)] if share != 1 else []
            return replace(update, stages=(*scaling, *update.stages))
        found, gradient = _outermost(weight, gradient)
        by_rows = update.by_rows or (is_sparse and found.name == "global norm")
        update = replace(update, stages=(found, *update.stages), by_rows=by_rows)
    return update


def _share_of_towers(gradient: Term) -> float | None:
    """What it multiplies a sum of several losses' gradients by."""
    joins = ("add", "mul", "div", "reshape", "densify", "stack", "concat", "mean", "sum")
    behind = terms.walk([gradient], lambda term: term.op not in joins)
    towers = [term for term in behind if term.op == "gradient"]
    if len(towers) < 2 or any(term.op not in (*joins, "gradient", "const") for term in behind):
        return None
    share, given = (
        short(value(gradient, dict.fromkeys(towers, 1.0)) / len(towers), 7),
        patterns.probes(len(towers), ()),
    )
    return share if computes(gradient, dict(zip(towers, given, strict=True)), share * sum(given)) else None


def _outermost(weight: Term, gradient: Term) -> tuple[Stage, Term]:
    if gradient.op in ("shard_sum", "accumulated"):
        return Stage(gradient.op), gradient.args[0]
    for edge in cuts(gradient, lambda term: term.op in ("sqrt", "densify"), 12):
        x, *others = sorted(edge, key=lambda term: (term is weight or term.op in ("sqrt", "sum"), term.order))
        if x is gradient or "gradient" not in x.sources:
            continue
        if not others and (found := _by_value(gradient, x)):
            return found, x
        decay = short(value(gradient, {x: 0.0, weight: 1.0})) if others == [weight] else 0.0
        if decay and computes(gradient, {x: GRID, weight: 0.3}, GRID + decay * 0.3, 1.0):
            return stage("decay", weight_decay=decay), x
        if (norm := next((term for term in others if term.op == "sqrt"), None)) and (
            found := _by_norm(gradient, x, norm, others)
        ):
            return found, x
    raise Unrecognized(
        f"changes the gradient of {weight['variable']} at {gradient.name}, in a way that is none of Optax's"
    )


def _by_value(gradient: Term, x: Term) -> Stage | None:
    factor, limit = (short(value(gradient, {x: probe}), 7) for probe in (1.0, 1e30))
    if computes(gradient, {x: GRID}, factor * GRID) and limit > 1e20:
        return stage("scale", step_size=factor)
    return (
        stage("clip", max_delta=limit)
        if computes(gradient, {x: GRID}, np.clip(GRID, -limit, limit))
        else None
    )


def _by_norm(gradient: Term, x: Term, norm: Term, others: Sequence[Term]) -> Stage | None:
    norms = GRID[GRID > 0]
    given = {x: 0.5} | {term: norms if term is norm else norms**2 for term in others}
    limit = short(1e15 * value(gradient, dict.fromkeys(others, 1e15) | {x: 1.0}))
    if not computes(gradient, given, 0.5 * np.minimum(1, limit / norms)):
        return None
    summed = [
        term
        for term in terms.walk(
            [norm], lambda term: term.op in ("sum", "l2_loss") and term.args[0].op != "stack"
        )
        if term.op in ("sum", "l2_loss")
    ]
    return stage("global norm" if len(summed) > 1 else "norm", max_norm=limit)

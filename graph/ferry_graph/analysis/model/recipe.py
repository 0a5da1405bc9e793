"""How a step trains its model: what it differentiates, and what it does with each weight's gradient."""

from __future__ import annotations

import copy
import functools
import itertools
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ferry_graph import opsets, saving
from ferry_graph.analysis import model
from ferry_graph.analysis.candidates import is_gradient
from ferry_graph.analysis.model import patterns, rewriting, rules, terms, updates
from ferry_graph.analysis.model.lifting import Lifter
from ferry_graph.analysis.model.simplify import simplify
from ferry_graph.analysis.model.terms import INT, Term, elementwise
from ferry_graph.analysis.model.turns import Turn, find_turns
from ferry_graph.analysis.model.updates import Stage, Unrecognized, Update
from ferry_graph.analysis.optimizers import input_names, written
from ferry_graph.analysis.step import Step
from ferry_graph.graph import Node, in_order, node_name

_APPLY = re.compile(r"(?:Resource)?(Sparse)?Apply(\w+)")
# A row whose gradient is zero is not changed by these. The others must be told to skip it, if gradients are sparse.
_SAME_IF_SPARSE = ("adagrad", "rate")


@dataclass(frozen=True)
class Recipe:
    updates: Mapping[str, Update]  # by weight
    micro_batches: int
    reports_mean: bool  # of the micro-batches' losses, and not the last
    calls: Sequence[int]  # the places of the step's calls that compute its gradients

    @functools.cached_property
    def stages(self) -> dict[Stage, list[str]]:
        """One chain for all weights, with those that each stage applies to."""
        weights, before = dict[Stage, list[str]](), dict[Stage, list[Stage]]()
        for name, update in self.updates.items():
            for at, each in enumerate(update.stages):
                weights.setdefault(each, []).append(name)
                before.setdefault(each, []).extend(update.stages[at - 1 : at])
        try:
            return {each: weights[each] for each in in_order(before)}  # type: ignore[arg-type, index, misc]
        except ValueError:
            raise Unrecognized("treats its weights' gradients in different orders") from None


def steps_of(power: float, beta: float, number: int) -> int:
    """TensorFlow's Adam keeps a power of beta in place of a count. Once that is 0, any large count will do."""
    count = round(math.log(max(power, 1e-30)) / math.log(beta)) - 1
    return count if power > 1e-30 else max(count, number)


class Reader:
    """Reads a step. Its counters become terms of one `step`, which is `number` at the checkpoint,
    or else the global step.
    """

    def __init__(
        self,
        step: Step,
        number: int | None,
        shapes: Mapping[str, Sequence[int]] | None = None,
        state: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self._step, self._graph, self._number = step, step.graph, number or 0
        self._writes: dict[str, list[Node]] = {}
        for node in step.nodes:
            if opsets.writes(node.op):
                self._writes.setdefault(self._variable_of(node), []).append(node)
        self._offsets, self._turns = {0}, find_turns(self._graph, step.nodes)
        given = model.given(step.constants)
        plain = Lifter(self._graph, given, shapes)
        self._counter = terms.leaf("step", "step", (), INT)
        scalars = self._scalars(plain, state, number is None)
        self._counted = set(map(node_name, scalars))
        given |= scalars
        for first in step.carried:  # a state's variable has no shape where the batch's rows are open
            old, held = map(plain, self._graph.node(first).inputs)
            given[f"{held['variable']}:0"] = terms.leaf(
                "weight", "weight", tuple(map(int, old.shape)), held.dtype, **held.attrs
            )
        lift = Lifter(self._graph, given, shapes)
        self._sums = {} if self._turns[1:] else self._accumulators(lift)
        for tensor in (x for turn in self._turns for x in turn.objective):
            lift(tensor)
        given |= lift.longest_rows()
        summed = {
            name: terms.leaf("accumulated", "gradient", (), x.dtype, x) for name, x in self._sums.items()
        }
        given |= {
            f"{name}:0": term for name, term in summed.items() if "gradient" in self._sums[name].sources
        }
        self.lift = Lifter(self._graph, given, shapes)
        self._rules = rules.Rules()

    def _variable_of(self, write: Node) -> str:
        while opsets.writes((target := self._graph.node(written(self._graph, write))).op):
            write = target
        return target.name

    def _scalars(
        self, lift: Lifter, state: Mapping[str, np.ndarray] | None, finds_number: bool
    ) -> dict[str, Term]:
        """Single numbers in variables: settings that the step does not change, counters, and Adam's powers."""
        graph = self._graph
        names = [name for name in self._step.variables if graph.variables[name].shape == ()]
        state = saving.restore(graph, names) if state is None and graph.checkpoint else state or {}
        if finds_number and self._step.global_step in state:
            self._number = int(state[self._step.global_step or ""])
        found, powers = {}, dict[str, dict[str, tuple[float, float]]]()
        for name in names:
            old, initial = lift(f"{name}:0"), graph.variables[name].initial_value
            start = float(state[name]) if name in state else initial and lift(initial).number
            if not isinstance(start, float) or len(self._writes.get(name, ())) > 1:
                continue
            if any("Apply" in node.op for node in graph.consumers[name]):  # a weight, or one of its slots
                continue
            if name not in self._writes:
                found[name] = terms.const(start if old.dtype.kind != "i" else int(start), old.dtype)
                continue
            after = patterns.value(
                lift(f"{self._writes[name][0].name}:0"), {old: np.array([1.0, 3.0])}
            ).tolist()
            if after == [2, 4]:
                self._offsets.add(offset := int(start) - self._number)
                found[name] = (
                    terms.make("cast", [self._plus(offset)], (), old.dtype)
                    if old.dtype.kind == "f"
                    else self._plus(offset)
                )
            elif isinstance(after, list) and 0 < after[0] < 1 and math.isclose(after[1], 3 * after[0]):
                powers.setdefault(re.sub(r"beta\d", "", name), {})[name] = after[0], start
        for pair in powers.values():
            beta, power = max(pair.values())  # the smaller beta's power is soon 0
            self._offsets.add(offset := steps_of(power, beta, self._number) - self._number)
            count = terms.make("cast", [self._plus(offset + 1)], (), terms.FLOAT)
            found |= {name: elementwise("pow", beta, count) for name, (beta, _) in pair.items()}
        return {f"{name}:0": term for name, term in found.items()}

    def _plus(self, offset: int) -> Term:
        return elementwise("add", self._counter, offset) if offset else self._counter

    @property
    def _applying(self) -> int:
        """The call that changes the weights. Only moving averages come after it."""
        return max(
            at for at, call in enumerate(self._step.calls) if set(call.targets) - set(self._step.update_ops)
        )

    def _nodes_from(self, call: int) -> set[str]:
        return {
            node.name
            for node in self._graph.needed(x for each in self._step.calls[call:] for x in each.targets)
        }

    def _accumulators(self, lift: Lifter) -> dict[str, Term]:
        """For each variable that earlier calls of the step add to, what one call adds."""
        last = self._nodes_from(self._applying)
        found = {}
        for name, writes in self._writes.items():
            for write in (each for each in writes if each.name not in last and "Apply" not in each.op):
                if (new := lift(f"{write.name}:0")).op == "add" and new.args[0].op == "weight":
                    found[name] = new.args[1]
        return found

    def losses(self) -> tuple[list[Sequence[str]], str]:
        """For each turn, the tensors whose sum is differentiated. And the one that is reported."""
        objectives, reported = [turn.objective for turn in self._turns], self._step.loss
        if (
            "input" not in self.lift(reported).sources and self._sums
        ):  # a mean over micro-batches, from variables
            read = [term["variable"] for term in terms.walk([self.lift(reported)]) if term.op == "weight"]
            added = [
                self._sums[name] for name in read if name in self._sums and self._sums[name].is_activation
            ]
            reported = f"{added[0].name}:0" if added else objectives[0][0]
        own = _summands([self.lift(reported)])
        return [[reported] if own == _summands(list(map(self.lift, x))) else x for x in objectives], reported

    def recipes(self, found: model.Model, any_calls: bool = False) -> list[Recipe]:
        """One for each turn. With `any_calls`, the step's calls need not be in their order."""
        ran = [{node.name for node in self._graph.needed(call.targets)} for call in self._step.calls]
        if self._turns[1:]:
            for call, names in zip(self._step.calls[: self._applying + 1], ran, strict=False):
                if not any(turn.writes & names for turn in self._turns):
                    raise Unrecognized(
                        f"runs {call.targets[0]} between its turns, and that applies no gradient"
                    )
            return [self._recipe_of_turn(found, turn, ran) for turn in self._turns]
        readers = {at: call.targets for at, call in enumerate(self._step.calls) if call.inputs}
        if not any_calls and len(readers) > 1 and (not self._sums or len(set(readers.values())) > 1):
            raise Unrecognized(f"runs several ops that train in one step: {', '.join(self._step.train_ops)}")
        reports_mean = "input" not in self.lift(self._step.loss).sources
        return [Recipe(self._updates(found), max(len(readers), 1), reports_mean, list(readers))]

    def _recipe_of_turn(self, found: model.Model, turn: Turn, ran: Sequence[set[str]]) -> Recipe:
        calls = [at for at, names in enumerate(ran) if names & turn.writes]
        if any(not turn.writes <= ran[at] for at in calls):
            raise Unrecognized(
                f"trains in turns, and applies the gradients of {turn.objective[0]} in several calls"
            )
        own, foreign = copy.copy(self), {x for each in self._turns if each is not turn for x in each.writes}
        kept = ran[calls[0]].union(*ran[self._applying + 1 :]) - foreign
        own._writes = {
            name: nodes for name, x in self._writes.items() if (nodes := [y for y in x if y.name in kept])
        }
        trained = own._updates(found)
        # A schedule counts the turn's own updates, so a count that another turn keeps must keep pace with those.
        counters = [self._writes[x][0].name for x in self._counted & ran[calls[0]] & self._writes.keys()]
        places = [[at for at, names in enumerate(ran) if write in names] for write in counters]
        if others := [each for each in places if each != calls]:
            if any(each[1:] for each in (calls, *others)):
                raise Unrecognized(
                    "trains in turns, of which one follows the count of a turn that runs more or less often"
                )
            trained = _mapped(trained, _a_step_later) if others[0] < calls else trained
        return Recipe(trained, 1, False, calls)

    def _updates(self, found: model.Model) -> dict[str, Update]:
        held = {weight.variable for layer in found.layers for weight in layer.weights.values()}
        norms = [layer for layer in found.layers if isinstance(layer, model.layers.BatchNorm)]
        others = {*found.states, *(x.variable for layer in norms for x in (layer.mean, layer.var))}
        step = self.lift.own(self._counter)
        hand_written = updates.HandWritten(step, sorted(self._offsets))
        weights = held - others
        trained = {
            name: self._update(name, weights, hand_written, step) for name in self._writes if name in weights
        }
        if not trained:
            raise Unrecognized("trains no weight of its model")
        known = {
            *held,
            *self._counted,
            *self._sums,
            *(x for each in trained.values() for x in each.slots.values()),
        }
        for name in (name for name in self._writes if name not in known):
            if average := self._average(name, trained):
                weight, each = average
                old = trained[weight]
                trained[weight] = replace(
                    old, stages=(*old.stages, each), slots={**old.slots, "average": name}
                )
        return _mapped(trained, simplify)

    def left_out(self, found: model.Model, recipes: Sequence[Recipe]) -> list[str]:
        """The variables that the step writes, and that training does not read."""
        known = {
            *self._sums,
            *(weight.variable for layer in found.layers for weight in layer.weights.values()),
        }
        known |= {x for recipe in recipes for each in recipe.updates.values() for x in each.slots.values()}
        others = (self._graph.variables[name] for name in self._writes if name not in known)
        return [x.name for x in others if x.shape and not x.local and not self._is_idle_slot(x.name)]

    def _is_idle_slot(self, name: str) -> bool:
        """RMSProp keeps a momentum even if that is 0."""
        return any(node.op.endswith("RMSProp") for node in self._graph.consumers[name])

    def _new(self, name: str) -> Term:
        return self.lift(f"{self._writes[name][-1].name}:0")

    def _update(
        self, name: str, weights: Collection[str], hand_written: updates.HandWritten, step: Term
    ) -> Update:
        weight, write = self.lift(f"{name}:0"), self._writes[name][-1]
        if match := _APPLY.fullmatch(write.op):
            is_sparse, kind = match.groups()
            pairs = list(zip(input_names(write.op), write.inputs, strict=False))
            slots = [node_name(self._graph.origin(tensor)) for role, tensor in pairs if role == "slot"]
            inputs = {role: self.lift(tensor) for role, tensor in pairs if role != "indices"}
            nesterov = write.attrs.get("use_nesterov", False)
            if not (update := updates.stock_update(kind, inputs, slots, nesterov, step)):
                held = [self.lift(tensor) for role, tensor in pairs if role == "slot"]
                update = self._rules.stock(kind, inputs, held)
            update = updates.with_gradient(
                _lazy(update) if is_sparse else update, weight, inputs["grad"], bool(is_sparse)
            )
            return self._with_decay(update, weight, self._writes[name][:-1])
        new = {weight: self._new(name)}
        if "gradient" not in new[weight].sources:
            raise Unrecognized(f"changes {name} without a gradient, at {write.name}")
        read = terms.walk([new[weight]], lambda term: term.op == "accumulated")
        slots = [term["variable"] for term in read if term.op == "weight" and term is not weight]
        new |= {
            self.lift(f"{each}:0"): self._new(each)
            for each in slots
            if each in self._writes and each not in weights
        }
        is_lazy = any(self._writes[term["variable"]][-1].op.endswith("ScatterUpdate") for term in new)
        gradients = updates.entries(list(new.values()))
        known = ((x, hand_written.find(weight, new, x)) for x in gradients)
        own = ((x, self._rules.of(weight, new, x)) for x in gradients)
        error = Unrecognized(f"updates {name} by a rule that ferry cannot write, at {write.name}")
        for gradient, update in itertools.chain(known, own):
            try:
                if update:
                    return updates.with_gradient(
                        _lazy(update) if is_lazy else update, weight, gradient, "Scatter" in write.op
                    )
            except Unrecognized as unknown:
                error = unknown
        raise error

    def _with_decay(self, update: Update, weight: Term, earlier: Sequence[Node]) -> Update:
        """tf.contrib's AdamW and MomentumW shrink a weight before they update it."""
        for write in earlier:
            new = self.lift(f"{write.name}:0")
            shrink = patterns.short(1 - patterns.value(new, {weight: 1.0}))
            if not patterns.computes(new, {weight: patterns.GRID}, (1 - shrink) * patterns.GRID):
                raise Unrecognized(f"changes {weight['variable']} a second time, at {write.name}")
            update = replace(update, stages=(*update.stages, updates.stage("decay", weight_decay=-shrink)))
        return update

    def _average(self, name: str, trained: Mapping[str, Update]) -> tuple[str, Stage] | None:
        """`tf.train.ExponentialMovingAverage` of a weight, after its update."""
        write = self._writes[name][-1]
        new, shadow = self._new(name), self.lift(f"{name}:0")
        if new.op != "sub" or new.args[1].op != "mul" or is_gradient(write.name):
            return None
        gap, share = sorted(new.args[1].args, key=lambda term: -term.rank)
        if gap.op != "sub" or gap.args[0] is not shadow or not share.sources <= {"step"}:
            return None
        weight = gap.args[1].attrs.get("variable", "")
        is_later = write.name in self._nodes_from(self._applying + 1)
        if weight not in trained or not (
            is_later or self._writes[weight][-1] in self._graph.needed([write.name])
        ):
            return None
        if is_later:  # the step has been counted by then
            (share,) = _a_step_later([share])
        decay = (
            share.args[1]
            if share.op == "sub" and share.args[0].number == 1
            else elementwise("sub", 1.0, share)
        )
        return weight, updates.stage("average", decay=decay)


def _summands(roots: Sequence[Term]) -> set[Term]:
    """A constant among them has no gradient."""
    return {
        term for term in terms.walk(roots, lambda term: term.op != "add") if term.op != "add" and term.sources
    }


def _a_step_later(roots: Sequence[Term]) -> list[Term]:
    later = elementwise("add", terms.leaf("step", "step", (), INT), 1)
    return rewriting.rewrite_largest(roots, [lambda term: later if term.op == "step" else None])


def _lazy(update: Update) -> Update:
    return replace(
        update, stages=tuple(replace(x, lazy=x.name not in _SAME_IF_SPARSE) for x in update.stages)
    )


def _mapped(found: Mapping[str, Update], change: Callable[[Sequence[Term]], list[Term]]) -> dict[str, Update]:
    """With other terms for their schedules."""
    settings = (x for each in found.values() for part in each.stages for _, x in part.pairs)
    schedules = list(dict.fromkeys(x for x in settings if isinstance(x, Term)))
    new = dict(zip(schedules, change(schedules), strict=True))

    def changed(stage: Stage) -> Stage:
        return replace(stage, pairs=tuple((key, new.get(x, x)) for key, x in stage.pairs))

    return {name: replace(each, stages=tuple(map(changed, each.stages))) for name, each in found.items()}

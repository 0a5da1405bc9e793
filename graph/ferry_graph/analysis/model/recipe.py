"""How a step trains its model: what it differentiates, and what it does with each weight's gradient."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ferry_graph import opsets, saving
from ferry_graph.analysis import model
from ferry_graph.analysis.candidates import is_gradient
from ferry_graph.analysis.model import patterns, rewriting, terms, updates
from ferry_graph.analysis.model.lifting import Lifter
from ferry_graph.analysis.model.simplify import simplify
from ferry_graph.analysis.model.terms import INT, Term, elementwise
from ferry_graph.analysis.model.updates import Stage, Unrecognized, Update
from ferry_graph.analysis.optimizers import input_names, written
from ferry_graph.analysis.step import Step
from ferry_graph.graph import ALIASES, Graph, Node, in_order, node_name

_SEED = re.compile(r"(.*gradients(?:_\d+)?/)(Fill|grad_ys_\d+)")
_APPLY = re.compile(r"(?:Resource)?(Sparse)?Apply(\w+)")
# With sparse gradients the others leave the slots of unseen rows as they are, which Optax does not.
_SAME_IF_SPARSE = ("Adagrad", "AdagradV2")


@dataclass(frozen=True)
class Recipe:
    updates: Mapping[str, Update]  # by weight
    micro_batches: int
    reports_mean: bool  # of the micro-batches' losses, and not the last
    left_out: Sequence[str]  # variables that the step writes, and that training does not read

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


def find_objective(graph: Graph, nodes: Sequence[Node]) -> list[str]:
    """The tensors whose sum `tf.gradients` was called on. It names each of its ops after the one it differentiates."""
    seeds = [
        (node, match[1]) for node in nodes if node.op != "Const" and (match := _SEED.fullmatch(node.name))
    ]
    if len(seeds) != 1:
        raise Unrecognized(
            f"differentiates {len(seeds)} losses, not one" if seeds else "never calls tf.gradients"
        )
    (seed, prefix), names = seeds[0], dict[str, None]()
    for user in (reached := list(graph.consumers[seed.name])):
        match = re.match(r"(.+?)_grad(_\d+)?/", user.name.removeprefix(prefix))
        if match and match[1] in graph.nodes:
            names[match[1]] = None
        elif user.op in ALIASES:
            reached += graph.consumers[user.name]
    # A sum hands the seed on to its terms.
    inner = {node.name for name in names for node in graph.needed(graph.nodes[name].inputs)}
    return [f"{name}:0" for name in names if name not in inner]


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
        self._offsets = {0}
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
        self._sums = self._accumulators(Lifter(self._graph, given, shapes))
        summed = {
            name: terms.leaf("accumulated", "gradient", (), x.dtype, x) for name, x in self._sums.items()
        }
        given |= {
            f"{name}:0": term for name, term in summed.items() if "gradient" in self._sums[name].sources
        }
        self.lift = Lifter(self._graph, given, shapes)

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
        found, powers = {}, {}
        for name in names:
            old, initial = lift(f"{name}:0"), graph.variables[name].initial_value
            start = float(state[name]) if name in state else initial and lift(initial).number
            if not isinstance(start, float) or len(self._writes.get(name, ())) > 1:
                continue
            if name not in self._writes:
                found[name] = terms.const(start if old.dtype.kind != "i" else int(start), old.dtype)
                continue
            if "Apply" in self._writes[name][0].op:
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
                powers[name] = after[0], start
        if powers:  # the smaller beta's power is soon 0
            beta, power = max(powers.values())
            self._offsets.add(
                offset := round(math.log(power) / math.log(beta)) - 1 - self._number if power > 1e-30 else 0
            )
            count = terms.make("cast", [self._plus(offset + 1)], (), terms.FLOAT)
            found |= {name: elementwise("pow", beta, count) for name, (beta, _) in powers.items()}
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

    def losses(self) -> tuple[list[str], str]:
        """The tensors whose sum is differentiated, and the one that is reported."""
        parts, reported = find_objective(self._graph, self._step.nodes), self._step.loss
        if "input" not in self.lift(reported).sources:  # a mean over micro-batches, from variables
            read = [term["variable"] for term in terms.walk([self.lift(reported)]) if term.op == "weight"]
            added = [
                self._sums[name] for name in read if name in self._sums and self._sums[name].is_activation
            ]
            reported = f"{added[0].name}:0" if added else parts[0]
        is_same = _summands([self.lift(reported)]) == _summands(list(map(self.lift, parts)))
        return [reported] if is_same else parts, reported

    def recipe(self, found: model.Model, any_calls: bool = False) -> Recipe:
        """With `any_calls`, the step's calls need not be in their order."""
        held = {weight.variable: layer for layer in found.layers for weight in layer.weights.values()}
        moving = {
            x.variable
            for layer in held.values()
            if isinstance(layer, model.layers.BatchNorm)
            for x in (layer.mean, layer.var)
        }
        step = self.lift.own(self._counter)
        hand_written = updates.HandWritten(step, sorted(self._offsets))
        trained = {
            name: self._update(name, held, hand_written, step)
            for name in held
            if name in self._writes and name not in {*moving, *found.states}
        }
        if not trained:
            raise Unrecognized("trains no weight of its model")
        known = {
            *held,
            *self._counted,
            *self._sums,
            *(name for each in trained.values() for name in each.slots.values()),
        }
        left_out = []
        for name in (name for name in self._writes if name not in known):
            if average := self._average(name, trained, step):
                weight, each = average
                old = trained[weight]
                trained[weight] = replace(
                    old, stages=(*old.stages, each), slots={**old.slots, "average": name}
                )
            elif (
                not self._graph.variables[name].local
                and self._graph.variables[name].shape
                and not self._is_idle_slot(name)
            ):
                left_out.append(name)
        readers = [call for call in self._step.calls if call.inputs]
        if (
            not any_calls
            and len(readers) > 1
            and (not self._sums or len({call.targets for call in readers}) > 1)
        ):
            raise Unrecognized(f"runs several ops that train in one step: {', '.join(self._step.train_ops)}")
        return Recipe(
            _simplified(trained),
            max(len(readers), 1),
            "input" not in self.lift(self._step.loss).sources,
            left_out,
        )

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
            if is_sparse and kind not in _SAME_IF_SPARSE:
                raise Unrecognized(
                    f"updates only some rows of {name}'s slots, with {write.op} ({write.name})"
                )
            pairs = list(zip(input_names(write.op), write.inputs, strict=False))
            slots = [node_name(self._graph.origin(tensor)) for role, tensor in pairs if role == "slot"]
            inputs = {role: self.lift(tensor) for role, tensor in pairs if role != "indices"}
            update = updates.stock_update(kind, inputs, slots, write.attrs.get("use_nesterov", False), step)
            update = updates.with_gradient(update, weight, inputs["grad"], bool(is_sparse))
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
        update, gradient = hand_written.find(weight, new)
        return updates.with_gradient(update, weight, gradient, "Scatter" in write.op)

    def _with_decay(self, update: Update, weight: Term, earlier: Sequence[Node]) -> Update:
        """tf.contrib's AdamW and MomentumW shrink a weight before they update it."""
        for write in earlier:
            new = self.lift(f"{write.name}:0")
            shrink = patterns.short(1 - patterns.value(new, {weight: 1.0}))
            if not patterns.computes(new, {weight: patterns.GRID}, (1 - shrink) * patterns.GRID):
                raise Unrecognized(f"changes {weight['variable']} a second time, at {write.name}")
            update = replace(update, stages=(*update.stages, updates.stage("decay", weight_decay=-shrink)))
        return update

    def _average(self, name: str, trained: Mapping[str, Update], step: Term) -> tuple[str, Stage] | None:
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
            (share,) = rewriting.rewrite_largest(
                [share],
                [lambda x: elementwise("add", terms.leaf("step", "step", (), INT), 1) if x is step else None],
            )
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


def _simplified(found: Mapping[str, Update]) -> dict[str, Update]:
    schedules = list(
        {
            x: None
            for each in found.values()
            for part in each.stages
            for _, x in part.pairs
            if isinstance(x, Term)
        }
    )
    simple = dict(zip(schedules, simplify(schedules), strict=True))
    return {
        name: replace(
            each,
            stages=tuple(
                Stage(part.name, tuple((key, simple.get(x, x)) for key, x in part.pairs))
                for part in each.stages
            ),
        )
        for name, each in found.items()
    }

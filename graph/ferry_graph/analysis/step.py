"""A graph's training step: which ops run, in which calls, on which inputs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ferry_core.errors import UserError, some
from ferry_graph import carrying, opsets, saving
from ferry_graph.analysis import candidates, modes, recurrence
from ferry_graph.analysis.candidates import Update
from ferry_graph.analysis.optimizers import Optimizer, find_optimizers, written
from ferry_graph.feeding import Call, as_constants, deal
from ferry_graph.graph import ALIASES, Graph, Node, needed, node_name, tensor_name
from ferry_graph.inputs import Input, describe, find_inputs

AUTO, NONE = "auto", "none"  # values of `update_ops` and `carry`


class Choice(UserError):
    """The graph does not decide `flag`. It may be one of `choices`, and `example` is a value that would do."""

    def __init__(
        self, cause: str, graph: Graph, flag: str, choices: Sequence[str], hint: str = "", example: str = ""
    ) -> None:
        listed = f": {some(choices, limit=12)}" if choices else ""
        super().__init__(cause + listed, graph.path, hint=hint or f"name it with --{flag}")
        self.flag, self.choices, self.example = flag, tuple(choices), example or next(iter(choices), "NAME")


Ask = Callable[[Choice], None]  # if it returns, the search goes on with any answer


def refuse(choice: Choice) -> None:
    raise choice


@dataclass(frozen=True, eq=False)
class Computation:
    """Calls of a graph that run one after the other. It need not train anything."""

    graph: Graph
    calls: tuple[Call, ...]
    constants: Mapping[str, np.ndarray] = field(default_factory=dict)  # fed to every call

    @cached_property
    def inputs(self) -> tuple[Input, ...]:
        return tuple(dict.fromkeys(each for call in self.calls for each in call.inputs))

    @cached_property
    def nodes(self) -> list[Node]:
        """Those that run, and the inputs."""
        wanted = [name for call in self.calls for name in (*call.targets, *call.fetches)]
        return self.graph.needed(wanted, self.constants)

    @property
    def variables(self) -> list[str]:
        return [node.name for node in self.nodes if node.name in self.graph.variables]

    def feeds(self, batch: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Check one step's arrays, and deal them to the calls: see `deal`. A key is a tensor, a node or a feature."""
        features = {each.feature: each.name for each in self.inputs}
        given = {features.get(key) or tensor_name(key): value for key, value in batch.items()}
        return deal(
            self.graph, self.calls, {name: given[name] for name in given if node_name(name) in self._names}
        )

    @cached_property
    def _names(self) -> set[str]:
        return {node.name for node in self.nodes}


@dataclass(frozen=True, eq=False, kw_only=True)
class Step(Computation):
    """A computation that trains."""

    loss: str
    optimizers: tuple[Optimizer, ...] = ()
    learning_rate: str | None = None  # the tensor that is reported
    global_step: str | None = None  # a variable that the step advances
    update_ops: tuple[str, ...] = ()  # among the calls' targets, those that run beside the train ops
    left_out: tuple[str, ...] = ()  # other ops that change its variables, and that the user has left out
    modes: Mapping[str, bool] = field(default_factory=dict)  # the switches that are set to training
    carried: Mapping[str, str] = field(default_factory=dict)  # initial states, each with its final state

    @property
    def train_ops(self) -> tuple[str, ...]:
        others = {*self.update_ops, *map(carrying.keeper, self.carried)}
        calls = ("+".join(name for name in call.targets if name not in others) for call in self.calls)
        return tuple(filter(None, calls))

    @property
    def defaults(self) -> list[str]:
        """The placeholders that have their default, unless a batch has them."""
        return [f"{node.name}:0" for node in self.nodes if node.op == "PlaceholderWithDefault"]


def find_step(
    graph: Graph,
    loss: str | None = None,
    train_ops: Sequence[str] | None = None,
    feeds: Mapping[str, Any] | None = None,
    learning_rate: float | None = None,
    *,
    update_ops: Sequence[str] | None = None,
    carry: str | Mapping[str, str] | None = None,
    batched: Collection[str] = (),
    ask: Ask = refuse,
) -> Step:
    """Find what is not given, or raise `Choice`. The arguments are the flags of `ferry graph train`.

    Each of `train_ops` is one call; "a+b" runs two ops in one. `feeds` gives tensors the same value in every step.
    `batched` are the tensors that the batches will give.
    """
    constants = _as_feeds(graph, feeds or {})
    updates = candidates.find_updates(graph)
    targets = [
        [graph.node(name).name for name in call.split("+")]
        for call in train_ops or _train_ops(graph, updates, ask)
    ]
    trained = graph.needed(name for call in targets for name in call)
    loss = describe(graph, tensor_name(loss)).name if loss else _loss(graph, trained, ask)
    optimizers = find_optimizers(graph, trained)
    if learning_rate is not None:
        rates = [each.learning_rate for each in optimizers if each.learning_rate]
        if not rates or len(rates) < len(optimizers):
            hint = "replace its tensor with --feed=NAME=VALUE"
            raise UserError("has an update whose learning rate ferry cannot find", graph.path, hint=hint)
        constants |= as_constants(graph, {x: learning_rate for rate in rates for x in _reads(graph, rate)})
    rate = _reported_rate(graph, optimizers, trained)
    fetches: list[list[str]] = [[] for _ in targets]
    fetches[-1].append(loss)
    if rate:
        fetches[_last_with(graph, targets, {node_name(rate)}) or 0].append(rate)

    added = _update_ops(graph, updates, trained, update_ops, ask)
    later = _place(graph, added, targets, trained)
    wanted = [loss, *later, *(name for call in targets for name in call)]
    fed = {*constants, *map(tensor_name, batched)}
    nodes = graph.needed(wanted, fed)
    switches = _modes(graph, needed(graph.nodes, wanted, fed, stop=()), ask)  # one may choose among pipelines
    constants |= as_constants(
        graph, {x: on for name, on in switches.items() for x in _reads(graph, f"{name}:0")}
    )
    carried = _carried(graph, nodes, carry, ask)
    graph = carrying.carried(graph, carried)
    for first in carried:
        for call in (call for call in targets if graph.node(first) in graph.needed(call)):
            call.append(carrying.keeper(first))

    planned = [*zip(targets, fetches, strict=True), *([(later, [])] if later else [])]
    names = {node.name for node in graph.needed(wanted)}
    return Step(
        graph,
        tuple(
            Call(tuple(ops), tuple(got), find_inputs(graph, [*ops, *got], constants)) for ops, got in planned
        ),
        constants,
        loss=loss,
        optimizers=optimizers,
        learning_rate=rate,
        global_step=candidates.find_global_step(graph, [node for node in nodes if may_write(graph, node)]),
        update_ops=tuple(added),
        left_out=tuple(
            each.op
            for each in updates
            if each.op not in names and any(not graph.variables[x].local for x in each.variables & names)
        ),
        modes=switches,
        carried=carried,
    )


def some_step(graph: Graph) -> tuple[Step, dict[str, Choice]]:
    """A step to look at, and what is left to the user, by flag. If there are several train ops, it runs them all."""
    choices: list[Choice] = []
    return find_step(graph, ask=choices.append), {each.flag: each for each in choices}


def may_write(graph: Graph, node: Node) -> bool:
    return (
        opsets.writes(node.op)
        or node.op in graph.functions
        or bool(graph.functions and node.attrs.functions())
    )


def _reads(graph: Graph, tensor: str) -> list[str]:
    """The tensor or, if it is a variable, whatever reads it."""
    node = graph.node(tensor)
    if node.op not in opsets.VARIABLES:
        return [tensor]
    if node.op != "VarHandleOp":
        return [f"{each.name}:0" for each in graph.consumers[node.name] if each.op == "Identity"] or [tensor]
    handles = [node]
    for handle in handles:
        handles += [each for each in graph.consumers[handle.name] if each.op in ALIASES]
    return [
        f"{each.name}:0"
        for handle in handles
        for each in graph.consumers[handle.name]
        if each.op == "ReadVariableOp"
    ]


def _as_feeds(graph: Graph, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """A resource variable has no value of its own to replace, only reads."""
    given: dict[str, Any] = {}
    for name, value in feeds.items():
        given |= dict.fromkeys(_reads(graph, name) if graph.node(name).op == "VarHandleOp" else [name], value)
    return as_constants(graph, given)


def _train_ops(graph: Graph, updates: Sequence[Update], ask: Ask) -> list[str]:
    changing = [each for each in updates if any(graph.variables[name].trainable for name in each.variables)]
    training = [each.op for each in updates if each.trains] or [each.op for each in changing]
    if not training:
        hint = "was it saved for evaluation or serving?"
        raise Choice("has no op that trains", graph, "train_op", [], hint)
    if len(training) > 1:
        # An op that reads no data and applies no gradient, but writes what the others write, resets their sums.
        sums = {name for each in updates if each.trains for name in each.variables}
        resets = [each.op for each in updates if not each.trains and len(each.variables & sums) > 1]
        training = resets + training
        hint = "list those of one step in order, each as often as it runs: --train_op=A,B,B,C"
        ask(Choice("has several ops that train", graph, "train_op", training, hint, ",".join(training)))
    return training


def _loss(graph: Graph, trained: Sequence[Node], ask: Ask) -> str:
    names = [node.name for node in trained]
    losses = candidates.find_losses(graph, names, set(names))
    if len(losses) != 1:
        cause = "has several losses" if losses else "does not mark its loss"
        ask(Choice(cause, graph, "loss", losses or [x.inputs[1] for x in graph.of_type("ScalarSummary")]))
    return next(iter(losses), None) or f"{next(name for name in names if name in graph.variables)}:0"


def _reported_rate(graph: Graph, optimizers: Sequence[Optimizer], trained: Sequence[Node]) -> str | None:
    names = {node.name for node in trained}
    reads = (x for each in optimizers if each.learning_rate for x in _reads(graph, each.learning_rate))
    return next((name for name in reads if node_name(name) in names), None)


def _last_with(graph: Graph, targets: Sequence[Sequence[str]], names: set[str]) -> int | None:
    """The last call that runs all these nodes."""
    runs = (
        at for at in reversed(range(len(targets))) if names <= {x.name for x in graph.needed(targets[at])}
    )
    return next(runs, None)


def _update_ops(
    graph: Graph, updates: Sequence[Update], trained: Sequence[Node], given: Sequence[str] | None, ask: Ask
) -> list[str]:
    certain, possible = ([each.op for each in x] for x in candidates.other_updates(graph, updates, trained))
    if possible and not given:
        hint = f"--update_ops=A,B runs those in each step, and --update_ops={AUTO} leaves them out"
        cause = "has other ops that change the step's variables, and does not say when they ran"
        ask(Choice(cause, graph, "update_ops", possible, hint, AUTO))
    named = [graph.node(name).name for name in given or () if name not in (AUTO, NONE)]
    return list(dict.fromkeys(named if NONE in (given or ()) else certain + named))


def _place(graph: Graph, ops: Sequence[str], targets: list[list[str]], trained: Sequence[Node]) -> list[str]:
    """Add each op to the call that has its batch. Returns those that only follow the new weights, in a later call."""
    changed = {written(graph, node) for node in trained if opsets.writes(node.op)}
    names, calls, later = {node.name for node in trained}, [list(call) for call in targets], []
    for op in ops:
        above = graph.needed([op])
        if any(node.op in opsets.SOURCES for node in above):
            at = _last_with(graph, calls, {node.name for node in above} & names)
            targets[-1 if at is None else at].append(op)
        elif any(node.name in changed for node in above):
            later.append(op)
        else:
            targets[-1].append(op)
    return later


def _modes(graph: Graph, nodes: Sequence[Node], ask: Ask) -> dict[str, bool]:
    """The value of each switch between training and inference. A setting that may have had another is a choice."""
    changed = {written(graph, node) for node in nodes if opsets.writes(node.op)}
    used = {node_name(name) for node in nodes for name in node.used_inputs} - changed
    found, unknown = {}, {}
    for node in (node for node in nodes if node.name in used and _is_setting(graph, node)):
        if (value := modes.training_value(graph, nodes, node)) is not None:
            found[node.name] = value
        elif (now := _doubtful_value(graph, node)) is not None:
            unknown[node.name] = now
    if unknown:
        ask(unknown_settings(graph, unknown, "these"))
    return found


def unknown_settings(graph: Graph, values: Mapping[str, object], whose: str) -> Choice:
    listed = [f"{name}={value}" for name, value in values.items()]
    hint = "give each the value that it had in training with --feed=NAME=VALUE, even if that is the one shown"
    cause = f"does not record what the program gave {whose} settings, which would now be"
    return Choice(cause, graph, "feed", listed, hint, ",".join(f"{name}=VALUE" for name in values))


def _is_setting(graph: Graph, node: Node) -> bool:
    if node.name in graph.variables:
        return graph.variables[node.name].shape == ()
    is_fed = node.op in (*opsets.PLACEHOLDERS, "PlaceholderWithDefault")
    return is_fed and node.attrs["dtype"].kind in "biuf" and not describe(graph, f"{node.name}:0").shape


def _doubtful_value(graph: Graph, node: Node) -> str | None:
    """A placeholder is there to be fed. A variable has its last value, which counts unless evaluation left it so."""
    if node.op == "PlaceholderWithDefault":
        value = graph.constant(node.inputs[0])
        if value is None or value.shape or (modes.sets_dropout(graph, node) and 0 < value < 1):
            return None
        return str(value[()]).lower()
    if node.op not in opsets.VARIABLES or not graph.checkpoint:
        return None
    if node.attrs["dtype"].kind != "b" and not modes.sets_dropout(graph, node):
        return None
    saved = saving.restore(graph, [node.name]).get(node.name)
    return str(saved[()]).lower() if saved is not None and saved in (0, 1) else None


def _carried(
    graph: Graph, nodes: Sequence[Node], given: str | Mapping[str, str] | None, ask: Ask
) -> dict[str, str]:
    if isinstance(given, Mapping):
        return {tensor_name(first): tensor_name(last) for first, last in given.items()}
    if given == NONE:
        return {}
    if given not in (None, AUTO):
        raise UserError(f"--carry takes {AUTO}, {NONE} or INITIAL=FINAL, not {given!r}")
    found = recurrence.find_states(graph, nodes)
    if found and given is None:
        hint = (
            f"--carry={AUTO} starts each step from the last one's final state, and --carry={NONE} from zeros"
        )
        cause = "has a recurrent state, and does not say whether the program carried it from step to step"
        ask(Choice(cause, graph, "carry", [f"{a}={b}" for a, b in found.items()], hint, "AUTO_OR_NONE"))
        return {}
    if given and not found:
        hint = "name its tensors with --carry=INITIAL=FINAL"
        raise UserError("has no recurrent state that ferry can find", graph.path, hint=hint)
    return found

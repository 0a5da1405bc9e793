"""A graph's training step: which ops run, in which calls, on which inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ferry_core.errors import UserError
from ferry_graph import opsets
from ferry_graph.analysis import candidates
from ferry_graph.analysis.inputs import Input, describe, find_inputs
from ferry_graph.analysis.optimizers import Optimizer, find_optimizers
from ferry_graph.feeding import Call, as_constants, deal
from ferry_graph.graph import ALIASES, Graph, Node, node_name, tensor_name

_LISTED = 12  # choices in one message


class Choice(UserError):
    """The graph does not decide `flag`, which is "loss" or "train_op". It may be one of `choices`."""

    def __init__(self, cause: str, graph: Graph, flag: str, choices: Sequence[str], hint: str = "") -> None:
        listed = f": {', '.join(choices[:_LISTED])}{', ...' * (len(choices) > _LISTED)}" if choices else ""
        super().__init__(cause + listed, graph.path, hint=hint or f"name it with --{flag}")
        self.flag, self.choices = flag, tuple(choices)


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
    left_out: tuple[str, ...] = ()  # other ops that change weights or moving statistics, and are not run

    @property
    def train_ops(self) -> tuple[str, ...]:
        return tuple("+".join(call.targets) for call in self.calls)

    @property
    def defaults(self) -> list[str]:
        """Placeholders that keep their default, such as an `is_training` that the program may have fed."""
        return [f"{node.name}:0" for node in self.nodes if node.op == "PlaceholderWithDefault"]


def find_step(
    graph: Graph,
    loss: str | None = None,
    train_ops: Sequence[str] | None = None,
    feeds: Mapping[str, Any] | None = None,
    learning_rate: float | None = None,
) -> Step:
    """Find what is not given, or raise `Choice`.

    Each of `train_ops` is one call; "a+b" runs two ops in one. `feeds` gives tensors the same value in every step.
    """
    constants = as_constants(graph, feeds or {})
    updates = candidates.find_updates(graph)
    targets = [
        tuple(graph.node(name).name for name in call.split("+"))
        for call in train_ops or [_train_op(graph, updates)]
    ]
    nodes = graph.needed(name for call in targets for name in call)
    names = {node.name for node in nodes}
    loss = describe(graph, tensor_name(loss)).name if loss else _loss(graph, names)
    optimizers = find_optimizers(graph, nodes)
    rates = [each.learning_rate for each in optimizers if each.learning_rate]
    if learning_rate is not None:
        if not rates or len(rates) < len(optimizers):
            hint = "replace its tensor with --feed=NAME=VALUE"
            raise UserError("has an update whose learning rate ferry cannot find", graph.path, hint=hint)
        replaced = [name for rate in rates for name in _reads(graph, rate)]
        constants |= as_constants(graph, dict.fromkeys(replaced, learning_rate))
    rate = next((name for each in rates for name in _reads(graph, each) if node_name(name) in names), None)
    fetches: list[list[str]] = [[] for _ in targets]
    fetches[-1].append(loss)
    if rate:
        users = [at for at, call in enumerate(targets) if graph.node(rate) in graph.needed(call)]
        fetches[users[-1]].append(rate)
    calls = tuple(
        Call(call, tuple(fetched), find_inputs(graph, [*call, *fetched], constants))
        for call, fetched in zip(targets, fetches, strict=True)
    )
    writers = [node for node in nodes if may_write(graph, node)]
    left_out = tuple(
        each.op
        for each in updates
        if each.op not in names and any(not graph.variables[name].local for name in each.variables & names)
    )
    return Step(
        graph,
        calls,
        constants,
        loss=loss,
        optimizers=optimizers,
        learning_rate=rate,
        global_step=candidates.find_global_step(graph, writers),
        left_out=left_out,
    )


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


def _train_op(graph: Graph, updates: list[candidates.Update]) -> str:
    changing = [each for each in updates if any(graph.variables[name].trainable for name in each.variables)]
    training = [each.op for each in updates if each.trains] or [each.op for each in changing]
    if not training:
        raise Choice(
            "has no op that trains", graph, "train_op", [], "was it saved for evaluation or serving?"
        )
    if len(training) > 1:
        # An op that reads no data and applies no gradient, but writes what the others write, resets their sums.
        sums = {name for each in updates if each.trains for name in each.variables}
        resets = [each.op for each in updates if not each.trains and len(each.variables & sums) > 1]
        hint = "list those of one step in order, each as often as it runs: --train_op=A,B,B,C"
        raise Choice("has several ops that train", graph, "train_op", resets + training, hint)
    return training[0]


def _loss(graph: Graph, step: set[str]) -> str:
    losses = candidates.find_losses(graph, [name for name in graph.nodes if name in step], step)
    if len(losses) == 1:
        return losses[0]
    logged = [node.inputs[1] for node in graph.of_type("ScalarSummary")]
    raise Choice(
        "has several losses" if losses else "does not mark its loss", graph, "loss", losses or logged
    )

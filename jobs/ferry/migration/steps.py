"""An old run's training step: its graph, with what only the program knew filled in from the flags."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ferry.graph.options import Choices
from ferry.graph.prepare import choose_step
from ferry.migration.old import OldRun
from ferry_core import events, options
from ferry_core.errors import UserError
from ferry_graph import Choice, Graph, Step, opsets, restore
from ferry_graph.analysis import candidates
from ferry_graph.analysis.anatomy import Anatomy


@dataclass(frozen=True)
class Chosen:
    step: Step
    choices: Choices  # with which `ferry graph train` finds the same step
    feeds: dict[str, Any]


def choose(old: OldRun, emit: events.Emit) -> Chosen | None:
    """None if the graph does not train, as one saved for sampling, and the run can do without it."""
    graph = old.graph
    assert graph
    names = {flag.name for flag in options.declared(Choices)} - {"learning_rate"}
    choices = options.build(Choices, {name: old.given[name] for name in old.given if name in names})

    def unless_it_may_be_the_rate(choice: Choice) -> None:
        if choice.flag != "feed":
            raise choice

    try:
        step, _ = choose_step(graph, choices, events.ignore, ask=unless_it_may_be_the_rate)
    except Choice as choice:
        if choice.flag == "train_op" and not choice.choices and old.kind != "graph":
            return None
        if choice.flag != "train_op" or not _accumulates(graph, choice):
            raise
        reset, add, apply = choice.choices
        choices = replace(choices, train_op=(reset, *[add] * _accumulated(old, graph, emit), apply))
        step, _ = choose_step(graph, choices, events.ignore, ask=unless_it_may_be_the_rate)
    if old.kind == "gpt2" and (rate := _programs_rate(old, step, emit)) is not None:
        choices = replace(choices, learning_rate=rate)
    step, feeds = choose_step(graph, choices, events.ignore)
    return Chosen(step, choices, feeds)


def _accumulates(graph: Graph, choice: Choice) -> bool:
    """Whether its ops are one that clears some sums, one that adds gradients to them, and one that trains."""
    updates = {each.op: each for each in candidates.find_updates(graph)}
    if len(choice.choices) != 3:
        return False
    reset, add, apply = (updates[name] for name in choice.choices)
    return not reset.trains and reset.variables == add.variables and not apply.variables & add.variables


def _accumulated(old: OldRun, graph: Graph, emit: events.Emit) -> int:
    count = old.stated("accumulate_gradients")
    if count is None and (count := old.trainer.defaults.get("accumulate_gradients")):
        text = f"the graph does not record how many batches it accumulates; {old.trainer.name}'s default is {count}"
        emit(events.Note(f"{text}, and --accumulate_gradients gives another", warning=True))
    if count is None:
        cause = "accumulates gradients, and does not record over how many batches"
        raise UserError(cause, graph.path, hint="give --accumulate_gradients to `ferry migrate`")
    return count


def _programs_rate(old: OldRun, step: Step, emit: events.Emit) -> float | None:
    """The rate, if the program fed it or kept setting it, so that the graph alone would not go on with it."""
    graph, tensor = step.graph, step.optimizers[0].learning_rate if step.optimizers else None
    if tensor is None or tensor in step.constants:
        return None
    node = graph.node(tensor)
    is_set = node.op in {*opsets.PLACEHOLDERS, *opsets.VARIABLES, "PlaceholderWithDefault"}
    is_set &= node.name not in Anatomy(step).writes
    if not is_set and not (old.stated("learning_rate_cos") and step.global_step is None):
        return None
    text = "the program set the rate from outside the graph, so a schedule in its code cannot be seen"
    emit(events.Note(text, warning=True))
    rate = old.stated("learning_rate")
    if rate is None and node.name in graph.variables and (saved := restore(graph, [node.name])):
        return float(str(saved[node.name][()]))
    return old.default_rate() if rate is None else rate

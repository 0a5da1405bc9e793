"""What a step is fed that is no data, and so becomes a part of the project's code."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ferry_graph.analysis import dropout, model
from ferry_graph.analysis.model import terms
from ferry_graph.analysis.model.lifting import Lifter
from ferry_graph.analysis.step import Step
from ferry_graph.graph import tensor_name
from ferry_graph.inputs import find_inputs
from ferry_graph.runner import Batch


def with_early_loss(step: Step) -> Step:
    """Where a step's last call only applies accumulated gradients, the loss is that of the call before it."""
    graph, calls = step.graph, list(step.calls)
    at = next(at for at, call in enumerate(calls) if step.loss in call.fetches)
    if (
        at
        and calls[at].inputs
        and calls[at - 1].inputs
        and not find_inputs(graph, calls[at].targets, step.constants)
    ):
        calls[at - 1] = replace(calls[at - 1], fetches=(*calls[at - 1].fetches, step.loss))
        calls[at] = replace(
            calls[at], fetches=tuple(x for x in calls[at].fetches if x != step.loss), inputs=()
        )
    return replace(step, calls=tuple(calls))


def one_call(step: Step, batch: Batch) -> dict[str, np.ndarray]:
    """Each input as the last call that reads it gets it, on the first shard."""
    graph, fed = step.graph, {name: x for feeds in step.feeds(batch) for name, x in feeds.items()}
    return {
        name: np.asarray(x[0] if graph.shards > 1 and graph.node(name).replicated else x)
        for name, x in fed.items()
    }


def with_settings(step: Step, batches: Sequence[Batch]) -> tuple[Step, list[Batch]]:
    """A flag, a rate of dropout or a size that all batches have alike is a setting, and no input."""
    dealt = [feeds for batch in batches for feeds in step.feeds(batch)]
    fed = {name: np.asarray(x) for feeds in dealt for name, x in feeds.items()}
    steady = {
        name: x
        for name, x in fed.items()
        if x.ndim < 2 and all(np.array_equal(each.get(name, x), x) for each in dealt)
    }
    rates = {dropout.setting(step.graph, each.level) for each in dropout.find(step.graph, step.nodes)}
    found = {
        name: x for name, x in steady.items() if not x.shape and (name in rates or x.dtype == terms.BOOL)
    }
    whole = {name for name, x in steady.items() if x.dtype.kind == "i"}
    shapes = {name: x.shape for name, x in one_call(step, batches[0]).items()}
    while whole - found.keys() and (sizes := _sizes(step, found, shapes, whole)):
        found |= {name: steady[name] for name in sizes}
    calls = tuple(
        replace(call, inputs=tuple(x for x in call.inputs if x.name not in found)) for call in step.calls
    )
    others = [{key: x for key, x in batch.items() if tensor_name(key) not in found} for batch in batches]
    return replace(step, calls=calls, constants={**step.constants, **found}), list(others)


def _sizes(
    step: Step, known: Mapping[str, np.ndarray], shapes: Mapping[str, Sequence[int]], among: Collection[str]
) -> set[str]:
    """The inputs that shapes are made of, such as a placeholder for the batch's size. The longest row is none."""
    lift = Lifter(step.graph, model.given({**step.constants, **known}), shapes)
    lift(step.loss)
    behind = terms.walk(lift.sizing, lambda term: term.op in (*terms.REDUCTIONS, "unknown"))
    return {term["input"].name for term in behind if term.op == "input" and term["input"].name in among}

"""What `ferry inspect` says of a checkpoint's graph. Nothing is run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ferry_core.errors import UserError, as_given
from ferry_graph import Step, check_runnable, opsets, read_graph, unsupported
from ferry_graph.analysis.step import some_step
from ferry_graph.passes.pipeline import find_pipeline


@dataclass(frozen=True)
class GraphSummary:
    path: str
    nodes: int = 0
    shards: int = 1
    inputs: tuple[Mapping[str, Any], ...] = ()  # each with its name, dtype, shape on one shard, and feature
    files: tuple[str, ...] = ()  # that its pipeline reads
    loss: str | None = None
    train_op: tuple[str, ...] = ()
    optimizers: tuple[Mapping[str, Any], ...] = ()
    choices: Mapping[str, tuple[str, ...]] = field(
        default_factory=dict
    )  # for each flag that the user must give
    unsupported: Mapping[str, int] = field(
        default_factory=dict
    )  # the step's ops that JAX lacks, with their counts
    runnable: bool = False
    why_not: str | None = None
    needs_data: str | None = None  # why its own pipeline cannot feed it


def summarize(file: Path) -> GraphSummary:
    """Whatever is wrong with the graph is a part of the answer, since its checkpoint is no less sound for that."""
    summary = GraphSummary(as_given(file))
    try:
        graph = read_graph(file)
        summary = replace(summary, nodes=len(graph.nodes), shards=graph.shards)
        step, choices = some_step(graph)
        summary = _with_step(summary, step, {flag: each.choices for flag, each in choices.items()})
        check_runnable(graph, step.nodes)
    except UserError as error:
        return replace(summary, why_not=f"it {error.cause}")
    except Exception as error:
        return replace(summary, why_not=f"ferry cannot make sense of it ({error!r:.200})")
    return replace(summary, runnable=True)


def _with_step(summary: GraphSummary, step: Step, choices: Mapping[str, tuple[str, ...]]) -> GraphSummary:
    try:
        summary = replace(summary, files=tuple(find_pipeline(step, {}).files))
    except UserError as error:
        is_fed = any(each.op in opsets.PLACEHOLDERS for each in step.inputs)
        summary = replace(summary, needs_data="the program fed it" if is_fed else f"it {error.cause}")
    return replace(
        summary,
        inputs=tuple(
            {"name": x.name, "dtype": x.dtype and x.dtype.name, "shape": x.shape, "feature": x.feature}
            for x in step.inputs
        ),
        loss=None if "loss" in choices else step.loss,
        train_op=() if "train_op" in choices else step.train_ops,
        optimizers=tuple(
            {
                "name": x.name,
                "settings": dict(x.settings),
                "rate": x.learning_rate,
                "variables": len(x.variables),
            }
            for x in step.optimizers
        ),
        choices=choices,
        unsupported={op: len(names) for op, names in unsupported(step.graph, step.nodes).items()},
    )

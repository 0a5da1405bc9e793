"""What `ferry inspect` says of a graph. Its step is traced, and is taken only if TensorFlow runs a part of it."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from glob import glob
from pathlib import Path
from typing import Any

from ferry.backends import tf1_runtime
from ferry.graph import prepare, runners, sources
from ferry_convert import Checkpoint
from ferry_core import events
from ferry_core.errors import UserError, as_given, some
from ferry_graph import Choice, Graph, Input, Step, opsets, read_graph, restore, safety
from ferry_graph.analysis.step import some_step
from ferry_graph.engine.coverage import unsupported
from ferry_graph.inputs import find_inputs
from ferry_graph.passes import paths
from ferry_graph.passes.pipeline import CHECKPOINT, find_pipeline
from ferry_graph.protos import STRING
from ferry_graph.runner import Batch
from ferry_graph.staging import hosting


@dataclass(frozen=True)
class GraphSummary:
    """docs/reference/graphs.md describes each field."""

    path: str
    nodes: int = 0
    shards: int = 1
    inputs: tuple[Mapping[str, Any], ...] = ()
    files: tuple[str, ...] = ()
    loss: str | None = None
    train_op: tuple[str, ...] = ()
    update_ops: tuple[str, ...] = ()
    modes: Mapping[str, bool] = field(default_factory=dict)
    optimizers: tuple[Mapping[str, Any], ...] = ()
    choices: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    unsupported: Mapping[str, int] = field(default_factory=dict)
    weights: tuple[str, ...] = ()
    lost_weights: tuple[str, ...] = ()
    runnable: bool | None = False  # None if that depends on sizes that the graph leaves open
    why_not: str | None = None
    needs_data: str | None = None
    instead: str | None = None
    command: str | None = None


def summarize(
    run: str, file: Path, checkpoint: Path | None, batches: str | None, emit: events.Emit
) -> GraphSummary:
    """Whatever is wrong with the graph is a part of the answer, since its checkpoint is no less sound for that."""
    summary = GraphSummary(as_given(file))
    given = sources.first_batch(batches, emit)
    try:
        graph = read_graph(file)
        graph = replace(graph, checkpoint=checkpoint or graph.checkpoint) if graph.variables else graph
        summary = replace(summary, nodes=len(graph.nodes), shards=graph.shards)
        if graph.meta.HasField("object_graph_def"):
            instead = "if it is a Keras model, have Keras save it as an .h5 file, which ferry trains"
            cause = "it is an export of TensorFlow 2, which has no training step"
            return replace(summary, why_not=cause, instead=instead)
        try:
            step, choices = some_step(graph)
        except Choice as error:
            return _without_step(replace(summary, why_not=f"it {error.cause}"), graph)
        summary = _with_step(summary, step, choices)
        step = prepare.with_host_stage(step, given, emit)
        lacking = {op: len(names) for op, names in unsupported(step.graph, step.nodes).items()}
        summary, flags = _with_data(replace(summary, unsupported=lacking), step, choices, batches, emit)
        runners.check("jax", step)
        restored = restore(step.graph)
        summary = replace(summary, lost_weights=tuple(prepare.lost_weights(step, restored)))
        flags += ["--initialize"] if summary.lost_weights else []
        if doubt := _try(step, restored, given, emit):
            cause = f"with the batches that ferry tried it {doubt}; --batches gives others"
            summary = replace(summary, runnable=None, why_not=cause)
    except UserError as error:
        return replace(summary, why_not=f"it {error.cause}", instead=error.hint)
    except Exception as error:
        return replace(summary, why_not=f"ferry cannot make sense of it ({error!r:.200})")
    command = shlex.join(["ferry", "graph", "train", run, "--out=new", *flags])
    return replace(summary, runnable=None if doubt else True, command=command)


def _try(step: Step, restored: Checkpoint, batch: Batch, emit: events.Emit) -> str | None:
    import jax

    from ferry_graph.engine.trying import try_step

    with runners.suggesting_tf1():
        if not hosting.lacking(step):
            return try_step(step, restored.shapes, batch)
        with runners.sealed_tf1(emit) as child:
            device = runners.JaxRunner(step, restored, 0, jax.local_devices(backend="cpu")[:1])
            return try_step(step, restored.shapes, batch, runners.staged(step, device, child, 0))


def _described(inputs: tuple[Input, ...]) -> tuple[Mapping[str, Any], ...]:
    return tuple(
        {
            "name": x.name,
            "dtype": x.dtype and ("string" if x.dtype == STRING else x.dtype.name),
            "shape": x.shape,
            "feature": x.feature,
        }
        for x in inputs
    )


def _without_step(summary: GraphSummary, graph: Graph) -> GraphSummary:
    """A graph for serving. Its results are those of its signatures, or else all that nothing reads."""
    results = [
        each.name for signature in graph.meta.signature_def.values() for each in signature.outputs.values()
    ]
    if not results and not graph.variables:
        results = [
            f"{name}:0" for name, node in graph.nodes.items() if node.inputs and not graph.consumers[name]
        ]
    lacking = unsupported(graph, graph.needed(results))
    instead = "`ferry inspect --outline` prints its model"
    if results and not lacking:
        instead += f", and `ferry.load_graph` gives {some(dict.fromkeys(results))} as a JAX function"
    counts = {op: len(names) for op, names in lacking.items()}
    return replace(
        summary, inputs=_described(find_inputs(graph, results)), unsupported=counts, instead=instead
    )


def _with_step(summary: GraphSummary, step: Step, choices: Mapping[str, Choice]) -> GraphSummary:
    variables, trained = step.graph.variables, (name for each in step.optimizers for name in each.variables)
    return replace(
        summary,
        inputs=_described(step.inputs),
        loss=None if "loss" in choices else step.loss,
        train_op=() if "train_op" in choices else step.train_ops,
        update_ops=step.update_ops,
        weights=tuple(dict.fromkeys(variables[name].saved_as for name in trained if name in variables)),
        modes=step.modes,
        optimizers=tuple(
            {
                "name": x.name,
                "settings": dict(x.settings),
                "rate": x.learning_rate,
                "variables": len(x.variables),
            }
            for x in step.optimizers
        ),
    )


def _add(choices: dict[str, Choice], choice: Choice) -> None:
    """The step and its pipeline may each have settings, and a pipeline several iterators."""
    if (known := choices.setdefault(choice.flag, choice)) is not choice:
        known.choices, known.example = (*known.choices, *choice.choices), f"{known.example},{choice.example}"


def _with_data(
    summary: GraphSummary, step: Step, choices: dict[str, Choice], batches: str | None, emit: events.Emit
) -> tuple[GraphSummary, list[str]]:
    """Also returns the flags that the step and its data need."""
    fed = hosting.before_host(step).inputs if hosting.has_host_stage(step) else step.inputs
    summary = replace(summary, inputs=_described(fed))
    settings = [x.name for x in fed if x.op in opsets.PLACEHOLDERS and x.shape == () and x.dtype != STRING]
    arrays = tuple(each for each in step.inputs if each.name not in settings)
    flags = []
    try:
        only_arrays = replace(step, calls=(replace(step.calls[0], inputs=arrays),))
        pipeline = find_pipeline(only_arrays, dict.fromkeys(settings, 1), ask=partial(_add, choices))
        # A TF1 pipeline has other ops only if they are custom ones, which is not worth installing TensorFlow for.
        if arrays and (safety.is_from_tf2(step.graph) or tf1_runtime.existing()):
            with runners.sealed_tf1(emit) as child:
                if later := runners.unknown_to_tf1(child, pipeline.graph, pipeline.graph.nodes.values()):
                    raise UserError(f"has a pipeline with {some(later)}, which TF 1.15 lacks")
    except UserError as error:
        is_fed = any(each.op in opsets.PLACEHOLDERS for each in fed if each.name not in settings)
        summary = replace(summary, needs_data="the program fed it" if is_fed else f"it {error.cause}")
    else:
        summary = replace(summary, files=tuple(pipeline.files))
        if unfed := [name for name in pipeline.placeholders if name != CHECKPOINT]:
            summary = replace(summary, needs_data=f"the program fed its pipeline {some(unfed)}")
        absent = (path for path in pipeline.files if not (os.path.exists(path) or glob(path)))
        flags += [f"--data={folder}=NEW" for folder in dict.fromkeys(map(paths.folder_of, absent))][:3]
    if batches or summary.needs_data:
        flags = [f"--batches={batches or 'BATCHES.npz'}"]
    flags += [f"--{flag}={choice.example}" for flag, choice in choices.items()]
    flags += [f"--feed={name.removesuffix(':0')}=VALUE" for name in settings if not batches]
    return replace(summary, choices={flag: choice.choices for flag, choice in choices.items()}), flags

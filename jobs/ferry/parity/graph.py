"""`ferry parity graph`: one saved graph on TF 1.15 and on JAX, node by node."""

from __future__ import annotations

import contextlib
import itertools
import os
import shlex
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from ferry import backends
from ferry.backends import tf1_runtime
from ferry.graph import prepare, runners, saves
from ferry.graph.options import Devices, build
from ferry.graph.runners import JaxRunner, Tf1Runner
from ferry.graph.sources import open_source
from ferry.parity.checking import AnyPath, describe_start
from ferry.parity.options import DEFAULT_STEPS, GraphSteps
from ferry_convert.checkpoint import Tensors
from ferry_core import events, files, options
from ferry_core.errors import UserError
from ferry_core.installation import DISTRIBUTION
from ferry_graph import Computation, Step, restore
from ferry_graph.runner import Batch
from ferry_jax import devices as jax_devices
from ferry_parity import report as reports
from ferry_parity.comparison import Result
from ferry_parity.graph import runs
from ferry_parity.graph.sides import Backends


def check_graph(
    run: AnyPath, *, report: AnyPath = "parity-report", on_event: events.Emit = events.ignore, **flags: Any
) -> Result:
    """Run `ferry parity graph` with these flags, and write its report."""
    job, emit = build(GraphSteps, {"run": run, **flags}), on_event
    if not tf1_runtime.is_supported():
        raise UserError("TensorFlow 1.15 has no build for this machine", hint="check the graph on an x86 one")
    files.check_writable(Path(report))
    step, restored, batches, first = load(job, emit)
    origin = describe_start(step.graph.checkpoint, first, False)
    result = compare_step(step, restored, origin, batches, first, job.data.seed, job.devices, emit)
    words = options.to_words({name: value for name, value in options.changed(job).items() if name != "run"})
    reports.write(Path(report), result, shlex.join(["ferry", "parity", "graph", os.fspath(run), *words]))
    return result


def load(job: GraphSteps, emit: events.Emit) -> tuple[Step, Tensors, list[Batch], int]:
    """The step, its variables, its next batches, and how many steps came before those."""
    step, feeds = prepare.choose_step(prepare.open_graph(job.run, emit), job.choices, emit, job.data)
    runners.check("jax", step)
    restored, start = restore(step.graph, step.variables), saves.read_position(step)
    with open_source(step, job.data, feeds, {}, start.step, emit) as source:
        batches = [batch for batch, _ in itertools.islice(source.items, job.length.steps or DEFAULT_STEPS)]
    return step, restored, batches, start.step


def compare_step(
    step: Computation,
    restored: Tensors,
    origin: str,
    batches: Sequence[Batch],
    first: int,
    seed: int,
    wanted: Devices,
    emit: events.Emit,
) -> Result:
    """From the variables in `restored`, which are those after step `first`. `origin` says where they come from."""
    with both_backends(seed, wanted, emit) as (both, versions):
        result = runs.compare(step, restored, batches, first, seed, both, emit)
    for trace, ran in zip((result.reference, result.candidate), versions, strict=True):
        trace.about |= {**_about(step, batches[0]), "start": origin, **ran}
    return result


@contextlib.contextmanager
def both_backends(
    seed: int, wanted: Devices, emit: events.Emit
) -> Iterator[tuple[Backends, list[dict[str, str]]]]:
    """TF 1.15 in a child and JAX in this process, and the versions of each."""
    with (
        backends.start("jax", emit) as ours,
        jax_devices.explaining_exhaustion(),
        runners.sealed_tf1(emit) as child,
    ):
        devices = jax_devices.choose(wanted.max_cores, wanted.platform)
        both = Backends(
            reference=lambda step, state, watched: Tf1Runner(child, step, state, seed, watched),
            candidate=lambda step, state: runners.staged(
                step, JaxRunner(step, state, seed, devices), child, seed
            ),
        )
        yield both, [each.call(each.find("versions:versions")) for each in (child, ours)]


def _about(step: Computation, batch: Batch) -> dict[str, str]:
    graph = step.graph
    shards = f", on {graph.shards} shards" if graph.shards > 1 else ""
    about = {
        "model": f"the graph in {graph.path.name}: {len(step.nodes):,} nodes in a step{shards}",
        "batch": ", ".join(f"{name} {list(value.shape)}" for name, value in batch.items()) or "no input",
    }
    if isinstance(step, Step):
        about["optimizer"] = ", ".join(each.name for each in step.optimizers) or "not recognised"
        about["step"] = f"{', '.join(step.train_ops)}, with the loss {step.loss}"
    return about | {"ferry": metadata.version(DISTRIBUTION)}

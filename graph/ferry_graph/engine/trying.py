"""Whether the engine can run a step, found by tracing it on shapes alone or, if it has stages, by taking it."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

from ferry_core.errors import JobFailed, UserError, as_given
from ferry_graph.analysis import modes
from ferry_graph.analysis.step import Step
from ferry_graph.engine.tracing import run_calls
from ferry_graph.graph import Graph, node_name, tensor_name
from ferry_graph.inputs import Input
from ferry_graph.protos import STRING
from ferry_graph.runner import Batch, Runner

Shape = tuple[int, ...]

_ROWS = 2  # unless the graph has a number of its own
_ATTEMPTS = 12


def try_step(
    step: Step, stored: Mapping[str, Shape], batch: Batch, runner: Runner | None = None
) -> str | None:
    """Raises what training would. What `batch` leaves open is guessed; if no guess fits, the cause is returned.

    With a `runner` the step is taken, since only TensorFlow can tell the sizes of what its stages give.
    """
    variables = {name: step.graph.variables[name] for name in step.variables}
    state = {
        name: jax.ShapeDtypeStruct(stored.get(name, each.shape or ()), each.dtype)
        for name, each in variables.items()
    }
    attempt = partial(runner.train, number=0) if runner else partial(_trace, step, state)
    given = {*batch, *map(tensor_name, batch)}
    guessed = [x for x in step.inputs if x.name not in given and x.feature not in given]
    is_sure = not guessed if runner else all(x.shape is not None and None not in x.shape for x in guessed)
    causes = []
    for guess in itertools.islice(_guesses(step), _ATTEMPTS):
        try:
            attempt({**guess, **batch})
            return None
        except UserError as error:
            if is_sure:
                raise
            causes.append(error.cause)
        except JobFailed as error:  # which may be the data's fault
            causes.append(f"fails: {str(error).removeprefix(f'{as_given(step.graph.path)}: ')}")
    return causes[0]


def _trace(step: Step, state: Mapping[str, Any], batch: Mapping[str, np.ndarray]) -> None:
    feeds = step.feeds(batch)
    # A whole number that the program fed is often a size, which `--feed` would make known while tracing.
    sizes = {name: x for fed in feeds for name, x in fed.items() if not x.shape and x.dtype.kind in "iu"}
    feeds = [{name: x for name, x in fed.items() if name not in sizes} for fed in feeds]
    with jax.enable_x64(True):
        run = partial(run_calls, step.graph, step.calls, constants={**step.constants, **sizes})
        jax.eval_shape(run, state, feeds, jax.random.key(0))


def _guesses(step: Step) -> Iterator[dict[str, np.ndarray]]:
    """Batches, the likeliest first. All open sizes are alike in one."""
    graph = step.graph
    recorded = (node.output_shape() for node in step.nodes if node.op in ("Reshape", "Const", "Fill"))
    leading = collections.Counter(shape[0] for shape in recorded if shape and len(shape) > 1 and shape[0])
    sizes = dict.fromkeys([_ROWS, *(size for size, _ in leading.most_common(3)), 1])
    options = itertools.product(*(_shapes(graph, each) for each in step.inputs))
    for shapes, size in itertools.product(list(itertools.islice(options, _ATTEMPTS)), sizes):
        batch = {}
        for each, shape in zip(step.inputs, shapes, strict=True):
            shards = (graph.shards,) if graph.shards > 1 and graph.node(each.name).replicated else ()
            whole = (*shards, *(size if axis is None else axis for axis in shape))
            value = size if not whole and each.dtype and each.dtype.kind in "iu" else 1
            batch[each.name] = np.broadcast_to(
                np.array(b"1" if each.dtype == STRING else value, each.dtype or np.int64), whole
            )
        yield batch


def _shapes(graph: Graph, wanted: Input) -> list[tuple[int | None, ...]]:
    """Where even the rank is open, the op that takes the input tells the most."""
    if wanted.shape is not None:
        return [wanted.shape]
    if modes.sets_dropout(graph, graph.node(wanted.name)):
        return [()]
    found: list[tuple[int | None, ...]] = []
    for user in graph.consumers[node_name(wanted.name)]:
        for other in (graph.node(graph.origin(name)) for name in user.inputs if name != wanted.name):
            if shape := other.output_shape() or other.attrs.get("shape"):
                found.append((None, shape[0]) if user.op == "MatMul" else shape)
    widths = [each.shape[-1] for each in graph.variables.values() if each.trainable and each.shape]
    return list(dict.fromkeys([*found, (), (None,), *((None, width) for width in reversed(widths))]))

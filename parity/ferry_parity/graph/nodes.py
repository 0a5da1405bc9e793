"""Which of a step's tensors can be compared, which of them fit in memory at once, and one node run by itself."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ferry_convert.checkpoint import Tensors
from ferry_graph import Graph, Node, Step, calling, engine, opsets
from ferry_graph.graph import ALIASES, node_name, output_index
from ferry_graph.ops import OPS
from ferry_graph.values import Padded

MAX_NUMBERS, MAX_TENSORS = 1 << 27, 4000  # in one run of a step, on each side

_GRADIENT = re.compile(r"(.*/)?gradients(_\d+)?/")
_SAME = {*ALIASES, "ReadVariableOp"}
_KINDS = ("activation", "gradient", "optimizer")


@dataclass(frozen=True)
class Watchable:
    kind: str
    size: int  # at most
    rounding: float  # of its dtype, as a share of a number
    is_conditional: bool


def find_watchable(step: Step, state: Tensors, batch: Mapping[str, Any]) -> dict[str, Watchable]:
    """The computed tensors that the step uses, outside its loops, each after those that it is computed from."""
    graph = step.graph

    def trace(variables: Any, feeds: Any) -> engine.Outcome:
        return engine.run_calls(
            graph, step.calls, variables, feeds, jax.random.key(0), step.constants, everything=True
        )

    with jax.enable_x64(True):
        outcome = jax.eval_shape(trace, dict(state), step.feeds(batch))
    used = {name for node in step.nodes for name in node.used_inputs}
    used |= {name for call in step.calls for name in call.fetches}
    kinds, found = _kinds(step), {}
    for name, value, taken in zip(outcome.names, outcome.values, outcome.taken, strict=True):
        node, array = graph.node(name), value.data if isinstance(value, Padded) else value
        is_given = node.op in (*_SAME, "Const", *opsets.SOURCES, *opsets.VARIABLES) or opsets.writes(node.op)
        # What a batch norm hands to its gradient is each kernel's own affair.
        is_private = node.op.startswith("FusedBatchNorm") and output_index(name) > 2
        is_ours = node.name.startswith("ferry/") or "/ferry_" in node.name
        is_uneven = graph.shards > 1 and (taken is not None or isinstance(value, Padded))
        if (
            name in used
            and name not in step.constants
            and not (is_given or is_private or is_ours or is_uneven)
        ):
            found[name] = Watchable(
                kinds[node.name], math.prod(array.shape), rounding(array.dtype), taken is not None
            )
    place = {node.name: index for index, node in enumerate(step.nodes)}
    order = sorted(found, key=lambda name: (_KINDS.index(found[name].kind), place[node_name(name)]))
    return {name: found[name] for name in order}


def rounding(dtype: np.dtype) -> float:
    return 0.0 if dtype.kind in "biu" else float(jax.numpy.finfo(dtype).eps) / 2


def _kinds(step: Step) -> dict[str, str]:
    """No node's kind comes before that of its inputs."""
    backward = [node.name for node in step.nodes if _GRADIENT.match(node.name)]
    forward = {node.name for node in step.graph.needed([step.loss], step.constants)}
    both = {node.name for node in step.graph.needed(backward, step.constants)}
    levels: dict[str, int] = {}
    for node in step.nodes:
        own = 1 if _GRADIENT.match(node.name) else 0 if node.name in both or node.name in forward else 2
        levels[node.name] = max([own, *(levels.get(parent, 0) for parent in node.parents)])
    return {name: _KINDS[level] for name, level in levels.items()}


def spread(names: Sequence[str], watchable: Mapping[str, Watchable], share: float = 1.0) -> list[str]:
    """As many of the tensors as fit in that share of the limits, evenly spaced."""
    for stride in range(1, len(names) + 1):
        chosen = list(names[stride // 2 :: stride])
        if (
            len(chosen) <= share * MAX_TENSORS
            and sum(watchable[name].size for name in chosen) <= share * MAX_NUMBERS
        ):
            return chosen
    return list(names[:1])


def sources(graph: Graph, node: Node) -> list[str]:
    return [graph.origin(name, _SAME) for name in node.used_inputs]


def run_alone(graph: Graph, node: Node, values: Tensors) -> list[np.ndarray] | None:
    """The engine's op on inputs from `values`, which has tensors and variables. None if that cannot be done.

    The results are the node's outputs or, if it writes, its variables' new values.
    """
    inputs = [
        values.get(
            name,
            values.get(node_name(name), graph.constant(name) if graph.node(name).op == "Const" else None),
        )
        for name in sources(graph, node)
    ]
    if node.op not in OPS or any(value is None for value in inputs):
        return None
    shards = graph.shards if node.replicated else 1
    has_axis = [
        shards > 1 and name in values and graph.node(name).replicated for name in sources(graph, node)
    ]
    results = []
    with jax.enable_x64(True), jax.default_matmul_precision("float32"):
        for shard in range(1 if OPS[node.op].updates else shards):
            own = [value[shard] if split else value for value, split in zip(inputs, has_axis, strict=True)]  # type: ignore[index]
            outputs = calling.call(node, own, lambda: jax.random.key(0), lambda ok, message: None)
            results.append(
                [each.trimmed() if isinstance(each, Padded) else np.asarray(each) for each in outputs]
            )
    return results[0] if len(results) == 1 else [np.stack(each) for each in zip(*results, strict=True)]

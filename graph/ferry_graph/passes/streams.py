"""The random ops of a running program: those that it seeded draw TensorFlow's numbers, and the others get seeds.

A seeded kernel counts its draws in a state that only it can reach. TensorFlow also has twins of those kernels that keep
the count in a variable and give the same numbers, and the engine has them too. So either side can go on with a stream.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from ferry_graph import blocks, live, opsets
from ferry_graph.editing import INT64, RESOURCE, constant, make, with_nodes
from ferry_graph.graph import Graph, Node, node_name
from ferry_graph.passes.seeding import number_for

_TWINS = {
    "RandomUniform": "StatefulUniform",
    "RandomUniformInt": "StatefulUniformInt",
    "RandomStandardNormal": "StatefulStandardNormalV2",
    "TruncatedNormal": "StatefulTruncatedNormal",
}
_PHILOX = np.array(1, INT64)
# Where a dataset takes its two seeds.
_DATASET_SEEDS = {"ShuffleDataset": 2, "ShuffleAndRepeatDataset": 2, "RandomDataset": 0, "SamplingDataset": 2}


def seeds_of(node: Node) -> tuple[int, int] | None:
    seeds = node.attrs.get("seed", 0), node.attrs.get("seed2", 0)
    return seeds if opsets.is_random(node.op) and any(seeds) else None


def has_twin(node: Node) -> bool:
    return node.op in _TWINS and not node.replicated  # a TPU ignored an op's seeds


def with_streams(graph: Graph, nodes: Iterable[Node], seed: int) -> tuple[Graph, dict[str, np.ndarray]]:
    """The graph in which these nodes keep their counts in new variables, and each variable's first value.

    `seed` is for the nodes that have none.
    """
    frames, added, states = blocks.find_frames(graph.nodes), [], {}
    enters = {frames[node.name]: node for node in graph.of_type(*blocks.ENTERS)}
    handle = live.giving(RESOURCE.type)
    for node in nodes:
        key, stream = seeds_of(node) or (number_for(seed, node.name), 0)
        name = f"{node.name}/ferry_stream"
        states[name] = np.array([0, stream, key], INT64)
        added.append(make(name, "VarHandleOp", dtype=INT64, shape=(3,), shared_name=name, **handle))
        added.append(constant(f"{name}/algorithm", _PHILOX, **live.giving(INT64)))
        inputs = [f"{name}:0", f"{name}/algorithm:0"]
        for frame in itertools.accumulate((each,) for each in frames[node.name]):
            loop = {x: enters[frame].attrs.protos[x] for x in ("frame_name", "parallel_iterations")}
            for at, types in enumerate(({"T": RESOURCE, **handle}, {"T": INT64, **live.giving(INT64)})):
                added.append(
                    make(
                        f"{node_name(inputs[at])}/Enter",
                        "Enter",
                        [inputs[at]],
                        is_constant=True,
                        **loop,
                        **types,
                    )
                )
                inputs[at] = f"{added[-1].name}:0"
        dtype = live.dtype_of(graph, f"{node.name}:0")
        notes: dict[str, Any] = {x: node.attrs.protos[x] for x in node.attrs if x.startswith("_")}
        twin = make(node.name, _TWINS[node.op], [*inputs, *node.inputs], node.controls, dtype=dtype, **notes)
        twin.attrs.protos["shape_dtype"] = node.attrs.protos["T"]
        added.append(twin)
    graph = with_nodes(graph, added)
    variables = {name: live.variable(graph.nodes[name]) for name in states}
    return replace(graph, variables={**graph.variables, **variables}), states


def fill_seeds(definition: Any, seed: int) -> None:
    """Seed whatever in a GraphDef would draw from the system's entropy.

    Not the ops of a function that a dataset's function calls: TensorFlow makes those anew for each inner dataset, so
    with seeds each would repeat the first one's draws.
    """
    functions = {each.signature.name: each for each in definition.library.function}
    mapped = {name for name in _called_by_datasets(definition.node, functions.values()) if name in functions}
    inner = _called_by_datasets((), [functions[name] for name in mapped])
    _fill(definition.node, seed)
    for name in functions.keys() - inner:
        _fill(functions[name].node_def, number_for(seed, name.rpartition("_")[0]))


def _called_by_datasets(nodes: Iterable[Any], functions: Iterable[Any]) -> set[str]:
    nodes = itertools.chain(nodes, *(function.node_def for function in functions))
    return {attr.func.name for node in nodes if "Dataset" in node.op for attr in node.attr.values()}


def _fill(nodes: Any, seed: int) -> None:
    named = {node.name: node for node in nodes}
    for node in nodes:
        if "seed2" in node.attr and not (node.attr["seed"].i or node.attr["seed2"].i):
            node.attr["seed"].i = number_for(seed, node.name)
        elif (at := _DATASET_SEEDS.get(node.op.removeprefix("Experimental"))) is not None:
            given = [named.get(node_name(name)) for name in node.input[at : at + 2]]
            values = [x.attr["value"].tensor.int64_val for x in given if x is not None and x.op == "Const"]
            if len(values) == 2 and all(list(each) == [0] for each in values):
                values[0][0] = number_for(seed, given[0].name)  # type: ignore[union-attr]

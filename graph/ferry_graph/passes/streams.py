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
from ferry_graph.passes.seeding import number_for, seed_unseeded

_TWINS = {
    "RandomUniform": "StatefulUniform",
    "RandomUniformInt": "StatefulUniformInt",
    "RandomStandardNormal": "StatefulStandardNormalV2",
    "TruncatedNormal": "StatefulTruncatedNormal",
}
_PHILOX = np.array(1, INT64)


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


def fill_seeds(definition: Any, seed: int, graph: Graph, starts_once: bool) -> None:
    """Seed what would draw from the system's entropy, in a GraphDef that is cut from `graph`.

    TensorFlow makes a function's kernels anew for each caller, and for each start of an iterator. With seeds, each of
    those would repeat the first one's draws. So of all functions only a dataset's own get seeds, and only if the
    program `starts_once` each of its iterators, or has a single one that cannot start again.
    """
    seed_unseeded(definition.node, "", seed, restarts=True)
    iterators = [x.op for x in graph.of_type("OneShotIterator", "MakeIterator", "MultiDeviceIteratorInit")]
    if not starts_once and iterators != ["OneShotIterator"]:
        return
    factories = [node.attrs["dataset_factory"] for node in graph.of_type("OneShotIterator")]
    outer = [*graph.nodes.values(), *(x for name in factories for x in graph.functions[name].nodes.values())]
    own = {*factories, *(name for node in outer if "Dataset" in node.op for name in node.attrs.functions())}
    for function in (each for each in definition.library.function if each.signature.name in own):
        seed_unseeded(function.node_def, function.signature.name, seed, restarts=True)

"""Random ops as functions of a seed that is fed with the batch.

TensorFlow's own go on from a state that no checkpoint holds. Its stateless ops have no such state, and the engine's
give the same bits, so a step that is rewritten here draws alike after a resume, and on both back ends.
"""

from __future__ import annotations

import hashlib
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from ferry_graph import blocks, opsets
from ferry_graph.analysis.step import Computation
from ferry_graph.editing import INT32, INT64, constant, make, with_nodes
from ferry_graph.graph import Node, node_name
from ferry_graph.inputs import Input, find_inputs
from ferry_graph.protos import Attributes

SEED = "ferry/seed:0"

C = TypeVar("C", bound=Computation)

# Each op's stateless twin, and what that calls the attributes.
_STATELESS = {
    "RandomUniform": ("StatelessRandomUniform", "dtype T"),
    "RandomStandardNormal": ("StatelessRandomNormal", "dtype T"),
    "TruncatedNormal": ("StatelessTruncatedNormal", "dtype T"),
    "RandomUniformInt": ("StatelessRandomUniformInt", "Tout T"),
    "Multinomial": ("StatelessMultinomial", "output_dtype T"),
}
# Where a dataset takes its two seeds.
_DATASET_SEEDS = {"ShuffleDataset": 2, "ShuffleAndRepeatDataset": 2, "RandomDataset": 0, "SamplingDataset": 2}


def number_for(*parts: object) -> int:
    """62 well-mixed bits, never 0, which TensorFlow takes for no seed."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 2 | 1


def seeded(step: C) -> C:
    """The step with `SEED` among its inputs, unless it draws nothing. `stateful` has the ops that are left."""
    graph, drawing = step.graph, [node for node in step.nodes if node.op in _STATELESS]
    if not drawing:
        return step
    mark = {"_tpu_replicate": "ferry"} if any(node.replicated for node in drawing) else {}
    added = [make(node_name(SEED), "Placeholder", dtype=INT64, shape=(2,), **mark)]
    frames = blocks.find_frames(graph.nodes)
    conditions = {frames[node.name]: node.name for node in graph.of_type("LoopCond")}
    seeds: dict[blocks.Frame, str] = {(): node_name(SEED)}

    def plus(name: str, seed: str, term: list[int]) -> list[Node]:
        # The control edge puts the constant in the seed's loop.
        term_node = constant(f"{name}/term", np.array(term, np.int64), [seed], **mark)
        return [term_node, make(name, "Add", [f"{seed}:0", f"{term_node.name}:0"], T=INT64, **mark)]

    def seed_in(frame: blocks.Frame) -> str:
        """A further variable of that loop, which changes with each iteration."""
        if frame not in seeds:
            outer, name = seed_in(frame[:-1]), f"ferry/seed/{frame[-1]}"
            enter = next(node for node in graph.of_type(*blocks.ENTERS) if frames[node.name] == frame)
            loop = {
                key: enter.attrs.protos[key]
                for key in ("frame_name", "parallel_iterations")
                if key in enter.attrs
            }
            common: dict[str, Any] = {"T": INT64, **mark}
            added.extend(
                [
                    make(f"{name}/Enter", "Enter", [f"{outer}:0"], **loop, **common),
                    make(name, "Merge", [f"{name}/Enter:0", f"{name}/Next:0"], N=2, **common),
                    make(f"{name}/Switch", "Switch", [f"{name}:0", f"{conditions[frame]}:0"], **common),
                    make(f"{name}/Identity", "Identity", [f"{name}/Switch:1"], **common),
                    *plus(f"{name}/Add", f"{name}/Identity", [0, number_for(frame)]),
                    make(f"{name}/Next", "NextIteration", [f"{name}/Add:0"], **common),
                ]
            )
            seeds[frame] = name
        return seeds[frame]

    for node in drawing:
        given = node.attrs.get("seed", 0), node.attrs.get("seed2", 0)
        own = f"{node.name}/ferry_seed"
        added.extend(
            plus(
                own,
                seed_in(frames[node.name]),
                [number_for(given if any(given) and not node.replicated else node.name), 0],
            )
        )
        op, names = _STATELESS[node.op]
        attrs = {key.replace("Tout", "dtype"): node.attrs.get(key) for key in names.split()}
        attrs = {key: value for key, value in attrs.items() if value is not None} | {"Tseed": INT64}
        at = 2 if node.op == "Multinomial" else 1
        inputs = [*node.inputs[:at], f"{own}:0", *node.inputs[at:]]
        added.append(make(node.name, op, inputs, node.controls, **{"T": INT32} | attrs | mark))
    graph = with_nodes(graph, added)

    def inputs_of(wanted: list[str]) -> tuple[Input, ...]:
        return find_inputs(graph, wanted, step.constants)

    calls = tuple(replace(call, inputs=inputs_of([*call.targets, *call.fetches])) for call in step.calls)
    return replace(step, graph=graph, calls=calls)


def stateful(step: Computation) -> list[Node]:
    """The random ops of a step and of its functions that draw from TensorFlow's own state."""
    return [node for node in step.graph.with_functions(step.nodes) if opsets.is_random(node.op)]


def seed_feed(step: Computation, seed: int, number: int) -> dict[str, np.ndarray]:
    """What a batch needs for step `number` of a `seeded` step: a seed for each call and shard."""
    calls = sum(any(each.name == SEED for each in call.inputs) for call in step.calls)
    if not calls:
        return {}
    shards = step.graph.shards if step.graph.node(SEED).replicated else 1
    shape = [size for size in (calls, shards) if size > 1]
    return {SEED: np.random.RandomState([seed, number]).randint(1 << 62, size=(*shape, 2), dtype=np.int64)}


def seed_unseeded(nodes: Any, function: str, seed: int, restarts: bool) -> None:
    """Seed the NodeDefs, of a graph or of that `function`, that would draw from the system's entropy.

    If an iterator `restarts`, its dataset's seed is itself drawn, or it would shuffle alike each time.
    """
    named, output = {node.name: node for node in nodes}, ":output:0" if function else ""
    for node in list(nodes):
        own, attrs = number_for(seed, function, node.name), Attributes(node.attr)
        draws = opsets.is_random(node.op) or node.op.startswith("RandomShuffleQueue")
        if (at := _DATASET_SEEDS.get(node.op.removeprefix("Experimental"))) is not None:
            given = [named.get(node_name(name)) for name in node.input[at : at + 2]]
            if all(x and x.op == "Const" and not Attributes(x.attr)["value"].any() for x in given):
                name = f"{node.name}/ferry_seed"
                for each in _drawn(name, own, output) if restarts else [constant(name, np.array(own, INT64))]:
                    nodes.add(name=each.name, op=each.op, input=each.inputs, attr=each.attrs.protos)
                node.input[at] = name + output
        elif draws and not (attrs.get("seed") or attrs.get("seed2")):
            node.attr["seed"].i = own


def _drawn(name: str, seed: int, output: str) -> list[Node]:
    values: dict[str, np.ndarray] = {
        "shape": np.zeros(0, INT32),
        "low": np.array(1, INT64),
        "high": np.array(1 << 62, INT64),
    }
    made = [constant(f"{name}/{key}", value) for key, value in values.items()]
    inputs = [each.name + output for each in made]
    return [*made, make(name, "RandomUniformInt", inputs, T=INT32, Tout=INT64, seed=seed)]

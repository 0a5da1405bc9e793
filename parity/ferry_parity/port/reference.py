"""The graph's side of a check: one shard of its step with dropout off, run by the graph engine."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferry_core.errors import UserError
from ferry_core.traces import nudge
from ferry_graph import Call, Graph, Step, blocks, engine, opsets
from ferry_graph.editing import make, with_nodes
from ferry_graph.engine import Outcome
from ferry_graph.graph import node_name, tensor_name
from ferry_graph.inputs import find_inputs
from ferry_graph.passes import noise
from ferry_graph.values import Padded
from ferry_parity.port import tape
from ferry_parity.port.matching import Activations
from ferry_parity.port.tape import Flow, Op, Tape
from ferry_parity.port.weightmap import Shape

Arrays = Mapping[str, Any]

_SOFTMAXES = ("SparseSoftmaxCrossEntropyWithLogits", "SoftmaxCrossEntropyWithLogits", "LogSoftmax", "Softmax")
_PRODUCTS = ("MatMul", "Conv", "Einsum")
_SAME_NUMBERS = ("Reshape", "Squeeze", "ExpandDims", "Identity", "Cast", "Transpose", "StridedSlice", "Slice")


class Reference:
    """`state` has the weights in place of the checkpoint. With `averaged`, a loss for each row counts as their mean."""

    def __init__(
        self, step: Step, output: str | None, seed: int, state: Arrays | None = None, averaged: bool = False
    ) -> None:
        self._averaged = averaged
        self.shards = step.graph.shards
        self.graph = graph = noise.without_dropout(_one_shard(step.graph))
        self.step, self._given_step = replace(step, graph=graph), step
        self.output = output and tensor_name(output)
        self.logits = [self.output] if self.output else list(find_logits(graph, step.loss))
        nodes = graph.needed([step.loss, *self.logits], step.constants)
        self.has_dropout = any(node.name.endswith("/ferry_ones") for node in nodes)
        self.random_ops = [
            x.name for x in nodes if opsets.is_random(x.op) and not _only_shapes(graph, x.name)
        ]
        self.read = [node.name for node in nodes if node.name in graph.variables]
        real = [name for name, each in graph.variables.items() if jnp.issubdtype(each.dtype, jnp.floating)]
        self.slots = find_slots(graph)
        is_slot = {name for each in self.slots.values() for name in each.values()}
        scopes = {name.rpartition("/")[0] for name in self.read} - {""}
        # Moving averages are not read while a model trains, but they lie beside weights that are.
        self.weights = [
            name
            for name in real
            if name in self.read
            or (
                name not in is_slot and (graph.variables[name].trainable or name.rpartition("/")[0] in scopes)
            )
        ]
        self.weights = self.weights if state is None else [name for name in real if name in state]
        names = dict.fromkeys([*self.read, *self.weights, *step.variables])
        self.state = engine.initial_state(graph, names, seed) if state is None else state
        self.values = {name: self.state[name] for name in self.weights}
        self.shapes = {name: value.shape for name, value in self.values.items()}
        self._traces: dict[Any, Any] = {}

    @cached_property
    def nudged(self) -> dict[str, np.ndarray]:
        return nudged(self.values)

    def feeds(self, batch: Arrays) -> dict[str, np.ndarray]:
        """Of the call that computes the loss, on the first shard."""
        fed = self._given_step.feeds(batch)[-1]
        is_split = {name: self.shards > 1 and self.graph.node(name).replicated for name in fed}
        return {name: np.asarray(value[0] if is_split[name] else value) for name, value in fed.items()}

    def named(self, feeds: Arrays) -> dict[str, np.ndarray]:
        """The batch that a port is given: each array under its tensor's name, its node's, and its feature's."""
        batch = {name: narrowed(value) for name, value in {**self.step.constants, **feeds}.items()}
        batch |= {name.removesuffix(":0"): value for name, value in batch.items()}
        return batch | {x.feature: batch[x.name] for x in self.step.inputs if x.feature and x.name in batch}

    def run(
        self, tensors: Sequence[str], weights: Arrays, feeds: Arrays, differentiable: bool = False
    ) -> list[Any]:
        counters = {name: self.state[name] for name in self.read if name not in self.values}
        outcome: Outcome = engine.run_calls(
            self.graph,
            [Call((), tuple(tensors), ())],
            {**counters, **weights},
            [feeds],
            jax.random.key(0),
            self.step.constants,
            differentiable=differentiable,
        )
        values = dict(zip(outcome.names, outcome.values, strict=True))
        averaged = self.step.loss if self._averaged else None
        return [_whole(values[name]).mean() if name == averaged else _whole(values[name]) for name in tensors]

    def tape(self, feeds: Arrays, weights: Arrays) -> tuple[Tape, dict[str, int]]:
        """With the slots of the loss and of whatever a port's result may be compared with."""
        tensors = list(dict.fromkeys([self.step.loss, *self.logits]))
        feeds = {name: narrowed(value) for name, value in feeds.items()}
        if (key := tuple(value.shape for value in feeds.values())) not in self._traces:
            self._traces[key] = tape.trace(lambda *given: self.run(tensors, *given), weights, feeds)
        recorded = tape.record(self._traces[key], weights, feeds)
        return recorded, dict(zip(tensors, recorded.results, strict=True))

    def activations(
        self, feeds: Arrays, targets: Sequence[str], weights: Arrays | None = None
    ) -> Activations:
        """By default with the checkpoint's weights."""
        recorded, slots = self.tape(feeds, weights or self.values)
        flow = Flow(recorded.only([slots[name] for name in targets]))
        if not all(map(flow.is_activation, flow.tape.results)):
            cause = f"does not compute {' or '.join(targets)} from both its weights and its inputs"
            raise UserError(cause, self.graph.path, hint="name another tensor with --output")
        return Activations(flow, weights or self.values, nudged(weights) if weights else self.nudged)

    def target(self, shape: Shape, shapes: Mapping[str, Shape]) -> str:
        """The tensor that a port's result of this shape must match."""
        tensors = self.logits if self.output else [self.step.loss, *self.logits]
        for name in tensors:
            if math.prod(shapes[name]) == math.prod(shape):
                return name
        kinds = {shapes[name]: name for name in reversed(tensors)}
        listed = ", ".join(f"{name} is {list(each)}" for each, name in reversed(kinds.items()))
        hint = "return the loss or the logits, or name the tensor to match with --output"
        raise UserError(f"the port's result is {list(shape)}, but the graph's {listed}", hint=hint)

    def node_of(self, op: Op) -> str:
        return next((name for name in reversed(op.scopes) if name in self.graph.nodes), op.name)


def find_slots(graph: Graph) -> dict[str, dict[str, str]]:
    """For each kind of slot, the variable that holds it for each weight. A slot is named after its weight."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for name, variable in graph.variables.items():
        *scopes, kind = name.split("/")
        owners = (graph.variables.get("/".join(scopes[start:])) for start in range(len(scopes)))
        weight = next((x for x in owners if x and x.trainable and x.shape == variable.shape), None)
        if weight and not variable.trainable:
            found[kind][weight.name] = name
    return dict(found)


def nudged(values: Arrays) -> dict[str, np.ndarray]:
    return {name: nudge(x) if x.dtype == np.float32 and x.ndim else x for name, x in values.items()}


def narrowed(value: np.ndarray) -> np.ndarray:
    return value.astype(jax.dtypes.canonicalize_dtype(value.dtype), copy=False)


def _whole(value: Any) -> Any:
    """A tensor whose size depends on the data has zeros beyond it."""
    if not isinstance(value, Padded):
        return value
    data = value.data
    for axis, size in enumerate(value.sizes):
        if size is not None:
            data = jnp.where(jax.lax.broadcasted_iota(np.int32, data.shape, axis) < size, data, 0)
    return data


def _one_shard(graph: Graph) -> Graph:
    marks = graph.of_type("TPUReplicateMetadata") if graph.shards > 1 else []
    nodes = [make(x.name, x.op, x.inputs, x.controls, **{**x.attrs.protos, "num_replicas": 1}) for x in marks]
    return with_nodes(graph, nodes) if nodes else graph


def _only_shapes(graph: Graph, name: str) -> bool:
    """Whether a draw is used for nothing but the mask of a dropout that is off."""
    users = [x for x in graph.consumers[name] if graph.consumers[x.name] and "gradients" not in x.name]
    return all(x.op == "OnesLike" or (x.op in ("Mul", "Add") and _only_shapes(graph, x.name)) for x in users)


def find_logits(graph: Graph, loss: str) -> Iterator[str]:
    """What the loss takes a softmax or a sigmoid of, in each shape that it has had; else the last layers' results."""
    nodes, frames = graph.needed([loss]), blocks.find_frames(graph.nodes)
    products = [node for node in nodes if any(word in node.op for word in _PRODUCTS)]
    inner = {node.name for node in graph.needed(name for node in products for name in node.inputs)}
    last = [node for node in nodes if node.name not in inner and not frames[node.name]]
    ends = [
        x.inputs[0] for x in last if x.op in _SOFTMAXES or (x.op == "ZerosLike" and "logistic_loss" in x.name)
    ]
    if not ends:
        layers = {node.name: f"{node.name}:0" for node in last if node in products}
        for node in last:
            if node.op in ("BiasAdd", "Add", "AddV2", "Reshape") and node_name(node.inputs[0]) in layers:
                is_data = find_inputs(graph, node.inputs[1:]) and node.op != "Reshape"
                layers |= {} if is_data else {node.name: f"{node.name}:0"}
                layers.pop(node_name(node.inputs[0]) if not is_data else "", None)
        ends = list(layers.values())
    for tensor in ends:
        chain = [tensor]
        while (node := graph.node(chain[-1])).op in _SAME_NUMBERS:
            chain.append(node.inputs[0])
        yield from reversed(chain)

"""The graph's own input pipeline, cut out as a graph that TF 1.15 can run by itself."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tensorboard.compat.proto.attr_value_pb2 import AttrValue

from ferry_core.errors import UserError, some
from ferry_graph import blocks, opsets, saving
from ferry_graph.analysis import queues
from ferry_graph.analysis.step import Ask, Choice, Step, refuse, unknown_settings
from ferry_graph.editing import attribute, constant, make, with_nodes
from ferry_graph.graph import Graph, Node, needed, node_name, output_index
from ferry_graph.inputs import Input
from ferry_graph.passes import paths, seeding
from ferry_graph.protos import STRING, Attributes, decode_tensor
from ferry_graph.safety import check_safe, definition

CHECKPOINT = "ferry/checkpoint:0"  # the prefix, which the set-up is fed
OTHER_SOURCES = "give the data with --batches, or tokens with --dataset"

_BATCHED = "ferry/batch/"
# Datasets, with the places of their inputs, counted from the end.
_SLOPPY = {"ParallelInterleaveDataset": -3}
_PARALLEL_CALLS = {"ParallelMapDataset": -1, "MapAndBatchDataset": -2, "ParallelInterleaveDatasetV2": -1}


@dataclass(frozen=True)
class Pipeline:
    graph: Graph  # only the pipeline's nodes
    tensors: Mapping[str, Sequence[str]]  # for each input of the step, the tensor of each shard
    set_up: Sequence[str]  # ops, in order
    runners: Sequence[queues.Runner]

    @property
    def files(self) -> list[str]:
        return paths.named_by(paths.constants(self.graph))

    @property
    def placeholders(self) -> list[str]:
        """The tensors that its set-up must be fed."""
        names = (f"{node.name}:0" for node in self.graph.of_type(*opsets.PLACEHOLDERS))
        return [name for name in names if not name.startswith(_BATCHED)]


def find_pipeline(
    step: Step,
    feeds: Mapping[str, Any],
    iterators: Sequence[str] = (),
    ask: Ask = refuse,
    batched: Sequence[Input] = (),
) -> Pipeline:
    """`feeds` are for the pipeline's own placeholders, such as file names. `iterators` choose among datasets.

    Each draw is fed the tensors in `batched`, under the names that `as_batched` gives.
    """
    graph = step.graph
    tensors = {each.name: _host_tensors(graph, each) for each in step.inputs}
    if batched:
        renamed = {each.name: as_batched(each.name) for each in batched}
        users = [x for name in renamed for x in graph.consumers[node_name(name)]]
        graph = with_nodes(
            graph,
            [
                *(make(node_name(renamed[each.name]), "Placeholder", dtype=each.dtype) for each in batched),
                *(replace(node, inputs=tuple(renamed.get(x, x) for x in node.inputs)) for node in users),
            ],
        )
        tensors = {name: [renamed.get(x, x) for x in each] for name, each in tensors.items()}
    cutter = _Cutter(graph, step, feeds, iterators, ask)
    wanted = [name for each in tensors.values() for name in each]
    found = cutter.cut(wanted)
    own = replace(graph, nodes={node.name: node for node in found})
    drawn = (node for node in needed(own.nodes, wanted, stop=()) if node.op in opsets.PLACEHOLDERS)
    if not batched and (unfed := [f"{node.name}:0" for node in drawn]):
        hint = f"{OTHER_SOURCES}; give a setting with --feed=NAME=VALUE"
        raise UserError(f"has no pipeline for {some(unfed, limit=12)}", graph.path, hint=hint)
    try:
        check_safe(own, own.nodes.values())
    except UserError as error:
        raise UserError(error.cause, graph.path, hint=OTHER_SOURCES) from None
    return Pipeline(own, tensors, list(reversed(cutter.set_up)), cutter.runners)


def as_batched(tensor: str) -> str:
    return f"{_BATCHED}{tensor.replace(':', '/')}:0"


class _Cutter:
    """Gathers the nodes that some tensors need, and the ops that the program ran to make their resources ready."""

    def __init__(
        self, graph: Graph, step: Step, feeds: Mapping[str, Any], iterators: Sequence[str], ask: Ask
    ) -> None:
        self._graph, self._step, self._ask = graph, step, ask
        self._feeds = feeds
        self._chosen = {graph.node(name).name for name in iterators}
        self._unused = set(self._chosen)
        is_tpu = any(each.op in opsets.INFEEDS for each in step.inputs)
        self._nodes = {name: _out_of_loops(graph, x) if is_tpu else x for name, x in graph.nodes.items()}
        self.set_up: list[
            str
        ] = []  # a dataset may use a table or another iterator, which then follows it here
        self.runners: list[queues.Runner] = []

    def cut(self, tensors: Sequence[str]) -> list[Node]:
        seen: set[str] = set()
        while True:
            filling = [name for each in self.runners for name in (*each.enqueues, each.close)]
            found = needed(self._nodes, [*tensors, *self.set_up, *filling], stop=())
            if not (fresh := [node for node in found if node.name not in seen]):
                break
            seen.update(node.name for node in fresh)
            for node in reversed(fresh):
                self._make_ready(node)
        optional = (node for node in found if node.op == "PlaceholderWithDefault")
        defaults = {
            x.name: value for x in optional if (value := self._graph.constant(x.inputs[0])) is not None
        }
        if unknown := {name: _shown(value) for name, value in defaults.items() if value.size == 1}:
            self._ask(unknown_settings(self._graph, unknown, "its pipeline's"))
        if self._unused:
            raise UserError(f"has no iterator that {some(self._unused)} could choose", self._graph.path)
        return found

    def _make_ready(self, node: Node) -> None:
        users = self._graph.consumers.get(node.name, ())
        if handled := [each for each in users if each.op.startswith("IteratorFromStringHandle")]:
            if node.op.startswith("Placeholder"):
                self._nodes[node.name] = make(
                    node.name, "Identity", [self._handle(node, handled[0])], T=STRING
                )
        elif (value := self._step.constants.get(f"{node.name}:0")) is not None:
            self._nodes[node.name] = constant(node.name, value, node.controls)
        elif node.op.startswith("Placeholder") and (name := f"{node.name}:0") in self._feeds:
            self._nodes[node.name] = _as_constant(self._graph, name, self._feeds[name])
        elif re.fullmatch(r"(MultiDevice)?Iterator(V2)?", node.op):
            self.set_up.append(self._initializer(node, users))
        elif "HashTable" in node.op:
            self.set_up.append(self._table_filler(node, users))
        elif node.op in opsets.VARIABLES:
            self.set_up.append(self._assignment(node, users))
        elif queues.is_queue(node) and (runners := queues.runners_of(self._graph, node)):
            self.runners += runners
        elif queues.is_queue(node) or node.op == "Unstage":
            raise self._needs_the_program(node)

    def _needs_the_program(self, node: Node) -> UserError:
        cause = f"gets its data through {node.op} ({node.name}), which only the old program can fill"
        return UserError(cause, self._graph.path, hint=OTHER_SOURCES)

    def _choose(self, candidates: Mapping[str, Collection[str]], cause: str) -> str:
        """Each candidate has the names by which the user may choose it."""
        named = [each for each, names in candidates.items() if self._chosen.intersection(names)]
        if len(named or candidates) > 1:
            hint = "name the one for training with --iterator"
            self._ask(Choice(cause, self._graph, "iterator", named or list(candidates), hint, "NAME"))
        self._unused -= set(candidates[(chosen := next(iter(named or candidates)))])
        return chosen

    def _initializer(self, iterator: Node, users: Iterable[Node]) -> str:
        by_dataset: dict[str, list[str]] = {}
        for node in users:
            if node.op in ("MakeIterator", "MultiDeviceIteratorInit"):
                by_dataset.setdefault(node.inputs[0], []).append(node.name)
        if not by_dataset:
            raise self._needs_the_program(iterator)
        cause = (
            f"can fill {iterator.name} from several datasets, of which only the program knew the training set"
        )
        return self._choose({names[0]: names for names in by_dataset.values()}, cause)

    def _handle(self, placeholder: Node, user: Node) -> str:
        """Every iterator has a handle. One that the program asked for by name comes later."""
        by_iterator: dict[str, list[str]] = {}
        for handle in self._graph.of_type("IteratorToStringHandle"):
            iterator = self._graph.node(handle.inputs[0])
            if "Handle" not in iterator.op and iterator.attrs["output_types"] == user.attrs["output_types"]:
                by_iterator.setdefault(iterator.name, [iterator.name]).append(handle.name)
        if not by_iterator:
            raise self._needs_the_program(placeholder)
        if isinstance(fed := self._feeds.get(f"{placeholder.name}:0"), str):
            self._chosen.add(self._graph.node(fed).name)
        cause = f"can be fed several iterators as {placeholder.name}, of which only the program knew the training set"
        return self._choose({names[-1]: names for names in by_iterator.values()}, cause) + ":0"

    def _table_filler(self, table: Node, users: Iterable[Node]) -> str:
        """A table that can change is in the checkpoint."""
        for node in (node for node in users if opsets.fills_table(node.op)):
            return self._from_checkpoint(node)
        raise self._needs_the_program(table)

    def _assignment(self, node: Node, users: Iterable[Node]) -> str:
        """A variable of the pipeline's own, such as a count of epochs or a whole dataset."""
        graph = self._graph
        writes = (each for each in self._step.nodes if opsets.writes(each.op))
        if any(node_name(graph.origin(each.inputs[0])) == node.name for each in writes):
            cause = f"has a pipeline that reads {node.name}, which the step changes"
            raise UserError(cause, graph.path, hint=OTHER_SOURCES)
        assigns = [each for each in users if each.op in ("Assign", "AssignVariableOp")]
        if node.name in graph.variables and graph.variables[node.name].in_saver:
            assigns = [
                each for each in assigns if graph.node(graph.origin(each.inputs[1])).op in saving.RESTORES
            ]
        if not assigns:
            raise self._needs_the_program(node)
        return self._from_checkpoint(assigns[0])

    def _from_checkpoint(self, node: Node) -> str:
        """The op gets reads of its own in place of the saver's, which takes the whole model at once."""
        graph, inputs = self._graph, list(node.inputs)
        for at, tensor in enumerate(map(graph.origin, node.inputs)):
            if (saver := graph.node(tensor)).op != "RestoreV2":
                continue
            name, index = f"{node.name}/ferry_restore_{at}", output_index(tensor)
            key, part = (
                constant(f"{name}/{label}", np.asarray(graph.constant(listed))[index : index + 1])
                for label, listed in zip(("key", "slice"), saver.inputs[1:], strict=True)
            )
            dtypes = AttrValue(list={"type": [saver.attrs.protos["dtypes"].list.type[index]]})
            read = make(name, "RestoreV2", [CHECKPOINT, f"{key.name}:0", f"{part.name}:0"], dtypes=dtypes)
            prefix = make(node_name(CHECKPOINT), "Placeholder", dtype=STRING)
            self._nodes |= {each.name: each for each in (key, part, prefix, read)}
            inputs[at] = f"{name}:0"
        self._nodes[node.name] = replace(node, inputs=tuple(inputs))
        return node.name


def _shown(value: np.ndarray) -> object:
    return os.fsdecode(value.item()) if value.dtype == STRING else value.item()


def _host_tensors(graph: Graph, wanted: Input) -> Sequence[str]:
    if wanted.op not in opsets.INFEEDS:
        return wanted.enqueued or [wanted.name]
    if len(wanted.enqueued) != graph.shards:
        cause = f"fills {wanted.name} on {len(wanted.enqueued)} of its {graph.shards} shards"
        raise UserError(cause, graph.path, hint=OTHER_SOURCES)
    return wanted.enqueued


def _out_of_loops(graph: Graph, node: Node) -> Node:
    """A TPU's host reads its batches in a loop, of which one iteration is wanted."""

    def is_pivot(name: str) -> bool:
        source = graph.node(graph.origin(f"{name}:0", {"Identity"}))
        return blocks.is_loop_switch(graph.nodes, source)

    controls = tuple(name for name in node.controls if not is_pivot(name))
    if node.op.startswith("InfeedEnqueue"):  # the next shard's batch may wait for it
        return make(node.name, "NoOp", (), [*controls, *map(node_name, node.inputs)])
    if node.op in blocks.ENTERS:
        return make(node.name, "Identity", node.inputs, controls, T=node.attrs.protos["T"])
    return replace(node, controls=controls)


def to_definition(
    pipeline: Pipeline, local: Mapping[str, str], moves: Mapping[str, str], seed: int | None
) -> tuple[bytes, list[str]]:
    """A GraphDef that reads the `local` place of each of its files, and applies `moves` to paths that it computes.

    `seed` decides the order of its elements; with None, its threads do. Also returns the nodes that lost theirs.
    """
    graph = pipeline.graph
    result, names = definition(graph, graph.nodes.values()), {node.name for node in paths.constants(graph)}
    bodies = [(function.signature.name, function.node_def) for function in result.library.function]
    slowed = []
    for scope, nodes in [("", result.node), *bodies]:
        for node in list(nodes):
            if node.name in names and node.op == "Const" and node.attr["dtype"] == attribute(STRING):
                value = decode_tensor(node.attr["value"].tensor)
                texts = [os.fsencode(local.get(os.fsdecode(text), text)) for text in value.flat]
                node.attr["value"].CopyFrom(attribute(np.array(texts, object).reshape(value.shape)))
            if seed is not None and _keep_order(graph, nodes, node, scope):
                slowed.append(node.name)
        if seed is not None:
            seeding.seed_unseeded(nodes, scope, seed, restarts=False)
    return paths.guarded(graph, result, moves).SerializeToString(), slowed


def _as_constant(graph: Graph, name: str, value: Any) -> Node:
    node = graph.node(name)
    try:
        if (dtype := node.attrs["dtype"]) != STRING:
            return constant(node.name, np.array(value, dtype))
        texts = np.array(np.char.encode(np.array(value, str)), object)
        is_list = len(node.attrs.get("shape") or ()) == 1
        return constant(node.name, texts.reshape(-1) if is_list else texts)
    except (ValueError, TypeError, KeyError, OverflowError):
        raise UserError(f"cannot take {value!r} for {name}", graph.path) from None


def _keep_order(graph: Graph, siblings: Any, node: Any, scope: str) -> bool:
    """Keep the elements in order. Returns whether that cost the node its threads."""
    op = node.op.removeprefix("Experimental")
    nodes = graph.functions[scope].nodes if scope else graph.nodes

    def give(place: int, value: np.ndarray) -> None:
        at = place + sum(not name.startswith("^") for name in node.input)
        added = siblings.add(name=f"{node.name}/ferry_input_{at}", op="Const")
        added.attr["dtype"].CopyFrom(attribute(value.dtype))
        added.attr["value"].CopyFrom(attribute(value))
        node.input[at] = f"{added.name}:output:0" if scope else added.name

    if queues.is_queue(node):  # one thread fills it and empties it, so it must never be full
        node.attr["capacity"].i = -1
    if op in _SLOPPY:
        give(_SLOPPY[op], np.array(False))
    if "sloppy" in node.attr:
        node.attr["sloppy"].b = False
    if op == "OptimizeDataset":  # which may be told to make the others sloppy, or parallel
        asked = nodes[node_name(nodes[node.name].inputs[1])].attrs.get("value", np.zeros(0))
        give(-1, np.array([each for each in asked.flat if not re.search(b"sloppy|parallel", each)], object))
    called = (
        each for name in Attributes(node.attr).functions() for each in graph.functions[name].nodes.values()
    )
    if op in _PARALLEL_CALLS and any(opsets.is_random(each.op) for each in graph.with_functions(called)):
        give(_PARALLEL_CALLS[op], np.array(1, np.int32 if op == "ParallelMapDataset" else np.int64))
        return True
    return False

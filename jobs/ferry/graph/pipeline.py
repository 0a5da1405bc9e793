"""The graph's own tf.data pipeline, cut out as a graph that TF 1.15 can run by itself."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ferry.graph.options import Data
from ferry.runs import buckets
from ferry_core import events
from ferry_core.errors import UserError
from ferry_graph import Graph, Input, Node, Step, blocks, check_safe, definition, opsets
from ferry_graph.graph import needed, node_name
from ferry_graph.passes import paths, seeding
from ferry_graph.passes.editing import attribute, constant, make
from ferry_graph.protos import STRING, Attributes, decode_tensor

_SETS_UP = re.compile(r"MakeIterator|MultiDeviceIteratorInit|InitializeTable.*|LookupTableImport.*")
_NEEDS_THE_PROGRAM = re.compile(r"QueueDequeue.*|Unstage|Reader.*")
_OTHER_SOURCES = "give the data with --batches, or tokens with --dataset"
# Datasets, with the places of their inputs, counted from the end.
_SEEDS = {"ShuffleDataset": -2, "ShuffleAndRepeatDataset": -3, "RandomDataset": -2, "SamplingDataset": -2}
_SLOPPY = {"ParallelInterleaveDataset": -3}
_PARALLEL_CALLS = {"ParallelMapDataset": -1, "MapAndBatchDataset": -2, "ParallelInterleaveDatasetV2": -1}


@dataclass(frozen=True)
class Pipeline:
    graph: Graph  # only the pipeline's nodes
    tensors: Mapping[str, Sequence[str]]  # for each input of the step, the tensor of each shard
    set_up: Sequence[str]  # ops, in order
    feeds: Mapping[str, Any]

    @property
    def files(self) -> list[str]:
        return paths.named_by(paths.constants(self.graph, self.graph.nodes.values()))


def find_pipeline(step: Step, feeds: Mapping[str, Any]) -> Pipeline:
    """`feeds` are for the pipeline's own placeholders, such as its file names."""
    graph = step.graph
    if unfed := [each.name for each in step.inputs if each.op in opsets.PLACEHOLDERS]:
        hint = f"{_OTHER_SOURCES}; give a setting with --feed=NAME=VALUE"
        raise UserError(f"has no pipeline for {', '.join(unfed)}", graph.path, hint=hint)
    tensors = {each.name: _host_tensors(graph, each) for each in step.inputs}
    is_tpu = any(each.op in opsets.INFEEDS for each in step.inputs)
    nodes = {name: _out_of_loops(graph, node) if is_tpu else node for name, node in graph.nodes.items()}
    wanted = [name for each in tensors.values() for name in each]
    set_up: dict[str, str] = {}
    while True:  # a dataset may use a table or another iterator, which is then set up before it
        found = needed(nodes, [*wanted, *set_up.values()], stop=())
        more = {
            node.name: each for node in found if node.name not in set_up and (each := _set_up(graph, node))
        }
        if not more:
            break
        set_up = more | set_up
    for node in found:
        if _NEEDS_THE_PROGRAM.fullmatch(node.op) or node.op in opsets.VARIABLES:
            cause = f"gets its data through {node.op} ({node.name}), which only the old program can fill"
            raise UserError(cause, graph.path, hint=_OTHER_SOURCES)
        if node.op in opsets.PLACEHOLDERS and f"{node.name}:0" not in feeds:
            hint = f"give it with --feed={node.name}=VALUE, or {_OTHER_SOURCES}"
            raise UserError(f"has a pipeline that needs a value for {node.name}", graph.path, hint=hint)
    own = replace(graph, nodes={node.name: node for node in found})
    try:
        check_safe(own, own.nodes.values())
    except UserError as error:
        raise UserError(error.cause, graph.path, hint=_OTHER_SOURCES) from None
    used = {name: value for name, value in feeds.items() if node_name(name) in own.nodes}
    return Pipeline(own, tensors, list(set_up.values()), used)


def _host_tensors(graph: Graph, wanted: Input) -> Sequence[str]:
    if wanted.op not in opsets.INFEEDS:
        return [wanted.name]
    if len(wanted.enqueued) != graph.shards:
        cause = f"fills {wanted.name} on {len(wanted.enqueued)} of its {graph.shards} shards"
        raise UserError(cause, graph.path, hint=_OTHER_SOURCES)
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


def _set_up(graph: Graph, resource: Node) -> str | None:
    """Of an iterator that is shared by several datasets, the first is the one that trains."""
    if not re.fullmatch(r"(MultiDevice)?Iterator(V2)?|.*HashTable.*", resource.op):
        return None
    return next((node.name for node in graph.consumers[resource.name] if _SETS_UP.fullmatch(node.op)), None)


def to_definition(pipeline: Pipeline, data: Data, seed: int, run: str, emit: events.Emit) -> bytes:
    """With its files found and, unless `--sloppy`, in an order that `seed` decides."""
    moves = {
        _folder(old): _folder(new if paths.is_remote(new) else _absolute(new))
        for old, new in data.moves().items()
    }
    fed = [_as_constant(pipeline.graph, name, value) for name, value in pipeline.feeds.items()]
    graph = replace(pipeline.graph, nodes={**pipeline.graph.nodes, **{node.name: node for node in fed}})
    named = paths.constants(graph, graph.nodes.values())
    local = {path: _local(graph, path, moves, run, emit) for path in paths.named_by(named)}
    for old in moves:
        if local and all(paths.moved(path, {old: ""}) == path for path in local):
            emit(events.Note(f"the graph names no file at {old}, but {next(iter(local))}", warning=True))

    result, names = definition(graph, graph.nodes.values()), {node.name for node in named}
    bodies = [(function.signature.name, function.node_def) for function in result.library.function]
    slowed = []
    for scope, nodes in [("", result.node), *bodies]:
        for node in list(nodes):
            if node.name in names and node.op == "Const" and node.attr["dtype"] == attribute(STRING):
                value = decode_tensor(node.attr["value"].tensor)
                texts = [os.fsencode(local.get(os.fsdecode(text), text)) for text in value.flat]
                node.attr["value"].CopyFrom(attribute(np.array(texts, object).reshape(value.shape)))
            if not data.sloppy and _make_repeatable(graph, nodes, node, scope, seed):
                slowed.append(node.name)
    if slowed:
        text = f"{slowed[0]} draws random numbers, so for exact resumes it runs in one thread; see --sloppy"
        emit(events.Note(text))
    on_disk = {old: new for old, new in moves.items() if not paths.is_remote(new)}
    return paths.guarded(graph, result, on_disk).SerializeToString()


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _folder(path: str) -> str:
    return path.rstrip("/") or path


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


def _local(graph: Graph, given: str, moves: Mapping[str, str], run: str, emit: events.Emit) -> str:
    """A bucket is contacted only if the user has named it: in `moves`, or as the place of the run."""
    path = paths.moved(given, moves).removeprefix("file://")
    if not paths.is_remote(path):
        paths.check_exists(graph, given, path)
        return path
    bucket = "/".join(path.split("/")[:3])
    if buckets.is_url(path) and any(f"{each}/".startswith(f"{bucket}/") for each in (*moves.values(), run)):
        copy = buckets.local_dataset(path, emit)
        paths.check_exists(graph, given, copy)
        return copy
    hint = f"say where the files are now with --data={bucket}=NEW"
    hint += f"; --data={bucket}={bucket} reads them from there" * buckets.is_url(path)
    raise UserError(f"reads {path}, which is not on this machine", graph.path, hint=hint)


def _make_repeatable(graph: Graph, siblings: Any, node: Any, scope: str, seed: int) -> bool:
    """Seed what has no seed, and keep elements in order. Returns whether that cost the node its threads."""
    op, own = node.op.removeprefix("Experimental"), seeding.number_for(seed, scope, node.name)
    nodes = graph.functions[scope].nodes if scope else graph.nodes

    def give(place: int, value: np.ndarray) -> None:
        at = place + sum(not name.startswith("^") for name in node.input)
        added = siblings.add(name=f"{node.name}/ferry_input_{at}", op="Const")
        added.attr["dtype"].CopyFrom(attribute(value.dtype))
        added.attr["value"].CopyFrom(attribute(value))
        node.input[at] = added.name + ":output:0" * bool(scope)

    if seeding.is_random(op) and not any(Attributes(node.attr).get(key) for key in ("seed", "seed2")):
        node.attr["seed"].i = own
    if op in _SEEDS:
        inputs = nodes[node.name].inputs[_SEEDS[op] :][:2]
        if not any(_is_set(nodes, name) for name in inputs):
            give(_SEEDS[op], np.array(own, np.int64))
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
    if op in _PARALLEL_CALLS and any(seeding.is_random(each.op) for each in graph.with_functions(called)):
        give(_PARALLEL_CALLS[op], np.array(1, np.int32 if op == "ParallelMapDataset" else np.int64))
        return True
    return False


def _is_set(nodes: Mapping[str, Node], seed: str) -> bool:
    """Without a seed both inputs are 0, the second behind a Select."""
    node = nodes[node_name(seed)]
    node = nodes[node_name(node.inputs[2])] if node.op == "Select" else node
    return node.op != "Const" or bool(node.attrs["value"].any())

"""From a path to a graph, and to the checkpoint that goes with it. Nothing is written, and nothing is run."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from tensorboard.compat.proto.graph_pb2 import GraphDef
from tensorboard.compat.proto.meta_graph_pb2 import MetaGraphDef

from ferry_convert import locate
from ferry_convert.bundle.single_file import SHARD
from ferry_core.errors import UserError
from ferry_graph import live, opsets, saving
from ferry_graph.graph import Function, Graph, Node, Nodes, sort
from ferry_graph.passes import collectives, sync_replicas, tpu_loops
from ferry_graph.protos import Attributes, decoding

MAX_BYTES = (1 << 31) - 1  # protobuf's own limit
MAX_TEXT_BYTES = 1 << 28  # text is parsed in Python, at about a megabyte a second
MAX_NODES = 1_000_000  # GPT-2 1558M's training graph has about 50,000

_SAVED_MODELS = ("saved_model.pb", "saved_model.pbtxt")
_GRAPH_SUFFIXES = (".meta", ".pb", ".pbtxt")


def read_graph(run: str | os.PathLike[str], tag: str = "serve") -> Graph:
    """`run` is a folder, a checkpoint, a `.meta`, a `graph.pbtxt`, a frozen `.pb` or a SavedModel.

    `tag` chooses among the graphs of a SavedModel that has several.
    """
    file, checkpoint = _locate(run)
    if file is None:
        if not checkpoint and not Path(run).expanduser().exists():
            raise UserError("there is no such run", run)
        hint = "TensorFlow saves it beside each checkpoint, as a .meta file or as graph.pbtxt"
        raise UserError("has no graph", run, hint=hint)
    with decoding(file):
        return _decode(_parse(file, tag), file, checkpoint, sync_replicas.alone)


def parse_graph(meta_graph: bytes, path: Path) -> Graph:
    """A serialized MetaGraphDef. `path` is only for messages."""
    with decoding(path):
        return _decode(MetaGraphDef.FromString(meta_graph), path, None)


def grown(graph: Graph, definition: bytes, trainable: Collection[str]) -> Graph:
    """A running program's `graph`, with the nodes and functions of a serialized GraphDef."""
    added, meta = GraphDef.FromString(definition), MetaGraphDef()
    meta.CopyFrom(graph.meta)
    meta.graph_def.versions.CopyFrom(added.versions)
    meta.graph_def.library.MergeFrom(added.library)
    given = {**graph.nodes, **{proto.name: Node.decode(proto) for proto in added.node}}
    nodes = live.noted(collectives.in_one_process(given), given)
    functions = _functions(meta.graph_def.library) if added.library.function else graph.functions
    return live.with_variables(Graph(graph.path, meta, nodes, functions), trainable)


def find_graph(run: str | os.PathLike[str]) -> Path | None:
    """The file that `read_graph` would read, if there is one."""
    return _locate(run)[0]


def _locate(run: str | os.PathLike[str]) -> tuple[Path | None, Path | None]:
    if "://" in os.fspath(run):
        raise UserError("is not on this machine", run, hint="copy the run to a local folder first")
    path = Path(run).expanduser()
    if path.name == "checkpoint" and path.is_file():
        path = path.parent
    for file in (path, *(path / name for name in _SAVED_MODELS)):
        if file.name in _SAVED_MODELS and file.is_file():
            return file, _bundle(file.parent / "variables" / "variables")
    if path.is_dir():
        checkpoint = locate.find_checkpoint(path)
        return _graph_for(checkpoint, path), checkpoint
    if path.suffix in _GRAPH_SUFFIXES and path.is_file():
        return path, _bundle(path.with_suffix("")) or _latest_bundle(path.parent)
    part = locate.BUNDLE_PART.fullmatch(path.name)
    checkpoint = _bundle(path.with_name(part[1]) if part else path) or (path if path.is_file() else None)
    return checkpoint and _graph_for(checkpoint, path.parent), checkpoint


def _bundle(prefix: Path) -> Path | None:
    return prefix if Path(f"{prefix}.index").is_file() or locate.is_v1(prefix) else None


def _latest_bundle(folder: Path) -> Path | None:
    return locate.find_checkpoint(folder) if any(folder.glob("*.index")) else None


def _graph_for(checkpoint: Path | None, folder: Path) -> Path | None:
    """A checkpoint's own graph, else the folder's latest: many programs write theirs with the first save only."""
    if checkpoint and (own := Path(SHARD.sub("", str(checkpoint)) + ".meta")).is_file():
        return own
    if metas := [path for path in folder.glob("[!.]*.meta") if path.is_file()]:
        return max(metas, key=lambda path: ([int(digits) for digits in re.findall(r"\d+", path.name)], path))
    if (folder / "graph.pbtxt").is_file():
        return folder / "graph.pbtxt"
    frozen = [] if checkpoint else sorted(folder.glob("[!.]*.pb"))
    if len(frozen) > 1:
        names = ", ".join(path.name for path in frozen[:5])
        raise UserError(f"holds several graphs ({names})", folder, hint="name the one you mean")
    return frozen[0] if frozen else None


def _parse(file: Path, tag: str) -> Any:
    is_text = file.suffix == ".pbtxt"
    size, limit = file.stat().st_size, MAX_TEXT_BYTES if is_text else MAX_BYTES
    if size > limit:
        raise UserError(f"has {size:,} bytes, and the limit for a {file.suffix} graph is {limit:,}", file)
    kind = MetaGraphDef if ".meta" in file.suffixes else GraphDef
    proto = _saved_model_class()() if file.name in _SAVED_MODELS else kind()
    if is_text:
        text_format.Parse(file.read_text("utf-8-sig"), proto, allow_unknown_field=True)
    else:
        proto.ParseFromString(file.read_bytes())
    if file.name in _SAVED_MODELS:
        return max(proto.meta_graphs, key=lambda meta: tag in meta.meta_info_def.tags)
    return proto if kind is MetaGraphDef else MetaGraphDef(graph_def=proto)


@cache
def _saved_model_class() -> Any:
    """tensorboard lacks this one message, which is a list of MetaGraphDefs."""
    file = descriptor_pb2.FileDescriptorProto(name="ferry/saved_model.proto", package="ferry")
    file.dependency.append(MetaGraphDef.DESCRIPTOR.file.name)
    file.message_type.add(name="SavedModel").field.add(
        name="meta_graphs",
        number=2,
        label="LABEL_REPEATED",
        type="TYPE_MESSAGE",
        type_name=f".{MetaGraphDef.DESCRIPTOR.full_name}",
    )
    pool = descriptor_pool.Default()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("ferry.SavedModel"))


def _decode(
    meta: Any, path: Path, checkpoint: Path | None, rewrite: Callable[[Nodes], Nodes] = dict
) -> Graph:
    library = meta.graph_def.library.function
    count = len(meta.graph_def.node) + sum(len(function.node_def) for function in library)
    if count > MAX_NODES:
        raise UserError(f"has {count:,} nodes, and the limit is {MAX_NODES:,}", path)
    nodes = {proto.name: Node.decode(proto) for proto in meta.graph_def.node}
    if not nodes or not all(node.name and node.op for node in nodes.values()):
        raise ValueError("it has no nodes, or one without a name")
    if len(nodes) < len(meta.graph_def.node):
        raise ValueError("two nodes have the same name")
    functions = _functions(meta.graph_def.library)
    nodes = sort(rewrite(sort(collectives.in_one_process(nodes))))
    graph = Graph(path, meta, sort(tpu_loops.one_iteration(nodes, functions)), functions)
    graph.variables = saving.find_variables(graph)
    graph.checkpoint = checkpoint if graph.variables else None
    return graph


def _functions(library: Any) -> dict[str, Function]:
    outputs = {each.signature.name: [x.name for x in each.signature.output_arg] for each in library.function}
    return {each.signature.name: _function(each, outputs) for each in library.function}


def _function(proto: Any, outputs: dict[str, list[str]]) -> Function:
    ops = {node.name: node for node in proto.node_def}

    def numbered(tensor: str) -> str:
        """Here a tensor is "node:argument:index", or a parameter's name."""
        name, *rest = tensor.split(":")
        if len(rest) < 2:
            return f"{name}:0"
        arguments = outputs.get(ops[name].op) or opsets.output_names(ops[name].op)
        first = arguments.index(rest[0]) if rest[0] in arguments else 0
        if rest[0] == "dense_values":  # which follow three lists for the sparse features
            first = 3 * len(Attributes(ops[name].attr).get("sparse_types", ()))
        if rest[0] == "biases" and ops[name].op.startswith("Cudnn"):  # which follow a list of weights
            attrs = Attributes(ops[name].attr)
            first = attrs.get("num_params") or attrs["num_params_weights"]
        return f"{name}:{first + int(rest[1])}"

    parameters = [argument.name for argument in proto.signature.input_arg]
    nodes = {name: Node(name, "_Arg", (), (), Attributes({})) for name in parameters}
    for node in map(Node.decode, proto.node_def):
        nodes[node.name] = replace(node, inputs=tuple(map(numbered, node.inputs)))
    results = tuple(numbered(proto.ret[result.name]) for result in proto.signature.output_arg)
    effects = [name for name, node in nodes.items() if opsets.writes(node.op) or node.op == "Assert"]
    required = tuple(nodes[name].name for name in sorted(proto.control_ret.values()))
    return Function(
        sort(nodes), tuple(f"{name}:0" for name in parameters), results, (*effects, *required), required
    )

"""The tensors through which data enters a graph, and the names of the features that they carry."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from ferry_graph import opsets
from ferry_graph.graph import Graph, Node, Nodes, needed, node_name, output_index
from ferry_graph.protos import PartialShape

HOST_TENSOR = "_host_tensor"  # of a placeholder that stands for a tensor of the pipeline

_PARSERS = ("ParseExample", "ParseSingleExample")
_ITERATORS = ("IteratorGetNext", "IteratorGetNextSync")
# Datasets whose elements are put together in ways that are not followed.
_REGROUPING = ("Zip", "GroupBy", "Scan", "Window", "Interleave", "FlatMap")


@dataclass(frozen=True)
class Input:
    name: str  # of the tensor
    op: str
    dtype: np.dtype | None  # None if the file does not say
    shape: PartialShape  # on one shard
    feature: str | None = None  # its key in the tf.Example that the pipeline parses
    enqueued: tuple[
        str, ...
    ] = ()  # the host's tensor for each shard, if that is another: see `HOST_TENSOR`, and infeeds


def find_inputs(graph: Graph, targets: Iterable[str], fed: Collection[str] = ()) -> tuple[Input, ...]:
    """What must still be fed to run these ops and tensors, in the file's order."""
    targets = list(targets)
    nodes = graph.needed(targets, fed)
    used = {*targets, *(name for node in nodes if node.op not in opsets.SOURCES for name in node.used_inputs)}
    place = {node.name: index for index, node in enumerate(nodes) if node.op in opsets.SOURCES}
    names = [name for name in used if ":" in name and node_name(name) in place and name not in fed]
    return tuple(
        describe(graph, name) for name in sorted(names, key=lambda x: (place[node_name(x)], output_index(x)))
    )


def describe(graph: Graph, tensor: str) -> Input:
    node, index = graph.node(tensor), output_index(tensor)

    def attribute(single: tuple[str, ...], listed: tuple[str, ...]) -> object:
        for name in listed:
            if index < len(node.attrs.get(name, ())):
                return node.attrs[name][index]
        return next((node.attrs[name] for name in single if name in node.attrs and index == 0), None)

    dtype = attribute(("dtype", "Tout", "out_type"), ("output_types", "dtypes", "component_types"))
    shape = node.output_shape(index)
    if shape is None and "_output_shapes" not in node.attrs:
        shape = attribute(("shape",), ("output_shapes", "shapes"))  # type: ignore[assignment]
        if (
            shape == ()
            and node.op == "Placeholder"
            and HOST_TENSOR not in node.attrs
            and graph.meta.graph_def.versions.producer < 22
        ):
            shape = None  # before TF 1.2, no axes stood for any shape
    enqueued = _enqueued(graph, node, index)
    feature = _feature(graph, graph.nodes, enqueued[0] if enqueued else tensor, None)
    return Input(tensor, node.op, dtype if isinstance(dtype, np.dtype) else None, shape, feature, enqueued)


def _enqueued(graph: Graph, node: Node, index: int) -> tuple[str, ...]:
    if node.op not in opsets.INFEEDS:
        return (node.attrs[HOST_TENSOR],) if HOST_TENSOR in node.attrs else ()
    enqueues = graph.of_type(node.op.replace("Dequeue", "Enqueue"))
    return tuple(each.inputs[index] for each in enqueues if index < len(each.inputs))


def _feature(graph: Graph, nodes: Nodes, tensor: str, dataset: tuple[Nodes, str] | None) -> str | None:
    """The one feature that `tensor` is made from. Inside a map's function, `dataset` is what is mapped."""
    stops = {*_PARSERS, *_ITERATORS, "_Arg"}
    above = needed(nodes, [tensor], stop=stops)
    used = {tensor, *(name for node in above if node.op not in stops for name in node.inputs)}
    found = [name for name in used if nodes[node_name(name)].op in stops]
    if len(found) != 1:
        return None
    node, index = nodes[node_name(found[0])], output_index(found[0])
    if node.op in _PARSERS:
        return _dense_key(nodes, node, index)
    if node.op == "_Arg":
        index = [name for name, each in nodes.items() if each.op == "_Arg"].index(node.name)
    else:
        dataset = _dataset(graph, graph.node(graph.origin(node.inputs[0])))
    return _component(graph, *dataset, index) if dataset else None


def _dense_key(nodes: Nodes, parser: Node, index: int) -> str | None:
    sparse = len(parser.attrs.get("sparse_types", ()))
    if (index := index - 3 * sparse) < 0:
        return None
    if parser.op == "ParseSingleExample":
        return parser.attrs["dense_keys"][index]
    key = nodes[node_name(parser.inputs[2 + sparse + index])]
    return key.attrs["value"].item().decode(errors="replace") if key.op == "Const" else None


def _dataset(graph: Graph, iterator: Node) -> tuple[Nodes, str] | None:
    if factory := graph.functions.get(iterator.attrs.get("dataset_factory", "")):
        return factory.nodes, factory.results[0]
    makers = [node for node in graph.consumers[iterator.name] if node.op == "MakeIterator"]
    return (graph.nodes, makers[0].inputs[0]) if makers else None


def _component(graph: Graph, nodes: Nodes, dataset: str, index: int) -> str | None:
    while (node := nodes[node_name(dataset)]).inputs and not any(word in node.op for word in _REGROUPING):
        dataset = node.inputs[0]
        if "ParseExample" in node.op:
            keys = sorted((*node.attrs["dense_keys"], *node.attrs["sparse_keys"]))
            return keys[index] if index < len(keys) else None
        if mapped := graph.functions.get(node.attrs.get("f", "")):
            results = mapped.results
            return (
                _feature(graph, mapped.nodes, results[index], (nodes, dataset))
                if index < len(results)
                else None
            )
    return None

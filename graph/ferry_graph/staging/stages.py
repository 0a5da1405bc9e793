"""A stage of `partition` as something that runs: a computation for the engine, or nodes for TensorFlow."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from tensorboard.compat.proto.graph_pb2 import GraphDef

from ferry_graph import live, opsets
from ferry_graph.analysis.shards import per_core
from ferry_graph.analysis.step import Computation, may_write
from ferry_graph.editing import make, with_nodes
from ferry_graph.feeding import Call
from ferry_graph.graph import Graph, Node, node_name, output_index
from ferry_graph.inputs import find_inputs
from ferry_graph.passes import nhwc
from ferry_graph.staging.partition import Stage

_SHAPES = ("Shape", "ShapeN", "Size", "Rank")
_LARGEST_SHAPE = 8  # elements
_IS_SHAPE = "_is_shape"  # of a stand-in
# The places of the inputs that must be known while tracing, since they decide a shape.
_SIZES = {
    **dict.fromkeys(
        ("Fill", "RandomUniform", "RandomUniformInt", "RandomStandardNormal", "TruncatedNormal"), (0,)
    ),
    **dict.fromkeys(("TensorArrayV3", "StatelessRandomUniform", "StatelessRandomNormal"), (0,)),
    **dict.fromkeys(
        ("Reshape", "Tile", "BroadcastTo", "OneHot", "Pad", "PadV2", "MirrorPad", "TopKV2"), (1,)
    ),
    **dict.fromkeys(
        ("Multinomial", "SparseToDense", "ResizeBilinear", "ResizeNearestNeighbor", "SplitV"), (1,)
    ),
    **dict.fromkeys(
        ("Transpose", "ExpandDims", "Sum", "Mean", "Max", "Min", "Prod", "ArgMax", "ArgMin"), (1,)
    ),
    **dict.fromkeys(("Slice", "ScatterNd", "UnsortedSegmentSum", "SparseFillEmptyRows", "LinSpace"), (2,)),
    **dict.fromkeys(
        ("SparseTensorDenseMatMul", "SparseTensorDenseAdd", "SparseReorder", "SparseReduceSum"), (2,)
    ),
    **dict.fromkeys(
        ("StatefulUniform", "StatefulUniformInt", "StatefulStandardNormalV2", "StatefulTruncatedNormal"), (2,)
    ),
    "SparseReshape": (1, 2),
    "StridedSlice": (1, 2, 3),
    "Range": (0, 1, 2),
}


def connected(graph: Graph, connections: Collection[tuple[str, str]]) -> Graph:
    """The graph in which each pair's first tensor takes the place of its second, as a Keras callable may ask."""
    nodes = []
    for source, target in connections:
        code = live.without_ref(live.type_code(graph, source))
        nodes.append(
            make(node_name(target), "Identity", [source], T=live.type_attribute(code), **live.giving(code))
        )
    return with_nodes(graph, nodes) if nodes else graph


def _stand_in(graph: Graph, tensor: str) -> Node:
    """The placeholder that takes a tensor's place."""
    if (node := graph.node(tensor)).op in opsets.PLACEHOLDERS:
        return replace(node, controls=())
    code = live.without_ref(live.type_code(graph, tensor))
    name = f"{node.name}/ferry_fed{output_index(tensor)}"
    return make(name, "Placeholder", dtype=live.type_attribute(code), **live.giving(code))


def _alone(graph: Graph, stage: Stage) -> tuple[Graph, dict[str, str]]:
    """The stage's nodes with nothing else, and the placeholder for each of its inputs."""
    stand_ins = {tensor: _stand_in(graph, tensor) for tensor in stage.inputs}
    fed = {tensor: f"{node.name}:0" for tensor, node in stand_ins.items()}
    nodes, own = {node.name: node for node in stand_ins.values()}, set(stage.nodes)
    for node in map(graph.nodes.__getitem__, stage.nodes):
        edges = tuple(fed.get(x, x) for x in node.inputs), tuple(x for x in node.controls if x in own)
        is_whole = edges == (node.inputs, node.controls)
        nodes[node.name] = node if is_whole else replace(node, inputs=edges[0], controls=edges[1])
    variables = {name: each for name, each in graph.variables.items() if name in nodes}
    return replace(graph, nodes=nodes, variables=variables), fed


def for_device(graph: Graph, stage: Stage) -> tuple[Computation, dict[str, str]]:
    """The computation, and for each of its inputs the stage's input that it is."""
    alone, fed = _alone(graph, stage)
    sources = {stand_in: tensor for tensor, stand_in in fed.items()}
    infeeds = alone.of_type(*opsets.INFEEDS)
    sources |= {f"{x.name}:{at}": sources[each] for x in infeeds for at, each in enumerate(x.inputs)}
    shapes = [alone.node(fed[tensor]) for tensor in stage.inputs if _is_shape(graph, tensor)]
    marked = [make(node.name, node.op, (), (), **node.attrs.protos, **{_IS_SHAPE: True}) for node in shapes]
    alone = with_nodes(alone, [*marked, *(replace(node, inputs=()) for node in infeeds)])
    call = Call(stage.targets, stage.outputs, find_inputs(alone, [*stage.targets, *stage.outputs]))
    return Computation(alone, (call,)), {each.name: sources[each.name] for each in call.inputs}


def _is_shape(graph: Graph, tensor: str) -> bool:
    """Whether it is whole numbers that follow from shapes and constants alone."""
    todo, seen = [tensor], set()
    while todo:
        node = graph.node(name := todo.pop())
        if live.dtype_of(graph, name).kind != "i" or live.STATEFUL in node.attrs or node.op in opsets.SOURCES:
            return False
        if name not in seen and node.op not in _SHAPES:
            seen.add(name)
            todo += node.inputs
    return True


def deciding_shapes(computation: Computation) -> set[str]:
    """The inputs, of whole numbers or scalar, on whose values a shape may depend."""
    graph, seen = computation.graph, set()
    todo = [x.inputs[at] for x in computation.nodes for at in _SIZES.get(x.op, ()) if at < len(x.inputs)]
    while todo:
        node = graph.node(tensor := todo.pop())
        kind, is_scalar = live.dtype_of(graph, tensor).kind, node.output_shape(output_index(tensor)) == ()
        if tensor not in seen and (kind == "i" or (kind == "f" and is_scalar)):
            seen.add(tensor)
            todo += () if node.op in _SHAPES else node.inputs
    return {x.name for x in computation.inputs if x.name in seen or _IS_SHAPE in graph.node(x.name).attrs}


def sizes_among(inputs: Mapping[str, np.ndarray], deciding: Collection[str]) -> dict[str, np.ndarray]:
    """The inputs to compile in: those of `deciding_shapes` that are small enough to be a shape."""
    return {name: x for name, x in inputs.items() if name in deciding and x.size <= _LARGEST_SHAPE}


@dataclass(frozen=True)
class ForHost:
    definition: GraphDef
    feeds: Mapping[str, str]  # each input's name in the definition
    fetches: Mapping[str, str]
    targets: tuple[str, ...]


def for_host(graph: Graph, stage: Stage, edited: Collection[str] = ()) -> ForHost:
    """Nodes to add to a TensorFlow session that has those of other stages already.

    A node keeps its name, and so its kernel and its state, unless it follows an edge that the stage cuts or a node that
    is `edited` for this call. Then the name says which edits those are, so that one name never has two meanings.
    """
    alone, fed = _alone(graph, stage)
    cut = [x for x in stage.nodes if x in edited or alone.nodes[x] is not graph.nodes[x]]
    edits = repr([(name, alone.nodes[name].inputs, alone.nodes[name].controls) for name in cut])
    suffix = f"/ferry_{hashlib.sha256(edits.encode()).hexdigest()[:8]}"
    alone = nhwc.channels_last(alone)
    changed = _followers(alone, cut)

    def renamed(edge: str) -> str:
        name, colon, index = edge.partition(":")
        return f"{name}{suffix}{colon}{index}" if name in changed else edge

    nodes = (
        replace(
            x,
            name=renamed(x.name),
            inputs=tuple(map(renamed, x.inputs)),
            controls=tuple(map(renamed, x.controls)),
        )
        for x in alone.nodes.values()
    )
    fetches = {tensor: renamed(tensor) for tensor in stage.outputs}
    return ForHost(definition(graph, nodes), fed, fetches, tuple(map(renamed, stage.targets)))


def _followers(graph: Graph, names: Iterable[str]) -> set[str]:
    found, count = set(names), 0
    while count < len(found):  # more than once only for loops
        count = len(found)
        for name, node in graph.nodes.items():
            if not found.isdisjoint(map(node_name, (*node.inputs, *node.controls))):
                found.add(name)
    return found


def definition(graph: Graph, nodes: Iterable[Node]) -> GraphDef:
    """These nodes and the graph's functions, all on the one CPU."""
    result = GraphDef(library=graph.meta.graph_def.library, versions=graph.meta.graph_def.versions)
    for node in nodes:
        proto = result.node.add(name=node.name, op=node.op)
        proto.input.extend([*node.inputs, *(f"^{name}" for name in node.controls)])
        for name in node.attrs:
            if name == "_kernel" or not name.startswith("_"):
                proto.attr[name].CopyFrom(node.attrs.protos[name])
    return result


def accessors(graph: Graph, variables: Iterable[str]) -> list[Node]:
    """The nodes with which the host reads and loads variables, whatever the program has built for that."""
    nodes = []
    for node in map(graph.nodes.__getitem__, variables):
        name, handle, dtype = node.name, [f"{node.name}:0"], node.attrs.protos["dtype"]
        both = [*handle, f"{name}/ferry_value:0"]
        nodes += [replace(node, controls=()), make(f"{name}/ferry_value", "Placeholder", dtype=dtype)]
        if node.op == "VarHandleOp":
            nodes += [
                make(f"{name}/ferry_read", "ReadVariableOp", handle, dtype=dtype),
                make(f"{name}/ferry_load", "AssignVariableOp", both, dtype=dtype),
                make(f"{name}/ferry_is_set", "VarIsInitializedOp", handle),
            ]
        else:
            nodes += [
                make(f"{name}/ferry_read", "Identity", handle, T=dtype),
                make(f"{name}/ferry_load", "Assign", both, T=dtype, validate_shape=False, use_locking=True),
                make(f"{name}/ferry_is_set", "IsVariableInitialized", handle, dtype=dtype),
            ]
    return nodes


def variables_of(graph: Graph, stage: Stage) -> tuple[list[str], list[str]]:
    """Those whose values the stage may use, and those that it may change."""
    used: dict[str, None] = {}
    written: dict[str, None] = {}
    nodes = [graph.nodes[name] for name in stage.nodes]
    for node in nodes:
        if node.op in ("IsVariableInitialized", "VarIsInitializedOp"):
            continue
        held = [x for x in node.inputs if x not in stage.inputs]
        used |= dict.fromkeys(map(node_name, held))
        if may_write(graph, node):
            written |= dict.fromkeys(node_name(graph.origin(x)) for x in held if _is_handle(graph, node, x))
    groups = per_core(graph.nodes, nodes)
    written |= {name: None for first in written for name in groups.get(first, ())}
    used |= dict.fromkeys(map(node_name, stage.outputs))
    if any("GetNext" in node.op for node in nodes):
        used |= dict.fromkeys(captured_by_datasets(graph))
    return [x for x in used if x in graph.variables], [
        x for x in written if x in used and x in graph.variables
    ]


def _is_handle(graph: Graph, write: Node, tensor: str) -> bool:
    """An optimizer's op also takes variables that it only reads, such as its rate."""
    code = live.type_code(graph, tensor)
    if write.op.startswith("Assign"):
        return tensor == write.inputs[0]
    return live.is_ref(code) or not live.holds_numbers(live.dtype_of(graph, tensor))


def captured_by_datasets(graph: Graph) -> list[str]:
    """The variables that an input pipeline reads as it goes."""
    taken = (x for node in graph.nodes.values() if "Dataset" in node.op for x in node.inputs)
    handles = (graph.origin(x) for x in taken if not live.holds_numbers(live.dtype_of(graph, x)))
    return [name for name in map(node_name, handles) if name in graph.variables]

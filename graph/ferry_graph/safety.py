"""Which of a graph's nodes may run, on either back end."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tensorboard.compat.proto.attr_value_pb2 import AttrValue
from tensorboard.compat.proto.graph_pb2 import GraphDef

from ferry_core.errors import UserError
from ferry_graph import opsets
from ferry_graph.graph import Graph, Node, node_name

Found = dict[str, list[str]]  # ops, each with the names of its nodes

_LAST_OF_TF1 = 134  # of the versions of a GraphDef


def forbidden(graph: Graph, nodes: Iterable[Node]) -> Found:
    """The ops among `nodes`, and in the functions that they call, that call Python, write files or open connections."""
    found = by_op(graph.with_functions(nodes))
    return {
        op: names
        for op, listed in found.items()
        if op not in graph.functions and opsets.why_forbidden(op)
        if (names := [node.name for node in listed if not _caches_in_memory(graph, node)])
    }


def check_safe(graph: Graph, nodes: Iterable[Node]) -> None:
    refuse(graph, forbidden(graph, nodes))


def refuse(graph: Graph, found: Found) -> None:
    if not found:
        return
    listed = []
    for op, names in sorted(found.items()):
        why = opsets.why_forbidden(op)
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        listed.append(f"{op} ({names[0]}{others}{f'; it {why}, so it never runs' if why else ''})")
    raise UserError(f"needs ops that ferry does not run: {', '.join(listed)}", graph.path)


def by_op(nodes: Iterable[Node]) -> dict[str, list[Node]]:
    found: dict[str, list[Node]] = {}
    for node in nodes:
        found.setdefault(node.op, []).append(node)
    return found


def _caches_in_memory(graph: Graph, node: Node) -> bool:
    if not node.op.startswith("CacheDataset"):
        return False
    for nodes in (graph.nodes, *(function.nodes for function in graph.functions.values())):
        if nodes.get(node.name) is node:
            file = nodes[node_name(node.inputs[1])]
            return file.op == "Const" and not any(file.attrs["value"].flat)
    return False


def definition(graph: Graph, nodes: Iterable[Node]) -> GraphDef:
    """These nodes as a GraphDef for TensorFlow, without devices. Ops that only report do nothing in it.

    An input that is not among them is left for the caller to supply, or to cut. Check them with `check_safe` first.
    """
    result = GraphDef(library=graph.meta.graph_def.library, versions=graph.meta.graph_def.versions)
    for node in nodes:
        proto = result.node.add(name=node.name, op=opsets.INNER_SOURCES.get(node.op, node.op))
        proto.input.extend([*node.inputs, *(f"^{name}" for name in node.controls)])
        for name in node.attrs:
            if name not in ("_class", "_output_shapes", "_tpu_replicate"):
                proto.attr[name].CopyFrom(node.attrs.protos[name])
    listed = {op.name: op for op in graph.meta.meta_info_def.stripped_op_list.op}
    for proto in (
        *result.node,
        *(each for function in result.library.function for each in function.node_def),
    ):
        proto.device = ""
        if proto.op in opsets.REPORTERS:
            _silence(proto)
        if is_from_tf2(graph):
            idle = _at_default(proto, listed.get(proto.op))
            proto.attr["_defaults"].list.s[:] = [name.encode() for name in sorted(idle)]
    for proto in result.node:
        if proto.op == "XlaEinsum":  # what `tf.einsum` makes for a TPU; it has no other kernel
            proto.op, proto.attr["N"].i = "Einsum", 2
    return result


def is_from_tf2(graph: Graph) -> bool:
    return graph.meta.graph_def.versions.producer > _LAST_OF_TF1


def _at_default(proto: Any, op: Any) -> list[str]:
    """A graph does not define the ops that only its loops have. There, types and zeros are taken for defaults."""
    if op:
        return [x.name for x in op.attr if x.name in proto.attr and proto.attr[x.name] == x.default_value]
    empty = (AttrValue(b=False), AttrValue(i=0), AttrValue(s=b""), AttrValue(list={}))
    return [name for name, value in proto.attr.items() if value in empty or value.HasField("type")]


def _silence(proto: GraphDef) -> None:
    kept = opsets.REPORTERS[proto.op]
    proto.input[:] = [*proto.input[:kept], *(name for name in proto.input if name.startswith("^"))]
    if proto.op == "Assert":  # which needs something to print
        proto.input.insert(1, proto.input[0])
        proto.attr["T"].list.type[:] = ["DT_BOOL"]
        return
    for name in set(proto.attr) - ({"T"} if kept else set()):
        del proto.attr[name]
    proto.op = "Identity" if kept else "NoOp"

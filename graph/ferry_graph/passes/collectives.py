"""Sums across GPUs and workers as plain ops, for a graph that one process runs.

NCCL's and TensorFlow's own collectives have a node on each device, and only their attributes say which belong together.
Horovod's have one in each worker's graph, and that worker is now the only one.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ferry_graph.editing import INT32, constant, make
from ferry_graph.graph import Node, Nodes, node_name, origin

_COMBINING = {"sum": "Add", "add": "Add", "prod": "Mul", "mul": "Mul", "min": "Minimum", "max": "Maximum"}
_IN_GROUPS = (
    "NcclAllReduce",
    "CollectiveReduce",
    "CollectiveGather",
    "CollectiveBcastSend",
    "CollectiveBcastRecv",
)
_OF_WORKERS = ("HorovodAllreduce", "HorovodAllgather", "HorovodBroadcast")
_OF_ONE_WORKER = {"HorovodSize": 1, "HorovodLocalSize": 1, "HorovodRank": 0, "HorovodLocalRank": 0}


def in_one_process(nodes: Nodes) -> Nodes:
    """Every name is kept. A group with members in other graphs is left as it is. The result needs sorting."""
    groups: dict[object, list[Node]] = {}
    made: list[Node] = []
    for node in nodes.values():
        if node.op in _IN_GROUPS:
            key = tuple(node.attrs.get(name) for name in ("shared_name", "group_key", "instance_key"))
            groups.setdefault(key, []).append(node)
        elif node.op == "NcclReduce":
            made += _shared([node], _reduced(node, node.inputs))
        elif node.op in ("NcclBroadcast", *_OF_WORKERS) or _averages_workers(nodes, node):
            made.append(_identity(node, node.inputs[0]))
        elif node.op in _OF_ONE_WORKER:
            made.append(constant(node.name, np.array(_OF_ONE_WORKER[node.op], np.int32), node.controls))
    for members in groups.values():
        if len(members) == members[0].attrs.get("num_devices", members[0].attrs.get("group_size")):
            made += _of_group(sorted(members, key=lambda node: (len(node.device), node.device)))
    return {**nodes, **{node.name: node for node in made}}


def _averages_workers(nodes: Nodes, node: Node) -> bool:
    """Horovod divides its sum by the old run's number of workers, which would now shrink the gradient."""
    if node.op not in ("Div", "RealDiv") or any(node_name(each) not in nodes for each in node.inputs):
        return False
    total, count = (nodes[node_name(origin(nodes, each, ["Cast"]))] for each in node.inputs)
    is_count = count.op == "HorovodSize" or (count.op == "Const" and count.attrs["dtype"] == INT32)
    return is_count and total.op in _OF_WORKERS


def _of_group(members: Sequence[Node]) -> list[Node]:
    first, inputs = members[0], [name for node in members for name in node.inputs]
    if first.op.startswith("CollectiveBcast"):
        return [_identity(node, inputs[0]) for node in members]
    if first.op != "CollectiveGather":
        return _shared(members, _reduced(first, inputs))
    axis = constant(f"{first.name}/ferry_axis", np.array(0, np.int32), [node_name(inputs[0])])
    joined = make(
        f"{first.name}/ferry_all", "ConcatV2", [*inputs, f"{axis.name}:0"], N=len(inputs), T=first.attrs["T"]
    )
    return _shared(members, [axis, joined if len(inputs) > 1 else _identity(joined, inputs[0])])


def _reduced(node: Node, inputs: Sequence[str]) -> Iterator[Node]:
    """The last of these nodes gives the result."""
    dtype, op = node.attrs["T"], _COMBINING[(node.attrs.get("reduction") or node.attrs["merge_op"]).lower()]
    yield (total := make(f"{node.name}/ferry_0", "Identity", inputs[:1], T=dtype))
    for at, name in enumerate(inputs[1:], 1):
        yield (total := make(f"{node.name}/ferry_{at}", op, [f"{total.name}:0", name], T=dtype))
    if node.attrs.get("final_op") == "Div":
        yield (count := constant(f"{node.name}/ferry_count", np.array(len(inputs), dtype), [total.name]))
        yield make(f"{node.name}/ferry_mean", "Div", [f"{total.name}:0", f"{count.name}:0"], T=dtype)


def _shared(members: Sequence[Node], computation: Iterable[Node]) -> list[Node]:
    made = list(computation)
    return [*made, *(_identity(node, f"{made[-1].name}:0") for node in members)]


def _identity(node: Node, tensor: str) -> Node:
    return replace(
        make(node.name, "Identity", [tensor], node.controls, T=node.attrs["T"]), device=node.device
    )

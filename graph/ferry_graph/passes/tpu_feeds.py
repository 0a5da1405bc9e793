"""A running program's TPU computations, as ops that the host and the engine have.

Each core's infeed and outfeed become queues on the host, which any thread may fill or empty. A loop around either
cannot be one compiled call, since the device would have to wait for the host inside it. It becomes the calls of a
`TpuLoop`, and its variables become variables of the graph.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tensorboard.compat.proto.types_pb2 import DT_BOOL, DT_INT32, DT_RESOURCE

from ferry_core.errors import UserError
from ferry_core.scripts import CORES, CORES_PER_HOST, ONE_ITERATION, TpuLoop
from ferry_graph import blocks, live, opsets
from ferry_graph.analysis.shards import CLUSTER, predicates
from ferry_graph.editing import attribute, make, with_nodes
from ferry_graph.graph import Graph, Node, Nodes, needed, node_name, origin, output_index, sort
from ferry_graph.passes import tpu_loops
from ferry_graph.protos import OPAQUE, Attributes

SETTLE = f"{tpu_loops.PREFIX}settle"  # for `ONE_ITERATION`: each shard takes the first one's variables
INFEED_BYTES = 1 << 25  # that may wait for each core, if that is at least two batches

_OUTFEEDS = {"OutfeedEnqueue", "OutfeedEnqueueTuple"}
_FILLING, _EMPTYING = ("InfeedEnqueue", "InfeedEnqueueTuple"), ("OutfeedDequeue", "OutfeedDequeueTuple")
_WIRED, _LOOP, _QUEUE = "_wired", "_loop", "_queue"  # this pass's own notes
_HOSTS = {live.STATEFUL: True, live.ON_HOST: True}


def wired(graph: Graph) -> Graph:
    """The graph, with what it has gained of a TPU's ops."""
    new = [node for node in graph.of_type("TPUReplicateMetadata") if _WIRED not in node.attrs]
    ends = graph.of_type(*_FILLING, *_EMPTYING)
    if not new and not ends:
        return graph
    nodes, loops = tpu_loops.straightened(graph.nodes, graph.functions, {*opsets.INFEEDS, *_OUTFEEDS})
    nodes = live.noted(nodes, graph.nodes)
    for metadata in new:
        own = [each for each in loops if _is_in(nodes[node_name(each.condition)], metadata)]
        nodes = _computation(graph, nodes, _with_note(metadata, _WIRED, True), own)
    nodes |= _by_name([each for node in ends for each in _host_end(nodes, node)])
    capacities: dict[str, int] = {}  # all handles of a queue must agree
    for queue in [x for x in (*graph.nodes.values(), *nodes.values()) if x.name.endswith("/ferry_queue")]:
        capacity = capacities.setdefault(queue.attrs["shared_name"], queue.attrs["capacity"])
        nodes[queue.name] = _with_note(queue, "capacity", capacity)
    trainable = [name for name, each in graph.variables.items() if each.trainable]
    return live.with_variables(replace(graph, nodes=live.noted(nodes, graph.nodes)), trainable)


def added_variables(graph: Graph) -> dict[str, np.ndarray]:
    """With values to hold their places. Each is assigned before it is read."""
    added = (each for name, each in graph.variables.items() if name.startswith(tpu_loops.PREFIX))
    return {x.name: np.zeros([size or 0 for size in x.shape or ()], x.dtype) for x in added}


def shard_copies(graph: Graph) -> tuple[str, list[str]]:
    """For `ONE_ITERATION`: the op that ends a loop, and the variables that it overwrites."""
    writes = graph.nodes[SETTLE].controls if SETTLE in graph.nodes else ()
    return SETTLE, [name.removesuffix("/Assign") for name in writes]


def loops_of(nodes: Collection[Node]) -> list[TpuLoop]:
    """Those that must have run before these nodes do."""
    return [_calls(name) for name in dict.fromkeys(x.attrs[_LOOP] for x in nodes if _LOOP in x.attrs)]


def ordered(graph: Graph, nodes: Collection[Node]) -> Graph:
    """Where one call has both ends of a queue, it fills it first. Its stages run one after the other."""
    ends = [node for node in nodes if _QUEUE in node.attrs]
    frames = blocks.find_frames(graph.nodes) if len({node.op for node in ends}) > 1 else {}
    ends = [node for node in ends if frames.get(node.name) == ()]
    filling = {node.attrs[_QUEUE]: node.name for node in ends if node.op == "QueueEnqueueV2"}
    emptying = [x for x in ends if x.op == "QueueDequeueV2" and x.attrs[_QUEUE] in filling]
    waiting = [replace(x, controls=(*x.controls, filling[x.attrs[_QUEUE]])) for x in emptying]
    return with_nodes(graph, waiting) if waiting else graph


def _calls(name: str) -> TpuLoop:
    return TpuLoop(f"{name}/settle", f"{name}/begin", f"{name}/remaining:0", f"{name}/step")


def _computation(
    graph: Graph, nodes: dict[str, Node], metadata: Node, loops: list[tpu_loops.Loop]
) -> dict[str, Node]:
    nodes[metadata.name] = metadata
    inside = [node for node in nodes.values() if _is_in(node, metadata)]
    stepwise = [] if ONE_ITERATION in metadata.attrs else loops
    names = [f"{tpu_loops.PREFIX}{metadata.attrs[CLUSTER]}/{number}" for number in range(len(stepwise))]
    for loop, name in zip(stepwise, names, strict=True):
        outfeed = _connect(graph, nodes, metadata, [node for node in inside if node.name in loop.members])
        nodes |= _stepwise(nodes, metadata, loop, name, outfeed)
    others = [node for node in inside if not any(node.name in loop.members for loop in stepwise)]
    if outfeed := _connect(graph, nodes, metadata, others):  # whatever follows the computation waits for it
        members = {node.name for node in inside}
        members |= {x.name for x in graph.of_type("TPUReplicatedOutput") if node_name(x.inputs[0]) in members}
        before = {node.name for node in needed(nodes, members)}
        after = [
            nodes[x] for x in graph.nodes if x not in before and not members.isdisjoint(nodes[x].parents)
        ]
        nodes |= _by_name([replace(node, controls=(*node.controls, *outfeed)) for node in after])
    if not loops:
        return nodes
    nodes, copies = tpu_loops.with_copies(nodes, graph.functions, metadata.attrs[CLUSTER])
    settling, ends = [f"{name}/Assign" for name in copies], [_calls(name).settle for name in names]
    return nodes | _by_name([make(name, "NoOp", (), settling) for name in ends or [SETTLE]])


def _connect(graph: Graph, nodes: dict[str, Node], metadata: Node, among: Sequence[Node]) -> Sequence[str]:
    """Joins each infeed and outfeed to its queues, after the one before it. Returns the last outfeed's host ops."""
    cores = metadata.attrs.get(CORES) or range(metadata.attrs["num_replicas"])
    feeds = [node for node in among if node.op in (*opsets.INFEEDS, *_OUTFEEDS)]
    frames = blocks.find_frames(sort(nodes)) if feeds else {}
    last: dict[Any, Sequence[str]] = {_infeed: (), _outfeed: ()}
    for node in feeds:
        in_cond = predicates(nodes, node) or any(nodes[node_name(x)].op == "Switch" for x in node.inputs)
        if frames[node.name] or in_cond:
            cause = f"has {node.name} in a cond or in an inner loop, where ferry cannot feed it"
            raise UserError(cause, graph.path)
        kind = _infeed if node.op in opsets.INFEEDS else _outfeed
        added = kind(nodes, node, cores, last[kind])
        last[kind] = [each.name for each in added if _QUEUE in each.attrs]
        nodes |= _by_name(added)
    return last[_outfeed]


def _stepwise(nodes: Nodes, metadata: Node, loop: tpu_loops.Loop, name: str, outfeed: Sequence[str]) -> Nodes:
    mark: dict[str, Any] = {CLUSTER: metadata.attrs.protos[CLUSTER]}
    calls = _calls(name)
    changed: dict[str, Node] = {}
    begin, step = [metadata.name], [metadata.name, *outfeed, *loop.effects]
    for top in (*loop.variables, *loop.constants):
        node = nodes[top]
        if top in loop.constants and (node.attrs["T"] == OPAQUE or _is_constant(nodes, node.inputs[0])):
            changed[top] = replace(node, controls=(metadata.name,))
            begin += node.controls
            continue
        variable, read = tpu_loops.carried(node, [metadata.name])
        writes = [tpu_loops.write(variable, "begin", node.inputs[0], node.controls, mark)]
        begin.append(writes[0].name)
        if top in loop.variables:
            writes.append(tpu_loops.write(variable, "next", loop.variables[top], [top], mark))
            step.append(writes[1].name)
        changed |= _by_name([variable, read, *writes])
    for end, tops in loop.exits.items():
        reading = replace(nodes[end], inputs=tuple(f"{top}:0" for top in tops), controls=())
        changed[end] = _with_note(reading, _LOOP, name)
    return changed | _by_name(
        [
            make(calls.begin, "NoOp", (), begin, **mark),
            make(calls.step, "NoOp", (), step),
            _remaining(node_name(calls.remaining), {**nodes, **changed}, loop, mark),
        ]
    )


def _remaining(name: str, nodes: Nodes, loop: tpu_loops.Loop, mark: dict[str, Any]) -> Node:
    """A loop that counts up to a limit, as `tpu.repeat` does, need not be asked after each step whether it goes on."""

    def source(tensor: str) -> Node:
        return nodes[node_name(origin(nodes, tensor, ("Identity", "LoopCond")))]

    def is_one(node: Node) -> bool:
        return node.op == "Const" and np.array_equal(node.attrs["value"], 1)

    test = source(loop.condition)
    if test.op == "Less" and test.attrs["T"].kind == "i":
        counter, limit = map(source, test.inputs)
        step = source(loop.variables[counter.name]) if counter.name in loop.variables else counter
        terms = list(map(source, step.inputs))
        counts = step.op in ("Add", "AddV2") and terms[0] is counter and is_one(terms[1])
        if counts and (limit.op == "Const" or limit.name in loop.constants):
            return make(name, "Sub", test.inputs[::-1], T=test.attrs.protos["T"], **mark)
    types = {"SrcT": live.type_attribute(DT_BOOL), "DstT": live.type_attribute(DT_INT32)}
    return make(name, "Cast", [loop.condition], **types, **live.giving(DT_INT32), **mark)


def _is_constant(nodes: Nodes, tensor: str) -> bool:
    above = (node for node in needed(nodes, [tensor]) if node.op != "TPUReplicateMetadata")
    return not any(live.STATEFUL in node.attrs or node.op in opsets.SOURCES for node in above)


def _infeed(nodes: Nodes, node: Node, cores: Sequence[int], after: Sequence[str]) -> list[Node]:
    """It gets an input for each of its outputs: the shards' values, stacked by the host."""
    codes, shapes = live.type_codes(node), _shapes(node)
    added = [
        x
        for core in cores
        for x in _dequeue(f"{node.name}/ferry_core{core}", "infeed", core, codes, shapes, after)
    ]
    taken, stacks = [each.name for each in added if _QUEUE in each.attrs], []
    for at, code in enumerate(codes):
        name, parts = f"{node.name}/ferry_stack{at}", [f"{each}:{at}" for each in taken]
        notes = {"T": live.type_attribute(code), live.ON_HOST: True, **live.giving(code)}
        several: dict[str, Any] = {"N": len(parts), "axis": 0} if len(parts) > 1 else {}
        stacks.append(make(name, "Pack" if several else "Identity", parts, **several, **notes))
    return [*added, *stacks, replace(node, inputs=tuple(f"{each.name}:0" for each in stacks))]


def _outfeed(nodes: Nodes, node: Node, cores: Sequence[int], after: Sequence[str]) -> list[Node]:
    codes = [_code(nodes, tensor) for tensor in node.inputs]
    added = [
        make(
            f"{node.name}/ferry_output{at}",
            "TPUReplicatedOutput",
            [tensor],
            [node.name],
            num_replicas=len(cores),
            T=live.type_attribute(code),
            **live.giving(*[code] * len(cores)),
        )
        for at, (tensor, code) in enumerate(zip(node.inputs, codes, strict=True))
    ]
    outputs = [each.name for each in added]
    for shard, core in enumerate(cores):
        tensors = [f"{name}:{shard}" for name in outputs]
        added += _enqueue(f"{node.name}/ferry_core{core}", "outfeed", core, codes, (), tensors, after)
    return added


def _host_end(nodes: Nodes, node: Node) -> list[Node]:
    task, device = (re.search(pattern, node.device) for pattern in (r"task:(\d+)", r"(?i)tpu:(\d+)"))
    ordinal = (
        node.attrs["device_ordinal"] if node.attrs["device_ordinal"] >= 0 else int(device[1] if device else 0)
    )
    core = int(task[1] if task else 0) * CORES_PER_HOST + ordinal
    if node.op in _EMPTYING:
        return _dequeue(node.name, "outfeed", core, live.type_codes(node), (), node.controls)
    codes = [_code(nodes, tensor) for tensor in node.inputs]
    return _enqueue(node.name, "infeed", core, codes, _shapes(node), node.inputs, node.controls)


def _enqueue(
    name: str,
    kind: str,
    core: int,
    codes: Sequence[int],
    shapes: Any,
    tensors: Sequence[str],
    after: Sequence[str],
) -> list[Node]:
    queue = _queue(name, kind, core, codes, shapes, [node_name(tensors[0])] if kind == "infeed" else ())
    notes = {_QUEUE: queue.attrs["shared_name"], **_HOSTS, **live.giving()}
    return [
        queue,
        make(
            name,
            "QueueEnqueueV2",
            [f"{queue.name}:0", *tensors],
            after,
            Tcomponents=live.types_attribute(codes),
            **notes,
        ),
    ]


def _dequeue(
    name: str, kind: str, core: int, codes: Sequence[int], shapes: Any, after: Sequence[str]
) -> list[Node]:
    queue = _queue(name, kind, core, codes, shapes, after)
    notes = {_QUEUE: queue.attrs["shared_name"], **_HOSTS, **live.giving(*codes)}
    return [
        queue,
        make(
            name,
            "QueueDequeueV2",
            [f"{queue.name}:0"],
            after,
            component_types=live.types_attribute(codes),
            **notes,
        ),
    ]


def _queue(user: str, kind: str, core: int, codes: Sequence[int], shapes: Any, beside: Sequence[str]) -> Node:
    """Each user has a handle of its own, which the nodes `beside` it put in its loop."""
    size = 4 * sum(math.prod(size or 1 for size in shape or ()) for shape in shapes)
    capacity = max(2, INFEED_BYTES // max(size, 1 << 10)) if kind == "infeed" else -1
    return make(
        f"{user}/ferry_queue",
        "FIFOQueueV2",
        (),
        beside,
        component_types=live.types_attribute(codes),
        capacity=capacity,
        shared_name=re.sub(r"\W+", "_", f"ferry {kind} {core} {list(codes)}"),
        **_HOSTS,
        **live.giving(DT_RESOURCE),
    )


def _shapes(node: Node) -> Sequence[Any]:
    return node.attrs["shapes"] if "shapes" in node.attrs else [node.attrs["shape"]]


def _code(nodes: Nodes, tensor: str) -> int:
    return live.without_ref(live.type_codes(nodes[node_name(tensor)])[output_index(tensor)])


def _is_in(node: Node, metadata: Node) -> bool:
    return node.attrs.get(CLUSTER) == metadata.attrs[CLUSTER]


def _with_note(node: Node, name: str, value: Any) -> Node:
    return replace(node, attrs=Attributes(dict(node.attrs.protos) | {name: attribute(value)}))


def _by_name(nodes: Sequence[Node]) -> dict[str, Node]:
    return {node.name: node for node in nodes}

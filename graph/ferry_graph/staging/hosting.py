"""What a saved step leaves to its pipeline: text, tables and whatever else comes before the model.

It is the first stage of `partition`, as under `ferry run`. That needs every tensor's type, which TensorFlow supplies.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from ferry_graph import live, opsets
from ferry_graph.analysis import candidates
from ferry_graph.analysis.step import Step
from ferry_graph.editing import attribute, make, with_nodes
from ferry_graph.engine.coverage import unsupported
from ferry_graph.feeding import Call
from ferry_graph.graph import Graph, needed, node_name, output_index
from ferry_graph.inputs import HOST_TENSOR, Input, describe, find_inputs
from ferry_graph.protos import STRING
from ferry_graph.reading import grown
from ferry_graph.safety import definition
from ferry_graph.staging.partition import Request, partition

# The sources that take data in. The others parse it or look it up.
_ENTRIES = {op for op in opsets.SOURCES if op in opsets.PLACEHOLDERS or "GetNext" in op or "Dequeue" in op}
_ENTRIES |= {"Unstage"}


def needs_host(step: Step, batched: Collection[str]) -> bool:
    """Whether more than its inputs must come from TensorFlow. `batched` are the tensors that a file gives."""
    graph, inputs = step.graph, [each for each in step.inputs if each.name not in batched]
    if any(each.op in opsets.INFEEDS for each in step.inputs):
        return False
    parsed = [each.name for each in inputs if each.op not in _ENTRIES]
    depth = candidates.nesting(graph) if inputs else {}
    lacking = [names[0] for names in unsupported(graph, step.nodes).values() if names[0] in graph.nodes]
    return (
        any(each.dtype == STRING for each in step.inputs)
        or any(depth[node_name(each.name)] for each in inputs)
        or any(batched or each.op in opsets.PLACEHOLDERS for each in _entries(graph, parsed, step.constants))
        or any(graph.variables.keys().isdisjoint(x.name for x in graph.needed([name])) for name in lacking)
    )


def to_describe(step: Step) -> bytes:
    """The GraphDef to which TensorFlow adds the notes of `ferry_graph.live`."""
    return definition(step.graph, needed(step.graph.nodes, _wanted(step.calls), stop=())).SerializeToString()


def with_host_stage(step: Step, described: bytes) -> Step:
    """A placeholder stands for each tensor that the first stage hands on. `Input.enqueued` has that tensor."""
    graph = step.graph
    noted = grown(live.empty(graph.path), described, ())
    fed = {*step.constants, *(f"{node.name}:0" for node in noted.of_type(*opsets.PLACEHOLDERS))}
    request = Request(noted, _wanted(step.calls), fed)
    first, *rest = partition(request, lambda node: False).stages
    if first.on_device or not rest:
        return step
    host = set(first.nodes) - request.shared
    stand_ins: dict[str, str] = {}

    def source(tensor: str) -> str:
        is_handed_on = node_name(tensor) in host and tensor not in fed
        return (
            stand_ins.setdefault(tensor, f"ferry/host/{tensor.replace(':', '/')}") + ":0"
            if is_handed_on
            else tensor
        )

    changed, awaited = [], []
    for node in (graph.nodes[name] for name in request.nodes if name not in host):
        awaited += [name for name in node.controls if name in host]
        inputs = (*map(source, node.used_inputs), *node.inputs[len(node.used_inputs) :])
        changed.append(
            replace(node, inputs=inputs, controls=tuple(x for x in node.controls if x not in host))
        )
    for tensor, name in stand_ins.items():
        dtype, shapes = (
            live.dtype_of(noted, tensor),
            noted.node(tensor).attrs.protos["_output_shapes"].list.shape,
        )
        shape = attribute(())
        shape.shape.CopyFrom(shapes[output_index(tensor)])
        changed.append(make(f"{name}/given", "Identity", [tensor], awaited, T=dtype))
        changed.append(
            make(name, "Placeholder", dtype=dtype, shape=shape, **{HOST_TENSOR: f"{name}/given:0"})
        )
    graph = with_nodes(graph, changed)
    calls = (replace(call, inputs=find_inputs(graph, _wanted([call]), step.constants)) for call in step.calls)
    return replace(step, graph=graph, calls=tuple(calls))


def before_host(step: Step) -> Step:
    """The step as a file of batches sees it: its inputs are those of the host's stage, and those that pass it by."""
    tensors = [name for each in step.inputs for name in each.enqueued or [each.name]]
    inputs = _entries(step.graph, tensors, step.constants)
    return replace(step, calls=(Call((), tuple(each.name for each in inputs), inputs),))


def has_host_stage(step: Step) -> bool:
    return any(HOST_TENSOR in step.graph.node(each.name).attrs for each in step.inputs)


def _wanted(calls: Iterable[Call]) -> list[str]:
    return [name for call in calls for name in (*call.targets, *call.fetches)]


def _entries(graph: Graph, tensors: Collection[str], fed: Collection[str]) -> tuple[Input, ...]:
    nodes = needed(graph.nodes, tensors, fed, _ENTRIES)
    used = {*tensors, *(name for node in nodes if node.op not in _ENTRIES for name in node.used_inputs)}
    entries = (name for name in used if name not in fed and graph.node(name).op in _ENTRIES)
    return tuple(
        describe(graph, name) for name in sorted(entries, key=lambda x: (node_name(x), output_index(x)))
    )

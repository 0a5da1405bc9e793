"""What a saved step leaves to TensorFlow. The first stage of `partition` joins its pipeline; see also `running`.

The cut needs every tensor's type, which TensorFlow supplies.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from ferry_core.errors import UserError
from ferry_graph import live, opsets
from ferry_graph.analysis import candidates
from ferry_graph.analysis.step import Computation, Step
from ferry_graph.editing import attribute, make, with_nodes
from ferry_graph.engine.coverage import unsupported
from ferry_graph.feeding import Call
from ferry_graph.graph import Graph, Node, needed, node_name, output_index
from ferry_graph.inputs import HOST_TENSOR, Input, describe, find_inputs
from ferry_graph.protos import STRING
from ferry_graph.reading import grown
from ferry_graph.safety import Found, definition
from ferry_graph.staging.partition import Request, partition

# The sources that take data in. The others parse it or look it up.
_ENTRIES = {op for op in opsets.SOURCES if op in opsets.PLACEHOLDERS or "GetNext" in op or "Dequeue" in op}
_ENTRIES |= {"Unstage"}


Annotate = Callable[[bytes], bytes]  # adds the notes of `ferry_graph.live` to a GraphDef

# What outlasts a step in TensorFlow, where no save would find it.
_KEEPS_STATE = re.compile(
    r"Mutable.*Table.*|.*Queue(V2)?|.*Stage|Barrier|.*Accumulator|.*Iterator(V2)?|.*Reader(V2)?"
)


def lacking(step: Computation) -> Found:
    """The ops that TensorFlow runs between the engine's stages. None can in a TPU's computation."""
    return {} if any(node.replicated for node in step.nodes) else unsupported(step.graph, step.nodes)


def needs_host(step: Step, batched: Collection[str]) -> bool:
    """Whether more than its inputs must come from TensorFlow. `batched` are the tensors that a file gives."""
    graph, inputs = step.graph, [each for each in step.inputs if each.name not in batched]
    if any(each.op in opsets.INFEEDS for each in step.inputs):
        return False
    parsed = [each.name for each in inputs if each.op not in _ENTRIES]
    depth = candidates.nesting(graph) if inputs else {}
    return (
        any(each.dtype == STRING for each in step.inputs)
        or any(depth[node_name(each.name)] for each in inputs)
        or any(batched or each.op in opsets.PLACEHOLDERS for each in _entries(graph, parsed, step.constants))
        or bool(unsupported(graph, step.nodes))
    )


def inner(nodes: Iterable[Node]) -> list[Node]:
    """Those that parse or look up, under ops that do not count as inputs."""
    names = {op: name for name, op in opsets.INNER_SOURCES.items() if op not in _ENTRIES}
    return [replace(node, op=names[node.op]) for node in nodes if node.op in names]


def with_inner_sources(step: Step, batched: Collection[str]) -> Step:
    """No pipeline can parse or look up what follows from the weights."""
    graph, model = step.graph, set[str]()
    nodes = needed(graph.nodes, wanted(step.calls), {*step.constants, *batched}, _ENTRIES)
    weights = {name for optimizer in step.optimizers for name in optimizer.variables}
    for node in nodes:
        if node.name in weights or not model.isdisjoint(node.parents):
            model.add(node.name)
    changed = inner(node for node in nodes if node.name in model)
    return _with_graph(step, with_nodes(graph, changed)) if changed else step


def check_stateless(step: Step) -> None:
    """A save must hold all that a step changes, and only the pipeline can get anything else ready."""
    everything = needed(step.graph.nodes, wanted(step.calls), step.constants, _ENTRIES)
    changing = (x for x in everything if x.op.startswith(("LookupTableInsert", "LookupTableRemove")))
    for node in (*changing, *(x for x in step.nodes if _KEEPS_STATE.fullmatch(x.op))):
        cause = f"has a step that keeps state outside its variables, at {node.name} ({node.op})"
        raise UserError(cause, step.graph.path, hint="use `ferry run`")


def table_fillers(graph: Graph, nodes: Iterable[Node]) -> list[str]:
    """The ops that fill the tables among these nodes."""
    fillers = []
    for table in (node for node in nodes if node.op.startswith("HashTable")):
        if not (own := [x.name for x in graph.consumers[table.name] if opsets.fills_table(x.op)]):
            raise UserError(f"has no op that fills {table.name}", graph.path, hint="use `ferry run`")
        fillers.append(own[0])
    return fillers


def noted(graph: Graph, nodes: Iterable[Node], annotate: Annotate) -> Graph:
    return grown(live.empty(graph.path), annotate(definition(graph, nodes).SerializeToString()), ())


def with_host_stage(step: Step, annotate: Annotate) -> Step:
    """A placeholder stands for each tensor that the first stage hands on. `Input.enqueued` has that tensor."""
    graph = step.graph
    typed = noted(graph, needed(graph.nodes, wanted(step.calls), stop=()), annotate)
    fed = {*step.constants, *(f"{node.name}:0" for node in typed.of_type(*opsets.PLACEHOLDERS))}
    request = Request(typed, wanted(step.calls), fed)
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
            live.dtype_of(typed, tensor),
            typed.node(tensor).attrs.protos["_output_shapes"].list.shape,
        )
        shape = attribute(())
        shape.shape.CopyFrom(shapes[output_index(tensor)])
        changed.append(make(f"{name}/given", "Identity", [tensor], awaited, T=dtype))
        changed.append(
            make(name, "Placeholder", dtype=dtype, shape=shape, **{HOST_TENSOR: f"{name}/given:0"})
        )
    return _with_graph(step, with_nodes(graph, changed))


def _with_graph(step: Step, graph: Graph) -> Step:
    calls = (replace(call, inputs=find_inputs(graph, wanted([call]), step.constants)) for call in step.calls)
    return replace(step, graph=graph, calls=tuple(calls))


def before_host(step: Step) -> Step:
    """The step as a file of batches sees it: its inputs are those of the host's stage, and those that pass it by."""
    tensors = [name for each in step.inputs for name in each.enqueued or [each.name]]
    inputs = _entries(step.graph, tensors, step.constants)
    return replace(step, calls=(Call((), tuple(each.name for each in inputs), inputs),))


def has_host_stage(step: Step) -> bool:
    return any(HOST_TENSOR in step.graph.node(each.name).attrs for each in step.inputs)


def wanted(calls: Iterable[Call]) -> list[str]:
    return [name for call in calls for name in (*call.targets, *call.fetches)]


def _entries(graph: Graph, tensors: Collection[str], fed: Collection[str]) -> tuple[Input, ...]:
    nodes = needed(graph.nodes, tensors, fed, _ENTRIES)
    used = {*tensors, *(name for node in nodes if node.op not in _ENTRIES for name in node.used_inputs)}
    entries = (name for name in used if name not in fed and graph.node(name).op in _ENTRIES)
    return tuple(
        describe(graph, name) for name in sorted(entries, key=lambda x: (node_name(x), output_index(x)))
    )

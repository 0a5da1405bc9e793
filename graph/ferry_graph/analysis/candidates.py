"""What in a graph could be its train op, its other updates, its loss and its global step."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from ferry_graph import blocks, opsets, saving
from ferry_graph.analysis.optimizers import is_moving_average, written
from ferry_graph.graph import ALIASES, Graph, Node, is_merge, node_name, tensor_name

_GRADIENTS = re.compile(r"(.*/)?gradients(_\d+)?/")
_ONES = re.compile(
    _GRADIENTS.pattern + r"(Fill|grad_ys)(_\d+)?"
)  # as TF 1 and TF 2 name a loss's own gradient
_ASSIGNS = ("Assign", "AssignVariableOp")
_LAYERS = re.compile(r".*MatMul.*|.*Conv\dD.*|DepthwiseConv.*|FusedBatchNorm.*")
_STEP_NAME = re.compile(r"global_?step|iter(ations)?$", re.IGNORECASE)
_PASSED_ON = {*ALIASES, "TPUReplicatedOutput"} - {"Switch", "RefSwitch"}


@dataclass(frozen=True)
class Update:
    """An op that runs some writes, where no other op runs those and more."""

    op: str
    variables: frozenset[str]  # that it writes
    trains: bool  # whether it applies or accumulates gradients
    writes: tuple[Node, ...]


def is_gradient(name: str) -> bool:
    return bool(_GRADIENTS.match(name))


def find_updates(graph: Graph) -> list[Update]:
    """Initializers, restores and assignments of fed values are left out."""
    writes = [node for node in graph.nodes.values() if _updates(graph, node)]
    own = {node.name: 1 << bit for bit, node in enumerate(writes)}
    below = _inherited(graph, own)
    gradients = _inherited(graph, {name: 1 for name in graph.nodes if is_gradient(name)})
    depth = nesting(graph)
    first: dict[int, str] = {}
    declared = list(map(node_name, graph.collection("train_op")))
    for name in (*declared, *graph.nodes):
        if below[name] and not depth[name]:
            node, known = graph.nodes[name], first.setdefault(below[name], name)
            # A group that adds no write is the name that the program gave it.
            is_group = node.op == "NoOp" and known in node.controls and all(map(below.get, node.controls))
            if is_group and known not in declared:
                first[below[name]] = name
    largest: list[int] = []
    for mask in sorted(first, key=int.bit_count, reverse=True):
        if all(mask & other != mask for other in largest):
            largest.append(mask)
    updates = []
    for mask in sorted(largest):
        run = [node for node in writes if own[node.name] & mask]
        variables = {node_name(graph.origin(name)) for node in run for name in _targets(node)} & set(
            graph.variables
        )
        trains = any("Apply" in node.op or gradients[node.name] for node in run)
        updates.append(Update(first[mask], frozenset(variables), trains, tuple(run)))
    return updates


def _targets(write: Node) -> Sequence[str]:
    return write.inputs[:1] if opsets.writes(write.op) else write.inputs


def _updates(graph: Graph, node: Node) -> bool:
    if not opsets.writes(node.op):
        is_call = node.op in graph.functions or node.op in ("If", "While", "Case", "StatefulPartitionedCall")
        return is_call and any(opsets.writes(each.op) for each in graph.with_functions([node]))
    if node.op not in _ASSIGNS:
        return True
    variable = graph.variables.get(written(graph, node))
    source = graph.node(graph.origin(node.inputs[1]))
    is_initializer = (
        not variable or node.inputs[1] == variable.initial_value or node.name == f"{variable.name}/Assign"
    )
    is_idle = variable and source.name == variable.name  # as Horovod's broadcast is on one worker
    return not is_initializer and not is_idle and not source.op.startswith(("Restore", "Placeholder"))


def other_updates(
    graph: Graph, updates: Sequence[Update], step: Sequence[Node]
) -> tuple[list[Update], list[Update]]:
    """Beside the train ops, whose nodes are `step`: the updates that belong to a step, and those that may.

    Moving averages and the count of steps belong to it. Any other update of a variable that it uses, such as a copy
    to a target network, the program may have run in each step, at times or never.
    """
    names = {node.name for node in step}
    declared = set(map(node_name, graph.collection("update_ops")))
    changing = _inherited(graph, {node.name: 1 for node in graph.of_type(*opsets.VARIABLES, *opsets.SOURCES)})
    counter = find_global_step(graph, [node for node in step if opsets.writes(node.op)])
    taken = {written(graph, node) for node in step if opsets.writes(node.op)}
    certain, possible = [], []
    for update in updates:
        variables = [graph.variables[name] for name in update.variables]
        writes = [node for node in update.writes if node.name not in names]
        sets_constants = all(
            node.op in _ASSIGNS and not changing[node_name(node.inputs[1])] for node in writes
        )
        if update.trains or sets_constants or all(each.local for each in variables):
            continue
        own = [node for node in graph.needed([update.op]) if node.name not in names]
        if any(node.op in opsets.SOURCES for node in own):  # the program fed it something else
            continue
        averages = update.op in declared or any(is_moving_average(graph, node) for node in writes)
        is_of_step = not any(_LAYERS.fullmatch(node.op) for node in own)
        is_weight = bool(graph.meta.collection_def) and any(each.trainable for each in variables)
        counted = None if counter else _counted(graph, writes)
        if counted or (averages and is_of_step and not is_weight and not update.variables & taken):
            certain.append(update)
            counter = counter or counted
        elif any(each.name in names and not each.local and each.name != counter for each in variables):
            possible.append(update)
    return certain, possible


def _counted(graph: Graph, writes: Sequence[Node]) -> str | None:
    """The global step, if all that `writes` do is add one to it."""
    (write, *others), name = writes, written(graph, writes[0])
    if others or not opsets.writes(write.op):
        return None
    value = graph.node(write.inputs[-1])
    is_sum = write.op in _ASSIGNS and value.op in ("Add", "AddV2")
    terms = write.inputs[1:] if write.op.startswith("AssignAdd") else value.inputs if is_sum else ()
    is_named = name in saving.declared(graph, "global_step") or _STEP_NAME.search(name)
    return name if is_named and any(np.array_equal(graph.constant(x), 1) for x in terms) else None  # type: ignore[arg-type]


def _inherited(graph: Graph, own: dict[str, int]) -> dict[str, int]:
    """For each node, the union of these bits over itself and its ancestors."""
    masks = dict.fromkeys(graph.nodes, 0) | own
    changed = True
    while changed:  # more than twice only if there are loops
        changed = False
        for name, node in graph.nodes.items():
            mask = masks[name]
            for parent in node.parents:
                mask |= masks[parent]
            changed |= mask != masks[name]
            masks[name] = mask
    return masks


def nesting(graph: Graph) -> dict[str, int]:
    """How many conds and loops each node is in."""
    depth: dict[str, int] = {}
    for name, node in graph.nodes.items():
        parents = [depth[each] for each in node.parents if each in depth]
        level = 0 if node.op == "ControlTrigger" else max(parents, default=0)
        if node.op in blocks.ENTERS or (
            node.op.endswith("Switch") and not blocks.is_loop_switch(graph.nodes, node)
        ):
            level += 1
        elif node.op in blocks.EXITS or (is_merge(node) and len(parents) == len(node.parents)):
            level -= 1
        depth[name] = max(level, 0)
    return depth


def find_losses(graph: Graph, step: Collection[str], inputs: Collection[str]) -> list[str]:
    """The candidates from the most telling source that has any. `step` has the train ops' nodes."""
    summaries = [graph.node(name) for name in graph.collection("summaries")] or graph.of_type("ScalarSummary")
    logged = [
        node.inputs[1]
        for node in summaries
        if node.op == "ScalarSummary" and re.fullmatch(r"loss(_\d+)?", node.name)
    ]
    # Estimator adds its loss last. In other programs that collection holds the terms of the loss.
    estimators = graph.collection("losses")[-1:] if graph.collection("ready_op") else []
    # What a TPU differentiates is its loss over the number of shards. Its loop returns the loss itself.
    returned = [f"{node.name}:0" for node in graph.of_type("TPUReplicatedOutput")]
    for found in (estimators, logged, returned if len(returned) == 1 else [], _differentiated(graph, step)):
        losses = dict.fromkeys(_inside_tpu(graph, tensor_name(name)) for name in found)
        usable = [
            loss
            for loss in losses
            if all(node.name in inputs for node in graph.needed([loss]) if node.op in opsets.SOURCES)
        ]
        if usable:
            return usable
    return []


def _inside_tpu(graph: Graph, tensor: str) -> str:
    inner = graph.origin(tensor, _PASSED_ON)
    return inner if graph.node(inner).replicated else tensor


def _differentiated(graph: Graph, step: Collection[str]) -> list[str]:
    """What `tf.gradients` was called on. No edge leads there, but the first gradient ops are named after it."""
    losses = []
    seeds = (graph.nodes[name] for name in step if _ONES.fullmatch(name))
    for seed in (node for node in seeds if node.op in ("Fill", "Const")):
        scope = seed.name.rpartition("/")[0]
        users = [node.name.removeprefix(f"{scope}/") for node in graph.consumers[seed.name]]
        terms = {match[1] for name in users if (match := re.fullmatch(r"(.+?)_grad(_\d+)?/.*", name))}
        # A sum of scalars hands its gradient on without an op of its own, so the names are those of its terms.
        sums = [_sums_of(graph, term) for term in terms if term in graph.nodes]
        common = set.intersection(*sums) if sums else set()
        losses += [f"{name}:0" for name in graph.nodes if name in common][:1]
    return losses


def _sums_of(graph: Graph, term: str) -> set[str]:
    found = [term]
    for name in found:
        sums = (
            node.name for node in graph.consumers[name] if node.op in ("Add", "AddV2", "AddN", "Identity")
        )
        found += [each for each in sums if each not in found]
    return set(found)


def find_global_step(graph: Graph, writers: Sequence[Node]) -> str | None:
    """Of the scalars that are written: the declared one, else one of that name, else the only counter."""
    writes: dict[str, list[Node]] = {}
    for node in writers:
        for name in _targets(node):
            writes.setdefault(node_name(graph.origin(name)), []).append(node)
    scalars = [name for name, each in graph.variables.items() if each.shape == () and name in writes]
    declared = [name for name in saving.declared(graph, "global_step") if name in scalars]
    named = [name for name in scalars if _STEP_NAME.search(name)]
    counters = [
        name
        for name in scalars
        if all(
            node.op.startswith("AssignAdd") and graph.constant(node.inputs[1]) == 1 for node in writes[name]
        )
    ]
    return next(iter(declared + named + (counters if len(counters) == 1 else [])), None)

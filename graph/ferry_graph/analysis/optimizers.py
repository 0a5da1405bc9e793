"""A step's optimizers, with their settings and their learning rates."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from ferry_graph import opsets
from ferry_graph.graph import ALIASES, Graph, Node, node_name

# The inputs of each stock update. A sparse one also has `indices`, after `grad`.
_INPUTS = {
    "GradientDescent": "var rate grad",
    "ProximalGradientDescent": "var rate l1 l2 grad",
    "Momentum": "var slot rate grad momentum",
    "KerasMomentum": "var slot rate grad momentum",
    "Adam": "var slot slot slot slot rate beta1 beta2 epsilon grad",
    "AdamWithAmsgrad": "var slot slot slot slot slot rate beta1 beta2 epsilon grad",
    "AdaMax": "var slot slot slot rate beta1 beta2 epsilon grad",
    "Adadelta": "var slot slot rate rho epsilon grad",
    "Adagrad": "var slot rate grad",
    "AdagradV2": "var slot rate epsilon grad",
    "AdagradDA": "var slot slot grad rate l1 l2 slot",
    "ProximalAdagrad": "var slot rate l1 l2 grad",
    "Ftrl": "var slot slot grad rate l1 l2 rate_power",
    "FtrlV2": "var slot slot grad rate l1 l2 l2_shrinkage rate_power",
    "RMSProp": "var slot slot rate decay momentum epsilon grad",
    "CenteredRMSProp": "var slot slot slot rate decay momentum epsilon grad",
    "AddSign": "var slot rate alpha sign_decay beta grad",
    "PowerSign": "var slot rate logbase sign_decay beta grad",
}
_APPLY = re.compile(r"(?:Resource)?(Sparse)?Apply(\w+)")
_SAME = {*ALIASES, "Cast", "ReadVariableOp"}
_SUMS = ("Add", "AddV2")
HAND_WRITTEN = "hand-written"


@dataclass(frozen=True)
class Optimizer:
    name: str  # TensorFlow's, such as "Adam"; else "hand-written Adam" or "hand-written"
    settings: Mapping[str, float | bool]  # those that are constants, `learning_rate` among them if it is one
    learning_rate: str | None  # the tensor
    variables: tuple[str, ...]  # the weights that it updates


def find_optimizers(graph: Graph, nodes: Iterable[Node]) -> tuple[Optimizer, ...]:
    """One for each kind of update and rate among `nodes`, the one with most variables first."""
    writes = [node for node in nodes if opsets.writes(node.op)]
    groups: dict[tuple[str, str], list[Node]] = {}
    for node in writes:
        if (match := _APPLY.fullmatch(node.op)) and match[2] in _INPUTS:
            groups.setdefault((match[2], _rate(graph, _named_inputs(node)["rate"])), []).append(node)
    found = [_stock(graph, name, rate, updates) for (name, rate), updates in groups.items()]
    covered = {name for optimizer in found for name in optimizer.variables}
    changes = {written(graph, node): change for node in writes if (change := _subtracted(graph, node))}
    others = {}
    for name, change in changes.items():
        if name in covered or name not in graph.variables or not graph.variables[name].trainable:
            continue
        factors = list(_factors(graph, change))
        # The sparse forms of Adam and of plain descent are spelt out in other ops, beside the stock updates.
        if (at := next((at for at, x in enumerate(found) if x.learning_rate in factors), None)) is not None:
            found[at] = replace(found[at], variables=(*found[at].variables, name))
        elif not any(_is_difference_from(graph, factor, name) for factor in factors):  # a moving average
            others[name] = change
    if others:
        found.append(_hand_written(graph, others))
    return tuple(sorted(found, key=lambda optimizer: -len(optimizer.variables)))


def written(graph: Graph, write: Node) -> str:
    return node_name(graph.origin(write.inputs[0]))


def is_moving_average(graph: Graph, write: Node) -> bool:
    """As `v -= rate * (v - x)`, or as `v = decay * v + rate * x`."""
    if not opsets.writes(write.op):
        return False
    name = written(graph, write)
    if change := _subtracted(graph, write):
        return any(_is_difference_from(graph, factor, name) for factor in _factors(graph, change))
    total = graph.node(_rate(graph, write.inputs[-1]))
    terms = [list(_factors(graph, term)) for term in total.inputs] if total.op in _SUMS else []
    return all(len(factors) > 1 for factors in terms) and any(f"{name}:0" in factors for factors in terms)


def input_names(op: str) -> list[str]:
    sparse, kind = _APPLY.findall(op)[0]
    return _INPUTS[kind].replace("grad", "grad indices" if sparse else "grad").split()


def _named_inputs(node: Node) -> dict[str, str]:
    return dict(zip(input_names(node.op), node.inputs, strict=False))


def _rate(graph: Graph, tensor: str) -> str:
    """A rate that is held in a resource is read anew for each update, so the tensor is the variable itself."""
    return graph.origin(tensor, _SAME)


def _stock(graph: Graph, name: str, rate: str, updates: list[Node]) -> Optimizer:
    inputs = _named_inputs(updates[0]) | {"learning_rate": rate}
    named = {
        key: _number(graph, tensor) for key, tensor in inputs.items() if key not in ("rate", "grad", "slot")
    }
    settings: dict[str, float | bool] = {key: value for key, value in named.items() if value is not None}
    if updates[0].attrs.get("use_nesterov"):
        settings["nesterov"] = True
    return Optimizer(name, settings, rate, tuple(dict.fromkeys(written(graph, node) for node in updates)))


def _number(graph: Graph, tensor: str) -> float | None:
    """A scalar constant, in the shortest decimal that gives its float32."""
    value = graph.constant(tensor)
    return (
        float(str(value[()]))
        if value is not None and value.shape == () and value.dtype.kind in "fiV"
        else None
    )


def _subtracted(graph: Graph, write: Node) -> str | None:
    """What a write takes from its variable, as `w -= x` or as `w = w - x`."""
    if re.fullmatch(r"AssignSub.*|.*ScatterSub|ResourceScatterAdd", write.op):
        return write.inputs[-1]
    value = graph.origin(write.inputs[-1], _SAME)
    if write.op in ("Assign", "AssignVariableOp") and _is_difference_from(
        graph, value, written(graph, write)
    ):
        return graph.node(value).inputs[1]
    return None


def _is_difference_from(graph: Graph, tensor: str, variable: str) -> bool:
    node = graph.node(tensor)
    return node.op == "Sub" and node_name(graph.origin(node.inputs[0], _SAME)) == variable


def _hand_written(graph: Graph, changes: Mapping[str, str]) -> Optimizer:
    """The rate is a factor of every change, and depends on neither the data nor the weights."""
    first, *others = [list(_factors(graph, change)) for change in changes.values()]
    shared = [tensor for tensor in first if all(tensor in each for each in others)]
    # A square root among its own factors marks Adam's bias correction, which is not part of the rate.
    rates = [
        tensor
        for tensor in shared
        if _is_schedule(graph, tensor, changes)
        and not any(graph.node(each).op == "Sqrt" for each in _factors(graph, tensor))
    ]
    settings = {}
    if rates and (number := _number(graph, rates[0])) is not None:
        settings["learning_rate"] = number
    for name, change in changes.items():
        if not {"beta1", "beta2", "weight_decay"} <= settings.keys():
            settings = dict(_adam_settings(graph, name, change)) | settings
    is_adam = {"beta1", "beta2"} <= settings.keys()
    return Optimizer(
        f"{HAND_WRITTEN} Adam" if is_adam else HAND_WRITTEN,
        settings,
        rates[0] if rates else None,
        tuple(changes),
    )


def _factors(graph: Graph, tensor: str, limit: int = 64) -> Iterator[str]:
    """The tensors of which this one is a product, the largest parts first."""
    found = [_rate(graph, tensor)]
    for each in found:
        yield each
        node = graph.node(each)
        if len(found) < limit:
            found += [
                _rate(graph, name)
                for name in node.inputs[: {"Mul": 2, "RealDiv": 1, "Neg": 1}.get(node.op, 0)]
            ]


def _is_schedule(graph: Graph, tensor: str, weights: Collection[str]) -> bool:
    return not any(
        node.name in weights
        or (node.op in {*opsets.SOURCES, *opsets.VARIABLES} and node.attrs.get("shape", (0,)))
        for node in _near(graph, tensor, len(graph.nodes))
    )


def _near(graph: Graph, tensor: str, depth: int) -> Iterator[Node]:
    """The nodes that `tensor` is computed from, up to `depth` steps away, nearest first."""
    level, seen = [node_name(tensor)], set()
    while level and (depth := depth - 1) >= 0:
        nodes = [graph.nodes[name] for name in dict.fromkeys(level) if name not in seen]
        seen.update(level)
        yield from nodes
        level = [node_name(graph.origin(name, _SAME)) for node in nodes for name in node.inputs]


def _adam_settings(graph: Graph, weight: str, change: str) -> Iterator[tuple[str, float]]:
    """Adam divides one moving average by the root of another plus epsilon. Decay is a constant times the weight."""

    def scaled(node: Node) -> tuple[float, Node] | None:
        if node.op in ("Mul", *_SUMS):
            for constant, other in (node.inputs, node.inputs[::-1]):
                if (number := _number(graph, constant)) is not None:
                    return number, graph.node(graph.origin(other, _SAME))
        return None

    def decay(average: str) -> float | None:
        """The average is the nearest sum in which a slot is a factor. None unless the other is a constant."""
        for total in (node for node in _near(graph, average, 4) if node.op in _SUMS):
            for term in (graph.node(name) for name in total.inputs):
                factors = [graph.node(_rate(graph, name)) for name in term.inputs] if term.op == "Mul" else []
                if any(x.op in opsets.VARIABLES and x.name != weight for x in factors):
                    return (product := scaled(term)) and product[0]
        return None

    # A penalty in the loss is a multiple of the weight too, but it passes through the averages.
    sums = [node for node in map(graph.node, _factors(graph, change)) if node.op in _SUMS]
    for term in (graph.node(name) for node in sums for name in node.inputs):
        if term.op == "Mul" and (product := scaled(term)) and product[1].name == weight:
            yield "weight_decay", product[0]
    for node in _near(graph, change, 7):
        divisor = graph.node(node.inputs[1]) if node.op == "RealDiv" else node
        if (
            divisor is not node
            and divisor.op in _SUMS
            and (total := scaled(divisor))
            and total[1].op == "Sqrt"
        ):
            found = {"beta1": decay(node.inputs[0]), "beta2": decay(total[1].inputs[0]), "epsilon": total[0]}
            yield from ((key, value) for key, value in found.items() if value is not None)

"""What one `Session.run` of a running program is for."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ferry_graph import live, opsets
from ferry_graph.analysis.optimizers import find_optimizers, written
from ferry_graph.analysis.step import may_write
from ferry_graph.graph import Graph, Node
from ferry_graph.protos import OPAQUE


def label(fetches: Sequence[str]) -> str:
    """A name for a kind of call: its first ops, and then its tensors."""
    names = [name.removesuffix(":0") for name in sorted(fetches, key=lambda name: ":" in name)]
    return ", ".join([*names[:2], "..."] if len(names) > 2 else names)


def has_effects(graph: Graph, node: Node) -> bool:
    return may_write(graph, node) or node.op == "Assert"


def trains(graph: Graph, nodes: Collection[Node]) -> bool:
    """Whether it applies an optimizer, or changes a trainable variable by what it computes from gradients."""
    if any("Apply" in node.op and opsets.writes(node.op) for node in nodes):
        return True
    changed = (graph.variables.get(written(graph, node)) for node in nodes if opsets.writes(node.op))
    if not any(each and each.trainable for each in changed):
        return False
    return any("gradients" in node.name for node in nodes) or bool(find_optimizers(graph, nodes))


def learning_rate(graph: Graph, train_op: str) -> str | None:
    rates = (each.learning_rate for each in find_optimizers(graph, graph.needed([train_op])))
    return next((rate for rate in rates if rate and graph.node(rate).op != "VarHandleOp"), None)


def variables_fetched(graph: Graph, fetches: Sequence[str], fed: Collection[str]) -> dict[str, str]:
    """The fetches that give a variable as the call leaves it, each with that variable.

    A ref variable shares its buffer with what is fetched of it. A resource's read does not, so it counts only in a call
    that does nothing else.
    """

    def source(tensor: str) -> Node | None:
        while ":" in tensor and tensor not in fed and not (node := graph.node(tensor)).controls:
            if node.name in graph.variables:
                return node
            if node.op not in ("Identity", "ReadVariableOp") or node.replicated:
                break
            tensor = node.inputs[0]
        return None

    found = {
        name: node for name in fetches if (node := source(name)) and live.dtype_of(graph, name) != OPAQUE
    }
    only_reads = len(found) == len(set(fetches))
    return {name: node.name for name, node in found.items() if only_reads or node.op != "VarHandleOp"}

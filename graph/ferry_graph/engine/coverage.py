"""The ops that the engine runs. Importing a module registers its own."""

from __future__ import annotations

from collections.abc import Iterable

from ferry_graph import opsets, safety
from ferry_graph.blocks import ENTERS, EXITS
from ferry_graph.engine import control, interpreter, lists, resources  # noqa: F401
from ferry_graph.graph import Graph, Node
from ferry_graph.ops import OPS

# A loop's own nodes are never run one by one.
OP_NAMES = frozenset({*OPS, *interpreter.SPECIAL, *ENTERS, *EXITS})


def unsupported(graph: Graph, nodes: Iterable[Node]) -> safety.Found:
    """The ops that the engine lacks, the forbidden ones included."""
    found = safety.by_op(graph.with_functions(node for node in nodes if node.op not in opsets.SOURCES))
    lacking = (op for op in found if op not in OP_NAMES and op not in graph.functions and op != "_Arg")
    return {op: [node.name for node in found[op]] for op in lacking}


def check_runnable(graph: Graph, nodes: Iterable[Node]) -> None:
    safety.refuse(graph, unsupported(graph, nodes))

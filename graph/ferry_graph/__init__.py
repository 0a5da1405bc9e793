"""Reads any TF1 graph, finds its training step, and runs it in JAX. It needs no TensorFlow.

    graph = read_graph("old/run")
    step = find_step(graph)
    engine.coverage.check_runnable(graph, step.nodes)
    session = engine.Session(graph, engine.initial_state(graph, step.variables))
    for number, batch in enumerate(batches):
        print(session.train(step, batch, number)[step.loss])
    write_checkpoint(prefix, to_checkpoint(graph, session.variables), "tf1")

The names below load no JAX. `ferry_graph.engine` has the rest.
"""

from ferry_graph.analysis.optimizers import Optimizer
from ferry_graph.analysis.step import Choice, Computation, Step, find_step
from ferry_graph.feeding import Call
from ferry_graph.graph import Graph, Node, Variable
from ferry_graph.inputs import Input
from ferry_graph.reading import find_graph, parse_graph, read_graph
from ferry_graph.safety import check_safe, definition, forbidden
from ferry_graph.saving import restore, to_checkpoint

__all__ = [
    "Call",
    "Choice",
    "Computation",
    "Graph",
    "Input",
    "Node",
    "Optimizer",
    "Step",
    "Variable",
    "check_safe",
    "definition",
    "find_graph",
    "find_step",
    "forbidden",
    "parse_graph",
    "read_graph",
    "restore",
    "to_checkpoint",
]

"""Traces a graph into JAX. `running` is the way in, and `interpreter` says how a node is run."""

from ferry_graph.engine import control, interpreter, lists, resources
from ferry_graph.engine.running import Result, Session, initial_state, initialize
from ferry_graph.engine.tracing import CheckFailed, Outcome, run_calls
from ferry_graph.ops import OPS

# The loop's own nodes are never run one by one.
OP_NAMES = frozenset({*OPS, *interpreter.SPECIAL, "Enter", "RefEnter", "Exit", "RefExit"})

__all__ = [
    "OP_NAMES",
    "CheckFailed",
    "Outcome",
    "Result",
    "Session",
    "control",
    "initial_state",
    "initialize",
    "lists",
    "resources",
    "run_calls",
]

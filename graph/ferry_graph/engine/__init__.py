"""Traces a graph into JAX. `running` is the way in, and `interpreter` says how a node is run."""

from ferry_graph.engine.coverage import OP_NAMES
from ferry_graph.engine.running import Result, Session, initial_state, initialize
from ferry_graph.engine.tracing import CheckFailed, Outcome, run_calls

__all__ = [
    "OP_NAMES",
    "CheckFailed",
    "Outcome",
    "Result",
    "Session",
    "initial_state",
    "initialize",
    "run_calls",
]

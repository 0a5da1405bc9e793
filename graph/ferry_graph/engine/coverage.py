"""The ops that the engine runs. Importing a module registers its own."""

from ferry_graph.blocks import ENTERS, EXITS
from ferry_graph.engine import control, interpreter, lists, resources  # noqa: F401
from ferry_graph.ops import OPS

# A loop's own nodes are never run one by one.
OP_NAMES = frozenset({*OPS, *interpreter.SPECIAL, *ENTERS, *EXITS})

"""One small function for each TensorFlow op, in files by family. `registry` says how they are called."""

from ferry_graph.ops import arrays, maths, optimizers, random, variables
from ferry_graph.ops.registry import OPS

__all__ = ["OPS", "arrays", "maths", "optimizers", "random", "variables"]

"""One small function for each TensorFlow op, in files by family. `registry` says how they are called."""

import importlib
import pkgutil

from ferry_graph.ops.registry import OPS

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")

__all__ = ["OPS"]

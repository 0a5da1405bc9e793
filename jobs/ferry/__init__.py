"""Run TensorFlow 1.15 trainers, move them to JAX, and check that both agree. docs/api.md is the manual.

Only the names in `__all__` are public.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ferry_core import events
from ferry_core.errors import JobFailed, UserError

if TYPE_CHECKING:
    from ferry import flax, parity
    from ferry.data.tokenizing import tokenize
    from ferry.eject import eject_graph
    from ferry.gpt2.evaluation import eval_gpt2
    from ferry.gpt2.sample import sample_gpt2
    from ferry.gpt2.train import train_gpt2
    from ferry.graph.train import train_graph
    from ferry.migration.run import migrate
    from ferry.parity.port import check_port
    from ferry.swag.run import run_swag
    from ferry.weights.conversion import convert
    from ferry.weights.models import download
    from ferry_convert import open_checkpoint
    from ferry_graph.engine.loading import load_graph

__all__ = [
    "JobFailed",
    "UserError",
    "check_port",
    "convert",
    "download",
    "eject_graph",
    "eval_gpt2",
    "events",
    "flax",
    "load_graph",
    "migrate",
    "open_checkpoint",
    "parity",
    "run_swag",
    "sample_gpt2",
    "tokenize",
    "train_gpt2",
    "train_graph",
]

# Imported on first use, because `ferry --help` imports this package and must not wait for NumPy or JAX.
_HOMES = {
    "check_port": "ferry.parity.port",
    "convert": "ferry.weights.conversion",
    "download": "ferry.weights.models",
    "eject_graph": "ferry.eject",
    "eval_gpt2": "ferry.gpt2.evaluation",
    "load_graph": "ferry_graph.engine.loading",
    "migrate": "ferry.migration.run",
    "open_checkpoint": "ferry_convert",
    "run_swag": "ferry.swag.run",
    "sample_gpt2": "ferry.gpt2.sample",
    "tokenize": "ferry.data.tokenizing",
    "train_gpt2": "ferry.gpt2.train",
    "train_graph": "ferry.graph.train",
}


def __getattr__(name: str) -> Any:
    if name in ("flax", "parity"):
        return importlib.import_module(f"ferry.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)

"""Check that two implementations of a model compute the same thing. docs/parity.md is the manual."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ferry.parity.checking import compare_traces
    from ferry.parity.gpt2 import check_gpt2, record_gpt2
    from ferry.parity.graph import check_graph
    from ferry.parity.swag import check_swag, record_swag
    from ferry_parity.comparison import Result
    from ferry_parity.trace import Trace

__all__ = [
    "Result",
    "Trace",
    "check_gpt2",
    "check_graph",
    "check_swag",
    "compare_traces",
    "record_gpt2",
    "record_swag",
]

# Imported on first use, because `ferry --help` reads this package's flags and must not wait for NumPy.
_HOMES = {
    "Result": "ferry_parity.comparison",
    "Trace": "ferry_parity.trace",
    "check_gpt2": "ferry.parity.gpt2",
    "check_graph": "ferry.parity.graph",
    "check_swag": "ferry.parity.swag",
    "compare_traces": "ferry.parity.checking",
    "record_gpt2": "ferry.parity.gpt2",
    "record_swag": "ferry.parity.swag",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)

"""Calling one op of the registry: its attributes are passed in, and it is folded if its inputs are static."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ferry_graph.graph import Node
from ferry_graph.ops import OPS
from ferry_graph.values import Padded, Tensor, is_static

# Larger values are left to XLA, which would otherwise have to embed them in the program.
MAX_FOLDED_ELEMENTS = 1 << 14

Check = Callable[[Tensor, str], None]


def call(node: Node, inputs: Sequence[Tensor], key: Callable[[], jax.Array], check: Check) -> list[Any]:
    op = OPS[node.op]
    keywords = {name: node.attrs[name] for name in op.keywords if name in node.attrs}
    if "check" in op.keywords:
        keywords["check"] = check
    if "key" in op.keywords:
        keywords["key"] = key()
    elif all(is_static(value) and value.size <= MAX_FOLDED_ELEMENTS for value in inputs):
        with jax.ensure_compile_time_eval(), np.errstate(all="ignore"):
            results = _listed(op.function(*inputs, **keywords, **({"xp": np} if "xp" in op.keywords else {})))
        results = [each.trimmed() if isinstance(each, Padded) else np.asarray(each) for each in results]
        if all(each.size <= MAX_FOLDED_ELEMENTS for each in results):
            return results
    keywords = {
        name: narrowed(each) if isinstance(each, np.dtype) else each for name, each in keywords.items()
    }
    return _listed(op.function(*inputs, **keywords, **({"xp": jnp} if "xp" in op.keywords else {})))


def narrowed(dtype: np.dtype) -> np.dtype:
    """The dtype that JAX uses for `dtype`, which has 32 bits unless 64 are enabled."""
    return jax.dtypes.canonicalize_dtype(dtype) if dtype.kind in "iufc" else dtype


def _listed(results: Any) -> list[Any]:
    return [] if results is None else list(results) if isinstance(results, tuple | list) else [results]

"""Whether two Flax models with the same weights compute the same thing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

TOLERANCE = 1e-5  # of the largest output: what another order of float32 sums may change


def agree(model: Callable[..., Any], reference: Callable[..., Any], *inputs: np.ndarray) -> bool:
    """Models that trace to the same program need not run. Others must give the same outputs for `inputs`."""
    try:
        traced = jax.make_jaxpr(model)(*inputs)
    except TypeError:  # it takes other inputs
        return False
    expected = jax.make_jaxpr(reference)(*inputs)
    if traced.out_avals != expected.out_avals:
        return False
    if str(traced) == str(expected) and all(map(_are_equal, traced.consts, expected.consts)):
        return True
    outputs = zip(jax.tree.leaves(model(*inputs)), jax.tree.leaves(reference(*inputs)), strict=True)
    return all(
        np.allclose(found, wanted, rtol=0, atol=TOLERANCE * np.abs(wanted).max(), equal_nan=True)
        for found, wanted in outputs
    )


def _are_equal(one: Any, other: Any) -> bool:
    return one is other or np.array_equal(one, other)

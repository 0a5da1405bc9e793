"""Ops that hand on their inputs, perhaps after checking them."""

from __future__ import annotations

from types import ModuleType

import jax

from ferry_graph.ops.indexing import Check
from ferry_graph.ops.registry import op
from ferry_graph.values import Tensor, is_static


@op("Identity", "Snapshot", "DeepCopy", "GuaranteeConst", "EnsureShape", "PreventGradient")
def identity(x: Tensor) -> Tensor:
    return x


@op("IdentityN")
def identity_n(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tensors


@op("StopGradient")
def stop_gradient(x: Tensor) -> Tensor:
    return x if is_static(x) else jax.lax.stop_gradient(x)


@op("CheckNumerics")
def check_numerics(x: Tensor, *, xp: ModuleType, check: Check, message: str) -> Tensor:
    check(xp.isfinite(x).all(), f"{message}: a value is NaN or infinite")
    return x

"""Ops that hand on their inputs, perhaps after checking them."""

from __future__ import annotations

from types import ModuleType

import jax
import numpy as np

from ferry_graph.ops.registry import op
from ferry_graph.values import Check, Tensor, is_static


@op("Identity", "Snapshot", "DeepCopy", "GuaranteeConst", "PreventGradient")
def identity(x: Tensor) -> Tensor:
    return x


@op("EnsureShape")
def ensure_shape(x: Tensor, *, check: Check, shape: tuple[int | None, ...] | None) -> Tensor:
    if shape is not None:
        fits = len(shape) == x.ndim and all(
            size in (None, own) for size, own in zip(shape, x.shape, strict=True)
        )
        check(np.bool_(fits), f"Shape of tensor {x.shape} is not compatible with expected shape {shape}")
    return x


@op("IdentityN")
def identity_n(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tensors


@op("StopGradient")
def stop_gradient(x: Tensor) -> Tensor:
    return x if is_static(x) else jax.lax.stop_gradient(x)


@op("CheckNumerics")
def check_numerics(x: Tensor, *, xp: ModuleType, check: Check, message: str) -> Tensor:
    check(~xp.isnan(x).any(), f"{message} : Tensor had NaN values")
    check(~xp.isinf(x).any(), f"{message} : Tensor had Inf values")
    return x

"""Plain writes to variables."""

from __future__ import annotations

import numpy as np

from ferry_graph.ops.registry import op
from ferry_graph.values import Check, Tensor


@op("Assign", "AssignVariableOp", updates=1)
def assign(old: Tensor | None, value: Tensor, *, check: Check, validate_shape: bool = False) -> Tensor:
    if validate_shape and old is not None:
        shapes = f"lhs shape= {list(old.shape)} rhs shape= {list(value.shape)}"
        check(
            np.bool_(old.shape == value.shape), f"Assign requires shapes of both tensors to match. {shapes}"
        )
    return value


@op("AssignAdd", "AssignAddVariableOp", updates=1)
def assign_add(variable: Tensor, value: Tensor) -> Tensor:
    return variable + value


@op("AssignSub", "AssignSubVariableOp", updates=1)
def assign_sub(variable: Tensor, value: Tensor) -> Tensor:
    return variable - value


@op("CountUpTo", "ResourceCountUpTo", updates=1)
def count_up_to(count: Tensor, *, check: Check, limit: int) -> tuple[Tensor, Tensor]:
    check(count < limit, f"Reached limit of {limit}")
    return count + (count < limit), count

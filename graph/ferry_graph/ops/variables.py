"""Plain writes to variables."""

from __future__ import annotations

from ferry_graph.ops.registry import op
from ferry_graph.values import Tensor


@op("Assign", "AssignVariableOp", updates=1)
def assign(_: Tensor, value: Tensor) -> Tensor:
    return value


@op("AssignAdd", "AssignAddVariableOp", updates=1)
def assign_add(variable: Tensor, value: Tensor) -> Tensor:
    return variable + value


@op("AssignSub", "AssignSubVariableOp", updates=1)
def assign_sub(variable: Tensor, value: Tensor) -> Tensor:
    return variable - value

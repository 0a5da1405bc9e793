"""The stock optimizers' updates."""

from __future__ import annotations

from ferry_graph.ops.registry import op
from ferry_graph.values import Tensor


@op("ApplyMomentum", "ResourceApplyMomentum", updates=2)
def momentum(
    var: Tensor, accum: Tensor, rate: Tensor, grad: Tensor, momentum: Tensor, *, use_nesterov: bool = False
) -> tuple[Tensor, Tensor]:
    accum = accum * momentum + grad
    return var - (grad * rate + accum * momentum * rate if use_nesterov else accum * rate), accum

"""Random draws. They follow TensorFlow's distributions, but not its streams."""

from __future__ import annotations

import jax
import numpy as np

from ferry_graph.ops.registry import op
from ferry_graph.values import Tensor, ints


@op("RandomUniform")
def uniform(shape: Tensor, *, key: jax.Array, dtype: np.dtype) -> Tensor:
    return jax.random.uniform(key, ints(shape), dtype)

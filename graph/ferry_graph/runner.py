"""A step and its variables, whichever back end holds them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ferry_convert.checkpoint import Tensors
from ferry_graph.feeding import Call
from ferry_graph.graph import Graph

Batch = Mapping[str, np.ndarray]


class Result(Protocol):
    """What a step fetched. Looking at it waits for the step."""

    def __getitem__(self, name: str) -> np.ndarray: ...

    def __contains__(self, name: object) -> bool: ...

    def scalar(self, name: str) -> float: ...


@dataclass
class Fetched:
    """A result that is all there."""

    graph: Graph
    values: Mapping[str, np.ndarray]

    def __getitem__(self, name: str) -> np.ndarray:
        return self.values[name]

    def __contains__(self, name: object) -> bool:
        return name in self.values

    def scalar(self, name: str) -> float:
        is_sharded = self.graph.shards > 1 and self.graph.node(name).replicated
        return float(np.mean(self[name][0] if is_sharded else self[name], dtype=np.float64))


class Runner(Protocol):
    description: str

    def assign(self, values: Tensors) -> None: ...

    def train(self, batch: Batch, number: int, calls: Sequence[Call] = ()) -> Result:
        """`number` and the seed decide the random draws. `calls` replace the step's, to fetch other tensors."""

    def variables(self) -> Mapping[str, Any]:
        """As they are after the last step. They are valid until the next."""

"""The coordinator's own copy of the weights, and the outer optimizer that moves it."""

from __future__ import annotations

from typing import Any, Iterator

import numpy as np

from ferry_core.gpt2.member import in_parts
from ferry_core.gpt2.swarm.options import Swarm

MOMENTUM = "ferry/outer_momentum/"  # before a weight's name, in a checkpoint


class Shared:
    """The last mean of every weight. Arrays are replaced and never changed, so any thread may read them."""

    def __init__(self, options: Swarm) -> None:
        self._options = options
        self.weights: dict[str, np.ndarray] = {}
        self._momentum: dict[str, np.ndarray] = {}

    def parts(self) -> Iterator[dict[str, np.ndarray]]:
        for part in in_parts({name: value.shape for name, value in self.weights.copy().items()}):
            yield {name: self.weights[name] for name in part}

    def moved_towards(self, name: str, mean: np.ndarray) -> np.ndarray:
        """SGD with Nesterov momentum, whose gradient is the way back from the mean, as in DiLoCo."""
        if not self._options.has_outer_optimizer:
            return mean
        gradient, decay = self.weights[name] - mean, np.float32(self._options.outer_momentum)
        if decay:
            self._momentum[name] = decay * self._momentum.get(name, np.float32(0)) + gradient
            gradient = gradient + decay * self._momentum[name]
        return self.weights[name] - np.float32(self._options.outer_learning_rate) * gradient

    def momentum_to_save(self) -> dict[str, np.ndarray]:
        return {MOMENTUM + name: value for name, value in self._momentum.copy().items()}

    def restore_momentum(self, checkpoint: Any) -> None:
        for name, weight in self.weights.items() if self._options.outer_momentum else ():
            if checkpoint.shapes.get(MOMENTUM + name) == weight.shape:
                self._momentum[name] = np.asarray(checkpoint[MOMENTUM + name], np.float32)

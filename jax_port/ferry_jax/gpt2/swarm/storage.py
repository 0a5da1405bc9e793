"""The checkpoints of a JAX swarm, which its coordinator reads and writes without starting JAX."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from ferry_convert import open_model, orbax
from ferry_core.gpt2.swarm.fleet import InOrder, Tensors


class Storage:
    """That half of `ferry_core.gpt2.swarm.fleet.Fleet`."""

    backend = "jax"

    def open_checkpoint(self, path: Path) -> Tensors:
        return open_model(path)

    def write_checkpoint(self, path: Path, names: Sequence[str], parts: Iterable[Tensors]) -> None:
        orbax.write(path, InOrder(names, parts))

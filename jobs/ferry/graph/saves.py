"""A graph's run as TF checkpoints, which the old program resumes."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ferry.graph import keras
from ferry.runs import folders
from ferry_convert import Checkpoint, bundle, open_checkpoint
from ferry_convert.checkpoint import LazyTensor
from ferry_core import files
from ferry_core.errors import JobFailed, UserError, some
from ferry_graph import Graph, Step, restore, to_checkpoint

FORMAT = 1
_OWN = "ferry/graph/"  # TF's saver passes over the tensors that it does not know
_COUNTER = "counter"  # GPT-2's trainers resume from the step in this file
_SIDE_FILE = re.compile(r"hparams\.json|encoder\.json|(.*_)?config\.json|vocab\.(bpe|txt)|merges\.txt")


@dataclass(frozen=True)
class Position:
    step: int = 0
    data: Mapping[str, np.ndarray] = field(default_factory=dict)  # as `sources.Positions`

    def to_tensors(self) -> dict[str, np.ndarray]:
        values = {
            "format": FORMAT,
            "step": self.step,
            **{f"data/{kind}": at for kind, at in self.data.items()},
        }
        return {_OWN + name: np.array(value, np.int64) for name, value in values.items()}


def is_own(stored: Checkpoint) -> bool:
    return f"{_OWN}format" in stored


def read_position(step: Step) -> Position:
    """Another program's step is in its global step or, failing that, in the checkpoint's name."""
    graph = step.graph
    if graph.checkpoint is None:
        return Position()
    if is_own(stored := open_checkpoint(graph.checkpoint)):
        if stored[f"{_OWN}format"] > FORMAT:
            raise UserError("a newer ferry wrote this save", stored.path, hint="upgrade ferry")
        kinds = {
            name: name.removeprefix(f"{_OWN}data/") for name in stored if name.startswith(f"{_OWN}data/")
        }
        return Position(int(stored[f"{_OWN}step"]), {kind: stored[name] for name, kind in kinds.items()})
    if step.global_step and (counted := restore(graph, [step.global_step])):
        return Position(max(int(counted[step.global_step]), 0))
    return Position(step_in_name(graph.checkpoint))


def step_in_name(checkpoint: Path) -> int:
    named = re.search(r"-(\d{1,18})(\.\w+)?$", checkpoint.name)
    return int(named[1]) if named else 0


def copy_side_files(graph: Graph, folder: Path, step: int) -> None:
    """The sizes and the vocabulary that programs look for beside a checkpoint. Files that are there stay."""
    for file in sorted(graph.path.parent.iterdir()):
        if _SIDE_FILE.fullmatch(file.name) and file.is_file() and not (folder / file.name).exists():
            files.write_bytes(folder / file.name, file.read_bytes())
    keras.copy_model(graph, folder)
    with contextlib.suppress(UserError):
        if folders.read_counter(graph.path.parent) == step:
            files.write_text(folder / _COUNTER, f"{step}\n")


class Writer:
    """Writes the graph's variables with all else that its checkpoint holds, which is read now: it may be pruned."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        stored = open_checkpoint(graph.checkpoint) if graph.checkpoint else Checkpoint(graph.path, "tf1", {})
        known = {variable.saved_as for variable in graph.variables.values()}
        self._others = {
            name: stored[name] for name in stored if name not in known and not name.startswith("ferry/")
        }
        if stored.skipped and stored.format != "tf1":
            cause = f"holds {some(stored.skipped)}, which are not numbers and cannot be kept in a new save"
            raise UserError(cause, stored.path, hint="restore it on TF 1.15, and save it again")
        self._opaque = bundle.read_opaque(stored.path) if stored.skipped else {}

    def write(self, path: Path, variables: Mapping[str, Any], position: Position) -> None:
        """A whole save, or nothing."""
        graph, state = self._graph, to_checkpoint(self._graph, variables)
        weights = {each.saved_as for each in graph.variables.values() if each.trainable}

        def checked(name: str) -> np.ndarray:
            # A loss comes from before its update, so a finite loss does not vouch for the weights after it.
            if not np.isfinite(value := state[name]).all():
                raise JobFailed(
                    f"{name} is not finite after step {position.step}; the run stops without saving it"
                )
            return value

        beside = {**self._others, **position.to_tensors()}
        lazy = {name: LazyTensor(x.shape, x.dtype, x.view) for name, x in beside.items()}
        for name, tensor in state.lazy.items():
            lazy[name] = replace(tensor, read=partial(checked, name)) if name in weights else tensor
        meta = Path(f"{path}.meta")
        files.write_bytes(meta, graph.meta.SerializeToString())
        try:
            bundle.write(path, state.holding(lazy), self._opaque)
        except BaseException:
            files.remove(meta)
            raise
        if (counter := path.with_name(_COUNTER)).is_file():
            files.write_text(counter, f"{position.step}\n")
        keras.update_model(graph, path.parent, variables)

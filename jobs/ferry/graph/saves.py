"""A graph's run as TF checkpoints, which the old program resumes."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ferry.runs import folders
from ferry_convert import Checkpoint, open_checkpoint, write_checkpoint
from ferry_convert.checkpoint import LazyTensor
from ferry_core import checkpoints, files
from ferry_core.errors import JobFailed, UserError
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


def other_tensors(graph: Graph) -> dict[str, np.ndarray]:
    """What the checkpoint holds beside the graph's variables, to be handed on."""
    stored = open_checkpoint(graph.checkpoint) if graph.checkpoint else {}
    known = {variable.saved_as for variable in graph.variables.values()}
    return {name: stored[name] for name in stored if name not in known and not name.startswith("ferry/")}


def copy_side_files(graph: Graph, folder: Path, step: int) -> None:
    """The sizes and the vocabulary that programs look for beside a checkpoint. Files that are there stay."""
    for file in sorted(graph.path.parent.iterdir()):
        if _SIDE_FILE.fullmatch(file.name) and file.is_file() and not (folder / file.name).exists():
            files.write_bytes(folder / file.name, file.read_bytes())
    with contextlib.suppress(UserError):
        if folders.read_counter(graph.path.parent) == step:
            files.write_text(folder / _COUNTER, f"{step}\n")


def save(
    folder: Path,
    graph: Graph,
    variables: Mapping[str, Any],
    position: Position,
    others: Mapping[str, np.ndarray],
    keep: int,
) -> Path:
    """Write a whole save or nothing, and then keep ferry's newest `keep`. Returns its prefix."""
    state, path = to_checkpoint(graph, variables), checkpoints.path_for(folder, position.step, "tf1")
    weights = {each.saved_as for each in graph.variables.values() if each.trainable}

    def checked(name: str) -> np.ndarray:
        # A loss comes from before its update, so a finite loss does not vouch for the weights after it.
        if not np.isfinite(value := state[name]).all():
            raise JobFailed(
                f"{name} is not finite after step {position.step}; the run stops without saving it"
            )
        return value

    lazy = {
        name: LazyTensor(x.shape, x.dtype, x.view) for name, x in {**others, **position.to_tensors()}.items()
    }
    for name, tensor in state.lazy.items():
        lazy[name] = (
            LazyTensor(tensor.shape, tensor.dtype, partial(checked, name)) if name in weights else tensor
        )
    checkpoints.reserve(path)
    meta = Path(f"{path}.meta")
    files.write_bytes(meta, graph.meta.SerializeToString())
    try:
        write_checkpoint(path, state.holding(lazy), "tf1")
    except BaseException:
        files.remove(meta)
        raise
    if (folder / _COUNTER).is_file():
        files.write_text(folder / _COUNTER, f"{position.step}\n")
    checkpoints.prune(folder, max(keep, 0))
    return path

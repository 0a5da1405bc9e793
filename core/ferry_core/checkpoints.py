"""The checkpoints in a run folder, from either back end.

`model.ckpt-STEP.index` with its `.data-*` files is TF1's, and `model.ckpt-STEP.orbax/` is JAX's. In
both, the name that is matched here appears last and by rename, so whatever is listed is whole. TF's
Estimator names its saves alike, so `saves.json` records those that ferry wrote, and only they are pruned.
"""

from __future__ import annotations

import functools
import json
import operator
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Iterable, Iterator, Mapping, Sequence

from ferry_core import files
from ferry_core.errors import JobFailed

LEDGER, LEDGER_FORMAT = "saves.json", 1
BEST_FOLDER, BEST_FILE = "best", "best.json"

_NAME = re.compile(r"model\.ckpt-(\d+)\.(index|orbax)")
_PRIVATE = ".private"


@dataclass(frozen=True, order=True)
class Stored:
    step: int
    backend: str
    path: Path  # TF1's prefix, or Orbax's folder


def path_for(folder: Path, step: int, backend: str) -> Path:
    return folder / (f"model.ckpt-{step}" + (".orbax" if backend == "jax" else ""))


def stored(folder: Path) -> list[Stored]:
    """The whole checkpoints in `folder`, oldest first."""
    found = []
    for entry in folder.iterdir() if folder.is_dir() else ():
        match = _NAME.fullmatch(entry.name)
        if match:
            step, backend = int(match.group(1)), "jax" if match.group(2) == "orbax" else "tf1"
            found.append(Stored(step, backend, path_for(folder, step, backend)))
    return sorted(found)


def mark_private(folder: Path) -> None:
    """Say that each host of a pod has a run folder of its own, and that their union is the run."""
    (folder / _PRIVATE).touch()


def is_private(folder: Path) -> bool:
    """Whether `folder` is such a folder, or lies directly in one."""
    return any((each / _PRIVATE).exists() for each in (folder, folder.parent))


def encode_ledger(names: Iterable[str]) -> str:
    return json.dumps({"format": LEDGER_FORMAT, "written": list(names)}, indent=2) + "\n"


def decode_ledger(content: bytes) -> list[str]:
    """A damaged ledger names nothing, so nothing is pruned on its word."""
    try:
        return [
            name
            for name in json.loads(content)["written"]
            if re.fullmatch(r"model\.ckpt-\d+(\.orbax)?", name)
        ]
    except (ValueError, KeyError, TypeError):
        return []


def own(folder: Path) -> list[Stored]:
    """The whole checkpoints that ferry wrote, oldest first."""
    names = decode_ledger((folder / LEDGER).read_bytes()) if (folder / LEDGER).is_file() else []
    return [each for each in stored(folder) if each.path.name in names]


def record(folder: Path, paths: Iterable[Path]) -> None:
    """Say that these are ferry's, and no others."""
    files.write_text(folder / LEDGER, encode_ledger(path.name for path in paths))


def reserve(path: Path) -> None:
    """Call this before a save, so that one which a kill cuts off from its pruning is still known for ours."""
    if any(each.path == path for each in stored(path.parent)):
        raise JobFailed(f"{path}: another program has saved this step meanwhile, and its save stays")
    record(path.parent, [*(each.path for each in own(path.parent)), path])


def prune(folder: Path, keep: int) -> None:
    """Call this after a save. Of ferry's own checkpoints the newest `keep` stay; 0 keeps all."""
    ours = own(folder)
    discard(folder, ours[:-keep])
    if ours and ours[-1].backend == "tf1":
        _write_state_file(folder)


def discard(folder: Path, unwanted: list[Stored]) -> None:
    for old in unwanted:
        hidden = folder / f".{old.path.name}.{os.getpid()}.tmp"
        move(old, hidden)
        files.remove(hidden)


def move(checkpoint: Stored, folder: Path) -> None:
    """Into a new folder. It leaves the listing first: a kill midway must not leave half a checkpoint there."""
    path = checkpoint.path
    folder.mkdir()
    bundle = [part for end in ("index", "data-*", "meta") for part in path.parent.glob(f"{path.name}.{end}")]
    for part in bundle if checkpoint.backend == "tf1" else [path]:
        part.rename(folder / part.name)
    if bundle:
        _write_state_file(path.parent)


def _write_state_file(folder: Path) -> None:
    """TF's own list of the bundles, through which plain TF resumes the run."""
    names = [each.path.name for each in stored(folder) if each.backend == "tf1"]
    if names:
        lines = [
            f'model_checkpoint_path: "{names[-1]}"',
            *(f'all_model_checkpoint_paths: "{n}"' for n in names),
        ]
        files.write_text(folder / "checkpoint", "\n".join(lines) + "\n")


def sweep(folder: Path) -> None:
    """Delete what killed saves left behind. Only the holder of the run's lock may call this."""
    for pattern in (".*.[0-9]*.tmp", "model.ckpt-*.orbax.orbax-checkpoint-tmp*"):
        for leftover in [*folder.glob(pattern), *folder.glob(f"{BEST_FOLDER}/{pattern}")]:
            files.remove(leftover)


def in_parts(shapes: Mapping[str, Sequence[int]], numbers: int = 1 << 26) -> Iterator[list[str]]:
    """The names in runs of whole tensors, each closed once it holds `numbers` numbers."""
    part: list[str] = []
    held = 0
    for name, shape in shapes.items():
        part.append(name)
        held += functools.reduce(operator.mul, shape, 1)
        if held >= numbers:
            yield part
            part, held = [], 0
    if part:
        yield part

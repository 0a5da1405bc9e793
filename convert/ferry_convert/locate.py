"""Which checkpoint a folder stands for."""

from __future__ import annotations

import os
import re
import zipfile
from pathlib import Path

from ferry_convert.bundle.table import MAGIC
from ferry_convert.orbax import METADATA
from ferry_core import checkpoints, textfiles
from ferry_core.errors import UserError

BUNDLE_PART = re.compile(r"(.+)\.(?:index|meta|data-\d{5}-of-\d{5})")

_OLD_SAVE = re.compile(r"model-(\d+)(\.index|\.hdf5|-\d+\.npy)")
_STATE_LINE = re.compile(rb'^\s*model_checkpoint_path:\s*"(.*?)"\s*$', re.MULTILINE)
# In order of preference. A pickle is found only to be refused by name, which says more than "nothing here".
_OTHERS = (
    ("model.safetensors", "model.safetensors.index.json"),
    ("*.index",),
    ("*.orbax",),
    ("*.safetensors",),
    ("*.hdf5",),
    ("flax_model.msgpack",),
    ("flax_model.msgpack.index.json",),
    ("*.msgpack", "*[0-9]/weights.msgpack"),
    ("*.npz",),
    ("pytorch_model*.bin", "*.pt", "*.pth"),
)


def find_checkpoint(folder: Path) -> Path | None:
    """The latest checkpoint in `folder`: ferry's own, else an old trainer's `model-N`, else any other."""
    folder = Path(folder)
    if not folder.is_dir():
        return None
    if (folder / METADATA).is_file():
        return folder
    named = named_by_state_file(folder)
    if saves := checkpoints.stored(folder):
        # TF's record decides among an Estimator's saves, and knows nothing of those that ferry has made since.
        ours = checkpoints.own(folder)
        known = [each for each in saves if each.path == named or each in ours or each.backend == "jax"]
        return (known if any(each.path == named for each in saves) else saves)[-1].path
    return _old_trainers_latest(folder, named) or named or _any_other(folder) or _latest_v1(folder)


def is_v1(path: Path) -> bool:
    """Before 0.12, TensorFlow kept the tensors themselves in a table like that of an `.index`."""
    if BUNDLE_PART.fullmatch(path.name) or not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - len(MAGIC)))
        return file.read() == MAGIC


def _latest_v1(folder: Path) -> Path | None:
    named = {path for pattern in ("*.ckpt*", "*model*") for path in folder.glob(pattern)}
    named |= {path.with_suffix("") for path in folder.glob("*.meta")}
    return max(filter(is_v1, named), key=lambda path: (len(path.name), path.name), default=None)


def named_by_state_file(folder: Path) -> Path | None:
    """The bundle that TF's `checkpoint` file names. Only its last part counts, since folders get moved."""
    state = folder / "checkpoint"
    if not state.is_file():
        return None
    match = _STATE_LINE.search(textfiles.read_text(state).encode())
    if not match:
        return None
    name = re.split(rb"/|\\\\", match[1])[-1]
    name = re.sub(rb"\\([0-3][0-7]{2})", lambda octal: bytes([int(octal[1], 8)]), name)
    prefix = folder / name.decode(errors="replace")
    return prefix if Path(f"{prefix}.index").is_file() else None


def _old_trainers_latest(folder: Path, named: Path | None) -> Path | None:
    saves = []
    for path in folder.iterdir():
        match = _OLD_SAVE.fullmatch(path.name)
        # Among bundles TF's own record decides: a restarted run counts from 1 again, beside its older saves.
        if match and path.is_file() and not (match[2] == ".index" and named and _prefix(path) != named):
            # The swarm empties old saves in place. If all are empty, the last is refused by name.
            saves.append((path.stat().st_size > 0, int(match[1]), match[2] == ".index", path))
    return _prefix(max(saves)[-1]) if saves else None


def _any_other(folder: Path) -> Path | None:
    for patterns in _OTHERS:
        found = [path for pattern in patterns for path in folder.glob(pattern) if _may_be_checkpoint(path)]
        if not found:
            continue
        series = {path: _series_and_step(path.relative_to(folder)) for path in found}
        if len({name for name, _ in series.values()}) > 1 and patterns != _OTHERS[0]:
            names = ", ".join(sorted(str(path.relative_to(folder)) for path in found)[:5])
            raise UserError(f"holds several checkpoints ({names})", folder, hint="name the one you mean")
        return _prefix(max(found, key=lambda path: series[path][1]))
    return None


def _series_and_step(relative: Path) -> tuple[str, int]:
    stem = relative.parts[0] if len(relative.parts) > 1 else relative.stem
    name = stem.rstrip("0123456789")
    return name, int(stem[len(name) :] or 0)


def _may_be_checkpoint(path: Path) -> bool:
    if path.name.startswith("."):
        return False
    if path.suffix != ".npz":
        return True
    try:  # most .npz files hold tokens
        with zipfile.ZipFile(path) as archive:
            return any(name.startswith(("model/", "bert/")) for name in archive.namelist())
    except (zipfile.BadZipFile, OSError):
        return False


def _prefix(path: Path) -> Path:
    return path.with_suffix("") if path.suffix == ".index" else path

"""From a path to the reader or writer of its format. A format's library is imported when it is needed."""

from __future__ import annotations

import importlib
import os
import re
from pathlib import Path
from types import ModuleType

from ferry_convert import archives, locate
from ferry_convert.checkpoint import Checkpoint, Tensors, reading
from ferry_convert.orbax import METADATA
from ferry_core import files
from ferry_core.errors import UserError

WRITABLE = ("tf1", "orbax", "hf", "hdf5", "npz")

_MODULES = {"tf1": "bundle", "orbax": "orbax", "hf": "hf", "hdf5": "hdf5", "npz": "npz", "msgpack": "msgpack"}
_MODULES["tf1_v1"] = "bundle.single_file"
_SUFFIXES = {".safetensors": "hf", ".hdf5": "hdf5", ".h5": "hdf5", ".npz": "npz", ".msgpack": "msgpack"}
_SIGNATURES = {b"\x89HDF": "hdf5", b"PK\3\4": "npz"}
_SHARD, _SHARD_INDEX = re.compile(r"-\d+-of-\d+(?=\.(safetensors|msgpack)$)"), ".index.json"
_PICKLES = (".bin", ".pt", ".pth", ".pkl", ".pickle", ".npy")


def open_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Open a checkpoint by its folder, its prefix, or any of its files. No tensor is read yet."""
    if "://" in os.fspath(path):
        raise UserError("is not on this machine", path, hint="copy the checkpoint to a local folder first")
    place, format = _identify(Path(path).expanduser())
    return _module(format).read(place)


def write_checkpoint(path: str | os.PathLike[str], tensors: Tensors, format: str) -> None:
    """Write `tensors` one at a time. The checkpoint appears whole, or not at all.

    `path` is the prefix for tf1, a new folder for orbax, a folder for hf, and the file for hdf5 and npz.
    """
    if format not in WRITABLE:
        raise UserError(f"ferry writes {', '.join(WRITABLE)}, not {format!r}")
    _module(format).write(Path(path), tensors)


def _module(format: str) -> ModuleType:
    return importlib.import_module(f"ferry_convert.{_MODULES[format]}")


def _identify(path: Path) -> tuple[Path, str]:
    if Path(f"{path}.index").is_file():
        return path, "tf1"
    if path.name == "checkpoint" and path.is_file() and path.stat().st_size < 1 << 16:
        path = path.parent
    for folder in (path, path.parent) if path.name in (METADATA, "manifest.ocdbt") else (path,):
        if (folder / METADATA).is_file():
            return folder, "orbax"
    if (
        _SHARD.search(path.name)
        and (index := path.with_name(_SHARD.sub("", path.name) + _SHARD_INDEX)).is_file()
    ):
        return index, _SUFFIXES[path.suffix]
    if path.is_dir():
        found = locate.find_checkpoint(path)
        if found is None:
            for each in sorted(path.iterdir()):
                files.check_not_a_pointer(each)
            raise UserError("holds no checkpoint", path, hint=_what_to_try(path))
        return _identify(found)
    if not path.is_file():
        if Path(f"{path}.orbax").is_dir():
            return _identify(Path(f"{path}.orbax"))
        raise UserError("there is no such checkpoint", path, hint=_what_to_try(path.parent))
    if part := locate.BUNDLE_PART.fullmatch(path.name):
        prefix = path.with_name(part[1])
        return prefix, "tf1_v1" if locate.is_v1(prefix) else "tf1"
    return path, _format_of_file(path)


def _format_of_file(path: Path) -> str:
    with reading(path, "a checkpoint"), path.open("rb") as file:
        start = file.read(512)
    if not start:
        cause = (
            "is empty, as the swarm leaves saves beyond --max_to_keep"
            if path.suffix == ".hdf5"
            else "is empty"
        )
        raise UserError(cause, path, hint="use another checkpoint")
    files.check_not_a_pointer(path)
    if locate.is_v1(path):
        return "tf1_v1"
    if archives.is_tar(start) or archives.is_archive(path):
        raise UserError("is a tar or zip archive", path, hint="unpack it, and name the folder")
    if path.suffix in _PICKLES or path.name.endswith(".pth.tar") or b"data.pkl" in start[:64]:
        raise UserError(
            "is in a pickle format, which ferry never loads because it can run code",
            path,
            hint="if you trust it, load it with the program that wrote it and save it as safetensors or .npz",
        )
    suffix = Path(path.name.removesuffix(_SHARD_INDEX)).suffix.lower()
    format = _SIGNATURES.get(start[:4]) or _SUFFIXES.get(suffix)
    if format is None:
        raise UserError("is not a TF1, Orbax, safetensors, HDF5, .npz or msgpack checkpoint", path)
    return format


def _what_to_try(folder: Path) -> str | None:
    if packed := next(filter(archives.is_archive, sorted(folder.glob("*"))), None):
        return f"did you mean {packed}?"
    for data in sorted(folder.glob("*.data-00000-of-*")):
        index = data.with_suffix(".index")
        if not index.exists():
            return f"{data.name} is there, but not its {index.name}"
    below = sorted(
        path for pattern in ("*/*.index", "*/*.hdf5", "*/*.orbax") for path in folder.glob(pattern)
    )
    return f"did you mean {below[0].parent}?" if below else None

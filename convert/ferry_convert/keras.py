"""The `.h5` files that Keras saves: what one holds, and whether its model can be built without running its code."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ferry_convert import hdf5
from ferry_convert.checkpoint import reading
from ferry_core import files
from ferry_core.errors import UserError

_SUFFIXES = (".h5", ".hdf5", ".keras")
_CONFIGS = ("model_config", "training_config")


def find_model(run: str | os.PathLike[str]) -> Path | None:
    """`run` itself, or the only Keras file of a folder that has no graph."""
    path = Path(run).expanduser()
    files_there = list(path.glob("[!.]*")) if path.is_dir() else [path]
    if any(each.suffix in (".meta", ".pb", ".pbtxt") for each in files_there):
        return None
    found = [
        each for each in files_there if each.suffix in _SUFFIXES and each.is_file() and _attributes(each)
    ]
    return found[0] if len(found) == 1 else None


def describe(model: Path) -> str:
    stated = _attributes(model)
    holds = ("weights only", "a model that is not compiled", "a compiled model")[len(stated) - 1]
    return f"a Keras {stated['keras_version']} file with {holds}"


def replace_weights(model: Path, datasets: Mapping[str, Any]) -> None:
    """Only the numbers change, so whichever Keras wrote the file still loads it."""
    with files.replacing(model) as scratch:
        shutil.copyfile(model, scratch)
        with h5py.File(scratch, "r+", locking=False) as file:
            for key, value in datasets.items():
                file[key][()] = np.asarray(value)


def _attributes(path: Path) -> dict[str, str]:
    """Empty unless Keras wrote the file."""
    if not h5py.is_hdf5(path):
        return {}
    with reading(path, "an HDF5 file", OSError, KeyError), h5py.File(path, "r", locking=False) as file:
        stated = {key: file.attrs[key] for key in ("keras_version", *_CONFIGS) if key in file.attrs}
    texts = {key: x.decode(errors="replace") if isinstance(x, bytes) else str(x) for key, x in stated.items()}
    return texts if "keras_version" in texts else {}


def check_trainable(model: Path) -> None:
    stated, hint = _attributes(model), "run its program with `ferry run`"
    if not stated.keys() >= set(_CONFIGS):
        lacks = "a loss and an optimizer" if "model_config" in stated else "its model"
        raise UserError(f"is a Keras file without {lacks}", model, hint=hint)
    with reading(model, "a Keras model", ValueError, RecursionError):
        names = list(_class_names([json.loads(stated[key]) for key in _CONFIGS]))
    if "Lambda" in names:
        raise UserError(
            "has a Lambda layer, which is Python code, and a file never runs code", model, hint=hint
        )
    with h5py.File(model, "r", locking=False) as file:
        is_linked = file.visititems_links(lambda _, link: isinstance(link, h5py.ExternalLink) or None)
    if is_linked or "kept in another file" in hdf5.read(model).skipped.values():
        raise UserError("keeps some of its weights in another file", model)


def _class_names(config: Any) -> Iterator[Any]:
    if isinstance(config, dict):
        yield config.get("class_name")
    for part in config.values() if isinstance(config, dict) else config if isinstance(config, list) else ():
        yield from _class_names(part)

"""A compiled Keras model in an `.h5` file. It has no graph, so TF 1.15 builds one from its configuration."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ferry.backends.cache import cache_folder
from ferry.graph import runners
from ferry_convert import open_checkpoint
from ferry_convert.checkpoint import reading
from ferry_core import events, files
from ferry_core.errors import UserError
from ferry_graph import Graph

MODEL = "model.h5"  # beside the checkpoints, with the newest weights
_DATASETS = "ferry_keras_datasets"  # a collection: for each dataset of the file, its variable
_SUFFIXES = (".h5", ".hdf5", ".keras")
_CONFIGS = ("model_config", "training_config")
_VERSION = 1  # of what `as_run` leaves in the cache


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


def as_run(model: Path, emit: events.Emit) -> Path:
    """A folder in the cache with the model's training graph, and a checkpoint of its weights and its optimizer."""
    _check(model)
    with model.open("rb") as file:
        folder = cache_folder("keras") / f"{_VERSION}-{hashlib.file_digest(file, 'sha256').hexdigest()[:32]}"
    if not folder.exists():
        emit(events.Note(f"Building the graph of {model.name} on TF 1.15"))
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, runners.sealed_tf1(emit) as child:
            built = Path(scratch, "run")
            child.call(child.find("graph.keras_files:export"), model, built, _DATASETS)
            shutil.copyfile(model, built / MODEL)
            if not folder.exists():  # another host of a pod may have been faster
                built.rename(folder)
    return folder


def copy_model(graph: Graph, folder: Path) -> None:
    if (
        _datasets(graph)
        and (source := graph.path.with_name(MODEL)).is_file()
        and not (folder / MODEL).exists()
    ):
        with files.replacing(folder / MODEL) as scratch:
            shutil.copyfile(source, scratch)


def update_model(graph: Graph, folder: Path, variables: Mapping[str, Any]) -> None:
    """Only the numbers change, so whichever Keras wrote the file still loads it."""
    if (datasets := _datasets(graph)) and (folder / MODEL).is_file():
        with files.replacing(folder / MODEL) as scratch:
            shutil.copyfile(folder / MODEL, scratch)
            with h5py.File(scratch, "r+", locking=False) as file:
                for key, name in datasets.items():
                    file[key][()] = np.asarray(variables[name])


def _datasets(graph: Graph) -> dict[str, str]:
    collections = graph.meta.collection_def
    return json.loads(collections[_DATASETS].bytes_list.value[0]) if _DATASETS in collections else {}


def _attributes(path: Path) -> dict[str, str]:
    """Empty unless Keras wrote the file."""
    if not h5py.is_hdf5(path):
        return {}
    with reading(path, "an HDF5 file", OSError, KeyError), h5py.File(path, "r", locking=False) as file:
        stated = {key: file.attrs[key] for key in ("keras_version", *_CONFIGS) if key in file.attrs}
    texts = {key: x.decode(errors="replace") if isinstance(x, bytes) else str(x) for key, x in stated.items()}
    return texts if "keras_version" in texts else {}


def _check(model: Path) -> None:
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
    if is_linked or "kept in another file" in open_checkpoint(model).skipped.values():
        raise UserError("keeps some of its weights in another file", model)


def _class_names(config: Any) -> Iterator[Any]:
    if isinstance(config, dict):
        yield config.get("class_name")
    for part in config.values() if isinstance(config, dict) else config if isinstance(config, list) else ():
        yield from _class_names(part)

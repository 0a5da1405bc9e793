"""A compiled Keras model in an `.h5` file. It has no graph, so TF 1.15 builds one from its configuration."""

from __future__ import annotations

import hashlib
import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ferry.backends.cache import cache_folder
from ferry.graph import runners
from ferry_convert import keras
from ferry_convert.checkpoint import reading
from ferry_core import events, files
from ferry_graph import Graph

MODEL = "model.h5"  # beside the checkpoints, with the newest weights
_DATASETS = "ferry_keras_datasets"  # a collection: for each dataset of the file, its variable
_VERSION = 2  # of what `as_run` leaves in the cache


def as_run(model: Path, emit: events.Emit) -> Path:
    """A folder in the cache with the model's training graph, and a checkpoint of its weights and its optimizer."""
    keras.check_trainable(model)
    with model.open("rb") as file:
        folder = cache_folder("keras") / f"{_VERSION}-{hashlib.file_digest(file, 'sha256').hexdigest()[:32]}"
    if not folder.exists():
        emit(events.Note(f"Building the graph of {model.name} on TF 1.15"))
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, runners.sealed_tf1(emit) as child:
            built, copy = Path(scratch, "run"), Path(scratch, MODEL)
            with reading(model, "a Keras model", LookupError, TypeError, AttributeError):
                keras.copy_for_tf1(model, copy)
            child.call(child.find("graph.keras_files:export"), copy, model, built, _DATASETS)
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
    if (datasets := _datasets(graph)) and (folder / MODEL).is_file():
        keras.replace_weights(folder / MODEL, {key: variables[name] for key, name in datasets.items()})


def _datasets(graph: Graph) -> dict[str, str]:
    collections = graph.meta.collection_def
    return json.loads(collections[_DATASETS].bytes_list.value[0]) if _DATASETS in collections else {}

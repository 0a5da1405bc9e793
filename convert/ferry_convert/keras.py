"""The `.h5` files that Keras saves: what one holds, and whether its model can be built without running its code."""

from __future__ import annotations

import json
import os
import re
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
# Settings that came after TF 1.15, each with the value at which it changes nothing.
_NEUTRAL = {
    **dict.fromkeys(("keepdims", "ragged", "synchronized", "use_ema", "optional"), False),
    **dict.fromkeys(("clipnorm", "clipvalue", "global_clipnorm", "ignore_class", "weight_decay"), None),
    "groups": 1,
}
_CLASSES = {"Functional": "Model", "L1": "L1L2", "L2": "L1L2", "BatchNormalization": "tf2.BatchNormalization"}
_IDLE = ("fn", "ema_momentum", "ema_overwrite_frequency", "is_legacy_optimizer", "jit_compile")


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
    if _version(stated) >= (3,):
        hint = "Keras 3 trains it in JAX by itself, with KERAS_BACKEND=jax"
        raise UserError("is from Keras 3, which TF 1.15 cannot build", model, hint=hint)
    with reading(model, "a Keras model", ValueError, RecursionError):
        names = [each["class_name"] for each in _objects([json.loads(stated[key]) for key in _CONFIGS])]
    if "Lambda" in names:
        raise UserError(
            "has a Lambda layer, which is Python code, and a file never runs code", model, hint=hint
        )
    with h5py.File(model, "r", locking=False) as file:
        is_linked = file.visititems_links(lambda _, link: isinstance(link, h5py.ExternalLink) or None)
    if is_linked or "kept in another file" in hdf5.read(model).skipped.values():
        raise UserError("keeps some of its weights in another file", model)


def copy_for_tf1(model: Path, target: Path) -> None:
    """A file from TF 2 in the words of TF 1.15's Keras. Its datasets keep their names.

    A class that computes otherwise there gets the prefix "tf2.", and `ferry_tf1.graph.keras_files` supplies it.
    """
    shutil.copyfile(model, target)
    stated = _attributes(model)
    layers, training = (json.loads(stated[key]) for key in _CONFIGS)
    # TF 1.15 and TF 2.0 state the same version, but only the first gives an initializer a dtype.
    zeros = (each["config"] for each in _objects(layers) if each["class_name"] == "Zeros")
    is_tf2 = stated["keras_version"].endswith("-tf") and not any("dtype" in each for each in zeros)
    if not is_tf2 and _version(stated) < (2, 4):
        return
    optimizer = training["optimizer_config"]
    is_rewritten = optimizer["config"].get("is_legacy_optimizer") is False  # as they were in Keras 2.11
    if is_rewritten:
        optimizer["class_name"] = "tf2." + optimizer["class_name"].removeprefix("Custom>")
    training |= {
        "metrics": [],
        "weighted_metrics": None,
        "sample_weight_mode": training.get("sample_weight_mode"),
    }
    for each in list(_objects([layers, training])):
        name, config = each["class_name"], each["config"]
        each["class_name"] = _CLASSES.get(name, name)
        neutral = _NEUTRAL | ({"axis": -1} if name.endswith("Crossentropy") else {})
        neutral |= {"sparse": False} if name == "Embedding" else {}
        for key in [key for key in config if key in _IDLE or config[key] == neutral.get(key, ...)]:
            del config[key]
    with h5py.File(target, "r+", locking=False) as file:
        for key, config in zip(_CONFIGS, (layers, training), strict=True):
            file.attrs[key] = np.bytes_(json.dumps(config))
        if is_rewritten and "optimizer_weights" in file:
            file["optimizer_weights"].attrs["weight_names"] = _by_slot(
                file["optimizer_weights"], optimizer["config"]
            )


def _by_slot(state: h5py.Group, config: Mapping[str, Any]) -> np.ndarray:
    """The step, and then each slot of all weights before the next slot. The names are as in "Adam/m/dense/bias:0"."""
    step, *names = map(os.fsdecode, state.attrs["weight_names"])
    slots = list(dict.fromkeys(name.split("/")[1] for name in names))
    is_plain_sgd = "nesterov" in config and not config["momentum"]  # whose slots are multiplied by zero
    ordered = [] if is_plain_sgd else sorted(names, key=lambda name: slots.index(name.split("/")[1]))
    return np.array([os.fsencode(name) for name in (step, *ordered)])


def _version(stated: Mapping[str, str]) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", stated["keras_version"])))


def _objects(config: Any) -> Iterator[dict[str, Any]]:
    """The layers, optimizers and the like in a configuration."""
    if isinstance(config, dict) and "class_name" in config and isinstance(config.get("config"), dict):
        yield config
    for part in config.values() if isinstance(config, dict) else config if isinstance(config, list) else ():
        yield from _objects(part)

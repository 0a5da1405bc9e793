"""The swarm trainer's `model-N.hdf5`: a dataset for each variable, named with TF's `:0` suffix."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from ferry_convert.checkpoint import Checkpoint, LazyTensor, Tensors, is_numeric, reading, without_bfloat16
from ferry_core import files
from ferry_core.errors import UserError

SUFFIX = ":0"


def read(path: Path) -> Checkpoint:
    lazy, skipped = {}, {}

    def visit(key: str, item: h5py.HLObject) -> None:
        if not isinstance(item, h5py.Dataset):
            return
        if item.shape is None or not is_numeric(item.dtype):
            skipped[key] = "not numbers"
        elif item.external or item.is_virtual:
            skipped[key] = "kept in another file"
        else:
            lazy[key.removesuffix(SUFFIX)] = LazyTensor(
                item.shape, item.dtype, partial(_read_tensor, path, key)
            )

    with _opened(path) as file:
        file.visititems(visit)
    return Checkpoint(path, "hdf5", lazy, skipped)


def write(path: Path, tensors: Tensors) -> None:
    # Through a Python file, a full disk is an ordinary OSError.
    with files.replacing(path) as scratch, scratch.open("w+b") as stream, h5py.File(stream, "w") as file:
        for name in tensors:
            file.create_dataset(name + SUFFIX, data=without_bfloat16(tensors[name]))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[h5py.File]:
    errors = (OSError, KeyError, RuntimeError, TypeError, ValueError)
    with reading(path, "an HDF5 file", *errors), h5py.File(path, "r", locking=False) as file:
        yield file


def _read_tensor(path: Path, key: str) -> np.ndarray:
    with _opened(path) as file:
        dataset = file[key]
        if dataset.size and not dataset.id.get_storage_size():  # HDF5 would hand back zeros
            raise UserError(f"{key} was never written", path, hint="use an earlier checkpoint")
        return dataset[...]

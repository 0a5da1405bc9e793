"""The checkpoints of TensorFlow before 0.12 (V1): a table like an `.index`, with the tensors themselves in its rows."""

from __future__ import annotations

import glob
import math
import mmap
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ferry_convert.bundle import entries, messages, table
from ferry_convert.bundle.encoding import Damaged
from ferry_convert.checkpoint import Checkpoint, LazyTensor, Shape, reading
from ferry_core.errors import UserError

FORMAT = "tf1_v1"
SHARD = re.compile(r"-\d{5}(-of-(\d{5}))$")

_WHAT = "a single-file TensorFlow checkpoint"
_FIELDS = dict.fromkeys(("int8", "int16", "uint8", "uint16"), "int32")  # the others have their own
_READ = {*_FIELDS, "float16", "float32", "float64", "int32", "int64", "bool"}


def read(path: Path) -> Checkpoint:
    """`path` is the file, or one of the shards of a save."""
    listed: dict[str, tuple[int, Shape]] = {}
    parts: dict[str, list[tuple[Path, entries.Slice]]] = {}
    for file in _shards(path):
        with reading(file, _WHAT, Damaged):
            for tensor in _row(file, b"").listing.tensors:
                listed[tensor.name] = tensor.dtype, entries.decode_shape(tensor.shape)
                parts.setdefault(tensor.name, []).extend(
                    (file, entries.decode_slice(x)) for x in tensor.slices
                )
    lazy, skipped = {}, {}
    for name, (code, shape) in listed.items():
        if (dtype := entries.DTYPES.get(code)) and dtype.name in _READ:
            lazy[name] = LazyTensor(
                shape, dtype, partial(_read_tensor, path, name, shape, dtype, parts[name])
            )
        else:
            skipped[name] = f"not numbers (TensorFlow data type {code})"
    return Checkpoint(path, FORMAT, lazy, skipped)


def _shards(path: Path) -> list[Path]:
    if not (shard := SHARD.search(path.name)):
        return [path]
    found = sorted(path.parent.glob(f"{glob.escape(path.name[: shard.start()])}-?????{shard[1]}"))
    if len(found) != int(shard[2]):
        raise UserError(f"is one of {int(shard[2])} files, of which {len(found)} are there", path)
    return found


def _row(file: Path, key: bytes) -> Any:
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return messages.parse(messages.Row, table.look_up(data, key))


def _read_tensor(
    path: Path, name: str, shape: Shape, dtype: np.dtype, parts: list[tuple[Path, entries.Slice]]
) -> np.ndarray:
    with reading(path, _WHAT, Damaged, ValueError):
        pieces = []
        for file, part in parts:
            values = _row(file, entries.slice_key(name.encode(), part)).stored.values
            stored = getattr(values, _FIELDS.get(dtype.name, dtype.name))
            piece = (
                np.array(stored, np.uint16).view(dtype) if dtype == np.float16 else np.array(stored, dtype)
            )
            pieces.append((entries.region(part, shape), piece))
        if sum(piece.size for _, piece in pieces) != math.prod(shape):
            raise Damaged(f"the slices of {name!r} do not add up to it")
        tensor, filled = np.empty(shape, dtype), np.zeros(shape, bool)
        for region, piece in pieces:
            tensor[region], filled[region] = piece.reshape(np.shape(tensor[region])), True
        if not filled.all():
            raise Damaged(f"the slices of {name!r} overlap")
        return tensor

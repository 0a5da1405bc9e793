"""The Hub's `model.safetensors`, whole or in shards."""

from __future__ import annotations

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from ferry_convert import hf_names
from ferry_convert.checkpoint import BFLOAT16, Checkpoint, LazyTensor, Tensors, plain, raw_bytes, reading
from ferry_convert.hf_names import Layout
from ferry_core import files
from ferry_core.errors import UserError

WEIGHTS, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"

_WHAT = "a safetensors file"
_DTYPES = {"BF16": BFLOAT16, "BOOL": np.dtype(bool)} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}")
    for kind, sizes in {"f": (2, 4, 8), "i": (1, 2, 4, 8), "u": (1, 2, 4, 8)}.items()
    for size in sizes
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_HEADER_BYTES_PER_TENSOR = 256  # beyond its name


def shard_names(index: Path) -> list[str]:
    with reading(index, "an index of shards", AttributeError, KeyError, TypeError, ValueError):
        return sorted({Path(name).name for name in json.loads(index.read_bytes())["weight_map"].values()})


def shards(path: Path) -> list[Path]:
    return [path.parent / name for name in shard_names(path)] if path.suffix == ".json" else [path]


def read(path: Path) -> Checkpoint:
    stored = {key: tensor for shard in shards(path) for key, tensor in _stored_tensors(shard).items()}
    return in_tf1_names(path, "hf", stored)


def in_tf1_names(path: Path, format: str, stored: dict[str, LazyTensor]) -> Checkpoint:
    """`stored` has the names and layouts of transformers' PyTorch classes."""
    skipped = {key: "a constant, not a weight" for key in stored if hf_names.BUFFER.fullmatch(key)}
    lazy = {}
    for key in sorted(stored.keys() - skipped.keys() - hf_names.TIED.keys()):
        name, layout = hf_names.to_tf1(key)
        lazy[name] = _in_tf1_layout(stored[key], layout)
    for key, name in hf_names.TIED.items():
        if key in stored and name in lazy:
            lazy[name] = replace(lazy[name], read=partial(_read_tied, path, key, stored[key], lazy[name]))
            skipped[key] = f"a copy of {name}"
        elif key in stored:  # of two tied weights a writer may keep either, but other models use the name too
            family = name.partition("/")[0]
            lazy[name if any(other.startswith(f"{family}/") for other in lazy) else key] = stored[key]
    return Checkpoint(path, format, lazy, skipped)


def _stored_tensors(path: Path) -> dict[str, LazyTensor]:
    tensors = {}
    with reading(path, _WHAT, SafetensorError), safe_open(path, "numpy") as file:
        for key in file.keys():  # noqa: SIM118 (not a dict)
            view = file.get_slice(key)
            if view.get_dtype() not in _DTYPES:
                raise UserError(f"{key} is stored as {view.get_dtype()}, which ferry does not read", path)
            load = partial(_read_tensor, path, key)
            tensors[key] = LazyTensor(tuple(view.get_shape()), _DTYPES[view.get_dtype()], load)
    return tensors


def _read_tensor(path: Path, key: str) -> np.ndarray:
    # Opened anew each time: the pages of a mapping that stayed open would add up to the whole file.
    with reading(path, _WHAT, SafetensorError), safe_open(path, "numpy") as file:
        return file.get_tensor(key)


def _read_tied(path: Path, key: str, copy: LazyTensor, original: LazyTensor) -> np.ndarray:
    array = original.read()
    if not np.array_equal(raw_bytes(array), raw_bytes(plain(copy.read()))):
        raise UserError(f"{key} is a weight of its own, but GPT-2 and BERT tie it to another", path)
    return array


def _in_tf1_layout(tensor: LazyTensor, layout: Layout) -> LazyTensor:
    if layout is Layout.LEADING_ONE:
        return tensor.reshaped((1, *tensor.shape))
    return tensor.transposed() if layout is Layout.TRANSPOSED else tensor


def _in_hub_layout(array: np.ndarray, layout: Layout) -> np.ndarray:
    if layout is Layout.LEADING_ONE:
        return array.squeeze(0)
    return plain(array.T) if layout is Layout.TRANSPOSED else array


def write(path: Path, tensors: Tensors) -> None:
    """Write `path` if it ends in `.safetensors`, else `model.safetensors` in that folder.

    The library's writer wants every tensor in memory. The format lets a header end in spaces, so this one
    leaves room for it, streams the tensors, and fills it in last.
    """
    keys = {name: hf_names.to_hub(name) for name in sorted(tensors)}
    room = 64 + sum(len(json.dumps(key)) + _HEADER_BYTES_PER_TENSOR for key, _ in keys.values())
    room += -room % 8
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    target = path if path.suffix == ".safetensors" else path / WEIGHTS
    with files.replacing(target) as scratch, scratch.open("wb") as file:
        file.seek(8 + room)
        offset = 0
        for name, (key, layout) in keys.items():
            array = _in_hub_layout(plain(tensors[name]), layout)
            span = [offset, offset + array.nbytes]
            header[key] = {"dtype": _CODES[array.dtype], "shape": array.shape, "data_offsets": span}
            offset += file.write(raw_bytes(array).data)
        file.seek(0)
        file.write(room.to_bytes(8, "little") + json.dumps(header).encode().ljust(room))

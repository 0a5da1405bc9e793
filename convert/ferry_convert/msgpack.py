"""jax-nanoGPT's `weights.msgpack` and transformers' `flax_model.msgpack`, read without Flax."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import msgpack
import numpy as np

from ferry_convert import hf
from ferry_convert.checkpoint import Checkpoint, LazyTensor, is_numeric, reading

_WHAT = "a Flax msgpack file"
_ERRORS = (msgpack.UnpackException, RecursionError, TypeError, ValueError)
_ARRAY_CODES = (1, 3)  # Flax's extension types for an array and a NumPy scalar
_MAP_MARKERS = {*range(0x80, 0x90), 0xDE, 0xDF}
_WEIGHT = re.compile(r"(?:params/)+((?:h_\d+|ln_f|wte|wpe)(?:/\w+)*?)/(kernel|scale|bias|embedding)")
_LEAVES = {"kernel": "/w", "scale": "/g", "bias": "/b", "embedding": ""}
_HUB_LAYER = re.compile(r"(params/)?((transformer/)?h|(bert/)?encoder/layer)/\d+/")


def read(path: Path) -> Checkpoint:
    stored, skipped = {}, {}
    for shard in hf.shards(path):
        with reading(shard, _WHAT, *_ERRORS):
            for key, start, stop in _leaves(shard):
                if (array := _decode(shard, start, stop)) is None:
                    skipped[key] = "not an array"
                else:
                    stored[key] = LazyTensor(
                        array.shape, array.dtype, partial(_read_tensor, shard, start, stop)
                    )
    if not any(map(_HUB_LAYER.match, stored)):
        return Checkpoint(path, "msgpack", dict(map(_from_nano, stored.items())), skipped)
    checkpoint = hf.in_tf1_names(path, "flax", dict(map(_as_in_pytorch, stored.items())))
    checkpoint.skipped |= skipped
    return checkpoint


def _from_nano(item: tuple[str, LazyTensor]) -> tuple[str, LazyTensor]:
    key, tensor = item
    match = _WEIGHT.fullmatch(key)
    name = f"model/{match[1].replace('h_', 'h', 1)}{_LEAVES[match[2]]}" if match else key
    return name, tensor.reshaped((1, *tensor.shape)) if match and match[2] == "kernel" else tensor


def _as_in_pytorch(item: tuple[str, LazyTensor]) -> tuple[str, LazyTensor]:
    """Every kernel of transformers' Flax classes is the transpose of PyTorch's weight, GPT-2's too."""
    key, tensor = item
    name = re.sub(r"/(kernel|scale|embedding)$", "/weight", key.removeprefix("params/")).replace("/", ".")
    return name, tensor.transposed() if key.endswith("/kernel") else tensor


def _leaves(path: Path) -> Iterator[tuple[str, int, int]]:
    """Each value that is not a map: its keys joined by `/`, and the range of bytes that holds it."""
    with path.open("rb") as stream, path.open("rb") as peek:
        unpacker = msgpack.Unpacker(stream, max_buffer_size=path.stat().st_size)

        def walk(prefix: str) -> Iterator[tuple[str, int, int]]:
            for _ in range(unpacker.read_map_header()):
                key, start = f"{prefix}{unpacker.unpack()}", unpacker.tell()
                peek.seek(start)
                if int.from_bytes(peek.read(1)) in _MAP_MARKERS:
                    yield from walk(f"{key}/")
                else:
                    unpacker.skip()
                    yield key, start, unpacker.tell()

        yield from walk("")


def _decode(path: Path, start: int, stop: int) -> np.ndarray | None:
    with path.open("rb") as file:
        file.seek(start)
        value = msgpack.unpackb(file.read(stop - start))
    if not isinstance(value, msgpack.ExtType) or value.code not in _ARRAY_CODES:
        return None
    shape, dtype, data = msgpack.unpackb(value.data)
    return np.frombuffer(data, dtype).reshape(shape) if is_numeric(np.dtype(dtype)) else None


def _read_tensor(path: Path, start: int, stop: int) -> np.ndarray:
    with reading(path, _WHAT, *_ERRORS):
        array = _decode(path, start, stop)
        if array is None:
            raise ValueError("it changed after it was opened")
        return array.copy()

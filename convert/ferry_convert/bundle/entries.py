"""The rows of a bundle's index: a header under the empty key, then an entry for each tensor or slice."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ferry_convert.bundle import messages
from ferry_convert.bundle.encoding import Damaged
from ferry_convert.checkpoint import BFLOAT16, Shape

VERSION = 1
MAX_SHARDS, MAX_RANK, MAX_ELEMENTS = 99_999, 32, 1 << 48
WHOLE = -1  # the length of a slice that spans its axis

_NUMPY_NAMES = {1: "f4", 2: "f8", 3: "i4", 4: "u1", 5: "i2", 6: "i1", 8: "c8", 9: "i8", 10: "?"}
_NUMPY_NAMES |= {17: "u2", 18: "c16", 19: "f2", 22: "u4", 23: "u8"}
DTYPES = {code: np.dtype(name) for code, name in _NUMPY_NAMES.items()} | {14: BFLOAT16}  # TF's DataType
DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}

Slice = tuple[tuple[int, int], ...]  # start and length on each axis


def index_file(prefix: Path) -> Path:
    return Path(f"{prefix}.index")


def data_file(prefix: Path, shard: int, shards: int) -> Path:
    return Path(f"{prefix}.data-{shard:05d}-of-{shards:05d}")


def encode_header(shards: int) -> bytes:
    return messages.Header(shards=shards, version={"producer": VERSION}).SerializeToString()


def decode_header(data: bytes) -> int:
    """The number of data files."""
    header = messages.parse(messages.Header, data)
    if header.version.min_consumer > VERSION:
        raise Damaged(f"it needs a reader of a bundle version after {VERSION}")
    if header.endianness:
        raise Damaged("it was written on a big-endian machine")
    if not 1 <= header.shards <= MAX_SHARDS:
        raise Damaged("its header is missing, or counts an impossible number of data files")
    return header.shards


def decode_shape(proto: Any) -> Shape:
    shape = tuple(axis.size for axis in proto.axes)
    if len(shape) > MAX_RANK or math.prod(size or 1 for size in shape) > MAX_ELEMENTS:
        raise Damaged("a tensor has an impossible shape")
    return shape


def decode_slice(proto: Any) -> Slice:
    return tuple((axis.start, axis.length if axis.HasField("length") else WHOLE) for axis in proto.extents)


def region(part: Slice, shape: Shape) -> tuple[slice, ...]:
    if len(part) != len(shape):
        raise Damaged("a slice and its tensor differ in rank")
    axes = tuple(
        slice(start, start + (size if length == WHOLE else length))
        for (start, length), size in zip(part, shape, strict=True)
    )
    if any(axis.stop > size for axis, size in zip(axes, shape, strict=True)):
        raise Damaged("a slice lies outside its tensor")
    return axes


@dataclass(frozen=True)
class Entry:
    """Where a tensor's bytes are or, for a partitioned variable, which slices make it up."""

    dtype_code: int
    shape: Shape
    shard: int
    offset: int
    size: int
    crc: int
    slices: tuple[Slice, ...] = ()

    def encode(self) -> bytes:
        """TensorFlow leaves out the numbers that are 0."""
        return messages.Entry(
            dtype=self.dtype_code or None,
            shape={"axes": [{"size": size or None} for size in self.shape]},
            shard=self.shard or None,
            offset=self.offset or None,
            size=self.size or None,
            crc=self.crc or None,
            slices=[
                {"extents": [{"start": at or None, "length": None if n == WHOLE else n} for at, n in part]}
                for part in self.slices
            ],
        ).SerializeToString()

    @classmethod
    def decode(cls, data: bytes) -> Entry:
        entry = messages.parse(messages.Entry, data)
        shape, slices = decode_shape(entry.shape), tuple(map(decode_slice, entry.slices))
        return cls(entry.dtype, shape, entry.shard, entry.offset, entry.size, entry.crc, slices)


Opaque = Mapping[bytes, tuple[Entry, bytes]]  # by key, the entries that are not numbers, with their bytes


def slice_key(name: bytes, part: Slice) -> bytes:
    """The key of one slice's entry, in TensorFlow's order-preserving code. It starts with a zero byte."""
    rank = bytes([1, len(part)]) if part else b"\0"
    return b"\0" + name + b"\0\1" + rank + b"".join(_ordered(number) for axis in part for number in axis)


def _ordered(number: int) -> bytes:
    """Two's complement in 7 bits a byte, behind as many flipped bits as there are bytes."""
    count = max(number, ~number).bit_length() // 7 + 1
    header = ((1 << count) - 1) << 7 * count
    return ((number % (1 << 8 * count)) ^ header).to_bytes(count, "big")

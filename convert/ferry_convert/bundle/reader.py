"""Reading a bundle. Every size is checked against the files before memory is set aside for it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from ferry_convert.bundle import entries, table
from ferry_convert.bundle.encoding import Damaged, masked_crc
from ferry_convert.bundle.entries import DTYPES, Entry, Opaque
from ferry_convert.checkpoint import Checkpoint, LazyTensor, raw_bytes, reading
from ferry_core import files
from ferry_core.errors import UserError

_AGAIN = "copy the checkpoint again from its source"


@dataclass(frozen=True)
class _Piece:
    """A stored run of bytes, and the region of its tensor that it fills."""

    entry: Entry
    file: Path
    region: tuple[slice, ...]


def read(prefix: Path) -> Checkpoint:
    """Only the index is needed here: a data file is missed when one of its tensors is read."""
    index = entries.index_file(prefix)
    lazy, skipped, data_files = {}, {}, set()
    with reading(index, "a TensorFlow checkpoint index", Damaged, UnicodeDecodeError):
        rows, shards = _read_index(index)
        for key, value in rows.items():
            if key.startswith(b"\0"):  # a slice, which its tensor's entry leads to
                continue
            name, entry = key.decode(), Entry.decode(value)
            if entry.dtype_code not in DTYPES:
                skipped[name] = f"not numbers (TensorFlow data type {entry.dtype_code})"
                continue
            pieces = _pieces(key, entry, rows, prefix, shards)
            data_files |= {piece.file for piece in pieces}
            lazy[name] = LazyTensor(
                entry.shape, DTYPES[entry.dtype_code], partial(_read_tensor, name, entry, pieces, index)
            )
    for data in sorted(data_files):
        files.check_not_a_pointer(data)
    return Checkpoint(prefix, "tf1", lazy, skipped)


def read_opaque(prefix: Path) -> Opaque:
    """The entries that `read` skips, such as a lookup table's strings and a saved iterator, as they are stored."""
    index, found = entries.index_file(prefix), {}
    with reading(index, "a TensorFlow checkpoint index", Damaged):
        rows, shards = _read_index(index)
        for key, entry in zip(rows, map(Entry.decode, rows.values()), strict=True):
            if entry.dtype_code not in DTYPES:
                piece = _Piece(entry, entries.data_file(prefix, entry.shard, shards), ())
                _check_files(key.decode(errors="replace"), [piece])
                with piece.file.open("rb") as file:
                    file.seek(entry.offset)
                    found[key] = entry, file.read(entry.size)
    return found


def _read_index(index: Path) -> tuple[dict[bytes, bytes], int]:
    """The rows, and the number of data files."""
    with index.open("rb") as file:
        rows = table.parse(file.read(min(index.stat().st_size, table.MAX_BYTES + 1)))
    return rows, entries.decode_header(rows.pop(b"", b""))


def _pieces(key: bytes, whole: Entry, rows: dict[bytes, bytes], prefix: Path, shards: int) -> list[_Piece]:
    pieces = []
    if len(set(whole.slices)) < len(whole.slices):
        raise Damaged(f"{key.decode()!r} lists a slice twice")
    for part in whole.slices or [tuple((0, size) for size in whole.shape)]:
        region = entries.region(part, whole.shape)
        entry = Entry.decode(rows.get(entries.slice_key(key, part), b"")) if whole.slices else whole
        shape = tuple(axis.stop - axis.start for axis in region)
        size = math.prod(shape) * DTYPES[whole.dtype_code].itemsize
        if (entry.dtype_code, entry.shape, entry.size) != (whole.dtype_code, shape, size):
            raise Damaged(f"the stored size of {key.decode()!r} does not fit its shape")
        if entry.shard >= shards:
            raise Damaged(f"{key.decode()!r} is in a data file that the header does not count")
        pieces.append(_Piece(entry, entries.data_file(prefix, entry.shard, shards), region))
    if sum(math.prod(piece.entry.shape) for piece in pieces) != math.prod(whole.shape):
        raise Damaged(f"the slices of {key.decode()!r} do not add up to it")
    return pieces


def _read_tensor(name: str, whole: Entry, pieces: list[_Piece], index: Path) -> np.ndarray:
    _check_files(name, pieces)
    if len(pieces) == 1:
        return _read_piece(name, pieces[0])
    tensor, filled = np.empty(whole.shape, DTYPES[whole.dtype_code]), np.zeros(whole.shape, bool)
    for piece in pieces:
        tensor[piece.region], filled[piece.region] = _read_piece(name, piece), True
    if not filled.all():
        raise UserError(f"is damaged (the slices of {name} overlap)", index, hint=_AGAIN)
    return tensor


def _check_files(name: str, pieces: list[_Piece]) -> None:
    claimed: dict[Path, int] = {}
    for piece in pieces:
        if not piece.file.is_file():
            raise UserError(
                "is missing", piece.file, hint="a checkpoint is its .index and all its .data files"
            )
        claimed[piece.file] = claimed.get(piece.file, 0) + piece.entry.size
        needed = max(piece.entry.offset + piece.entry.size, claimed[piece.file])
        size = piece.file.stat().st_size
        if needed > size:
            raise UserError(
                f"is cut short: it has {size:,} bytes, and {name} needs {needed:,}", piece.file, hint=_AGAIN
            )


def _read_piece(name: str, piece: _Piece) -> np.ndarray:
    array = np.empty(piece.entry.shape, DTYPES[piece.entry.dtype_code])
    with reading(piece.file, "a data file"), piece.file.open("rb") as file:
        file.seek(piece.entry.offset)
        file.readinto(raw_bytes(array).data)
    if masked_crc(raw_bytes(array)) != piece.entry.crc:
        raise UserError(
            f"is damaged, or belongs to another index ({name} fails its checksum)", piece.file, hint=_AGAIN
        )
    return array

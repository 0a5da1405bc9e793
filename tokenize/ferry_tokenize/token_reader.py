"""Read anyone's token file from end to end, a block at a time, and check every id."""

from __future__ import annotations

import itertools
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from ferry_core import textfiles, tokens
from ferry_core.errors import UserError
from ferry_tokenize import tfrecords
from ferry_tokenize.options import Mode
from ferry_tokenize.stream import Encoded, End

BLOCK_TOKENS = 1 << 18
# Deflate shrinks real ids 3 to 6 times as int64, and a run of zeros 1,000 times.
MAX_INFLATION = 100
ALWAYS_INFLATED_BYTES = 256 << 20


def read(
    name: str | Path, n_vocab: int, on_read: textfiles.OnRead, field: str = Mode.field
) -> Iterator[Encoded]:
    path = Path(name)
    items: Iterable[Encoded]
    if tfrecords.is_named_so(path):  # one chunk, since a record is often shorter than a window
        items = itertools.chain(tfrecords.read(path, field, on_read), [End.CHUNK])
    else:
        items = _read_bin(path, on_read) if tokens.is_bin(path) else _read_npz(path, on_read)
    for item in items:
        if not isinstance(item, End):
            check_id(path, int(item.max()), n_vocab)
            check_id(path, int(item.min()), n_vocab)
        yield item


def check_id(path: Path | str, token_id: int, n_vocab: int) -> None:
    if not 0 <= token_id < n_vocab:
        cause = f"holds id {token_id}, outside the vocabulary of {n_vocab} tokens (0 to {n_vocab - 1})"
        raise UserError(cause, path, hint="tokenize its text with this model's vocabulary")


def _read_bin(path: Path, on_read: textfiles.OnRead) -> Iterator[Encoded]:
    (mapped,) = tokens.open_chunks(path)
    with open(path, "rb") as file:  # a pass through the map would keep every page resident
        on_read(file.seek(path.stat().st_size - mapped.nbytes))
        for block in _blocks(file, tokens.DTYPE, len(mapped)):
            on_read(block.nbytes)
            yield block
    yield End.CHUNK


def _read_npz(path: Path, on_read: textfiles.OnRead) -> Iterator[Encoded]:
    with tokens.open_archive(path) as archive:
        tokens.describe(archive)
        size, inflated = path.stat().st_size, _inflated_size(path, archive)
        done = reported = 0
        for member in archive.infolist():
            with archive.open(member) as stream:
                for block in _blocks(stream, *tokens.read_array_header(path, member, stream)):
                    done += block.nbytes
                    on_read(size * done // inflated - reported)
                    reported = size * done // inflated
                    yield block
            yield End.CHUNK
        on_read(size - reported)


def _inflated_size(path: Path, archive: zipfile.ZipFile) -> int:
    for member in archive.infolist():
        # NumPy writes nothing else, and Python inflates the other methods without a bound on memory.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or member.flag_bits & 1:
            raise UserError("is encrypted, or compressed in a way that NumPy never writes", path)
    inflated = sum(member.file_size for member in archive.infolist())
    if inflated > max(ALWAYS_INFLATED_BYTES, MAX_INFLATION * path.stat().st_size):
        cause = f"would inflate to {inflated:,} bytes, past the limit of {MAX_INFLATION} times its size"
        raise UserError(cause, path, hint="if it is sound, save it again with numpy.savez")
    return inflated


def _blocks(stream: IO[bytes], dtype: np.dtype, length: int) -> Iterator[np.ndarray]:
    for start in range(0, length, BLOCK_TOKENS):
        size = min(BLOCK_TOKENS, length - start) * dtype.itemsize
        data = stream.read(size)
        if len(data) < size:
            raise EOFError
        yield np.frombuffer(data, dtype)

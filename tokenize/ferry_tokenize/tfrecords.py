"""Token ids in a TFRecord file of `tf.train.Example`s, read without TensorFlow.

A record is its length, that length's checksum, the message, and the message's checksum.
"""

from __future__ import annotations

import gzip
import itertools
import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

from ferry_core import files, textfiles
from ferry_core.errors import UserError
from ferry_tokenize.documents import find_field

MAX_RECORD_BYTES = 256 << 20

_NAME = re.compile(r".*\.tf_?records?(-\d+(-of-\d+)?)?(\.gz)?", re.IGNORECASE | re.DOTALL)
_HEADER = struct.Struct("<QI")
_VARINT, _DELIMITED, _INT64_LIST = 0, 2, 3
_MAX_VARINT_BYTES = 10
_BLOCK_BYTES = 1 << 18


def is_named_so(path: str | Path) -> bool:
    return bool(_NAME.fullmatch(str(path)))


def read(path: Path, field: str, on_read: textfiles.OnRead) -> Iterator[np.ndarray]:
    """The ids of each record: its only list of whole numbers, or else the one called `field`."""
    files.check_not_a_pointer(path)
    chosen = None
    for number, record in enumerate(_records(path, on_read), 1):
        try:
            lists = _int64_lists(record)
            if not lists:
                raise UserError(
                    f"record {number} has no list of whole numbers, so it holds no token ids", path
                )
            chosen = chosen or (next(iter(lists)) if len(lists) == 1 else field)
            yield from _unpack(lists[find_field(lists, chosen, path, None)])
        except (IndexError, ValueError):
            raise UserError(f"record {number} is not a tf.train.Example", path) from None


def _records(path: Path, on_read: textfiles.OnRead) -> Iterator[bytes]:
    try:
        with open(path, "rb") as file:
            start, reported = file.peek()[: _HEADER.size], 0
            is_gzip = start.startswith(b"\x1f\x8b") and start[8:] != _checksum(start[:8])
            stream: Any = gzip.GzipFile(fileobj=file) if is_gzip else file
            for number in itertools.count(1):
                if not (header := stream.read(_HEADER.size)):
                    return
                if header[8:] != _checksum(header[:8]):
                    raise _damaged(path, f"record {number} has no sound length")
                length, _ = _HEADER.unpack(header)
                if length > MAX_RECORD_BYTES:
                    raise UserError(f"record {number} is past the limit of {MAX_RECORD_BYTES:,} bytes", path)
                record = stream.read(length)
                if stream.read(4) != _checksum(record):
                    raise _damaged(path, f"record {number} fails its checksum")
                if file.tell() - reported >= _BLOCK_BYTES or not file.peek(1):
                    on_read(file.tell() - reported)
                    reported = file.tell()
                yield record
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise _damaged(path, str(error)) from None
    except OSError as error:
        raise UserError(f"cannot be read: {error.strerror}", path) from None


def _damaged(path: Path, detail: str) -> UserError:
    return UserError(
        f"is damaged, cut short or not a TFRecord file ({detail})", path, hint="make or copy it again"
    )


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def _int64_lists(example: bytes) -> dict[str, bytes]:
    """Example { Features { map<string, Feature { Int64List { values } }> } }, each list as a run of varints."""
    lists = {}
    for features in _values(example, 1):
        for entry in _values(features, 1):
            name = b"".join(_values(entry, 1)).decode()
            for numbers in _values(b"".join(_values(entry, 2)), _INT64_LIST):
                lists[name] = b"".join(_values(numbers, 1))
    return lists


def _values(message: bytes, wanted: int) -> Iterator[bytes]:
    """The stored bytes of each value of one field."""
    at = 0
    while at < len(message):
        tag, start = _varint(message, at)
        value, at = _varint(message, start)
        if tag & 7 == _DELIMITED:
            start, at = at, at + value
        if tag & 7 not in (_VARINT, _DELIMITED) or at > len(message):
            raise ValueError
        if tag >> 3 == wanted:
            yield message[start:at]


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """A number, and where it ends."""
    value = 0
    for place in range(_MAX_VARINT_BYTES):
        value |= (data[start + place] & 0x7F) << 7 * place
        if data[start + place] < 0x80:
            return value, start + place + 1
    raise ValueError


def _unpack(packed: bytes) -> Iterator[np.ndarray]:
    """Varints hold seven bits a byte, lowest first, and only their last byte is below 128."""
    at = 0
    while at < len(packed):
        data = np.frombuffer(packed, np.uint8, min(_BLOCK_BYTES, len(packed) - at), at)
        ends = np.flatnonzero(data < 0x80) + 1
        lengths = np.diff(ends, prepend=0)
        if not len(ends) or lengths.max() > _MAX_VARINT_BYTES:
            raise ValueError
        places = np.arange(ends[-1]) - np.repeat(ends - lengths, lengths)
        bits = (data[: ends[-1]] & 0x7F).astype(np.int64) << 7 * places
        yield np.add.reduceat(bits, ends - lengths)
        at += int(ends[-1])

"""Token ids in a TFRecord file of `tf.train.Example`s, read without TensorFlow.

A record is its length, that length's checksum, the message, and the message's checksum.
"""

from __future__ import annotations

import functools
import gzip
import itertools
import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory, text_format

from ferry_core import files, textfiles
from ferry_core.errors import UserError
from ferry_tokenize.documents import find_field

MAX_RECORD_BYTES = 256 << 20

_NAME = re.compile(r".*\.tf_?records?(-\d+(-of-\d+)?)?(\.gz)?", re.IGNORECASE | re.DOTALL)
_HEADER = struct.Struct("<QI")
_BLOCK_BYTES = 1 << 18
# As much of tf.train.Example as holds whole numbers. A map is stored as a list of entries.
_SCHEMA = """
name: "example.proto"
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
message_type { name: "Features" field { name: "entries" number: 1 type_name: "Entry" label: LABEL_REPEATED } }
message_type {
  name: "Entry"
  field { name: "key" number: 1 type: TYPE_BYTES }
  field { name: "value" number: 2 type_name: "Feature" }
}
message_type { name: "Feature" field { name: "int64_list" number: 3 type_name: "Int64List" } }
message_type { name: "Int64List" field { name: "value" number: 1 type: TYPE_INT64 label: LABEL_REPEATED } }
"""


def is_named_so(path: str | Path) -> bool:
    return bool(_NAME.fullmatch(str(path)))


def read(path: Path, field: str, on_read: textfiles.OnRead) -> Iterator[np.ndarray]:
    """The ids of each record: its only list of whole numbers, or else the one called `field`."""
    files.check_not_a_pointer(path)
    chosen = None
    for number, record in enumerate(_records(path, on_read), 1):
        lists = _int64_lists(record)
        if lists is None:
            raise UserError(f"record {number} is not a tf.train.Example", path)
        if not lists:
            raise UserError(f"record {number} has no list of whole numbers, so it holds no token ids", path)
        chosen = chosen or (next(iter(lists)) if len(lists) == 1 else field)
        if ids := lists[find_field(lists, chosen, path, None)]:
            yield np.array(ids, np.int64)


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


@functools.cache
def _example_class() -> Any:
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def _int64_lists(record: bytes) -> dict[str, Sequence[int]] | None:
    """None if the record is no Example."""
    try:
        entries = _example_class().FromString(record).features.entries
        return {e.key.decode(): e.value.int64_list.value for e in entries if e.value.HasField("int64_list")}
    except (message.DecodeError, UnicodeError):
        return None

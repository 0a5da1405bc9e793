"""The sorted table of a `.index` file, in LevelDB's layout.

    data blocks | an empty meta block | the index block, a row per data block | footer

A block is rows of (bytes shared with the previous key, rest of the key, value), then the offsets of the
rows that share nothing. One byte for its compression and a checksum follow it.
"""

from __future__ import annotations

import mmap
from collections.abc import Iterator, Sequence

import cramjam

from ferry_convert.bundle.encoding import Cursor, Damaged, fixed32, masked_crc, varint

Bytes = bytes | mmap.mmap
Row = tuple[bytes, bytes]

MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
FOOTER_BYTES, TRAILER_BYTES = 48, 5
PLAIN, SNAPPY = 0, 1
SNAPPY_RATIO = 22  # at best, three bytes stand for 64
BLOCK_BYTES, RESTART_INTERVAL = 256 << 10, 16  # TensorFlow's settings, so that our files equal its files

# GPT-2 1558M with Adam's state needs 70 kB, 1,742 rows and keys of 40 bytes.
MAX_BYTES, MAX_ROWS, MAX_KEY_BYTES = 16 << 20, 200_000, 1024


def parse(data: bytes) -> dict[bytes, bytes]:
    if len(data) > MAX_BYTES:
        raise Damaged(f"an index may have at most {MAX_BYTES >> 20} MiB")
    rows: dict[bytes, bytes] = {}
    previous, end, unpacked = None, 0, 0
    for _, offset, size in _blocks(data):
        if offset != end:
            raise Damaged("its blocks do not follow one another")
        block = _block(data, offset, size)
        end, unpacked = offset + size + TRAILER_BYTES, unpacked + len(block)
        for key, value in _rows(block):
            if previous is not None and key <= previous:
                raise Damaged("its names are out of order")
            if len(rows) >= MAX_ROWS:
                raise Damaged(f"an index may have at most {MAX_ROWS:,} entries")
            rows[key], previous = value, key
        if unpacked > MAX_BYTES:
            raise Damaged(f"an index may unpack to at most {MAX_BYTES >> 20} MiB")
    return rows


def look_up(data: Bytes, key: bytes) -> bytes:
    """One row of a table of any size."""
    for bound, offset, size in _blocks(data):
        if key <= bound and (value := dict(_rows(_block(data, offset, size))).get(key)) is not None:
            return value
    raise Damaged("it lacks a row that it lists")


def _blocks(data: Bytes) -> Iterator[tuple[bytes, int, int]]:
    """For each data block: a key that none of its own is above, its offset and its size."""
    if len(data) < FOOTER_BYTES or data[-len(MAGIC) :] != MAGIC:
        raise Damaged("it lacks the closing signature, so it may be cut short")
    footer = Cursor(data[-FOOTER_BYTES:])
    _, _, offset, size = (footer.varint() for _ in range(4))
    for bound, handle in _rows(_block(data, offset, size)):
        cursor = Cursor(handle)
        yield bound, cursor.varint(), cursor.varint()


def _block(data: Bytes, offset: int, size: int) -> bytes:
    end = offset + size
    if end + TRAILER_BYTES > len(data) - FOOTER_BYTES:
        raise Damaged("a block lies outside the file")
    if fixed32(masked_crc(data[offset : end + 1])) != data[end + 1 : end + TRAILER_BYTES]:
        raise Damaged("a block fails its checksum")
    block, compression = data[offset:end], data[end]
    if compression == PLAIN:
        return block
    if compression != SNAPPY or Cursor(block).varint() > min(SNAPPY_RATIO * size, MAX_BYTES):
        raise Damaged("a block has an unknown compression or an impossible size")
    try:
        return bytes(cramjam.snappy.decompress_raw(block))
    except cramjam.DecompressionError as error:
        raise Damaged("a block does not decompress") from error


def _rows(block: bytes) -> Iterator[Row]:
    end = len(block) - 4 * (1 + int.from_bytes(block[-4:], "little"))
    if end < 0:
        raise Damaged("a block is shorter than its own table of offsets")
    cursor, key = Cursor(block[:end]), b""
    while cursor.more():
        shared, fresh, size = cursor.varint(), cursor.varint(), cursor.varint()
        if shared > len(key) or shared + fresh > MAX_KEY_BYTES:
            raise Damaged("a name has an impossible length")
        key = key[:shared] + cursor.take(fresh)
        yield key, cursor.take(size)


def build(rows: Sequence[Row]) -> bytes:
    """The table of `rows`, which are sorted by key."""
    table = bytearray()

    def append(block: _BlockBuilder) -> bytes:
        contents = block.finish()
        handle = varint(len(table)) + varint(len(contents))
        contents += bytes([PLAIN])
        table.extend(contents + fixed32(masked_crc(contents)))
        return handle

    index, block = _BlockBuilder(1), _BlockBuilder(RESTART_INTERVAL)
    for number, (key, value) in enumerate(rows, 1):
        block.add(key, value)
        following = rows[number][0] if number < len(rows) else None
        if following is None or block.size() >= BLOCK_BYTES:
            index.add(_short_bound(key, following), append(block))
            block = _BlockBuilder(RESTART_INTERVAL)
    handles = append(_BlockBuilder(1)) + append(index)
    return bytes(table) + handles.ljust(FOOTER_BYTES - len(MAGIC), b"\0") + MAGIC


def _short_bound(key: bytes, following: bytes | None) -> bytes:
    """A short key that is not below `key`, and is below `following`."""
    at = _shared_length(key, following) if following else 0
    if at < len(key) and key[at] + 1 < (following[at] if following else 256):
        return key[:at] + bytes([key[at] + 1])
    return key


def _shared_length(first: bytes, second: bytes) -> int:
    limit = min(len(first), len(second))
    return next((at for at in range(limit) if first[at] != second[at]), limit)


class _BlockBuilder:
    def __init__(self, restart_interval: int) -> None:
        self._interval = restart_interval
        self._body = bytearray()
        self._restarts = [0]
        self._count = 0
        self._key = b""

    def add(self, key: bytes, value: bytes) -> None:
        if self._count and self._count % self._interval == 0:
            self._restarts.append(len(self._body))
            self._key = b""
        shared = _shared_length(self._key, key)
        self._body += varint(shared) + varint(len(key) - shared) + varint(len(value)) + key[shared:] + value
        self._count, self._key = self._count + 1, key

    def size(self) -> int:
        return len(self._body) + 4 * len(self._restarts) + 4

    def finish(self) -> bytes:
        return bytes(self._body) + b"".join(map(fixed32, [*self._restarts, len(self._restarts)]))

"""The byte-level encodings that a bundle is built from: varints and checksums."""

from __future__ import annotations

import google_crc32c
import numpy as np


class Damaged(Exception):
    """The bytes break a rule of the format."""


def masked_crc(data: bytes | np.ndarray) -> int:
    """CRC32C, rotated and offset as LevelDB stores it."""
    crc = google_crc32c.value(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


class Cursor:
    """Reads forward through bytes, and never past their end."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = 0

    def more(self) -> bool:
        return self._at < len(self._data)

    def take(self, count: int) -> bytes:
        if count > len(self._data) - self._at:
            raise Damaged("a field runs past the end of its block")
        self._at += count
        return self._data[self._at - count : self._at]

    def varint(self) -> int:
        value = 0
        for shift in range(0, 64, 7):
            byte = self.take(1)[0]
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise Damaged("a number is longer than 64 bits")


def varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def fixed32(value: int) -> bytes:
    return value.to_bytes(4, "little")

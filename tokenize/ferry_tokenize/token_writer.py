"""Write a stream of ids to an `.npz` or `.bin` file, without knowing beforehand how long it is."""

from __future__ import annotations

import functools
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from ferry_core import tokens
from ferry_core.errors import UserError
from ferry_tokenize.bpe import Bpe
from ferry_tokenize.stream import Encoded, End

MAX_VOCABULARY = 1 << 16

_NPY_HEADER_BYTES = 128
_CRC_POLYNOMIAL = 0xEDB88320
_CRC_ONES = 0xFFFFFFFF


@dataclass
class Tally:
    tokens: int = 0
    chunks: int = 0
    largest_id: int = -1


def fitting(bpe: Bpe) -> Bpe:
    """The same encoder, if its ids fit a token file."""
    if bpe.size > MAX_VOCABULARY:
        raise UserError(
            f"the vocabulary has {bpe.size:,} tokens, and token files hold {MAX_VOCABULARY:,} at most"
        )
    return bpe


def chunks(items: Iterable[Encoded], tally: Tally) -> Iterator[Iterator[np.ndarray]]:
    """The uint16 blocks of each chunk that is not empty. Finish one chunk before asking for the next."""
    items = iter(items)

    def blocks(block: Encoded) -> Iterator[np.ndarray]:
        while not isinstance(block, End):
            tally.tokens += len(block)
            tally.largest_id = max(tally.largest_id, int(block.max(initial=0)))
            yield block.astype(tokens.DTYPE, copy=False)
            block = next(items, End.CHUNK)

    for item in items:
        if not isinstance(item, End) and len(item):
            tally.chunks += 1
            yield blocks(item)


def write_bin(file: IO[bytes], items: Iterable[Encoded]) -> Tally:
    tally = Tally()
    for chunk in chunks(items, tally):
        file.writelines(block.data for block in chunk)
    tally.chunks = min(tally.chunks, 1)
    return tally


def write_npz(file: IO[bytes], items: Iterable[Encoded], mode: Mapping[str, Any]) -> Tally:
    """The same ids and mode give the same bytes: members carry no time."""
    tally = Tally()
    with zipfile.ZipFile(file, "w") as archive:
        for number, chunk in enumerate(chunks(items, tally)):
            member = zipfile.ZipInfo(f"arr_{number}.npy")
            with archive.open(member, "w", force_zip64=True) as stream:
                stream.write(bytes(_NPY_HEADER_BYTES))
                stream.writelines(block.data for block in chunk)
            _fill_in_header(file, member)
        archive.comment = tokens.Description(tally.largest_id, mode).to_comment()
    return tally


def _npy_header(length: int) -> bytes:
    start = b"\x93NUMPY\x01\x00" + (_NPY_HEADER_BYTES - 10).to_bytes(2, "little")
    facts = {"descr": tokens.DTYPE.str, "fortran_order": False, "shape": (length,)}
    return (start + repr(facts).encode()).ljust(_NPY_HEADER_BYTES - 1) + b"\n"


def _fill_in_header(file: IO[bytes], member: zipfile.ZipInfo) -> None:
    """Put the array's header in place of the zeros that start `member`, and correct the member's CRC.

    A CRC is linear, so it changes by the CRC of the header followed by as many zeros as there is data.
    That spares reading the data again.
    """
    data_bytes = member.file_size - _NPY_HEADER_BYTES
    header = _npy_header(data_bytes // tokens.DTYPE.itemsize)
    change = zlib.crc32(header, _CRC_ONES) ^ _CRC_ONES
    for bit in range(data_bytes.bit_length()):
        if data_bytes >> bit & 1:
            change = _crc_product(change, _crc_of_zeros(bit))
    member.CRC ^= change
    end = file.tell()
    file.seek(member.header_offset)
    file.write(member.FileHeader(zip64=True) + header)
    file.seek(end)


@functools.cache
def _crc_of_zeros(power: int) -> int:
    """The factor by which 2**power zero bytes multiply a CRC: x**8 for one byte, and its squares."""
    return _crc_product(_crc_of_zeros(power - 1), _crc_of_zeros(power - 1)) if power else 1 << (31 - 8)


def _crc_product(a: int, b: int) -> int:
    """The product of two polynomials modulo the CRC's own. The top bit is the constant term."""
    product = 0
    for bit in reversed(range(32)):
        if a >> bit & 1:
            product ^= b
        b = b >> 1 ^ (_CRC_POLYNOMIAL if b & 1 else 0)
    return product

"""Token files, mapped into memory rather than read.

An `.npz` holds one 1-D array for each chunk, a stretch of text that no training window may leave. Ours are
uncompressed uint16 and describe themselves in the zip comment, since the old loaders would take an extra
array for one more chunk. nanoGPT's `.bin` and the swarm's `.tok16` are one chunk of bare little-endian uint16.
"""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import re
import resource
import struct
import zipfile
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any, Iterator, Mapping, Sequence

import numpy as np

from ferry_core import files
from ferry_core.errors import UserError

VERSION = 1
DTYPE = np.dtype("<u2")
SUFFIXES = (".npz", ".bin", ".tok16")
# What ends a text: in OpenAI's vocabulary, then in those that people train.
END_TOKENS = ("<|endoftext|>", "</s>", "<eos>", "<EOS>", "[EOS]", "<|eos|>", "<|end|>", "[SEP]")

_FORMAT = "ferry-tokens"
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip member; it ends with the lengths of two more fields
_NPY_MAGIC = b"\x93NUMPY"
_MAX_NPY_HEADER_BYTES = 10_000
_OPEN_FILES = 1 << 16
_LLMC_MAGIC, _LLMC_HEADER_BYTES = struct.pack("<ii", 20240520, 1), 1024


@dataclass(frozen=True)
class Description:
    """What the comment of one of our `.npz` files says."""

    largest_id: int  # -1 in a file without tokens
    mode: Mapping[str, Any]  # how the text was tokenized

    def to_comment(self) -> bytes:
        return json.dumps({"format": _FORMAT, "version": VERSION, **asdict(self)}).encode()


def open_chunks(path: str | os.PathLike[str]) -> Sequence[np.ndarray]:
    """The read-only chunks of an uncompressed `.npz` or of a `.bin`. No token is read until it is used."""
    path = Path(path)
    if is_bin(path):
        return [_map_bin(path)]
    with open_archive(path) as archive, open(path, "rb") as file:
        describe(archive)
        mapped = _map(file)
        return [_map_member(path, file, mapped, member) for member in archive.infolist()]


def is_bin(path: Path) -> bool:
    return path.suffix.lower() in (".bin", ".tok16")


@contextlib.contextmanager
def open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    """An `.npz` as the zip file it is. Damage found while it is open becomes a UserError."""
    _require_file(path)
    try:
        with zipfile.ZipFile(path) as archive:
            if not all(0 <= member.header_offset < archive.start_dir for member in archive.infolist()):
                raise _damaged(path, "an array lies outside it")
            yield archive
    except (
        zipfile.BadZipFile,
        zlib.error,
        struct.error,
        EOFError,
        NotImplementedError,
        UnicodeError,
    ) as error:
        raise _damaged(path, str(error) or "it ends too soon") from None


def describe(archive: zipfile.ZipFile) -> Description | None:
    """None if another program wrote the file."""
    try:
        comment = json.loads(archive.comment)
        if comment["format"] != _FORMAT:
            return None
        if comment["version"] > VERSION:
            cause = f"has token format {comment['version']}, and this ferry reads up to {VERSION}"
            raise UserError(cause, archive.filename, hint="upgrade ferry")
        return Description(int(comment["largest_id"]), dict(comment["mode"]))
    except (ValueError, KeyError, TypeError):
        return None


def read_array_header(path: Path, member: zipfile.ZipInfo, stream: IO[bytes]) -> tuple[np.dtype, int]:
    """The type and length of the chunk that starts at `stream`, which is left at its first token.

    NumPy's own parser evaluates the header as Python, too slowly for a file of many chunks.
    """
    start = stream.read(len(_NPY_MAGIC) + 2)
    if not start.startswith(_NPY_MAGIC):
        raise UserError(f"holds {member.filename}, which is not a NumPy array", path)
    size_field = stream.read(2 if start[-2] == 1 else 4)
    header = stream.read(min(int.from_bytes(size_field, "little"), _MAX_NPY_HEADER_BYTES))
    kind = re.search(rb"'descr': *'([<>|=]?[iu][1248])'", header)
    shape = re.search(rb"'shape': *\((\d{1,20})L?, *\)", header)
    if not kind or not shape:
        found = " ".join(header.decode("latin-1").split())[:100]
        raise UserError(f"{member.filename} is not a 1-D array of whole numbers, but {found}", path)
    dtype, length = np.dtype(kind[1].decode()), int(shape[1])
    if len(start + size_field + header) + length * dtype.itemsize != member.file_size:
        raise _damaged(path, f"{member.filename} claims {length:,} tokens in {member.file_size:,} bytes")
    return dtype, length


def _map(file: IO[bytes]) -> mmap.mmap:
    """A map keeps its file open, and a folder may hold more shards than the usual soft limit allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < _OPEN_FILES:
        with contextlib.suppress(ValueError):
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (hard if 0 < hard < _OPEN_FILES else _OPEN_FILES, hard)
            )
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _map_member(path: Path, file: IO[bytes], mapped: mmap.mmap, member: zipfile.ZipInfo) -> np.ndarray:
    if member.compress_type != zipfile.ZIP_STORED:
        raise UserError("is compressed, so it cannot be mapped", path, hint="copy it with `ferry tokenize`")
    file.seek(member.header_offset)
    file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), os.SEEK_CUR)
    dtype, length = read_array_header(path, member, file)
    if file.tell() + length * dtype.itemsize > len(mapped):
        raise _damaged(path, f"{member.filename} runs past its end")
    return np.frombuffer(mapped, dtype, length, file.tell())


def _map_bin(path: Path) -> np.ndarray:
    _require_file(path)
    size = path.stat().st_size
    if size % DTYPE.itemsize:
        raise UserError(f"holds an odd number of bytes, {size:,}, so it is cut short or not uint16", path)
    if size == 0:
        return np.empty(0, DTYPE)
    with open(path, "rb") as file:
        mapped = _map(file)
    start = _LLMC_HEADER_BYTES if mapped[:8] == _LLMC_MAGIC and size >= _LLMC_HEADER_BYTES else 0
    ids = np.frombuffer(mapped, DTYPE, offset=start)
    if len(ids) >= 64 and ids[:1024:2].any() and not ids[1:1024:2].any():
        raise UserError("has a zero after every id, so it holds 32- or 64-bit ids", path, hint="save uint16")
    return ids


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise UserError("is not a file" if path.exists() else "there is no such file", path)
    if not os.access(path, os.R_OK):
        raise UserError("cannot be read: Permission denied", path)
    files.check_not_a_pointer(path)


def _damaged(path: Path, detail: str) -> UserError:
    return UserError(f"is empty, cut short or not an .npz ({detail})", path, hint="make or copy it again")

"""gpt-2-simple's `.tar`, Google's `.zip` and their kin, unpacked into a folder that they cannot leave.

Only plain files are made, each by this module. A link, a device or a file's mode never reaches the disk.
"""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from ferry_convert import locate
from ferry_convert.checkpoint import reading
from ferry_core import files
from ferry_core.errors import UserError

# GPT-2 1558M with Adam's state has 19 GB. Trained weights deflate by a tenth, and an optimizer's zeros by more.
MAX_BYTES, MAX_FILES = 128 << 30, 10_000
MAX_INFLATION, ALWAYS_INFLATED_BYTES = 20, 256 << 20

_SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".zip")
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZ": bz2.open, b"\xfd7": lzma.open}
_DAMAGE = (
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    RecursionError,
    ValueError,
)
_BY_HAND = "if you trust it, unpack it yourself and name the folder"

Member = tuple[str, Callable[[], Any]]  # a name, and what opens the file


def is_named_so(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def is_archive(path: Path) -> bool:
    """An `.npz` is a zip too, and PyTorch's pickles are often called `.pth.tar`."""
    if not is_named_so(path.name) or not path.is_file():
        return False
    head = _head(path)
    if not head.startswith(b"PK"):
        return is_tar(head) or head[:2] in _DECOMPRESSORS
    with reading(path, "a zip archive", *_DAMAGE, NotImplementedError), zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    return not all(name.endswith(".npy") for name in names) and not any(
        name.endswith("data.pkl") for name in names
    )


def is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def unpack(path: Path, folder: Path) -> None:
    """Make `folder`, whole or not at all."""
    limit = min(MAX_BYTES, max(ALWAYS_INFLATED_BYTES, MAX_INFLATION * path.stat().st_size))
    members = _zip_members if _head(path).startswith(b"PK") else _tar_members
    with files.replacing(folder) as scratch, reading(path, "an archive", *_DAMAGE):
        scratch.mkdir()
        for name, opened in members(path, limit):
            parts = PurePosixPath(name.replace("\\", "/").lstrip("/")).parts
            if ".." in parts:
                raise UserError(f"holds {name!r}, which leads out of its folder", path, hint=_BY_HAND)
            if not parts or parts[0] == "__MACOSX" or parts[-1].startswith("._"):
                continue
            with opened() as source, _created(scratch.joinpath(*parts), path) as target:
                shutil.copyfileobj(source, target, 1 << 20)


def model_folder(unpacked: Path, archive: Path) -> Path:
    """The uppermost folder that holds a checkpoint."""
    level = [unpacked]
    while level:
        found = [folder for folder in level if locate.find_checkpoint(folder)]
        if len(found) > 1:
            names = ", ".join(str(folder.relative_to(unpacked)) for folder in found[:5])
            raise UserError(f"holds several runs ({names})", archive, hint=f"name one, as in {found[0]}")
        if found:
            return found[0]
        level = sorted(path for folder in level for path in folder.iterdir() if path.is_dir())
    raise UserError("is an archive that holds no checkpoint", archive)


def _head(path: Path) -> bytes:
    with reading(path, "an archive"), path.open("rb") as file:
        return file.read(512)


def _created(target: Path, archive: Path) -> IO[bytes]:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        return target.open("wb")
    except OSError as error:
        raise UserError(f"its {target.name[:80]!r} cannot be made ({error.strerror})", archive) from None


def _check(path: Path, count: int, size: int, limit: int) -> None:
    if count > MAX_FILES:
        raise UserError(f"holds more than the limit of {MAX_FILES:,} files", path, hint=_BY_HAND)
    if size > limit:
        cause = f"would unpack to at least {size:,} bytes, and the limit for its size is {limit:,}"
        raise UserError(cause, path, hint=_BY_HAND)


def _zip_members(path: Path, limit: int) -> Iterator[Member]:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        _check(path, len(members), sum(member.file_size for member in members), limit)
        for member in members:
            # Python inflates the other methods without a bound on memory.
            if (
                member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
                or member.flag_bits & 0x61
            ):
                raise UserError("is encrypted, or compressed in an unusual way", path, hint=_BY_HAND)
            if member.header_offset < 0:
                raise ValueError("a file lies outside it")
            if not member.filename.endswith(("/", "\\")):
                yield member.filename, partial(archive.open, member)


def _tar_members(path: Path, limit: int) -> Iterator[Member]:
    """A tar has no table of contents, so each file's size is checked just before its bytes."""
    _check(path, 0, path.stat().st_size, limit)
    with _DECOMPRESSORS.get(_head(path)[:2], open)(path, "rb") as file:
        stream, total = _Bounded(file, path, limit), 0
        with tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 16) as archive:
            for count, member in enumerate(archive, 1):
                total += member.size
                _check(path, count, total, limit)
                if member.isfile():
                    yield member.name, partial(archive.extractfile, member)
        while stream.read(1 << 20):  # a compressed stream's checksum comes last
            pass


class _Bounded(io.RawIOBase):
    """tarfile reads an extended header whole, whatever size it claims."""

    def __init__(self, file: IO[bytes], path: Path, limit: int) -> None:
        self._file, self._path, self._limit, self._size = file, path, limit, 0

    def read(self, size: int = -1) -> bytes:
        try:
            data = self._file.read(size)
        except OSError as error:  # how gzip and bz2 report damage
            raise ValueError(error) from error
        self._size += len(data)
        _check(self._path, 0, self._size, self._limit)
        return data

"""NumPy files of batches, read one step at a time, so that they may be larger than memory."""

from __future__ import annotations

import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from ferry_convert.checkpoint import plain, reading
from ferry_core.errors import UserError

MAX_BYTES = 1 << 33  # of one step of an array

_DAMAGE = (ValueError, EOFError, SyntaxError, zipfile.BadZipFile, zlib.error, RuntimeError)


class Steps:
    """An array in NumPy's format whose first axis counts steps."""

    def __init__(self, path: Path, file: IO[bytes], size: int, name: str) -> None:
        self._path, self._file = path, file
        is_first = np.lib.format.read_magic(file) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
        self.shape, is_transposed, self._dtype = header(file)
        if self._dtype.kind not in "biufSU" or not self.shape or min(self.shape) < 0 or not len(self):
            cause = f"holds {name} as {self._dtype} {list(self.shape)}, not as numbers or text in [step, ...]"
            raise UserError(cause, path)
        self._start, self._size = file.tell(), math.prod(self.shape[1:]) * self._dtype.itemsize
        if (self._size * len(self) if is_transposed else self._size) > MAX_BYTES:
            raise UserError(f"has over {MAX_BYTES:,} bytes of {name} that must be read at once", path)
        if self._start + self._size * len(self) > size:
            raise ValueError("it is cut short")
        self._whole = None
        if is_transposed:
            self._whole = np.frombuffer(file.read(self._size * len(self)), self._dtype).reshape(
                self.shape, order="F"
            )

    def __len__(self) -> int:
        return self.shape[0]

    def whole(self) -> np.ndarray:
        if self._whole is not None:
            return plain(self._whole)
        with reading(self._path, "a file of batches", *_DAMAGE):
            self._file.seek(self._start)
            return plain(
                np.frombuffer(self._file.read(self._size * len(self)), self._dtype).reshape(self.shape)
            )

    def __getitem__(self, step: int) -> np.ndarray:
        if self._whole is not None:
            return plain(self._whole[step])
        with reading(self._path, "a file of batches", *_DAMAGE):
            self._file.seek(self._start + step * self._size)
            return plain(np.frombuffer(self._file.read(self._size), self._dtype).reshape(self.shape[1:]))


@contextlib.contextmanager
def open_arrays(path: Path) -> Iterator[dict[str | None, Steps]]:
    """By their keys in an .npz. That of an .npy is None."""
    with contextlib.ExitStack() as stack:
        with reading(path, "an .npz or .npy file", *_DAMAGE):
            file = stack.enter_context(path.open("rb"))
            arrays: dict[str | None, Steps] = {}
            if file.peek(2)[:2] == b"PK":
                archive = stack.enter_context(zipfile.ZipFile(file))
                for member in archive.infolist():
                    key = member.filename.removesuffix(".npy")
                    arrays[key] = Steps(
                        path, stack.enter_context(archive.open(member)), member.file_size, key
                    )
            else:
                arrays[None] = Steps(path, file, path.stat().st_size, "its array")
        yield arrays

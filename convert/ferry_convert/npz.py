"""NumPy's `.npz`: an array for each name, as `np.load` reads them."""

from __future__ import annotations

import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy

from ferry_convert.checkpoint import Checkpoint, LazyTensor, Tensors, is_numeric, reading, without_bfloat16
from ferry_core import files
from ferry_core.errors import UserError


def read(path: Path) -> Checkpoint:
    lazy, skipped = {}, {}
    with _opened(path) as archive:
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            if name == member.filename:
                raise UserError(
                    f"is a zip archive of other files, such as {name}", path, hint="unpack it first"
                )
            with archive.open(member) as file:
                first_version = npy.read_magic(file) == (1, 0)
                shape, _, dtype = (npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0)(
                    file
                )
                size = member.file_size - file.tell()
            if dtype.hasobject:
                raise UserError(f"{name} is a pickle, which ferry never loads because it can run code", path)
            if math.prod(shape) * dtype.itemsize != size:
                raise ValueError(f"the stored size of {name} does not fit its shape")
            if is_numeric(dtype):
                lazy[name] = LazyTensor(shape, dtype, partial(_read_tensor, path, member.filename))
            else:
                skipped[name] = "not numbers"
    return Checkpoint(path, "npz", lazy, skipped)


def write(path: Path, tensors: Tensors) -> None:
    with files.replacing(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for name in tensors:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                npy.write_array(file, without_bfloat16(tensors[name]), allow_pickle=False)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    errors = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, RuntimeError, ValueError)
    header_errors = (SyntaxError, TokenError)  # an array's header is a Python literal
    with reading(path, "an .npz file", *errors, *header_errors), zipfile.ZipFile(path) as archive:
        yield archive


def _read_tensor(path: Path, member: str) -> np.ndarray:
    with _opened(path) as archive, archive.open(member) as file:
        return npy.read_array(file, allow_pickle=False)

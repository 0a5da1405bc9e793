"""A checkpoint of any format, as a lazy mapping from TF1 variable names to arrays."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from ferry_core import files
from ferry_core.errors import UserError

Shape = tuple[int, ...]
Tensors = Mapping[str, np.ndarray]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


@dataclass(frozen=True)
class LazyTensor:
    """What is known of a tensor before it is read, and how to read it."""

    shape: Shape
    dtype: np.dtype
    read: Callable[[], np.ndarray]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def reshaped(self, shape: Shape) -> LazyTensor:
        return LazyTensor(shape, self.dtype, lambda: self.read().reshape(shape))

    def transposed(self) -> LazyTensor:
        return LazyTensor(self.shape[::-1], self.dtype, lambda: self.read().T)

    def as_float32(self) -> LazyTensor:
        return replace(
            self, dtype=np.dtype(np.float32), read=lambda: self.read().astype(np.float32, copy=False)
        )


class Checkpoint(Mapping[str, np.ndarray]):
    """Each lookup reads one tensor from disk, in the dtype it was stored in. Nothing is kept in memory."""

    def __init__(
        self,
        path: Path,
        format: str,
        lazy: Mapping[str, LazyTensor],
        skipped: Mapping[str, str] | None = None,
        renamed: Mapping[str, str] | None = None,
    ) -> None:
        self.path = path  # for a TF bundle, its prefix
        self.format = format
        self.lazy = dict(lazy)
        self.shapes = {name: tensor.shape for name, tensor in lazy.items()}
        self.skipped = dict(skipped or {})  # stored entries that are not in the mapping, each with why
        self.renamed = dict(renamed or {})  # for each name that is not the stored one, that one

    @property
    def folders(self) -> tuple[Path, ...]:
        """Where its configuration and vocabulary may lie, nearest first."""
        own = (self.path,) if self.format == "orbax" else ()
        in_a_run = self.path.name.startswith("model.ckpt-")
        if own and not in_a_run:
            return own
        folder = self.path.parent
        return (*own, folder, folder.parent) if in_a_run and folder.name == "best" else (*own, folder)

    def only(self, names: Iterable[str]) -> Checkpoint:
        return self.holding({name: self.lazy[name] for name in names})

    def holding(self, lazy: Mapping[str, LazyTensor]) -> Checkpoint:
        """A checkpoint from the same place, with other tensors."""
        return Checkpoint(self.path, self.format, lazy, self.skipped, self.renamed)

    def __getitem__(self, name: str) -> np.ndarray:
        return plain(self.lazy[name].read())

    def __contains__(self, name: object) -> bool:
        return name in self.lazy

    def __iter__(self) -> Iterator[str]:
        return iter(self.lazy)

    def __len__(self) -> int:
        return len(self.lazy)

    def __repr__(self) -> str:
        return f"<{self.format} checkpoint of {len(self)} tensors at {self.path}>"


def is_numeric(dtype: np.dtype) -> bool:
    return dtype.kind in "biufc" or dtype == BFLOAT16


def plain(value: Any) -> np.ndarray:
    """`value` as a row-major array in native byte order, copied only if it is not one already."""
    array = np.asarray(value, order="C")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def without_bfloat16(value: Any) -> np.ndarray:
    """For the formats that lack bfloat16. Widening it to float32 is exact."""
    array = plain(value)
    return array.astype(np.float32) if array.dtype == BFLOAT16 else array


def raw_bytes(array: np.ndarray) -> np.ndarray:
    """A byte view of a row-major array. Unlike a memoryview, it also works for bfloat16."""
    return array.reshape(-1).view(np.uint8)


@contextlib.contextmanager
def reading(path: Path, what: str, *errors: type[Exception]) -> Iterator[None]:
    """Turn what a parser raises on a bad file into one line that names the file."""
    try:
        yield
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise UserError(f"cannot be read ({error.strerror or error})", error.filename or path) from error
    except errors as error:
        files.check_not_a_pointer(path)
        detail = str(error).partition("\n")[0][:160] or type(error).__name__
        raise UserError(
            f"is damaged, or is not {what} ({detail})", path, hint="copy it again from its source"
        ) from error

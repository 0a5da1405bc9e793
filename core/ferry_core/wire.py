"""Messages on the private pipes between ferry and its children. Never used for files.

The two sides may run different versions of Python and NumPy, whose pickles of arrays and paths do not
load in each other, so those travel as plain values.
"""

from __future__ import annotations

import io
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Sequence

import numpy as np


@dataclass(frozen=True)
class Named:
    """Stands for `"module:attribute"`, which only the receiver can import."""

    name: str


@dataclass(frozen=True)
class Kept:
    """Stands for an object that lives in the child."""

    number: int


@dataclass(frozen=True)
class Emitter:
    """Stands for an `Emit` that sends events back to the parent."""


@dataclass(frozen=True)
class Parent:
    """Stands for an object in the parent, whose methods the child calls."""


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, (np.ndarray, np.generic)):
            return (
                value.dtype.str,
                value.shape,
                value.ravel().tolist() if value.dtype == object else value.tobytes(),
            )
        return str(value) if isinstance(value, Path) else None


class _Unpickler(pickle.Unpickler):
    only: Sequence[type] | None = None

    def find_class(self, module: str, name: str) -> Any:
        if self.only is not None and (module, name) not in [(x.__module__, x.__name__) for x in self.only]:
            raise pickle.UnpicklingError(f"a message may not name {module}.{name}")
        return super().find_class(module, name)

    def persistent_load(self, plain: Any) -> Any:
        if isinstance(plain, str):
            return Path(plain)
        dtype, shape, data = plain
        return (
            np.array(data, object) if isinstance(data, list) else np.frombuffer(data, dtype).copy()
        ).reshape(shape)


def send(pipe: IO[bytes], message: Any) -> None:
    buffer = io.BytesIO()
    _Pickler(buffer, protocol=4).dump(message)
    pipe.write(buffer.tell().to_bytes(8, "little"))
    pipe.write(buffer.getbuffer())
    pipe.flush()


def receive(pipe: IO[bytes], only: Sequence[type] | None = None) -> Any:
    """The next message. Raises EOFError once the other side is gone.

    One that has crossed a network may hold `only` the given classes, so that it cannot run code.
    """
    size = int.from_bytes(pipe.read(8), "little")
    data = pipe.read(size)
    if not size or len(data) < size:
        raise EOFError
    reader = _Unpickler(io.BytesIO(data))
    reader.only = only
    return reader.load()

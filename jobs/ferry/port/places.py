"""Where an operation of a port stands in its source."""

from __future__ import annotations

import os
import sysconfig
from collections.abc import Iterator
from typing import Any

import flax
import jax
import optax

import ferry
from ferry.port.tape import Op

_LIBRARIES = tuple(os.path.dirname(each.__file__ or "") + os.sep for each in (jax, flax, optax, ferry))
_INSTALLED = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
_CELLS = (os.path.join("nn", "recurrent.py"), os.path.join("linen", "recurrent.py"))


def _frames(op: Op) -> Iterator[Any]:
    """Innermost first. A jitted function is traced once, so the frames above it are those of its first caller."""
    for origin in reversed(op.origins):
        for frame in origin.traceback.frames if origin.traceback else ():
            if frame.function_name.startswith("trace_to_jaxpr"):
                break
            yield frame


def line_of(op: Op) -> tuple[str, int, str] | None:
    """The innermost line that is the user's. A port that is installed as a package counts too."""
    frames = [frame for frame in _frames(op) if not frame.file_name.startswith((*_LIBRARIES, "<frozen"))]
    frame = min(frames, key=lambda frame: frame.file_name.startswith(_INSTALLED), default=None)
    return frame and (frame.file_name, frame.line_num, frame.function_name)


def is_in_flax_cell(op: Op) -> bool:
    """Whether a recurrent cell of Flax's own, and no code of the user's, asked for it."""
    for frame in _frames(op):
        if not frame.file_name.startswith((*_LIBRARIES, *_INSTALLED)):
            return False
        if frame.file_name.endswith(_CELLS):
            return True
    return False

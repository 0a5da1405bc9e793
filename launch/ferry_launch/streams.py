"""Standard streams whose reader has gone: a closed pipe, a dropped terminal, a log on a full disk."""

from __future__ import annotations

import os
from typing import Any, TextIO


def discard(stream: TextIO) -> None:
    """Send what it still holds, and all that follows, nowhere."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


class Lossy:
    """A stream of messages, which are worth less than the work that they tell of: it never fails."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            discard(self._stream)

    def flush(self) -> None:
        """`write` has."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

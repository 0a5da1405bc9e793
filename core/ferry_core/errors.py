"""The two failures that end in a message. Any other exception is a bug and keeps its traceback."""

from __future__ import annotations

import os
from typing import Iterable

COPY_OF_BUCKETS = "gs@"  # in the path of a local copy, this folder stands for `gs://`
STREAMED = "streamed"  # the folder above it, for files that arrive only when they are opened


def as_given(path: str | os.PathLike[str]) -> str:
    """What the user calls a path, or a comma list of them. The copy of a `gs://` input carries its name."""
    parts = (part.partition(f"/{COPY_OF_BUCKETS}/") for part in str(path).split(","))
    return ",".join(f"gs://{key}" if is_copy else local for local, is_copy, key in parts)


def some(names: Iterable[str], limit: int = 4) -> str:
    """The first few of `names`, for a message."""
    names = list(names)
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


class UserError(Exception):
    """Bad usage or bad input: where it is, what is wrong, and a hint at the way out. Exit status 2."""

    def __init__(
        self,
        cause: str,
        path: str | os.PathLike[str] | None = None,
        line: int | None = None,
        hint: str | None = None,
    ) -> None:
        self.cause = cause
        self.path = None if path is None else as_given(path)
        self.line = line
        self.hint = hint
        super().__init__(cause, self.path, line, self.hint)

    def __str__(self) -> str:
        place = "" if self.path is None else self.path + (f", line {self.line}: " if self.line else ": ")
        return place + self.cause + (f"; {self.hint}" if self.hint else "")


class JobFailed(Exception):
    """The input was sound and the work still failed: a diverged run, a full disk. Exit status 1."""

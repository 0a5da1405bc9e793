"""A trace, and its file: a zip of `trace.json` and `values.f64`. docs/reference/parity.md has the format."""

from __future__ import annotations

import json
import math
import os
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ferry_core import files
from ferry_core.errors import UserError
from ferry_core.traces import KINDS, PHASES, Entry, Key, stored_size

FORMAT, VERSION = "ferry-trace", 1
HEADER, VALUES = "trace.json", "values.f64"
MAX_BYTES = {HEADER: 1 << 26, VALUES: 1 << 31}
MAX_NUMBERS = 1 << 48  # in one tensor


class Trace:
    """What one implementation computed. To check a port of your own, `add` its tensors to a new trace.

    `about` holds lines for the report, such as versions. A trace that is not `complete` is compared
    only on the tensors that it has.
    """

    def __init__(
        self,
        label: str,
        entries: Iterable[Entry] = (),
        *,
        about: Mapping[str, str] | None = None,
        complete: bool = False,
    ) -> None:
        self.label, self.about, self.complete = label, dict(about or {}), complete
        self.entries = {entry.key: entry for entry in entries}

    def add(self, kind: str, name: str, tensor: Any, *, step: int = 1, free: bool = False) -> None:
        """Record a tensor, in TF1's shape and under its TF1 name, of a pinned step or a `free` one."""
        key = _key(kind, name, step, free)
        if key in self.entries:
            raise UserError(f"{self.label} already holds {describe(key)}")
        self.entries[key] = Entry.of(key, tensor)

    def get(self, kind: str, name: str, *, step: int = 1, free: bool = False) -> np.ndarray:
        """An input, or any tensor small enough to have been kept whole."""
        key = _key(kind, name, step, free)
        if key not in self.entries:
            raise UserError(f"{self.label} does not hold {describe(key)}")
        entry = self.entries[key]
        if entry.values.size != math.prod(entry.shape):
            raise UserError(f"{self.label} holds only a fold of {describe(key)}")
        return entry.values.reshape(entry.shape).astype(np.int32 if kind == "input" else np.float64)

    def losses(self) -> dict[int, float]:
        """Of the free run, by step."""
        keys = sorted(key for key in self.entries if (key.phase, key.kind) == ("free", "loss"))
        return {key.step: float(self.entries[key].values.mean()) for key in keys}

    def save(self, path: str | os.PathLike[str]) -> None:
        tensors = [
            # JSON has no infinity, so the noise of a diverged run is stored as unmeasured.
            {**key._asdict(), "shape": entry.shape, "noise": finite(entry.noise)}
            for key, entry in self.entries.items()
        ]
        facts = {"label": self.label, "about": self.about, "complete": self.complete}
        header = {"format": FORMAT, "version": VERSION, **facts, "tensors": tensors}
        with (
            files.replacing(Path(path)) as scratch,
            zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED) as out,
        ):
            out.writestr(HEADER, json.dumps(header))
            out.writestr(VALUES, b"".join(e.values.astype("<f8").tobytes() for e in self.entries.values()))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Trace:
        files.check_not_a_pointer(path)
        try:
            with zipfile.ZipFile(path) as archive:
                header = json.loads(_member(archive, HEADER))
                if header["format"] != FORMAT:
                    raise ValueError("another format")
                if header["version"] > VERSION:
                    raise UserError("a newer ferry wrote this trace", path, hint="upgrade ferry")
                entries = _entries(header["tensors"], np.frombuffer(_member(archive, VALUES), "<f8"))
                about = {name: str(text) for name, text in header.get("about", {}).items()}
                return cls(
                    str(header["label"]), entries, about=about, complete=header.get("complete") is True
                )
        except OSError as error:
            raise UserError(f"cannot be read ({error.strerror or error})", path) from None
        except _DAMAGE as error:
            raise UserError(
                f"is not a whole trace ({error})", path, hint="see `ferry parity record`"
            ) from None


_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError),  # the last for encryption or deep nesting
    *(ValueError, LookupError, TypeError, AttributeError, OverflowError),
)


def describe(key: Key) -> str:
    """For example `gradient model/wte in pinned step 1`."""
    kind = "side effect" if key.kind == "count" else key.kind
    what = key.name if kind in ("loss", "rate", "logits") else f"{kind} {key.name}"
    if key.phase == "call":
        return f"{what} in call {key.step}"
    return f"starting {what}" if key.phase == "start" else f"{what} in {key.phase} step {key.step}"


def finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None


def _key(kind: str, name: str, step: int, free: bool) -> Key:
    if kind not in KINDS:
        raise UserError(f"a tensor's kind is one of {', '.join(KINDS)}, not {kind!r}")
    return (
        Key("start", 0, kind, name)
        if kind == "weight"
        else Key("free" if free else "pinned", step, kind, name)
    )


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    if archive.getinfo(name).file_size > MAX_BYTES[name]:
        raise ValueError(f"{name} is over the limit of {MAX_BYTES[name]:,} bytes")
    return archive.read(name)


def _entries(tensors: Iterable[Mapping[str, Any]], values: np.ndarray) -> list[Entry]:
    entries, used = [], 0
    for tensor in tensors:
        key = Key(tensor["phase"], int(tensor["step"]), tensor["kind"], str(tensor["name"]))
        shape = tuple(int(size) for size in tensor["shape"])
        noise = None if tensor.get("noise") is None else float(tensor["noise"])
        is_sized = all(size > 0 for size in shape) and math.prod(shape) <= MAX_NUMBERS
        if not (key.phase in PHASES and key.kind in KINDS and is_sized and 0 <= (noise or 0) < math.inf):
            raise ValueError(f"a bad entry for {key.name}")
        count = stored_size(key.kind, math.prod(shape))
        entries.append(Entry(key, shape, values[used : used + count], noise))
        used += count
    if used != values.size:
        raise ValueError(f"{values.size:,} values, where its tensors need {used:,}")
    return entries

"""How each of a port's parameters is made from the graph's variables, and the file that says so."""

from __future__ import annotations

import difflib
import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ferry_core import files, textfiles
from ferry_core.errors import UserError

FORMAT, VERSION, FILE = "ferry-weight-map", 1, "weights.json"

Shape = tuple[int, ...]
Shapes = Mapping[str, Shape]
Span = tuple[int, int]

_PIECE = re.compile(
    r"(?P<name>[^\s\[]+)(\[(?P<spans>[-\d:, ]+)\])?( *\+ *(?P<offset>-?\d+\.?\d*(e[-+]?\d+)?))?"
)


@dataclass(frozen=True)
class Piece:
    variable: str
    spans: tuple[Span, ...]  # on each of its axes
    offset: float = 0.0  # a constant of the graph that the port keeps in the weight, as LSTM cells do

    @classmethod
    def whole(cls, variable: str, shape: Shape) -> Piece:
        return cls(variable, tuple((0, size) for size in shape))

    @property
    def shape(self) -> Shape:
        return tuple(stop - start for start, stop in self.spans)

    def cut(self, axis: int, start: int, stop: int) -> Piece:
        spans = list(self.spans)
        spans[axis] = start, stop
        return replace(self, spans=tuple(spans))

    def overlaps(self, other: Piece) -> bool:
        pairs = zip(self.spans, other.spans, strict=False)
        return self.variable == other.variable and all(a < d and c < b for (a, b), (c, d) in pairs)

    def text(self, shapes: Shapes) -> str:
        pairs = zip(self.spans, shapes[self.variable], strict=True)
        spans = [":" if span == (0, size) else f"{span[0]}:{span[1]}" for span, size in pairs]
        part = f"[{', '.join(spans)}]" if set(spans) - {":"} else ""
        return self.variable + part + f" + {self.offset:g}" * bool(self.offset)


@dataclass(frozen=True)
class Source:
    """The pieces are joined on their last axis, reshaped, transposed, and then given the parameter's shape."""

    pieces: tuple[Piece, ...]
    reshape: Shape | None = None
    transpose: Shape | None = None

    @property
    def variables(self) -> list[str]:
        return list(dict.fromkeys(piece.variable for piece in self.pieces))

    @property
    def joined_shape(self) -> Shape:
        first = self.pieces[0].shape
        return first and (*first[:-1], sum(piece.shape[-1] for piece in self.pieces))

    def make(self, variables: Mapping[str, Any], shape: Shape, offsets: bool = True) -> np.ndarray:
        """Without `offsets` it also lays out gradients, updates and slots."""
        parts = []
        for piece in self.pieces:
            part = np.asarray(variables[piece.variable])[tuple(slice(*span) for span in piece.spans)]
            parts.append(part + part.dtype.type(piece.offset) if offsets and piece.offset else part)
        array = np.concatenate(parts, -1) if len(parts) > 1 else np.asarray(parts[0])
        array = array.reshape(self.reshape or array.shape)
        return (array.transpose(self.transpose) if self.transpose else array).reshape(shape)

    def name(self, shapes: Shapes) -> str:
        return " | ".join(piece.text(shapes) for piece in self.pieces)

    def text(self, shapes: Shapes, shape: Shape) -> str:
        steps = [self.name(shapes)]
        steps += [f"reshaped to {list(self.reshape)}"] if self.reshape else []
        if self.transpose:
            steps.append("transposed" + f" by {list(self.transpose)}" * (len(self.transpose) > 2))
        elif self.joined_shape != shape:
            steps.append("reshaped")
        return ", ".join(steps)


Sources = dict[str, Source | None]  # by parameter. One that has None keeps its own value.


def unused(sources: Sources, variables: Shapes, among: Iterable[str]) -> dict[str, int]:
    """How many numbers of each variable go into no parameter, if any do not."""
    left = {name: math.prod(variables[name]) for name in among}
    for piece in {piece for source in sources.values() if source for piece in source.pieces}:
        if piece.variable in left:
            left[piece.variable] -= math.prod(piece.shape)
    return {name: count for name, count in left.items() if count > 0}


def write(path: Path, sources: Sources, variables: Shapes, left_over: Iterable[str]) -> None:
    """One line for each parameter, so that it is easy to edit."""

    def entry(source: Source | None) -> Any:
        if source is None:
            return None
        pieces = [piece.text(variables) for piece in source.pieces]
        layout = {key: value for key in ("reshape", "transpose") if (value := getattr(source, key))}
        return {"from": pieces, **layout} if layout or len(pieces) > 1 else pieces[0]

    lines = ",\n".join(f"    {json.dumps(name)}: {json.dumps(entry(each))}" for name, each in sources.items())
    head = f'  "format": "{FORMAT}",\n  "version": {VERSION},\n  "unused": {json.dumps(list(left_over))}'
    files.write_text(path, f'{{\n{head},\n  "parameters": {{\n{lines}\n  }}\n}}\n')


def read(path: Path, parameters: Shapes, variables: Shapes) -> Sources:
    stored = textfiles.read_json(path)
    version, entries = stored.get("version"), stored.get("parameters")
    if stored.get("format") != FORMAT or not isinstance(version, int) or not isinstance(entries, dict):
        raise UserError("is not a weight map", path, hint=f"start from the {FILE} in a report's folder")
    if version > VERSION:
        raise UserError("a newer ferry wrote this weight map", path, hint="upgrade ferry")
    sources: Sources = {}
    for name, entry in entries.items():
        try:
            _check_known(name, parameters, "the port has no parameter")
            sources[name] = None if entry is None else _source(entry, parameters[name], variables)
        except (ValueError, TypeError) as error:
            raise UserError(f"in the entry for {name}: {error}", path) from None
    return sources


def _check_known(name: str, known: Shapes, lack: str) -> None:
    if name not in known:
        near = difflib.get_close_matches(name, known, 1)
        raise ValueError(f"{lack} {name}" + "".join(f"; did you mean {each}?" for each in near))


def _source(entry: Any, shape: Shape, variables: Shapes) -> Source:
    entry = entry if isinstance(entry, dict) else {"from": entry}
    if not entry.get("from") or entry.keys() - {"from", "reshape", "transpose"}:
        raise ValueError('it takes "from", and may have "reshape" and "transpose"')
    texts = [entry["from"]] if isinstance(entry["from"], str) else entry["from"]
    source = Source(
        tuple(_piece(text, variables) for text in texts),
        *(tuple(entry[key]) if entry.get(key) else None for key in ("reshape", "transpose")),
    )
    if math.prod(source.joined_shape) != math.prod(shape):
        raise ValueError(f"{list(source.joined_shape)} cannot fill the parameter's {list(shape)}")
    source.make(
        {name: np.broadcast_to(np.int8(0), variables[name]) for name in source.variables}, shape, False
    )
    return source


def _piece(text: str, variables: Shapes) -> Piece:
    if not (match := _PIECE.fullmatch(text)):
        raise ValueError(f"{text!r} is not like name, name[:, 0:8] or name[0:8] + 1")
    _check_known(match["name"], variables, "the graph has no variable")
    shape = variables[match["name"]]
    piece = replace(Piece.whole(match["name"], shape), offset=float(match["offset"] or 0))
    for axis, span in enumerate(match["spans"].split(",") if match["spans"] else ()):
        if axis >= len(shape) or span.count(":") != 1:
            raise ValueError(f"{text!r} needs at most one start:stop for each axis of {list(shape)}")
        ends = (int(end) if end.strip() else None for end in span.split(":"))
        piece = piece.cut(axis, *slice(*ends).indices(shape[axis])[:2])
    return piece

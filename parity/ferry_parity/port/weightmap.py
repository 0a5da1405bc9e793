"""How each of a port's parameters is made from the graph's variables, the layouts that are possible, and the file."""

from __future__ import annotations

import difflib
import functools
import itertools
import json
import math
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
        return self.variable + part + (f" + {self.offset:g}" if self.offset else "")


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
            steps.append(f"transposed by {list(self.transpose)}" if len(self.transpose) > 2 else "transposed")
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


MAX_PARTS = 8  # into which a variable is split, or of which a parameter is joined
_MAX_AXES = 5

Layout = tuple[Shape | None, Shape | None]  # a source's reshape and transpose


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _refines(fine: Shape, coarse: Shape) -> bool:
    return set(itertools.accumulate(coarse, operator.mul)) <= set(itertools.accumulate(fine, operator.mul))


@functools.cache
def layouts(given: Shape, wanted: Shape) -> tuple[Layout, ...]:
    """A reshape may split axes or merge them, but not both. The plainest layout comes first."""
    have, want = squeezed(given), squeezed(wanted)
    if math.prod(have) != math.prod(want) or max(len(have), len(want)) > _MAX_AXES:
        return ((None, None),) if have == want else ()
    found: list[Layout] = []
    rank = max(len(have), len(want))
    for order in itertools.permutations(range(rank)):
        if len(want) >= len(have):
            before = tuple(want[axis] for axis in np.argsort(order))
            fits = _refines(before, have)
        else:
            before, fits = have, _refines(tuple(have[axis] for axis in order), want)
        if fits:
            is_plain = order == tuple(range(rank))
            found.append((None, None) if is_plain else (None if before == given else before, order))
    return tuple(found)


def arranged(pieces: Sequence[Piece], wanted: Shape) -> list[Source]:
    joined = Source(tuple(pieces)).joined_shape
    return [Source(tuple(pieces), *layout) for layout in layouts(joined, wanted)]


def parts(whole: Piece, wanted: Shape) -> Iterator[Piece]:
    """Blocks of `wanted`'s size: equal shares of the last axis, and the first or last rows of a matrix."""
    size, shape = math.prod(wanted), whole.shape
    if not shape or not 0 < size < math.prod(shape):
        return
    is_matrix = len(shape) > 1 and math.prod(shape[:-2]) == 1
    for count in range(1, MAX_PARTS + 1):
        width, rest = divmod(shape[-1], count)
        if rest or not width or size % width:
            continue
        rows, height = size // width, math.prod(shape[:-1])
        if rows == height:
            bands = [whole]
        elif is_matrix and 1 < rows < height:
            starts = range(0, height, rows) if height % rows == 0 and height <= MAX_PARTS * rows else ()
            bands = [whole.cut(-2, at, at + rows) for at in dict.fromkeys([0, *starts, height - rows])]
        else:
            bands = []
        for band, index in itertools.product(bands, range(count)):
            yield band.cut(-1, index * width, (index + 1) * width)


def merged(pieces: Sequence[Piece]) -> tuple[Piece, ...]:
    """The same columns, with neighbours as one piece."""
    result = [pieces[0]]
    for piece in pieces[1:]:
        last = result[-1]
        if last.cut(-1, last.spans[-1][1], piece.spans[-1][1]) == piece:
            result[-1] = last.cut(-1, last.spans[-1][0], piece.spans[-1][1])
        else:
            result.append(piece)
    return tuple(result)

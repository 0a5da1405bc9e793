"""The ways in which the graph's variables could fill a parameter of a given shape."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence

import numpy as np

from ferry.port.weightmap import Piece, Shape, Source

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
        return ((None, None),) * (have == want)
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

"""Sizes that may change from batch to batch, and their arithmetic."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

FIXED_ROWS = "rows"  # the `Size` of a batch, in a graph that was built for one number of rows

SIZE_OPS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "maximum": max,
    "minimum": min,
}


class Size(int):
    """A size that may change from batch to batch. Its value is only an example.

    It is an axis of an input, which `op` names, or else arithmetic on other sizes.
    """

    op: str
    args: tuple[int, ...]

    def __new__(cls, value: int, op: str, *args: int) -> Size:
        size = super().__new__(cls, value)
        size.op, size.args = op, args
        return size

    def __repr__(self) -> str:
        return f"{self.op}{list(self.args) or ''}"


def combine(op: str, left: int, right: int) -> int:
    value = SIZE_OPS[op](int(left), int(right))
    if not isinstance(left, Size) and not isinstance(right, Size):
        return value
    if op == "mul":
        return product([left, right])
    symbols = [[x for x in factors([side]) if isinstance(x, Size)] for side in (left, right)]
    numbers = [math.prod(x for x in factors([side]) if not isinstance(x, Size)) for side in (left, right)]
    if op in ("add", "sub", "floordiv") and same(*symbols):  # multiples of one size
        count = SIZE_OPS[op](*numbers)
        return count if op == "floordiv" or not count else product([count, *symbols[0]])
    if op == "floordiv" and not symbols[1] and numbers[0] % numbers[1] == 0 and right != 1:
        return product([numbers[0] // numbers[1], *symbols[0]])
    is_neutral = not isinstance(right, Size) and (op, right) in (("add", 0), ("sub", 0), ("floordiv", 1))
    return left if is_neutral else Size(value, op, left, right)


def factors(sizes: Iterable[int]) -> list[int]:
    """The factors of these sizes in order, with neighbouring constants multiplied."""
    found: list[int] = []
    for size in sizes:
        for part in size.args if isinstance(size, Size) and size.op == "mul" else (size,):
            if isinstance(part, Size) or not found or isinstance(found[-1], Size):
                found.append(part)
            else:
                found[-1] *= part
    return [part for part in found if not is_one(part)]


def product(sizes: Iterable[int]) -> int:
    parts = factors(sizes)
    return Size(math.prod(parts), "mul", *parts) if len(parts) > 1 else parts[0] if parts else 1


def is_one(size: int) -> bool:
    return size == 1 and not isinstance(size, Size)


def same(left: Any, right: Any) -> bool:
    """For sizes and shapes: whether they are equal in every batch."""
    return repr(left) == repr(right)

"""A graph's arithmetic as NumPy-like expressions, with no control edges, aliases or shape tensors."""

from __future__ import annotations

import ast
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ferry_graph.analysis.model.sizes import (
    SIZE_OPS,
    Size,
    combine,
    factors,
    product,
    same,
)

FLOAT, INT, BOOL = np.dtype(np.float32), np.dtype(np.int32), np.dtype(bool)

Shape = tuple[int, ...]

_serials = itertools.count()


@dataclass(eq=False, repr=False)
class Term:
    """`sources` says what its value follows from: "input", "weight", "size", "random", a loop's name and so on."""

    op: str
    args: tuple[Term, ...]
    shape: Shape
    dtype: np.dtype
    attrs: Mapping[str, Any]
    sources: frozenset[str]
    name: str = ""  # of the graph's node
    position: int = -1  # of that node in the graph
    serial: int = field(default_factory=lambda: next(_serials))

    def __repr__(self) -> str:
        return f"<{self.op} {self.name} {list(self.shape)}>"

    def __getitem__(self, attribute: str) -> Any:
        return self.attrs[attribute]

    def __post_init__(self) -> None:
        self.position = max([self.position, *(arg.position for arg in self.args)])

    @property
    def order(self) -> tuple[int, int]:
        """A term comes after its arguments."""
        return self.position, self.serial

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def number(self) -> float | None:
        """The value of a constant that is one number."""
        return float(self["value"]) if self.op == "const" and not self.shape and not self.sources else None

    @property
    def is_activation(self) -> bool:
        return "weight" in self.sources and not self.sources.isdisjoint(("input", "random"))

    def behind(self, *ops: str) -> Term:
        """What is left when these ops are stripped."""
        term = self
        while term.op in ops:
            term = term.args[0]
        return term

    def with_args(self, *args: Term, shape: Shape | None = None) -> Term:
        return make(self.op, args, self.shape if shape is None else shape, self.dtype, **self.attrs)


def _sigmoid(x: Any) -> Any:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


_AS_IN_NUMPY = (
    "abs ceil cos exp expm1 floor log log1p sign sin sqrt square tan tanh maximum minimum mod where isfinite isnan "
    "equal not_equal less less_equal greater greater_equal logical_and logical_or logical_not round clip "
    "isinf arcsin arccos arctan arctan2 sinh cosh arcsinh arctanh"
)
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "floordiv": np.floor_divide,
    "pow": np.power,
    "neg": np.negative,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf, otypes=[float]),
    "sigmoid": _sigmoid,
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "selu": lambda x: (
        1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(np.minimum(x, 0)))
    ),
    "softplus": lambda x: np.logaddexp(x, 0),
    "soft_sign": lambda x: x / (1 + abs(x)),
    "div_no_nan": lambda x, y: np.where(y == 0, 0, x / y),
    "cond": np.where,  # on the mode, so only one side is computed
    "cast": lambda x: x,
    "densify": lambda x: x,  # the rows of a sparse gradient, summed into their table's shape
}
REDUCTIONS = ("sum", "mean", "max", "min", "prod", "any", "all")
# These treat each row alone.
ALONG_ROWS = (
    "softmax",
    "log_softmax",
    "cross_entropy",
    "sparse_cross_entropy",
    "one_hot",
    "stop_gradient",
    "dropout",
)

_OTHERS: dict[str, Callable[..., Any]] = {
    "const": lambda term: term["value"],
    "train": lambda term: True,
    "stop_gradient": lambda term, x: x,
    "reshape": lambda term, x: x.reshape(term.shape) if x.size == math.prod(term.shape) else x,
    "transpose": lambda term, x: x.transpose(term["axes"]),
    "broadcast": lambda term, x: np.broadcast_to(x, term.shape),
    "tile": lambda term, x: np.tile(x, term["reps"]),
    "index": lambda term, x: x[term["key"]],
    "take": lambda term, x, at: np.take(x, at.astype(int), term["axis"]),
    "concat": lambda term, *parts: np.concatenate(parts, term["axis"]),
    "stack": lambda term, *parts: np.stack(parts, term["axis"]),
    "arange": lambda term: np.arange(*term["range"]),
    "triangle": lambda term, x: np.tril(x) if term["lower"] else np.triu(x),
    "l2_loss": lambda term, x: np.square(x).sum() / 2,
}


def make(op: str, args: Sequence[Term], shape: Iterable[int], dtype: np.dtype, /, **attrs: Any) -> Term:
    """A single number that follows from constants and sizes is computed at once."""
    shape = tuple(size if isinstance(size, Size) else int(size) for size in shape)
    sources = frozenset().union(*(arg.sources for arg in args))
    if op in ("arange", "broadcast") and any(isinstance(size, Size) for size in shape):
        sources |= {"size", "example"}
    if "size" in sources and dtype.kind not in "iu":
        sources |= {"example"}  # it can be evaluated, but only for the example's sizes
    if op == "scan":
        sources -= {attrs["loop"]}
    term = Term(op, tuple(args), shape, dtype, attrs, sources)
    if args and not shape and (value := static(term)) is not None:
        return const(value, dtype)
    return term


def leaf(op: str, source: str, shape: Shape, dtype: np.dtype, /, *args: Term, **attrs: Any) -> Term:
    sources = frozenset({source}).union(*(arg.sources for arg in args))
    return Term(op, args, shape, dtype, attrs, sources)


def const(value: Any, dtype: np.dtype = FLOAT) -> Term:
    """Whole numbers may be sizes."""
    array = np.array(value, object if dtype.kind in "iu" else dtype)
    has_sizes = any(isinstance(each, Size) for each in array.flat) if array.dtype == object else False
    array = array if has_sizes else array.astype(dtype)
    return Term("const", (), array.shape, dtype, {"value": array}, frozenset({"size"} if has_sizes else ()))


def elementwise(op: str, *given: Term | float, dtype: np.dtype | None = None) -> Term:
    like = next(arg for arg in reversed(given) if isinstance(arg, Term))
    args = [arg if isinstance(arg, Term) else const(arg, like.dtype) for arg in given]
    return make(op, args, broadcast_shapes(arg.shape for arg in args), dtype or like.dtype)


def formula(text: str, /, **given: Term) -> Term:
    """One of ferry's own expressions, in Python's arithmetic and the functions of `ELEMENTWISE`."""

    def build(node: Any) -> Term:
        if isinstance(node, ast.BinOp):
            op = type(node.op).__name__.lower().replace("mult", "mul")
            return elementwise(op, build(node.left), build(node.right))
        if isinstance(node, ast.Call):
            return elementwise(node.func.id, *map(build, node.args))  # type: ignore[attr-defined]
        return given[node.id] if isinstance(node, ast.Name) else const(node.value)

    return build(ast.parse(text, mode="eval").body)


def broadcast_shapes(shapes: Iterable[Shape]) -> Shape:
    columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(max(sizes, key=lambda x: (x != 1, isinstance(x, Size))) for sizes in columns)[::-1]


def reshape(x: Term, shape: Sequence[int]) -> Term:
    """Where a graph has the batch's size as a constant, the new shape is given it as a `Size`."""
    known = math.prod(size for size in shape if size != -1)
    wanted = [math.prod(x.shape) // max(known, 1) if size == -1 else size for size in shape]
    parts, found = factors(x.shape), []
    for at, size in enumerate(wanted):
        taken: list[int] = []
        # A batch of one row goes to the first axis that could hold it.
        while parts and (math.prod(taken) < size or (parts[0] == 1 and not at and not taken)):
            room, part = size // math.prod(taken), parts.pop(0)
            if part > room and not isinstance(part, Size) and room and part % room == 0:
                parts.insert(0, part // room)
                part = room
            taken.append(part)
        if math.prod(taken) != size:
            rest = combine("floordiv", product(x.shape), product(each for each in shape if each != -1))
            found = [rest if each == -1 else each for each in shape]
            break
        found.append(product(taken))
    source = x.behind("reshape")
    return source if same(tuple(found), source.shape) else make("reshape", [source], found, x.dtype)


def transpose(x: Term, axes: Sequence[int]) -> Term:
    axes = [int(axis) % x.rank for axis in axes]
    if x.op == "transpose":
        x, axes = x.args[0], [x["axes"][axis] for axis in axes]
    if axes == sorted(axes):
        return x
    return make("transpose", [x], [x.shape[axis] for axis in axes], x.dtype, axes=tuple(axes))


def swapped(x: Term) -> Term:
    """With its last two axes exchanged."""
    return transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def broadcast(x: Term, shape: Shape) -> Term:
    return x if same(x.shape, shape) else make("broadcast", [x.behind("broadcast")], shape, x.dtype)


def matmul(left: Term, right: Term) -> Term:
    batch = broadcast_shapes([left.shape[:-2], right.shape[:-2]])
    return make("matmul", [left, right], (*batch, left.shape[-2], right.shape[-1]), left.dtype)


def axis_of(axis: int, rank: int) -> int:
    """The last axis is always -1, and the others count from the front."""
    return -1 if int(axis) % rank == rank - 1 else int(axis) % rank


def reduce(op: str, x: Term, axes: Iterable[int], keepdims: bool = False) -> Term:
    chosen = sorted({int(axis) % x.rank for axis in axes})
    if not chosen:
        return x
    shape = [1 if at in chosen else size for at, size in enumerate(x.shape) if keepdims or at not in chosen]
    return make(op, [x], shape, x.dtype, axes=tuple(axis_of(at, x.rank) for at in chosen), keepdims=keepdims)


def index(x: Term, key: Sequence[Any]) -> Term:
    """`key` has a whole number or a slice for each of the leading axes, and None for a new one."""
    sizes, shape, kept = list(x.shape), [], []
    for part in key:
        size = 1 if part is None else sizes.pop(0)
        if isinstance(part, slice):
            stop = None if part.step is None and same(part.stop, size) else part.stop
            part = slice(part.start if part.step else part.start or None, stop, part.step)
            shape.append(_length(part, size))
        elif part is None:
            shape.append(1)
        kept.append(part)
    while kept and kept[-1] == slice(None):
        kept.pop()
    return make("index", [x], (*shape, *sizes), x.dtype, key=tuple(kept)) if kept else x


def _length(part: slice, size: int) -> int:
    count = len(range(*part.indices(size)))
    if not any(isinstance(each, Size) for each in (size, part.start, part.stop)):
        return count
    start, stop = (part.start or 0), (size if part.stop is None else part.stop)
    if part.step == -1 and part.start is None and part.stop is None:
        return size
    if start < 0 and part.stop is None:
        return count
    start, stop = (combine("sub", size, -each) if each < 0 else each for each in (start, stop))
    length = combine("sub", stop, start)
    return (
        combine("floordiv", combine("add", length, abs(part.step) - 1), abs(part.step))
        if part.step
        else length
    )


def item(whole: Term, at: int) -> Term:
    """One result of a term that has several. Its `results` holds their shapes and dtypes."""
    return make("item", [whole], *whole["results"][at], at=at)


def walk(roots: Iterable[Term], stop: Callable[[Term], bool] = lambda term: False) -> list[Term]:
    """These terms and all that they need, in order."""
    seen, todo = set(), list(roots)
    while todo:
        if (term := todo.pop()) not in seen:
            seen.add(term)
            todo += () if stop(term) else term.args
    return sorted(seen, key=lambda term: term.order)


def users(terms: Iterable[Term]) -> dict[Term, list[Term]]:
    found: dict[Term, list[Term]] = {}
    for term in terms:
        found.setdefault(term, [])
        for arg in term.args:
            found.setdefault(arg, []).append(term)
    return found


def evaluate(root: Term, given: Mapping[Term, Any]) -> np.ndarray:
    """In NumPy. Raises LookupError at a term that is neither `given` nor plain arithmetic."""
    values = {term: np.asarray(value) for term, value in given.items()}
    with np.errstate(all="ignore"):
        for term in walk([root], given.__contains__):
            if term not in values:
                values[term] = np.asarray(_apply(term, [values[arg] for arg in term.args]))
    return values[root]


def _apply(term: Term, args: list[np.ndarray]) -> Any:
    if term.op in _OTHERS:
        result = _OTHERS[term.op](term, *args)
        return np.array(result, object) if isinstance(result, Size) else result
    if any(arg.dtype == object for arg in args) and term.dtype.kind in "iu":
        op = {"prod": "mul", "sum": "add"}.get(term.op, term.op)
        if op == "cast":
            return args[0]
        if op not in SIZE_OPS:
            raise LookupError(op)
        function = np.frompyfunc(functools.partial(combine, op), 2, 1)
        return np.array(
            function.reduce(args[0], term["axes"][0]) if op != term.op else function(*args), object
        )
    args = [arg.astype(np.int64) if arg.dtype == object else arg for arg in args]
    if term.op in REDUCTIONS:
        return getattr(np, term.op)(args[0], term["axes"], keepdims=term["keepdims"])
    if term.op == "cast" and not (args[0].dtype.kind == term.dtype.kind == "f"):
        return args[0].astype(term.dtype)
    return ELEMENTWISE[term.op](*args)


def static(term: Term) -> np.ndarray | None:
    """The value, if it follows from constants and sizes alone. Sizes are kept, in an array of objects."""
    if not term.sources <= {"size"}:
        return None
    try:
        return evaluate(term, {})
    except LookupError:
        return None


def common_scopes(names: Iterable[str]) -> list[str]:
    """The scopes that all these nodes or variables are in."""
    columns = zip(*(name.split("/")[:-1] for name in names), strict=False)
    return [column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns)]

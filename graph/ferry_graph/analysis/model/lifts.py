"""Each of TensorFlow's ops as terms. An op without a function here is kept by name, and `eject` refuses it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ferry_graph.analysis.model import terms
from ferry_graph.analysis.model.sizes import (
    Size,
    combine,
    factors,
    is_one,
    product,
)
from ferry_graph.analysis.model.terms import BOOL, INT, Term, axis_of, const, elementwise, make, reshape
from ferry_graph.graph import Node

Lift = Callable[..., Term | Sequence[Term]]
LIFTS: dict[str, Lift] = {}


class NotLifted(Exception):
    """This use of the op has no term. The message says why, and a term may follow it: the size that is not known."""


def lifts(*ops: str) -> Callable[[Lift], Lift]:
    def register(function: Lift) -> Lift:
        LIFTS.update(dict.fromkeys(ops, function))
        return function

    return register


def ints(term: Term) -> list[Any]:
    if (value := terms.static(term)) is None:
        raise NotLifted("a size or an axis depends on the data", term)
    return value.ravel().tolist()


def call(function: str, args: Sequence[Term], shape: Sequence[int], *literals: Any, **keywords: Any) -> Term:
    """A function of JAX or of the project's helpers, that no rule looks into."""
    return make("call", args, shape, args[0].dtype, function=function, literals=literals, keywords=keywords)


def _pairs(text: str) -> list[tuple[str, str]]:
    return [(op, name or op.lower()) for op, _, name in (word.partition(":") for word in text.split())]


_ARITHMETIC = (
    "Add AddV2:add Sub Mul RealDiv:div FloorDiv FloorMod:mod Pow Neg Maximum Minimum Abs Sign Floor Ceil Round "
    "Rint:round Exp Expm1 Log Log1p Sqrt Rsqrt Square Sin Cos Tan Tanh Erf Sigmoid Relu Elu Selu Softplus "
    "Softsign:soft_sign DivNoNan:div_no_nan ClipByValue:clip SelectV2:where Asin:arcsin Acos:arccos Atan:arctan "
    "Atan2:arctan2 Sinh Cosh Asinh:arcsinh Atanh:arctanh"
)
_TESTS = (
    "Equal NotEqual:not_equal Less LessEqual:less_equal Greater GreaterEqual:greater_equal LogicalAnd:logical_and "
    "LogicalOr:logical_or LogicalNot:logical_not IsFinite IsNan IsInf"
)


def _plain(name: str, dtype: np.dtype | None, node: Node, *args: Term) -> Term:
    return elementwise(name, *args, dtype=dtype)


def _reduction(name: str, node: Node, x: Term, axes: Term) -> Term:
    if "gradient" in x.sources and not x.shape:  # whose shape is not known
        return make(name, [x], (), x.dtype, axes=None, keepdims=False)
    return terms.reduce(name, x, ints(axes), node.attrs.get("keep_dims", False))


LIFTS |= {op: functools.partial(_plain, name, None) for op, name in _pairs(_ARITHMETIC)}
LIFTS |= {op: functools.partial(_plain, name, BOOL) for op, name in _pairs(_TESTS)}
LIFTS |= {name.title(): functools.partial(_reduction, name) for name in terms.REDUCTIONS}
_ONE_LINERS: dict[str, Any] = {
    "AddN": lambda node, *parts: functools.reduce(functools.partial(elementwise, "add"), parts),
    "Div": lambda node, x, y: elementwise("floordiv" if x.dtype.kind in "iu" else "div", x, y),
    "Reciprocal": lambda node, x: elementwise("div", 1.0, x),
    "SquaredDifference": lambda node, x, y: elementwise("square", elementwise("sub", x, y)),
    "Relu6": lambda node, x: elementwise("clip", x, 0.0, 6.0),
    "LeakyRelu": lambda node, x: elementwise(
        "where",
        elementwise("greater", x, 0.0, dtype=BOOL),
        x,
        elementwise("mul", node.attrs.get("alpha", 0.2), x),
    ),
    "StopGradient": lambda node, x: (
        make("stop_gradient", [x], x.shape, x.dtype) if "weight" in x.sources else x
    ),
    "L2Loss": lambda node, x: make("l2_loss", [x], (), x.dtype),
    "Erfc": lambda node, x: call("jax.lax.erfc", [x], x.shape),
    "Lgamma": lambda node, x: call("jax.lax.lgamma", [x], x.shape),
    "Xlogy": lambda node, x, y: call("jax.scipy.special.xlogy", [x, y], elementwise("mul", x, y).shape),
    "MatrixDiagPart": lambda node, x: call("jnp.linalg.diagonal", [x], x.shape[:-1]),
    "DiagPart": lambda node, x: call("jnp.diag", [x], x.shape[:1]),
    "Diag": lambda node, x: call("jnp.diag", [x], x.shape * 2),
    "MatrixDiag": lambda node, x: elementwise(
        "mul", reshape(x, (*x.shape, 1)), _identity(x.shape[-1], x.dtype)
    ),
    "LinSpace": lambda node, start, stop, count: call(
        "jnp.linspace", [start, stop], ints(count), *ints(count)
    ),
    "Softmax": lambda node, x: make("softmax", [x], x.shape, x.dtype),
    "LogSoftmax": lambda node, x: make("log_softmax", [x], x.shape, x.dtype),
    "CrossReplicaSum": lambda node, x, groups: terms.leaf("shard_sum", "shards", x.shape, x.dtype, x),
    "Shape": lambda node, x: const(x.shape, INT),
    "ShapeN": lambda node, *xs: [const(x.shape, INT) for x in xs],
    "Size": lambda node, x: const(product(x.shape), INT),
    "Rank": lambda node, x: const(x.rank, INT),
    "Reshape": lambda node, x, shape: (
        x if "gradient" in x.sources and not x.shape else reshape(x, ints(shape))
    ),
    "Transpose": lambda node, x, axes: terms.transpose(x, ints(axes)),
    "Fill": lambda node, shape, x: terms.broadcast(x, tuple(ints(shape))),
    "BroadcastTo": lambda node, x, shape: terms.broadcast(x, tuple(ints(shape))),
    "ZerosLike": lambda node, x: terms.broadcast(const(0, x.dtype), x.shape),
    "OnesLike": lambda node, x: terms.broadcast(const(1, x.dtype), x.shape),
    "Unpack": lambda node, x: [
        terms.index(x, [*[slice(None)] * (node.attrs.get("axis", 0) % x.rank), at])
        for at in range(node.attrs["num"])
    ],
}
LIFTS |= _ONE_LINERS


def _identity(size: int, dtype: np.dtype) -> Term:
    return make("one_hot", [make("arange", [], [size], INT, range=(0, size, 1))], (size, size), dtype)


@lifts("Const")
def _const(node: Node) -> Term:
    value = node.attrs["value"]
    if value.dtype.kind == "O":
        raise NotLifted("it is text")
    if value.size > 1 and value.dtype.kind != "i" and (value == value.flat[0]).all():
        return terms.broadcast(const(value.flat[0], value.dtype), value.shape)
    return Term("const", (), value.shape, value.dtype, {"value": value}, frozenset())


@lifts("Cast")
def _cast(node: Node, x: Term) -> Term:
    dtype = node.attrs["DstT"]
    is_same = dtype == x.dtype or {dtype.name, x.dtype.name} <= {"int32", "int64"}
    return x if is_same else make("cast", [x], x.shape, dtype)


@lifts("Select")
def _select(node: Node, test: Term, yes: Term, no: Term) -> Term:
    """A vector chooses whole rows."""
    if test.rank == 1 < yes.rank:
        test = reshape(test, (*test.shape, *[1] * (yes.rank - 1)))
    return elementwise("where", test, yes, no)


@lifts("ExpandDims")
def _expand_dims(node: Node, x: Term, axis: Term) -> Term:
    at = ints(axis)[0] % (x.rank + 1)
    return make("reshape", [x.behind("reshape")], (*x.shape[:at], 1, *x.shape[at:]), x.dtype)


@lifts("Squeeze")
def _squeeze(node: Node, x: Term) -> Term:
    axes = [at % x.rank for at in node.attrs.get("squeeze_dims", ())]
    return reshape(x, [n for at, n in enumerate(x.shape) if not (at in axes if axes else is_one(n))])


@lifts("Range")
def _range(node: Node, start: Term, stop: Term, step: Term) -> Term:
    (first,), (last,), (stride,) = ints(start), ints(stop), ints(step)
    count = (
        combine("sub", last, first)
        if stride == 1 and start.dtype.kind == "i"
        else len(np.arange(first, last, stride))
    )
    return make("arange", [], [count], start.dtype, range=(first, last, stride))


@lifts("Tile")
def _tile(node: Node, x: Term, multiples: Term) -> Term:
    reps = tuple(ints(multiples))
    shape = tuple(product(pair) for pair in zip(reps, x.shape, strict=True))
    if all(is_one(count) or is_one(size) for count, size in zip(reps, x.shape, strict=True)):
        return terms.broadcast(x, shape)
    return make("tile", [x], shape, x.dtype, reps=reps)


def _lined_up(parts: Sequence[Term], but: int | None) -> tuple[list[Term], list[int]]:
    """A filled tensor, such as a first state of zeros, takes the batch's size from its neighbours."""
    shape = list(terms.broadcast_shapes(part.shape for part in parts))
    return [
        terms.broadcast(
            part.args[0], tuple(part.shape[at] if at == but else size for at, size in enumerate(shape))
        )
        if part.op == "broadcast"
        else part
        for part in parts
    ], shape


@lifts("ConcatV2")
def _concat(node: Node, *args: Term) -> Term:
    axis = ints(args[-1])[0] % args[0].rank
    parts, shape = _lined_up([part for part in args[:-1] if part.shape[axis]] or args[:1], axis)
    shape[axis] = functools.reduce(functools.partial(combine, "add"), (part.shape[axis] for part in parts))
    return (
        make("concat", parts, shape, parts[0].dtype, axis=axis_of(axis, len(shape)))
        if parts[1:]
        else parts[0]
    )


@lifts("Pack")
def _stack(node: Node, *args: Term) -> Term:
    parts, shape = _lined_up(args, None)
    axis = node.attrs.get("axis", 0) % (len(shape) + 1)
    shape.insert(axis, len(parts))
    return make("stack", parts, shape, parts[0].dtype, axis=axis_of(axis, len(shape)))


def _split(x: Term, axis: int, sizes: Sequence[int]) -> list[Term]:
    at, (first, *others) = axis % x.rank, factors(x.shape[:1]) or [1]
    if x.op == "concat" and x["axis"] % x.rank == at and [part.shape[at] for part in x.args] == list(sizes):
        return list(x.args)
    # Steps in time, that were flattened.
    if at == 0 and others and first == len(sizes) and len(set(sizes)) == 1:
        steps = reshape(x, (first, product(others), *x.shape[1:]))
        return [terms.index(steps, [step]) for step in range(first)]
    if all(size == 1 for size in sizes) or "input" not in x.sources:  # steps in time, or blocks of a kernel
        edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
        return [terms.index(x, [*[slice(None)] * at, slice(*span)]) for span in edges]
    results = tuple(((*x.shape[:at], size, *x.shape[at + 1 :]), x.dtype) for size in sizes)
    whole = make("split", [x], x.shape, x.dtype, axis=axis_of(at, x.rank), results=results)
    return [terms.item(whole, part) for part in range(len(sizes))]


@lifts("Split")
def _split_evenly(node: Node, axis: Term, x: Term) -> list[Term]:
    (at,), count = ints(axis), node.attrs["num_split"]
    return _split(x, at, [combine("floordiv", x.shape[at], count)] * count) if count > 1 else [x]


@lifts("SplitV")
def _split_by_sizes(node: Node, x: Term, sizes: Term, axis: Term) -> list[Term]:
    (at,), given = ints(axis), ints(sizes)
    return _split(x, at, [x.shape[at] - sum(given) - 1 if size == -1 else size for size in given])


@lifts("StridedSlice")
def _strided_slice(node: Node, x: Term, begin: Term, end: Term, strides: Term) -> Term:
    def has(mask: str, at: int) -> bool:
        return bool(node.attrs.get(f"{mask}_mask", 0) >> at & 1)

    spans = list(zip(ints(begin), ints(end), ints(strides), strict=True))
    named = sum(not has("new_axis", at) and not has("ellipsis", at) for at in range(len(spans)))
    key: list[Any] = []
    for at, (start, stop, step) in enumerate(spans):
        if has("ellipsis", at):
            key += [slice(None)] * (x.rank - named)
        elif has("new_axis", at) or has("shrink_axis", at):
            key.append(None if has("new_axis", at) else start)
        else:
            ends = None if has("begin", at) else start, None if has("end", at) else stop
            key.append(slice(*ends, None if step == 1 else step))
    return terms.index(x, key)


@lifts("Slice")
def _slice(node: Node, x: Term, begin: Term, size: Term) -> Term:
    spans = zip(ints(begin), ints(size), x.shape, strict=True)
    key = [
        slice(
            at,
            None
            if count == -1 or (count == whole and not isinstance(count, Size))
            else combine("add", count, at),
        )
        for at, count, whole in spans
    ]
    return terms.index(x, key)


@lifts("ReverseV2")
def _reverse(node: Node, x: Term, axes: Term) -> Term:
    chosen = [axis % x.rank for axis in ints(axes)]
    return terms.index(x, [slice(None, None, -1 if at in chosen else None) for at in range(x.rank)])


@lifts("ReverseSequence")
def _reverse_sequence(node: Node, x: Term, lengths: Term) -> Term:
    first = [node.attrs.get("batch_dim", 0), node.attrs["seq_dim"]]
    axes = [*first, *(axis for axis in range(x.rank) if axis not in first)]
    rows = terms.transpose(x, axes)
    return terms.transpose(
        make("reverse_sequences", [rows, lengths], rows.shape, x.dtype), np.argsort(axes).tolist()
    )


@lifts("Pad", "PadV2", "MirrorPad")
def _pad(node: Node, x: Term, paddings: Term, value: Term | None = None) -> Term:
    flat = ints(paddings)
    widths = tuple(zip(flat[::2], flat[1::2], strict=True))
    shape = [combine("add", size, combine("add", *pair)) for size, pair in zip(x.shape, widths, strict=True)]
    args = [x, value] if value and value.number != 0 else [x]
    return make("pad", args, shape, x.dtype, widths=widths, mode=node.attrs.get("mode", "constant").lower())


@lifts("Gather", "GatherV2", "ResourceGather")
def _gather(node: Node, x: Term, at: Term, axis: Term | None = None) -> Term:
    if "gradient" in at.sources:  # an optimizer reads the rows of a slot that a sparse gradient has
        return x
    along = ints(axis)[0] % x.rank if axis else 0
    if count := node.attrs.get("batch_dims", 0) % max(at.rank, 1):
        if along != count:
            raise NotLifted("its axis does not follow its batch_dims")
        rows = [make("arange", [], [size], INT, range=(0, size, 1)) for size in x.shape[:count]]
        rows = [reshape(each, (*each.shape, *[1] * (at.rank - 1 - k))) for k, each in enumerate(rows)]
        return make("pick", [x, *rows, at], (*at.shape, *x.shape[count + 1 :]), x.dtype)
    return make("take", [x, at], (*x.shape[:along], *at.shape, *x.shape[along + 1 :]), x.dtype, axis=along)


@lifts("GatherNd")
def _gather_nd(node: Node, x: Term, at: Term) -> Term:
    shape = (*at.shape[:-1], *x.shape[at.shape[-1] :])
    if at.op == "positions":
        flat = reshape(x, (product(x.shape[: at.shape[-1]]), *shape[1:]))
        return make("selected", [flat, at.args[0]], shape, x.dtype)
    return make("pick", [x, *columns(at)], shape, x.dtype)


def columns(at: Term) -> Sequence[Term]:
    if at.op == "stack" and at["axis"] == -1:
        return at.args
    return [terms.index(at, [*[slice(None)] * (at.rank - 1), k]) for k in range(at.shape[-1])]


@lifts("Where")
def _positions(node: Node, mask: Term) -> Term:
    """Their number depends on the data, so they can be written only where `selections` makes a mask of them."""
    flat = reshape(mask if mask.dtype == BOOL else elementwise("not_equal", mask, 0, dtype=BOOL), [-1])
    return make("positions", [flat], (Size(flat.shape[0], "selected"), mask.rank), INT)


@lifts("TopKV2")
def _top_k(node: Node, x: Term, k: Term) -> list[Term]:
    shape = (*x.shape[:-1], *ints(k))
    results = ((shape, x.dtype), (shape, INT))
    whole = make(
        "call",
        [x],
        shape,
        x.dtype,
        function="jax.lax.top_k",
        literals=shape[-1:],
        keywords={},
        results=results,
    )
    return [terms.item(whole, at) for at in range(2)]


@lifts("OneHot")
def _one_hot(node: Node, at: Term, depth: Term, on: Term, off: Term) -> Term:
    hot, axis = (
        make("one_hot", [at], (*at.shape, *ints(depth)), on.dtype),
        node.attrs.get("axis", -1) % (at.rank + 1),
    )
    hot = terms.transpose(hot, [*range(axis), at.rank, *range(axis, at.rank)])
    return (
        hot
        if (on.number, off.number) == (1, 0)
        else elementwise("add", elementwise("mul", hot, elementwise("sub", on, off)), off)
    )


@lifts("UnsortedSegmentSum")
def _segment_sum(node: Node, x: Term, segments: Term, count: Term) -> Term:
    if "gradient" in x.sources:
        return elementwise("densify", x)
    return make("segment_sum", [x, segments], (*ints(count), *x.shape[segments.rank :]), x.dtype)


@lifts("ArgMax", "ArgMin")
def _arg_extreme(node: Node, x: Term, axis: Term) -> Term:
    at = ints(axis)[0] % x.rank
    return make(node.op.lower(), [x], (*x.shape[:at], *x.shape[at + 1 :]), INT, axis=axis_of(at, x.rank))


@lifts("Cumsum")
def _cumsum(node: Node, x: Term, axis: Term) -> Term:
    at, reverse = ints(axis)[0] % x.rank, node.attrs.get("reverse", False)
    total = call("jax.lax.cumsum", [x], x.shape, axis=at, reverse=reverse)
    return elementwise("sub", total, x) if node.attrs.get("exclusive") else total


@lifts("Cumprod")
def _cumprod(node: Node, x: Term, axis: Term) -> Term:
    if node.attrs.get("exclusive"):
        raise NotLifted("it is exclusive")
    return call(
        "jax.lax.cumprod", [x], x.shape, ints(axis)[0] % x.rank, reverse=node.attrs.get("reverse", False)
    )


@lifts("MatrixBandPart")
def _band_part(node: Node, x: Term, lower: Term, upper: Term) -> Term:
    for is_lower, (width,) in ((True, ints(upper)), (False, ints(lower))):
        if width > 0:
            x = call("jnp.tril" if is_lower else "jnp.triu", [x], x.shape, width if is_lower else -width)
        elif width == 0:
            x = make("triangle", [x], x.shape, x.dtype, lower=is_lower)
    return x


@lifts("MatMul", "BatchMatMul", "BatchMatMulV2")
def _matmul(node: Node, left: Term, right: Term) -> Term:
    flags = [
        any(map(node.attrs.get, names)) for names in (("transpose_a", "adj_x"), ("transpose_b", "adj_y"))
    ]
    return terms.matmul(
        *(terms.swapped(x) if flag else x for x, flag in zip((left, right), flags, strict=True))
    )


@lifts("SparseSoftmaxCrossEntropyWithLogits", "SoftmaxCrossEntropyWithLogits")
def _cross_entropy(node: Node, logits: Term, labels: Term) -> list[Term]:
    op = "sparse_cross_entropy" if node.op.startswith("Sparse") else "cross_entropy"
    return [make(op, [logits, labels], logits.shape[:-1], logits.dtype, fused=True)]


@lifts("RandomUniform", "RandomStandardNormal", "TruncatedNormal")
def _random(node: Node, shape: Term) -> Term:
    kind = {"RandomUniform": "uniform", "RandomStandardNormal": "normal"}.get(node.op, "truncated_normal")
    return terms.leaf("random", "random", tuple(ints(shape)), node.attrs["dtype"], kind=kind, node=node.name)

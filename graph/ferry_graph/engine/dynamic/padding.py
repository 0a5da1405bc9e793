"""How tensors whose sizes depend on the data pass through ops. An op without a rule here is refused by name.

Most rules only label axes: see `labels`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ferry_graph.analysis import optimizers
from ferry_graph.engine.context import Context
from ferry_graph.engine.dynamic import reshaping, slicing, sparse
from ferry_graph.engine.dynamic.labels import (
    HIGHEST,
    LOWEST,
    PATTERNS,
    Labels,
    axes_of,
    by_pattern,
    check_within,
    is_one,
    labelled,
    run_labelled,
    sized,
)
from ferry_graph.engine.dynamic.masking import Dim, common, data_of, dim_of, dims, entries, masked, padded
from ferry_graph.engine.merging import resized
from ferry_graph.ops import OPS
from ferry_graph.ops.arrays import channel_axis
from ferry_graph.values import DROPPED, NotStatic, Padded, Tensor, ints, is_static

Rule = Callable[..., list[Tensor]]


_ELEMENTWISE = """
Abs AccumulateNV2 Acos Acosh Add AddN AddV2 ApproximateEqual Asin Asinh Atan Atan2 Atanh BitwiseAnd BitwiseOr
BitwiseXor Cast Ceil CheckNumerics ClipByValue Cos Cosh DeepCopy Digamma Div DivNoNan Elu EluGrad Equal Erf
Erfc Exp Expm1 Floor FloorDiv FloorMod Greater GreaterEqual Inv InvGrad Invert IsFinite IsInf IsNan LeakyRelu
LeakyReluGrad LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mod
Mul MulNoNan Neg NotEqual OnesLike Pow PreventGradient RealDiv Reciprocal ReciprocalGrad Relu Relu6 Relu6Grad
ReluGrad RightShift Rint Round Rsqrt RsqrtGrad SelectV2 Selu SeluGrad Sigmoid SigmoidGrad Sign Sin Sinh
Snapshot Softplus SoftplusGrad Softsign SoftsignGrad Sqrt SqrtGrad Square SquaredDifference StopGradient Sub
Tan Tanh TanhGrad TruncateDiv TruncateMod Xdivy Xlogy ZerosLike
"""
_DRAWS = ["RandomStandardNormal", "StatelessRandomNormal"]
_DRAWS += [
    f"{kind}{op}"
    for kind in ("", "Stateless")
    for op in ("RandomUniform", "RandomUniformInt", "TruncatedNormal")
]
_STATEFUL_DRAWS = [f"Stateful{op}" for op in ("Uniform", "UniformInt", "StandardNormalV2", "TruncatedNormal")]
_NEUTRAL = {"Sum": 0, "Mean": 0, "Prod": 1, "Max": LOWEST, "Min": HIGHEST, "All": True, "Any": False}
_NEUTRAL |= {"ArgMax": LOWEST, "ArgMin": HIGHEST, "EuclideanNorm": 0}
_OF_DENSE_SHAPE = ("SparseFillEmptyRows", "SparseReduceSum", "SparseReduceMax", "SparseTensorDenseMatMul")

# The inputs that give sizes. If one of these is traced, a rule is needed even though nothing is padded yet.
_SIZES = {
    **dict.fromkeys(("Fill", "Empty", "Conv2DBackpropInput", "AvgPoolGrad", *_DRAWS), slice(1)),
    **dict.fromkeys(("Reshape", "BroadcastTo", "Tile", "Pad", "PadV2", "TopKV2", "OneHot"), slice(1, 2)),
    **{f"UnsortedSegment{kind}": slice(2, 3) for kind in ("Sum", "Prod", "Max", "Min")},
    **dict.fromkeys(("Range", "BroadcastGradientArgs", "ConcatOffset"), slice(None)),
    **dict.fromkeys(("Slice", "StridedSlice"), slice(1, None)),
    "StridedSliceGrad": slice(4),
    **dict.fromkeys(("ScatterNd", "SetSize", *_STATEFUL_DRAWS, *_OF_DENSE_SHAPE), slice(2, 3)),
    "SparseToDense": slice(1, 2),
    "EditDistance": slice(2, None, 3),
    "Bincount": slice(1, 2),
    **dict.fromkeys(("SparseSegmentMeanGrad", "SparseSegmentSqrtNGrad"), slice(3, 4)),
}


def applies(op: str, inputs: Sequence[Any]) -> bool:
    if any(isinstance(each, Padded) for each in inputs):
        return True
    sizes = slice(len(inputs) // 2) if op.endswith("DynamicStitch") else _SIZES.get(op, slice(0))
    return not all(map(is_static, inputs[sizes]))


def run(context: Context, inputs: list[Any]) -> list[Tensor]:
    op = context.node.op
    if any(isinstance(each, Padded) for each in inputs[_SIZES.get(op, slice(0))]):
        raise NotStatic("the rank of its result depends on the data")
    if op in PATTERNS:
        return by_pattern(context, inputs, *PATTERNS[op])
    if op in _RULES:
        return _RULES[op](context, *inputs)
    if OPS[op].updates:
        return _update(context, *inputs)
    raise NotStatic("the size of an input depends on the data, which this op does not take")


def _elementwise(context: Context, *inputs: Any) -> list[Tensor]:
    labels = list(map(axes_of, inputs))
    divides = context.node.op.endswith(("Div", "Mod"))
    return run_labelled(context, inputs, labels, max(labels, key=len), fills=[0, 1] if divides else ())


def _select(context: Context, condition: Any, *values: Any) -> list[Tensor]:
    axes = axes_of(values[0])
    return run_labelled(context, [condition, *values], [axes[: len(dims(condition))], axes, axes], axes)


def _bias(context: Context, value: Any, *bias: Any) -> list[Tensor]:
    """Adding one, or its gradient."""
    labels = axes_of(value)
    channels = [labels[channel_axis(context.attrs.get("data_format", "NHWC"))]]
    return run_labelled(
        context, [value, *bias], [labels, channels][: 1 + len(bias)], labels if bias else channels
    )


def _reduce(context: Context, value: Any, axes: Tensor) -> list[Tensor]:
    labels = axes_of(value)
    reduced = [labels[axis] for axis in ints(axes)]
    kept = [
        "K" if label in reduced else label
        for label in labels
        if label not in reduced or context.attrs.get("keep_dims")
    ]
    if context.node.op != "Mean":
        return run_labelled(context, [value, axes], [labels], kept, fills=[_NEUTRAL[context.node.op]])
    wide = value.data.dtype if value.data.dtype.itemsize > 2 or value.data.dtype.kind in "iu" else np.float32
    total = masked(value, 0).sum(ints(axes), wide, keepdims=context.attrs.get("keep_dims", False))
    count = jnp.asarray(math.prod(dims(value)[axis].length for axis in ints(axes))).astype(total.dtype)
    mean = (jnp.sign(total) * (abs(total) // count) if total.dtype.kind in "iu" else total / count).astype(
        value.data.dtype
    )
    return [sized(mean, kept, dict(zip(labels, dims(value), strict=True)))]


def _matmul(context: Context, a: Any, b: Any) -> list[Tensor]:
    flipped = [
        context.attrs.get(f"transpose_{x}", context.attrs.get(f"adj_{y}", False)) for x, y in ("ax", "by")
    ]
    batches = axes_of(a)[:-2], axes_of(b)[:-2]
    labels = [*batches[0], *("ki" if flipped[0] else "ik")], [*batches[1], *("jk" if flipped[1] else "kj")]
    return run_labelled(context, [a, b], labels, [*max(batches, key=len), *"ij"])


def _transpose(context: Context, value: Any, order: Tensor) -> list[Tensor]:
    return run_labelled(
        context, [value, order], [labels := axes_of(value)], [labels[axis] for axis in ints(order)]
    )


def _inserted(labels: Labels, axis: int, label: str = "N") -> list[Hashable]:
    axis %= len(labels) + 1
    return [*labels[:axis], label, *labels[axis:]]


def _expand_dims(context: Context, value: Any, axis: Tensor) -> list[Tensor]:
    return run_labelled(context, [value, axis], [axes_of(value)], _inserted(axes_of(value), ints(axis)[0]))


def _pack(context: Context, *values: Any) -> list[Tensor]:
    labels = axes_of(values[0])
    return run_labelled(
        context, values, [labels] * len(values), _inserted(labels, context.attrs.get("axis", 0))
    )


def _fixed(context: Context, value: Any, lengths: dict[int, int]) -> Tensor:
    """`value`, on some of whose axes the op itself says what the size must be."""
    axes = dims(value)
    for axis, length in lengths.items():
        axes[axis] = common(context, [Dim(length), axes[axis]])
    return padded(resized(data_of(value), tuple(dim.capacity for dim in axes)), [dim.size for dim in axes])


def _squeeze(context: Context, value: Any) -> list[Tensor]:
    axes = context.attrs.get("squeeze_dims", ())
    if not axes:
        for dim in dims(value):
            context.check(
                np.True_ if dim.size is None else dim.size != 1, "the rank of its result depends on the data"
            )
        axes = [axis for axis, dim in enumerate(dims(value)) if is_one(dim)]
    value = _fixed(context, value, dict.fromkeys(axes, 1))
    dropped = {axis % len(dims(value)) for axis in axes}
    return [
        padded(
            data_of(value).squeeze(tuple(dropped)),
            [x.size for at, x in enumerate(dims(value)) if at not in dropped],
        )
    ]


def _unpack(context: Context, value: Any) -> list[Tensor]:
    axis, labels = context.attrs.get("axis", 0), axes_of(value)
    value = _fixed(context, value, {axis: context.attrs["num"]})
    return run_labelled(context, [value], [labels], [label for label in labels if label != labels[axis]])


def _along(data: int, axis: int) -> Rule:
    """For an op that splits or reverses a static axis, and leaves the others."""

    def rule(context: Context, *inputs: Any) -> list[Tensor]:
        labels = axes_of(inputs[data])
        for each in ints(inputs[axis]):
            labels[each] = "S"
        return run_labelled(
            context, inputs, [labels if at == data else None for at in range(len(inputs))], labels
        )

    return rule


def _reverse_sequence(context: Context, value: Any, lengths: Any) -> list[Tensor]:
    labels = axes_of(value)
    return run_labelled(
        context, [value, lengths], [labels, [labels[context.attrs.get("batch_dim", 0)]]], labels
    )


def _gather(context: Context, params: Any, indices: Any, *axis: Tensor) -> list[Tensor]:
    outer, inner = axes_of(params, "p"), axes_of(indices, "i")
    batch = context.attrs.get("batch_dims", 0)
    batch += len(inner) if batch < 0 else 0
    at = ints(axis[0])[0] % len(outer) if axis else batch
    inner[:batch] = outer[:batch]
    check_within(context, indices, dims(params)[at : at + 1])
    result = [*outer[:at], *inner[batch:], *outer[at + 1 :]]
    return run_labelled(context, [params, indices, *axis], [outer, inner], result, fills=[0, DROPPED])


def _gather_nd(context: Context, params: Any, indices: Any) -> list[Tensor]:
    outer, inner = axes_of(params, "p"), axes_of(indices, "i")[:-1]
    depth = dims(indices)[-1].capacity
    check_within(context, indices, dims(params)[:depth])
    return run_labelled(
        context, [params, indices], [outer, [*inner, "K"]], [*inner, *outer[depth:]], fills=[0, DROPPED]
    )


def _with_length(
    context: Context,
    inputs: Sequence[Any],
    at: int,
    length: Dim,
    labels: Sequence[Labels | None],
    result: Labels,
    fills: Sequence[Any],
) -> list[Tensor]:
    """Input number `at` is the length of the results' axis "n"."""
    inputs = [*inputs[:at], np.int32(length.capacity), *inputs[at + 1 :]]
    outputs, sizes = labelled(context, inputs, labels, fills)
    return [sized(each, result, sizes | {"n": length}) for each in outputs]


def _one_hot(context: Context, *inputs: Any) -> list[Tensor]:
    result = _inserted(labels := axes_of(inputs[0]), context.attrs.get("axis", -1), "n")
    return _with_length(context, inputs, 1, dim_of(context, inputs[1]), [labels], result, ())


def _top_k(context: Context, value: Any, k: Any) -> list[Tensor]:
    labels, last = axes_of(value), dims(value)[-1]
    context.check((data_of(k) >= 0) & (data_of(k) <= last.length), "input must have at least k columns")
    return _with_length(
        context, [value, k], 1, dim_of(context, k, last.capacity), [labels], [*labels[:-1], "n"], [LOWEST]
    )


def _unsorted_segments(context: Context, data: Any, ids: Any, count: Any) -> list[Tensor]:
    labels, rank = axes_of(data), len(dims(ids))
    result, length = ["n", *labels[rank:]], dim_of(context, count)
    check_within(context, ids, [length])
    return _with_length(context, [data, ids, count], 2, length, [labels, labels[:rank]], result, [0, DROPPED])


def _bincount(context: Context, values: Any, size: Any, weights: Any) -> list[Tensor]:
    labels = [axes_of(values), None, axes_of(weights, "" if data_of(weights).size else "W")]
    return _with_length(context, [values, size, weights], 1, dim_of(context, size), labels, "n", [DROPPED])


def _sparse_segment_gradient(context: Context, *inputs: Any) -> list[Tensor]:
    return _with_length(context, inputs, 3, dim_of(context, inputs[3]), "mkk", "n", [0, DROPPED, DROPPED])


def _partition(context: Context, data: Any, partitions: Any) -> list[Tensor]:
    labels, rank = axes_of(data), len(dims(partitions))
    return run_labelled(
        context, [data, partitions], [labels, labels[:rank]], ["N", *labels[rank:]], fills=[0, DROPPED]
    )


def _scattered(indices: Any, updates: Any, nd: bool) -> list[Labels]:
    """The labels of a scatter's indices and updates."""
    outer = axes_of(indices)[: -1 if nd else None]
    rank = len(dims(updates))
    return [[*outer, "K"] if nd else outer, [*outer, *"S" * (rank - len(outer))] if rank else []]


def _scatter_nd(context: Context, indices: Any, updates: Any, shape: Any) -> list[Tensor]:
    axes = [dim_of(context, each) for each in entries(shape)]
    depth, rank = dims(indices)[-1].capacity, len(dims(indices)) - 1
    check_within(context, indices, axes[:depth])
    data = data_of(updates)
    updates = padded(
        resized(masked(updates, 0), (*data.shape[:rank], *(dim.capacity for dim in axes[depth:]))),
        [dim.size if at < rank else None for at, dim in enumerate(dims(updates))],
    )
    shape = np.array([dim.capacity for dim in axes], data_of(indices).dtype)
    (result,) = run_labelled(
        context, [indices, updates, shape], _scattered(indices, updates, True), (), fills=[DROPPED]
    )
    return [padded(result, [dim.size for dim in axes])]


def _tensor_scatter(context: Context, tensor: Any, indices: Any, updates: Any) -> list[Tensor]:
    check_within(context, indices, dims(tensor)[: dims(indices)[-1].capacity])
    labels = [axes_of(tensor, "t"), *_scattered(indices, updates, True)]
    return run_labelled(context, [tensor, indices, updates], labels, labels[0], fills=[0, DROPPED])


def _update(context: Context, *inputs: Any) -> list[Tensor]:
    op = context.node.op
    if "Scatter" in op:
        at, updates = 1, 2
    elif "SparseApply" in op:
        at = optimizers.input_names(op).index("indices")
        updates = at - 1
    elif re.fullmatch(r"Assign.*|.*Apply.*", op):
        return _elementwise(context, *inputs)
    else:
        raise NotStatic("the size of an input depends on the data, which this op does not take")
    labels: list[Labels | None] = [None] * len(inputs)
    labels[at], labels[updates] = _scattered(inputs[at], inputs[updates], "ScatterNd" in op)
    return run_labelled(context, inputs, labels, (), fills=[0] * at + [DROPPED])


def _batch_gradient(context: Context, shape: Any, *inputs: Any) -> list[Tensor]:
    """The gradient of a convolution or a pool, whose last input has the batch of its result."""
    batch = dims(inputs[-1])[0]
    shape = np.array([batch.capacity, *(ints(each)[0] for each in entries(shape)[1:])], np.int32)
    return run_labelled(context, [shape, *inputs], [*[None] * len(inputs), "bXYZ"], "bHWC")


def _ensure_shape(context: Context, value: Any) -> list[Tensor]:
    return [
        _fixed(
            context,
            value,
            {at: size for at, size in enumerate(context.attrs["shape"] or ()) if size is not None},
        )
    ]


_RULES: dict[str, Rule] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(_NEUTRAL, _reduce),
    **dict.fromkeys(("MatMul", "BatchMatMul", "BatchMatMulV2"), _matmul),
    **dict.fromkeys(("Gather", "GatherV2"), _gather),
    "GatherNd": _gather_nd,
    **dict.fromkeys(("Conv2DBackpropInput", "AvgPoolGrad"), _batch_gradient),
    **dict.fromkeys(("Shape", "ShapeN"), reshaping.shapes),
    **dict.fromkeys(("Pad", "PadV2"), reshaping.pad),
    **dict.fromkeys(("DynamicStitch", "ParallelDynamicStitch"), reshaping.dynamic_stitch),
    **dict.fromkeys(("Fill", "Empty"), reshaping.fill),
    **dict.fromkeys(_DRAWS, reshaping.draw),
    **{f"UnsortedSegment{kind}": _unsorted_segments for kind in ("Sum", "Prod", "Max", "Min")},
    **{f"TensorScatter{kind}": _tensor_scatter for kind in ("Update", "Add", "Sub")},
    **dict.fromkeys(_STATEFUL_DRAWS, reshaping.stateful_draw),
    **dict.fromkeys(("BiasAdd", "BiasAddV1", "BiasAddGrad"), _bias),
    **dict.fromkeys(("SparseReduceSum", "SparseReduceMax"), sparse.reduce),
    "SparseFillEmptyRows": sparse.fill_empty_rows,
    "SparseTensorDenseMatMul": sparse.matmul,
    "EditDistance": sparse.edit_distance,
    "SparseToDense": sparse.to_dense,
    "Bincount": _bincount,
    "BroadcastGradientArgs": reshaping.broadcast_gradient_args,
    "BroadcastTo": reshaping.broadcast_to,
    "ConcatOffset": reshaping.concat_offset,
    "ConcatV2": reshaping.concat,
    "DynamicPartition": _partition,
    "EnsureShape": _ensure_shape,
    "ExpandDims": _expand_dims,
    "OneHot": _one_hot,
    "Pack": _pack,
    "Range": reshaping.range_,
    "Rank": lambda context, value: context.call([value.data]),
    "Reshape": reshaping.reshape,
    "ReverseSequence": _reverse_sequence,
    "ReverseV2": _along(0, 1),
    "ScatterNd": _scatter_nd,
    "Select": _select,
    "SetSize": sparse.set_size,
    "RandomShuffle": reshaping.shuffle,
    **dict.fromkeys(("SparseSegmentMeanGrad", "SparseSegmentSqrtNGrad"), _sparse_segment_gradient),
    "Size": reshaping.size,
    "Slice": slicing.slice_,
    "Split": _along(1, 0),
    "SplitV": _along(0, 2),
    "Squeeze": _squeeze,
    "StridedSlice": slicing.strided_slice,
    "StridedSliceGrad": slicing.strided_slice_grad,
    "Tile": reshaping.tile,
    "TopKV2": _top_k,
    "Transpose": _transpose,
    "Unique": reshaping.unique,
    "Unpack": _unpack,
}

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

from ferry_graph import settings
from ferry_graph.engine import reshaping, slicing
from ferry_graph.engine.labels import (
    DROPPED,
    HIGHEST,
    LOWEST,
    PATTERNS,
    Labels,
    axes_of,
    by_pattern,
    is_one,
    labelled,
    run_labelled,
    sized,
)
from ferry_graph.engine.masking import Dim, common, data_of, dim_of, dims, entries, masked, padded
from ferry_graph.engine.merging import resized
from ferry_graph.engine.site import Site
from ferry_graph.ops import OPS
from ferry_graph.values import NotStatic, Padded, Tensor, ints, is_static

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
_NEUTRAL = {"Sum": 0, "Mean": 0, "Prod": 1, "Max": LOWEST, "Min": HIGHEST, "All": True, "Any": False}
_NEUTRAL |= {"ArgMax": LOWEST, "ArgMin": HIGHEST, "EuclideanNorm": 0}

# The inputs that give sizes. If one of these is traced, a rule is needed even though nothing is padded yet.
_SIZES = {
    **dict.fromkeys(("Fill", "Empty", "Conv2DBackpropInput", "AvgPoolGrad", *_DRAWS), slice(1)),
    **dict.fromkeys(("Reshape", "BroadcastTo", "Tile", "Pad", "PadV2", "TopKV2", "OneHot"), slice(1, 2)),
    **{f"UnsortedSegment{kind}": slice(2, 3) for kind in ("Sum", "Prod", "Max", "Min")},
    **dict.fromkeys(("Range", "BroadcastGradientArgs", "ConcatOffset"), slice(None)),
    **dict.fromkeys(("Slice", "StridedSlice"), slice(1, None)),
    "StridedSliceGrad": slice(4),
    **dict.fromkeys(("ScatterNd", "SetSize"), slice(2, 3)),
    "Bincount": slice(1, 2),
    **dict.fromkeys(("SparseSegmentMeanGrad", "SparseSegmentSqrtNGrad"), slice(3, 4)),
}


def applies(op: str, inputs: Sequence[Any]) -> bool:
    if any(isinstance(each, Padded) for each in inputs):
        return True
    sizes = slice(len(inputs) // 2) if op.endswith("DynamicStitch") else _SIZES.get(op, slice(0))
    return not all(map(is_static, inputs[sizes]))


def run(site: Site, inputs: list[Any]) -> list[Tensor]:
    op = site.node.op
    if any(isinstance(each, Padded) for each in inputs[_SIZES.get(op, slice(0))]):
        raise NotStatic("the rank of its result depends on the data")
    if op in PATTERNS and (op[:4] != "Bias" or site.attrs.get("data_format", "NHWC") == "NHWC"):
        return by_pattern(site, inputs, *PATTERNS[op])
    if OPS[op].updates:
        return _update(site, *inputs)
    if op not in _RULES:
        raise NotStatic("the size of an input depends on the data, which this op does not take")
    return _RULES[op](site, *inputs)


def _elementwise(site: Site, *inputs: Any) -> list[Tensor]:
    labels = list(map(axes_of, inputs))
    return run_labelled(site, inputs, labels, max(labels, key=len))


def _select(site: Site, condition: Any, *values: Any) -> list[Tensor]:
    axes = axes_of(values[0])
    return run_labelled(site, [condition, *values], [axes[: len(dims(condition))], axes, axes], axes)


def _reduce(site: Site, value: Any, axes: Tensor) -> list[Tensor]:
    labels = axes_of(value)
    reduced = [labels[axis] for axis in ints(axes)]
    kept = [
        "K" if label in reduced else label
        for label in labels
        if label not in reduced or site.attrs.get("keep_dims")
    ]
    if site.node.op != "Mean":
        return run_labelled(site, [value, axes], [labels], kept, fills=[_NEUTRAL[site.node.op]])
    wide = value.data.dtype if value.data.dtype.itemsize > 2 or value.data.dtype.kind in "iu" else np.float32
    total = masked(value, 0).sum(ints(axes), wide, keepdims=site.attrs.get("keep_dims", False))
    count = jnp.asarray(math.prod(dims(value)[axis].length for axis in ints(axes))).astype(total.dtype)
    mean = (jnp.sign(total) * (abs(total) // count) if total.dtype.kind in "iu" else total / count).astype(
        value.data.dtype
    )
    return [sized(mean, kept, dict(zip(labels, dims(value), strict=True)))]


def _matmul(site: Site, a: Any, b: Any) -> list[Tensor]:
    flipped = [site.attrs.get(f"transpose_{x}", site.attrs.get(f"adj_{y}", False)) for x, y in ("ax", "by")]
    batches = axes_of(a)[:-2], axes_of(b)[:-2]
    labels = [*batches[0], *("ki" if flipped[0] else "ik")], [*batches[1], *("jk" if flipped[1] else "kj")]
    return run_labelled(site, [a, b], labels, [*max(batches, key=len), *"ij"])


def _transpose(site: Site, value: Any, order: Tensor) -> list[Tensor]:
    return run_labelled(
        site, [value, order], [labels := axes_of(value)], [labels[axis] for axis in ints(order)]
    )


def _inserted(labels: Labels, axis: int, label: str = "N") -> list[Hashable]:
    axis %= len(labels) + 1
    return [*labels[:axis], label, *labels[axis:]]


def _expand_dims(site: Site, value: Any, axis: Tensor) -> list[Tensor]:
    return run_labelled(site, [value, axis], [axes_of(value)], _inserted(axes_of(value), ints(axis)[0]))


def _pack(site: Site, *values: Any) -> list[Tensor]:
    labels = axes_of(values[0])
    return run_labelled(site, values, [labels] * len(values), _inserted(labels, site.attrs.get("axis", 0)))


def _fixed(site: Site, value: Any, lengths: dict[int, int]) -> Tensor:
    """`value`, on some of whose axes the op itself says what the size must be."""
    axes = dims(value)
    for axis, length in lengths.items():
        axes[axis] = common(site, [Dim(length), axes[axis]])
    return padded(resized(data_of(value), tuple(dim.capacity for dim in axes)), [dim.size for dim in axes])


def _squeeze(site: Site, value: Any) -> list[Tensor]:
    axes = site.attrs.get("squeeze_dims", ())
    if not axes:
        for dim in dims(value):
            site.check(
                np.True_ if dim.size is None else dim.size != 1, "the rank of its result depends on the data"
            )
        axes = [axis for axis, dim in enumerate(dims(value)) if is_one(dim)]
    value = _fixed(site, value, dict.fromkeys(axes, 1))
    dropped = {axis % len(dims(value)) for axis in axes}
    return [
        padded(
            data_of(value).squeeze(tuple(dropped)),
            [x.size for at, x in enumerate(dims(value)) if at not in dropped],
        )
    ]


def _unpack(site: Site, value: Any) -> list[Tensor]:
    axis, labels = site.attrs.get("axis", 0), axes_of(value)
    value = _fixed(site, value, {axis: site.attrs["num"]})
    return run_labelled(site, [value], [labels], [label for label in labels if label != labels[axis]])


def _along(data: int, axis: int) -> Rule:
    """For an op that splits or reverses a static axis, and leaves the others."""

    def rule(site: Site, *inputs: Any) -> list[Tensor]:
        labels = axes_of(inputs[data])
        for each in ints(inputs[axis]):
            labels[each] = "S"
        return run_labelled(
            site, inputs, [labels if at == data else None for at in range(len(inputs))], labels
        )

    return rule


def _reverse_sequence(site: Site, value: Any, lengths: Any) -> list[Tensor]:
    labels = axes_of(value)
    return run_labelled(site, [value, lengths], [labels, [labels[site.attrs.get("batch_dim", 0)]]], labels)


def _gather(site: Site, params: Any, indices: Any, *axis: Tensor) -> list[Tensor]:
    outer, inner = axes_of(params, "p"), axes_of(indices, "i")
    batch = site.attrs.get("batch_dims", 0)
    batch += len(inner) * (batch < 0)
    at = ints(axis[0])[0] % len(outer) if axis else batch
    inner[:batch] = outer[:batch]
    return run_labelled(
        site, [params, indices, *axis], [outer, inner], [*outer[:at], *inner[batch:], *outer[at + 1 :]]
    )


def _gather_nd(site: Site, params: Any, indices: Any) -> list[Tensor]:
    outer, inner = axes_of(params, "p"), axes_of(indices, "i")[:-1]
    return run_labelled(
        site, [params, indices], [outer, [*inner, "K"]], [*inner, *outer[dims(indices)[-1].capacity :]]
    )


def _with_length(
    site: Site,
    inputs: Sequence[Any],
    at: int,
    length: Dim,
    labels: Sequence[Labels | None],
    result: Labels,
    fills: Sequence[Any],
) -> list[Tensor]:
    """Input number `at` is the length of the results' axis "n"."""
    inputs = [*inputs[:at], np.int32(length.capacity), *inputs[at + 1 :]]
    outputs, sizes = labelled(site, inputs, labels, fills)
    return [sized(each, result, sizes | {"n": length}) for each in outputs]


def _one_hot(site: Site, *inputs: Any) -> list[Tensor]:
    result = _inserted(labels := axes_of(inputs[0]), site.attrs.get("axis", -1), "n")
    return _with_length(site, inputs, 1, dim_of(site, inputs[1]), [labels], result, ())


def _top_k(site: Site, value: Any, k: Any) -> list[Tensor]:
    labels, last = axes_of(value), dims(value)[-1]
    site.check(data_of(k) <= last.length, "k is more than its input has")
    return _with_length(
        site, [value, k], 1, dim_of(site, k, last.capacity), [labels], [*labels[:-1], "n"], [LOWEST]
    )


def _unsorted_segments(site: Site, data: Any, ids: Any, count: Any) -> list[Tensor]:
    labels, rank = axes_of(data), len(dims(ids))
    result = ["n", *labels[rank:]]
    return _with_length(
        site, [data, ids, count], 2, dim_of(site, count), [labels, labels[:rank]], result, [0, DROPPED]
    )


def _bincount(site: Site, values: Any, size: Any, weights: Any) -> list[Tensor]:
    labels = [axes_of(values), None, axes_of(weights, "" if data_of(weights).size else "W")]
    return _with_length(site, [values, size, weights], 1, dim_of(site, size), labels, "n", [DROPPED])


def _set_size(site: Site, indices: Any, values: Any, shape: Any) -> list[Tensor]:
    axes = [dim_of(site, each) for each in entries(shape)[:-1]]
    shape = np.array([*(dim.capacity for dim in axes), 1])
    (sizes,) = run_labelled(site, [indices, values, shape], "nn", (), fills=[DROPPED])
    return [padded(sizes, [dim.size for dim in axes])]


def _sparse_segment_gradient(site: Site, *inputs: Any) -> list[Tensor]:
    return _with_length(site, inputs, 3, dim_of(site, inputs[3]), "mkk", "n", [0, DROPPED, DROPPED])


def _partition(site: Site, data: Any, partitions: Any) -> list[Tensor]:
    labels, rank = axes_of(data), len(dims(partitions))
    return run_labelled(
        site, [data, partitions], [labels, labels[:rank]], ["N", *labels[rank:]], fills=[0, DROPPED]
    )


def _scattered(indices: Any, updates: Any, nd: bool) -> list[Labels]:
    """The labels of a scatter's indices and updates."""
    outer = axes_of(indices)[: -1 if nd else None]
    rank = len(dims(updates))
    return [[*outer, *"K" * nd], [*outer, *"S" * (rank - len(outer))] if rank else []]


def _scatter_nd(site: Site, indices: Any, updates: Any, shape: Any) -> list[Tensor]:
    axes = [dim_of(site, each) for each in entries(shape)]
    depth, rank = dims(indices)[-1].capacity, len(dims(indices)) - 1
    data = data_of(updates)
    updates = padded(
        resized(masked(updates, 0), (*data.shape[:rank], *(dim.capacity for dim in axes[depth:]))),
        [dim.size if at < rank else None for at, dim in enumerate(dims(updates))],
    )
    shape = np.array([dim.capacity for dim in axes], data_of(indices).dtype)
    (result,) = run_labelled(site, [indices, updates, shape], _scattered(indices, updates, True), ())
    return [padded(result, [dim.size for dim in axes])]


def _tensor_scatter(site: Site, tensor: Any, indices: Any, updates: Any) -> list[Tensor]:
    labels = [axes_of(tensor, "t"), *_scattered(indices, updates, True)]
    return run_labelled(site, [tensor, indices, updates], labels, labels[0], fills=[0, DROPPED])


def _update(site: Site, *inputs: Any) -> list[Tensor]:
    op = site.node.op
    if "Scatter" in op:
        at, updates = 1, 2
    elif "SparseApply" in op:
        at = settings.input_names(op).index("indices")
        updates = at - 1
    elif re.fullmatch(r"Assign.*|.*Apply.*", op):
        return _elementwise(site, *inputs)
    else:
        raise NotStatic("the size of an input depends on the data, which this op does not take")
    labels: list[Labels | None] = [None] * len(inputs)
    labels[at], labels[updates] = _scattered(inputs[at], inputs[updates], "ScatterNd" in op)
    return run_labelled(site, inputs, labels, (), fills=[0] * at + [DROPPED])


def _batch_gradient(site: Site, shape: Any, *inputs: Any) -> list[Tensor]:
    """The gradient of a convolution or a pool, whose last input has the batch of its result."""
    batch = dims(inputs[-1])[0]
    shape = np.array([batch.capacity, *(ints(each)[0] for each in entries(shape)[1:])], np.int32)
    return run_labelled(site, [shape, *inputs], [*[None] * len(inputs), "bXYZ"], "bHWC")


def _ensure_shape(site: Site, value: Any) -> list[Tensor]:
    return [
        _fixed(
            site, value, {at: size for at, size in enumerate(site.attrs["shape"] or ()) if size is not None}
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
    "Rank": lambda site, value: site.call([value.data]),
    "Reshape": reshaping.reshape,
    "ReverseSequence": _reverse_sequence,
    "ReverseV2": _along(0, 1),
    "ScatterNd": _scatter_nd,
    "Select": _select,
    "SetSize": _set_size,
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

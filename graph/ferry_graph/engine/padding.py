"""How tensors whose sizes depend on the data pass through ops. An op without a rule here is refused by name.

Most rules only label axes, as an einsum does. Axes with one label have one size. The padding is filled with what the
op ignores, the op's plain function is called, and each axis of a result gets the size of its label. An axis with a
capital label may not be padded.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Sequence
from itertools import zip_longest
from typing import Any

import jax.numpy as jnp
import numpy as np

from ferry_graph import settings
from ferry_graph.engine import reshaping
from ferry_graph.engine.masking import Dim, common, data_of, dim_of, dims, entries, masked, padded
from ferry_graph.engine.merging import resized
from ferry_graph.engine.site import Site
from ferry_graph.ops import OPS
from ferry_graph.values import NotStatic, Padded, Tensor, ints, is_static

Labels = Sequence[Hashable]
Rule = Callable[..., list[Tensor]]

_LOWEST, _HIGHEST, _DROPPED = "lowest", "highest", np.iinfo(np.int32).max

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
_NEUTRAL = {"Sum": 0, "Mean": 0, "Prod": 1, "Max": _LOWEST, "Min": _HIGHEST, "All": True, "Any": False}
_NEUTRAL |= {"ArgMax": _LOWEST, "ArgMin": _HIGHEST, "EuclideanNorm": 0}

# `*` stands for any number of leading axes, and `-` for an input that is not padded. Nor may be any axis or input
# after those that are labelled. Then come the fills that are not 0.
_LABELLED: dict[str, tuple[Any, ...]] = {
    "L2Loss": ("*->",),
    "Softmax": ("*c->*c", _LOWEST),
    "LogSoftmax": ("*c->*c", _LOWEST),
    "SoftmaxCrossEntropyWithLogits": ("bC,bC->b,bC",),
    "SparseSoftmaxCrossEntropyWithLogits": ("bc,b->b,bc", _LOWEST),
    "InTopK": ("bC,b->b",),
    "InTopKV2": ("bC,b,-->b",),
    "Cumsum": ("*,-->*",),
    "Cumprod": ("*,-->*", 1),
    "Where": ("*->",),
    "BiasAdd": ("*c,c->*c",),
    "BiasAddGrad": ("*c->c",),
    "Conv2D": ("bHWC,-->bXYZ",),
    "Conv2DBackpropFilter": ("bHWC,-,bXYZ->",),
    "DepthwiseConv2dNative": ("bHWC,-->bXYZ",),
    "DepthwiseConv2dNativeBackpropFilter": ("bHWC,-,bXYZ->",),
    "MaxPool": ("bHWC->bXYZ",),
    "AvgPool": ("bHWC->bXYZ",),
    "MaxPoolGrad": ("bHWC,bXYZ,bXYZ->bHWC",),
    "ResizeBilinear": ("bHWC,-->bXYC",),
    "ResizeNearestNeighbor": ("bHWC,-->bXYC",),
    "CropAndResize": ("-,bK,b,-->bHWC",),
    "CropAndResizeGradImage": ("bHWC,bK,b,-->",),
    "CropAndResizeGradBoxes": ("bHWC,-,bK,b->bK",),
    "NonMaxSuppressionV2": ("bK,b,-,-->", 0, -np.inf),
    "NonMaxSuppressionV3": ("bK,b,-,-,-->", 0, -np.inf),
    "Multinomial": ("bc,-->b", -np.inf),
    **{f"Segment{kind}": ("n,n->", 0, _DROPPED) for kind in ("Sum", "Prod", "Max", "Min", "Mean")},
    **{
        f"SparseSegment{kind}{told}": ("m,n,n->", 0, 0, _DROPPED)
        for kind in ("Sum", "Mean", "SqrtN")
        for told in ("", "WithNumSegments")
    },
    **{f"SparseDenseCwise{kind}": ("n,n->n",) for kind in ("Add", "Mul", "Div")},
    **dict.fromkeys(
        ("SparseTensorDenseAdd", "SparseReduceSum", "SparseReduceMax", "SparseSlice"), ("n,n->", _DROPPED)
    ),
    **dict.fromkeys(("SparseReorder", "SparseSoftmax"), ("n,n->n", _DROPPED)),
    "SparseTensorDenseMatMul": ("n,n->", _DROPPED),
    "SparseToDense": ("n,-,n->", _DROPPED),
    "SparseReshape": ("n->n,",),
    "SparseFillEmptyRows": ("n,n->,,,n", _DROPPED),
    "SparseFillEmptyRowsGrad": ("n,m->n,", _DROPPED),
    "CTCLoss": ("tB,n,n->B,tB", 0, _DROPPED),
}

# The inputs that give sizes. If one of these is traced, a rule is needed even though nothing is padded yet.
_SIZES = {
    **dict.fromkeys(("Fill", "Empty", "RandomUniform", "RandomUniformInt", "RandomStandardNormal"), slice(1)),
    **dict.fromkeys(("TruncatedNormal", "Conv2DBackpropInput", "AvgPoolGrad"), slice(1)),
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
    if op in _LABELLED and (op[:4] != "Bias" or site.attrs.get("data_format", "NHWC") == "NHWC"):
        return _by_pattern(site, inputs, *_LABELLED[op])
    if OPS[op].updates:
        return _update(site, *inputs)
    if op not in _RULES:
        raise NotStatic("the size of an input depends on the data, which this op does not take")
    return _RULES[op](site, *inputs)


def labelled(
    site: Site, inputs: Sequence[Any], labels: Sequence[Labels | None], fills: Sequence[Any]
) -> tuple[list[Tensor], dict[Hashable, Dim]]:
    """The op's plain results, and each label's axis. A static axis of 1 is broadcast, and has no say."""
    labels = [_completed(names or (), value) for value, names in zip_longest(inputs, labels)]
    axes: dict[Hashable, list[Dim]] = {}
    for value, names in zip(inputs, labels, strict=True):
        for label, dim in zip(names or (), dims(value), strict=True):
            if dim.size is not None and str(label)[0].isupper():
                raise NotStatic(
                    "the size of an input depends on the data, on an axis where this op needs it fixed"
                )
            if not str(label)[0].isupper() and not _is_one(dim):
                axes.setdefault(label, []).append(dim)
    sizes = {
        label: common(site, each) for label, each in axes.items() if any(dim.size is not None for dim in each)
    }
    arrays = []
    for at, (value, names) in enumerate(zip(inputs, labels, strict=True)):
        if names and any(label in sizes for label in names):
            own = [
                dim if _is_one(dim) else sizes.get(label, dim)
                for label, dim in zip(names, dims(value), strict=True)
            ]
            data = resized(data_of(value), tuple(dim.capacity for dim in own))
            value = masked(
                padded(data, [dim.size for dim in own]), _fill(data, fills[at] if at < len(fills) else 0)
            )
        arrays.append(value)
    return site.call(arrays), sizes


def _apply(
    site: Site,
    inputs: Sequence[Any],
    labels: Sequence[Labels | None],
    *results: Labels,
    fills: Sequence[Any] = (),
) -> list[Tensor]:
    """The last of `results` labels all further results too."""
    outputs, sizes = labelled(site, inputs, labels, fills)
    return [_sized(each, results[min(at, len(results) - 1)], sizes) for at, each in enumerate(outputs)]


def _sized(result: Any, labels: Labels, sizes: dict[Hashable, Dim]) -> Tensor:
    own = [dim.size for dim in dims(result)]
    found = [sizes[label].size if label in sizes else None for label in _completed(labels, result)]
    return padded(
        data_of(result), [mine if size is None else size for size, mine in zip(found, own, strict=True)]
    )


def _completed(labels: Labels, value: Any) -> Labels:
    rank = len(dims(value))
    return [*labels, *"X" * rank][:rank]


def _is_one(dim: Dim) -> bool:
    return dim.size is None and dim.capacity == 1


def _fill(data: Tensor, fill: Any) -> Any:
    if not isinstance(fill, str):
        return fill
    limits = (jnp.iinfo if data.dtype.kind in "iu" else jnp.finfo)(jnp.asarray(data).dtype)
    return limits.min if fill == _LOWEST else limits.max


def _axes(value: Any, prefix: str = "") -> list[Hashable]:
    """Labels that count from the last axis, as broadcasting does."""
    return [f"{prefix}{axis}" for axis in range(-len(dims(value)), 0)]


def _by_pattern(site: Site, inputs: Sequence[Any], pattern: str, *fills: Any) -> list[Tensor]:
    given, made = (side.split(",") for side in pattern.rsplit("->", 1))
    many = _axes(inputs[0])[len(given[0]) - 1 :] if "*" in pattern else []
    given_labels, made_labels = (
        [[*many, *each[1:]] if each[:1] == "*" else list(each.strip("-")) for each in side]
        for side in (given, made)
    )
    return _apply(site, inputs, given_labels, *made_labels, fills=fills)


def _elementwise(site: Site, *inputs: Any) -> list[Tensor]:
    labels = list(map(_axes, inputs))
    return _apply(site, inputs, labels, max(labels, key=len))


def _select(site: Site, condition: Any, *values: Any) -> list[Tensor]:
    axes = _axes(values[0])
    return _apply(site, [condition, *values], [axes[: len(dims(condition))], axes, axes], axes)


def _reduce(site: Site, value: Any, axes: Tensor) -> list[Tensor]:
    labels = _axes(value)
    reduced = [labels[axis] for axis in ints(axes)]
    kept = [
        "K" if label in reduced else label
        for label in labels
        if label not in reduced or site.attrs.get("keep_dims")
    ]
    if site.node.op != "Mean":
        fill = _NEUTRAL[site.node.op]
        if isinstance(fill, str) and jnp.issubdtype(value.data.dtype, jnp.floating):
            fill = -np.inf if fill == _LOWEST else np.inf
        return _apply(site, [value, axes], [labels], kept, fills=[fill])
    wide = value.data.dtype if value.data.dtype.itemsize > 2 or value.data.dtype.kind in "iu" else np.float32
    total = masked(value, 0).sum(ints(axes), wide, keepdims=site.attrs.get("keep_dims", False))
    count = jnp.asarray(math.prod(dims(value)[axis].length for axis in ints(axes))).astype(total.dtype)
    mean = (jnp.sign(total) * (abs(total) // count) if total.dtype.kind in "iu" else total / count).astype(
        value.data.dtype
    )
    return [_sized(mean, kept, dict(zip(labels, dims(value), strict=True)))]


def _matmul(site: Site, a: Any, b: Any) -> list[Tensor]:
    flipped = [site.attrs.get(f"transpose_{x}", site.attrs.get(f"adj_{y}", False)) for x, y in ("ax", "by")]
    batches = _axes(a)[:-2], _axes(b)[:-2]
    labels = [*batches[0], *("ki" if flipped[0] else "ik")], [*batches[1], *("jk" if flipped[1] else "kj")]
    return _apply(site, [a, b], labels, [*max(batches, key=len), *"ij"])


def _transpose(site: Site, value: Any, order: Tensor) -> list[Tensor]:
    return _apply(site, [value, order], [labels := _axes(value)], [labels[axis] for axis in ints(order)])


def _inserted(labels: Labels, axis: int, label: str = "N") -> list[Hashable]:
    axis %= len(labels) + 1
    return [*labels[:axis], label, *labels[axis:]]


def _expand_dims(site: Site, value: Any, axis: Tensor) -> list[Tensor]:
    return _apply(site, [value, axis], [_axes(value)], _inserted(_axes(value), ints(axis)[0]))


def _pack(site: Site, *values: Any) -> list[Tensor]:
    labels = _axes(values[0])
    return _apply(site, values, [labels] * len(values), _inserted(labels, site.attrs.get("axis", 0)))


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
        axes = [axis for axis, dim in enumerate(dims(value)) if _is_one(dim)]
    value = _fixed(site, value, dict.fromkeys(axes, 1))
    dropped = {axis % len(dims(value)) for axis in axes}
    return [
        padded(
            data_of(value).squeeze(tuple(dropped)),
            [x.size for at, x in enumerate(dims(value)) if at not in dropped],
        )
    ]


def _unpack(site: Site, value: Any) -> list[Tensor]:
    axis, labels = site.attrs.get("axis", 0), _axes(value)
    value = _fixed(site, value, {axis: site.attrs["num"]})
    return _apply(site, [value], [labels], [label for label in labels if label != labels[axis]])


def _along(data: int, axis: int) -> Rule:
    """For an op that splits or reverses a static axis, and leaves the others."""

    def rule(site: Site, *inputs: Any) -> list[Tensor]:
        labels = _axes(inputs[data])
        for each in ints(inputs[axis]):
            labels[each] = "S"
        return _apply(site, inputs, [labels if at == data else None for at in range(len(inputs))], labels)

    return rule


def _reverse_sequence(site: Site, value: Any, lengths: Any) -> list[Tensor]:
    labels = _axes(value)
    return _apply(site, [value, lengths], [labels, [labels[site.attrs.get("batch_dim", 0)]]], labels)


def _gather(site: Site, params: Any, indices: Any, *axis: Tensor) -> list[Tensor]:
    outer, inner = _axes(params, "p"), _axes(indices, "i")
    batch = site.attrs.get("batch_dims", 0)
    batch += len(inner) * (batch < 0)
    at = ints(axis[0])[0] % len(outer) if axis else batch
    inner[:batch] = outer[:batch]
    return _apply(
        site, [params, indices, *axis], [outer, inner], [*outer[:at], *inner[batch:], *outer[at + 1 :]]
    )


def _gather_nd(site: Site, params: Any, indices: Any) -> list[Tensor]:
    outer, inner = _axes(params, "p"), _axes(indices, "i")[:-1]
    return _apply(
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
    return [_sized(each, result, sizes | {"n": length}) for each in outputs]


def _one_hot(site: Site, *inputs: Any) -> list[Tensor]:
    result = _inserted(labels := _axes(inputs[0]), site.attrs.get("axis", -1), "n")
    return _with_length(site, inputs, 1, dim_of(site, inputs[1]), [labels], result, ())


def _top_k(site: Site, value: Any, k: Any) -> list[Tensor]:
    labels, last = _axes(value), dims(value)[-1]
    site.check(data_of(k) <= last.length, "k is more than its input has")
    return _with_length(
        site, [value, k], 1, dim_of(site, k, last.capacity), [labels], [*labels[:-1], "n"], [_LOWEST]
    )


def _unsorted_segments(site: Site, data: Any, ids: Any, count: Any) -> list[Tensor]:
    labels, rank = _axes(data), len(dims(ids))
    result = ["n", *labels[rank:]]
    return _with_length(
        site, [data, ids, count], 2, dim_of(site, count), [labels, labels[:rank]], result, [0, _DROPPED]
    )


def _bincount(site: Site, values: Any, size: Any, weights: Any) -> list[Tensor]:
    labels = [_axes(values), None, _axes(weights, "" if data_of(weights).size else "W")]
    return _with_length(site, [values, size, weights], 1, dim_of(site, size), labels, "n", [_DROPPED])


def _set_size(site: Site, indices: Any, values: Any, shape: Any) -> list[Tensor]:
    axes = [dim_of(site, each) for each in entries(shape)[:-1]]
    shape = np.array([*(dim.capacity for dim in axes), 1])
    (sizes,) = _apply(site, [indices, values, shape], "nn", (), fills=[_DROPPED])
    return [padded(sizes, [dim.size for dim in axes])]


def _sparse_segment_gradient(site: Site, *inputs: Any) -> list[Tensor]:
    return _with_length(site, inputs, 3, dim_of(site, inputs[3]), "mkk", "n", [0, _DROPPED, _DROPPED])


def _partition(site: Site, data: Any, partitions: Any) -> list[Tensor]:
    labels, rank = _axes(data), len(dims(partitions))
    return _apply(
        site, [data, partitions], [labels, labels[:rank]], ["N", *labels[rank:]], fills=[0, _DROPPED]
    )


def _scattered(indices: Any, updates: Any, nd: bool) -> list[Labels]:
    """The labels of a scatter's indices and updates."""
    outer = _axes(indices)[: -1 if nd else None]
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
    (result,) = _apply(site, [indices, updates, shape], _scattered(indices, updates, True), ())
    return [padded(result, [dim.size for dim in axes])]


def _tensor_scatter(site: Site, tensor: Any, indices: Any, updates: Any) -> list[Tensor]:
    labels = [_axes(tensor, "t"), *_scattered(indices, updates, True)]
    return _apply(site, [tensor, indices, updates], labels, labels[0], fills=[0, _DROPPED])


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
    return _apply(site, inputs, labels, (), fills=[0] * at + [_DROPPED])


def _batch_gradient(site: Site, shape: Any, *inputs: Any) -> list[Tensor]:
    """The gradient of a convolution or a pool, whose last input has the batch of its result."""
    batch = dims(inputs[-1])[0]
    shape = np.array([batch.capacity, *(ints(each)[0] for each in entries(shape)[1:])], np.int32)
    return _apply(site, [shape, *inputs], [*[None] * len(inputs), "bXYZ"], "bHWC")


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
    **dict.fromkeys(("Fill", "Empty", "TruncatedNormal"), reshaping.to_shape(0)),
    **dict.fromkeys(("RandomUniform", "RandomUniformInt", "RandomStandardNormal"), reshaping.to_shape(0)),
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
    "Slice": reshaping.slice_,
    "Split": _along(1, 0),
    "SplitV": _along(0, 2),
    "Squeeze": _squeeze,
    "StridedSlice": reshaping.strided_slice,
    "StridedSliceGrad": reshaping.strided_slice_grad,
    "Tile": reshaping.tile,
    "TopKV2": _top_k,
    "Transpose": _transpose,
    "Unique": reshaping.unique,
    "Unpack": _unpack,
}

"""Running an op on padded tensors by labelling their axes, as an einsum does.

Axes with one label have one size. The padding is filled with what the
op ignores, the op's plain function is called, and each axis of a result gets the size of its label. An axis with a
capital label may not be padded.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import zip_longest
from typing import Any

import jax.numpy as jnp
import numpy as np

from ferry_graph.engine.context import Context
from ferry_graph.engine.dynamic.masking import Dim, common, data_of, dims, masked, padded
from ferry_graph.engine.merging import resized
from ferry_graph.values import DROPPED, NotStatic, Tensor

Labels = Sequence[Hashable]

LOWEST, HIGHEST = "lowest", "highest"

# `*` stands for any number of leading axes, and `-` for an input that is not padded. Nor may be any axis or input
# after those that are labelled. Then come the fills that are not 0.
PATTERNS: dict[str, tuple[Any, ...]] = {
    "L2Loss": ("*->",),
    "Softmax": ("*c->*c", LOWEST),
    "LogSoftmax": ("*c->*c", LOWEST),
    "SoftmaxCrossEntropyWithLogits": ("bC,bC->b,bC",),
    "SparseSoftmaxCrossEntropyWithLogits": ("bc,b->b,bc", LOWEST),
    "InTopK": ("bC,b->b",),
    "InTopKV2": ("bC,b,-->b",),
    "Cumsum": ("*,-->*",),
    "Cumprod": ("*,-->*", 1),
    "Where": ("*->",),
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
    "NonMaxSuppression": ("bK,b,-->", 0, -np.inf),
    "NonMaxSuppressionV2": ("bK,b,-,-->", 0, -np.inf),
    "NonMaxSuppressionV3": ("bK,b,-,-,-->", 0, -np.inf),
    **dict.fromkeys(("Multinomial", "StatelessMultinomial"), ("bc->b", LOWEST)),
    **{f"Segment{kind}": ("n,n->", 0, DROPPED) for kind in ("Sum", "Prod", "Max", "Min", "Mean")},
    **{
        f"SparseSegment{kind}{told}": ("m,n,n->", 0, DROPPED, DROPPED)
        for kind in ("Sum", "Mean", "SqrtN")
        for told in ("", "WithNumSegments")
    },
    **{f"SparseDenseCwise{kind}": ("n,n->n",) for kind in ("Add", "Mul", "Div")},
    **dict.fromkeys(("SparseTensorDenseAdd", "SparseSlice"), ("n,n->", DROPPED)),
    **dict.fromkeys(("SparseReorder", "SparseSoftmax"), ("n,n->n", DROPPED)),
    "SparseReshape": ("n->n,",),
    "SparseFillEmptyRowsGrad": ("n,m->n,", DROPPED),
    "CTCGreedyDecoder": ("tBC,B->",),
    "CTCLoss": ("tB,n,n->B,tB", 0, DROPPED),
}


def labelled(
    context: Context, inputs: Sequence[Any], labels: Sequence[Labels | None], fills: Sequence[Any]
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
            if not str(label)[0].isupper() and not is_one(dim):
                axes.setdefault(label, []).append(dim)
    sizes = {
        label: common(context, each)
        for label, each in axes.items()
        if any(dim.size is not None for dim in each)
    }
    arrays = []
    for at, (value, names) in enumerate(zip(inputs, labels, strict=True)):
        if names and any(label in sizes for label in names):
            own = [
                dim if is_one(dim) else sizes.get(label, dim)
                for label, dim in zip(names, dims(value), strict=True)
            ]
            data = resized(data_of(value), tuple(dim.capacity for dim in own))
            value = masked(
                padded(data, [dim.size for dim in own]), _fill(data, fills[at] if at < len(fills) else 0)
            )
        arrays.append(value)
    return context.call(arrays), sizes


def run_labelled(
    context: Context,
    inputs: Sequence[Any],
    labels: Sequence[Labels | None],
    *results: Labels,
    fills: Sequence[Any] = (),
) -> list[Tensor]:
    """The last of `results` labels all further results too."""
    outputs, sizes = labelled(context, inputs, labels, fills)
    return [sized(each, results[min(at, len(results) - 1)], sizes) for at, each in enumerate(outputs)]


def sized(result: Any, labels: Labels, sizes: dict[Hashable, Dim]) -> Tensor:
    own = [dim.size for dim in dims(result)]
    found = [sizes[label].size if label in sizes else None for label in _completed(labels, result)]
    return padded(
        data_of(result), [mine if size is None else size for size, mine in zip(found, own, strict=True)]
    )


def check_within(context: Context, indices: Any, axes: Sequence[Dim]) -> None:
    """The op itself sees only these axes' capacities. With several, the last axis of `indices` holds coordinates."""
    if context.checks_indices and any(dim.size is not None for dim in axes):
        lengths = jnp.array([dim.length for dim in axes])
        context.check((masked(indices, -1) < lengths).all(), "an index is out of range")


def _completed(labels: Labels, value: Any) -> Labels:
    rank = len(dims(value))
    return [*labels, *"X" * rank][:rank]


def is_one(dim: Dim) -> bool:
    return dim.size is None and dim.capacity == 1


def _fill(data: Tensor, fill: Any) -> Any:
    if not isinstance(fill, str):
        return fill
    if data.dtype.kind not in "iu":
        return -np.inf if fill == LOWEST else np.inf
    limits = np.iinfo(jnp.asarray(data).dtype)
    return limits.min if fill == LOWEST else limits.max


def axes_of(value: Any, prefix: str = "") -> list[Hashable]:
    """Labels that count from the last axis, as broadcasting does."""
    return [f"{prefix}{axis}" for axis in range(-len(dims(value)), 0)]


def by_pattern(context: Context, inputs: Sequence[Any], pattern: str, *fills: Any) -> list[Tensor]:
    given, made = (side.split(",") for side in pattern.rsplit("->", 1))
    many = axes_of(inputs[0])[len(given[0]) - 1 :] if "*" in pattern else []
    given_labels, made_labels = (
        [[*many, *each[1:]] if each[:1] == "*" else list(each.strip("-")) for each in side]
        for side in (given, made)
    )
    return run_labelled(context, inputs, given_labels, *made_labels, fills=fills)

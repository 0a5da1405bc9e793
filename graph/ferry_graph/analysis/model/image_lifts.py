"""TensorFlow's ops on images as terms, with the channels last."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ferry_graph.analysis.model import terms
from ferry_graph.analysis.model.lifts import LIFTS, Lift, NotLifted, call, ints, lifts
from ferry_graph.analysis.model.sizes import (
    combine,
    product,
)
from ferry_graph.analysis.model.terms import INT, Term, const, elementwise, make, reshape
from ferry_graph.graph import Node


def _channels_last(function: Callable[..., Any], image: int = 0) -> Lift:
    """Flax's layers take NHWC. Between two of them, the transposes cancel."""

    def lift(node: Node, *args: Term) -> Term | list[Term]:
        rank = args[image].rank
        is_first = node.attrs.get("data_format", "").startswith("NC") and rank > 2
        axes = [0, *range(2, rank), 1] if is_first else list(range(rank))
        given = [terms.transpose(arg, axes) if at == image else arg for at, arg in enumerate(args)]
        results = function(node, lambda sizes: tuple(sizes[axis] for axis in axes[1:-1]), *given)
        first, *others = results if isinstance(results, list) else [results]
        return [terms.transpose(first, np.argsort(axes).tolist()), *others]

    return lift


Spatial = Callable[[Sequence[Any]], tuple[Any, ...]]  # takes the entries for an image's own axes


def _windows(x: Term, window: Sequence[int], strides: Sequence[int], padding: Any) -> list[int]:
    """How many fit along each axis."""
    sizes = []
    for at, (size, span, stride) in enumerate(zip(x.shape[1:-1], window, strides, strict=True)):
        room = 0 if padding == "SAME" else 1 - span + (0 if padding == "VALID" else sum(padding[at]))
        sizes.append(combine("floordiv", combine("add", size, room + stride - 1), stride))
    return sizes


def _conv(node: Node, spatial: Spatial, x: Term, kernel: Term) -> Term:
    strides, padding = spatial(node.attrs["strides"]), node.attrs["padding"]
    dilation = spatial(node.attrs.get("dilations") or [1] * x.rank)
    if padding == "EXPLICIT":
        padding = spatial(list(zip(*[iter(node.attrs["explicit_paddings"])] * 2, strict=True)))
    if node.op.startswith("Depthwise"):
        kernel = reshape(kernel, (*kernel.shape[:2], 1, -1))
    window = [(size - 1) * rate + 1 for size, rate in zip(kernel.shape[:-2], dilation, strict=True)]
    shape = (x.shape[0], *_windows(x, window, strides, padding), kernel.shape[-1])
    return make("conv", [x, kernel], shape, x.dtype, strides=strides, padding=padding, dilation=dilation)


def _conv_transpose(node: Node, spatial: Spatial, sizes: Term, kernel: Term, x: Term) -> Term:
    strides, padding = spatial(node.attrs["strides"]), node.attrs["padding"]
    extra = [
        0 if padding == "SAME" else max(span - stride, 0)
        for span, stride in zip(kernel.shape, strides, strict=False)
    ]
    full = [
        combine("add", product(pair), more) for *pair, more in zip(x.shape[1:-1], strides, extra, strict=True)
    ]
    if set(node.attrs.get("dilations", ())) - {1}:
        raise NotLifted("it is dilated")
    y = make(
        "conv_transpose",
        [x, kernel],
        (x.shape[0], *full, kernel.shape[-2]),
        x.dtype,
        strides=strides,
        padding=padding,
    )
    if (wanted := list(spatial(ints(sizes)))) == full:
        return y
    if padding != "SAME":
        widths = ((0, 0), *((0, new - old) for new, old in zip(wanted, full, strict=True)), (0, 0))
        return make("pad", [y], (y.shape[0], *wanted, y.shape[-1]), y.dtype, widths=widths, mode="constant")
    # A smaller output means that the convolution that this one undoes had more padding.
    spans = zip(kernel.shape, strides, full, wanted, strict=False)
    starts = [
        max(span - stride + old - new, 0) // 2 - max(span - stride, 0) // 2
        for span, stride, old, new in spans
    ]
    return terms.index(
        y,
        [slice(None), *(slice(at, combine("add", new, at)) for at, new in zip(starts, wanted, strict=True))],
    )


def _pool(node: Node, spatial: Spatial, x: Term) -> Term:
    window, strides, padding = (
        spatial(node.attrs["ksize"]),
        spatial(node.attrs["strides"]),
        node.attrs["padding"],
    )
    if np.prod(window) != np.prod(node.attrs["ksize"]):
        raise NotLifted("it pools over channels")
    if set(window) == {1}:
        return terms.index(
            x, [slice(None), *(slice(None, None, None if step == 1 else step) for step in strides)]
        )
    shape = (x.shape[0], *_windows(x, window, strides, padding), x.shape[-1])
    op = "max_pool" if node.op.startswith("Max") else "avg_pool"
    return make(op, [x], shape, x.dtype, window=window, strides=strides, padding=padding)


def _batch_norm(
    node: Node, _: Spatial, x: Term, scale: Term, offset: Term, mean: Term, variance: Term
) -> list[Term]:
    """The variance that it hands out, for the moving average, is the unbiased one."""
    unbiased = variance
    if node.attrs.get("is_training", True):
        axes = range(x.rank - 1)
        mean = terms.reduce("mean", x, axes)
        variance = terms.reduce("mean", elementwise("square", elementwise("sub", x, mean)), axes)
        count = make("cast", [const(product(x.shape[:-1]), INT)], (), x.dtype)
        unbiased = elementwise("mul", variance, elementwise("div", count, elementwise("sub", count, 1.0)))
    root = elementwise("rsqrt", elementwise("add", variance, node.attrs.get("epsilon", 1e-4)))
    scaled = elementwise("mul", elementwise("mul", elementwise("sub", x, mean), root), scale)
    return [elementwise("add", scaled, offset), mean, unbiased]


LIFTS |= dict.fromkeys(("Conv2D", "Conv3D", "DepthwiseConv2dNative"), _channels_last(_conv))
LIFTS |= dict.fromkeys(("MaxPool", "AvgPool", "MaxPool3D", "AvgPool3D"), _channels_last(_pool))
LIFTS |= dict.fromkeys(
    ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), _channels_last(_batch_norm)
)
LIFTS["Conv2DBackpropInput"] = _channels_last(_conv_transpose, image=2)
LIFTS["BiasAdd"] = _channels_last(lambda node, _, x, bias: elementwise("add", x, bias))


@lifts("LRN")
def _local_response_norm(node: Node, x: Term) -> Term:
    defaults = {"depth_radius": 5, "bias": 1.0, "alpha": 1.0, "beta": 0.5}
    return call(
        "local_response_norm",
        [x],
        x.shape,
        **{key: node.attrs.get(key, usual) for key, usual in defaults.items()},
    )


@lifts("ResizeNearestNeighbor", "ResizeBilinear")
def _resize(node: Node, x: Term, size: Term) -> Term:
    """jax.image.resize puts pixels at their centres, which TF1 does only if asked, or when it repeats them."""
    sizes, corners = tuple(ints(size)), node.attrs.get("align_corners", False)
    shape, method = (x.shape[0], *sizes, x.shape[3]), "bilinear" if node.op == "ResizeBilinear" else "nearest"
    repeats = method == "nearest" and all(
        new % old == 0 for new, old in zip(sizes, x.shape[1:3], strict=True)
    )
    if node.attrs.get("half_pixel_centers") or (repeats and not corners):
        return call("jax.image.resize", [x], shape, shape, method, antialias=False)
    return call("resize_as_tf1", [x], shape, sizes, method, align_corners=corners)


def _rearranged(node: Node, _: Spatial, x: Term) -> Term:
    block, (rows, *sides, depth) = node.attrs["block_size"], x.shape
    if node.op == "DepthToSpace":
        return call(
            "depth_to_space", [x], (rows, *(product([n, block]) for n in sides), depth // block**2), block
        )
    shape = (rows, *(combine("floordiv", n, block) for n in sides), depth * block**2)
    return call("space_to_depth", [x], shape, block)


LIFTS |= dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _channels_last(_rearranged))


@lifts("SpaceToBatchND")
def _space_to_batch(node: Node, x: Term, block: Term, paddings: Term) -> Term:
    rates, flat = tuple(ints(block)), ints(paddings)
    widths = tuple(zip(flat[::2], flat[1::2], strict=True))
    sizes = [(size + sum(pair)) // rate for size, pair, rate in zip(x.shape[1:], widths, rates, strict=False)]
    shape = (product([*rates, x.shape[0]]), *sizes, *x.shape[1 + len(rates) :])
    return make("space_to_batch", [x], shape, x.dtype, rates=rates, widths=widths)


@lifts("BatchToSpaceND")
def _dilated_conv(node: Node, y: Term, block: Term, crops: Term) -> Term:
    """TF1 dilates a convolution by moving pixels into the batch and back."""
    conv = y.behind("reshape")
    if conv.op != "conv" or (moved := conv.args[0].behind("reshape")).op != "space_to_batch":
        raise NotLifted("it is not part of a dilated convolution")
    x, cropped, rates = moved.args[0], ints(crops), moved["rates"]
    kernel = reshape(conv.args[1], conv.args[1].shape[-x.rank :])
    padding = tuple(
        (low - cropped[2 * at], high - cropped[2 * at + 1]) for at, (low, high) in enumerate(moved["widths"])
    )
    window = [(size - 1) * rate + 1 for size, rate in zip(kernel.shape[:-2], rates, strict=True)]
    strides = (1,) * len(rates)
    shape = (x.shape[0], *_windows(x, window, strides, padding), kernel.shape[-1])
    return make("conv", [x, kernel], shape, x.dtype, strides=strides, padding=padding, dilation=rates)

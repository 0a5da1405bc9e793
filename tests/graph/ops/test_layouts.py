"""What TF 1.15 has no CPU kernel for is compared with its own equivalent: channels last, or a filter with holes."""

import jax
import numpy as np
import pytest

from ferry_graph.graph import Node
from support.op_cases import assert_same, run_op
from support.op_families import BFLOAT16, Draw

DRAW = Draw(0)
X, DY, FILTERS = DRAW.floats(2, 6, 8, 4), DRAW.floats(2, 3, 8, 4), DRAW.floats(3, 2, 4, 4)
VECTOR = DRAW.positive(4)
MOVES = {"strides": (1, 2, 1, 1), "padding": "SAME"}
WINDOW = MOVES | {"ksize": (1, 3, 2, 1)}
EXPLICIT = MOVES | {
    "padding": "EXPLICIT",
    "explicit_paddings": (0, 0, 2, 1, 0, 2, 0, 0),
    "dilations": (1, 2, 2, 1),
}
SHAPE = np.int32(X.shape)


def run(op, inputs, **attributes):
    node, floats = (
        Node("node", op, (), (), attributes),
        {i: x for i, x in enumerate(inputs) if x.dtype.kind == "f"},
    )
    return jax.jit(lambda floats: run_op(node, [floats.get(i, x) for i, x in enumerate(inputs)]))(floats)


CHANNELS_FIRST = {
    "Conv2D": ([X, FILTERS], EXPLICIT),
    "Conv2DBackpropInput": ([SHAPE, FILTERS, DY], EXPLICIT),
    "Conv2DBackpropFilter": ([X, np.int32(FILTERS.shape), DY], EXPLICIT),
    "DepthwiseConv2dNative": ([X, FILTERS], MOVES),
    "DepthwiseConv2dNativeBackpropInput": ([SHAPE, FILTERS[..., :1], DY], MOVES),
    "DepthwiseConv2dNativeBackpropFilter": ([X, np.int32([3, 2, 4, 1]), DY], MOVES),
    "MaxPool": ([X], WINDOW),
    "MaxPoolGrad": ([X, DY, DY], WINDOW),
    "AvgPool": ([X], WINDOW),
    "AvgPoolGrad": ([SHAPE, DY], WINDOW),
    "FusedBatchNormV3": ([X, *[VECTOR] * 4], {}),
    "FusedBatchNormGradV3": ([X, X, *[VECTOR] * 4], {}),
    "SpaceToDepth": ([X], {"block_size": 2}),
    "DepthToSpace": ([X], {"block_size": 2}),
}


@pytest.mark.parametrize("op", CHANNELS_FIRST)
def test_channels_first(op):
    inputs, attributes = CHANNELS_FIRST[op]
    order = [0, 3, 1, 2]
    moved = [x.transpose(order) if x is X or x is DY else x[order] if x is SHAPE else x for x in inputs]
    per_axis = {
        name: tuple(np.reshape(value, (4, -1))[order].ravel().tolist())
        for name, value in attributes.items()
        if isinstance(value, tuple)
    }
    first, *others = run(op, moved, **attributes | per_axis, data_format="NCHW")
    first = first if op.endswith("Filter") else first.transpose(0, 2, 3, 1)
    assert_same([first, *others], run(op, inputs, **attributes), None, op)


@pytest.mark.parametrize(
    ("op", "filters"), [("Conv2D", FILTERS), ("DepthwiseConv2dNative", FILTERS[..., :1])]
)
def test_dilation_is_a_filter_with_holes(op, filters):
    holed = np.zeros((5, 4, *filters.shape[2:]), np.float32)
    holed[::2, ::3] = filters

    def all_three(filters, **attributes):
        return [
            *run(op, [X, filters], **MOVES, **attributes),
            *run(f"{op}BackpropInput", [SHAPE, filters, DY], **MOVES, **attributes),
            *run(f"{op}BackpropFilter", [X, np.int32(filters.shape), DY], **MOVES, **attributes),
        ]

    *expected, by_filter = all_three(holed)
    assert_same(all_three(filters, dilations=(1, 2, 3, 1)), [*expected, by_filter[::2, ::3]], None, op)


ON_ACCELERATORS = {
    **{op: CHANNELS_FIRST[op] for op in CHANNELS_FIRST if op.startswith("Depthwise") or "PoolGrad" in op},
    "MaxPoolGrad": ([np.round(X), DY, DY], WINDOW),
    "Conv2DBackpropFilter": ([X, np.int32([1, 1, 4, 4]), DY], MOVES),
    "ResizeBilinear": ([X, np.int32([9, 5])], {}),
    "ResizeNearestNeighborGrad": ([X, np.int32([3, 4])], {}),
}


@pytest.mark.parametrize("op", ON_ACCELERATORS)
def test_the_form_for_accelerators_agrees_with_that_for_the_cpu(op, monkeypatch):
    inputs, attributes = ON_ACCELERATORS[op]
    expected = run(op, inputs, **attributes)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert_same(run(op, inputs, **attributes), expected, None, op)


@pytest.mark.parametrize("op", ["Conv2DBackpropFilter", "DepthwiseConv2dNative", "FusedBatchNormGradV3"])
def test_bfloat16_is_near_float32(op):
    inputs, attributes = CHANNELS_FIRST[op]
    narrow = [x.astype(BFLOAT16) if x.ndim == 4 else x for x in inputs]
    expected = run(op, inputs, **attributes)[0].astype(BFLOAT16)
    assert_same(run(op, narrow, **attributes)[:1], [expected], None, op)


def test_a_grouped_convolution_is_one_for_each_group():
    filters = FILTERS[:, :, :2]
    halves = [
        run("Conv2D", [X[..., part], filters[..., part]], **MOVES)[0] for part in (slice(2), slice(2, 4))
    ]
    assert_same(run("Conv2D", [X, filters], **MOVES), [np.concatenate(halves, -1)], None, "Conv2D")


def test_tensorflow_2s_batch_norm_averages_its_statistics():
    _, mean, variance, *_ = run("FusedBatchNormV3", [X, *[VECTOR] * 4], exponential_avg_factor=0.25)
    of_batch = X.mean((0, 1, 2)), X.var((0, 1, 2), ddof=1)
    assert_same([mean, variance], [0.75 * VECTOR + 0.25 * each for each in of_batch], None, "statistics")


def test_channels_first_in_three_dimensions():
    x, filters, dy = X[:, None], FILTERS[None], DY[:, None]
    moves = {"strides": (1, 1, 2, 1, 1), "padding": "SAME"}
    window = moves | {"ksize": (1, 1, 3, 2, 1)}
    pooled, shape, order = run("MaxPool3D", [x], **window)[0], np.int32(x.shape), [0, 4, 1, 2, 3]
    for op, inputs, attributes in (
        ("Conv3D", [x, filters], moves),
        ("Conv3DBackpropInputV2", [shape, filters, dy], moves),
        ("MaxPool3DGrad", [x, np.asarray(pooled), dy], window),
        ("AvgPool3DGrad", [shape, dy], window),
    ):
        moved = [
            each if each is filters else each[order] if each is shape else each.transpose(order)
            for each in inputs
        ]
        per_axis = {
            name: tuple(np.take(value, order).tolist())
            for name, value in attributes.items()
            if name != "padding"
        }
        (ours,) = run(op, moved, **attributes | per_axis, data_format="NCDHW")
        assert_same([ours], [run(op, inputs, **attributes)[0].transpose(order)], None, op)

"""Convolutions in two and three dimensions, and their gradient ops. TensorFlow builds 1-D ones from these."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ferry_graph.ops.arrays import channel_axis
from ferry_graph.ops.maths import widened
from ferry_graph.ops.nn import other_axes
from ferry_graph.ops.registry import op
from ferry_graph.ops.windows import Sizes, Window
from ferry_graph.values import Tensor, ints

Convolution = Callable[..., Tensor]


def _convolution(*names: str) -> Callable[[Convolution], Convolution]:
    """Register a function whose last arguments are a `Window` and a layout."""

    def register(function: Convolution) -> Convolution:
        @op(*names)
        def run(
            *inputs: Tensor,
            strides: Sizes,
            padding: str,
            explicit_paddings: Sizes = (),
            data_format: str = "",
            dilations: Sizes = (),
        ) -> Tensor:
            layout = data_format or ("NHWC" if len(strides) == 4 else "NDHWC")
            # The second input is the filters, or for their gradient their shape.
            spans = (ints(inputs[1]) if inputs[1].ndim == 1 else inputs[1].shape)[:-2]
            sizes = (1, 1, *spans) if channel_axis(layout) == 1 else (1, *spans, 1)
            edges = list(zip(explicit_paddings[::2], explicit_paddings[1::2], strict=True))
            return function(*inputs, Window(sizes, strides, edges or padding, dilations), layout)

        return function

    return register


def _spatial(values: Sequence[Any], layout: str) -> Sequence[Any]:
    return values[2:] if channel_axis(layout) == 1 else values[1:-1]


@_convolution("Conv2D", "Conv3D")
def convolve(x: Tensor, filters: Tensor, window: Window, layout: str) -> Tensor:
    """Filters with fewer input channels than `x` make a grouped convolution."""
    groups = x.shape[channel_axis(layout)] // filters.shape[-2]
    # Where the filter is larger than the image, XLA swaps the two, and then has no fast CPU kernel: 50 times slower.
    is_tiny = math.prod(_spatial(x.shape, layout)) <= math.prod(window.sizes) * math.prod(window.strides)
    if is_tiny and groups == 1 and window.is_faster_sliced():
        weights_PCO = filters.reshape(-1, *filters.shape[-2:])
        return jnp.einsum(
            f"P{layout},PCO->{layout.replace('C', 'O')}", jnp.stack(window.slices(x)), weights_PCO
        )
    return lax.conv_general_dilated(
        x,
        filters,
        _spatial(window.strides, layout),
        _spatial(window.edges(x.shape), layout),
        rhs_dilation=_spatial(window.rates, layout) or None,
        dimension_numbers=(layout, f"{_spatial(layout, layout)}IO", layout),
        feature_group_count=groups,
    )


def _pixels(x: Tensor, layout: str) -> Tensor:
    """A matrix with a column for each channel. XLA's CPU back end multiplies those faster than it does images."""
    x = jnp.moveaxis(x, channel_axis(layout), -1)
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _transposed(linear: Callable[[Tensor], Tensor], shape: Sizes, dy: Tensor) -> Tensor:
    """A convolution is linear in each operand, so its two gradient ops are its transposes."""
    return jax.linear_transpose(linear, jax.ShapeDtypeStruct(shape, dy.dtype))(dy)[0]


@_convolution("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def input_grad(shape: Tensor, filters: Tensor, dy: Tensor, window: Window, layout: str) -> Tensor:
    return _transposed(lambda x: convolve(x, filters, window, layout), ints(shape), dy)


@_convolution("Conv2DBackpropFilter", "Conv3DBackpropFilterV2")
def filter_grad(x: Tensor, shape: Tensor, dy: Tensor, window: Window, layout: str) -> Tensor:
    if (
        window.is_faster_sliced()
        and len(window.places) == 1
        and ints(shape)[-2] == x.shape[channel_axis(layout)]
    ):
        pixels = _pixels(window.slices(x)[0], layout), _pixels(dy, layout)
        return lax.dot_general(*pixels, (([0], [0]), ([], []))).reshape(ints(shape))
    return _transposed(lambda filters: convolve(x, filters, window, layout), ints(shape), dy)


# Their first versions took the operand, and not its shape.
@_convolution("Conv3DBackpropInput")
def old_input_grad(x: Tensor, filters: Tensor, dy: Tensor, window: Window, layout: str) -> Tensor:
    return input_grad(np.array(x.shape), filters, dy, window, layout)


@_convolution("Conv3DBackpropFilter")
def old_filter_grad(x: Tensor, filters: Tensor, dy: Tensor, window: Window, layout: str) -> Tensor:
    return filter_grad(x, np.array(filters.shape), dy, window, layout)


# A depthwise filter is [height, width, channels, multiplier]. Channel c makes the outputs from c * multiplier on.


def _weights(filters: Tensor, layout: str) -> Tensor:
    """For each place in the window, weights that broadcast against the output."""
    weights = widened(filters).reshape(filters.shape[0] * filters.shape[1], -1)
    return weights[..., None, None] if channel_axis(layout) == 1 else weights


@_convolution("DepthwiseConv2dNative")
def depthwise(x: Tensor, filters: Tensor, window: Window, layout: str) -> Tensor:
    if not window.is_faster_sliced():
        return convolve(x, filters.reshape(*filters.shape[:2], 1, -1), window, layout)
    slices = window.slices(jnp.repeat(x, filters.shape[3], channel_axis(layout)))
    return functools.reduce(jnp.add, map(jnp.multiply, slices, _weights(filters, layout))).astype(x.dtype)


@_convolution("DepthwiseConv2dNativeBackpropInput")
def depthwise_input_grad(shape: Tensor, filters: Tensor, dy: Tensor, window: Window, layout: str) -> Tensor:
    if not window.is_faster_sliced() or filters.shape[3] > 1:
        return _transposed(lambda x: depthwise(x, filters, window, layout), ints(shape), dy)
    return window.spread(dy, list(_weights(filters, layout)), ints(shape)).astype(dy.dtype)


@_convolution("DepthwiseConv2dNativeBackpropFilter")
def depthwise_filter_grad(x: Tensor, shape: Tensor, dy: Tensor, window: Window, layout: str) -> Tensor:
    if not window.is_faster_sliced():
        return _transposed(lambda filters: depthwise(x, filters, window, layout), ints(shape), dy)

    # XLA writes out each product that it reduces. So they are added up image by image, in the cache, and reduced once.
    def add_image(totals: list[Tensor], image: tuple[Tensor, Tensor]) -> tuple[list[Tensor], None]:
        parts = window.slices(jnp.repeat(image[0], ints(shape)[3], channel_axis(layout)))
        return [total + part * widened(image[1]) for total, part in zip(totals, parts, strict=True)], None

    zeros = widened(jnp.zeros((1, *dy.shape[1:]), dy.dtype))
    totals, _ = lax.scan(add_image, [zeros] * len(window.places), (x[:, None], dy[:, None]))
    return (
        jnp.stack([each.sum(other_axes(4, layout)) for each in totals]).reshape(ints(shape)).astype(dy.dtype)
    )

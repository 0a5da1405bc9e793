"""Convolutions in two and three dimensions, and their gradient ops. TensorFlow builds 1-D ones from these."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax

from ferry_graph.ops.arrays import channel_axis
from ferry_graph.ops.registry import op
from ferry_graph.values import Tensor, ints


def spatial(values: Sequence[Any], data_format: str) -> tuple[Any, ...]:
    """Of one value for each axis, those that are not for the batch or the channels."""
    return tuple(values[2:] if channel_axis(data_format) == 1 else values[1:-1])


@dataclass(frozen=True)
class Geometry:
    """How a filter moves over the spatial axes."""

    layout: str
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: str | tuple[tuple[int, int], ...]


def convolve(x: Tensor, filters: Tensor, geometry: Geometry) -> Tensor:
    """Filters with fewer input channels than `x` make a grouped convolution."""
    layout = geometry.layout
    return lax.conv_general_dilated(
        x,
        filters,
        geometry.strides,
        geometry.padding,
        rhs_dilation=geometry.dilations,
        dimension_numbers=(layout, "".join(spatial(layout, layout)) + "IO", layout),
        feature_group_count=x.shape[channel_axis(layout)] // filters.shape[-2],
    )


def convolve_depthwise(x: Tensor, filters: Tensor, geometry: Geometry) -> Tensor:
    return convolve(x, filters.reshape(*filters.shape[:2], 1, -1), geometry)


def _register(forward: Callable[..., Tensor], name: str, by_input: str, by_filter: str) -> None:
    """A convolution is linear in each operand, so its two gradient ops are its transposes."""

    def input_grad(shape: Tensor, filters: Tensor, dy: Tensor, geometry: Geometry) -> Tensor:
        x = jax.ShapeDtypeStruct(ints(shape), dy.dtype)
        return jax.linear_transpose(lambda x: forward(x, filters, geometry), x)(dy)[0]

    def filter_grad(x: Tensor, shape: Tensor, dy: Tensor, geometry: Geometry) -> Tensor:
        filters = jax.ShapeDtypeStruct(ints(shape), dy.dtype)
        return jax.linear_transpose(lambda filters: forward(x, filters, geometry), filters)(dy)[0]

    op(name)(_with_geometry(forward))
    op(by_input)(_with_geometry(input_grad))
    op(by_filter)(_with_geometry(filter_grad))


def _with_geometry(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(
        *inputs: Tensor,
        strides: tuple[int, ...],
        padding: str,
        explicit_paddings: tuple[int, ...] = (),
        data_format: str = "",
        dilations: tuple[int, ...] = (),
    ) -> Tensor:
        layout = data_format or ("NHWC" if len(strides) == 4 else "NDHWC")
        explicit = spatial(list(zip(explicit_paddings[::2], explicit_paddings[1::2], strict=True)), layout)
        rates = spatial(dilations or (1,) * len(strides), layout)
        return function(*inputs, Geometry(layout, spatial(strides, layout), rates, explicit or padding))

    return run


_register(convolve, "Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter")
_register(convolve, "Conv3D", "Conv3DBackpropInputV2", "Conv3DBackpropFilterV2")
_register(
    convolve_depthwise,
    "DepthwiseConv2dNative",
    "DepthwiseConv2dNativeBackpropInput",
    "DepthwiseConv2dNativeBackpropFilter",
)

import numpy as np

from support.op_cases import case, const
from support.op_families import compared


def with_gradients(draw, name, x, filters, channels, version="", **attributes):
    """A convolution and its two gradient ops."""
    sizes = []
    for axis, size in enumerate(x.shape[1:-1], 1):
        span = (filters.shape[axis - 1] - 1) * attributes.get("dilations", [1] * 5)[axis] + 1
        size += sum(attributes.get("explicit_paddings", [])[2 * axis : 2 * axis + 2])
        sizes.append(
            -(-(size if attributes["padding"] == "SAME" else size - span + 1) // attributes["strides"][axis])
        )
    dy = draw.floats(len(x), *sizes, channels, dtype=x.dtype)
    yield case(name, input=x, filter=filters, **attributes)
    attributes["out_backprop"] = dy
    yield case(f"{name}BackpropInput{version}", input_sizes=const(x.shape), filter=filters, **attributes)
    yield case(f"{name}BackpropFilter{version}", input=x, filter_sizes=const(filters.shape), **attributes)


@compared()
def test_two_dimensions(draw):
    for padding in ("SAME", "VALID", "EXPLICIT") * 3:
        x, filters = draw.floats(2, *draw.sizes(2, 4, 9), 3), draw.floats(*draw.sizes(2), 3, 2)
        explicit = {"explicit_paddings": [0, 0, *draw.sizes(4, 0, 3), 0, 0]} if padding == "EXPLICIT" else {}
        strides = [1, *draw.sizes(2, 1, 4), 1]
        yield from with_gradients(draw, "Conv2D", x, filters, 2, strides=strides, padding=padding, **explicit)
    x, filters = x.astype(np.float16), filters.astype(np.float16)
    yield case("Conv2D", input=x, filter=filters[:1, :1], strides=strides, padding="SAME")


@compared()
def test_dilations(draw):
    """TF 1.15's CPU has no dilated gradients; test_layouts.py has those."""
    for padding in ("SAME", "VALID"):
        x, filters = draw.floats(2, 9, 8, 3), draw.floats(3, 2, 3, 2)
        yield case(
            "Conv2D", input=x, filter=filters, strides=[1] * 4, padding=padding, dilations=[1, 2, 3, 1]
        )


@compared()
def test_three_dimensions(draw):
    for padding in ("SAME", "VALID"):
        x, filters = draw.floats(2, *draw.sizes(3, 3, 6), 2), draw.floats(*draw.sizes(3, 1, 4), 2, 3)
        strides = [1, *draw.sizes(3, 1, 3), 1]
        yield from with_gradients(draw, "Conv3D", x, filters, 3, "V2", strides=strides, padding=padding)


@compared()
def test_depthwise(draw):
    for padding, stride, multiplier in (("SAME", 1, 1), ("SAME", 2, 2), ("VALID", 1, 3), ("VALID", 3, 1)):
        x, filters = draw.floats(2, *draw.sizes(2, 4, 9), 3), draw.floats(*draw.sizes(2, 2, 4), 3, multiplier)
        attributes = {"strides": [1, stride, stride, 1], "padding": padding}
        yield from with_gradients(draw, "DepthwiseConv2dNative", x, filters, 3 * multiplier, **attributes)

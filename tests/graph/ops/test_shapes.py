import numpy as np

from support.op_cases import case, const
from support.op_families import compared


@compared()
def test_shapes(draw):
    x = draw.floats(2, 1, 3, 1)
    for out_type in (np.int32, np.int64):
        yield case("Shape", input=x, out_type=out_type)
        yield case("Size", input=x, out_type=out_type)
        yield case("ShapeN", input=[x, x[0], draw.floats()], out_type=out_type)
    yield case("Rank", input=x)
    for shape in ([-1, 2], [6], [3, -1, 1]):
        yield case("Reshape", tensor=x, shape=const(shape))
    yield case("Reshape", tensor=draw.floats(0, 6), shape=const([-1, 3]))
    for axis in (0, -1, 2, [4]):
        yield case("ExpandDims", input=x, axis=const(axis))
    for axes in ([], [1], [-1, 1]):
        yield case("Squeeze", input=x, axis=axes)
    yield case("BroadcastTo", input=x, shape=const([2, 2, 4, 3, 1]))


@compared()
def test_shape_arithmetic(draw):
    for _ in range(40):
        whole = np.int32(draw.sizes(4, 0, 4))
        first, second = (const(np.where(draw.flags(4), whole, 1)[draw.ints(0, 5) :]) for _ in range(2))
        yield case("BroadcastGradientArgs", s0=first, s1=second)
        yield case("BroadcastArgs", s0=first, s1=second)
    for axis in (1, -1):
        yield case("ConcatOffset", concat_dim=const(axis), shape=[const([2, size]) for size in (3, 1, 4)])
    yield case("InvertPermutation", x=np.int32(draw.rng.permutation(6)))
    yield case("UnravelIndex", indices=draw.ints(0, 24, 5), dims=const([2, 3, 4]))
    yield case("DataFormatDimMap", x=np.arange(-4, 4, dtype=np.int32))
    yield case("DataFormatVecPermute", x=draw.ints(0, 99, 4, 2), src_format="NCHW", dst_format="NHWC")


@compared()
def test_made_from_a_shape(draw):
    for value in (draw.floats(), draw.flags(), const(3)):
        yield case("Fill", dims=const([2, 3]), value=value)
    yield case("Empty", shape=const([2, 3]), dtype=np.float32, init=True)
    for name in ("ZerosLike", "OnesLike"):
        yield case(name, x=draw.floats(2, 3))
    for bounds in (
        (0, 5, 1),
        (7, -3, -4),
        (2, 2, 1),
        (0.0, 1.0, 0.1),
        (3.0, 0.5, -0.75),
        np.int64([2**40, 2**41, 2**38]),
    ):
        yield case("Range", **dict(zip(("start", "limit", "delta"), map(const, bounds), strict=True)))
    for count in (7, 1):
        yield case("LinSpace", start=draw.floats(), stop=draw.floats(), num=const(count))
    for axis in (-1, 0, 1):
        indices = draw.ints(-1, 6, 2, 3, dtype=draw.one_of(np.int32, np.int64))
        yield case(
            "OneHot", indices=indices, depth=const(4), on_value=draw.floats(), off_value=const(0.5), axis=axis
        )

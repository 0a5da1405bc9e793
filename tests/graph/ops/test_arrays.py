import itertools

import numpy as np

from support.op_cases import case, const
from support.op_families import compared


@compared()
def test_joins_and_splits(draw):
    x, y = draw.floats(2, 6), draw.floats(2, 6)
    for axis in (0, 1, -1):
        yield case("Pack", values=[x, const(y)], axis=axis)
        yield case("Unpack", value=x, num=x.shape[axis], axis=axis)
        yield case("ConcatV2", values=[x, y, x], axis=const(axis))
        yield case("Concat", concat_dim=const(axis), values=[x, y])
        yield case("Split", axis=const(axis), value=x, num_split=2)
    yield case("ParallelConcat", values=[x[:1], y[:1]], shape=[2, 6])
    for sizes in ([1, 2, 3], [-1, 0, 2], [4, 1, -1]):
        yield case("SplitV", value=x, size_splits=const(sizes), axis=const(-1), num_split=3)


@compared()
def test_reordering(draw):
    x = draw.floats(3, 4, 5)
    yield case("Transpose", x=x, perm=const([2, 0, 1]))
    yield case("ConjugateTranspose", x=draw.complex(2, 3), perm=const([1, 0]))
    yield case("Tile", input=x, multiples=const([2, 1, 3]))
    yield case("Reverse", tensor=x, dims=const([True, False, True]))
    for axes in ([0, -1], []):
        yield case("ReverseV2", tensor=x, axis=const(axes))
    for batch, steps in itertools.permutations(range(3), 2):
        lengths = draw.ints(0, x.shape[steps] + 1, x.shape[batch], dtype=np.int64)
        yield case("ReverseSequence", input=x, seq_lengths=lengths, seq_dim=steps, batch_dim=batch)
    yield case("Roll", input=x, shift=np.int32([1, -7, 2]), axis=const([0, -1, 0]))
    yield case("Roll", input=x, shift=const(2), axis=const(1))


@compared()
def test_padding(draw):
    for _ in range(3):
        x, paddings = draw.floats(3, 4), draw.ints(0, 3, 2, 2)
        yield case("Pad", input=x, paddings=const(paddings))
        yield case("PadV2", input=x, paddings=const(paddings), constant_values=draw.floats())
        for mode in ("REFLECT", "SYMMETRIC"):
            yield case("MirrorPad", input=x, paddings=const(paddings), mode=mode)
            dy = draw.floats(*(x.shape + paddings.sum(1)))
            yield case("MirrorPadGrad", input=dy, paddings=const(paddings), mode=mode)


@compared()
def test_space_batch_and_depth(draw):
    for blocks, edges in (([2, 3], [[1, 0], [0, 2]]), ([4], [[2, 1]])):
        shape, edges = const(blocks), const(edges)
        yield case("SpaceToBatchND", input=draw.floats(2, 5, 4, 2), block_shape=shape, paddings=edges)
        yield case("BatchToSpaceND", input=draw.floats(12, 3, 2, 2), block_shape=shape, crops=edges)
    edges = const([[1, 0], [0, 2]])
    yield case("SpaceToBatch", input=draw.floats(2, 5, 4, 2), paddings=edges, block_size=2)
    yield case("BatchToSpace", input=draw.floats(8, 3, 2, 2), crops=edges, block_size=2)
    yield case("SpaceToDepth", input=draw.floats(2, 4, 6, 3), block_size=2)
    yield case("DepthToSpace", input=draw.floats(2, 2, 3, 8), block_size=2)

import numpy as np

from support.op_cases import case, const, variable
from support.op_families import compared

SHAPE = (4, 3, 5)


def encoded(index, wrap=const):
    """The inputs and attributes that TensorFlow makes of `x[index]`."""

    def mask(test):
        return sum(1 << i for i, each in enumerate(index) if test(each))

    spans = [
        each if isinstance(each, slice) else slice(each, each + 1) if isinstance(each, int) else slice(0, 0)
        for each in index
    ]
    return {
        "begin": wrap(np.int32([each.start or 0 for each in spans])),
        "end": wrap(np.int32([each.stop or 0 for each in spans])),
        "strides": const([each.step or 1 for each in spans]),
        "begin_mask": mask(lambda each: isinstance(each, slice) and each.start is None),
        "end_mask": mask(lambda each: isinstance(each, slice) and each.stop is None),
        "ellipsis_mask": mask(lambda each: each is ...),
        "new_axis_mask": mask(lambda each: each is None),
        "shrink_axis_mask": mask(lambda each: isinstance(each, int)),
    }


def random_index(draw):
    def bound():
        return draw.one_of(None, int(draw.ints(-6, 7)))

    index = [
        draw.one_of(int(draw.ints(-3, 3)), *[slice(bound(), bound(), draw.one_of(1, 1, 2, -1, -3))] * 2)
        for _ in range(draw.ints(1, 4))
    ]
    for extra in draw.one_of([], [...], [None], [None, ..., None]):
        index.insert(draw.ints(0, len(index) + 1), extra)
    return tuple(index)


def write(draw, index, wrap=const):
    x = draw.floats(*SHAPE)
    name = draw.one_of("StridedSliceAssign", "ResourceStridedSliceAssign", "TensorStridedSliceUpdate")
    target = {"input": x} if name.startswith("Tensor") else {"ref": variable(x)}
    return case(name, value=draw.floats(*x[index].shape), **target, **encoded(index, wrap))


@compared()
def test_every_mask(draw):
    for _ in range(30):
        x, index = draw.floats(*SHAPE), random_index(draw)
        yield case("StridedSlice", input=x, **encoded(index))
        yield case("StridedSlice", input=const(x), **encoded(index))
        yield case("StridedSliceGrad", shape=const(SHAPE), dy=draw.floats(*x[index].shape), **encoded(index))
        yield write(draw, index)


@compared()
def test_writing_at_an_index_that_depends_on_the_data(draw):
    for index in (np.s_[2,], np.s_[:, -1], np.s_[..., None, 3], np.s_[1, ::-2, -2]):
        yield write(draw, index, np.asarray)


@compared()
def test_plain_slices(draw):
    x = draw.floats(*SHAPE)
    yield case("Slice", input=x, begin=const([1, 0, 2]), size=const([2, -1, 3]))
    yield case("Slice", input=x, begin=const([4, 1, 2]), size=const([0, -1, -1]))

import numpy as np

from support.op_cases import case, const, variable
from support.op_families import compared


@compared()
def test_gathers(draw):
    x = draw.floats(3, 4, 5, 3)
    for axis, shape in ((0, (2, 4)), (-1, ()), (2, (6,)), (1, (0,))):
        yield case("GatherV2", params=x, indices=draw.ints(0, 3, *shape), axis=const(axis))
    for axis, batch_dims, shape in (
        (1, 1, (3, 2)),
        (2, 2, (3, 4, 2, 2)),
        (1, -1, (3, 6)),
        (2, 1, (3, 2)),
        (-1, 2, (3, 4, 2)),
    ):
        yield case(
            "GatherV2", params=x, indices=draw.ints(0, 3, *shape), axis=const(axis), batch_dims=batch_dims
        )
    yield case("Gather", params=const(x), indices=draw.ints(0, 3, 5, dtype=np.int64))
    for shape in ((5, 2), (4,), (2, 3, 1), (2, 0)):
        yield case("GatherNd", params=x, indices=draw.ints(0, 3, *shape))


@compared()
def test_row_scatters_with_duplicates(draw):
    x, indices = draw.floats(5, 3), draw.ints(0, 4, 2, 4)
    for how in ["Update", "Add", "Sub", "Mul", "Div", "Min", "Max"]:
        yield case(f"Scatter{how}", ref=variable(x), indices=indices, updates=draw.positive(2, 4, 3))
        yield case(f"ResourceScatter{how}", resource=variable(x), indices=indices[0], updates=draw.positive())
    for how in ["Update", "Add", "Sub"]:
        yield case(f"Inplace{how}", x=x, i=indices[0], v=draw.floats(4, 3))


@compared()
def test_scatters_by_coordinates_with_duplicates(draw):
    x = draw.floats(3, 2, 4)
    for depth in (1, 2, 3):
        changes = {"indices": draw.ints(0, 2, 2, 5, depth), "updates": draw.floats(2, 5, *x.shape[depth:])}
        yield case("ScatterNd", shape=const(x.shape), **changes)
        yield case("ScatterNdNonAliasingAdd", input=x, **changes)
        for how in ["Update", "Add", "Sub"]:
            yield case(f"TensorScatter{how}", tensor=x, **changes)
            yield case(f"{'Resource' * (depth % 2)}ScatterNd{how}", ref=variable(x), **changes)


@compared()
def test_stitching_and_partitioning(draw):
    order, data = np.int32(draw.rng.permutation(7)), [draw.floats(2, 2, 3), draw.floats(3, 3)]
    for name in ("DynamicStitch", "ParallelDynamicStitch"):
        yield case(name, indices=[const(order[:4].reshape(2, 2)), const(order[4:])], data=data)
    yield case(
        "DynamicStitch", indices=[const([0, 1, 2]), const(1)], data=[draw.ints(0, 99, 3), draw.ints(0, 99)]
    )
    for wrap in (np.asarray, const):
        partitions = wrap(draw.ints(0, 3, 2, 4))
        yield case("DynamicPartition", data=draw.floats(2, 4, 3), partitions=partitions, num_partitions=4)


@compared()
def test_finding(draw):
    for wrap in (np.asarray, const):
        for condition in (draw.flags(3, 4), draw.ties(6), np.zeros(3, bool)):
            yield case("Where", condition=wrap(condition))
        yield case("ListDiff", x=wrap(draw.ints(0, 6, 9)), y=wrap(draw.ints(0, 6, 3)))
    for x in (draw.ints(-3, 9, 20), draw.ties(9), np.int64([4]), np.int32([])):
        yield case("Unique", x=x)
        yield case("UniqueWithCounts", x=x, out_idx=np.int64)
    for axis in (0, -1):
        yield case("UniqueV2", x=draw.ints(0, 2, 7, 2), axis=const([axis]))
        yield case("UniqueWithCountsV2", x=draw.ints(0, 2, 2, 7), axis=const([axis]))

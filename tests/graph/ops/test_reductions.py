import itertools

import numpy as np

from support.op_cases import case, const
from support.op_families import BFLOAT16, BOTH, compared


@compared()
def test_reductions(draw):
    for name in ["Sum", "Mean", "Prod", "Max", "Min", "EuclideanNorm", "All", "Any"]:
        make = {"All": draw.flags, "Any": draw.flags, "EuclideanNorm": draw.positive}.get(name, draw.floats)
        for axes in ([0, 2], [], -1, [1, -2], [0, 1, 2]):
            yield case(name, input=make(*draw.sizes(3)), axis=const(axes), keep_dims=draw.one_of(*BOTH))
        yield case(name, input=make(0, 2), axis=const(0))
    for name in ["Sum", "Mean", "Prod", "Max", "Min"]:
        yield case(name, input=draw.ints(-9, 9, 5, 3), axis=const(1))
        yield case(name, input=draw.floats(4, 3, dtype=np.float16), axis=const(0))
    yield case("Max", input=np.zeros((0, 2), np.int32), axis=const(0))
    yield case("Sum", input=draw.floats(4, 3, dtype=BFLOAT16), axis=const(0))
    yield case("L2Loss", t=draw.floats(3, 4))


@compared()
def test_running_totals(draw):
    for name in ("Cumsum", "Cumprod", "CumulativeLogsumexp"):
        for exclusive, reverse in itertools.product(BOTH, BOTH):
            axis = const(draw.one_of(0, 1, -1))
            yield case(name, x=draw.floats(3, 4), axis=axis, exclusive=exclusive, reverse=reverse)
    yield case("Cumsum", x=draw.ints(0, 9, 5), axis=const(0), exclusive=True)


@compared()
def test_ranks_with_ties(draw):
    x, targets = draw.ties(12, 7), draw.ints(0, 7, 12)
    for name, axis in itertools.product(("ArgMax", "ArgMin"), (0, -1)):
        yield case(name, input=x, dimension=const(axis))
        yield case(name, input=x, dimension=const(axis), output_type=np.int32)
    for k in (3, 1, 7, 0):
        yield case("TopKV2", input=x, k=const(k))
        yield case("InTopKV2", predictions=x, targets=targets, k=np.int32(k))
    broken = np.float32([[1, np.nan], [np.inf, 0], [0, 1], [0, 1]])
    yield case("InTopK", predictions=broken, targets=np.int32([0, 0, 2, 1]), k=2)
    for reverse in BOTH:
        yield case("NthElement", input=draw.floats(3, 6), n=np.int32(2), reverse=reverse)


@compared()
def test_counts(draw):
    values = draw.ints(0, 9, 4, 5)
    for weights in (draw.floats(4, 5), np.zeros(0, np.int32)):
        yield case("Bincount", arr=values, size=const(7), weights=weights)
    yield case("HistogramFixedWidth", values=draw.floats(40), value_range=np.float32([-1, 1]), nbins=const(5))
    yield case("HistogramFixedWidth", values=values, value_range=np.int32([1, 8]), nbins=const(3))
    yield case("Bucketize", input=draw.ties(3, 4), boundaries=[-0.5, 0.0, 2.0])
    for name in ("LowerBound", "UpperBound"):
        yield case(name, sorted_inputs=np.sort(draw.ties(2, 6)), values=draw.ties(2, 4))

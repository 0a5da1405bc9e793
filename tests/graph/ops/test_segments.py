import jax
import numpy as np

from ferry_graph.ops import segments
from support.op_cases import case, const
from support.op_families import compared

SORTED = np.int32([0, 0, 0, 2, 3, 3])  # segment 1 is empty


@compared()
def test_unsorted_segments(draw):
    for how in ("Sum", "Prod", "Max", "Min"):
        for data in (draw.floats(2, 4, 3), draw.ints(-5, 5, 2, 4)):
            ids = draw.ints(-1, 4, 2, 4, dtype=np.int64)
            yield case(f"UnsortedSegment{how}", data=data, segment_ids=ids, num_segments=const(5))


@compared()
def test_sorted_segments(draw):
    for how in ("Sum", "Prod", "Max", "Min", "Mean"):
        yield case(f"Segment{how}", data=draw.floats(6, 3), segment_ids=SORTED)
        yield case(f"Segment{how}", data=draw.ints(-9, 9, 6), segment_ids=const(SORTED * 3))


@compared()
def test_segments_of_gathered_rows(draw):
    for how in ("Sum", "Mean", "SqrtN"):
        rows = {"indices": draw.ints(0, 5, 6), "segment_ids": SORTED}
        yield case(f"SparseSegment{how}", data=draw.floats(5, 3), **rows)
        yield case(
            f"SparseSegment{how}WithNumSegments", data=draw.floats(5, 3), num_segments=const(7), **rows
        )
        if how != "Sum":
            yield case(f"SparseSegment{how}Grad", grad=draw.floats(4, 3), output_dim0=const(5), **rows)


def test_jax_grad_of_products_with_zeros():
    data, ids = np.float32([2, 3, 0, 5, 0, 0, 7]), np.int32([0, 0, 1, 1, 2, 2, -1])
    gradient = jax.jit(jax.grad(lambda data: segments.unsorted_prod(data, ids, np.int32(3)).sum()))(data)
    assert gradient.tolist() == [3, 2, 5, 0, 0, 0, 0]

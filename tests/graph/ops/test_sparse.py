import itertools

import numpy as np

from support.op_cases import case, const
from support.op_families import BOTH, compared


def sparse(draw, prefix, *shape):
    """The three inputs of a sparse tensor whose second row is empty."""
    present = draw.flags(*shape)
    present[1] = False
    indices = np.argwhere(present)
    parts = {"indices": indices, "values": draw.floats(len(indices)), "shape": const(shape, np.int64)}
    return {prefix + name: part for name, part in parts.items()}


@compared()
def test_with_dense_tensors(draw):
    indices, values, _ = sparse(draw, "", 4, 5).values()
    for given in (values, draw.floats()):
        dense = {"output_shape": const([4, 5], np.int64), "default_value": draw.floats()}
        yield case("SparseToDense", sparse_indices=indices, sparse_values=given, **dense)
    yield case(
        "SparseToDense",
        sparse_indices=np.int32([1, 3]),
        sparse_values=values[:2],
        output_shape=const([5]),
        default_value=const(0.0),
    )
    yield case("SparseTensorDenseAdd", **sparse(draw, "a_", 4, 5), b=draw.floats(4, 5))
    for first, second in itertools.product(BOTH, BOTH):
        a, b = sparse(draw, "a_", *(5, 4) if first else (4, 5)), draw.floats(*(3, 5) if second else (5, 3))
        yield case("SparseTensorDenseMatMul", **a, b=b, adjoint_a=first, adjoint_b=second)
    for how, shape in (("Add", (4, 5)), ("Mul", (4, 1)), ("Div", (5,)), ("Mul", ())):
        yield case(f"SparseDenseCwise{how}", **sparse(draw, "sp_", 4, 5), dense=draw.positive(*shape))


@compared()
def test_reductions(draw):
    for name, axes in itertools.product(("SparseReduceSum", "SparseReduceMax"), ([-1], [0, 2], [0, 1, 2])):
        yield case(
            name, **sparse(draw, "input_", 3, 2, 4), reduction_axes=const(axes), keep_dims=len(axes) == 2
        )
    yield case("SparseSoftmax", **sparse(draw, "sp_", 3, 2, 4))


@compared()
def test_rearranging(draw):
    indices, values, shape = sparse(draw, "", 4, 2, 3).values()
    yield case(
        "SparseReorder", input_indices=draw.rng.permutation(indices), input_values=values, input_shape=shape
    )
    for wrap in (const, np.asarray):
        yield case(
            "SparseReshape", input_indices=indices, input_shape=shape, new_shape=wrap(np.int64([-1, 4]))
        )
    for axis in (0, -2):
        other = sparse(draw, "", 4, 2, 3)
        parts = {
            "indices": [indices, other["indices"]],
            "values": [values, other["values"]],
            "shapes": [shape] * 2,
        }
        yield case("SparseConcat", concat_dim=axis, **parts)
    start = np.int64([1, 0, 1])
    yield case(
        "SparseSlice", indices=indices, values=values, shape=shape, start=start, size=np.int64([9, 2, 2])
    )
    sliced = indices[(indices >= start).all(1)] - start
    dy = draw.floats(len(sliced))
    yield case(
        "SparseSliceGrad",
        backprop_val_grad=dy,
        input_indices=indices,
        input_start=start,
        output_indices=sliced,
    )


@compared()
def test_sums(draw):
    a, b = sparse(draw, "a_", 4, 5), sparse(draw, "b_", 4, 5)
    yield case("SparseAdd", **a, **b, thresh=np.float32(0.8))
    indices = {"a_indices": a["a_indices"], "b_indices": b["b_indices"]}
    summed = np.unique(np.concatenate(list(indices.values())), axis=0)[1:]
    yield case("SparseAddGrad", backprop_val_grad=draw.floats(len(summed)), sum_indices=summed, **indices)


@compared()
def test_filling_empty_rows(draw):
    indices, values, shape = sparse(draw, "", 6, 2).values()
    for given in (indices, indices[::-1]):
        yield case(
            "SparseFillEmptyRows",
            indices=given,
            values=values,
            dense_shape=shape,
            default_value=draw.floats(),
        )
    yield case("SparseFillEmptyRowsGrad", reverse_index_map=np.int64([0, 3, 2]), grad_values=draw.floats(6))


@compared()
def test_sets(draw):
    for how in ("a-b", "b-a", "intersection", "union"):
        yield case(
            "DenseToDenseSetOperation",
            set1=draw.ints(0, 6, 3, 4),
            set2=draw.ints(0, 6, 3, 2),
            set_operation=how,
        )
    indices, values, shape = sparse(draw, "", 3, 2, 6).values()
    yield case("SetSize", set_indices=indices, set_values=draw.ints(0, 3, len(values)), set_shape=shape)

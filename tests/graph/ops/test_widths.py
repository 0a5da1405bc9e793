"""A TPU emulates 64-bit types. So an op may convert to those that the graph names, but computes in 32 bits."""

import jax
import numpy as np
import pytest
from jax.extend import core

from ferry_graph import platforms
from ferry_graph.graph import Node
from support.op_cases import run_op

X, IDS, CLASSES = np.ones((4, 3), np.float32), np.int32([0, 2, 2, 1]), np.int64([[0], [2]])
SAMPLES = {"num_sampled": 2, "unique": True}
CASES = {
    "LogUniformCandidateSampler": ([CLASSES], SAMPLES | {"range_max": 9}),
    "UniformCandidateSampler": ([CLASSES], SAMPLES | {"range_max": 9}),
    "FixedUnigramCandidateSampler": ([CLASSES], SAMPLES | {"unigrams": (1, 2, 3)}),
    "StatelessMultinomial": ([X, np.int32(2), IDS[:2]], {}),
    "Multinomial": ([X, np.int32(2)], {}),
    "RandomUniform": ([np.int32(5)], {"dtype": X.dtype}),
    "Unique": ([IDS], {}),
    "ArgMax": ([X, np.int32(1)], {}),
    "SparseApplyAdagrad": ([X, X, np.float32(1), X, IDS], {}),
    "ScatterUpdate": ([X, IDS, X], {}),
}


def wide_primitives(jaxpr):
    for equation in jaxpr.eqns:
        inner = list(core.jaxprs_in_params(equation.params))
        for each in inner:
            yield from wide_primitives(each)
        if not inner and any(x.aval.shape and str(x.aval.dtype).endswith("64") for x in equation.outvars):
            yield equation.primitive.name


@pytest.mark.parametrize("op", CASES)
def test_no_64_bit_arithmetic(op):
    inputs, attributes = CASES[op]

    def run(arrays):
        return run_op(
            Node("node", op, (), (), attributes), [arrays.get(at, x) for at, x in enumerate(inputs)]
        )

    with jax.enable_x64(True), platforms.targeting("tpu"):
        traced = jax.make_jaxpr(run)({at: x for at, x in enumerate(inputs) if x.ndim})
    assert set(wide_primitives(traced.jaxpr)) <= {"convert_element_type"}

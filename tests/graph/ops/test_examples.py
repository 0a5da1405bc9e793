import ml_dtypes
import numpy as np
import pytest

from support.op_cases import case, const, variable

pytestmark = pytest.mark.tf1

X = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32)
BOTH = (False, True)


def test_maths(check_ops):
    check_ops(
        [case("MatMul", a=X, b=X, transpose_a=flag, transpose_b=not flag) for flag in BOTH]
        + [case("Sum", input=X, axis=const(axes), keep_dims=True) for axes in ([], [0], [-1, 0])]
        + [case("Cast", x=X * 9, DstT=dtype) for dtype in (np.int64, np.float64, ml_dtypes.bfloat16)]
        + [case("AddV2", x=X.astype(ml_dtypes.bfloat16), y=const(1, ml_dtypes.bfloat16))]
    )


def test_arrays(check_ops):
    check_ops(
        [
            case("Shape", input=X),
            case("Reshape", tensor=X, shape=const([-1, 3])),
            case("Split", axis=const(1), value=X, num_split=3),
            case("Where", condition=X > 0),
        ]
    )


def test_momentum(check_ops):
    settings = {"lr": np.float32(0.1), "grad": X[2], "momentum": np.float32(0.9)}
    check_ops(
        case(op, var=variable(X[0]), accum=variable(X[1]), use_nesterov=nesterov, **settings)
        for op in ("ApplyMomentum", "ResourceApplyMomentum")
        for nesterov in BOTH
    )

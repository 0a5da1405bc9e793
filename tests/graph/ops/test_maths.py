import jax
import jax.numpy as jnp
import numpy as np

from ferry_graph.ops import OPS
from support.op_cases import case, const
from support.op_families import BFLOAT16, BOTH, EXACT, compared

EDGES = np.array([0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, np.inf, -np.inf, np.nan], np.float32)


@compared()
def test_unary(draw):
    for name in ["Abs", "Neg", "Square", "Floor", "Ceil", "Round", "Rint", "Reciprocal", "Inv", "Log"]:
        yield case(name, x=EDGES)
    for name in ["IsFinite", "IsInf", "IsNan"]:
        yield case(name, x=EDGES)
    for name in ["Sin", "Cos", "Tan", "Atan", "Sinh", "Cosh", "Tanh", "Asinh"]:
        yield case(name, x=draw.floats(3, 4))
    for name in ["Sign", "Exp", "Expm1", "Sigmoid", "Erf", "Erfc", "Abs", "Square"]:
        yield case(name, x=draw.floats(3, 4))
    for name in ["Sqrt", "Rsqrt", "Log", "Log1p", "Reciprocal"]:
        yield case(name, x=draw.positive(7))
    for name in ["Asin", "Acos", "Atanh"]:
        yield case(name, x=draw.uniform(-0.9, 0.9, 7))
    for name in ["Abs", "Neg", "Sign", "Square", "Round", "Invert", "PopulationCount"]:
        yield case(name, x=draw.ints(-9, 9, 8, dtype=np.int64))
    for name in ["Sigmoid", "Tanh", "Exp", "Rsqrt", "Neg"]:
        yield case(name, x=draw.positive(5).astype(np.float16))
    yield case("Sign", x=EDGES[:-1])
    yield case("Sigmoid", x=np.float32([-200, -30, 0, 30, 200]))
    yield case("Acosh", x=1 + draw.positive(5))
    yield case("LogicalNot", x=draw.flags(5))


@compared(2e-5, differentiable=False)  # JAX lacks some of these functions' derivatives
def test_special_functions(draw):
    a, x = draw.positive(2, 5), draw.positive(5)
    for name in ["Lgamma", "Digamma", "BesselI0e", "BesselI1e"]:
        yield case(name, x=a)
    for name in ["Igamma", "Igammac", "IgammaGradA"]:
        yield case(name, a=a, x=x)
    yield case("Polygamma", a=draw.ints(1, 4, 5, dtype=np.float32), x=x)
    yield case("Zeta", x=1 + a, q=x)
    yield case("Betainc", a=a[0], b=a[1], x=draw.uniform(0, 1, 5))


@compared()
def test_binary(draw):
    comparisons = ["Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual", "Maximum", "Minimum"]
    for name in ["Add", "AddV2", "Sub", "Mul", "SquaredDifference", *comparisons]:
        yield case(name, x=draw.ties(2, 1, 4), y=draw.ties(3, 1))
        yield case(name, x=const(draw.ints(-3, 3, dtype=np.int64)), y=draw.ints(-3, 3, 6, dtype=np.int64))
    for name in ["Add", "Sub", "Mul", "RealDiv", "Maximum"]:
        for dtype in (np.float16, BFLOAT16, np.float64):
            yield case(name, x=draw.floats(5, dtype=dtype), y=const(1.5, dtype))
    for name in ["LogicalAnd", "LogicalOr"]:
        yield case(name, x=draw.flags(4, 1), y=draw.flags(5))
    for name in ["BitwiseAnd", "BitwiseOr", "BitwiseXor", "LeftShift", "RightShift"]:
        yield case(name, x=draw.ints(-99, 99, 20), y=draw.ints(-3, 40, 20))
    for name in ("Equal", "NotEqual"):
        yield case(name, x=EDGES, y=EDGES)
    yield case("Atan2", y=draw.floats(5), x=draw.floats(5))
    yield case("ApproximateEqual", x=draw.floats(9), y=draw.floats(9), tolerance=0.7)
    yield case("AddN", inputs=[draw.floats(2, 3) for _ in range(3)])
    yield case("AccumulateNV2", inputs=[draw.floats(2, 3) for _ in range(3)], shape=[2, 3])
    yield case("ClipByValue", t=draw.floats(9), clip_value_min=const(-0.5), clip_value_max=const(0.25))


@compared(differentiable=False)
def test_next_after(draw):
    yield case("NextAfter", x1=np.float32([1, 2]), x2=draw.floats(2))


@compared()
def test_division_signs(draw):
    x, y = np.arange(-7, 8, dtype=np.int32)[:, None], np.int32([-3, -2, -1, 1, 2, 3])
    for name in ["RealDiv", "Div", "FloorDiv", "FloorMod", "Mod", "TruncateMod"]:
        yield case(name, x=x.astype(np.float32), y=y.astype(np.float32) * np.float32(0.75))
    for name in ["Div", "TruncateDiv", "FloorDiv", "FloorMod", "Mod", "TruncateMod"]:
        yield case(name, x=x, y=y)
    yield case("FloorDiv", x=np.float32(1), y=np.float32(0.1))
    yield case("FloorDiv", x=np.arange(0, 4100, 41, dtype=np.float32), y=const(41.0))  # 41 * (1 / 41) < 1


@compared()
def test_zeros_and_powers(draw):
    for name in ["DivNoNan", "MulNoNan", "Xdivy", "Xlogy"]:
        yield case(name, x=np.float32([0, 0, 0, 2, 3, np.inf, 0]), y=np.float32([0, 2, np.inf, 0, 4, 0, -1]))
    for exponent in (3.0, 2.0, 1.0, 0.0, -1.0, 0.5):
        yield case("Pow", x=draw.floats(6), y=const(exponent))
    yield case("Pow", x=draw.positive(3, 1), y=draw.floats(4))
    yield case("Pow", x=draw.ints(-4, 5, 9), y=draw.ints(0, 5, 9))


@compared()
def test_selects(draw):
    x, y = draw.floats(3, 3), draw.floats(3, 3)
    for shape in ((3, 3), (3,), ()):
        yield case("Select", condition=draw.flags(*shape), x=x, y=y)
        yield case("SelectV2", condition=draw.flags(*shape), t=x, e=y[0])


@compared(EXACT)
def test_casts(draw):
    x = np.append(draw.floats(9) * 20, np.float32(0))
    for dtype in (np.int32, np.int64, np.float64, np.float16, BFLOAT16, bool, np.complex64):
        yield case("Cast", x=x, DstT=dtype)
        yield case("Cast", x=x.astype(dtype), DstT=np.float32)
    yield case("Cast", x=np.int64([2**40 + 3, -1, 300]), DstT=np.uint8)
    for dtype in (np.float16, BFLOAT16):
        yield case("Cast", x=x, DstT=dtype, Truncate=True)
    yield case("Bitcast", input=draw.ints(0, 2**30, 3), type=np.float32)
    yield case("Bitcast", input=draw.ints(0, 2**30, 3), type=np.uint8)
    yield case("Bitcast", input=draw.ints(0, 2**30, 3, 2), type=np.int64)


@compared()
def test_complex_numbers(draw):
    z = draw.complex(5)
    for name in ["Real", "Imag", "Conj", "Angle"]:
        yield case(name, input=z)
    yield case("ComplexAbs", x=z)
    yield case("Complex", real=draw.floats(4), imag=draw.floats())
    yield case("SquaredDifference", x=z, y=draw.complex(5))


@compared()
def test_gradient_ops(draw):
    for name in ["SigmoidGrad", "TanhGrad", "SqrtGrad", "RsqrtGrad", "ReciprocalGrad", "InvGrad"]:
        for is_complex in BOTH:
            yield case(
                name,
                y=draw.complex(6) if is_complex else draw.positive(6),
                dy=(draw.complex if is_complex else draw.floats)(6),
            )


def test_jax_grad_takes_the_side_of_a_kink_that_tensorflow_takes():
    def slopes(op, count):
        function = jax.grad(lambda inputs: OPS[op].function(*inputs, xp=jnp))
        return jax.jit(function)([np.float32(0)] * count)

    assert (slopes("Abs", 1), slopes("Maximum", 2), slopes("Minimum", 2)) == ([0], [1, 0], [1, 0])

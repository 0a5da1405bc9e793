"""Element-by-element arithmetic, comparisons and casts, and their gradient ops."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special

from ferry_graph.ops.registry import op
from ferry_graph.values import Check, Tensor, is_static

# fmt: off
_UNARY_IN_NUMPY = {
    "ComplexAbs": "abs", "Neg": "negative", "Square": "square", "Sqrt": "sqrt",
    "Reciprocal": "reciprocal", "Inv": "reciprocal", "Exp": "exp", "Expm1": "expm1", "Log": "log", "Log1p": "log1p",
    "Floor": "floor", "Ceil": "ceil", "Sin": "sin", "Cos": "cos", "Tan": "tan", "Asin": "arcsin", "Acos": "arccos",
    "Atan": "arctan", "Sinh": "sinh", "Cosh": "cosh", "Tanh": "tanh", "Asinh": "arcsinh", "Acosh": "arccosh",
    "Atanh": "arctanh", "IsFinite": "isfinite", "IsInf": "isinf", "IsNan": "isnan", "LogicalNot": "logical_not",
    "Invert": "invert", "Real": "real", "Imag": "imag", "Conj": "conj", "Angle": "angle",
}
_BINARY_IN_NUMPY = {
    "Add": "add", "AddV2": "add", "Sub": "subtract", "Mul": "multiply",
    "Atan2": "arctan2", "NextAfter": "nextafter",
    "Less": "less", "LessEqual": "less_equal", "Greater": "greater", "GreaterEqual": "greater_equal",
    "LogicalAnd": "logical_and", "LogicalOr": "logical_or",
    "BitwiseAnd": "bitwise_and", "BitwiseOr": "bitwise_or", "BitwiseXor": "bitwise_xor",
}
_IN_JAX: dict[str, Callable[..., Tensor]] = {
    "Sigmoid": lax.logistic, "Erf": lax.erf, "Erfc": lax.erfc, "Lgamma": lax.lgamma, "Digamma": lax.digamma,
    "BesselI0e": lax.bessel_i0e, "BesselI1e": lax.bessel_i1e, "Igamma": lax.igamma, "Igammac": lax.igammac,
    "IgammaGradA": lax.igamma_grad_a, "Polygamma": lax.polygamma, "Zeta": special.zeta, "Betainc": lax.betainc,
    "Complex": lax.complex,
}
# fmt: on


def _in_numpy(name: str) -> Callable[..., Tensor]:
    return lambda *inputs, xp: getattr(xp, name)(*inputs)


def _in_jax(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *inputs: function(*jnp.broadcast_arrays(*inputs))


for _name, _numpy_name in (_UNARY_IN_NUMPY | _BINARY_IN_NUMPY).items():
    op(_name)(_in_numpy(_numpy_name))
for _name, _function in _IN_JAX.items():
    op(_name)(_in_jax(_function))


def is_integer(x: Tensor) -> bool:
    return x.dtype.kind in "iu"


def widened(x: Tensor) -> Tensor:
    """`x` in at least 32 bits, in which sums of 16-bit floats are taken."""
    return jnp.asarray(x, jnp.promote_types(x.dtype, np.float32))


@op("Cast")
def cast(x: Tensor, *, xp: ModuleType, DstT: np.dtype, Truncate: bool = False) -> Tensor:
    if x.dtype.kind == "c" and DstT.kind not in "cb":
        x = x.real
    if Truncate and jnp.issubdtype(x.dtype, jnp.floating) and jnp.issubdtype(DstT, jnp.floating):
        dropped = max(jnp.finfo(x.dtype).nmant - jnp.finfo(DstT).nmant, 0)
        bits = xp.asarray(x).view(f"uint{8 * x.dtype.itemsize}")
        x = xp.where(xp.isnan(x), x, (bits >> dropped << dropped).view(x.dtype))
    if jnp.issubdtype(x.dtype, jnp.floating) and DstT.name in (
        "int8",
        "uint8",
        "int16",
        "uint16",
        "int32",
        "int64",
    ):
        # XLA saturates. An x86 gives the lowest integer for what does not fit in 32 or 64 bits, and wraps to fewer.
        wide, x = np.promote_types(DstT, np.int32), xp.asarray(x, jnp.promote_types(x.dtype, np.float32))
        least = np.array(np.iinfo(wide).min, wide)
        x = xp.where(xp.abs(x) < -float(least), x.astype(wide), least)
    return xp.asarray(x).astype(DstT)


@op("Bitcast")
def bitcast(x: Tensor, *, type: np.dtype) -> Tensor:
    return lax.bitcast_convert_type(x, type)


@op("AddN", "AccumulateNV2")
def add_n(*terms: Tensor, xp: ModuleType) -> Tensor:
    return functools.reduce(xp.add, terms)


@jax.custom_jvp
def _abs(x: Tensor) -> Tensor:
    return jnp.abs(x)


_abs.defjvps(lambda dx, _, x: jnp.sign(x) * dx)  # at 0, TensorFlow's slope is 0 and JAX's is 1


@op("Abs")
def absolute(x: Tensor, *, xp: ModuleType) -> Tensor:
    return _abs(x) if xp is jnp and not is_integer(x) else xp.abs(x)


@op("Sign")
def sign(x: Tensor, *, xp: ModuleType) -> Tensor:
    return xp.where(xp.isnan(x), np.zeros((), x.dtype), xp.sign(x))


# As in C++, the first operand stays unless the second beats it: in a tie, and if either is NaN.


@op("Maximum")
def maximum(x: Tensor, y: Tensor, *, xp: ModuleType) -> Tensor:
    return xp.where(x < y, y, x)


@op("Minimum")
def minimum(x: Tensor, y: Tensor, *, xp: ModuleType) -> Tensor:
    return xp.where(y < x, y, x)


def quotient(x: Tensor, y: Tensor, xp: ModuleType = jnp) -> Tensor:
    """`x / y`. XLA would multiply by a constant's reciprocal, and a floor of that can be 1 too low: a staircase
    learning rate would drop a step late. So the divisor is made to depend on `x`.
    """
    if xp is jnp and not isinstance(y, jax.Array):
        y = jnp.where(jnp.isnan(x), np.nan, y)
    return xp.divide(x, y)


def divide(x: Tensor, y: Tensor, *, xp: ModuleType) -> Tensor:
    """Integers are rounded towards zero, as in C."""
    return xp.floor_divide(x - xp.fmod(x, y), y) if is_integer(x) else quotient(x, y, xp)


def floor_divide(x: Tensor, y: Tensor, *, xp: ModuleType) -> Tensor:
    """TensorFlow floors the rounded quotient, so 1 // 0.1 is 10, where NumPy has 9."""
    return xp.floor_divide(x, y) if is_integer(x) else xp.floor(quotient(x, y, xp))


def _division(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, y: Tensor, *, xp: ModuleType, check: Check) -> Tensor:
        if is_integer(x) and x.size:
            check((y != 0).all(), "Integer division by zero")
        return function(x, y, xp=xp)

    return run


op("RealDiv", "Div", "TruncateDiv")(_division(divide))
op("FloorDiv")(_division(floor_divide))
op("FloorMod")(_division(_in_numpy("mod")))
op("Mod", "TruncateMod")(_division(_in_numpy("fmod")))


def _zero_where(
    mask: Tensor, function: Callable[..., Tensor], x: Tensor, y: Tensor, xp: ModuleType
) -> Tensor:
    """`function(x, y)`, or 0 under `mask`. There `y` is replaced too, or `jax.grad` would give NaN."""
    return xp.where(mask, np.zeros((), x.dtype), function(x, xp.where(mask, np.ones((), y.dtype), y)))


@op("DivNoNan")
def divide_no_nan(x: Tensor, y: Tensor, *, xp: ModuleType) -> Tensor:
    return _zero_where(y == 0, xp.divide, x, y, xp)


@op("MulNoNan")
def multiply_no_nan(x: Tensor, y: Tensor, *, xp: ModuleType) -> Tensor:
    return xp.where((y == 0) & ~xp.isfinite(x), np.zeros((), x.dtype), xp.multiply(x, y))


@op("Xdivy")
def xdivy(x: Tensor, y: Tensor, *, xp: ModuleType) -> Tensor:
    return _zero_where(x == 0, xp.divide, x, y, xp)


@op("Xlogy")
def xlogy(x: Tensor, y: Tensor, *, xp: ModuleType) -> Tensor:
    return _zero_where(x == 0, lambda x, y: x * xp.log(y), x, y, xp)


@op("Pow")
def power(x: Tensor, y: Tensor, *, xp: ModuleType, check: Check) -> Tensor:
    if is_integer(x) and x.size:
        check((y >= 0).all(), "Integers to negative integer powers are not allowed")
    if xp is jnp and is_static(y) and y.ndim == 0 and y.item() in (1, 2, 3, 4):
        return lax.integer_pow(x, int(y.real))  # GELU's cube: two products cost far less than a power
    return xp.power(x, y)


@op("Rsqrt")
def rsqrt(x: Tensor, *, xp: ModuleType) -> Tensor:
    return lax.rsqrt(x) if xp is jnp else np.reciprocal(np.sqrt(x))


@op("Round", "Rint")
def round_to_even(x: Tensor, *, xp: ModuleType) -> Tensor:
    return x if is_integer(x) else xp.rint(x)


@op("SquaredDifference")
def squared_difference(x: Tensor, y: Tensor, *, xp: ModuleType) -> Tensor:
    difference = xp.subtract(x, y)
    return difference * conjugate(difference)


@op("ClipByValue")
def clip(x: Tensor, low: Tensor, high: Tensor, *, xp: ModuleType) -> Tensor:
    return maximum(minimum(x, high, xp=xp), low, xp=xp)


@op("Equal")
def equal(x: Tensor, y: Tensor, *, xp: ModuleType, incompatible_shape_error: bool = True) -> Tensor:
    fits = all(
        1 in sizes or sizes[0] == sizes[1] for sizes in zip(x.shape[::-1], y.shape[::-1], strict=False)
    )
    return xp.equal(x, y) if fits or incompatible_shape_error else np.array(False)


@op("NotEqual")
def not_equal(x: Tensor, y: Tensor, *, xp: ModuleType, incompatible_shape_error: bool = True) -> Tensor:
    return ~equal(x, y, xp=xp, incompatible_shape_error=incompatible_shape_error)


@op("ApproximateEqual")
def approximate_equal(x: Tensor, y: Tensor, *, xp: ModuleType, tolerance: float = 1e-5) -> Tensor:
    return xp.abs(x - y) < tolerance


@op("Select")
def select(condition: Tensor, x: Tensor, y: Tensor, *, xp: ModuleType) -> Tensor:
    """A vector of conditions chooses whole rows."""
    return xp.where(condition.reshape(condition.shape + (1,) * (x.ndim - condition.ndim)), x, y)


@op("SelectV2")
def select_v2(condition: Tensor, x: Tensor, y: Tensor, *, xp: ModuleType) -> Tensor:
    return xp.where(condition, x, y)


@op("LeftShift")
def left_shift(x: Tensor, y: Tensor, *, xp: ModuleType) -> Tensor:
    return xp.left_shift(x, xp.clip(y, 0, 8 * x.dtype.itemsize - 1))


@op("RightShift")
def right_shift(x: Tensor, y: Tensor, *, xp: ModuleType) -> Tensor:
    return xp.right_shift(x, xp.clip(y, 0, 8 * x.dtype.itemsize - 1))


@op("PopulationCount")
def population_count(x: Tensor) -> Tensor:
    return lax.population_count(x).astype(np.uint8)


def conjugate(x: Tensor) -> Tensor:
    return x.conj() if x.dtype.kind == "c" else x


# Each of these gradient ops is given its forward op's output, `y`.


@op("SigmoidGrad")
def sigmoid_grad(y: Tensor, dy: Tensor) -> Tensor:
    return dy * y * jnp.subtract(1, y)


@op("TanhGrad")
def tanh_grad(y: Tensor, dy: Tensor) -> Tensor:
    return dy * (1 - jnp.square(y))


@op("SqrtGrad")
def sqrt_grad(y: Tensor, dy: Tensor) -> Tensor:
    return jnp.multiply(0.5, dy) / conjugate(y)


@op("RsqrtGrad")
def rsqrt_grad(y: Tensor, dy: Tensor) -> Tensor:
    y = conjugate(y)
    return jnp.multiply(-0.5, dy * y) * (y * y)


@op("ReciprocalGrad", "InvGrad")
def reciprocal_grad(y: Tensor, dy: Tensor) -> Tensor:
    return -dy * conjugate(y * y)

import numpy as np

from support.op_cases import case, const, variable
from support.op_families import BFLOAT16, EXACT, compared

SEEDS = np.int32([7, -3]), np.int64([2**40 + 5, -(2**50)])


@compared(EXACT)
def test_uniform_draws_match_bit_for_bit(draw):
    for dtype in (np.float32, np.float64, np.float16, BFLOAT16):
        yield case("StatelessRandomUniform", shape=const([7, 9]), seed=draw.one_of(*SEEDS), dtype=dtype)
    for seed in SEEDS:
        yield case("StatelessRandomUniform", shape=const([]), seed=seed)
        limits = {"minval": seed.dtype.type(-5), "maxval": seed.dtype.type(2**31 - 1)}
        yield case("StatelessRandomUniformInt", shape=const([21]), seed=seed, **limits)
    logits = np.where(draw.flags(2, 6), draw.floats(2, 6), np.float32([-np.inf, 0] * 3))
    yield case("StatelessMultinomial", logits=logits, num_samples=const(9), seed=SEEDS[0])


@compared()
def test_normal_draws(draw):
    for name in ("StatelessRandomNormal", "StatelessTruncatedNormal"):
        for dtype in (np.float32, np.float64, np.float16):
            yield case(name, shape=const([3, 67]), seed=draw.one_of(*SEEDS), dtype=dtype)


@compared(needs_x64=True)
def test_a_stream_in_a_variable(draw):
    for state in ([5, 0, 2**40 + 3], [-3, -1, -7]):  # the second carries into each word of the counter
        given = {
            "resource": variable(np.int64(state)),
            "algorithm": const(1, np.int64),
            "shape": const([3, 7]),
        }
        for name in ("StatefulUniform", "StatefulStandardNormalV2", "StatefulTruncatedNormal"):
            yield case(name, dtype=draw.one_of(np.float32, np.float64), **given)
        yield case("StatefulUniformInt", minval=np.int32(-5), maxval=np.int32(99), **given)

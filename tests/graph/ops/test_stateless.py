import numpy as np

from support.op_cases import case, const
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

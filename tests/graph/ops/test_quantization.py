import itertools

import jax
import numpy as np

from ferry_graph.ops import quantization
from support.op_cases import case
from support.op_families import BOTH, compared


@compared()
def test_fake_quantization(draw):
    for low, high, bits, narrow in (
        (-6, 6, 8, False),
        (-1, 1, 8, True),
        (0.5, 2, 3, False),
        (-2, -0.1, 4, True),
        (0, 0, 8, False),
    ):
        x, dy, grid = draw.floats(9, 3) * 3, draw.floats(9, 3), {"num_bits": bits, "narrow_range": narrow}
        forms = {"Vars": {"min": np.float32(low), "max": np.float32(high)}}
        if low < high:
            forms["Args"] = {"min": float(low), "max": float(high)}
            forms["VarsPerChannel"] = {"min": low - draw.positive(3), "max": high + draw.positive(3)}
        for name, limits in forms.items():
            yield case(f"FakeQuantWithMinMax{name}", inputs=x, **limits, **grid)
            yield case(f"FakeQuantWithMinMax{name}Gradient", gradients=dy, inputs=x, **limits, **grid)


@compared()
def test_quantize_and_dequantize(draw):
    for signed, given, narrow in itertools.product(BOTH, BOTH, BOTH):
        yield case(
            "QuantizeAndDequantizeV2",
            input=draw.floats(20),
            input_min=-draw.positive(),
            input_max=draw.positive(),
            signed_input=signed,
            num_bits=4,
            range_given=given,
            round_mode=draw.one_of("HALF_TO_EVEN", "HALF_UP"),
            narrow_range=narrow,
        )


def test_jax_grad_passes_straight_through_as_the_gradient_op_does():
    inputs, dy = (
        (np.float32([-3, -0.4, 0.3, 2, 4]), np.float32(-1), np.float32(1)),
        np.float32([1, 2, 3, 4, 5]),
    )
    ours = jax.jit(lambda *inputs: jax.vjp(quantization.fake_quantize, *inputs)[1](dy))(*inputs)
    assert [each.tolist() for each in ours] == [[0, 2, 3, 0, 0], 1, 9]

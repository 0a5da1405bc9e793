"""Ops that only graphs from before TensorFlow 1.5 hold. The first of them was the first to be removed."""

import numpy as np

from support.op_cases import case, const, variable
from support.op_families import BOTH, compared


@compared(2e-5)
def test_old_ops(draw):
    yield case("TopK", input=draw.floats(2, 5), k=2)
    x, vector = draw.floats(2, 3, 3, 2), draw.positive(2)
    for scaled in BOTH:
        settings = {"variance_epsilon": 0.01, "scale_after_normalization": scaled}
        yield case(
            "BatchNormWithGlobalNormalizationGrad",
            t=x,
            m=-vector,
            v=vector,
            gamma=vector + 1,
            backprop=x * x,
            **settings,
        )
    operands = {
        "input": draw.floats(1, 3, 3, 3, 2),
        "filter": draw.floats(2, 2, 2, 2, 1),
        "out_backprop": draw.floats(1, 2, 2, 2, 1),
    }
    for name in ("Conv3DBackpropInput", "Conv3DBackpropFilter"):
        yield case(name, strides=[1] * 5, padding="VALID", **operands)
    yield case(
        "NonMaxSuppression",
        boxes=draw.positive(6, 4),
        scores=draw.floats(6),
        max_output_size=const(4),
        iou_threshold=0.1,
    )
    yield case("RandomPoisson", shape=const([3]), rate=np.float32([0]))


@compared()
def test_counting(draw):
    yield case("CountUpTo", ref=variable(np.int32(2)), limit=5)
    yield case("ResourceCountUpTo", resource=variable(np.int32(2)), limit=5, T=np.int32)

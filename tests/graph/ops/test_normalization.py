import numpy as np

from support.op_cases import case
from support.op_families import BOTH, compared

VERSIONS = ("", "V2", "V3")


def batch_norms(draw, is_training):
    for version in VERSIONS:
        given = 0 if is_training else 3
        yield case(
            f"FusedBatchNorm{version}",
            x=draw.floats(*draw.sizes(3), 3) + 2,
            scale=draw.floats(3),
            offset=draw.floats(3),
            mean=draw.floats(given),
            variance=draw.positive(given),
            epsilon=0.01,
            is_training=is_training,
        )


@compared(1e-5, outputs=5)
def test_batch_norm_in_training(draw):
    yield from batch_norms(draw, True)


@compared(outputs=1)
def test_batch_norm_with_moving_statistics(draw):
    yield from batch_norms(draw, False)


@compared(1e-5, outputs=3)
def test_batch_norm_gradients(draw):
    for version in VERSIONS:
        for is_training in BOTH:
            x = draw.floats(2, 3, 4, 3)
            yield case(
                f"FusedBatchNormGrad{version}",
                y_backprop=draw.floats(*x.shape),
                x=x,
                scale=draw.floats(3),
                reserve_space_1=x.mean((0, 1, 2)),
                reserve_space_2=x.var((0, 1, 2)),
                epsilon=0.01,
                is_training=is_training,
                **({"reserve_space_3": np.float32(0)} if version == "V3" else {}),
            )


@compared()
def test_the_batch_norm_of_old_graphs(draw):
    for scaled in BOTH:
        statistics = {
            "m": draw.floats(3),
            "v": draw.positive(3),
            "beta": draw.floats(3),
            "gamma": draw.floats(3),
        }
        settings = {"variance_epsilon": 0.01, "scale_after_normalization": scaled}
        yield case("BatchNormWithGlobalNormalization", t=draw.floats(2, 2, 4, 3), **statistics, **settings)


@compared(1e-5)
def test_local_response_norm(draw):
    x = draw.floats(2, 2, 3, 7)
    for radius, bias, alpha, beta in ((5, 1.0, 1.0, 0.5), (1, 2.0, 0.1, 0.75)):
        settings = {"depth_radius": radius, "bias": bias, "alpha": alpha, "beta": beta}
        near = np.abs(np.subtract.outer(range(7), range(7))) <= radius
        y = np.float32(x * (bias + alpha * x**2 @ near) ** -beta)
        yield case("LRN", input=x, **settings)
        yield case("LRNGrad", input_grads=draw.floats(*x.shape), input_image=x, output_image=y, **settings)

import numpy as np

from support.op_cases import case
from support.op_families import compared


@compared()
def test_activations(draw):
    x, dy = np.append(draw.floats(9) * 4, np.float32([0, 6, -40, 40])), draw.floats(13)
    for name in ["Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Softplus", "Softsign"]:
        yield case(name, features=x)
        yield case(name, features=x.astype(np.float16))
        yield case(f"{name}Grad", gradients=dy, **{"outputs" if name in ("Elu", "Selu") else "features": x})
    for alpha in (0.01, 2.0):
        yield case("LeakyRelu", features=x, alpha=alpha)
        yield case("LeakyReluGrad", gradients=dy, features=x, alpha=alpha)
    yield case("Relu", features=draw.ints(-5, 5, 6))


@compared()
def test_biases(draw):
    yield case("BiasAddV1", value=draw.floats(2, 3), bias=draw.floats(3))
    for data_format in ("NHWC", "NCHW"):
        for shape in ((2, 3, 3), (2, 3, 4, 3)):
            yield case("BiasAdd", value=draw.floats(*shape), bias=draw.floats(3), data_format=data_format)
            yield case("BiasAddGrad", out_backprop=draw.floats(*shape), data_format=data_format)


@compared()
def test_softmax_and_losses(draw):
    for logits in (draw.floats(4, 5), draw.floats(4, 5) * 200, draw.floats(4, 5, dtype=np.float16)):
        yield case("Softmax", logits=logits[None])
        yield case("LogSoftmax", logits=logits)
        yield case(
            "SoftmaxCrossEntropyWithLogits", features=logits, labels=draw.positive(4, 5).astype(logits.dtype)
        )
        yield case("SparseSoftmaxCrossEntropyWithLogits", features=logits, labels=draw.ints(0, 5, 4))
    yield case("SoftmaxCrossEntropyWithLogits", features=draw.floats(4, 5), labels=draw.positive(1, 5))

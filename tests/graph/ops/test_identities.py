import jax
import numpy as np

from ferry_graph.ops import arrays
from support.op_cases import case
from support.op_families import compared


@compared()
def test_identities(draw):
    x = draw.floats(2, 3)
    for name in ("Identity", "Snapshot", "GuaranteeConst", "PreventGradient", "StopGradient"):
        yield case(name, input=x)
    yield case("DeepCopy", x=x)
    yield case("EnsureShape", input=x, shape=[None, 3])
    yield case("IdentityN", input=[x, draw.ints(0, 9, 4)])
    yield case("CheckNumerics", tensor=x, message="loss")


def test_stop_gradient_stops_jax_grad():
    assert jax.grad(lambda x: x * arrays.stop_gradient(x))(np.float32(3)) == 3

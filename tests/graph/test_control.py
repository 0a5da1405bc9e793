"""What conds and loops become in JAX. `test_programs` checks their results."""

import jax
import pytest
from jax.extend import core

from ferry_core.errors import UserError
from ferry_graph import Call, read_graph
from ferry_graph.engine import initial_state, loops, run_calls

pytestmark = pytest.mark.tf1


def traced(tf1, folder, kind, name, v2=False):
    fetches, train, (batch,), _, _ = tf1.call(
        "tf1_recording.record", f"tf1_programs_{kind}", name, v2, str(folder), 1
    )
    graph, call = read_graph(folder), Call((train,), tuple(fetches), ())
    with jax.enable_x64(True):
        step = jax.make_jaxpr(
            lambda state, batch: run_calls(graph, [call], state, [batch], jax.random.key(0))
        )
        return step(dict(initial_state(graph)), batch).jaxpr


def products(jaxpr, inside=()):
    """For each matrix product, the conds and loops around it."""
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name == "dot_general":
            yield inside
        for inner in core.jaxprs_in_params(equation.params):
            yield from products(inner, (*inside, name) if name in ("cond", "while") else inside)


@pytest.mark.parametrize("v2", [False, True], ids=["v1", "v2"])
def test_a_costly_side_and_its_gradient_are_skipped(tf1, tmp_path, v2):
    found = set(products(traced(tf1, tmp_path, "control", "products_in_nested_conds", v2)))
    assert found == {("cond",), ("cond", "cond")}


def test_a_sampler_whose_cache_grows_is_one_loop(tf1, tmp_path):
    assert list(products(traced(tf1, tmp_path, "control", "sampling_with_a_cache"))) == [("while",)] * 4


def test_a_caller_can_refuse_to_unroll(tf1, tmp_path):
    token = loops.MAX_UNROLLED.set(3)
    try:
        with pytest.raises(UserError, match="needs it fixed"):
            traced(tf1, tmp_path, "sizes", "convolution_of_a_growing_image")
    finally:
        loops.MAX_UNROLLED.reset(token)

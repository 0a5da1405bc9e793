"""What conds and loops become in JAX. `test_programs` checks their results."""

import itertools
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.extend import core

from ferry_core.errors import UserError
from ferry_graph import Call, live, read_graph
from ferry_graph.editing import constant, make, with_nodes
from ferry_graph.engine import Session, initial_state, loops, run_calls
from support import programs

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


@pytest.mark.parametrize("version", ["", "V2"])
def test_the_stacks_and_tensor_arrays_of_old_graphs(tf1, tmp_path, version):
    fetches, train, (batch,), (expected,), after = tf1.call(
        "tf1_recording.record", "tf1_programs_control", "encoder_and_decoder", False, str(tmp_path), 1
    )
    meta = read_graph(tmp_path).meta
    arrays = {node.name for node in meta.graph_def.node if node.op in ("TensorArrayV3", "TensorArrayGradV3")}
    meta.graph_def.node.add(
        name="flow", op="Const", attr=constant("flow", np.zeros((), np.float32)).attrs.protos
    )
    for node in meta.graph_def.node:
        node.input[:] = [
            "flow" if name.endswith(":1") and name[:-2] in arrays else name for name in node.input
        ]
        del node.input[: node.op == "StackV2"]
        node.op = re.sub(r"^(Stack.*)V2", r"\1", re.sub(r"^(TensorArray.*)V3", rf"\1{version}", node.op))
    (tmp_path / "model.meta").write_bytes(meta.SerializeToString())
    session = Session(graph := read_graph(tmp_path), initial_state(graph))
    programs.assert_close(session.run(fetches, batch, [train])[fetches[0]], expected[0], 2e-5, "the loss")
    for name, value in after.items():
        programs.assert_close(session.variables[name], value, 2e-5, name)


@pytest.mark.parametrize(
    ("nodes", "said"),
    [
        ([make("y", "Reshape", ["x:0", "nine:0"])], "must be a vector"),
        (
            [make("z", "InplaceAdd", ["x:0", "rows:0", "x:0"]), make("y", "Identity", ["x:0"], ["z"])],
            "it overwrites x:0, which y then reads",
        ),
    ],
)
def test_what_tensorflow_would_do_otherwise_is_left_to_it(nodes, said):
    values = {"x": np.ones((3, 3), np.float32), "nine": np.array(9, np.int32), "rows": np.int32([0, 1, 2])}
    graph = with_nodes(live.empty(Path("graph")), [*itertools.starmap(constant, values.items()), *nodes])
    with pytest.raises(UserError, match=said):
        Session(graph, {}).run(["y"])

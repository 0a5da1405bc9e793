"""Single ops, compared with real TF 1.15. A test passes a list of cases to the `check_ops` fixture:

    check_ops([case("Sum", input=x, axis=const([0]), keep_dims=True), ...])

The keywords are those of `tf.raw_ops`. An array is traced, `const` is static, and `variable` is a ref or a
resource variable as the op needs; a list of those is a list of inputs, and anything else is an attribute.
A list costs one session and one compilation, however long it is.
"""

import contextlib
from dataclasses import dataclass

import jax
import numpy as np
from tensorboard.compat.proto.node_def_pb2 import NodeDef

from ferry_graph.calling import call
from ferry_graph.graph import Node
from ferry_graph.ops import OPS
from ferry_graph.values import Padded

# Relative to the largest element of the expected tensor.
TOLERANCES = {"float64": 1e-12, "float32": 2e-6, "complex64": 2e-6, "float16": 2e-3, "bfloat16": 2e-2}


@dataclass
class Input:
    kind: str
    value: np.ndarray


def const(value, dtype=None):
    """Python's numbers become int32 and float32, as they do in TensorFlow."""
    array = np.asarray(value, dtype)
    if dtype is None and not isinstance(value, np.ndarray | np.generic):
        array = array.astype(
            {"i": np.int32, "f": np.float32 if array.size else np.int32, "b": bool}[array.dtype.kind]
        )
    return Input("const", array)


def variable(value):
    return Input("variable", np.asarray(value))


def case(op, /, **arguments):
    return op, {name: _tagged(value) for name, value in arguments.items()}


def _tagged(value):
    if isinstance(value, Input):
        return value.kind, value.value
    if isinstance(value, np.ndarray | np.generic):
        return "traced", np.asarray(value)
    if isinstance(value, list) and value and isinstance(value[0], Input | np.ndarray | np.generic):
        return "list", [_tagged(each) for each in value]
    return "attribute", np.dtype(value) if isinstance(value, type) else value


def run_op(node, inputs, seed=0, check=lambda ok, message: None):
    """The engine's results for one node."""
    return call(node, inputs, lambda: jax.random.key(seed), check)


@contextlib.contextmanager
def blaming(node, values):
    try:
        yield
    except Exception as error:
        error.add_note(
            f"in {node.op} {dict(node.attrs)} of {[(each.dtype.name, each.shape) for each in values]}"
        )
        raise


def run_recorded(recorded):
    """For each case that TensorFlow ran: its node, its inputs, and the engine's results. No check may fail."""
    nodes = [Node.decode(NodeDef.FromString(node)) for node, _, _ in recorded]
    values = [[np.asarray(value) for _, value in inputs] for _, inputs, _ in recorded]
    traced = [
        {i: np.asarray(value) for i, (kind, value) in enumerate(inputs) if kind != "const"}
        for _, inputs, _ in recorded
    ]

    def run_one(node, values, traced):
        checks = []
        with blaming(node, values):
            inputs = [traced.get(i, value) for i, value in enumerate(values)]
            return run_op(node, inputs, check=lambda ok, message: checks.append(ok)), checks

    with jax.enable_x64(True):
        results = jax.jit(lambda traced: list(map(run_one, nodes, values, traced)))(traced)
    for node, inputs, (actual, checks) in zip(nodes, values, results, strict=True):
        with blaming(node, inputs):
            assert all(checks)
        yield node, inputs, actual


def check(tf1, cases, tolerance=None, outputs=None):
    """Compare dtypes, shapes and values: traced, and also folded for the ops that NumPy folds."""
    recorded = tf1.call("tf1_ops.run", list(cases))
    assert recorded
    failures = []
    for (node, inputs, actual), (_, _, expected) in zip(run_recorded(recorded), recorded, strict=True):
        try:
            with blaming(node, inputs), jax.enable_x64(True):
                assert len(actual) == len(expected)
                assert_same(actual[:outputs], expected[:outputs], tolerance, "traced")
                if "xp" in OPS[node.op].keywords:
                    assert_same(run_op(node, inputs)[:outputs], expected[:outputs], tolerance, "folded")
        except Exception as failure:
            failures.append(failure)
    if failures:
        raise ExceptionGroup("cases differ from TensorFlow", failures)
    return recorded


def assert_same(actual, expected, tolerance, what):
    assert len(actual) == len(expected), what
    for ours, theirs in zip(actual, map(np.asarray, expected), strict=True):
        ours = ours.trimmed() if isinstance(ours, Padded) else np.asarray(ours)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), (what, ours, theirs)
        if theirs.dtype.name not in TOLERANCES:
            np.testing.assert_array_equal(ours, theirs, what)
            continue
        wide = np.complex128 if theirs.dtype.kind == "c" else np.float64
        relative = tolerance or TOLERANCES[theirs.dtype.name]
        ours, theirs = ours.astype(wide), theirs.astype(wide)
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=relative * scale, err_msg=what)

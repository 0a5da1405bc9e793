"""How a family of ops is tested. A test is a generator of cases, which it draws from a seeded `Draw`:

    @compared()
    def test_sums(draw):
        yield case("Sum", input=draw.floats(3, 4), axis=const([0]))

Every case is compared with TF 1.15. The first case of each op is also traced as other callers will trace it.
"""

import dataclasses
import warnings
import zlib
from unittest import mock

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from tensorboard.compat.proto.node_def_pb2 import NodeDef

from ferry_graph import calling
from ferry_graph.graph import Node
from ferry_graph.ops import OPS
from ferry_graph.values import Padded
from support import op_cases

BOTH = (False, True)
EXACT = 1e-300  # as a tolerance, where 0 asks for the default
BFLOAT16 = ml_dtypes.bfloat16


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def floats(self, *shape, dtype=np.float32):
        return np.asarray(self.rng.normal(size=shape)).astype(dtype)

    def uniform(self, low, high, *shape):
        return np.asarray(self.rng.uniform(low, high, shape), np.float32)

    def positive(self, *shape):
        return self.uniform(0.2, 3, *shape)

    def complex(self, *shape):
        return (self.floats(*shape) + 1j * self.floats(*shape)).astype(np.complex64)

    def ints(self, low, high, *shape, dtype=np.int32):
        return np.asarray(self.rng.integers(low, high, shape), dtype)

    def ties(self, *shape):
        """Floats of which many are equal, and some are 0."""
        return self.ints(-1, 3, *shape, dtype=np.float32)

    def flags(self, *shape):
        return self.ints(0, 2, *shape, dtype=bool)

    def sizes(self, count, low=1, high=5):
        return self.ints(low, high, count).tolist()

    def one_of(self, *choices):
        return choices[self.rng.integers(len(choices))]


def compared(tolerance=None, *, outputs=None, compare=None, differentiable=True, needs_x64=False):
    """Make a test of a generator. `outputs` leaves out those at the end that TensorFlow does not set."""

    def make_test(generate):
        def cases():
            return list(generate(Draw(zlib.crc32(generate.__name__.encode()))))

        @pytest.mark.tf1
        def test(tf1):
            recorded = (compare or op_cases.check)(tf1, cases(), tolerance, outputs)
            firsts = {NodeDef.FromString(each[0]).op: each for each in reversed(recorded)}.values()
            typed = tf1.call("tf1_ops.typed_by_t", [node for node, _, _ in firsts])
            for (node, *record), flags in zip(firsts, typed, strict=True):
                with jax.enable_x64(needs_x64):
                    _trace_every_way(Node.decode(NodeDef.FromString(node)), *record, flags, differentiable)

        test.cases = cases
        return test

    return make_test


def _trace_every_way(node, inputs, expected, typed_by_t, differentiable):
    values = [np.asarray(value) for _, value in inputs]
    traced = {i: values[i] for i, (kind, _) in enumerate(inputs) if kind != "const"}
    floats = {i: value for i, value in traced.items() if value.dtype == np.float32}
    updates = OPS[node.op].updates

    def run(traced, values=values, node=node):
        results = op_cases.run_op(node, [traced.get(i, value) for i, value in enumerate(values)])
        return [each.data if isinstance(each, Padded) else each for each in results]

    def total(floats):
        results = run(jax.tree.map(jnp.asarray, traced) | floats)
        return sum(jnp.abs(each).astype(np.float32).sum() for each in results)

    def dtypes(traced, *others):
        return [each.dtype for each in jax.eval_shape(lambda traced: run(traced, *others), traced)]

    # Under a user's jit there are no 64-bit types, and asking for one warns.
    with op_cases.blaming(node, values), warnings.catch_warnings(action="error"):
        if traced:
            jax.eval_shape(jax.vmap(run), jax.tree.map(lambda value: np.stack([value] * 2), traced))
        if floats and differentiable and "Grad" not in node.op and not updates:
            jax.eval_shape(jax.grad(total), floats)

    # A frozen graph's weights are NumPy arrays that are too large to fold.
    with (
        op_cases.blaming(node, values),
        jax.enable_x64(True),
        mock.patch.object(calling, "MAX_FOLDED_ELEMENTS", -1),
    ):
        variables = {i: values[i] for i in range(updates)}
        assert dtypes(variables | dict(list(traced.items())[-1:])) == [
            np.asarray(each).dtype for each in expected
        ]
        if typed_by_t:  # TF 1.15 has few bfloat16 kernels for the CPU, so only the types can be compared
            narrow = [
                x.astype(BFLOAT16) if typed_by_t[0][i] or i < updates else x for i, x in enumerate(values)
            ]
            retyped = dataclasses.replace(node, attrs={**node.attrs, "T": np.dtype(BFLOAT16)})
            found = dtypes({i: narrow[i] for i in traced}, narrow, retyped)
            flags = [True] * updates or typed_by_t[1]
            assert all(dtype == BFLOAT16 for dtype, flag in zip(found, flags, strict=True) if flag)

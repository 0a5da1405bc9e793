"""What an op does not cover is refused by name, and data on which TensorFlow fails also fails the step."""

import jax
import numpy as np
import pytest

from ferry_graph.graph import Node
from ferry_graph.values import Unsupported
from support.op_cases import run_op

X, IDS, CLASSES = np.ones((3, 3), np.float32), np.int32([0, 1, 3]), np.int64([[0]])
SAMPLES = {"num_sampled": 5, "unique": True}
CTC = [np.ones((2, 1, 4), np.float32), np.int64([[0, 0], [0, 1]])]


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "named"),
    [
        ("SpaceToDepth", [X], {"block_size": 2, "data_format": "NCHW_VECT_C"}, "NCHW_VECT_C"),
        ("Relu", [X], {"T": X.dtype, "_mark": 1, "ceiling": 6}, "its attribute ceiling, which is 6"),
        ("ReverseSequence", [X, IDS], {"seq_dim": 0}, "batch_dim == seq_dim"),
        ("Relu", [X], {"sorted": True}, "its attribute sorted"),
        ("MaxPool", [X], {"explicit_paddings": (0, 1)}, "explicit_paddings"),
        ("MatrixDiagPartV2", [X, np.int32([-1, 1]), X[0, 0]], {}, "several diagonals"),
        ("UniformCandidateSampler", [CLASSES], SAMPLES | {"range_max": 4}, "5 different classes from 4"),
        ("FixedUnigramCandidateSampler", [CLASSES], SAMPLES | {"unigrams": (1, 0, 2, 0, 3)}, "from 3"),
        ("FixedUnigramCandidateSampler", [CLASSES], SAMPLES | {"vocab_file": "counts.csv"}, "vocab_file"),
        ("CTCLoss", [*CTC, IDS[:2], IDS[1:2]], {"preprocess_collapse_repeated": True}, "preprocess_collapse"),
        ("StatelessRandomUniform", [IDS[1:], IDS[1:]], {"dtype": np.dtype(np.float64)}, "enable_x64"),
    ],
)
def test_unsupported_attributes(op, inputs, attributes, named):
    with pytest.raises(Unsupported, match=named):
        run_op(Node("node", op, (), (), attributes), inputs)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("Gather", [X, IDS], {}, "an index is not in [0, 3)"),
        ("Gather", [X, -IDS], {}, "an index is not in [0, 3)"),
        ("GatherNd", [X, IDS[1:]], {}, "does not index into shape [3, 3]"),
        ("SparseSoftmaxCrossEntropyWithLogits", [X, IDS], {}, "outside the valid range of [0, 3)"),
        ("CheckNumerics", [X * np.inf], {"message": "loss"}, "loss : Tensor had Inf values"),
        ("Cholesky", [-X], {}, "not positive definite"),
        ("CTCLoss", [*CTC, IDS[:2], np.int32([1])], {}, "Not enough time"),
        ("CTCLoss", [*CTC, IDS[1:], np.int32([2])], {}, "blank"),
    ],
)
def test_bad_data_fails_one_check(op, inputs, attributes, message):
    def checks(inputs):
        found = {}
        run_op(Node("node", op, (), (), attributes), inputs, check=lambda ok, why: found.update({why: ok}))
        return found

    (failed,) = [why for why, ok in jax.jit(checks)(inputs).items() if not ok]
    assert message in failed

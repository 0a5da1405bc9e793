import numpy as np
import pytest

from ferry_graph.graph import Node
from support import op_cases
from support.op_cases import case, const
from support.op_families import BFLOAT16, BOTH, compared

COUNT = 4000
SEEDED = {"seed": 1, "seed2": 2}


def distance(first, second):
    """Kolmogorov and Smirnov's: the largest gap between two samples' distribution functions."""
    first, second = (np.sort(np.ravel(each).astype(float)) for each in (first, second))
    points = np.concatenate([first, second])
    return np.abs(
        np.searchsorted(first, points, "right") - np.searchsorted(second, points, "right")
    ).max() / len(first)


def in_distribution(tf1, cases, tolerance, outputs):
    """Each case has COUNT draws along its longest axis. Like samples are over 0.05 apart once in 10,000 times."""
    recorded = tf1.call("tf1_ops.run", cases)
    for (node, inputs, actual), (_, _, expected) in zip(
        op_cases.run_recorded(recorded), recorded, strict=True
    ):
        with op_cases.blaming(node, inputs):
            for ours, theirs in zip(map(np.asarray, actual), expected, strict=True):
                assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
                series = (
                    np.moveaxis(each, np.argmax(each.shape), -1).reshape(-1, COUNT) for each in (ours, theirs)
                )
                assert max(map(distance, *series)) < 0.05
    return recorded


@compared(compare=in_distribution)
def test_distributions(draw):
    shape = const([COUNT])
    for name in ("RandomUniform", "RandomStandardNormal", "TruncatedNormal"):
        for dtype in (np.float32, BFLOAT16):
            yield case(name, shape=shape, dtype=dtype, **SEEDED)
    yield case("RandomUniformInt", shape=shape, minval=np.int64(-2), maxval=np.int64(3), **SEEDED)
    yield case("RandomGamma", shape=shape, alpha=np.float32([0.5, 4]), **SEEDED)
    yield case("RandomPoissonV2", shape=shape, rate=np.float32([0.5, 20]), **SEEDED)
    yield case(
        "Multinomial", logits=np.float32([[0, 1, 2], [1, np.inf, 0]]), num_samples=const(COUNT), **SEEDED
    )
    rows = {"means": [0, 5], "stdevs": [1, 2], "minvals": [-0.5, 6], "maxvals": [3, 9]}
    rows = {name: np.float32(values) for name, values in rows.items()}
    yield case("ParameterizedTruncatedNormal", shape=const([2, COUNT]), **rows, **SEEDED)


def as_permutation(tf1, cases, tolerance, outputs):
    recorded = tf1.call("tf1_ops.run", cases)
    for (_, (rows,), (ours,)), (_, _, (theirs,)) in zip(
        op_cases.run_recorded(recorded), recorded, strict=True
    ):
        assert sorted(ours.tolist()) == sorted(theirs.tolist())
        assert not np.array_equal(ours, rows)
    return recorded


@compared(compare=as_permutation)
def test_shuffling_keeps_rows_whole(draw):
    yield case("RandomShuffle", value=draw.floats(20, 3))


def as_samplers(tf1, cases, tolerance, outputs):
    """Every class is a true class here, so the second output holds the expected count of each."""
    recorded = tf1.call("tf1_ops.run", cases)
    for (node, inputs, ours), (_, _, theirs) in zip(op_cases.run_recorded(recorded), recorded, strict=True):
        with op_cases.blaming(node, inputs):
            sampled, of_each, of_sampled = map(np.asarray, ours)
            assert [(each.dtype, each.shape) for each in ours] == [
                (each.dtype, each.shape) for each in theirs
            ]
            assert distance(sampled, theirs[0]) < 0.05
            assert (len(set(sampled)) == len(sampled)) == node.attrs["unique"]
            np.testing.assert_allclose(of_sampled, of_each[sampled, 0], 1e-6)
            # The number of tries that unique samples take is itself random.
            np.testing.assert_allclose(of_each, theirs[1], 0.06 if node.attrs["unique"] else 1e-4)
    return recorded


@compared(compare=as_samplers)
def test_candidate_samplers(draw):
    classes = 2 * COUNT
    for unique in BOTH:
        settings = {"num_true": 1, "num_sampled": COUNT, "unique": unique, "range_max": classes, **SEEDED}
        settings["true_classes"] = np.arange(classes)[:, None]
        yield case("UniformCandidateSampler", **settings)
        yield case("LogUniformCandidateSampler", **settings)
        counts = np.linspace(1, 99, classes - 2).tolist()
        yield case(
            "FixedUnigramCandidateSampler", unigrams=counts, distortion=0.75, num_reserved_ids=2, **settings
        )


@compared(2e-5)
def test_what_draws_nothing(draw):
    classes = draw.ints(0, 9, 6, 2, dtype=np.int64)
    yield case("AllCandidateSampler", true_classes=classes, num_true=2, num_sampled=9, unique=True)
    yield case(
        "ComputeAccidentalHits",
        true_classes=classes,
        sampled_candidates=np.int64([3, 1, 7, 3, 0]),
        num_true=2,
    )
    yield case("RandomGammaGrad", alpha=draw.positive(4), sample=draw.positive(3, 4))


def test_log_uniform_classes_are_even_where_a_float32_would_skip_them():
    settings = {"num_sampled": 20_000, "unique": False, "range_max": 1 << 30}
    node = Node("node", "LogUniformCandidateSampler", (), (), settings)
    ids = np.asarray(op_cases.run_op(node, [np.int32([[0]])])[0])
    assert np.mean(ids >= 1 << 25) == pytest.approx(5 / 30, abs=0.01)
    assert np.mean(ids[ids >= 1 << 25] % 2) == pytest.approx(0.5, abs=0.04)

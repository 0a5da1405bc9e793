"""A seed gives the original's windows, in the original's order."""

from pathlib import Path

import numpy as np
import pytest

from ferry_core.errors import UserError
from ferry_core.gpt2.batches import Corpus, RandomBatches, Shape, open_fixed

RECORDED = Path(__file__).parents[2] / "reference" / "gpt2"


@pytest.fixture(scope="module")
def corpus():
    chunks = np.load(str(RECORDED / "dataset.npz"))
    return Corpus([chunks[f"arr_{index}"] for index in range(4)])


def test_the_first_draws_are_used_last(corpus):
    recorded = np.load(str(RECORDED / "batches.npz"))["batches"].reshape(80, 32)
    batches = RandomBatches(corpus, Shape(accumulated=2, rows=4, length=16, span=32), seed=7)
    used = np.concatenate([np.asarray(batches.next(step)).reshape(8, 16) for step in range(25)])
    np.testing.assert_array_equal(used[::-1][:80], recorded[:, :16])


@pytest.mark.parametrize("rows", [28, 450])
def test_a_saved_position_continues_the_stream(corpus, rows):
    first, second = (RandomBatches(corpus, Shape(1, rows, 32, 32), seed) for seed in (7, 8))
    for step in range(9):
        first.next(step)
    second.seek(first.position())
    for step in range(9, 20):
        np.testing.assert_array_equal(first.next(step).starts, second.next(step).starts)


def test_a_position_in_another_dataset_draws_only_from_this_one(corpus):
    before = RandomBatches(corpus, Shape(1, 4, 32, 32), 7)
    before.next(0)
    after = RandomBatches(Corpus([np.arange(40)]), Shape(1, 4, 32, 32), 7)
    after.seek(before.position())
    assert (np.diff(np.asarray(after.next(1))) == 1).all()


def test_a_host_reads_only_the_rows_it_asks_for():
    reads = []

    class Watched(list):
        def __getitem__(self, index):
            reads.append(index.start)
            return super().__getitem__(index)

    windows = RandomBatches(Corpus([Watched(range(999))]), Shape(1, 8, 4, 4), 0).next(0)
    assert windows[:, 2:4, :][0, :, 0].tolist() == reads == windows.starts[0, 2:4].tolist()


def test_windows_reach_past_four_billion_tokens():
    huge = Corpus([np.broadcast_to(np.uint16(value), 3 << 31) for value in (1, 2)])
    windows = RandomBatches(huge, Shape(1, 64, 4, 4), 0).next(0)
    np.testing.assert_array_equal(np.asarray(windows)[0, :, 0], 1 + (windows.starts[0] >= 3 << 31))


@pytest.mark.parametrize("lengths", [[], [0], [32], [33], [32] * 50, [34] + [30] * 5000])
def test_too_little_text_is_refused(lengths):
    with pytest.raises(UserError, match=r"corpus\.npz: holds"):
        Corpus([np.zeros(length, np.uint16) for length in lengths]).check_holds(32, "corpus.npz")


@pytest.mark.parametrize("lengths", [[34], [5] * 100 + [60] + [5] * 100])
def test_one_chunk_that_holds_a_window_is_enough(lengths):
    corpus = Corpus([np.arange(length) for length in lengths])
    corpus.check_holds(32, "corpus.npz")
    assert (np.diff(np.asarray(RandomBatches(corpus, Shape(1, 4, 32, 32), 0).next(0))) == 1).all()


def test_fixed_batches_may_be_one_array_of_an_npz_with_an_axis_for_accumulation(tmp_path):
    batches, path = np.arange(48).reshape(2, 2, 3, 4), tmp_path / "batches.npz"
    np.savez(str(path), **{"Placeholder:0": batches})
    assert open_fixed(path).tolist() == batches.reshape(2, 6, 4).tolist()
    np.savez(str(path), batches, batches)
    with pytest.raises(UserError, match="must hold one array"):
        open_fixed(path)

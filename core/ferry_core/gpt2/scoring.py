"""Score passages of any lengths in batches of a few shapes, since JAX compiles once for each."""

from __future__ import annotations

import collections
import itertools
import math
import sys
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import numpy as np

from ferry_core import events
from ferry_core.errors import JobFailed

_LARGEST_EXPONENT = math.log(sys.float_info.max)
_MANY = 256  # rows of one length


class Passage(NamedTuple):
    tokens: np.ndarray
    scored: int  # how many tokens, at its end, the model must predict


class Scored(NamedTuple):
    """One entry for each passage."""

    loss: np.ndarray  # summed over its scored tokens
    all_greedy: np.ndarray  # every one of them was the model's first choice
    last_greedy: np.ndarray


class EvalSet(NamedTuple):
    passages: Sequence[Passage]
    protocol: str
    mark: Callable[[Scored], dict[str, float]]
    endings: int = 1  # this many passages in a row begin with the same context


class Row(NamedTuple):
    """What the member's method takes for one row, and where each passage's scores are in its answer."""

    by_token: Sequence[np.ndarray]
    by_score: Sequence[np.ndarray]
    spans: dict[int, slice]  # by index of passage


def score(
    member: Any, passages: Sequence[Passage], batch_tokens: int, emit: events.Emit, endings: int = 1
) -> Scored:
    """With several `endings`, the member must have `score_branches`."""
    count = len(passages)
    scored = Scored(np.zeros(count), np.zeros(count, bool), np.zeros(count, bool))
    if endings == 1:
        method, rows = member.score, plain_rows(passages)
    else:
        method = member.score_branches
        rows = [_branched_row(passages, range(first, first + endings)) for first in range(0, count, endings)]
    done, total = 0, sum(len(row.by_token[0]) for row in rows)
    for batch, arrays in batches(rows, batch_tokens):
        for row, losses, greedy in zip(batch, *method(*arrays)):
            for index, span in row.spans.items():
                scored.loss[index] = losses[span].sum(dtype=np.float64)
                scored.all_greedy[index], scored.last_greedy[index] = greedy[span].all(), greedy[span][-1]
            if not np.isfinite(scored.loss[list(row.spans)]).all():
                raise JobFailed(
                    "the model's loss is not finite: its weights are damaged, or overflow this --dtype"
                )
            done += len(row.by_token[0])
        emit(events.Progress("scoring", done, total, "tokens"))
    return scored


def plain_rows(passages: Sequence[Passage]) -> list[Row]:
    return [
        Row([tokens], [np.arange(len(tokens) - scored, len(tokens))], {index: slice(scored)})
        for index, (tokens, scored) in enumerate(passages)
    ]


def _branched_row(passages: Sequence[Passage], indices: Sequence[int]) -> Row:
    """The tokens that the passages share, and then the rest of each. Equal passages get equal scores."""
    keys = {index: (tuple(passages[index].tokens.tolist()), passages[index].scored) for index in indices}
    columns = zip(*(ids[:-1] for ids, _ in keys.values()))
    shared = len(list(itertools.takewhile(lambda column: len(set(column)) == 1, columns)))
    tokens, branches = list(keys[indices[0]][0][:shared]), [0] * shared
    sources: list[int] = []
    labels: list[int] = []
    spans = {}
    for branch, (ids, scored) in enumerate(dict.fromkeys(keys.values()), 1):
        own = ids[shared:-1]
        sources += [*range(shared), *range(len(tokens), len(tokens) + len(own))][-scored:]
        labels += ids[-scored:]
        spans[ids, scored] = slice(len(labels) - scored, len(labels))
        tokens += own
        branches += [branch] * len(own)
    by_token, by_score = np.array([tokens, branches], np.int32), np.array([sources, labels], np.int32)
    return Row(list(by_token), list(by_score), {index: spans[key] for index, key in keys.items()})


def batches(rows: Sequence[Row], batch_tokens: int) -> Iterator[tuple[list[Row], list[np.ndarray]]]:
    """Some rows, and their arrays stacked. Padding follows the text, so a causal model never sees it."""
    longest = max(len(row.by_token[0]) for row in rows)
    buckets = collections.defaultdict(list)
    for row in rows:
        buckets[min(padded_length(len(row.by_token[0])), longest)].append(row)
    # The longest come first, so that memory runs out at the start if it is going to.
    for length, members in sorted(buckets.items(), reverse=True):
        count = min(max(1, batch_tokens // length), len(members))
        members.sort(key=lambda row: len(row.by_score[0]))
        widest = len(members[-1].by_score[0])
        for first in range(0, len(members), count):
            batch = members[first : first + count]
            # The logits are a quarter of the work, so a long task is worth a few widths for each length.
            width = min(padded_length(len(batch[-1].by_score[0])), widest) if len(members) > _MANY else widest
            by_token = _stacked([row.by_token for row in batch], count, length, filler=0)
            yield batch, by_token + _stacked([row.by_score for row in batch], count, width, filler=1)


def _stacked(rows: Sequence[Sequence[np.ndarray]], count: int, width: int, filler: int) -> list[np.ndarray]:
    arrays = np.full((len(rows[0]), count, width), filler, np.int32)
    for number, row in enumerate(rows):
        arrays[:, number, : len(row[0])] = row
    return list(arrays)


def padded_length(length: int) -> int:
    """Multiples of 16 up to 128, and from there four lengths to each doubling."""
    step = max(16, 1 << max(0, length.bit_length() - 3))
    return length + -length % step


def perplexities(**losses: float) -> dict[str, float]:
    """e to each mean loss, less those too large for a float."""
    return {name: math.exp(loss) for name, loss in losses.items() if loss < _LARGEST_EXPONENT}

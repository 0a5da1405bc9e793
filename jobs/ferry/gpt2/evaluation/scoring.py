"""Score passages of any lengths in batches of a few shapes, since JAX compiles once for each."""

from __future__ import annotations

import collections
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ferry_core import events
from ferry_core.errors import JobFailed
from ferry_core.gpt2.member import Member

_LARGEST_EXPONENT = math.log(sys.float_info.max)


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


def score(member: Member, passages: Sequence[Passage], batch_tokens: int, emit: events.Emit) -> Scored:
    count = len(passages)
    scored = Scored(np.zeros(count), np.zeros(count, bool), np.zeros(count, bool))
    done, total = 0, sum(len(passage.tokens) for passage in passages)
    for indices, tokens, positions in batches(passages, batch_tokens):
        losses, greedy = member.score(tokens, positions)
        for row, index in enumerate(indices):
            real = passages[index].scored
            scored.loss[index] = losses[row, :real].sum(dtype=np.float64)
            scored.all_greedy[index] = greedy[row, :real].all()
            scored.last_greedy[index] = greedy[row, real - 1]
            done += len(passages[index].tokens)
        if not np.isfinite(scored.loss[indices]).all():
            raise JobFailed(
                "the model's loss is not finite: its weights are damaged, or overflow this --dtype"
            )
        emit(events.Progress("scoring", done, total, "tokens"))
    return scored


def batches(
    passages: Sequence[Passage], batch_tokens: int
) -> Iterator[tuple[list[int], np.ndarray, np.ndarray]]:
    """Indices of passages, their [row, token] ids, and the positions to score in each row.

    Padding follows the text, so a causal model never sees it.
    """
    longest = max(len(passage.tokens) for passage in passages)
    buckets = collections.defaultdict(list)
    for index, passage in enumerate(passages):
        buckets[min(padded_length(len(passage.tokens)), longest)].append(index)
    # The longest come first, so that memory runs out at the start if it is going to.
    for length, members in sorted(buckets.items(), reverse=True):
        rows = min(max(1, batch_tokens // length), len(members))
        width = max(passages[index].scored for index in members)
        for first in range(0, len(members), rows):
            indices = members[first : first + rows]
            tokens, positions = np.zeros((rows, length), np.int32), np.ones((rows, width), np.int32)
            for row, (ids, real) in enumerate(passages[index] for index in indices):
                tokens[row, : len(ids)] = ids
                positions[row, :real] = np.arange(len(ids) - real, len(ids))
            yield indices, tokens, positions


def padded_length(length: int) -> int:
    """Multiples of 16 up to 128, and from there four lengths to each doubling."""
    step = max(16, 1 << max(0, length.bit_length() - 3))
    return length + -length % step


def perplexities(**losses: float) -> dict[str, float]:
    """e to each mean loss, less those too large for a float."""
    return {name: math.exp(loss) for name, loss in losses.items() if loss < _LARGEST_EXPONENT}

"""How JAX cuts a batch into pieces of a few shapes. TF1 needs to know too, since the dropout masks follow from it.

A piece is the Q questions that one device works on at a time: N real tokens, in sequences padded to T.
`seats` [..., devices, Q] holds each seat's question, as an index into the batch, or -1 for none.
"""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

import numpy as np

from ferry_core.swag.plan import Plan

MAX_BUCKETS = 4  # and so compilations
BATCHES_PER_BUCKET = 50  # a shape must be used about this often to be worth compiling
USUAL_SHARE = 0.95  # of batches; the rest hold a rare long sequence, and use the largest bucket
TOKEN_MULTIPLE, LENGTH_MULTIPLE = 16, 8


class Bucket(NamedTuple):
    tokens: int  # N
    length: int  # T


def train_seats(plan: Plan, devices: int) -> np.ndarray:
    """Seats [turns, accumulated batches, devices, Q]. As many shards as divide the devices share a turn."""
    shards, abreast = plan.job.shards, math.gcd(plan.job.shards, devices)
    batches = plan.job.training.accumulate_gradients
    questions = np.arange(plan.questions_per_step).reshape(shards // abreast, abreast, batches, -1)
    return deal(questions.swapaxes(1, 2), devices // abreast).reshape(shards // abreast, batches, devices, -1)


def need(seats: np.ndarray, lengths: np.ndarray) -> Bucket:
    """The least that holds a batch with these `lengths` [questions, choices]."""
    per_piece = np.append(lengths.sum(axis=-1), 0)[seats].sum(axis=-1)
    return Bucket(int(per_piece.max()), int(lengths.max()))


def first_fit(least: Bucket, buckets: Sequence[Bucket]) -> Bucket:
    return next(each for each in buckets if each.tokens >= least.tokens and each.length >= least.length)


def deal(questions: np.ndarray, devices: int) -> np.ndarray:
    """Seats [..., devices, Q] for `questions` [..., count], in order, with -1 in those left over."""
    spare = -questions.shape[-1] % devices
    padded = np.pad(questions, [(0, 0)] * (questions.ndim - 1) + [(0, spare)], constant_values=-1)
    return padded.reshape(*questions.shape[:-1], devices, -1)


def choose_buckets(needs: Sequence[Bucket]) -> list[Bucket]:
    """A few shapes, smallest first, that between them hold every batch with little to spare."""
    tokens, lengths = np.array(needs).T
    count = min(MAX_BUCKETS, 1 + len(needs) // BATCHES_PER_BUCKET)
    # The token counts are bell-shaped, so the cuts lie closer together, in share, toward the long tail.
    shares = [1 - (1 - index / count) ** 1.5 for index in range(1, count)]
    usual = [(np.quantile(tokens, share), np.quantile(lengths, USUAL_SHARE)) for share in shares]
    return sorted(
        {
            Bucket(_round_up(size, TOKEN_MULTIPLE), _round_up(length, LENGTH_MULTIPLE))
            for size, length in [*usual, (tokens.max(), lengths.max())]
        }
    )


def _round_up(size: float, multiple: int) -> int:
    return int(np.ceil(size / multiple)) * multiple

"""The dropout masks that the JAX back end draws, where a mask follows its token into a packed piece.

Each question comes with a key: five numbers, which say where JAX would have put it. The letters are the
model's, with Q for questions and C for choices.
"""

from __future__ import annotations

from typing import Iterable

import numpy as np
import tensorflow as tf

from ferry_core.swag import pieces
from ferry_core.swag.plan import Plan
from ferry_tf1 import threefry
from ferry_tf1.masks import Masks, OwnMasks, along, checksum, hashed_keep

# Its piece's two random words, the questions and the tokens before it in that piece, and the piece's T.
KEY_SIZE = 5


class Keys:
    """Made on the host, from the lengths [Q, C] of all the batches that JAX would choose its shapes from."""

    def __init__(self, plan: Plan, batches: Iterable[np.ndarray]) -> None:
        self._plan, seats = plan, pieces.train_seats(plan, plan.job.machine.max_cores or 1)
        self._seats = seats.reshape(-1, seats.shape[-1])
        self._buckets = pieces.choose_buckets([pieces.need(seats, lengths_QC) for lengths_QC in batches])

    def at(self, step: int, lengths_QC: np.ndarray) -> np.ndarray:
        """Those of a step's questions: [Q, KEY_SIZE]."""
        seed, count = self._plan.job.training.seed, len(lengths_QC)
        keys = np.zeros((count, KEY_SIZE), np.uint32)
        if self._plan.job.training.dropout_masks == "tf1":
            keys[:, 0], keys[:, 1] = seed, step * count + np.arange(count)
            return keys.view(np.int32)
        piece, seat = np.nonzero(self._seats >= 0)
        question = self._seats[piece, seat]
        tokens = np.append(lengths_QC.sum(axis=-1), 0)[self._seats]
        keys[question, :2] = threefry.fold_in(threefry.fold_in(np.array([0, seed], np.uint32), step), piece)
        keys[question, 2], keys[question, 3] = seat, (tokens.cumsum(axis=-1) - tokens)[piece, seat]
        keys[:, 4] = pieces.first_fit(pieces.need(self._seats, lengths_QC), self._buckets).length
        return keys.view(np.int32)


def of(keys_Q5: tf.Tensor, mask_QCT: tf.Tensor, plan: Plan) -> Masks:
    if plan.job.training.dropout_masks == "tf1":
        return OwnMasks(keys_Q5[0, :2])
    return _JaxMasks(keys_Q5, mask_QCT, f"bert/encoder/layer_{plan.config.num_hidden_layers - 1}/")


class _JaxMasks:
    """JAX's last layer has only each sequence's first token. No other one reaches the loss from there."""

    def __init__(self, keys_Q5: tf.Tensor, mask_QCT: tf.Tensor, last_layer: str) -> None:
        self._keys_Q5, self._mask_QCT, self._last_layer = keys_Q5, mask_QCT, last_layer

    def keep(self, x: tf.Tensor, rate: float, site: str) -> tf.Tensor:
        questions, choices, length = self._mask_QCT.shape.as_list()
        columns = tf.unstack(tf.reshape(self._keys_Q5, [questions, 1, 1, 1, 1, KEY_SIZE]), axis=-1)
        *key, seat, tokens_before, padded = columns  # each broadcasts to [Q, C, H, T, S or E]
        sequence, width = seat * choices + along(-4, choices), int(x.shape[-1])
        is_last = site.startswith(self._last_layer)
        if x.shape.rank == 4:
            head = sequence * int(x.shape[1]) + along(-3, int(x.shape[1]))
            row = head + 0 * along(-2, length) if is_last else head * padded + along(-2, length)
            first = row * padded
        elif int(x.shape[0]) == questions * choices:
            first = sequence * width
        elif is_last:
            first = (sequence + 0 * along(-2, length)) * width
        else:
            earlier_QC = tf.cumsum(tf.reduce_sum(self._mask_QCT, axis=-1), axis=1, exclusive=True)
            first = (tokens_before + earlier_QC[:, :, None, None, None] + along(-2, length)) * width
        by_question = [tf.reshape(each, [questions, -1, 1]) for each in (*key, first)]
        return tf.reshape(
            hashed_keep(by_question[:2], checksum(site), [by_question[2], along(-1, width)], rate), x.shape
        )

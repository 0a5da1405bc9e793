"""Sequences without their padding, in a few shapes that are known before the first step.

Nearly all of BERT's work is done token by token, so the real tokens of a batch are laid end to end. Only
attention spreads them out again. The letters are BERT's, with N for those tokens and Q for questions.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ferry_core.swag import pieces
from ferry_core.swag.features import Features
from ferry_core.swag.pieces import Bucket
from ferry_jax.swag.model import BERTMultipleChoice, attend


class Inputs(NamedTuple):
    """The questions that one device works on at a time. An index past the end means "nothing"."""

    ids_N: Any
    segments_N: Any
    positions_N: Any
    slot_N: Any  # where each token lies in the flattened [B, T]
    token_BT: Any  # its inverse
    labels_Q: Any
    share_Q: Any  # each question's weight in its shard's mean; 0 for one that only fills up a device

    @property
    def mask_BT(self) -> jax.Array:
        return self.token_BT < len(self.ids_N)

    def spread(self, x_NE: jax.Array) -> jax.Array:
        """To [B, T, E], with zeros for padding."""
        return _move(x_NE, self.token_BT.reshape(-1), self.slot_N).reshape(*self.token_BT.shape, -1)

    def collect(self, x_BTE: jax.Array) -> jax.Array:
        """Back to [N, E]."""
        return _move(x_BTE.reshape(self.token_BT.size, -1), self.slot_N, self.token_BT.reshape(-1))

    def firsts(self, x_NE: jax.Array) -> jax.Array:
        """Each sequence's first token: [B, E]."""
        return _take(x_NE, self.token_BT[:, 0])


def packed_logits(model: BERTMultipleChoice, inputs: Inputs, rngs: nnx.Rngs | None = None) -> jax.Array:
    """What `model` gives for the padded questions: [Q, choices]."""

    def among_all(q_NE: jax.Array, k_NE: jax.Array, v_NE: jax.Array, *rest: Any) -> jax.Array:
        q_BTE, k_BTE, v_BTE = map(inputs.spread, (q_NE, k_NE, v_NE))
        return inputs.collect(attend(inputs.mask_BT, q_BTE, k_BTE, v_BTE, *rest))

    def from_firsts(q_BE: jax.Array, k_NE: jax.Array, v_NE: jax.Array, *rest: Any) -> jax.Array:
        return attend(inputs.mask_BT, q_BE[:, None], inputs.spread(k_NE), inputs.spread(v_NE), *rest)[:, 0]

    x_NE = model.bert.embeddings(inputs.ids_N, inputs.segments_N, inputs.positions_N, rngs)
    *earlier, last = model.bert.layers
    for layer in earlier:
        x_NE = layer(x_NE, x_NE, among_all, rngs)
    # The pooler reads only each sequence's first token, so the last layer makes no other.
    first_BE = last(inputs.firsts(x_NE), x_NE, from_firsts, rngs)
    return model.logits(first_BE[:, None], rngs).reshape(len(inputs.labels_Q), -1)


def _take(x: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.take(x, index, axis=0, mode="fill", fill_value=0)


@jax.custom_vjp
def _move(x: jax.Array, index: jax.Array, inverse: jax.Array) -> jax.Array:
    """No row is taken twice, so the gradient is a gather too, and not the far slower scatter."""
    return _take(x, index)


_move.defvjp(
    lambda x, index, inverse: (_take(x, index), inverse),
    lambda inverse, gradient: (_take(gradient, inverse), None, None),
)


@dataclass(frozen=True)
class Packer:
    """Deals a batch out to the `seats` of `ferry_core.swag.pieces`. It runs on the host."""

    seats: np.ndarray
    share: float = 1.0

    def need(self, lengths: np.ndarray) -> Bucket:
        return pieces.need(self.seats, lengths)

    def pack(self, batch: Features, buckets: Sequence[Bucket] = ()) -> Inputs:
        """Into the first of `buckets` that is large enough; without any, into the tightest shape."""
        need = self.need(batch.lengths())
        bucket = pieces.first_fit(need, buckets or [need])
        grid, seats = self.seats.shape[:-1], self.seats.shape[-1]
        packed = [self._piece(batch[row[row >= 0]], bucket) for row in self.seats.reshape(-1, seats)]
        return jax.tree.map(lambda *parts: np.stack(parts).reshape(*grid, *parts[0].shape), *packed)

    def shapes(self, choices: int, bucket: Bucket) -> Inputs:
        """What `pack` returns, as `ShapeDtypeStruct`s."""
        *grid, seats = self.seats.shape
        sizes = [*[(bucket.tokens,)] * 4, (seats * choices, bucket.length), (seats,)]
        whole_numbers = (jax.ShapeDtypeStruct((*grid, *size), np.int32) for size in sizes)
        return Inputs(*whole_numbers, jax.ShapeDtypeStruct((*grid, seats), np.float32))  # type: ignore[call-arg]

    def _piece(self, questions: Features, bucket: Bucket) -> Inputs:
        seats, choices = self.seats.shape[-1], questions.input_ids.shape[1]
        real = questions.input_mask.nonzero()
        question, choice, position = real
        slot = (question * choices + choice) * bucket.length + position
        token = np.full(seats * choices * bucket.length, bucket.tokens, np.int32)
        token[slot] = np.arange(len(slot))

        def filled(values: np.ndarray, size: int, filler: int = 0) -> np.ndarray:
            return np.append(values, np.full(size - len(values), filler)).astype(np.int32)

        return Inputs(
            ids_N=filled(questions.input_ids[real], bucket.tokens),
            segments_N=filled(questions.segment_ids[real], bucket.tokens),
            positions_N=filled(position, bucket.tokens),
            slot_N=filled(slot, bucket.tokens, filler=len(token)),
            token_BT=token.reshape(-1, bucket.length),
            labels_Q=filled(questions.labels, seats),
            share_Q=(np.arange(seats) < len(questions)) * np.float32(self.share),
        )

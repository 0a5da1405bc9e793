"""The dropout masks and the noise that the JAX back end draws. The shapes' legend is the model's."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ferry_tf1 import threefry
from ferry_tf1.masks import along, checksum, hashed_keep

MIN_BLOCK, MAX_BLOCKS = 256, 4  # JAX attends in blocks of queries, and draws a mask for each


class JaxMasks(NamedTuple):
    """Of one core's rows, cut from those of the whole batch."""

    key: tf.Tensor
    core: int
    cores: int

    def keep(self, x: tf.Tensor, rate: float, site: str) -> tf.Tensor:
        if x.shape.rank == 4:
            rows, heads, length, _ = x.shape.as_list()
            return self._of_attention(rows, heads, length, rate, site)
        tokens, width = x.shape.as_list()
        index = [(self.core * tokens + along(-2, tokens)) * width, along(-1, width)]
        return hashed_keep(tf.unstack(self.key), checksum(site), index, rate)

    def _of_attention(self, rows: int, heads: int, length: int, rate: float, site: str) -> tf.Tensor:
        """There a block is [B x H, keys up to its end, its queries], and its shape is part of its site."""
        size = max(MIN_BLOCK, -(-length // MAX_BLOCKS))
        first_T1 = np.arange(length, dtype=np.int32)[:, None] // size * size
        keys_T1 = np.minimum(first_T1 + size, length)
        queries_T1 = keys_T1 - first_T1
        shapes = zip(keys_T1.ravel().tolist(), queries_T1.ravel().tolist())
        sites_T1 = [[checksum(f"{site}/{(self.cores * rows * heads, *shape)}")] for shape in shapes]
        group_BH11 = (self.core * rows + along(-4, rows)) * heads + along(-3, heads)
        index = [
            group_BH11 * keys_T1 * queries_T1,
            along(-2, length) - first_T1,
            along(-1, length) * queries_T1,
        ]
        return hashed_keep(tf.unstack(self.key), sites_T1, index, rate)


def noise(key: np.ndarray, shape: tuple[int, ...], chance: float, n_vocab: int) -> np.ndarray:
    """The id that replaces each token, or -1."""
    where, what = (threefry.fold_in(key, checksum(site)) for site in ("noise/where", "noise/what"))
    others = threefry.randint(what, shape, n_vocab).astype(np.int32)
    return np.where(threefry.bernoulli(where, chance, shape), others, -1)

"""What a layer gets from its variable scope: its weights, its dropout masks and its name in a trace."""

from __future__ import annotations

import contextlib
import zlib
from typing import Any, Iterator, Mapping

import tensorflow as tf

_CAPTURES = ("captures",)  # a collection whose key is no string is not saved with the graph


def using(weights: Mapping[str, Any]) -> tf.variable_scope:
    """A scope in which `tf.get_variable` makes nothing, and gives the entry of `weights` with that name."""
    return tf.variable_scope(
        tf.get_variable_scope(),
        custom_getter=lambda getter, name, **_: weights[name],
        auxiliary_name_scope=False,
    )


def scoped(name: str = "") -> str:
    return "/".join(filter(None, [tf.get_variable_scope().name, name]))


def site_key(key: tf.Tensor, site: str) -> tf.Tensor:
    """A key is two int32, since a TPU takes no other seed. The site goes into the first."""
    return tf.bitwise.bitwise_xor(key, [zlib.crc32(site.encode()) >> 1, 0])


def drop(x: tf.Tensor, rate: float, key: tf.Tensor | None, name: str = "") -> tf.Tensor:
    """The mask follows from `key` and the scope. That of `tf.nn.dropout` would restart in every session."""
    if key is None or rate == 0:
        return x
    keep = tf.random.stateless_uniform(tf.shape(x), site_key(key, scoped(name)), dtype=tf.float32) >= rate
    return x * tf.cast(keep, x.dtype) / (1 - rate)


def sow(x: tf.Tensor, name: str = "") -> tf.Tensor:
    """`x` itself, which `capture` keeps as the output of this scope."""
    for seen in tf.get_collection(_CAPTURES):
        seen[scoped(name)] = x
    return x


@contextlib.contextmanager
def capture() -> Iterator[dict[str, tf.Tensor]]:
    """What is sown meanwhile, by scope, in the order of computation."""
    seen: dict[str, tf.Tensor] = {}
    tf.add_to_collection(_CAPTURES, seen)
    try:
        yield seen
    finally:
        tf.get_default_graph().clear_collection(_CAPTURES)

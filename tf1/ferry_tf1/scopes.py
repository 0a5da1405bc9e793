"""What a layer gets from its variable scope: its weights, its dropout masks and its name in a trace."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Mapping

import tensorflow as tf

from ferry_tf1.masks import Masks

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


def drop(x: tf.Tensor, rate: float, masks: Masks | None, name: str = "") -> tf.Tensor:
    if masks is None or rate == 0:
        return x
    with tf.control_dependencies([x]):  # or TF would make every layer's mask at once, and hold them
        keep = masks.keep(x, rate, scoped(name))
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

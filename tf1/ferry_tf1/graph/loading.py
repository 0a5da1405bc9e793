"""A GraphDef from the modern side, and the values and errors that go back there."""

from __future__ import annotations

import contextlib
import importlib
import re
from pathlib import Path
from typing import Any, Callable, Iterator

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from ferry_core.errors import UserError, as_given
from ferry_tf1.graph import bfloat16


def load(serialized: bytes, path: Path) -> tf.Graph:
    definition = tf.GraphDef.FromString(serialized)
    known = {
        *op_def_registry.get_registered_ops(),
        *(each.signature.name for each in definition.library.function),
    }
    if any(node.op not in known for node in definition.node):
        for family in (
            "rnn",
            "seq2seq",
            "image",
            "resampler",
            "layers",
        ):  # which register their ops as they load
            importlib.import_module(f"tensorflow.contrib.{family}")
    bfloat16.widen(definition)
    with tf.Graph().as_default() as graph, explained(path, UserError, ValueError):
        tf.import_graph_def(definition, name="")
    return graph


@contextlib.contextmanager
def explained(path: Path, failure: Callable[[str], Exception], *others: type[Exception]) -> Iterator[None]:
    try:
        yield
    except (tf.errors.OpError, *others) as error:
        lines = getattr(error, "message", str(error)).strip().splitlines()
        said = " ".join(re.sub(r"\{\{function_node .*?\}\}", "", " ".join(lines[:2])).split())[:400]
        hint = "--data=OLD=NEW moves a path"
        address = re.search(
            r"/dev/null/([\w.+-]+):/([^\s;]*)", said
        )  # where the modern side leads an address
        if address:
            raise UserError(
                f"reads {address[1]}://{address[2]}, which is not on this machine", path, hint=hint
            ) from None
        if "No such file" in said:
            raise UserError(f"reads a file that is not there ({said})", path, hint=hint) from None
        raise failure(f"{as_given(path)}: TensorFlow says: {said}") from None


def portable(value: Any) -> np.ndarray:
    """NumPy has no name for TensorFlow's bfloat16."""
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype == tf.bfloat16.as_numpy_dtype else array

"""A GraphDef from the modern side, and the values and errors that go back there."""

from __future__ import annotations

import contextlib
import importlib
import re
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from ferry_core.errors import UserError, as_given
from ferry_tf1.graph import bfloat16

# What TF 2 has added that only labels a node, or says how fast to compute.
_HINTS = {
    *("debug_name", "metadata", "is_files", "replicate_on_split", "legacy_autotune", "validate_shape"),
    *("deterministic", "grad_a", "grad_b", "grad_x", "grad_y"),
}


def unknown(ops: Iterable[str]) -> list[str]:
    """Those that TF 1.15 lacks."""
    missing = set(ops) - {"ParallelMapDatasetV2"}
    if not missing <= op_def_registry.get_registered_ops().keys():
        for family in ("rnn", "seq2seq", "image", "resampler", "layers"):  # which register ops as they load
            importlib.import_module(f"tensorflow.contrib.{family}")
    return sorted(missing - op_def_registry.get_registered_ops().keys())


def _from_tf2(node: tf.NodeDef, siblings: Any, is_in_function: bool) -> None:
    """The same node for TF 1.15. `ferry_graph.safety` has noted the attributes that are at their defaults."""
    idle = {*_HINTS, *map(tf.compat.as_text, node.attr["_defaults"].list.s)}
    del node.attr["_defaults"]
    if node.op == "ParallelMapDatasetV2":
        node.op = "MapDataset"
        del node.input[sum(not name.startswith("^") for name in node.input) - 1]
    if re.fullmatch(r"FusedBatchNorm(V.)?", node.op) and node.attr["is_training"].b:
        # TF 2 passes the moving averages, which it does not use either.
        controls = [] if is_in_function else ["^" + node.input[0].partition(":")[0]]
        empty = siblings.add(name=f"{node.name}/ferry_empty", op="Const", input=controls)
        empty.attr["value"].tensor.CopyFrom(tf.make_tensor_proto([], tf.float32))
        empty.attr["dtype"].type = tf.float32.as_datatype_enum
        node.input[3:5] = [f"{empty.name}:output:0" if is_in_function else empty.name] * 2
    known = op_def_registry.get_registered_ops().get(node.op)
    for name in idle.intersection(node.attr) - {each.name for each in known.attr} if known else ():
        del node.attr[name]


def load(serialized: bytes, path: Path) -> tf.Graph:
    definition = tf.GraphDef.FromString(serialized)
    functions = definition.library.function
    unknown({node.op for node in definition.node} - {each.signature.name for each in functions})
    for index, nodes in enumerate((definition.node, *(each.node_def for each in functions))):
        for node in [node for node in nodes if "_defaults" in node.attr]:
            _from_tf2(node, nodes, is_in_function=index > 0)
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
        said = " ".join(
            re.sub(r"\{\{function_node .*?\}\}| \(defined at .*?\) ", "", " ".join(lines[:2])).split()
        )[:400]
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

"""A saved pipeline that asks ferry for each file as it opens it, since its dataset does not fit the disk."""

from __future__ import annotations

import re
from multiprocessing.connection import Client
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import script_ops

_OPENS_FILES = re.compile(r"ReadFile|(Experimental)?(TFRecord|TextLine|FixedLengthRecord|CSV)Dataset(V2)?")
_kept: list[Any] = []  # TensorFlow refers only weakly to a Python function


def asking(serialized: bytes, address: str) -> bytes:
    """The GraphDef, with a call before each reader. The socket at `address` answers a path with that of a copy."""

    def copy_of(path: bytes) -> bytes:
        with Client(address, "AF_UNIX") as ferry:
            ferry.send_bytes(path)
            return ferry.recv_bytes()

    def copies(paths: Any) -> np.ndarray:
        return np.vectorize(copy_of, [object])(np.asarray(paths, object))

    _kept.append(copies)
    text, token = (
        tf.AttrValue(list={"type": [tf.string.as_datatype_enum]}),
        script_ops._py_funcs.insert(copies),
    )
    attrs = {"token": tf.AttrValue(s=token.encode()), "Tin": text, "Tout": text}
    definition = tf.GraphDef.FromString(serialized)
    bodies = [(function.node_def, ":output:0") for function in definition.library.function]
    for nodes, output in [(definition.node, ""), *bodies]:
        for reader in [node for node in nodes if _OPENS_FILES.fullmatch(node.op)]:
            call = nodes.add(
                name=f"{reader.name}/ferry_copy", op="PyFunc", input=reader.input[:1], attr=attrs
            )
            reader.input[0] = call.name + output
    return definition.SerializeToString()

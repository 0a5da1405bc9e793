"""TensorFlow's own client never sees a `gs://` path. Wherever one leaves Python, it becomes the parent's local copy."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python import pywrap_tensorflow, pywrap_tensorflow_internal
from tensorflow.python.client.session import BaseSession
from tensorflow.python.data.ops import readers
from tensorflow.python.framework import tensor_util
from tensorflow.python.ops.gen_io_ops import _op_def_lib

from ferry_core.errors import COPY_OF_BUCKETS, STREAMED, as_given
from ferry_tf1.scripts.patching import around

# The functions beneath `tf.gfile`, `tf.python_io` and `tf.summary`, and how each uses its leading paths.
_USES = {
    **dict.fromkeys(("FileExists", "IsDirectory", "Stat", "GetChildren", "GetMatchingFiles"), ("list",)),
    **dict.fromkeys(("DeleteFile", "DeleteRecursively", "RecursivelyCreateDir"), ("list",)),
    **dict.fromkeys(("CreateBufferedInputStream", "PyRecordReader_New"), ("read",)),
    **dict.fromkeys(("CreateDir", "PyRecordWriter_New", "EventsWriter"), ("write",)),
    "CopyFile": ("read", "change"),
    "RenameFile": ("change", "change"),
}


def install(ferry: Any) -> None:
    streams = False

    def paths_for(urls: list[str], use: str) -> list[bytes]:
        nonlocal streams
        paths = ferry.local(urls, use)
        streams |= f"/{STREAMED}/{COPY_OF_BUCKETS}/" in paths[0]
        return list(map(os.fsencode, paths))

    def local(value: Any, use: str = "read") -> Any:
        """A path, or a list or an array of them. Anything else stays as it is."""
        if _is_url(value):
            return paths_for([os.fsdecode(value)], use)[0]
        is_array = isinstance(value, np.ndarray) and value.dtype.kind in "OSU" and value.size > 0
        items = value.ravel().tolist() if is_array else value
        if not isinstance(items, (list, tuple)) or not items or not isinstance(items[0], (str, bytes)):
            return value
        urls = [os.fsdecode(each) for each in items if _is_url(each)]
        if not urls:
            return value
        paths = iter(paths_for(urls, use))
        items = [next(paths) if _is_url(each) else each for each in items]
        return np.array(items, object).reshape(value.shape) if is_array else items

    def redirect(owner: Any, name: str, uses: tuple[str, ...]) -> None:
        @around(owner, name)
        def call(original: Any, *args: Any) -> Any:
            result = original(*map(local, args, uses), *args[len(uses) :])
            return list(map(_as_url, result)) if name == "GetMatchingFiles" else result

    for name, uses in _USES.items():
        redirect(pywrap_tensorflow, name, uses)
    redirect(pywrap_tensorflow_internal, "CheckpointReader", ("read",))

    @around(pywrap_tensorflow, "CreateWritableFile")
    def open_to_write(original: Any, path: bytes, mode: bytes) -> Any:
        return original(local(path, "change" if b"a" in mode else "write"), mode)

    @around(tensor_util, "make_tensor_proto")
    def constant(original: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
        return original(local(values, "stream"), *args, **kwargs)

    def opened(path: tf.Tensor) -> tf.Tensor:
        """A dataset that is too large for the cache arrives file by file."""
        if not streams:
            return path
        copy = tf.py_func(lambda given: os.fsencode(ferry.open_file(os.fsdecode(given))), [path], tf.string)
        return tf.reshape(copy, [])

    @around(readers, "_create_dataset_reader")
    def read_files(original: Any, creator: Any, *args: Any) -> Any:
        return original(lambda path: creator(opened(path)), *args)

    @around(_op_def_lib, "_apply_op_helper")
    def apply(original: Any, op: str, name: Any = None, **inputs: Any) -> Any:
        return original(
            op, name, **({"filename": opened(inputs["filename"])} if op == "ReadFile" else inputs)
        )

    @around(BaseSession, "_do_run")
    def run(original: Any, self: Any, handle: Any, targets: Any, fetches: Any, feeds: Any, *args: Any) -> Any:
        """A saver is fed its path, and gives it back."""
        values = original(
            self, handle, targets, fetches, {x: local(value) for x, value in feeds.items()}, *args
        )
        return list(map(_as_url, values))


def _is_url(value: Any) -> bool:
    return isinstance(value, (str, bytes)) and value[:5] in ("gs://", b"gs://") and len(value) > 5


def _as_url(value: Any) -> Any:
    is_copy = isinstance(value, bytes) and value[:1] == b"/" and f"/{COPY_OF_BUCKETS}/".encode() in value
    return os.fsencode(as_given(os.fsdecode(value))) if is_copy else value

"""TF 1.15 in a child process, which the tests of the graph engine share. This file runs on both Pythons."""

import importlib
import os
import pickle
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np


class _Pickler(pickle.Pickler):
    """NumPy's own pickles do not cross from version 2 to version 1."""

    def persistent_id(self, value):
        if isinstance(value, np.dtype):
            return value.name, None, None
        if isinstance(value, (np.ndarray, np.generic)) and value.dtype != object:
            return value.dtype.name, value.shape, value.tobytes()
        return None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, saved):
        name, shape, data = saved
        if name == "bfloat16" and "tensorflow" in sys.modules:
            name = sys.modules["tensorflow"].bfloat16.as_numpy_dtype
        return np.dtype(name) if shape is None else np.frombuffer(data, name).reshape(shape).copy()


def _send(pipe, message):
    _Pickler(pipe, 4).dump(message)
    pipe.flush()


class Child:
    def __init__(self, python):
        self._process = subprocess.Popen(
            [python, "-I", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def call(self, function, *arguments):
        """The result of "module.function" of this folder, called there with a new default graph."""
        _send(self._process.stdin, (function, arguments))
        failure, result = _Unpickler(self._process.stdout).load()
        assert not failure, failure
        return result

    def close(self):
        self._process.kill()
        self._process.communicate()


def _serve():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    sys.path.insert(0, str(Path(__file__).parent))
    import tensorflow as tf

    tf.compat.v1.logging.set_verbosity(tf.compat.v1.logging.ERROR)
    while sys.stdin.buffer.peek(1):
        name, arguments = _Unpickler(sys.stdin.buffer).load()
        module, function = name.split(".")
        try:
            with tf.Graph().as_default():
                reply = None, getattr(importlib.import_module(module), function)(*arguments)
        except Exception:
            reply = traceback.format_exc(), None
        _send(replies, reply)


if __name__ == "__main__":
    _serve()

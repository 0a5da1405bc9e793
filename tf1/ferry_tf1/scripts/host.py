"""The TensorFlow session that runs the host's stages.

It has a graph of its own, so the program's graph gains no node. That graph holds only what some stage has needed, and
no `tf.Graph` stands behind it: TensorFlow's older C interface takes plain GraphDefs, and runs nodes by their names.
"""

from __future__ import annotations

import re
import threading
from dataclasses import replace
from typing import Any, Mapping, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.python import pywrap_tensorflow as c_api

from ferry_core.scripts import HostStage

_OUR_NAMES = re.compile(r"/ferry_([0-9a-f]{8}|read|nhwc)\b")


class Host:
    def __init__(self, given: tf.ConfigProto) -> None:
        config = tf.ConfigProto()
        config.CopyFrom(given)
        for field in ("cluster_def", "device_filters", "log_device_placement"):
            config.ClearField(field)
        config.allow_soft_placement = True
        options = c_api.TF_NewSessionOptions(target=b"", config=config)
        self._session = c_api.TF_NewDeprecatedSession(options)
        c_api.TF_DeleteSessionOptions(options)
        self._nodes: set[str] = set()
        self._functions: set[str] = set()
        self._lock = threading.Lock()

    def extend(self, serialized: bytes) -> None:
        """Add those of a GraphDef's nodes and functions that are new."""
        given = tf.GraphDef.FromString(serialized)
        with self._lock:
            new = tf.GraphDef(
                node={x.name: x for x in given.node if x.name not in self._nodes}.values(),
                versions=given.versions,
            )
            if not new.node:
                return
            library = new.library
            library.function.extend(
                x for x in given.library.function if x.signature.name not in self._functions
            )
            library.gradient.extend(
                x for x in given.library.gradient if x.function_name not in self._functions
            )
            for function in library.function:
                for node in function.node_def:
                    node.device = ""
            _call(c_api.TF_ExtendGraph, [self._session, new.SerializeToString()])
            self._nodes.update(node.name for node in new.node)
            self._functions.update(each.signature.name for each in library.function)

    def added(self, stage: HostStage) -> HostStage:
        """The same stage, ready to run."""
        self.extend(stage.definition)
        return replace(stage, definition=b"")

    def run(
        self,
        fetches: Sequence[str],
        targets: Sequence[str] = (),
        feeds: Mapping[str, Any] | None = None,
        options: Any = None,
        metadata: Any = None,
    ) -> list[Any]:
        """`options` and `metadata` are TensorFlow's buffers. The first run of a call fills the second."""
        arguments = [self._session, options, _by_bytes(feeds or {}), _encoded(fetches), _encoded(targets)]
        return _call(c_api.TF_Run, arguments, metadata if metadata and metadata.data is None else None)

    def run_stage(self, stage: HostStage, values: Mapping[str, Any], *buffers: Any) -> dict[str, Any]:
        feeds = {own: _as_array(values[name]) for name, own in stage.feeds.items()}
        return dict(
            zip(stage.fetches, self.run(list(stage.fetches.values()), stage.targets, feeds, *buffers))
        )

    def read(self, variables: Sequence[str]) -> dict[str, Any]:
        found = self.run([f"{name}/ferry_read:0" for name in variables]) if variables else ()
        return dict(zip(variables, found))

    def load(self, variables: Mapping[str, Any]) -> None:
        if variables:
            feeds = {f"{name}/ferry_value:0": value for name, value in variables.items()}
            self.run([], [f"{name}/ferry_load" for name in variables], feeds)

    def begin_in_parts(self, stage: HostStage) -> Any:
        """For `Session.partial_run`."""
        names = stage.feeds.values(), stage.fetches.values(), stage.targets
        return _call(c_api.TF_PRunSetup, [self._session, *map(_encoded, names)])

    def run_part(self, handle: Any, fetches: Sequence[str], feeds: Mapping[str, Any]) -> list[Any]:
        return _call(c_api.TF_PRun, [self._session, handle, _by_bytes(feeds), _encoded(fetches)])

    def close(self) -> None:
        """Cancels what other threads are running."""
        c_api.TF_CloseDeprecatedSession(self._session)

    def __del__(self, delete: Any = c_api.TF_DeleteDeprecatedSession) -> None:
        delete(self._session)


def _as_array(value: Any) -> np.ndarray:
    """NumPy's own text would drop final zeros."""
    return np.asarray(value, object if isinstance(value, bytes) else None, order="C")


def _encoded(names: Any) -> list[bytes]:
    return [name.encode() for name in names]


def _by_bytes(feeds: Mapping[str, Any]) -> dict[bytes, Any]:
    return {name.encode(): value for name, value in feeds.items()}


def _call(function: Any, before: Sequence[Any], *after: Any) -> Any:
    """With a status between those arguments. An error names the program's own nodes."""
    try:
        with tf.errors.raise_exception_on_not_ok_status() as status:
            return function(*before, status, *after)
    except tf.errors.OpError as error:
        raise type(error)(None, None, _OUR_NAMES.sub("", error.message)) from None

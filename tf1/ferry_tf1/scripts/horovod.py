"""`horovod.tensorflow` and `horovod.keras` for a job of one worker, whose rows JAX spreads over its devices.

One worker's sum is its own tensor, so the script computes what it did under `horovodrun -np 1`.
"""

from __future__ import annotations

import sys
import types
from typing import Any

import tensorflow as tf

_NAMES = ("horovod", "horovod.tensorflow", "horovod.keras", "horovod.tensorflow.keras")


def install() -> None:
    callbacks = _module(
        **dict.fromkeys(("BroadcastGlobalVariablesCallback", "MetricAverageCallback"), _idle_callback),
        LearningRateWarmupCallback=_idle_callback,  # which rises to the number of workers times the rate
    )
    hvd = _module(
        **dict.fromkeys(("init", "shutdown"), lambda *_, **__: None),
        **dict.fromkeys(("rank", "local_rank", "cross_rank"), lambda: 0),
        **dict.fromkeys(("size", "local_size", "cross_size"), lambda: 1),
        **dict.fromkeys(("allreduce", "allgather", "broadcast"), _first),
        **dict.fromkeys(("DistributedOptimizer", "DistributedGradientTape"), _first),
        **dict.fromkeys(("broadcast_global_variables", "broadcast_variables"), lambda *_, **__: tf.no_op()),
        BroadcastGlobalVariablesHook=lambda *_, **__: tf.train.SessionRunHook(),
        Compression=types.SimpleNamespace(none=None, fp16=None),
        mpi_threads_supported=lambda: True,
        callbacks=callbacks,
        Average=0,
        Sum=1,
    )
    vars(hvd).update(tensorflow=hvd, keras=hvd, __path__=[])
    sys.modules.update(dict.fromkeys(_NAMES, hvd))


def _module(**members: Any) -> types.ModuleType:
    module = types.ModuleType("horovod")
    vars(module).update(members)
    return module


def _first(*args: Any, **kwargs: Any) -> Any:
    return (*args, *kwargs.values())[0]


def _idle_callback(*_: Any, **__: Any) -> Any:
    return getattr(sys.modules.get("keras"), "callbacks", tf.keras.callbacks).Callback()

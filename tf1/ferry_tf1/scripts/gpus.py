"""A program that looks for accelerators finds JAX's devices, under the names that it expects. Its pins are ignored."""

from __future__ import annotations

import os
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.device_attributes_pb2 import DeviceAttributes
from tensorflow.python.client import device_lib
from tensorflow.python.client.session import BaseSession, _DeviceAttributes
from tensorflow.python.distribute import mirrored_strategy
from tensorflow.python.eager.context import Context, LogicalDevice, PhysicalDevice
from tensorflow.python.framework import test_util

from ferry_tf1.scripts.patching import around

_MEMORY = 16 << 30
_DESCRIPTION = "device: {0}, name: ferry, pci bus id: 0000:00:0{0}.0, compute capability: 7.0"


def install(devices: int) -> None:
    """`devices` is how many JAX has."""

    def gpus(config: Any = None) -> range:
        if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
            return range(0)
        return range(min(devices, config.device_count.get("GPU", devices)) if config else devices)

    @around(BaseSession, "list_devices")
    def of_session(original: Any, self: Any) -> list[Any]:
        added = gpus(self._config) if hasattr(self, "_ferry") else ()
        return [*original(self), *(_listed("localhost", f"GPU:{number}") for number in added)]

    if not devices:
        return

    @around(device_lib, "list_local_devices")
    def of_process(original: Any, session_config: Any = None) -> list[Any]:
        added = (
            DeviceAttributes(
                name=f"/device:GPU:{number}",
                device_type="GPU",
                memory_limit=_MEMORY,
                physical_device_desc=_DESCRIPTION.format(number),
            )
            for number in gpus(session_config)
        )
        return [*original(session_config), *added]

    def without_count(self: Any, original: Any = Context.config.fget) -> tf.ConfigProto:
        """The default config, which Keras also starts from, would allow a session no GPU."""
        config = original(self)
        config.device_count.pop("GPU", None)
        return config

    @around(mirrored_strategy, "all_local_devices")
    def of_strategy(original: Any, num_gpus: int | None = None) -> Any:
        return original(len(gpus()) if num_gpus is None and len(gpus()) > 1 else num_gpus)

    Context.config = property(without_count)
    test_util.IsGoogleCudaEnabled = lambda: True
    _answer_config(gpus)


def _listed(job: str, name: str) -> Any:
    return _DeviceAttributes(f"/job:{job}/replica:0/task:0/device:{name}", name.partition(":")[0], _MEMORY, 1)


def _answer_config(gpus: Any) -> None:
    """TF 1.14's `tf.config.experimental`, with which scripts pick a GPU and limit its memory."""
    config = tf.config.experimental

    def listing(name: str, kind: Any, prefix: str) -> None:
        @around(config, name)
        def call(original: Any, device_type: str | None = None) -> list[Any]:
            added = gpus() if device_type in (None, "GPU") else ()
            return [*original(device_type), *(kind(f"{prefix}:GPU:{number}", "GPU") for number in added)]

    def setting(name: str) -> None:
        @around(config, name)
        def call(original: Any, device: Any, *args: Any, **kwargs: Any) -> None:
            if not any(
                each.device_type == "GPU" for each in (device if isinstance(device, list) else [device])
            ):
                original(device, *args, **kwargs)

    listing("list_physical_devices", PhysicalDevice, "/physical_device")
    listing("list_logical_devices", LogicalDevice, "/job:localhost/replica:0/task:0/device")
    for name in ("set_memory_growth", "set_visible_devices", "set_virtual_device_configuration"):
        setting(name)

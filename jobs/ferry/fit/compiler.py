"""The process that runs the TPU compiler, or where that is not installed the CPU's."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from ferry.backends.child import Child
from ferry_core import network, wire
from ferry_core.accelerators import Accelerator, Memory

Measure = Callable[[str, tuple[Any, ...]], Memory]  # "module:function", and its arguments


def is_installed() -> bool:
    return importlib.util.find_spec("libtpu") is not None


def environment(accelerator: Accelerator) -> dict[str, str]:
    """libtpu asks the cloud's metadata host for whatever these do not tell it."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TPU_")}
    return inherited | {
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": accelerator.name,
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
        "TPU_LOG_DIR": "disabled",
        # On a TPU host, leave the chips and their lock to the job that has them.
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "1" if is_installed() else str(accelerator.devices),  # for an estimate
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }


@contextlib.contextmanager
def start(accelerator: Accelerator, quiet: bool = True) -> Iterator[Measure]:
    """The compiler has no network at all, where the system grants a namespace. If `quiet`, its log is not shown."""
    env, isolate = environment(accelerator), network.can_isolate()
    with (
        tempfile.TemporaryFile() as log,
        Child("jax", "the TPU compiler", env, isolate=isolate, log=log if quiet else None) as child,
    ):
        yield lambda function, arguments: child.call(wire.Named(function), *arguments)

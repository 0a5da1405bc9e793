"""Choose the devices that a job runs on."""

from __future__ import annotations

import contextlib
import glob
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import jax

from ferry_core import faults
from ferry_core.errors import JobFailed, UserError

# Dense bfloat16 TFLOP/s of one JAX device, as Google and NVIDIA publish them. On v2 and v3 that is half a chip.
_PEAK_TFLOPS = {
    "TPU v2": 22.5,
    "TPU v3": 61.5,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v5p": 459,
    "TPU v6 lite": 918,
    "NVIDIA A100-SXM4-40GB": 312,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H200": 989,
}
# What stands for float32 in a product, by platform and precision. In every other case it is float32.
_OPERANDS = {
    ("tpu", "default"): "bfloat16",
    ("tpu", "high"): "three-pass bfloat16",
    ("gpu", "default"): "TF32",
    ("gpu", "high"): "TF32",
}


def keep_compilations(folder: Path) -> None:
    """Let a rerun skip compilation, unless the user has a cache of their own.

    Not on a pod, where only the first host writes. It would then wait for the others to compile anyway,
    and on CPUs a loaded program can wait for a freshly compiled one for ever.
    """
    if jax.config.values["jax_compilation_cache_dir"] is None and not jax.distributed.is_initialized():
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def pass_over_absent_tpu() -> None:
    """An installed libtpu fills the screen with warnings on a machine that has no TPU, so do not start it."""
    has_chips = any(glob.glob(pattern) for pattern in ("/dev/accel[0-9]*", "/dev/vfio/[0-9]*"))
    if find_spec("libtpu") and not (
        has_chips or find_spec("jax_plugins") or jax.config.values["jax_platforms"]
    ):
        jax.config.update("jax_platforms", "cpu")


def opened(platform: str | None = None) -> list[jax.Device]:
    """Start JAX, and return the devices of all hosts."""
    try:
        found = jax.devices(platform)
    except RuntimeError as error:
        wanted = platform or jax.config.values["jax_platforms"] or "its devices"
        cause = f"JAX cannot use {wanted} here ({str(error).splitlines()[0]})"
        # JAX keeps a failure to start, so only a new process can retry.
        if faults.sounds_transient(str(error)):
            raise faults.TransientError(f"{cause}; try again once it is free") from None
        raise UserError(cause, hint="run `ferry doctor`") from None
    each_host_would_lead = jax.process_count() > 1 and not jax.distributed.is_initialized()
    if each_host_would_lead:
        raise UserError(f"this TPU has {jax.process_count()} hosts", hint="give --pod, on every one of them")
    return found


def choose(max_cores: int | None, platform: str | None = None) -> list[jax.Device]:
    """Every accelerator, up to `max_cores` a host. On a CPU, `max_cores` devices a host, by default one."""
    pass_over_absent_tpu()
    if max_cores and max_cores > max(jax.config.values["jax_num_cpu_devices"], 1):
        with contextlib.suppress(RuntimeError):  # too late once JAX has started; the check below reports that
            jax.config.update("jax_num_cpu_devices", max_cores)
    found = opened(platform)
    on_cpu = found[0].platform == "cpu"
    per_host = max_cores or (1 if on_cpu else len(found))
    hosts = [
        [device for device in found if device.process_index == host] for host in range(jax.process_count())
    ]
    if on_cpu and len(hosts[0]) < per_host:
        cause = f"JAX has already started with {len(hosts[0])} CPU devices, not {per_host}"
        raise UserError(cause, hint=f"set JAX_NUM_CPU_DEVICES={per_host} before Python starts")
    return [device for host in hosts for device in host[:per_host]]


@contextlib.contextmanager
def explaining_exhaustion() -> Iterator[None]:
    """Running out of a device's memory is no bug, so it gets a hint in place of a traceback."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if not re.search("RESOURCE_EXHAUSTED|Out of memory", str(error)):
            raise
        hint = "try a smaller batch with --accumulate_gradients, or ask `ferry tpu fit`"
        raise JobFailed(f"out of memory ({str(error).splitlines()[0][:300]}); {hint}") from error


def describe(devices: list[jax.Device]) -> str:
    hosts = len({device.process_index for device in devices})
    return f"{len(devices)} x {devices[0].device_kind}" + (f" on {hosts} hosts" if hosts > 1 else "")


def describe_products(device: jax.Device, dtype: str, precision: str) -> str:
    """What the operands of matrix products are on this device."""
    if dtype != "float32":
        return f"products in {dtype}"
    operands = _OPERANDS.get((device.platform, precision), "float32")
    hint = "; --precision=default is faster" if precision == "highest" and device.platform != "cpu" else ""
    return f"products in {operands} (--precision={precision}{hint})"


def peak_flops(devices: list[jax.Device]) -> float | None:
    each = _PEAK_TFLOPS.get(devices[0].device_kind)
    return each and each * 1e12 * len(devices)

"""Compile a training step for TPUs that are not there, and read off its memory.

This runs in a process of its own, because libtpu reads its settings from the environment once, logs freely,
and aborts when it is unhappy.
"""

from __future__ import annotations

import functools
import importlib.util
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.experimental import topologies

from ferry_core.accelerators import Accelerator, Memory
from ferry_core.errors import JobFailed, UserError
from ferry_core.gpt2.hparams import Hparams
from ferry_core.gpt2.job import Job
from ferry_core.gpt2.member import cores_for, state_shapes
from ferry_core.swag.plan import Plan
from ferry_jax import pod
from ferry_jax.gpt2.member import Member
from ferry_jax.layout import Layout
from ferry_jax.swag import step as swag_step

_COMPILER_NAMES = {"v5litepod": "v5e"}
# What libtpu 0.0.42 leaves to programs on each device. For v5p, it is the chip's whole memory.
_CAPACITY_GIB = {"v2": 7.48, "v3": 15.48, "v4": 30.75, "v5litepod": 15.75, "v5p": 95, "v6e": 31.25}
_FLOAT32_BYTES = 4
# The two ways in which versions of the compiler say how much they wanted. Both count the arguments.
_WANTED = re.compile(r"(?:Used |HLO temporaries \()([\d.]+)([KMGT])")


def gpt2(accelerator: Accelerator, job: Job, hparams: Hparams) -> Memory:
    found, rows = devices_of(accelerator, job.cores.max_cores), job.data.batch_size
    used = len(found) if accelerator.workers > 1 else cores_for(rows, len(found))
    pod.check_divides(rows, used)
    layout = Layout(found[:used], job.placement.fsdp)
    state = _bytes_on_each(layout, state_shapes(job, hparams).values())
    return measure(accelerator, layout, state, Member(job, hparams, layout).lower)


def swag(accelerator: Accelerator, plan: Plan) -> Memory:
    layout = Layout(devices_of(accelerator, plan.job.machine.max_cores), plan.job.placement.fsdp)
    state = [each.shape for each in jax.tree.leaves(swag_step.state_shapes(plan, layout))]
    return measure(
        accelerator, layout, _bytes_on_each(layout, state), lambda: swag_step.lower_train_step(plan, layout)
    )


def devices_of(accelerator: Accelerator, max_cores: int | None) -> list[jax.Device]:
    """Those that a job would take: up to `max_cores` on each host."""
    found = _all_devices(accelerator)
    per_host = len(found) // accelerator.workers
    hosts = [found[first : first + per_host] for first in range(0, len(found), per_host)]
    return [device for host in hosts for device in host[:max_cores]]


@functools.cache
def _all_devices(accelerator: Accelerator) -> list[jax.Device]:
    if importlib.util.find_spec("libtpu") is None:
        return jax.devices("cpu")
    generation = accelerator.generation
    name = _COMPILER_NAMES.get(generation.prefix, generation.prefix)
    settings: dict[str, Any] = {"chip_config_name": "megacore"} if generation.megacore else {}
    if accelerator.chips == 1:
        settings["chips_per_host_bounds"] = (1, 1, 1)
    grid = "x".join(map(str, accelerator.topology()))
    try:
        found = topologies.get_topology_desc(f"{name}:{grid}", "tpu", **settings).devices
    except RuntimeError as error:
        raise UserError(f"the TPU compiler does not know a {accelerator.name} ({_gist(error)})") from None
    return sorted(found, key=lambda device: (device.process_index, device.id))


def _bytes_on_each(layout: Layout, shapes: Iterable[tuple[int, ...]]) -> int:
    return _FLOAT32_BYTES * sum(math.prod(layout.state(shape).shard_shape(shape)) for shape in shapes)


def measure(accelerator: Accelerator, layout: Layout, state: int, lower: Callable[[], Any]) -> Memory:
    """`state` is the bytes of the variables on each device. With CPU devices the result is an estimate."""
    if estimated := layout.platform == "cpu":
        capacity = round(_CAPACITY_GIB[accelerator.generation.prefix] * 2**30)
    else:
        capacity = layout.devices[0].device_memory_bytes_limit
    memory = functools.partial(Memory, len(layout.devices), capacity, state, estimated=estimated)
    if state > capacity:  # minutes of compiling would say no more
        return memory(state, compiled=False)
    try:
        used = lower().compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        if not re.search(r"RESOURCE_EXHAUSTED.*hbm", str(error), re.IGNORECASE):
            raise JobFailed(f"the TPU compiler refused the step: {_gist(error)}") from None
        return memory(max(_wanted_bytes(str(error)), capacity), compiled=False)
    # The new state is written over the old, and the compiler counts that as an alias.
    arrays = used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
    return memory(arrays + used.temp_size_in_bytes + used.generated_code_size_in_bytes, compiled=True)


def _wanted_bytes(refusal: str) -> int:
    match = _WANTED.search(refusal)
    return round(float(match[1]) * 1024 ** ("KMGT".index(match[2]) + 1)) if match else 0


def _gist(error: Exception) -> str:
    return str(error).partition("\n")[0][:500]

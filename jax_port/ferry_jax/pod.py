"""Several hosts that train one model through `jax.distributed`."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding

from ferry_core.errors import UserError
from ferry_core.hardware import Placement
from ferry_jax.devices import opened, pass_over_absent_tpu
from ferry_jax.layout import Layout

COORDINATOR, NUM_HOSTS, HOST_ID = "FERRY_COORDINATOR", "FERRY_NUM_HOSTS", "FERRY_HOST_ID"
PATIENCE = "FERRY_HOST_TIMEOUT"  # seconds of silence after which a host counts as dead, and the others exit
DEFAULT_PATIENCE = 60
_SMALLEST_PIECE, _LARGEST_PIECE = 1 << 16, 1 << 24  # bytes


def join(placement: Placement, max_cores: int | None) -> tuple[int, int]:
    """Join the pod that the environment or `--pod` names, if any. Returns this host's number and the count."""
    if (placement.pod or COORDINATOR in os.environ) and not jax.distributed.is_initialized():
        _initialize(max_cores)
        opened(placement.platform)
        # CPUs allow their first exchange only 30 s, so it comes before a host has reason to be late.
        with _printing_to_stderr():
            gather(0)
    return (jax.process_index(), jax.process_count()) if jax.distributed.is_initialized() else (0, 1)


def gather(value: int) -> list[int]:
    if jax.process_count() == 1:
        return [value]
    return multihost_utils.process_allgather(np.uint32(value)).tolist()


def broadcast(message: bytes) -> bytes:
    """The first host's message. Every host must ask. It goes in pieces of a few sizes, since each is compiled."""
    size = int(
        multihost_utils.broadcast_one_to_all(np.array(divmod(len(message), 1 << 30), np.int32)) @ [1 << 30, 1]
    )
    length = min(max(1 << size.bit_length(), _SMALLEST_PIECE), _LARGEST_PIECE)
    pieces = (message[first : first + length].ljust(length, b"\0") for first in range(0, size, length))
    shared = (multihost_utils.broadcast_one_to_all(np.frombuffer(piece, np.uint32)) for piece in pieces)
    return b"".join(piece.astype(np.uint32).tobytes() for piece in shared)[:size]


def scatter(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
    """The first host's array, of which each device receives only its rows. The others give one of that shape."""
    if sharding.is_fully_replicated:
        whole = np.asarray(multihost_utils.broadcast_one_to_all(array), array.dtype)
        return jax.make_array_from_callback(array.shape, sharding, lambda index: whole[index])
    devices = list(sharding.mesh.devices.flat)
    senders = tuple(at for at, device in enumerate(devices) if device.process_index == 0)
    blocks = array.reshape(len(devices) // len(senders), len(senders), -1, *array.shape[1:])
    held = [
        jax.device_put(blocks[:, senders.index(at)], device)
        if at in senders
        else jnp.zeros(blocks[:, 0].shape, array.dtype, device=device)
        for at, device in enumerate(devices)
        if device.process_index == jax.process_index()
    ]
    shape = len(devices) * len(blocks), *blocks.shape[2:]
    return _alone(_dealer(sharding, senders)(jax.make_array_from_single_device_arrays(shape, sharding, held)))


def _alone(result: jax.Array) -> jax.Array:
    """CPUs would run the collectives of this computation beside those of the next, and mix them up."""
    return result.block_until_ready() if next(iter(result.devices())).platform == "cpu" else result


@functools.cache
def _dealer(sharding: NamedSharding, senders: tuple[int, ...]) -> Callable[[jax.Array], jax.Array]:
    """In each turn, each of the senders passes one of its blocks to another device."""
    (axis,) = sharding.mesh.axis_names

    def deal(blocks: jax.Array) -> jax.Array:
        own_turn, rows = jax.lax.axis_index(axis) // len(senders), blocks[0]
        for turn, block in enumerate(blocks):
            pairs = [(sender, turn * len(senders) + at) for at, sender in enumerate(senders)]
            rows = jnp.where(own_turn == turn, jax.lax.ppermute(block, axis, pairs), rows)
        return rows

    return jax.jit(jax.shard_map(deal, mesh=sharding.mesh, in_specs=sharding.spec, out_specs=sharding.spec))


def _initialize(max_cores: int | None) -> None:
    pass_over_absent_tpu()
    if max_cores:
        jax.config.update("jax_num_cpu_devices", max_cores)
    # JAX would take SIGTERM for itself, and the loop needs it to save.
    jax.config.update("jax_enable_preemption_service", False)
    patience = _number(PATIENCE) if PATIENCE in os.environ else DEFAULT_PATIENCE
    if COORDINATOR in os.environ:
        address = os.environ[COORDINATOR]
        hosts, this_host = _number(NUM_HOSTS), _number(HOST_ID)
        if not 0 <= this_host < hosts:
            raise UserError(f"{HOST_ID} is {this_host}, and must be below {NUM_HOSTS}, which is {hosts}")
        jax.distributed.initialize(
            address,
            hosts,
            this_host,
            cluster_detection_method="deactivate",
            heartbeat_timeout_seconds=patience,
            shutdown_timeout_seconds=patience,
        )
    else:
        try:
            jax.distributed.initialize(heartbeat_timeout_seconds=patience, shutdown_timeout_seconds=patience)
        except ValueError:
            hint = f"on other machines, set {COORDINATOR}, {NUM_HOSTS} and {HOST_ID}"
            raise UserError(
                "--pod found no Cloud TPU, Slurm or MPI job around this process", hint=hint
            ) from None


@contextlib.contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Gloo, which connects CPUs, greets on standard output, where samples and JSON go."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    if not text.isdecimal():
        raise UserError(f"{variable} must be a whole number, not {text!r}")
    return int(text)


def check_divides(batch_size: int, devices: int) -> None:
    if batch_size % devices:
        hint = f"use a batch of {batch_size + -batch_size % devices}"
        raise UserError(f"a batch of {batch_size} does not divide among {devices} devices", hint=hint)


class Vote:
    """Whether a flag is set on any host. The answer is to the call before, so that no host waits for it."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._count = jax.jit(lambda ballots: ballots.any(axis=0), out_shardings=layout.replicated)
        self._counting: jax.Array | None = None

    def __call__(self, *flags: bool) -> Sequence[bool]:
        if jax.process_count() == 1:
            return flags
        ballots = np.broadcast_to(np.array(flags), (len(self._layout.devices), len(flags)))
        counted, self._counting = (
            self._counting,
            _alone(self._count(self._layout.put(ballots, self._layout.rows()))),
        )
        result = [False] * len(flags) if counted is None else np.asarray(counted).tolist()
        if any(result):
            self._counting = None  # those ballots were cast before the hosts acted on this result
        return result

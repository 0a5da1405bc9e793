"""Cloud TPU accelerator types, such as `v4-32`: chips, workers, runtime and the disks they take."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ferry_core.errors import UserError

CHIPS_PER_WORKER = 4  # in every slice of more than one worker


@dataclass(frozen=True)
class Generation:
    """What all types with one prefix share."""

    prefix: str
    runtime: str  # the image that Google names for JAX
    counted_per_chip: int  # the number in a type's name counts cores (2 to a chip) or chips (1)
    one_worker_sizes: tuple[int, ...]
    disk_types: tuple[str, ...]  # the first is the default
    axes: int = 2  # of the grid in which chips are wired
    megacore: bool = False  # a chip's two cores share its memory, and are one device

    @property
    def devices_per_chip(self) -> int:
        return 1 if self.megacore else self.counted_per_chip


_PERSISTENT = ("pd-balanced",)
GENERATIONS = {
    generation.prefix: generation
    for generation in (
        Generation("v2", "tpu-ubuntu2204-base", 2, (8,), _PERSISTENT),
        Generation("v3", "tpu-ubuntu2204-base", 2, (8,), _PERSISTENT),
        Generation("v4", "tpu-ubuntu2204-base", 2, (8,), _PERSISTENT, axes=3, megacore=True),
        Generation("v5litepod", "v2-alpha-tpuv5-lite", 1, (1, 4, 8), _PERSISTENT),
        Generation("v5p", "v2-alpha-tpuv5", 2, (8,), _PERSISTENT, axes=3, megacore=True),
        Generation("v6e", "v2-alpha-tpuv6e", 1, (1, 4, 8), ("hyperdisk-balanced", "hyperdisk-ml")),
    )
}
_ALIASES = {"v5e": "v5litepod"}  # the chip's own name, which the API does not know


@dataclass(frozen=True)
class Accelerator:
    """One accelerator type."""

    generation: Generation
    size: int  # the number in its name

    @property
    def name(self) -> str:
        """The name as the API spells it."""
        return f"{self.generation.prefix}-{self.size}"

    @property
    def chips(self) -> int:
        return self.size // self.generation.counted_per_chip

    @property
    def workers(self) -> int:
        """The virtual machines in the slice."""
        return 1 if self.size in self.generation.one_worker_sizes else self.chips // CHIPS_PER_WORKER

    @property
    def devices(self) -> int:
        """As JAX counts them."""
        return self.chips * self.generation.devices_per_chip

    def topology(self) -> tuple[int, ...]:
        """The grid of chips: the one nearest to a square or a cube."""
        axes, doublings = self.generation.axes, self.chips.bit_length() - 1
        if (axes, self.chips) == (3, CHIPS_PER_WORKER):
            return (2, 2, 1)
        if self.chips == 1 << doublings:
            return tuple(1 << (doublings + axis) // axes for axis in range(axes))
        if axes == 3 and self.chips % 64 == 0:  # large slices are whole cubes of 4 x 4 x 4
            return (4, 4, self.chips // 16)
        raise UserError(f"no grid of chips makes a {self.name}", hint="try a power of two")


def parse(name: str) -> Accelerator:
    """The type called `name`. Whether a zone offers it is for the cloud to say."""
    match = re.fullmatch(r"([a-z0-9]+)-([0-9]{1,5})", name.strip().lower())
    prefix = _ALIASES.get(match.group(1), match.group(1)) if match else ""
    if prefix.startswith("tpu7"):
        raise UserError(f"{name} is offered only through Compute Engine and GKE, not the Cloud TPU API")
    if not match or prefix not in GENERATIONS:
        known = ", ".join(f"{known}-N" for known in GENERATIONS)
        raise UserError(f"{name!r} is not an accelerator type", hint=f"the types are {known}")
    generation, size = GENERATIONS[prefix], int(match.group(2))
    step = CHIPS_PER_WORKER * generation.counted_per_chip
    if size not in generation.one_worker_sizes and (size < 16 or size % step):
        small = ", ".join(map(str, generation.one_worker_sizes))
        raise UserError(
            f"there is no {name}", hint=f"{prefix} comes as {small}, or a multiple of {step} from 16"
        )
    return Accelerator(generation, size)


@dataclass(frozen=True)
class Memory:
    """Bytes on each device."""

    devices: int  # that the step runs on
    capacity: int  # what the runtime leaves to programs
    state: int  # the weights and the optimizer's state
    needed: int  # the state and all the rest; only a lower bound if the step was not compiled
    compiled: bool
    estimated: bool = False  # by the CPU's compiler

    @property
    def fits(self) -> bool:
        return self.compiled and self.needed <= self.capacity

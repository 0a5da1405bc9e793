"""The flags of a swarm, and what `--targets` may say."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from ferry_core.errors import UserError
from ferry_core.options import option

TPU_PORT = 8470
AUTO = "auto"
_AUTO_VARIABLES = ("COLAB_TPU_ADDR", "TPU_NAME")
_CORE = re.compile(r"(.+)::(\d{1,4})", re.ASCII)
_ADDRESS = re.compile(r"(grpc://)?(\w[\w.-]*|\[[0-9a-fA-F:]+\])(?::(\d{1,5}))?/?", re.ASCII)
_TPU_NAME = re.compile(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?")


@dataclass(frozen=True)
class Target:
    where: str  # grpc://HOST:PORT, a TPU's name, or empty for this process
    first_core: int | None = None  # from `::CORE`; it takes the place of --skip_cores

    @property
    def needs_lookup(self) -> bool:
        return bool(self.where) and "://" not in self.where

    def __str__(self) -> str:
        """The member's name, which parses to this target again."""
        return (self.where or AUTO) + ("" if self.first_core is None else f"::{self.first_core}")


def parse(text: str, may_look_up: bool) -> Target:
    """Nothing is contacted. A bare word is a TPU's name only if the flags say where to look it up."""
    with_core = _CORE.fullmatch(text)
    where, core = (with_core[1], int(with_core[2])) if with_core else (text, None)
    if where == AUTO:
        where = next(filter(None, map(os.environ.get, _AUTO_VARIABLES)), "")
        if not where:
            return Target("", core)
    address = _ADDRESS.fullmatch(where)
    if address and (address[1] or address[3]):
        port = int(address[3] or TPU_PORT)
        if not 0 < port < 65536:
            raise UserError(f"the target {where!r} has no valid port", hint="use 1 to 65535")
        return Target(f"grpc://{address[2].lower()}:{port}", core)
    if not _TPU_NAME.fullmatch(where):
        raise UserError(
            f"{where!r} is not a target", hint="write grpc://HOST:PORT, with commas between targets"
        )
    if not may_look_up:
        hint = "write grpc://HOST:PORT or, if it names a TPU, add --tpu_zone and --gcp_project"
        raise UserError(f"the target {where!r} is not an address", hint=hint)
    return Target(where, core)


MAX_WORKERS = 64  # each is a process with its own copy of the model


@dataclass(frozen=True)
class Swarm:
    """The swarm. Its steps are those of all members together."""

    targets: tuple[str, ...] = option(
        (),
        "TF1 servers, a member each: grpc://HOST:PORT, a TPU's name or auto. Add ::N to start at core N.",
        displaces=["workers", "ray_address"],
    )
    tpu_zone: str | None = option(None, "The zone in which to look up the TPU names among --targets.")
    gcp_project: str | None = option(None, "The project in which to look them up.")
    ray_address: str | None = option(
        None,
        "JAX: a Ray cluster's HOST:PORT. Each node with the resource ferry_member is a member.",
        displaces=["workers", "targets"],
    )
    workers: int = option(
        0,
        "Start a swarm of this many members on this machine.",
        minimum=0,
        maximum=MAX_WORKERS,
        displaces=["targets", "ray_address"],
    )
    no_averaging: bool = option(False, "Let the members train without ever averaging their weights.")
    sync_every: int = option(
        0, "Train in lock-step, and average after this many steps of each member; 0 never waits.", minimum=0
    )
    outer_learning_rate: float = option(
        1.0, "How far the shared weights move towards the members' mean. DiLoCo: 0.7.", minimum=0, maximum=10
    )
    outer_momentum: float = option(
        0.0, "Nesterov momentum of that move. DiLoCo: 0.9.", minimum=0, maximum=0.999
    )
    transfer_dtype: str = option(
        "float32",
        "bfloat16 halves the traffic of averaging, by sending only what has changed.",
        choices=("float32", "bfloat16"),
    )
    member_timeout: float = option(
        60.0, "Drop a member whose answer is this many seconds late.", minimum=0.1, maximum=86400
    )

    def __post_init__(self) -> None:
        names = self.target_names()
        for name in names:
            if names.count(name) > 1:
                raise UserError(
                    f"--targets names {name} twice", hint="to share a server, write ::N after each"
                )
        if self.ray_address is not None:
            address = re.fullmatch(r"(\w[\w.-]*|\[[0-9a-fA-F:]+\]):(\d{1,5})", self.ray_address, re.ASCII)
            if not address or not 0 < int(address[2]) < 65536:
                raise UserError(f"--ray_address takes HOST:PORT, not {self.ray_address!r}")
            if self.workers:
                raise UserError("--workers and --ray_address name two different swarms; give only one")
        if self.no_averaging and self.has_outer_optimizer:
            raise UserError(
                "--no_averaging leaves nothing for --outer_learning_rate or --outer_momentum to do"
            )

    @property
    def has_outer_optimizer(self) -> bool:
        return (self.outer_learning_rate, self.outer_momentum) != (1, 0)

    def target(self, text: str) -> Target:
        return parse(text, may_look_up=bool(self.tpu_zone and self.gcp_project))

    def target_names(self) -> list[str]:
        return [str(self.target(text)) for text in self.targets]

"""The flags of a swarm."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ferry_core.errors import UserError
from ferry_core.gpt2.swarm import targets as target_syntax
from ferry_core.options import option

MAX_WORKERS = 64  # each is a process with its own copy of the model


@dataclass(frozen=True)
class Swarm:
    """The swarm. Its steps are those of all members together."""

    targets: tuple[str, ...] = option(
        (), "TF1 servers, a member each: grpc://HOST:PORT, a TPU's name or auto. Add ::N to start at core N."
    )
    tpu_zone: str | None = option(None, "The zone in which to look up the TPU names among --targets.")
    gcp_project: str | None = option(None, "The project in which to look them up.")
    ray_address: str | None = option(
        None, "JAX: a Ray cluster's HOST:PORT. Each node with the resource ferry_member is a member."
    )
    workers: int = option(
        0, "Start a swarm of this many members on this machine.", minimum=0, maximum=MAX_WORKERS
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

    def target(self, text: str) -> target_syntax.Target:
        return target_syntax.parse(text, may_look_up=bool(self.tpu_zone and self.gcp_project))

    def target_names(self) -> list[str]:
        return [str(self.target(text)) for text in self.targets]

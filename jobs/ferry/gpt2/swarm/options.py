"""The flags of `ferry swarm worker`, `status` and `control`."""

from __future__ import annotations

from dataclasses import dataclass

from ferry_core.errors import UserError
from ferry_core.gpt2.swarm import commands
from ferry_core.gpt2.swarm_options import TPU_PORT
from ferry_core.options import REQUIRED, option

_RUN = "The run's name under checkpoint/, or its folder."


@dataclass(frozen=True)
class Worker:
    port: int = option(TPU_PORT, "The port to listen on; 0 is any free one.", minimum=0, maximum=65535)
    cores: int = option(8, "CPU devices that stand in for a TPU's cores.", minimum=1, maximum=1024)
    allow_anyone_to_run_code: bool = option(
        False, "Required. The server listens on every interface, and runs any graph for whoever connects."
    )

    def __post_init__(self) -> None:
        if not self.allow_anyone_to_run_code:
            raise UserError(
                "a TF 1.15 server listens on every interface, and whoever reaches it can read and write your files",
                hint="on a network that you trust add --allow_anyone_to_run_code, or train with --workers=N",
            )


@dataclass(frozen=True)
class Status:
    run: str = option(REQUIRED, _RUN, positional=True)
    json: bool = option(False, "Print JSON.")


@dataclass(frozen=True)
class Control:
    run: str = option(REQUIRED, _RUN, positional=True)
    command: str = option(REQUIRED, "What to do.", positional=True)
    values: tuple[str, ...] = option((), "The rate, or the members to add or remove.", positional=True)

    def __post_init__(self) -> None:
        commands.check(self.command, self.values)

"""What `--targets` may say."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from ferry_core.errors import UserError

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

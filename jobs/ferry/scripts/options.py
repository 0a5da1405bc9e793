"""The flags of `ferry run`."""

from __future__ import annotations

from dataclasses import dataclass

from ferry.graph.options import TrainingDevices
from ferry_core.errors import UserError
from ferry_core.options import REQUIRED, group, option

MAX_SHARDS = 2048  # the cores of the largest pod that TF 1.15 ran on


@dataclass(frozen=True)
class Script:
    """The script."""

    script: tuple[str, ...] = option(
        REQUIRED, "A file, or -m MODULE. All words after it are the script's.", positional=True, rest=True
    )
    with_: tuple[str, ...] = option((), "Packages, or a requirements file, that the script needs.")
    shards: int | None = option(
        None,
        "With use_tpu=True, compute as that many TPU cores did. Default: the script's num_shards, else 8.",
        minimum=1,
        maximum=MAX_SHARDS,
    )
    seed: int = option(
        0,
        "Decides dropout and, unless the script has a seed, new weights and shuffling.",
        minimum=0,
        maximum=2**32 - 1,
    )

    def __post_init__(self) -> None:
        if self.script in ((), ("-m",)):
            raise UserError("name a script, or a module after -m")


@dataclass(frozen=True)
class Job:
    backend: str = option("jax", "Where the steps run.", choices=("tf1", "jax"))
    steps: int | None = option(
        None, "End training at this global step, and go on with the script.", minimum=1
    )
    program: Script = group(Script)
    devices: TrainingDevices = group(TrainingDevices)

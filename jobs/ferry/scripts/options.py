"""The flags of `ferry run`."""

from __future__ import annotations

import datetime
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
    as_of: str | None = option(None, "Install the packages as they were on this day, such as 2020-04-15.")
    seed: int | None = option(
        None,
        "Decides the draws that the script has not seeded. Default: the run's own, else a new one.",
        minimum=0,
        maximum=2**32 - 1,
    )

    def __post_init__(self) -> None:
        if self.script in ((), ("-m",)):
            raise UserError("name a script, or a module after -m")
        if self.as_of is not None:
            try:
                datetime.date.fromisoformat(self.as_of)
            except ValueError:
                raise UserError(f"--as_of takes a day such as 2020-04-15, not {self.as_of!r}") from None


@dataclass(frozen=True)
class Job:
    backend: str | None = option(
        None, "Where the model runs. Default: the run's own, else jax.", choices=("tf1", "jax")
    )
    steps: int | None = option(
        None,
        "End an Estimator's training at this global step, and any other program after so many training calls.",
        minimum=1,
    )
    strict: bool = option(False, "Stop where a part of the model would fall back to TensorFlow.")
    program: Script = group(Script)
    devices: TrainingDevices = group(TrainingDevices)

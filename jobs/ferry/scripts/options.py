"""The flags of `ferry run`."""

from __future__ import annotations

import datetime
from dataclasses import dataclass

from ferry.graph.options import TrainingDevices
from ferry_core.errors import UserError
from ferry_core.options import REQUIRED, group, option

MAX_SHARDS = 2048  # the cores of the largest pod that TF 1.15 ran on
_AS_OF = "Install the packages as they were on this day, such as 2020-04-15."


def _check_day(day: str | None) -> None:
    try:
        datetime.date.fromisoformat(day or "2020-04-15")
    except ValueError:
        raise UserError(f"--as_of takes a day such as 2020-04-15, not {day!r}") from None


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
    as_of: str | None = option(None, _AS_OF)
    seed: int | None = option(
        None,
        "Decides the draws that the script has not seeded. Default: the run's own, else a new one.",
        minimum=0,
        maximum=2**32 - 1,
    )

    def __post_init__(self) -> None:
        if self.script in ((), ("-m",)):
            raise UserError("name a script, or a module after -m")
        _check_day(self.as_of)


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


@dataclass(frozen=True)
class Kernel:
    """The kernel."""

    with_: tuple[str, ...] = option((), "Packages, or a requirements file, that the notebooks need.")
    as_of: str | None = option(None, _AS_OF)
    name: str = option("ferry", "Its name in Jupyter. Kernels with other packages need other names.")

    def __post_init__(self) -> None:
        _check_day(self.as_of)


@dataclass(frozen=True)
class KernelStart:
    connection_file: str = option(REQUIRED, "The file in which Jupyter names the ports.", positional=True)
    kernel: Kernel = group(Kernel)

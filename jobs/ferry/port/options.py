"""The flags of `ferry parity port`."""

from __future__ import annotations

from dataclasses import dataclass

from ferry.graph.options import RUN_HELP, Choices, Data
from ferry_core.options import REQUIRED, group, option


@dataclass(frozen=True)
class Comparing:
    """What to compare."""

    output: str | None = option(
        None, "The tensor that the port's result must match. Default: the loss or the logits."
    )
    weight_map: str | None = option(
        None, "A weights.json, to be used as it is. What it leaves out is proposed."
    )
    steps: int = option(2, "Batches to compare on.", minimum=1, maximum=1000)
    choices: Choices = group(Choices)
    data: Data = group(Data)


@dataclass(frozen=True)
class Job:
    run: str = option(REQUIRED, RUN_HELP, positional=True)
    comparing: Comparing = group(Comparing)

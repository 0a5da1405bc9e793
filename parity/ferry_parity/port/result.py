"""What `check_port` returns: parity's result, with the port's side of the story and the loaded model."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ferry_parity.comparison import Result, Row


@dataclass(frozen=True)
class Divergence(Row):
    """The first place without a partner. Its `name` is the graph's node."""

    scope: str = ""
    module: str = ""
    file: str | None = None
    line: int | None = None
    last_agreement: str | None = None
    traps: tuple[str, ...] = ()

    def __str__(self) -> str:
        what = self.name if self.kind == "activation" else f"the {self.kind} {self.name}"
        return f"{what}, which is {describe(self.module, self.file, self.line)} in the port"

    def explain(self) -> str:
        cause = super().explain() if math.isfinite(self.error) else self.note
        last = [f"The last pair that agrees is {self.last_agreement}"] if self.last_agreement else []
        return ". ".join([cause, *last, *(trap.removesuffix(".") for trap in self.traps)])


def describe(module: str, file: str | None, line: int | None) -> str:
    shown = file and file.removeprefix(os.getcwd() + os.sep)
    return " ".join(filter(None, [module, f"({shown}:{line})" if file else ""])) or "the result"


@dataclass(frozen=True, repr=False)
class PortResult(Result):
    compared: str = ""  # what a pass is a claim about
    weight_map: Mapping[str, str | None] = field(default_factory=dict)  # each parameter's source, in words
    unused_variables: Sequence[str] = ()
    unmapped_parameters: Sequence[str] = ()
    model: Any = None  # a copy of the one that was given, with the checkpoint's weights
    slots: Mapping[str, Any] = field(default_factory=dict)  # by TF's name, each in the tree of the parameters
    opt_state: Any = None  # of the optimizer that was given, with those slots and the step
    optimizer: Any = None  # for an NNX module: an `nnx.Optimizer` of `model`, with that state
    doubt: str | None = None  # why a failure may be the weight map's

    def __repr__(self) -> str:
        return f"<{'PASSED' if self.passed else 'FAILED'}: {self.headline()}>"

    def headline(self) -> str:
        if self.passed:
            return f"the port agrees with the graph on {self.compared}"
        if self.doubt:
            return (
                f"ferry is not sure of its weight map, so the port may be right: {self.doubt}. Correct the report's "
                f"weights.json, and give it as --weight_map. With this map they first differ at {self.first_divergence}"
            )
        return f"the port and the graph first differ at {self.first_divergence}"

    def summary(self) -> str:
        width = max(map(len, self.weight_map))
        lines = [f"{name:{width}}  <-  {source or 'nothing'}" for name, source in self.weight_map.items()]
        text = "\n".join([*lines, "", super().summary()])
        # Names come from the graph's file, and must not reach a terminal as control codes.
        return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)

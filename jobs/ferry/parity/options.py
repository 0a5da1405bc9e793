"""The flags that parity adds to those of training."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ferry.graph.options import RUN_HELP, Choices, Data, Devices
from ferry.scripts.options import Script
from ferry_core import options
from ferry_core.errors import UserError
from ferry_core.hardware import DTYPES, PRECISIONS
from ferry_core.options import REQUIRED, group, option

DEFAULT_STEPS, MAX_STEPS = 4, 10_000


@dataclass(frozen=True)
class Length:
    """How much to compare."""

    steps: int | None = option(
        None,
        f"Steps to run freely from the starting checkpoint, whatever its own step. Default: {DEFAULT_STEPS}.",
        minimum=1,
        maximum=MAX_STEPS,
    )


@dataclass(frozen=True)
class GraphSteps:
    run: str = option(REQUIRED, RUN_HELP, positional=True)
    length: Length = group(Length)
    choices: Choices = group(Choices)
    data: Data = group(Data)
    devices: Devices = group(Devices)


@dataclass(frozen=True)
class ScriptSteps:
    length: Length = group(Length)
    program: Script = group(Script)
    devices: Devices = group(Devices)


@dataclass(frozen=True)
class NumericalSettings:
    """What `--jax_set` can replace: fields of a Flax model's config, and Adam's dialect."""

    layer_norm_epsilon: float | None = option(None, "Added to the variance.", minimum=0)
    gelu: str | None = option(None, "The activation's formula.", choices=("erf", "tanh"))
    adam: str | None = option(None, "Whose bias correction.", choices=("tf1", "bert", "optax"))
    dtype: str | None = option(None, "Of matrix products.", choices=DTYPES)
    precision: str | None = option(None, "Of float32 products.", choices=PRECISIONS)


@dataclass(frozen=True)
class Changes:
    """What `--jax_set` changes on the JAX side."""

    numerics: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    flags: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, settings: Sequence[str] | str, job: type) -> Changes:
        numerical = {flag.name: flag for flag in options.declared(NumericalSettings)}
        known = {flag.name: flag for flag in options.declared(job) if flag.name not in _SHARED} | numerical
        values = {}
        for setting in settings.split(",") if isinstance(settings, str) else settings:
            name, equals, value = setting.partition("=")
            if not equals or name not in known:
                hint = f"NAME is {', '.join(numerical)} or a training flag"
                raise UserError(f"--jax_set takes NAME=VALUE, not {setting!r}", hint=hint)
            try:
                values[name] = known[name].parse(value)
            except UserError as error:
                raise UserError(f"--jax_set: {error.cause.removeprefix('--')}") from None
        numerics = {name: value for name, value in values.items() if name in numerical}
        return cls(numerics, {name: value for name, value in values.items() if name not in numerical})

    def words(self) -> list[str]:
        return [f"--jax_set={name}={value}" for name, value in {**self.numerics, **self.flags}.items()]


_SHARED = ("steps", "backend", "config")

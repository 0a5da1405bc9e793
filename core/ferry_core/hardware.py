"""The flags on devices and their arithmetic, for GPT-2 and SWAG alike."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from ferry_core.errors import UserError
from ferry_core.options import option

DTYPES = ("float32", "bfloat16", "float16")
PRECISIONS = ("default", "high", "highest")
PRECISION_VARIABLE = "JAX_DEFAULT_MATMUL_PRECISION"
_SYNONYMS = {"bfloat16": "default", "tensorfloat32": "high", "float32": "highest"}  # JAX's


def precision_option() -> Any:
    return option(
        None,
        "Of float32 products on JAX. highest is float32 on every device; the others are faster on an "
        f"accelerator, and round. Default: {PRECISION_VARIABLE}, else highest.",
        choices=PRECISIONS,
    )


def masks_option() -> Any:
    return option(
        None,
        "Whose random numbers TF1 takes for dropout and noise. Default: jax, unless the run began with tf1's.",
        choices=("jax", "tf1"),
    )


def precision_for(asked: str | None, dtype: str = "float32") -> str:
    """The precision in force. Half-precision operands gain nothing from a high one, and lose the fused kernels."""
    named = asked or os.environ.get(PRECISION_VARIABLE) or ("highest" if dtype == "float32" else "default")
    if named not in (*PRECISIONS, *_SYNONYMS):
        raise UserError(f"{PRECISION_VARIABLE} is {named!r}", hint=f"ferry takes {', '.join(PRECISIONS)}")
    return _SYNONYMS.get(named, named)


@dataclass(frozen=True)
class Placement:
    """JAX devices and pods."""

    platform: str | None = option(
        None,
        "Fail unless JAX runs on this kind of device. Default: the best one present.",
        choices=("cpu", "gpu", "tpu"),
        remembered=False,
    )
    precision: str | None = precision_option()
    pod: bool = option(
        False, "Train one model on all hosts of a pod. Give every host the same command.", remembered=False
    )
    fsdp: bool = option(
        False, "Shard weights and optimizer state over the devices, instead of copying them to each."
    )

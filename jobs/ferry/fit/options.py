"""The flags of `ferry tpu fit`: its own, and those of both trainers, a saved graph and a script."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ferry.gpt2 import presets
from ferry.graph.options import Choices
from ferry.scripts.options import Script
from ferry_core import accelerators, options
from ferry_core.accelerators import Accelerator
from ferry_core.errors import UserError
from ferry_core.gpt2.job import Job
from ferry_core.hardware import precision_option
from ferry_core.options import REQUIRED, group, option
from ferry_core.swag.job import SwagJob


@dataclass(frozen=True)
class Target:
    """The TPU."""

    accelerator_type: str = option(REQUIRED, "Such as v2-8, v4-16, v5litepod-16 or v6e-8.")
    trainer: str | None = option(
        None,
        "gpt2, swag, an old run with a saved graph, or a script. "
        "Default: swag if a flag or the model is SWAG's alone, else gpt2.",
        positional=True,
    )
    json: bool = option(False, "Print the result as JSON.")


@dataclass(frozen=True)
class Devices:
    """For a graph or a script."""

    max_cores: int | None = option(None, "Devices to use on each host.", minimum=1)
    precision: str | None = precision_option()
    fsdp: bool = option(False, "Shard weights and optimizer state over the devices.")


@dataclass(frozen=True)
class ScriptFlags:
    """A script."""

    script: tuple[str, ...] = option(
        (), "After a bare --: the script's own words, or -m MODULE and those.", rest=True
    )
    with_: tuple[str, ...] = option((), "Packages, or a requirements file, that the script needs.")
    as_of: str | None = option(None, "Install the packages as they were on this day.")


@dataclass(frozen=True)
class GraphJob:
    """For a saved graph."""

    run: str = option(REQUIRED, "The old run.")
    choices: Choices = group(Choices)
    batch_size: int | None = option(
        None, "The first size of an input, if the graph leaves it open.", minimum=1
    )
    sample_ctx: int | None = option(None, "The second.", minimum=1)
    devices: Devices = group(Devices)


@dataclass(frozen=True)
class ScriptJob:
    program: Script = group(Script)
    devices: Devices = group(Devices)


_BERT_NAME = re.compile(r"cased_L-\d+_H-\d+|(^|/)bert-[\w-]+$")  # Google's, and the Hub's
_SwagOnly = options.without(SwagJob, Job, "SWAG's other flags.")


@dataclass(frozen=True)
class Flags:
    """For the parser and for help. `build` checks the values, once it knows whose they are."""

    target: Target = group(Target)
    gpt2: Job = group(Job)
    swag: Any = group(_SwagOnly)
    script: ScriptFlags = group(ScriptFlags)
    graph: Any = group(
        options.without(Choices, Job, "A saved graph's step, where the graph leaves a choice.")
    )


@dataclass(frozen=True)
class FitJob:
    accelerator: Accelerator
    training: Job | SwagJob | GraphJob | ScriptJob
    json: bool = False


def build(flags: Mapping[str, Any]) -> FitJob:
    target, rest = options.split(Target, flags)
    accelerator = accelerators.parse(target.accelerator_type)
    accelerator.topology()
    if rest.get("backend") == "tf1":
        raise UserError("only JAX's step can be compiled without a TPU", hint="leave out --backend=tf1")
    if rest.get("script") or str(target.trainer).endswith(".py"):
        words = [*filter(None, [target.trainer]), *rest.get("script", ())]
        return FitJob(accelerator, options.build(ScriptJob, {**rest, "script": words}), target.json)
    if target.trainer not in (None, "gpt2", "swag"):
        return FitJob(accelerator, options.build(GraphJob, {**rest, "run": target.trainer}), target.json)
    names_bert = _BERT_NAME.search(str(rest.get("model_name", "")))
    looks_like_swag = names_bert or any(flag.name in rest for flag in options.declared(_SwagOnly))
    if target.trainer == "swag" or (looks_like_swag and not target.trainer):
        swag = options.build(SwagJob, {"input_data": "unread", **rest, "do_train": True})
        return FitJob(accelerator, swag, target.json)
    return FitJob(accelerator, presets.build_job(rest), target.json)

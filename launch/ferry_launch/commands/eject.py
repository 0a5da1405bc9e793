from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ferry.eject import Job, ScriptJob, eject, eject_script
from ferry.graph.options import RUN_HELP, Choices, Data
from ferry_core import options
from ferry_core.errors import UserError
from ferry_core.options import REQUIRED, group, option
from ferry_launch.command import command, read_flags


@dataclass(frozen=True)
class RunOrScript:
    run: tuple[str, ...] = option(
        REQUIRED,
        f"{RUN_HELP} Or a .py file or -m MODULE, and then all words after it are the script's.",
        positional=True,
        rest=True,
    )
    out: str = option(REQUIRED, "A new folder for the project.")
    with_: tuple[str, ...] = option((), "Packages, or a requirements file, that a script needs.")
    as_of: str | None = option(None, "Install a script's packages as they were on this day.")
    shards: int | None = option(None, "The TPU cores of a script with use_tpu=True.", minimum=1)
    choices: Choices = group(Choices)
    data: Data = group(Data)


def _build(flags: Mapping[str, Any]) -> Job | ScriptJob:
    own = dict(flags)
    words = own.pop("run", [])
    words = [words] if isinstance(words, str) else list(words)
    if not words or not (words[0] == "-m" or words[0].endswith(".py")):
        return options.build(Job, own | read_flags(Job, words))
    if "out" not in own:
        raise UserError(
            "--out is required", hint="give it before the script: all words after that are the script's"
        )
    if idle := own.keys() - {flag.name for flag in options.declared(ScriptJob)}:
        raise UserError(
            f"--{min(idle)} is for a saved run; a script's own calls decide its step and its data"
        )
    return options.build(ScriptJob, own | {"script": words})


@command("eject", RunOrScript, example="ferry eject old/model_dir --out=my-model", build=_build)
def eject_run(job: Job | ScriptJob) -> None:
    """Write a TF1 model as a Flax project that needs neither ferry nor TensorFlow.

    It takes a run's folder, or `ferry eject --out=my-model SCRIPT.py ARGS...` runs a script for its first steps. The
    project has the model, its optimizer in Optax, a training script and the run's state. It is kept only if it trains
    as the graph does. Nothing is overwritten, and the old run is only read.
    """
    from ferry_launch import console

    with console.showing() as emit:
        ejection = eject(job, emit) if isinstance(job, Job) else eject_script(job, emit)
    print(ejection.summary())

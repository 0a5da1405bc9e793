"""`ferry tpu fit`."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from ferry.fit.options import FitJob, Flags, build
from ferry_core.accelerators import Accelerator
from ferry_core.installation import install_hint
from ferry_launch.command import command

if TYPE_CHECKING:
    from ferry.fit.search import Fit
    from ferry_core.accelerators import Memory


@command(
    "tpu fit",
    Flags,
    example="ferry tpu fit --accelerator_type=v3-8 --model_name=774M --optimizer=adam --batch_size=8",
    build=build,
)
def fit(job: FitJob) -> int:
    """Say whether training fits a TPU's memory, without a TPU.

    Takes an old run with a saved graph, a script, or the flags of `ferry gpt2 train` or `ferry swag run`, and
    compiles the JAX step with the real TPU compiler. Without that, it estimates. If the step does not fit,
    the exit status is 1, and lighter settings are compiled until one does.
    """
    from ferry.fit import search
    from ferry_launch import console

    with console.showing() as emit:
        result = search.fit(job, emit)
    if job.json:
        console.print_json(_as_json(job.accelerator, result))
    else:
        print("\n".join(_report(job.accelerator, result)))
    return 0 if result.fits else 1


def _report(accelerator: Accelerator, result: Fit) -> list[str]:
    from ferry.fit.search import describe

    unit = "chip" if accelerator.generation.devices_per_chip == 1 else "core"

    def usage(memory: Memory) -> str:
        where = f"per {unit}, on {memory.devices} of {accelerator.devices}"
        return f"  {describe(memory)} {where}; weights and optimizer state take {memory.state / 2**30:.2f}"

    lines = [f"{'Fits' if result.fits else 'Does not fit'} a {accelerator.name}:", usage(result.memory)]
    if result.remedy:
        lines += [f"Fits with {result.remedy.words}:", usage(result.remedy.memory)]
    elif not result.fits:
        lines.append("No lighter setting fits either. Take a smaller model, or more or larger chips.")
    if unit == "core":
        lines.append(f"A {accelerator.generation.prefix} chip is two cores, each with half of its memory.")
    if result.memory.estimated:
        lines.append(f"This is an estimate, by the CPU's compiler. For the TPU's own: {install_hint('tpu')}")
    return lines


def _as_json(accelerator: Accelerator, result: Fit) -> dict[str, Any]:
    def facts(memory: Memory) -> dict[str, Any]:
        return {"fits": memory.fits, **dataclasses.asdict(memory)}

    return {
        "accelerator_type": accelerator.name,
        "devices_per_chip": accelerator.generation.devices_per_chip,
        **facts(result.memory),
        "fits_with": result.remedy and result.remedy.flags,
        "attempts": [{"flags": attempt.flags, **facts(attempt.memory)} for attempt in result.attempts],
    }

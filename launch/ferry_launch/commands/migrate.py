"""`ferry migrate`."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ferry.graph import options as graph
from ferry_core import options
from ferry_core.gpt2.job import Job
from ferry_core.options import REQUIRED, group, option
from ferry_core.swag.job import SwagJob
from ferry_launch.command import command

if TYPE_CHECKING:
    from ferry.migration.run import Migration


@dataclass(frozen=True)
class Migrate:
    """The migration."""

    old_run: str = option(REQUIRED, "The old run's folder, or one of its checkpoints.", positional=True)
    out: str = option(REQUIRED, "A new folder for the new run.")
    script: str | None = option(
        None, "The script or notebook that launched the old run. It is read, never run."
    )
    to: str = option(
        "auto",
        "Where the run goes on: ferry's trainer, unchecked, or its own graph. auto compares the two.",
        choices=("auto", "trainer", "graph"),
    )
    accelerator_type: str | None = option(None, "The TPU that the run will go on with, such as v4-8.")
    parity: bool = option(True, "Check that TF 1.15 and JAX take the same next steps.")
    json: bool = option(False, "Print the result as JSON.")


@dataclass(frozen=True)
class Flags:
    own: Migrate = group(Migrate)
    gpt2: Job = group(Job)
    swag: Any = group(options.without(SwagJob, Job, "SWAG runs."))
    step: Any = group(options.without(graph.Choices, Job, "A graph's step."))
    pipeline: Any = group(options.without(graph.Data, Job, "A graph's data."))


@command(
    "migrate",
    Flags,
    example="ferry migrate checkpoint/run1 --out=run1-jax --script=train.sh --accelerator_type=v4-8",
    # The training flags stay text until the checkpoint has told which model's they are.
    build=functools.partial(options.split, Migrate),
)
def migrate(given: tuple[Migrate, dict[str, Any]]) -> int:
    """Move a TF1 run to JAX, check parity, and print the command that continues it.

    A GPT-2 or SWAG run goes to ferry's trainer if its graph computes the same. Any other goes on as its graph.
    The old folder is never changed. Any flag of `ferry gpt2 train`, `ferry swag run` or `ferry graph train` may be
    added, and wins over the script's. Exits with 1 if parity fails.
    """
    from ferry.migration import run
    from ferry_launch import console

    own, training = given
    arguments = {name: value for name, value in dataclasses.asdict(own).items() if name != "json"}
    with console.showing() as emit:
        done = run.migrate(**arguments, on_event=emit, **training)
    if own.json:
        console.print_json(dataclasses.asdict(done))
    else:
        _show(done)
    return int(done.parity == "failed")


def _show(done: Migration) -> None:
    print(f"Migrated {done.source} to {done.out}, at step {done.step:,}.")
    if done.heads:
        print(f"{done.heads} attention heads, from {done.heads_from}.")
    print("\n  - ".join(["Not carried over:", *done.lost]) if done.lost else "Everything was carried over.")
    if done.dropped:
        print("No longer needed: " + " ".join(f"--{name}" for name in done.dropped))
    print(f"\n{done.parity_summary}")
    if done.report:
        print(f"Report: {done.report}/parity.html")
    if done.parity_commands:
        print("\n  ".join(["To run it:", *done.parity_commands]))
    print(f"\nTo continue on JAX:\n  {done.command}")

"""`ferry tpu setup|push|pull`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ferry_cloud.tpu import names
from ferry_core.options import REQUIRED, group, option
from ferry_launch.command import command
from ferry_launch.commands.tpu import Named, Where, connected


@command("tpu setup", Named, example="ferry tpu setup pod")
def setup(given: Named) -> None:
    """Install this very ferry, its Python and jax[tpu] on all workers.

    Local edits are included. With a writable data disk, HF_HOME and ferry's cache go there.
    """
    from ferry_cloud.tpu import provision

    wanted = names.fleet(given.names)
    with connected(given.where) as zone:
        provision.setup(zone, [zone.ready(name) for name in wanted])


@dataclass(frozen=True)
class Push:
    name: str = option(REQUIRED, "A TPU, or a fleet in quotes, such as 'tpeu{0..19}'.", positional=True)
    sources: tuple[str, ...] = option(REQUIRED, "Local files and folders.", positional=True)
    to: str = option(".", "The folder on the workers. A relative path starts at their home folder.")
    where: Where = group(Where)


@command("tpu push", Push, example="ferry tpu push pod tokens.npz models --to=work")
def push(given: Push) -> None:
    """Copy files and folders to all workers, over any of the same name."""
    from ferry_cloud.tpu import transfer

    wanted, what = names.fleet([given.name]), transfer.plan(given.sources, given.to)
    with connected(given.where) as zone:
        transfer.push(zone, [zone.ready(name) for name in wanted], what)


@dataclass(frozen=True)
class Pull:
    name: str = option(REQUIRED, "The TPU.", positional=True)
    source: str = option(
        REQUIRED, "A file or folder. A relative path starts at the home folder.", positional=True
    )
    to: str = option(".", "The local folder to put it in.")
    worker: int = option(0, "The worker to copy from.", minimum=0)
    overwrite: bool = option(False, "Replace a local file or folder of the same name.")
    where: Where = group(Where)


@command("tpu pull", Pull, example="ferry tpu pull box checkpoint/run1 --to=checkpoint")
def pull(given: Pull) -> None:
    """Copy a file or folder from one worker."""
    from ferry_cloud.tpu import transfer

    name = names.checked(given.name, "TPU")
    with connected(given.where) as zone:
        to = Path(given.to).expanduser()
        transfer.pull(zone, zone.ready(name), given.worker, given.source, to, given.overwrite)

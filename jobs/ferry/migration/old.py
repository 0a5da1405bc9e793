"""An old run: its latest checkpoint, the flags that it had, and where the files that they name lie now."""

from __future__ import annotations

import glob
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ferry.migration import script as scripts
from ferry.migration.script import TRAINERS, Launch
from ferry.run import buckets
from ferry.weights import models
from ferry_convert import Checkpoint, configs, families, open_checkpoint
from ferry_convert.inventory import Inventory, classify, some
from ferry_core import events, options
from ferry_core.errors import UserError


@dataclass(frozen=True)
class OldRun:
    kind: str  # gpt2 or swag
    checkpoint: Checkpoint
    launch: Launch | None
    given: Mapping[str, Any]  # to `ferry migrate`; they win over the script's

    @property
    def names(self) -> list[str]:
        """Of every flag, whether or not its value is known."""
        return list({**(self.launch.flags if self.launch else {}), **self.given})

    def flags(self, unread: Collection[str]) -> dict[str, Any]:
        """The checked values. A dead address need not be known, or valid, so `unread` flags are skipped."""
        declared = {flag.name: flag for flag in options.declared(TRAINERS[self.kind].job)}
        return {name: self._value(declared[name]) for name in self.names if name not in unread}

    def source_of(self, name: str) -> str:
        return f"--{name}" + ("" if name in self.given else f" in {self.launch}")

    def find_data(self, name: str, value: str) -> str | None:
        """A dataset's path from here. An address in a script is only text, so it is never looked for."""
        if name in self.given:
            return value
        for base in self._bases() if "://" not in value else ():
            for parts in ([value], value.split(",")):
                paths = [os.path.join(base, os.path.expanduser(part.strip())) for part in parts]
                if all(os.path.exists(path) or glob.glob(path, recursive=True) for path in paths):
                    return ",".join(map(from_here, paths))
        return None

    def find_model(self, name: str, family: str, emit: events.Emit) -> str | None:
        """What to call the model that the run began from: its folder, or a name that may be downloaded."""
        is_given = self.given.get("model_name") == name
        if is_given and (buckets.is_url(name) or models.local_folder(name)):
            return buckets.local_model(name, emit)
        for base in self._bases() if "://" not in name else ():
            for folder in (base / models.MODELS / name, base / os.path.expanduser(name)):
                if os.path.isdir(folder) and configs.find(folder, family):
                    return from_here(folder)
        return name if is_given or name in families.BY_NAME[family].stock else None

    def _value(self, flag: options.Flag) -> Any:
        if flag.name in self.given or self.launch is None:
            return flag.parse(self.given[flag.name])
        try:
            if (text := self.launch.flags[flag.name]) is None:
                raise UserError(f"only running the script would tell the value of --{flag.name}")
            return flag.parse(text)
        except UserError as error:
            hint = f"give --{flag.name} to `ferry migrate`"
            raise UserError(error.cause, self.launch.path, self.launch.line, hint) from None

    def _bases(self) -> list[Path]:
        """Where the old command may have run: beside its script, above `checkpoint/`, beside the run, or here."""
        above = self.checkpoint.path.absolute().parent.parent
        bases = [above.parent if above.name == "checkpoint" else above, Path()]
        return [self.launch.folder, self.launch.path.parent, *bases] if self.launch else bases


@dataclass(frozen=True)
class NewRun:
    """What either model's migration made."""

    step: int
    heads: int
    heads_from: str
    flags: Mapping[str, Any]  # of the command that continues it
    parity_flags: Mapping[str, Any]
    dropped: tuple[str, ...]  # old flags that the command lacks
    lost: tuple[str, ...]  # what could not be carried over, a sentence each
    parity_lacks: str | None = None  # why it cannot run yet


def read(place: str, script: Path | None, given: Mapping[str, Any], emit: events.Emit) -> OldRun:
    checkpoint = open_checkpoint(buckets.local_checkpoint(place, emit))
    family = families.recognise(checkpoint.shapes)
    if family is None:
        raise UserError(
            f"is neither GPT-2 nor BERT: it holds {some(checkpoint) or 'nothing'}", checkpoint.path
        )
    kind = "gpt2" if family.name == "gpt2" else "swag"
    known = [flag.name for flag in options.declared(TRAINERS[kind].job)]
    if foreign := [name for name in given if name not in known]:
        raise UserError(f"is a {kind} run, which has no flag --{foreign[0]}", place)
    run_name = checkpoint.path.absolute().parent.name
    launch = None if script is None else scripts.read(script, kind, run_name)
    if launch:
        named = scripts.folder_name(launch, TRAINERS[kind])
        mismatch = [f"it trains the run {named}, and this folder is {run_name}"] * (
            named not in (None, run_name)
        )
        for doubt in [*mismatch, *launch.doubts]:
            emit(events.Note(f"{launch}: {doubt}", warning=True))
    return OldRun(kind, checkpoint, launch, given)


def count_heads(
    checkpoint: Checkpoint, n_head: int | None, model: configs.Stated | None, emit: events.Emit
) -> Inventory:
    """An inventory whose head count is known. A wrong one would load cleanly and pass parity."""
    inventory = classify(checkpoint, n_head, model)
    for warning in inventory.warnings:
        emit(events.Note(warning, warning=True))
    if inventory.config is None:
        flag = "--n_head, or " * (inventory.family == "gpt2")
        raise UserError(
            "does not record its number of attention heads, and its shape is not a stock model's",
            checkpoint.path,
            hint=f"give {flag}--model_name for the model that it was trained from",
        )
    return inventory


def from_here(path: str | Path) -> str:
    """Relative if it lies under the current folder, so that a command still works in a copy of that."""
    whole = Path(os.path.abspath(path))
    return f"./{whole.relative_to(Path.cwd())}" if whole.is_relative_to(Path.cwd()) else str(whole)

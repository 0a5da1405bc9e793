"""An old run: its latest checkpoint, the flags that it had, and where the files that they name lie now."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ferry.data.tokenizing import tokenize
from ferry.graph.options import Job as GraphJob
from ferry.migration import trainers
from ferry.migration.launch_scripts import script as scripts
from ferry.migration.launch_scripts.script import SYNTAX, Launch
from ferry.runs import buckets, folders
from ferry.weights import models
from ferry_convert import Checkpoint, configs, families, open_checkpoint
from ferry_convert.inventory import Inventory, Kind, classify
from ferry_convert.renaming import with_usual_names
from ferry_core import events, options
from ferry_core.errors import UserError, some
from ferry_core.swag.config import HEAD_BIAS
from ferry_graph import Graph, find_graph, read_graph
from ferry_parity.comparison import Result

CSV_TOKENS = "dataset.npz"
_ALWAYS = ("optimizer", "learning_rate", "batch_size")  # a command states them even at ferry's defaults


@dataclass(frozen=True)
class OldRun:
    kind: str  # gpt2 or swag if ferry may have a trainer for it, else graph
    checkpoint: Checkpoint
    launch: Launch | None
    given: Mapping[str, Any]  # to `ferry migrate`; they win over the script's
    graph: Graph | None = None

    @property
    def family(self) -> str | None:
        found = families.recognise(self.checkpoint.shapes)
        return found.name if found else None

    @functools.cached_property
    def trainer(self) -> trainers.Trainer:
        return trainers.identify(self.checkpoint, self.launch) if self.kind == "gpt2" else trainers.UNNAMED

    @property
    def names(self) -> list[str]:
        """Of every flag, whether or not its value is known."""
        return list({**(self.launch.flags if self.launch else {}), **self.given})

    def flags(self, unread: Collection[str]) -> dict[str, Any]:
        """The checked values. A dead address need not be known, or valid, so `unread` flags are skipped."""
        declared = _declared(self.kind)
        return {
            name: self._value(declared[name])
            for name in self.names
            if name in declared and name not in unread
        }

    def stated(self, name: str) -> Any:
        """One flag of a GPT-2 run, or None."""
        return self._value(_declared("gpt2")[name]) if name in self.names else None

    def read_as_it_was(self, dataset: str, model: Path, folder: Path, name: str, emit: events.Emit) -> str:
        """gpt-2-simple took a CSV file's rows for documents. Their tokens go into `folder`, which is called `name`."""
        if self.trainer.name != trainers.SIMPLE.name or not (
            dataset.endswith(".csv") and os.path.isfile(dataset)
        ):
            return dataset
        tokenize(dataset, folder / CSV_TOKENS, format="csv", model_name=str(model.absolute()), on_event=emit)
        emit(events.Note(f"{name}/{CSV_TOKENS} holds the rows of {dataset}, as gpt-2-simple read them"))
        return f"{name}/{CSV_TOKENS}"

    def default_rate(self) -> float:
        if "learning_rate" not in self.trainer.defaults:
            raise UserError(
                "does not record its learning rate, and nothing tells which trainer's default it had",
                self.checkpoint.path,
                hint="give --learning_rate to `ferry migrate`; nshepperd's train.py used 2e-5, and gpt-2-simple 1e-4",
            )
        return self.trainer.defaults["learning_rate"]

    def under(
        self, recorded: Mapping[str, Any], unread: Collection[str], emit: events.Emit
    ) -> dict[str, Any]:
        """The flags, where those that the graph has `recorded` win over the script's. Defaults are left out."""
        declared, theirs = _declared(self.kind), recorded.keys() - self.given.keys()
        flags = self.flags(unread={*unread, *theirs})
        for name in (name for name in recorded if name in self.names):
            with contextlib.suppress(UserError):  # the script need not tell what the graph does
                if (value := self._value(declared[name])) != recorded[name] and recorded[name] is not None:
                    whose = "the graph's is kept" if name in theirs else "the new run takes that"
                    text = f"the graph has --{name}={recorded[name]}, and {self.source_of(name)} is {value}: {whose}"
                    emit(events.Note(text, warning=name in theirs))
        is_telling = {name: recorded[name] != declared[name].default or name in _ALWAYS for name in theirs}
        return flags | {name: recorded[name] for name in recorded if is_telling.get(name)}

    def left_behind(self, unused: Collection[str]) -> tuple[str, ...]:
        """Those of these tensors that may have been trained. Where the optimizer's state was saved, it shows."""
        saved = self.checkpoint
        slots = classify(saved).names(Kind.OPTIMIZER)
        owners = {name.rpartition("/")[0] for name in slots} & saved.keys()
        numbers = [name for name in unused if saved.lazy[name].dtype.kind in "fV"]
        return tuple(
            name for name in numbers if (name in owners if owners else saved.shapes[name] or "/" in name)
        )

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
    """What a migration made."""

    kind: str  # gpt2, swag or graph
    step: int
    heads: int | None
    heads_from: str | None
    flags: Mapping[str, Any]  # of the command that continues it
    parity_flags: Mapping[str, Any]
    dropped: tuple[str, ...]  # old flags that the command lacks
    lost: tuple[str, ...]  # what could not be carried over, a sentence each
    parity_lacks: str | None = None  # why it cannot run yet
    operands: tuple[str, ...] = ()  # the words of both commands that are not flags
    agreement: Result | None = None  # of ferry's trainer with the run's graph
    left_behind: tuple[str, ...] = ()  # weights that may have been trained


def read(place: str, script: Path | None, given: Mapping[str, Any], to: str, emit: events.Emit) -> OldRun:
    checkpoint, graph = _open(place, to != "trainer", emit)
    if graph is None:  # a graph needs the stored names
        checkpoint = with_usual_names(checkpoint, emit)
    family = families.recognise(checkpoint.shapes)
    if graph is None and to == "graph":
        raise UserError(
            "has no graph", place, hint="TensorFlow saves it beside each checkpoint, as a .meta file"
        )
    if graph is None and family is None:
        cause = f"is neither GPT-2 nor BERT: it holds {some(checkpoint) or 'nothing'}"
        hint = "any other model goes on from its graph, the .meta file or graph.pbtxt beside the checkpoint"
        raise UserError(cause, checkpoint.path, hint=hint)
    is_swag = checkpoint.shapes.get(HEAD_BIAS) == (1,) or graph is None
    kind = "graph" if family is None else "gpt2" if family.name == "gpt2" else "swag" if is_swag else "graph"
    known = {*_declared(kind), *(_declared("graph") if graph else ())}
    if foreign := [name for name in given if name not in known]:
        raise UserError(f"is a {kind} run, which has no flag --{foreign[0]}", place)
    if kind == "graph":
        if script:
            emit(events.Note(f"{script} is not read: the graph holds this model's settings"))
        return OldRun(kind, checkpoint, None, given, graph)
    run_name = checkpoint.path.absolute().parent.name
    launch = None if script is None else scripts.read(script, kind, run_name)
    if launch:
        named = scripts.folder_name(launch, SYNTAX[kind])
        is_another = named not in (None, run_name)
        mismatch = [f"it trains the run {named}, and this folder is {run_name}"] if is_another else []
        for doubt in [*mismatch, *launch.doubts]:
            emit(events.Note(f"{launch}: {doubt}", warning=True))
    return OldRun(kind, checkpoint, launch, given, graph)


def _open(place: str, with_graph: bool, emit: events.Emit) -> tuple[Checkpoint, Graph | None]:
    local = buckets.local_checkpoint(buckets.local_run(place, emit), emit)  # the second unpacks an archive
    is_named = local.endswith(".pbtxt")
    checkpoint = None if is_named else open_checkpoint(local)
    # Only a TF checkpoint has a graph, and ferry's own trainers need no checking.
    if checkpoint and not (with_graph and checkpoint.format == "tf1" and find_graph(local)):
        return checkpoint, None
    if checkpoint and (job := folders.saved_job(checkpoint.path.parent)) and job.kind != "graph":
        return checkpoint, None
    try:
        graph = read_graph(local)
    except UserError as error:
        hint = error.hint and f"{error.hint}, or leave it unread with --to=trainer"
        raise UserError(error.cause, error.path, hint=hint) from None
    if checkpoint is None:
        checkpoint = open_checkpoint(graph.checkpoint or graph.path.parent)
    return checkpoint, graph if with_graph and graph.checkpoint else None


@functools.cache
def _declared(kind: str) -> dict[str, options.Flag]:
    if kind != "graph":
        return {flag.name: flag for flag in options.declared(SYNTAX[kind].job)}
    own = {flag.name: flag for flag in options.declared(GraphJob) if flag.name not in ("run", "out")}
    return own | {"accumulate_gradients": _declared("gpt2")["accumulate_gradients"]}


def count_heads(
    checkpoint: Checkpoint, n_head: int | None, model: configs.Stated | None, emit: events.Emit
) -> Inventory:
    """An inventory whose head count is known. A wrong one would load cleanly and pass parity."""
    inventory = classify(checkpoint, n_head, model)
    for warning in inventory.warnings:
        emit(events.Note(warning, warning=True))
    if inventory.config is None:
        flag = "--n_head, or " if inventory.family == "gpt2" else ""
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

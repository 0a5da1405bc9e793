"""The programs that GPT-2 runs come from, and what each did where its command was silent."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ferry.migration.launch_scripts import notebook
from ferry.migration.launch_scripts.script import SIMPLE_COMMAND, Launch
from ferry.runs import folders
from ferry_convert import Checkpoint, families
from ferry_core import options, textfiles
from ferry_core.errors import UserError
from ferry_core.gpt2.job import Job, Schedule


@dataclass(frozen=True)
class Trainer:
    name: str  # empty if nothing tells of one
    defaults: Mapping[str, Any]  # without a rate, if that is in doubt
    of_large_models: Mapping[str, Any] = field(default_factory=dict)  # these won over the command's
    is_nshepperds: bool = (
        False  # or a fork of it: it summed gradients, and froze the last norm with the embeddings
    )


# The swarm's default, adamw, crashed, and the trainer that it was forked from used adam.
_COMMON = {"optimizer": "adam", "batch_size": 1}
UNNAMED = Trainer("", {**_COMMON, "learning_rate": Schedule.learning_rate})
SWARM = replace(UNNAMED, name="train_multi.py")
IN_DOUBT = Trainer("", _COMMON)
NSHEPPERD = Trainer(
    "nshepperd's train.py", {**_COMMON, "learning_rate": 2e-5, "save_every": 1000}, is_nshepperds=True
)
SIMPLE = Trainer(
    "gpt-2-simple",
    {**_COMMON, "learning_rate": 1e-4, "accumulate_gradients": 5, "save_every": 1000},
    {"accumulate_gradients": 1, "memory_saving_gradients": True, "only_train_transformer_layers": True},
    is_nshepperds=True,
)
_SIMPLE_ON_A_COMMAND_LINE = {"save_every": 100, "sample_every": 0}
_SIMPLE_COPIES = ("hparams.json", "encoder.json", "vocab.bpe")  # into each run's folder
_ARITHMETIC = ("learning_rate", "batch_size", "accumulate_gradients", "optimizer", "noise", "dropout")


def identify(checkpoint: Checkpoint, launch: Launch | None) -> Trainer:
    """By the program that the command runs or, without one, by the files that it left."""
    folder, program = checkpoint.path.parent, launch.program if launch else ""
    if program in (SIMPLE_COMMAND, notebook.FINETUNE):
        extra = _SIMPLE_ON_A_COMMAND_LINE if program == SIMPLE_COMMAND else {}
        return replace(SIMPLE, defaults={**SIMPLE.defaults, **extra})
    if launch and program:
        stem = program.removesuffix(".py")
        if stem == "train_multi" or "config" in launch.flags:
            return SWARM if stem == "train_multi" else UNNAMED
        return _as_declared(NSHEPPERD if stem == "train" else IN_DOUBT, launch)
    if checkpoint.format == "hdf5":
        return SWARM
    is_a_forks = (folder / "counter").is_file() and re.fullmatch(r"model-\d+", checkpoint.path.name)
    if not is_a_forks or (folder / folders.JOB_FILE).exists():
        return UNNAMED
    is_simples = all((folder / name).is_file() for name in _SIMPLE_COPIES)
    return SIMPLE if is_simples else replace(IN_DOUBT, is_nshepperds=True)


def is_large(checkpoint: Checkpoint) -> bool:
    """Whether it has the shape of a released model above the smallest."""
    stock = families.GPT2.stock_like(families.GPT2.measure(checkpoint.shapes))
    return stock is not None and stock.config != families.GPT2.stock["124M"]


def _as_declared(trainer: Trainer, launch: Launch) -> Trainer:
    """People change the defaults in their copy of a program, so that file knows better than the table."""
    if launch.file is None:
        return trainer
    declared: dict[str, Any] = {}
    found: dict[str, Any] = {}
    with contextlib.suppress(UserError):
        declared = notebook.declared_defaults(textfiles.read_text(launch.file))
    for flag in options.declared(Job):
        if flag.name in _ARITHMETIC and flag.name in declared:
            with contextlib.suppress(UserError):
                value = flag.parse(declared[flag.name])
                found |= {flag.name: value} if value != flag.default or flag.name == "learning_rate" else {}
    return (
        replace(trainer, name=str(launch.file), defaults={**trainer.defaults, **found}) if found else trainer
    )

"""The training flags in an old launch script."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ferry.migration import shell
from ferry.migration.shell import UNKNOWN, Command
from ferry_core import options, textfiles
from ferry_core.errors import UserError
from ferry_core.gpt2.job import Job
from ferry_core.swag.job import SwagJob


@dataclass(frozen=True)
class Trainer:
    job: type
    program: re.Pattern[str]  # as a file, or as a module after -m
    usual_name: str
    folder_flag: str
    default_folder: str | None = None


TRAINERS = {
    "gpt2": Trainer(Job, re.compile(r"train[\w-]*(\.py)?"), "train_multi.py", "run_name", Job.run_name),
    "swag": Trainer(SwagJob, re.compile(r"(\w+\.)?run_bert(\.py)?"), "run_bert.py", "output_dir"),
}
_PYTHON = re.compile(rf"!?python[\d.]*|{UNKNOWN}")
_BEFORE_A_PROGRAM = re.compile(
    r"exec|nohup|time|env|sudo|nice|setsid|timeout|stdbuf|-.*|\d+\w?|\w+=.*", re.DOTALL
)


@dataclass(frozen=True)
class Launch:
    """One training command. A value that only running the script would tell is None."""

    path: Path
    line: int
    program: str
    folder: Path  # where it ran, if the script was started from beside itself
    flags: Mapping[str, str | None]
    doubts: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.path}, line {self.line}"


def read(path: Path, kind: str, run_name: str) -> Launch:
    """The command that trained the run whose folder is called `run_name`."""
    trainer, text = TRAINERS[kind], textfiles.read_text(path)
    try:
        reading = shell.read(text)
        launches = [
            _launch(path, command, start, trainer, reading.defaulted)
            for command, start in _training_commands(reading.commands, trainer)
        ]
        return _choose(launches, trainer, run_name)
    except UserError as error:
        raise UserError(error.cause, path, error.line, error.hint) from None


def _training_commands(commands: Sequence[Command], trainer: Trainer) -> list[tuple[Command, int]]:
    """Each with the place of its first flag. A file of nothing but flags is one command."""
    if len(commands) == 1 and commands[0].words[0].startswith("--"):
        return [(commands[0], 0)]
    for command in commands:
        if command.words[0].startswith("--"):
            hint = "end the line before with a backslash, and put no space or comment after it"
            raise UserError(f"{command.words[0][:40]} is part of no command", line=command.line, hint=hint)
    starts = ((command, _after_program(command.words, trainer)) for command in commands)
    return [(command, start) for command, start in starts if start]


def _after_program(words: Sequence[str], trainer: Trainer) -> int:
    """0 unless the command runs the trainer: `echo` and `git add` only mention it."""
    if words[0] in ("echo", "printf"):
        return 0
    in_python, may_be_next = False, True
    for index, word in enumerate(words):
        name = os.path.basename(word)
        is_module = in_python and words[index - 1] == "-m"
        if may_be_next and trainer.program.fullmatch(name) and (name.endswith(".py") or is_module):
            return index + 1
        if _PYTHON.fullmatch(name):
            in_python = may_be_next = True
        elif not _BEFORE_A_PROGRAM.fullmatch(word):
            may_be_next = False
    return 0


def _launch(path: Path, command: Command, start: int, trainer: Trainer, defaulted: Sequence[str]) -> Launch:
    try:
        flags, doubts = _flags(command.words[start:], trainer.job)
    except UserError as error:
        raise UserError(error.cause, line=command.line, hint=error.hint) from None
    if defaulted:
        doubts.append(f"taken at the script's own defaults: {', '.join('$' + name for name in defaulted)}")
    program = os.path.basename(command.words[start - 1]) if start else trainer.usual_name
    folder = path.parent / os.path.expanduser(command.folder)
    return Launch(path, command.line, program, folder, flags, tuple(dict.fromkeys(doubts)))


def _flags(words: Sequence[str], job: type) -> tuple[dict[str, str | None], list[str]]:
    """Read as argparse and absl did. Unlike our own command line, it may hold another fork's flags."""
    kinds = _kinds(job)
    flags: dict[str, str | None] = {}
    doubts, queue = [], list(reversed(words))
    while queue:
        word = queue.pop()
        spelt, equals, value = word.partition("=")
        if UNKNOWN in spelt:
            doubts.append("it is also given words that only running it would tell; add any flags among them")
            continue
        if not re.match(r"--?[A-Za-z]", spelt):
            raise UserError(f"{word[:40]!r} is neither a flag nor a flag's value")
        name, switched_to = _meaning(spelt.lstrip("-").replace("-", "_"), kinds)
        is_switch = kinds.get(name) == "bool"
        if not equals and is_switch:
            value = _switch(spelt, switched_to, queue)
        elif not equals and queue and not queue[-1].startswith("--"):
            value = queue.pop()
        elif not equals and name in kinds:
            raise UserError(f"{spelt} has no value")
        if name in kinds:
            flags[name] = None if UNKNOWN in value else value
        else:
            doubts.append(f"ferry has no flag {spelt[:40]}, so it is left out")
    return flags, doubts


@functools.cache
def _kinds(job: type) -> dict[str, str]:
    return {flag.name: flag.kind for flag in options.declared(job)}


def _meaning(name: str, kinds: Mapping[str, str]) -> tuple[str, str]:
    """The flag, and its value if it is a bare switch. absl has --noNAME; argparse takes any unique prefix."""
    if name not in kinds and kinds.get(name.removeprefix("no")) == "bool":
        return name.removeprefix("no"), "false"
    longer = [known for known in kinds if known.startswith(name)]
    return longer[0] if len(longer) == 1 else name, "true"


def _switch(spelt: str, value: str, queue: list[str]) -> str:
    if queue and queue[-1].lower() in options.BOOLEANS and not options.BOOLEANS[queue.pop().lower()]:
        cause = f"a switch takes no separate value, so the old trainer did not read `{spelt} False` as off"
        raise UserError(cause, hint=f"write {spelt}=True or {spelt}=False, whichever the run had")
    return value


def _choose(launches: Sequence[Launch], trainer: Trainer, run_name: str) -> Launch:
    if not launches:
        hint = "name the script that holds the command itself, or give its flags to `ferry migrate`"
        raise UserError(f"has no command that runs {trainer.usual_name}", hint=hint)
    named = [each for each in launches if folder_name(each, trainer) == run_name] or launches
    training = [each for each in named if "do_train" in each.flags] or named
    if any(each.flags != training[0].flags for each in training):
        lines = ", ".join(str(each.line) for each in training[:10])
        hint = "copy the right one to a file of its own"
        raise UserError(f"the commands on lines {lines} differ, and each may be this run's", hint=hint)
    return training[0]


def folder_name(launch: Launch, trainer: Trainer) -> str | None:
    """The last part of the name of the command's run folder, if that is known."""
    name = launch.flags.get(trainer.folder_flag, None if "config" in launch.flags else trainer.default_folder)
    return name and os.path.basename(name.rstrip("/"))

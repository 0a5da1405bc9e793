"""The training flags in an old launch script."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ferry.migration.launch_scripts import notebook, shell, windows
from ferry.migration.launch_scripts.shell import UNKNOWN, Command
from ferry_core import options, textfiles
from ferry_core.errors import UserError
from ferry_core.gpt2.job import Job
from ferry_core.swag.job import SwagJob

SIMPLE_COMMAND = "gpt_2_simple"


@dataclass(frozen=True)
class Syntax:
    """How a kind of run was launched."""

    job: type
    program: re.Pattern[str]  # as a file, or as a module after -m
    usual_names: str
    folder_flag: str
    default_folder: str | None = None


SYNTAX = {
    "gpt2": Syntax(
        Job,
        re.compile(rf"(train|finetune)[\w-]*(\.py)?|{SIMPLE_COMMAND}(\.exe)?|{re.escape(notebook.FINETUNE)}"),
        "train_multi.py, train.py or gpt-2-simple",
        "run_name",
        Job.run_name,
    ),
    "swag": Syntax(SwagJob, re.compile(r"(\w+\.)?run_bert(\.py)?"), "run_bert.py", "output_dir"),
}
_PYTHON = re.compile(rf"!?(i?python[\d.]*|py)(\.exe)?|%run|{UNKNOWN}")
_BEFORE_A_PROGRAM = re.compile(
    r"exec|nohup|time|env|sudo|nice|setsid|timeout|stdbuf|call|-.*|\d+\w?|!?\w+=.*", re.DOTALL
)
_ONLY_MENTION = ("echo", "printf", "git", "grep", "pgrep", "pkill", "sed", "pip", "pip3")
_MAX_QUOTING = 3  # as in: screen -dm bash -c "ssh host 'python train.py ...'"
# gpt-2-simple's own names, and those of its flags that said only where files lay or what was printed.
_SIMPLE_NAMES = {"max_checkpoints": "max_to_keep", "use_memory_saving_gradients": "memory_saving_gradients"}
_SIMPLE_IDLE = ("mode", "model_dir", "checkpoint_dir", "print_every", "overwrite", "multi_gpu", "reuse")


@dataclass(frozen=True)
class Launch:
    """One training command. A value that only running the script would tell is None."""

    path: Path
    line: int
    program: str  # empty for a file of nothing but flags
    folder: Path  # where it ran, if the script was started from beside itself
    flags: Mapping[str, str | None]
    doubts: tuple[str, ...]
    file: Path | None = None  # the program's source, if it is at hand

    def __str__(self) -> str:
        return f"{self.path}, line {self.line}"


def read(path: Path, kind: str, run_name: str) -> Launch:
    """The command that trained the run whose folder is called `run_name`."""
    syntax, text = SYNTAX[kind], textfiles.read_text(path)
    try:
        reading = _commands(path, text)
        launches = [
            _launch(path, command, start, syntax, reading.defaulted)
            for command, start in _training_commands(reading.commands, syntax)
        ]
        return _choose(launches, syntax, run_name)
    except UserError as error:
        raise UserError(error.cause, path, error.line, error.hint) from None


def _commands(path: Path, text: str) -> shell.Reading:
    suffix = textfiles.suffix(path)
    if suffix in (".bat", ".cmd"):
        return windows.read(text)
    if suffix == ".ipynb":
        return notebook.read(notebook.cells_of(text))
    shell.check_text(text)
    return notebook.read([text]) if suffix == ".py" or notebook.is_cell(text) else shell.read(text)


def _training_commands(commands: Sequence[Command], syntax: Syntax) -> list[tuple[Command, int]]:
    """Each with the place of its first flag. A file of nothing but flags is one command."""
    if len(commands) == 1 and commands[0].words[0].startswith("--"):
        return [(commands[0], 0)]
    for command in commands:
        if command.words[0].startswith("--"):
            hint = (
                "end the line before with a backslash, or ^ in a .bat, and put no space or comment after it"
            )
            raise UserError(f"{command.words[0][:40]} is part of no command", line=command.line, hint=hint)
    return [found for command in commands for found in _runs_of(command, syntax, _MAX_QUOTING)]


def _runs_of(command: Command, syntax: Syntax, depth: int) -> Iterator[tuple[Command, int]]:
    """The command if it runs the trainer, or else those that do among the commands that it quotes."""
    if command.words[0].lower() in _ONLY_MENTION:
        return
    if start := _after_program(command.words, syntax):
        yield command, start
        return
    for word in command.words[1:] if depth else ():
        if " --" in word and syntax.program.search(word):
            for inner in shell.read_within(word, command.line, {"PWD": command.folder}).commands:
                yield from _runs_of(inner, syntax, depth - 1)


def _after_program(words: Sequence[str], syntax: Syntax) -> int:
    """0 unless the command runs the trainer. Behind a wrapper that is not known, the trainer's flags show that."""
    names = [word.partition("=")[0].removeprefix("--") for word in words]
    last_flag = max((index for index, name in enumerate(names) if name in _kinds(syntax.job)), default=0)
    in_python, may_be_next = False, True
    for index, word in enumerate(words):
        name = os.path.basename(word).removeprefix("!")
        is_module = in_python and words[index - 1] == "-m"
        if syntax.program.fullmatch(name):
            if name.startswith(SIMPLE_COMMAND):
                return index + 1 if any(each.endswith("finetune") for each in words[index:]) else 0
            is_next = may_be_next or (index < last_flag and words[index + 1].startswith("--"))
            if is_next and (name.endswith(".py") or is_module):
                return index + 1
        if _PYTHON.fullmatch(name):
            in_python = may_be_next = True
        elif not _BEFORE_A_PROGRAM.fullmatch(word):
            may_be_next = False
    return 0


def _launch(path: Path, command: Command, start: int, syntax: Syntax, defaulted: Sequence[str]) -> Launch:
    named = command.words[start - 1].removeprefix("!") if start else ""
    program, words = os.path.basename(named).removesuffix(".exe"), command.words[start:]
    try:
        flags, doubts = _flags(
            _from_simple(words) if program.startswith(SIMPLE_COMMAND) else words, syntax.job
        )
    except UserError as error:
        raise UserError(error.cause, line=command.line, hint=error.hint) from None
    if defaulted:
        doubts.append(f"taken at the script's own defaults: {', '.join('$' + name for name in defaulted)}")
    folder = path.parent / os.path.expanduser(command.folder)
    sources = [base / named for base in (folder, path.parent) if named.endswith(".py")]
    file = next(filter(os.path.isfile, sources), None)
    return Launch(path, command.line, program, folder, flags, tuple(dict.fromkeys(doubts)), file)


def _from_simple(words: Sequence[str]) -> Iterator[str]:
    """gpt-2-simple's words as ours. Each of its flags takes a value, and its mode and dataset need no flag."""
    queue, given = list(reversed(words)), {}
    while queue:
        word = queue.pop()
        name, equals, value = word.removeprefix("--").partition("=")
        if word.startswith("--"):
            given[_SIMPLE_NAMES.get(name, name)] = value if equals or not queue else queue.pop()
        elif word == UNKNOWN:
            yield word
        elif word != "finetune":
            given["dataset"] = word
    if given.get("model_dir", "models") != "models":
        given["model_name"] = os.path.join(given["model_dir"], given.get("model_name", "124M"))
    if re.fullmatch(r"-\d+|0", given.get("steps", "")):  # no limit
        del given["steps"]
    yield from (f"--{name}={value}" for name, value in given.items() if name not in _SIMPLE_IDLE)


def _flags(words: Iterable[str], job: type) -> tuple[dict[str, str | None], list[str]]:
    """Read as argparse and absl did. Unlike our own command line, it may hold another fork's flags."""
    kinds = _kinds(job)
    flags: dict[str, str | None] = {}
    doubts, queue = [], [word for word in words if word != "--"][::-1]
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


def _choose(launches: Sequence[Launch], syntax: Syntax, run_name: str) -> Launch:
    if not launches:
        hint = "name the script that holds the command itself, or give its flags to `ferry migrate`"
        raise UserError(f"has no command that runs {syntax.usual_names}", hint=hint)
    named = [each for each in launches if folder_name(each, syntax) == run_name] or launches
    training = [each for each in named if "do_train" in each.flags] or named
    if any(each.flags != training[0].flags for each in training):
        lines = ", ".join(str(each.line) for each in training[:10])
        hint = "copy the right one to a file of its own"
        raise UserError(f"the commands on lines {lines} differ, and each may be this run's", hint=hint)
    return training[0]


def folder_name(launch: Launch, syntax: Syntax) -> str | None:
    """The last part of the name of the command's run folder, if that is known."""
    name = launch.flags.get(syntax.folder_flag, None if "config" in launch.flags else syntax.default_folder)
    return name and os.path.basename(name.rstrip("/"))

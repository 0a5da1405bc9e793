"""How a command is declared, and how its words become checked options before it runs."""

from __future__ import annotations

import importlib
import inspect
import keyword
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ferry_core import options
from ferry_core.errors import UserError

Run = Callable[[Any], int | None]


@dataclass(frozen=True)
class Command:
    options: type
    run: Run
    example: str
    build: Callable[[Mapping[str, Any]], Any]

    def for_fire(self) -> Callable[..., int]:
        """The command as fire wants it: a function with one keyword for each flag."""

        def call(**flags: Any) -> int:
            return self.run(self.build(flags)) or 0

        keywords = [
            inspect.Parameter(flag.name, inspect.Parameter.KEYWORD_ONLY, default=None)
            for flag in options.declared(self.options)
        ]
        call.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
        return call


REGISTRY: dict[tuple[str, ...], Command] = {}


def command(
    words: str, cls: type, example: str, build: Callable[[Mapping[str, Any]], Any] | None = None
) -> Callable[[Run], Run]:
    """Register `ferry WORDS`. The function takes a checked `cls` and may return an exit status.

    Its docstring is the help text, whose first line is the summary.
    """

    def register(run: Run) -> Run:
        REGISTRY[tuple(words.split())] = Command(
            cls, run, example, build or (lambda f: options.build(cls, f))
        )
        return run

    return register


def load_commands(first_word: str = "") -> None:
    """Import the modules of one command group or, if there is no such group, of all."""
    commands = importlib.import_module("ferry_launch.commands")
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    for name in [name for name in names if name.split("_")[0] == first_word] or names:
        importlib.import_module(f"{commands.__name__}.{name}")


def read_flags(cls: type, words: Sequence[str]) -> dict[str, Any]:
    """Assign every word to a flag of `cls`, or refuse. Values stay text.

    Left to itself, fire would run the command before it rejects a misspelt flag, and would read
    `1.10` as a number and `false` as a true string.
    """
    flags = {flag.name: flag for flag in options.declared(cls)}
    given: dict[str, Any] = {}
    loose: list[str] = []
    own, passed_on = split_words(cls, words)
    if passed_on:
        given[next(flag.name for flag in flags.values() if flag.rest)] = passed_on
    queue = list(own)
    while queue:
        word = queue.pop(0)
        if word == "--":
            rest = next((flag.name for flag in flags.values() if flag.rest), None)
            if rest:
                given[rest] = queue
            else:
                loose += queue
            break
        if not word.startswith("-") or word == "-":
            loose.append(word)
            continue
        name, value = _read_flag(flags, word, queue)
        repeated = flags[name].kind == "tuple" and name in given
        given[name] = f"{given[name]},{value}" if repeated else value

    for flag in flags.values():
        if flag.positional and loose and flag.name not in given:
            given[flag.name], loose = (loose, []) if flag.kind == "tuple" else (loose[0], loose[1:])
    if loose:
        raise UserError(f"unexpected argument {loose[0]!r}", hint="see --help")
    return given


def split_words(cls: type, words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Our words, and those from a script's name or `-m` on, if `cls` takes a script."""
    flags = {flag.name: flag for flag in options.declared(cls)}
    queue = list(words) if any(flag.rest and flag.positional for flag in flags.values()) else []
    while queue and queue[0].startswith("-") and queue[0] != "-m":
        if (word := queue.pop(0)) == "--":
            return list(words[: -len(queue) - 1]), queue
        if word not in ("--help", "-h"):
            _read_flag(flags, word, queue)
    return list(words[: len(words) - len(queue)]), queue


def _read_flag(flags: Mapping[str, options.Flag], word: str, queue: list[str]) -> tuple[str, str]:
    """The name and value that start at `word`. Takes the value off `queue` if it stands there."""
    name, equals, value = word.lstrip("-").partition("=")
    name = name.replace("-", "_")
    if keyword.iskeyword(name) and f"{name}_" in flags:
        name += "_"
    if name not in flags:
        negated = flags.get(name.removeprefix("no").removeprefix("_"))  # absl's --nodo_train
        if negated and negated.kind == "bool" and not equals:
            return negated.name, "false"
        raise options.unknown_flag(name, list(flags))
    if equals:
        return name, value
    if flags[name].kind == "bool":
        return name, queue.pop(0) if queue and queue[0].lower() in options.BOOLEANS else "true"
    if not queue or queue[0].startswith("--"):
        raise UserError(f"--{name} needs a value")
    return name, queue.pop(0)

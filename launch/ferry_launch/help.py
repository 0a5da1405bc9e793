"""`--help`, written from the declarations of commands and flags."""

from __future__ import annotations

import inspect
import itertools
import textwrap
from collections.abc import Mapping

from ferry_core import options
from ferry_launch.command import Command

WIDTH = 100


def overview(prefix: tuple[str, ...], commands: Mapping[tuple[str, ...], Command]) -> str:
    """A line for each command whose words start with `prefix`."""
    summaries = {
        " ".join(words): (inspect.getdoc(command.run) or "").partition("\n")[0]
        for words, command in sorted(commands.items())
        if words[: len(prefix)] == prefix
    }
    column = max(map(len, summaries))
    return "\n".join(
        [
            f"usage: {' '.join(['ferry', *prefix])} COMMAND [flags]",
            "",
            *(f"  {words:<{column}}  {summary}" for words, summary in summaries.items()),
            "",
            "`ferry COMMAND --help` explains each flag and gives an example. `ferry --version` gives the version.",
        ]
    )


def page(words: tuple[str, ...], command: Command) -> str:
    flags = list(options.declared(command.options))
    usage = [
        "usage: ferry",
        *words,
        *(_spelling(flag) for flag in flags if flag.positional and not flag.rest),
        "[flags]",
    ]
    usage += [_spelling(flag) for flag in flags if flag.rest]
    lines = [" ".join(usage), "", inspect.getdoc(command.run) or "", "", "Example:"]
    lines.append(textwrap.indent(command.example, "  "))
    flags.sort(key=lambda flag: flag.owner is not command.options)
    for owner, section in itertools.groupby(flags, key=lambda flag: flag.owner):
        summary = (owner.__doc__ or "").partition("\n")[0].rstrip(".")
        # A dataclass without a docstring gets its signature for one.
        title = "Flags" if owner is command.options or summary.startswith(f"{owner.__name__}(") else summary
        lines += ["", f"{title}:"]
        for flag in section:
            lines.append("  " + _spelling(flag))
            lines.append(
                textwrap.fill(_explanation(flag), WIDTH, initial_indent=" " * 6, subsequent_indent=" " * 6)
            )
    return "\n".join(lines)


def _spelling(flag: options.Flag) -> str:
    if flag.positional or flag.rest:
        word = (
            ("-- " if flag.rest and not flag.positional else "")
            + flag.name.upper()
            + ("..." if flag.kind == "tuple" else "")
        )
        return word if flag.default is options.REQUIRED else f"[{word}]"
    if flag.kind == "bool":
        return f"--{flag.name}"
    placeholder = {"int": "N", "float": "X", "str": "TEXT", "tuple": "A,B"}[flag.kind]
    return f"--{flag.name.rstrip('_')}={'|'.join(flag.choices) or placeholder}"


def _explanation(flag: options.Flag) -> str:
    if flag.default is options.REQUIRED:
        return f"{flag.help} Required."
    unset = flag.default is False or flag.default in (None, "", ())
    return flag.help if unset else f"{flag.help} Default: {flag.default}."

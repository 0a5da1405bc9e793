"""The entry point: find the command, print its help or let fire run it, and give an exit status."""

from __future__ import annotations

import errno
import inspect
import io
import itertools
import os
import sys
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from ferry_core import allocator, options
from ferry_core.errors import JobFailed, UserError
from ferry_core.installation import DISTRIBUTION
from ferry_launch import streams
from ferry_launch.command import REGISTRY, Command, load_commands, read_flags, split_words

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130
_COMPUTING = ("demo", "eject", "gpt2", "graph", "migrate", "parity", "run", "swag", "tokenize")

WIDTH = 100


def fire_tree() -> dict[str, Any]:
    """The loaded commands as the nested dictionaries that fire walks."""
    tree: dict[str, Any] = {}
    for words, command in REGISTRY.items():
        branch = tree
        for word in words[:-1]:
            branch = branch.setdefault(word, {})
        branch[words[-1]] = command.for_fire()
    return tree


def _dispatch(words: list[str]) -> int:
    if words == ["--version"]:
        from importlib import metadata

        print(f"ferry {metadata.version(DISTRIBUTION)}")
        return 0
    if words[:1] in (["run"], ["eject"]) or words[:2] == ["parity", "run"]:
        _leave_python_path_to_the_script()
    load_commands(words[0] if words else "")
    path: tuple[str, ...] = ()
    while words and any(known[: len(path) + 1] == (*path, words[0]) for known in REGISTRY):
        path += (words.pop(0),)
    own_words = words[: words.index("--")] if "--" in words else words
    if path in REGISTRY:
        own_words, _ = split_words(REGISTRY[path].options, own_words)
    wants_help = not {"--help", "-h"}.isdisjoint(own_words)

    if path not in REGISTRY:
        if words and not wants_help:
            parent = " ".join(["ferry", *path])
            raise UserError(f"`{parent} {words[0]}` is not a command", hint=f"see `{parent} --help`")
        print(_overview(path, REGISTRY))
        return 0
    if wants_help:
        print(_help_page(path, REGISTRY[path]))
        return 0

    flags = read_flags(REGISTRY[path].options, words)
    import fire

    # fire reads each value as a Python literal, so the repr of a string reaches the command unchanged.
    literals = [f"--{name}={value!r}" for name, value in flags.items()]
    return int(fire.Fire(fire_tree(), [*path, *literals], name="ferry", serialize=lambda status: None))


def _leave_python_path_to_the_script() -> None:
    """Its packages are built for Python 3.7. Even from last place, one such as `google.rpc` would hide ours."""
    theirs = {
        os.path.abspath(folder) for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder
    }
    if os.path.dirname(os.path.dirname(__file__)) not in theirs:  # or ferry itself is installed that way
        sys.path[:] = [folder for folder in sys.path if folder not in theirs]


def _restart_if_needed() -> None:
    """Two things are settled as a process starts: its allocator, and the encoding of paths.

    TensorFlow and Orbax take paths only as UTF-8. Children inherit both settings.
    """
    settings = allocator.huge_pages() if sys.argv[1:2] and sys.argv[1] in _COMPUTING else {}
    lacks_utf8 = not sys.flags.utf8_mode and sys.getfilesystemencoding() != "utf-8"
    if settings or lacks_utf8:
        os.environ.update(settings | ({"PYTHONUTF8": "1"} if lacks_utf8 else {}))
        utf8 = ["-X", "utf8"] if lacks_utf8 else []
        os.execv(sys.executable, [sys.executable, *utf8, *sys.orig_argv[1:]])


def main(words: Sequence[str] | None = None) -> int:
    if words is None:
        _restart_if_needed()
    # XLA logs a slow compilation as an error, and asks for a bug report. Its real errors are raised too.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # whatever the locale says
    try:
        status = _dispatch(list(sys.argv[1:] if words is None else words))
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # `ferry ... | head`
        streams.discard(sys.stdout)
        return FAILED
    except (UserError, JobFailed) as error:
        return _fail(str(error), BAD_INPUT if isinstance(error, UserError) else FAILED)
    except OSError as error:
        # A full disk under one of ferry's own files has its name, from `files.writing`.
        if error.filename is None and error.errno == errno.ENOSPC:
            streams.discard(sys.stdout)
            error.filename = "standard output"
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), FAILED)
    except KeyboardInterrupt:
        return _fail("interrupted", INTERRUPTED)


def _fail(message: str, status: int) -> int:
    print(f"ferry: {message}", file=streams.Lossy(sys.stderr), flush=True)
    return status


def _overview(prefix: tuple[str, ...], commands: Mapping[tuple[str, ...], Command]) -> str:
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


def _help_page(words: tuple[str, ...], command: Command) -> str:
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

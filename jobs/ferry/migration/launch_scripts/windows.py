"""The commands that a Windows `.bat` or `.cmd` file would run, worked out by reading it, as `shell.py` does."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from ferry.migration.launch_scripts.shell import MAX_EXPANDED, UNKNOWN, Command, Reading, check_text
from ferry_core.errors import UserError

_COMMENT = re.compile(r"[ \t@]*(rem(\s|$)|::)", re.IGNORECASE)
_VARIABLE = re.compile(r"%~dp0|%%~?\w|%%|%~?[a-z]*\d|%\*|%[^%\n]+%|![\w]+!", re.IGNORECASE)
_COMMAND = re.compile(r'(?:"[^"]*"?|\^.|[<>]&|[^&|])+')
_WORD = re.compile(r'(\d?[<>]+&?[ \t]*)?((?:"[^"]*"?|\^.|[^\s<>"])+)')
_SET = re.compile(r'(?:^[\s@(]*|\s\(?)set\s+(/[ap]\s+)?("?)([^=\s]+?)\s*[-+*/]?=(.*)', re.IGNORECASE)
_BRANCH = re.compile(r"[\s@)]*(if|else|for)\b", re.IGNORECASE)


def read(script: str) -> Reading:
    check_text(script)
    return Reading(tuple(_Interpreter().commands(script)), ())


class _Interpreter:
    def __init__(self) -> None:
        self._variables = {"cd": ".", "userprofile": "~"}  # cmd ignores the case of their names
        self._depth = self._expanded = 0
        self._has_jumped = False

    def commands(self, script: str) -> Iterator[Command]:
        for number, line in _logical_lines(script):
            is_sure = not (self._depth or self._has_jumped or _BRANCH.match(line))
            bare = re.sub(r'"[^"]*"|\^.', "", line).strip()
            self._depth = max(self._depth + bare.endswith("(") - bare.startswith(")"), 0)
            for text in _COMMAND.findall(_VARIABLE.sub(lambda found: self._value(found[0]), line)):
                if (found := _SET.search(text)) and (found.start() == 0 or _BRANCH.match(text)):
                    self._set(found, is_sure)
                elif words := _words(text):
                    if words[0].lower() == "exit" and is_sure:
                        return
                    self._run(words)
                    yield Command(number, words, self._variables["cd"])

    def _value(self, spelt: str) -> str:
        value = {"%~dp0": ".\\", "%%": "%"}.get(spelt.lower()) or self._variables.get(spelt[1:-1].lower())
        self._expanded += len(value or "")
        if self._expanded > MAX_EXPANDED:
            raise UserError(f"expands to more than {MAX_EXPANDED:,} characters")
        return UNKNOWN if value is None else value

    def _set(self, found: re.Match[str], is_sure: bool) -> None:
        computes, quote, name, value = found.groups()
        value = value.rpartition('"')[0] if quote else value
        is_known = not computes and (is_sure or self._variables.get(name.lower()) == value)
        self._variables[name.lower()] = value if is_known else UNKNOWN

    def _run(self, words: tuple[str, ...]) -> None:
        lowered = [word.lower() for word in words]
        self._has_jumped |= "goto" in lowered
        if lowered[0] in ("cd", "chdir", "pushd") and words[1:] and UNKNOWN not in words[-1]:
            self._variables["cd"] = os.path.join(self._variables["cd"], words[-1])


def _logical_lines(script: str) -> Iterator[tuple[int, str]]:
    """Without comments, and joined where a caret continues them."""
    first = 0
    parts: list[str] = []
    for number, line in enumerate([*script.split("\n"), ""], 1):
        if parts or not _COMMENT.match(line):
            first = first if parts else number
            parts.append(line.removesuffix("^"))
            if not line.endswith("^"):
                yield first, "".join(parts)
                parts = []


def _words(text: str) -> tuple[str, ...]:
    """Paths get the slashes of this machine."""
    kept = (word for redirection, word in _WORD.findall(text.lstrip(" \t@(")) if not redirection)
    plain = (re.sub(r'"([^"]*)"?|\^(.)', lambda found: found[1] or found[2] or "", word) for word in kept)
    return tuple(word.replace("\\", "/") for word in plain)

"""Cut a shell script into words and operators. Redirections, comments and here-documents are dropped.

`shlex` cannot do this: it forgets which quotes stood around a `$`, and so whether it expands and splits.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ferry_core.errors import UserError

MAX_NESTING = 50

_BLANK = re.compile(r"(?:[ \t]|\\\n)++|#.*")
_HERE_DOCUMENT = re.compile(r"<<-?[ \t]*+\\?(['\"]?)([\w.-]+)\1")
_REDIRECTION = re.compile(r"(?:\d{0,3}(?:<<<|>>|[<>]&|>\||<>|[<>])|&>>?)[ \t]*+")
_OPERATOR = re.compile(r"\n|;;|&&|\|\||[;&|()]")
_PLAIN = {False: re.compile(r"[^\\$`'\"}<>;&|() \t\n]+"), True: re.compile(r"[^\\$`\"}]+")}
_WORD_ENDS = frozenset("<>;&|() \t\n")
_BARE_NAME = re.compile(r"\$([A-Za-z_]\w*|[\d@*#?$!-])", re.ASCII)
_BRACED_NAME = re.compile(r"\$\{([A-Za-z_]\w*+|\d++)(\[@\])?(\}|:?[-=?])", re.ASCII)
_ESCAPING_QUOTE = re.compile(r"\$'((?:[^'\\]|\\.)*+)'", re.DOTALL)


@dataclass(frozen=True)
class Text:
    text: str
    quoted: bool


@dataclass(frozen=True)
class Variable:
    name: str  # empty for whatever only a running shell can compute, such as $(date)
    quoted: bool
    whole_array: bool = False
    operator: str = ""  # of ${NAME:-fallback}
    fallback: Word = ()


Word = tuple[Text | Variable, ...]
Token = Word | str  # a str is an operator; "=(" opens an array


def tokens(script: str, first_line: int) -> Iterator[tuple[int, Token]]:
    """Each token, with the number of its line."""
    return _Scanner(script, first_line).tokens()


class _Scanner:
    def __init__(self, script: str, first_line: int) -> None:
        self._script, self._at, self._line = script, 0, first_line
        self._nesting = 0

    def tokens(self) -> Iterator[tuple[int, Token]]:
        here_documents: list[str] = []
        while self._at < len(self._script):
            line = self._line
            if self._take(_BLANK):
                continue
            if self._next_is("(("):  # arithmetic, which assigns as `let` does
                yield line, (Text("let", False),)
                yield line, (Text(self._balanced("(", ")"), True),)
            elif found := self._take(_HERE_DOCUMENT):
                here_documents.append(found[2])
            elif self._take(_REDIRECTION):
                self._word()
            elif self._next_is("(") and self._script[self._at - 1 : self._at] == "=":
                yield line, "=" + self._advance(1)
            elif found := self._take(_OPERATOR):
                yield line, found[0]
                while found[0] == "\n" and here_documents:
                    self._skip_to_line(here_documents.pop(0))
            else:
                yield line, self._word()

    def _word(self) -> Word:
        parts: list[Text | Variable] = []
        while self._at < len(self._script) and self._script[self._at] not in _WORD_ENDS:
            parts += self._piece(quoted=False)
        return tuple(parts)

    def _until(self, end: str, quoted: bool) -> Word:
        line, parts = self._line, []
        self._nesting += 1
        if self._nesting > MAX_NESTING:
            raise UserError(f"nests quotes and variables more than {MAX_NESTING} deep", line=line)
        while not self._next_is(end):
            if self._at >= len(self._script):
                raise UserError(f"the closing {end} is missing", line=line)
            parts += self._piece(quoted)
        self._nesting -= 1
        self._advance(1)
        return tuple(parts)

    def _piece(self, quoted: bool) -> list[Text | Variable]:
        if found := self._take(_PLAIN[quoted]):
            return [Text(found[0], quoted)]
        if self._next_is("$") and (expansion := self._expansion(quoted)):
            return [expansion]
        first = self._advance(1)
        if first == "\\":
            escaped = self._advance(1)
            kept = "\\" if quoted and escaped not in '$`"\\' else ""
            return [] if escaped in ("", "\n") else [Text(kept + escaped, True)]
        if first == '"':
            return list(self._until('"', quoted=True)) or [Text("", True)]
        if first == "'":
            return [Text(self._through("'"), True)]
        if first == "`":
            self._through("`")
            return [Variable("", quoted)]
        return [Text(first, quoted)]

    def _expansion(self, quoted: bool) -> Text | Variable | None:
        if found := self._take(_BARE_NAME):
            return Variable(found[1], quoted)
        if found := self._take(_BRACED_NAME):
            if found[3] == "}":
                return Variable(found[1], quoted, bool(found[2]))
            return Variable(found[1], quoted, bool(found[2]), found[3], self._until("}", quoted))
        if not quoted and (found := self._take(_ESCAPING_QUOTE)):
            return Variable("", True) if "\\" in found[1] else Text(found[1], True)
        for opening, closing in ("()", "{}", "[]"):
            if self._next_is("$" + opening):
                self._advance(1)
                self._balanced(opening, closing)
                return Variable("", quoted)
        return None

    def _balanced(self, opening: str, closing: str) -> str:
        """Pass over a bracket and all that it holds."""
        start, line, depth = self._at, self._line, 0
        while character := self._advance(1):
            if character == "\\":
                self._advance(1)
            elif character in "'\"":
                self._through(character)
            depth += (character == opening) - (character == closing)
            if not depth:
                return self._script[start : self._at]
        raise UserError(f"the closing {closing} is missing", line=line)

    def _through(self, quote: str) -> str:
        end = self._script.find(quote, self._at)
        if end < 0:
            raise UserError(f"the closing {quote} is missing", line=self._line)
        return self._advance(end + 1 - self._at)[:-1]

    def _skip_to_line(self, marker: str) -> None:
        found = re.compile(rf"^\t*+{re.escape(marker)}$", re.MULTILINE).search(self._script, self._at)
        self._advance((found.end() if found else len(self._script)) - self._at)

    def _next_is(self, text: str) -> bool:
        return self._script.startswith(text, self._at)

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self._script, self._at)
        if found:
            self._advance(len(found[0]))
        return found

    def _advance(self, count: int) -> str:
        passed = self._script[self._at : self._at + count]
        self._at += len(passed)
        self._line += passed.count("\n")
        return passed

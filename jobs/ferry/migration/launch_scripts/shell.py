"""The commands that a shell script would run, worked out by reading it. Nothing is ever executed.

What only a running shell could know becomes UNKNOWN: a command's output, the script's arguments, the
environment, and a variable that a branch or a loop may have changed.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ferry_core.errors import UserError

UNKNOWN = "\0"  # no shell word can hold one
MAX_CHARACTERS = 1 << 20
MAX_EXPANDED = 1 << 22  # in the whole script: thirty lines of x=$x$x would otherwise make gigabytes
MAX_BLOCKS = 100

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\[.*\])?(\+?)=", re.ASCII)
_OPENING, _BRANCHING = ("if", "while", "until", "for", "select", "case", "{"), ("else", "elif")
_CLOSING, _IDLE = ("fi", "done", "esac", "}"), ("then", "do", "!")
_DECLARING = ("export", "local", "declare", "readonly", "typeset")
_COMPUTING = ("for", "select", "read", "let", "getopts", "mapfile", "readarray", "unset")

Value = tuple[str, ...]  # an array, or one string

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
class Command:
    line: int
    words: tuple[str, ...]
    folder: str  # where `cd` has led, from where the script began


@dataclass(frozen=True)
class Reading:
    commands: tuple[Command, ...]
    defaulted: tuple[str, ...]  # variables taken at their ${NAME:-fallback}


def read(script: str) -> Reading:
    check_text(script)
    return read_within(script, 1, {})


def read_within(text: str, line: int, environment: Mapping[str, str]) -> Reading:
    """Shell code that another program runs at its `line`. Parts of it may already be UNKNOWN."""
    shell = _Shell(environment)
    commands = tuple(shell.commands(tokens(text + "\n", line)))
    return Reading(commands, tuple(shell.defaulted))


def check_text(script: str) -> None:
    if len(script) > MAX_CHARACTERS:
        raise UserError(f"is longer than the limit of {MAX_CHARACTERS:,} characters")
    if UNKNOWN in script:
        raise UserError("holds a zero byte, so it is not a script")


@dataclass
class _Block:
    opener: str
    before: dict[str, Value | None]  # of the variables assigned in it


class _Shell:
    def __init__(self, environment: Mapping[str, str]) -> None:
        given = {"HOME": "~", "PWD": ".", **environment}
        self._variables: dict[str, Value] = {name: (value,) for name, value in given.items()}
        self.defaulted: dict[str, None] = {}
        self._blocks: list[_Block] = []
        self._read_by_functions: set[str] = set()
        self._line, self._expanded = 1, 0

    def commands(self, stream: Iterator[tuple[int, Token]]) -> Iterator[Command]:
        words: list[Word] = []
        after = "\n"
        for line, token in stream:
            if not isinstance(token, str):
                self._line = self._line if words else line
                words.append(token)
            elif token == "=(":
                self._assign_array(words.pop() if words else (), stream)
            elif words or token != "\n":  # a line may end in && or |
                command = self._run(words, is_conditional=after in ("&&", "||"))
                if command and command.words[0] == "exit" and not self._blocks and after not in ("&&", "||"):
                    return
                yield from [command] if command else []
                self._operate(token)
                words, after = [], token

    def _operate(self, operator: str) -> None:
        if operator == "(":
            self._open("(")
        elif operator == ";;":
            self._forget_block()
        elif operator == ")" and self._blocks and self._blocks[-1].opener == "(":
            self._close()  # any other `)` ends a `case` pattern

    def _run(self, words: list[Word], is_conditional: bool) -> Command | None:
        words = self._past_keywords(words)
        declares = bool(words) and _literal(words[0]) in _DECLARING
        if words and (declares or all(map(_assigned_name, words))):
            for word in filter(_assigned_name, words):
                self._assign(word, is_conditional)
            return None
        fields = [field for word in words for field in self._fields(word)]
        if not fields:
            return None
        if fields[0] in _COMPUTING:
            named = fields[1:2] if fields[0] in ("for", "select") else fields[1:]
            for name in re.findall(r"[A-Za-z_]\w*", " ".join(named)):
                self._set(name, (UNKNOWN,))
        elif fields[0] in ("cd", "%cd", "pushd") and UNKNOWN not in fields[-1]:
            target = fields[-1] if fields[1:] else "~"
            self._set("PWD", (os.path.join("" if target[:1] == "~" else self._folder(), target),))
        return Command(self._line, tuple(fields), self._folder())

    def _past_keywords(self, words: list[Word]) -> list[Word]:
        if words and _literal(words[0]) == "function":
            words = words[2:]
        for index, keyword in enumerate(map(_literal, words)):
            if keyword in _OPENING:
                self._open(keyword)
            elif keyword in _BRANCHING:
                self._forget_block()
            elif keyword in _CLOSING:
                self._close()
            if keyword in _COMPUTING or keyword not in (*_OPENING, *_BRANCHING, *_CLOSING, *_IDLE):
                return words[index:]
        return []

    def _open(self, opener: str) -> None:
        if len(self._blocks) >= MAX_BLOCKS:
            raise UserError(f"nests blocks more than {MAX_BLOCKS} deep", line=self._line)
        self._blocks.append(_Block(opener, {}))

    def _close(self) -> None:
        self._forget_block()
        del self._blocks[-1:]

    def _forget_block(self) -> None:
        """Past the end of a branch, nobody knows whether it ran."""
        if not self._blocks:
            return
        before, self._blocks[-1].before = self._blocks[-1].before, {}
        for name in before:
            if before[name] != self._variables[name]:
                self._variables[name] = (UNKNOWN,)
                for outer in self._blocks[-2:-1]:
                    outer.before.setdefault(name, before[name])

    def _assign(self, word: Word, is_conditional: bool) -> None:
        found = _assigned_name(word)
        assert found
        name, subscript, appends = found.groups()
        value = self._joined((Text(found.string[found.end() :], True), *word[1:]))
        value = "".join(self._variables.get(name, ())[:1]) + value if appends else value
        is_known = not subscript and (not is_conditional or self._variables.get(name) == (value,))
        self._set(name, (value if is_known else UNKNOWN,))

    def _assign_array(self, target: Word, stream: Iterator[tuple[int, Token]]) -> None:
        items: list[str] = []
        for _, token in stream:
            if token == ")":
                break
            items += [] if isinstance(token, str) else self._fields(token)
        if found := _assigned_name(target):
            self._set(found[1], (*(self._variables.get(found[1], ()) if found[3] else ()), *items))

    def _set(self, name: str, value: Value) -> None:
        in_function = any(block.opener == "{" for block in self._blocks)
        if name in self._read_by_functions and not in_function and self._variables.get(name) != value:
            cause = f"sets {name} below a function that uses it, so its value there cannot be told"
            raise UserError(cause, line=self._line, hint="set it above the function")
        self._spend(value)
        for block in self._blocks[-1:]:
            block.before.setdefault(name, self._variables.get(name))
        self._variables[name] = value

    def _folder(self) -> str:
        return "".join(self._variables["PWD"]).replace(UNKNOWN, ".")

    def _fields(self, word: Word) -> list[str]:
        """The words that one word becomes: what is not quoted splits at blanks, and vanishes if empty."""
        fields: list[list[str]] = [[]]
        for piece in self._pieces(word):
            if piece is None:
                fields.append([])
            elif piece.quoted:
                fields[-1].append(piece.text)
            else:
                first, *others = re.split(r"[ \t\n]+", piece.text)
                fields[-1] += [first] if first else []
                fields += [[other] if other else [] for other in others]
        return ["".join(field) for field in fields if field]

    def _joined(self, word: Word) -> str:
        return "".join(" " if piece is None else piece.text for piece in self._pieces(word))

    def _pieces(self, word: Word) -> Iterator[Text | None]:
        """The word's text, expanded. None lies between the items of an array."""
        for part in word:
            if isinstance(part, Text):
                yield part
            elif self._falls_back(part):
                self.defaulted[part.name] = None
                if part.operator.endswith("="):
                    self._set(part.name, (self._joined(part.fallback),))
                yield from [Text("", part.quoted), *self._pieces(part.fallback)]
            else:
                for index, item in enumerate(self._value(part)):
                    yield from [None, Text(item, part.quoted)][not index :]

    def _falls_back(self, variable: Variable) -> bool:
        value = self._variables.get(variable.name)
        is_unset = value is None or (variable.operator.startswith(":") and not any(value))
        return is_unset and variable.operator.endswith(("-", "="))

    def _value(self, variable: Variable) -> Value:
        if any(block.opener == "{" for block in self._blocks):
            self._read_by_functions.add(variable.name)
        value = self._variables.get(variable.name, (UNKNOWN,))
        self._spend(value)
        return value if variable.whole_array else value[:1] or ("",)

    def _spend(self, value: Value) -> None:
        self._expanded += sum(len(item) + 1 for item in value)
        if self._expanded > MAX_EXPANDED:
            raise UserError(f"expands to more than {MAX_EXPANDED:,} characters", line=self._line)


def _literal(word: Word) -> str:
    """The text of a word without quotes or variables, as a keyword is."""
    return word[0].text if len(word) == 1 and isinstance(word[0], Text) and not word[0].quoted else ""


def _assigned_name(word: Word) -> re.Match[str] | None:
    return _ASSIGNMENT.match(_literal(word[:1]))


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
    """Cuts a script into words and operators. Redirections, comments and here-documents are dropped.

    `shlex` cannot do this: it forgets which quotes stood around a `$`, and so whether it expands and splits.
    """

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

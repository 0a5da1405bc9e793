"""The commands in a notebook or a Python script: its `!` lines and its calls of `finetune`. Nothing is ever executed.

A value is known if it is a literal, or is put together from variables that hold literals.
"""

from __future__ import annotations

import ast
import contextlib
import json
import os
import re
import warnings
from collections.abc import Iterator
from typing import Any

from ferry.migration.launch_scripts import shell
from ferry.migration.launch_scripts.shell import UNKNOWN, Command, Reading
from ferry_core.errors import UserError

FINETUNE = "gpt_2_simple.finetune"  # stands for the program, in the command that a call becomes
# Its parameters after the session, for a call that gives them by position.
_PARAMETERS = ("dataset", "steps", "model_name", "model_dir", "combine", "batch_size", "learning_rate")
_MAGIC = re.compile(r"^([ \t]*)(?:\w+ *= *)?([!%])(?![=%])((?:.*\\\n)*.*)", re.MULTILINE)
_SHELL_CELL = re.compile(r"\s*%%(script +)?(bash|sh|shell)\b")
_INTERPOLATED = re.compile(r"(?<![${])\{([^{}]+)\}|\$(\w+)")
_NOT_PYTHON = (SyntaxError, ValueError, RecursionError, MemoryError)


def cells_of(notebook: str) -> list[str]:
    """The code in an `.ipynb` file."""
    try:
        cells = json.loads(notebook)["cells"]
        return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise UserError("is not a whole Jupyter notebook", hint="save it again as .ipynb") from None


def is_cell(text: str) -> bool:
    """Whether a text file holds what was pasted from a notebook, and not a shell script."""
    return bool(re.search(r"^\s*(![^\s=]|%\w)|\bfinetune\(", text, re.MULTILINE)) and bool(_parse(text))


def read(cells: list[str]) -> Reading:
    """Lines are counted through all the cells."""
    shell.check_text("\n".join(cells))
    kernel = _Kernel()
    for cell in cells:
        kernel.run(cell.replace("\r\n", "\n").removesuffix("\n"))
    return Reading(tuple(kernel.commands), tuple(kernel.defaulted))


def declared_defaults(program: str) -> dict[str, Any]:
    """The literal defaults of the flags that a program declares with argparse or absl."""
    found = {}
    for call in ast.walk(_parse(program) or ast.Pass()):
        if isinstance(call, ast.Call) and call.args:
            given = [each.value for each in call.keywords if each.arg == "default"]
            given += call.args[1:2] if _called(call).startswith("DEFINE_") else []
            if given and re.match("DEFINE_|add_argument$", _called(call)):
                with contextlib.suppress(ValueError, TypeError, AttributeError):
                    names = [ast.literal_eval(each) for each in call.args if each not in given]
                    name = next((each for each in names if each.startswith("--")), names[0])
                    found[name.lstrip("-").replace("-", "_")] = ast.literal_eval(given[0])
    return found


def _parse(cell: str) -> ast.Module | None:
    """A magic line becomes a call of `magic`, which takes up as many lines."""

    def as_call(found: re.Match[str]) -> str:
        return f"{found[1]}magic({found[2]!r}, {found[3]!r}" + "\n" * found[3].count("\n") + ")"

    with warnings.catch_warnings(action="ignore"):  # about the user's escapes
        for text in (cell, _MAGIC.sub(as_call, re.sub(r"\A(\s*)%%", r"\1#", cell))):
            with contextlib.suppress(*_NOT_PYTHON):
                return ast.parse(text)
    return None


def _called(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


class _Kernel:
    def __init__(self) -> None:
        self.commands: list[Command] = []
        self.defaulted: dict[str, None] = {}
        self._variables: dict[str, Any] = {}
        self._environment: dict[str, str] = {}
        self._folder, self._lines, self._expanded = ".", 0, 0

    def run(self, cell: str) -> None:
        if _SHELL_CELL.match(cell):
            self._shell(cell, 1)
        elif tree := _parse(cell):
            with contextlib.suppress(RecursionError):
                self._visit(tree, is_sure=True)
        else:  # its assignments cannot be followed
            self._variables |= dict.fromkeys(re.findall(r"(\w+)\s*=", cell), UNKNOWN)
            for found in _MAGIC.finditer(cell):
                self._magic(found[2], found[3], cell.count("\n", 0, found.start()) + 1)
        self._lines += cell.count("\n") + 1

    def _visit(self, node: ast.AST, is_sure: bool) -> None:
        if isinstance(node, ast.Assign) and all(isinstance(each, ast.Name) for each in node.targets):
            self._visit(node.value, is_sure)
            value = self._value(node.value)
            for name in (each.id for each in node.targets if isinstance(each, ast.Name)):
                # Past a branch, nobody knows which of two values a variable has.
                self._variables[name] = (
                    value if is_sure or self._variables.get(name, value) == value else UNKNOWN
                )
            return
        if isinstance(node, ast.arg) or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)):
            self._variables[node.arg if isinstance(node, ast.arg) else node.id] = UNKNOWN
        if isinstance(node, ast.Call):
            self._call(node)
        branches = isinstance(node, ast.If | ast.For | ast.While | ast.Try | ast.Match | ast.FunctionDef)
        for child in ast.iter_child_nodes(node):
            self._visit(child, is_sure and not branches)

    def _call(self, call: ast.Call) -> None:
        name = _called(call)
        if name == "magic" and len(call.args) == 2:
            self._magic(self._text(call.args[0]), self._text(call.args[1]), call.lineno)
        elif name == "system" and call.args:
            self._shell(self._text(call.args[0]), call.lineno)
        elif name == "chdir" and call.args:
            self._change_folder(self._text(call.args[0]))
        elif name == "finetune":
            words = (FINETUNE, *self._arguments(call))
            self.commands.append(Command(self._lines + call.lineno, words, self._folder))

    def _arguments(self, call: ast.Call) -> Iterator[str]:
        named = [
            *zip(_PARAMETERS, call.args[1:], strict=False),
            *((each.arg, each.value) for each in call.keywords),
        ]
        if len(call.args) > 1 + len(_PARAMETERS) or any(name is None for name, _ in named):
            yield UNKNOWN
        yield from (f"--{name}={self._text(value)}" for name, value in named if name not in (None, "sess"))

    def _magic(self, mark: str, text: str, line: int) -> None:
        def interpolated(found: re.Match[str]) -> str:
            if found[2]:
                return self._spent(str(self._variables.get(found[2], found[0])))
            tree = _parse(found[1].strip())
            first = tree.body[0] if tree and tree.body else None
            return self._text(first.value) if isinstance(first, ast.Expr) else found[0]

        text = _INTERPOLATED.sub(interpolated, text)
        name, _, rest = text.partition(" ")
        if mark == "!":
            self._shell(text, line)
        elif name == "run":
            self._shell(f"python {rest}", line)
        elif name == "cd":
            self._change_folder(rest.strip().strip("'\"").replace("\\ ", " "))
        elif name in ("env", "set_env") and (found := re.fullmatch(r"\s*(\w+)[= ]\s*(.*)", rest)):
            self._environment[found[1]] = found[2]

    def _change_folder(self, target: str) -> None:
        if UNKNOWN not in target:
            self._folder = os.path.join("" if target[:1] == "~" else self._folder, target)

    def _shell(self, text: str, line: int) -> None:
        reading = shell.read_within(text, self._lines + line, {**self._environment, "PWD": self._folder})
        self.commands += reading.commands
        self.defaulted |= dict.fromkeys(reading.defaulted)
        self._spent(" ".join(word for command in reading.commands for word in command.words))

    def _text(self, node: ast.expr) -> str:
        return self._spent(str(self._value(node)))

    def _spent(self, text: str) -> str:
        self._expanded += len(text)
        if self._expanded > shell.MAX_EXPANDED:
            raise UserError(f"expands to more than {shell.MAX_EXPANDED:,} characters")
        return text

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Name(name):
                return self._variables.get(name, UNKNOWN)
            case ast.JoinedStr(parts):
                return "".join(map(self._text, parts))
            case ast.FormattedValue(value, -1, None):
                return self._value(value)
            case ast.BinOp(left, ast.Add(), right):
                terms = [self._value(left), self._value(right)]
                return (
                    self._spent("".join(terms)) if all(isinstance(each, str) for each in terms) else UNKNOWN
                )
            case ast.Call(ast.Attribute(ast.Attribute(_, "path"), "join"), [first, *others]):
                return os.path.join(self._text(first), *map(self._text, others))
        with contextlib.suppress(ValueError, TypeError):
            if isinstance(value := ast.literal_eval(node), str | int | float):
                return value
        return UNKNOWN

"""Flags, declared once as fields of frozen dataclasses. Parsing, checks, help and saved jobs follow.

    @dataclass(frozen=True)
    class Saving:
        max_to_keep: int = option(5, "Checkpoints to keep.", minimum=1)

    @dataclass(frozen=True)
    class Job:
        saving: Saving = group(Saving)

    build(Job, {"max_to_keep": "3"}).saving.max_to_keep == 3

Groups nest in code and are flat on the command line. A rule that spans fields goes in `__post_init__`.
"""

from __future__ import annotations

import dataclasses
import difflib
import math
import os
from typing import Any, Iterator, Mapping, Sequence, TypeVar

from ferry_core.errors import UserError

T = TypeVar("T")

REQUIRED: Any = dataclasses.MISSING
BOOLEANS = {
    "true": True,
    "t": True,
    "yes": True,
    "1": True,
    "false": False,
    "f": False,
    "no": False,
    "0": False,
}
_WANTED = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "str": "text",
    "tuple": "a list",
}


def option(
    default: Any,
    help: str,
    *,
    choices: Sequence[str] = (),
    minimum: float | None = None,
    maximum: float | None = None,
    positional: bool = False,
    rest: bool = False,
    remembered: bool = True,
    displaces: Sequence[str] = (),
) -> Any:
    """Declare a flag of type bool, int, float, str, `X | None` or `tuple[str, ...]`.

    A tuple is written with commas, or by repeating the flag; a positional tuple takes all remaining
    words. The `rest` tuple takes the words after a bare `--`, untouched; if it is also positional, those from
    the first that is no flag. A field named after a keyword of Python ends in `_`, and its flag does not.

    A run that resumes keeps the flags that are `remembered`: all but those that say where it lies, how it began
    and what one command does. A new value also drops the stored flags that it `displaces`.
    """
    limits = {"choices": tuple(choices), "minimum": minimum, "maximum": maximum}
    on_resume = {"remembered": remembered, "displaces": tuple(displaces)}
    return dataclasses.field(
        default=default,
        metadata={"help": help, "positional": positional, "rest": rest, **limits, **on_resume},
    )


def group(cls: type[T]) -> T:
    """Declare a nested dataclass of flags."""
    return dataclasses.field(default_factory=cls, metadata={"group": cls})


@dataclasses.dataclass(frozen=True)
class Flag:
    """One declared flag, as parsers and help see it."""

    name: str
    annotation: str  # kept as text, because Python 3.7 cannot evaluate `int | None`
    default: Any
    owner: type
    help: str
    choices: tuple[str, ...]
    minimum: float | None
    maximum: float | None
    positional: bool
    rest: bool
    remembered: bool
    displaces: tuple[str, ...]

    @property
    def kind(self) -> str:
        return self.annotation.split("[")[0].split(" |")[0]

    def parse(self, given: Any) -> Any:
        """The checked value for `given`, which is either command-line text or a Python value."""
        if (given is None or str(given) == "None") and self.annotation.endswith("| None"):
            return None
        try:
            value = _convert(self.kind, given)
        except (ValueError, KeyError, TypeError):
            raise UserError(f"--{self.name} takes {_WANTED[self.kind]}, not {given!r}") from None
        if self.choices and value not in self.choices:
            raise UserError(f"--{self.name} is one of {', '.join(self.choices)}, not {given!r}")
        if self.minimum is not None and value < self.minimum:
            raise UserError(f"--{self.name} must be at least {self.minimum}, not {value}")
        if self.maximum is not None and value > self.maximum:
            raise UserError(f"--{self.name} must be at most {self.maximum}, not {value}")
        return value


def _convert(kind: str, given: Any) -> Any:
    if kind == "tuple":
        if isinstance(given, str):
            return tuple(part.strip() for part in given.split(",") if part.strip())
        return tuple(map(str, [given] if isinstance(given, os.PathLike) else given))
    if kind == "str":
        if not isinstance(given, (str, os.PathLike)):
            raise TypeError(given)
        return os.fspath(given)
    text = str(given)
    if kind == "bool":
        return BOOLEANS[text.lower()]
    if kind == "int" and text.lstrip("+-").isdigit():
        return int(text)
    number = float(text)
    if not math.isfinite(number) or (kind == "int" and not number.is_integer()):
        raise ValueError(given)
    return int(number) if kind == "int" else number


def declared(cls: Any) -> Iterator[Flag]:
    """Every flag of a dataclass and of its groups, in order."""
    for field in dataclasses.fields(cls):
        if "group" in field.metadata:
            yield from declared(field.metadata["group"])
        elif "help" in field.metadata:
            yield Flag(field.name, str(field.type), field.default, cls, **field.metadata)


def unknown_flag(name: str, known: Sequence[str]) -> UserError:
    near = difflib.get_close_matches(name, known, n=1)
    return UserError(
        f"there is no flag --{name}", hint=f"did you mean --{near[0]}?" if near else "see --help"
    )


def parse(cls: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """The `given` flags, each checked by itself."""
    flags = {flag.name: flag for flag in declared(cls)}
    for name in given:
        if name not in flags:
            raise unknown_flag(name, list(flags))
    return {name: flags[name].parse(value) for name, value in given.items()}


def build(cls: type[T], given: Mapping[str, Any]) -> T:
    """Check flat `given` flags and make the nested dataclass from them."""
    values = parse(cls, given)
    for flag in declared(cls):
        if flag.default is REQUIRED and flag.name not in given:
            raise UserError(f"{flag.name.upper() if flag.positional else '--' + flag.name} is required")
    return _assemble(cls, values)


def split(cls: type[T], given: Mapping[str, Any]) -> tuple[T, dict[str, Any]]:
    """`cls`, built from the flags that it declares, and the other flags as they were given."""
    own = {flag.name for flag in declared(cls)}
    others = {name: value for name, value in given.items() if name not in own}
    return build(cls, {name: value for name, value in given.items() if name in own}), others


def without(cls: type, other: type, title: str) -> Any:
    """For a command that takes the flags of two jobs: a group of those of `cls` whose names `other` lacks."""
    taken = {flag.name for flag in declared(other)}
    fields = [
        (
            flag.name,
            flag.annotation,
            option(None if flag.default is REQUIRED else flag.default, flag.help, choices=flag.choices),
        )
        for flag in declared(cls)
        if flag.name not in taken
    ]
    return dataclasses.make_dataclass(cls.__name__, fields, namespace={"__doc__": title}, frozen=True)


def _assemble(cls: Any, values: Mapping[str, Any]) -> Any:
    fields = {}
    for field in dataclasses.fields(cls):
        if "group" in field.metadata:
            fields[field.name] = _assemble(field.metadata["group"], values)
        elif field.name in values:
            fields[field.name] = values[field.name]
    return cls(**fields)


def flatten(options: Any) -> dict[str, Any]:
    """The inverse of `build`."""
    values: dict[str, Any] = {}
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        values.update(flatten(value) if "group" in field.metadata else {field.name: value})
    return values


def changed(options: Any) -> dict[str, Any]:
    """The flags that differ from their defaults."""
    values = flatten(options)
    return {
        flag.name: values[flag.name] for flag in declared(type(options)) if values[flag.name] != flag.default
    }


def override(options: T, **flags: Any) -> T:
    """A checked copy with some flags replaced, whichever group holds them."""
    return build(type(options), {**flatten(options), **flags})


def to_words(flags: Mapping[str, Any]) -> list[str]:
    """Command-line words that give `flags`. Quote them before they reach a shell."""
    return [
        f"--{name}" if value is True else f"--{name}={','.join(value) if isinstance(value, tuple) else value}"
        for name, value in flags.items()
        if value is not None
    ]

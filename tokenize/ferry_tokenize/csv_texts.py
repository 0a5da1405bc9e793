"""A CSV file's header, and the texts in one of its columns. gpt-2-simple took the first column."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from ferry_core import textfiles
from ferry_core.errors import UserError
from ferry_tokenize.documents import find_field
from ferry_tokenize.options import Mode

_DELIMITERS = "\x1f,;\t|"  # no text has the first, so in a single column a comma needs no quotes
_HEADER_WITHIN_LINES = 8
_PREAMBLE = re.compile(r"sep=.$|```|# \w+:")  # Excel's, Markdown's, an export's


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    names: list[str]

    @classmethod
    def parse(cls, line: int, text: str) -> Header:
        text = text[: csv.field_size_limit()]
        splits = (cls(line, each, next(csv.reader([text], delimiter=each))) for each in _DELIMITERS)
        return max(splits, key=lambda header: len(header.names))

    @property
    def named(self) -> list[str]:
        return [name for name in self.names if name.strip(' "')]

    def has(self, field: str) -> bool:
        return field.strip().lower() in (name.strip().lower() for name in self.names)

    def column(self, field: str, path: str) -> str:
        """`field`, or if the user chose none and there is no such column, the first with a name."""
        is_first = field == Mode.field and not self.has(field)
        return self.named[0] if is_first else find_field(self.named, field, path, self.line)


def find_header(lines: Iterable[tuple[int, str]], is_header: Callable[[Header], bool]) -> Header | None:
    """The first of `lines` that passes the test. No later one is read."""
    return next(filter(is_header, _filled(lines)), None)


def header_of(path: str, mode: Mode) -> Header:
    top = itertools.islice(textfiles.lines(path, mode.encoding), _HEADER_WITHIN_LINES)
    return _header_in(list(top), path, mode)


def read(path: str, mode: Mode, on_read: textfiles.OnRead) -> Iterator[str]:
    lines = textfiles.lines(path, mode.encoding, on_read)
    top = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
    header = _header_in(top, path, mode)
    column, width = header.names.index(header.column(mode.field, path)), len(header.names)
    is_fenced = top[0][1].startswith("```")
    body = (
        f"{line}\n"
        for _, line in itertools.chain(top[header.line :], lines)
        if not is_fenced or line != "```"
    )
    # A last, blank line makes an empty row, unless a quotation has swallowed it.
    rows = csv.reader(
        itertools.chain(body, ["\n"]),
        delimiter=header.delimiter,
        skipinitialspace=header.names[-1].startswith(" "),
    )
    start = last = header.line + 1
    try:
        for cells in rows:
            if any(cell.strip() for cell in cells[width:]):
                cause = f"has {len(cells)} fields, and the header has {width}"
                raise UserError(cause, path, start, f"quote any text that holds {header.delimiter!r}")
            if column < len(cells) and cells[column].strip():
                yield cells[column]
            last, start = start, header.line + rows.line_num + 1
    except csv.Error as error:
        raise UserError(f"is not CSV ({error})", path, start, "check its quotation marks") from None
    if cells:
        raise UserError("is not CSV (a quotation never ends)", path, last, "check its quotation marks")


def _filled(lines: Iterable[tuple[int, str]]) -> Iterator[Header]:
    parsed = (Header.parse(number, text) for number, text in lines if not _PREAMBLE.match(text))
    return (header for header in parsed if header.named)


def _header_in(top: list[tuple[int, str]], path: str, mode: Mode) -> Header:
    """The first line, unless that is a title: one line names the column, or single words follow a gap."""
    if named := find_header(top, lambda header: header.has(mode.field)):
        return named
    if not (filled := list(_filled(top))):
        raise UserError(f"has no header in its first {_HEADER_WITHIN_LINES} lines", path)
    first, *others = filled
    is_title = others and others[0].line > first.line + 1 and _are_words(others[0]) and not _are_words(first)
    return others[0] if is_title else first


def _are_words(header: Header) -> bool:
    return all(re.fullmatch(r"\w+", name.strip()) for name in header.named)

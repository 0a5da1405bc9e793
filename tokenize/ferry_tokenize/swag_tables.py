"""The rows of a CSV, JSONL or Parquet file, under field names that ignore case, spaces and hyphens."""

from __future__ import annotations

import contextlib
import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ferry_core import textfiles
from ferry_core.errors import UserError
from ferry_tokenize import csv_texts, documents

Row = dict[str, Any]

HEADER_WITHIN_LINES = 50
_ENDING_COLUMNS = {"ending0", "goldending"}


def read_rows(path: Path, encoding: str | None) -> Iterator[tuple[int, Row]]:
    """Each row, with the line on which it starts. The content decides the format, not the name."""
    if is_parquet(path):
        return _parquet_rows(path)
    filled = (line.strip("\ufeff \t") for _, line in textfiles.lines(path, encoding))
    first = next((line for line in filled if line), None)
    if first is None:
        raise UserError("is empty", path)
    if re.match(r"\[\s*(\{|$)", first):
        raise UserError("is one JSON list", path, hint="write one object on each line (JSONL)")
    if first.startswith("{"):
        return _json_rows(path, encoding)
    return _csv_rows(path, encoding)


def is_parquet(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"PAR1"
    return False


def _parquet_rows(path: Path) -> Iterator[tuple[int, Row]]:
    """A row's number stands for its line. pandas saves an empty text as null."""
    with documents.parquet_file(path) as table:
        texts = {column.name for column in table.schema_arrow if str(column.type).endswith("string")}
        batches = table.iter_batches(documents.PARQUET_ROWS_AT_ONCE, use_threads=False)
        for number, fields in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            values = ("" if value is None and name in texts else value for name, value in fields.items())
            yield number, dict(zip(_names(list(fields)), values, strict=True))


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _json_rows(path: Path, encoding: str | None) -> Iterator[tuple[int, Row]]:
    for number, fields in textfiles.json_lines(path, encoding):
        yield number, {_plain(name): value for name, value in fields.items()}


def _csv_rows(path: Path, encoding: str | None) -> Iterator[tuple[int, Row]]:
    lines = textfiles.lines(path, encoding)
    header_line, delimiter, header = _header(path, lines)
    reader = csv.reader(
        (line + "\n" for _, line in lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    width = 0
    while True:
        number = header_line + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise UserError(f"is not CSV ({error})", path, number, hint="check its quotation marks") from None
        cells = [cell.strip() for cell in cells]
        if not any(cells) or _names(cells) == header:  # files joined by `cat` repeat their header
            continue
        # Some programs end every row with a delimiter, or only the header. The first row sets the habit.
        width = width or (
            len(cells) if not any([*cells[len(header) :], *header[len(cells) :]]) else len(header)
        )
        if len(cells) not in (width, len(header)) or any(cells[len(header) :]):
            cause = f"has {len(cells)} fields, and the header has {len(header)}"
            raise UserError(cause, path, number, hint=f"quote any text that holds {delimiter!r}")
        yield number, dict(zip(header, cells, strict=False))


def _names(cells: list[str]) -> list[str]:
    """Column names. SWAG's row numbers have none, and pandas saves that as `Unnamed: 0`."""
    names = [_plain(cell) for cell in cells]
    if names and names[0] in ("", "unnamed0"):
        names[0] = "rownumber"
    return names


def _header(path: Path, lines: Iterator[tuple[int, str]]) -> tuple[int, str, list[str]]:
    """Take lines up to the header. Returns its line, its delimiter and its names."""
    top = itertools.islice(lines, HEADER_WITHIN_LINES)
    header = csv_texts.find_header(top, lambda each: not _ENDING_COLUMNS.isdisjoint(_names(each.names)))
    if header is None:
        raise UserError(
            f"is not JSONL, and none of its first {HEADER_WITHIN_LINES} lines is a SWAG header",
            path,
            hint="a CSV file needs the columns sent1, sent2 and ending0 to ending3 (or gold-ending)",
        )
    names = _names(header.names)
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"has two columns named {repeated[0]}", path, header.line, hint="remove one")
    return header.line, header.delimiter, names

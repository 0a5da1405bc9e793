"""The documents of a JSONL or Parquet file. One that is null or empty is left out."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

from ferry_core import files, textfiles
from ferry_core.errors import UserError
from ferry_tokenize.options import Mode

PARQUET_ROWS_AT_ONCE = 256
_PARQUET_BUFFER_BYTES = 1 << 20  # without a buffer, a row group's whole column is read at once


def from_jsonl(path: str, mode: Mode, on_read: textfiles.OnRead) -> Iterator[str]:
    for number, record in textfiles.json_lines(path, mode.encoding, on_read):
        field = mode.field if mode.field in record else find_field(record, mode.field, path, number)
        text = record[field]
        if not isinstance(text, str | None):
            raise UserError(f"{field!r} holds {str(text)[:40]}, which is not a string", path, number)
        if text:
            yield text


def from_parquet(path: str, mode: Mode, on_read: textfiles.OnRead) -> Iterator[str]:
    with parquet_file(path) as table:
        field = find_field(table.schema_arrow.names, mode.field, path, None)
        size, rows, reported = os.path.getsize(path), 0, 0
        for batch in table.iter_batches(PARQUET_ROWS_AT_ONCE, columns=[field], use_threads=False):
            for value in batch.column(0).to_pylist():
                rows += 1
                if text := _cell_text(value, f"{field!r} in row {rows}", path, mode):
                    yield text
            done = size * rows // table.metadata.num_rows
            on_read(done - reported)
            reported = done


@contextlib.contextmanager
def parquet_file(path: textfiles.AnyPath) -> Iterator[Any]:
    """Damage found while it is open becomes a UserError."""
    import pyarrow
    from pyarrow import parquet

    files.check_not_a_pointer(path)
    try:
        # Given a name, pyarrow would also accept a cloud URL, and fail on a name that is not UTF-8.
        with open(path, "rb") as file:
            yield parquet.ParquetFile(file, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"cannot be read as Parquet: {str(error).partition(chr(10))[0]}", path) from None


def _cell_text(value: object, place: str, path: str, mode: Mode) -> str | None:
    if isinstance(value, str | None):
        return value
    if not isinstance(value, bytes):
        raise UserError(f"{place} holds {str(value)[:40]}, which is not a string", path)
    try:
        return value.decode(mode.encoding or "utf-8")
    except UnicodeDecodeError as error:
        cause = f"{place} is not {error.encoding.upper()} at offset {error.start}"
        raise UserError(cause, path, hint="name its encoding, such as --encoding=latin-1") from None


def find_field(names: Iterable[str], wanted: str, path: textfiles.AnyPath, line: int | None) -> str:
    """The name that is `wanted`, or the only one that differs from it in case or spaces alone."""
    names = list(names)
    alike = [name for name in names if name.strip().lower() == wanted.strip().lower()]
    if wanted in names or len(alike) == 1:
        return wanted if wanted in names else alike[0]
    found = ", ".join(repr(name[:40]) for name in names[:10]) or "none"
    hint = "name the right one with `ferry tokenize --field=NAME`"
    raise UserError(f"has no field {wanted!r} (it has {found})", path, line, hint)

"""The one reader of users' text, as people really save it.

gzip, bzip2 and xz are known by their first bytes, not by a name. A byte-order mark is dropped and decides the
encoding; without one the text is in `encoding`, or UTF-8, whatever the locale. CRLF and CR become LF. `-` is
standard input.
"""

from __future__ import annotations

import bz2
import codecs
import contextlib
import gzip
import io
import json
import lzma
import os
import re
import sys
import zlib
from typing import IO, Any, Callable, Iterator, Union

from ferry_core import files
from ferry_core.errors import UserError

AnyPath = Union[str, "os.PathLike[str]"]
OnRead = Callable[[int], None]

STDIN = "-"
MAX_FILE_CHARACTERS = 64 << 20  # for a file that is read whole
MAX_LINE_CHARACTERS = 64 << 20
BLOCK_BYTES = 1 << 18  # small enough to stay in the processor's cache
_HEAD_BYTES = 512

_MAGIC_BYTES = 10
_COMPRESSIONS: dict[str, tuple[bytes, Callable[[Any], Any]]] = {
    "gzip": (rb"\x1f\x8b", gzip.open),
    "bzip2": (rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", bz2.open),  # a text may well begin with BZh
    "xz": (rb"\xfd7zXZ\x00", lzma.open),
}


def suffix(path: AnyPath) -> str:
    """In lower case, and before that of any compression: `.jsonl` for `a.JSONL.xz`."""
    return os.path.splitext(re.sub(r"\.(gz|bz2|xz)$", "", os.fspath(path).lower()))[1]


def read_text(path: AnyPath, encoding: str | None = None) -> str:
    """All of a small file."""
    return _whole(path, blocks(path, encoding))


def read_json(path: AnyPath) -> dict[str, Any]:
    """The object that a small JSON file holds."""
    pieces = (text for text, _ in _decoded(path, None, None, offer_flag=False))
    return _parse_object(_whole(path, pieces), path, None)


def lines(
    path: AnyPath, encoding: str | None = None, on_read: OnRead | None = None
) -> Iterator[tuple[int, str]]:
    """Each line with its number, from 1, and without its newline. Only LF ends a line."""
    number, length = 0, 0
    unfinished: list[str] = []
    for block in blocks(path, encoding, on_read):
        first, *others = block.split("\n")
        unfinished.append(first)
        length += len(first)
        if length > MAX_LINE_CHARACTERS:
            raise UserError(
                f"is longer than the limit of {MAX_LINE_CHARACTERS:,} characters", path, number + 1
            )
        if others:
            last = others.pop()
            yield from enumerate(["".join(unfinished), *others], number + 1)
            number += 1 + len(others)
            unfinished, length = [last], len(last)
    if length:
        yield number + 1, "".join(unfinished)


def json_lines(
    path: AnyPath, encoding: str | None = None, on_read: OnRead | None = None
) -> Iterator[tuple[int, dict[str, Any]]]:
    """The object on each line that is not blank, with the line's number."""
    for number, line in lines(path, encoding, on_read):
        line = line.lstrip("\ufeff")  # files joined by `cat` keep their marks
        if line.strip():
            yield number, _parse_object(line, path, number)


def blocks(path: AnyPath, encoding: str | None = None, on_read: OnRead | None = None) -> Iterator[str]:
    """The text in pieces of bounded size, cut anywhere. `on_read` hears how many stored bytes each took."""
    return (text for text, _ in _decoded(path, encoding, on_read, offer_flag=True))


def utf8_blocks(path: AnyPath, encoding: str | None = None, on_read: OnRead | None = None) -> Iterator[bytes]:
    """The same pieces as valid UTF-8. Where a file needs no change they are its own bytes, which is faster."""
    return (stored or to_utf8(text) for text, stored in _decoded(path, encoding, on_read, offer_flag=True))


def to_utf8(text: str) -> bytes:
    """A lone surrogate has no UTF-8 form, and counts as U+FFFD."""
    try:
        return text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()


def check_encoding(encoding: str | None) -> None:
    try:
        "a".encode(encoding or "utf-8")
    except (LookupError, UnicodeError):
        raise UserError(f"{encoding!r} is not a text encoding", hint="try utf-8, latin-1 or cp1252") from None


def _decoded(
    path: AnyPath, encoding: str | None, on_read: OnRead | None, offer_flag: bool
) -> Iterator[tuple[str, bytes | None]]:
    """Each piece of text, and its UTF-8 if the file holds it so."""
    check_encoding(encoding)
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    with _opened(path, on_read) as stream:
        data = stream.read(max(BLOCK_BYTES, _HEAD_BYTES))
        files.check_not_a_pointer(path, data)
        encoding, offset = _choose_encoding(path, data[:_HEAD_BYTES], encoding), 0
        decoder = codecs.getincrementaldecoder(encoding)()
        is_utf8 = codecs.lookup(encoding).name == "utf-8"
        while True:
            offset += len(data)
            undecoded = decoder.getstate()[0] + data  # a character may have begun in the last block
            try:
                text = decoder.decode(data, final=not data)
            except UnicodeError as error:
                raise _undecodable(path, encoding, error, offset, offer_flag) from None
            stored = undecoded[: len(undecoded) - len(decoder.getstate()[0])] if is_utf8 else None
            if b"\r" in data or not is_utf8 or newlines.getstate()[1]:  # looking is faster than translating
                text, stored = newlines.decode(text, final=not data), None
            if text:
                yield text, stored
            if not data:
                return
            data = stream.read(BLOCK_BYTES)


def _choose_encoding(path: AnyPath, head: bytes, named: str | None) -> str:
    """The encoding of a file that starts with `head`."""
    marked = json.detect_encoding(head)
    if marked in ("utf-8-sig", "utf-16", "utf-32"):  # the codecs that read a byte-order mark
        return marked
    # UTF-16 without its mark can be valid UTF-8, and would be misread in silence.
    if named is None and b"\0" in head:
        raise UserError(
            f"holds a zero byte at offset {head.index(0)}, so it is binary, or UTF-16 without its mark",
            path,
            hint="give plain or compressed text in UTF-8, or name its encoding, such as --encoding=utf-16-le",
        )
    return named or "utf-8"


def _undecodable(path: AnyPath, encoding: str, error: UnicodeError, end: int, offer_flag: bool) -> UserError:
    """`end` is the offset just past the bytes that the decoder was given."""
    if not isinstance(error, UnicodeDecodeError):
        return UserError(f"is not {encoding}: {error}", path)
    data, name = error.object, encoding.upper().replace("-SIG", "")
    cause = f"is not {name}: byte 0x{data[error.start]:02X} at offset {end - len(data) + error.start}"
    flag = ", or name its encoding, such as --encoding=latin-1 (cp1252 if it came from Windows)"
    return UserError(cause, path, hint="save it as UTF-8" + (flag if offer_flag else ""))


class _Stored(io.RawIOBase):
    """A file or pipe whose first bytes can be looked at, and which tells how much has been read."""

    def __init__(self, stream: IO[bytes], on_read: OnRead | None) -> None:
        self._stream = stream
        self._on_read = on_read
        self.head = stream.read(_MAGIC_BYTES)

    def read(self, size: int = -1) -> bytes:
        head, self.head = self.head[:size], self.head[size:]
        data = head + self._stream.read(size - len(head))
        if self._on_read:
            self._on_read(len(data))
        return data


@contextlib.contextmanager
def _opened(path: AnyPath, on_read: OnRead | None) -> Iterator[Any]:
    compression = None
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if path == STDIN else open(path, "rb") as file:
            stored = _Stored(file, on_read)
            compression = next(
                (name for name, (magic, _) in _COMPRESSIONS.items() if re.match(magic, stored.head)), None
            )
            yield _COMPRESSIONS[compression][1](stored) if compression else stored
    except FileNotFoundError:
        raise UserError("there is no such file", path) from None
    except IsADirectoryError:
        raise UserError("is a folder, not a file", path) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None)
        raise UserError(
            f"cannot be read: {reason}" if reason else f"is damaged {compression}: {error}", path
        ) from None


def _whole(path: AnyPath, pieces: Iterator[str]) -> str:
    kept, length = [], 0
    for piece in pieces:
        length += len(piece)
        if length > MAX_FILE_CHARACTERS:
            raise UserError(f"is longer than the limit of {MAX_FILE_CHARACTERS:,} characters", path)
        kept.append(piece)
    return "".join(kept)


def _parse_object(text: str, path: AnyPath, line: int | None) -> dict[str, Any]:
    try:
        value = json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        cause = f"is not JSON: {error.msg} (column {error.colno})" if text.strip() else "is empty"
        raise UserError(cause, path, line or error.lineno) from None
    except (RecursionError, ValueError):
        raise UserError("is JSON nested too deeply, or holds an absurdly long number", path, line) from None
    if not isinstance(value, dict):
        kind = "a list" if isinstance(value, list) else "a single value"
        raise UserError(f"holds {kind}, not a JSON object such as {{...}}", path, line)
    return value

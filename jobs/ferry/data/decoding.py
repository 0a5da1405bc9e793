"""`ferry decode`: token files, or ids written in decimal, back to the bytes that they stand for."""

from __future__ import annotations

import contextlib
import re
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ferry.data import encoders
from ferry_core import events, files, textfiles, tokens
from ferry_core.errors import UserError
from ferry_tokenize import reading, sources, token_reader
from ferry_tokenize.options import DecodeJob, Mode
from ferry_tokenize.sources import Kind, Source
from ferry_tokenize.stream import End

_BETWEEN_IDS = re.compile(r"[\s,;\[\]]+")
_ID = re.compile(r"-?[0-9]{1,18}")


def decode(job: DecodeJob, emit: events.Emit = events.ignore) -> None:
    """Write the text of every chunk, with nothing between them and no byte changed."""
    output = None if job.output == textfiles.STDIN else Path(job.output).expanduser()
    if output and (output.is_dir() or output.suffix.lower() in tokens.SUFFIXES):
        hint = "give a text file's name; quote a glob of inputs"
        raise UserError("is the output, so it cannot be a folder or a token file", output, hint=hint)
    found = sources.find([job.source], Mode(format="text"), outputs=[output] if output else [])
    if output:
        models = (Path("models", job.model_name), Path(job.model_name).expanduser())
        files.check_not_an_input(
            output, [folder / name for folder in models for name in ("encoder.json", "vocab.bpe")]
        )
    bpe = encoders.load(job.model_name, emit)
    with sources.rereadable(found) as found, _writing(output) as file:
        on_read = reading.progress("decoding", found, emit if output else events.ignore)
        for source in found:
            file.writelines(map(bpe.decode_bytes, _read_ids(source, bpe.size, on_read)))


@contextlib.contextmanager
def _writing(output: Path | None) -> Iterator[IO[bytes]]:
    if output is None:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    elif output.exists() and not output.is_file():  # a device or a pipe must not be replaced
        with files.writing(output), open(output, "wb") as file:
            yield file
    else:
        with files.replacing(output, durable=False) as scratch, open(scratch, "wb") as file:
            yield file


def _read_ids(source: Source, n_vocab: int, on_read: textfiles.OnRead) -> Iterator[list[int]]:
    if source.kind == Kind.TOKENS or zipfile.is_zipfile(source.path):
        blocks = token_reader.read(source.path, n_vocab, on_read)
        yield from (block.tolist() for block in blocks if not isinstance(block, End))
        return
    unfinished = ""
    for block in textfiles.blocks(source.path, on_read=on_read):
        *words, unfinished = _BETWEEN_IDS.split(unfinished + block)
        _parse([unfinished.removeprefix("-")], source.path, n_vocab)  # or it could grow without end
        yield _parse(words, source.path, n_vocab)
    yield _parse([unfinished], source.path, n_vocab)


def _parse(words: list[str], path: str, n_vocab: int) -> list[int]:
    ids = []
    for word in filter(None, words):
        if not _ID.fullmatch(word):
            raise UserError(f"holds {word[:20]!r}, which is not an id", path, hint="give a token file")
        ids.append(int(word))
        token_reader.check_id(path, ids[-1], n_vocab)
    return ids

"""A dataset's files as one stream, in the chunks that the original loader made of them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

from ferry_core import events, textfiles
from ferry_tokenize import csv_texts, cuts, documents, token_reader
from ferry_tokenize.options import Mode
from ferry_tokenize.sources import Kind, Source, total_size
from ferry_tokenize.stream import End, Item
from ferry_tokenize.vocabulary import END_OF_TEXT


def progress(label: str, sources: Sequence[Source], emit: events.Emit) -> textfiles.OnRead:
    """A listener that turns bytes read into progress events."""
    total, done = total_size(sources), 0

    def on_read(size: int) -> None:
        nonlocal done
        if size:
            done += size
            emit(events.Progress(label, done, total, "bytes"))

    return on_read


def runs(sources: Sequence[Source], mode: Mode) -> list[list[Source]]:
    """The sources in runs of one kind, such that no chunk spans two runs.

    The original loader kept short texts waiting for the file that filled their chunk, while any token file
    between them went ahead.
    """
    if any(source.kind != Kind.TEXT for source in sources):
        sources = list(_in_chunk_order(sources, mode))
    return [list(run) for _, run in itertools.groupby(sources, lambda source: source.kind)]


def read(run: Sequence[Source], mode: Mode, n_vocab: int, on_read: textfiles.OnRead) -> Iterator[Item]:
    """The stream of one run. `n_vocab` bounds the ids of token files."""
    if run[0].kind == Kind.TOKENS:
        for source in run:
            yield from token_reader.read(source.path, n_vocab, on_read, mode.field)
    elif run[0].kind == Kind.TEXT:
        remaining = iter(run)
        for first in remaining:
            yield from cuts.passages(_text_chunk(itertools.chain([first], remaining), mode, on_read))
            yield End.CHUNK
    elif run[0].kind == Kind.CSV:
        yield from cuts.passages(_marked_rows(run, mode, on_read))
        yield End.CHUNK
    else:
        yield from _joined_documents(run, mode, on_read)
        yield End.CHUNK


def _text_chunk(
    sources: Iterable[Source], mode: Mode, on_read: textfiles.OnRead
) -> Iterator[tuple[str, bytes]]:
    """Take files until there are `combine` characters. Each that leaves the chunk short gets a separator."""
    characters = 0
    for source in sources:
        for block in textfiles.utf8_blocks(source.path, mode.encoding, on_read):
            if characters < mode.combine:
                characters += len(block.decode())
            yield source.path, block
        if source.alone or characters >= mode.combine:
            return
        characters += len(END_OF_TEXT)
        yield source.path, END_OF_TEXT.encode()


def _in_chunk_order(sources: Sequence[Source], mode: Mode) -> Iterator[Source]:
    waiting: list[Source] = []
    characters = 0
    for source in sources:
        if source.kind != Kind.TEXT:
            yield source
            continue
        waiting.append(source)
        characters += _count_up_to(source, mode.combine - characters, mode)
        if characters >= mode.combine:
            yield from waiting
            waiting, characters = [], 0
        else:
            characters += len(END_OF_TEXT)
    yield from waiting


def _count_up_to(source: Source, enough: int, mode: Mode) -> int:
    characters = 0
    for block in textfiles.blocks(source.path, mode.encoding):
        characters += len(block)
        if characters >= enough:
            break
    return characters


def _marked_rows(run: Sequence[Source], mode: Mode, on_read: textfiles.OnRead) -> Iterator[tuple[str, bytes]]:
    """gpt-2-simple's markers are ordinary text, and all rows are encoded as one text."""
    for source in run:
        for text in csv_texts.read(source.path, mode, on_read):
            yield source.path, textfiles.to_utf8(f"<|startoftext|>{text}{END_OF_TEXT}\n")


def _joined_documents(run: Sequence[Source], mode: Mode, on_read: textfiles.OnRead) -> Iterator[Item]:
    reader = documents.from_jsonl if run[0].kind == Kind.JSONL else documents.from_parquet
    size = textfiles.BLOCK_BYTES
    texts = ((source.path, text) for source in run for text in reader(source.path, mode, on_read))
    for number, (path, text) in enumerate(texts):
        if number:
            yield End.DOCUMENT
        if len(text) <= size:
            yield textfiles.to_utf8(text)
        else:
            yield from cuts.passages(
                (path, textfiles.to_utf8(text[at : at + size])) for at in range(0, len(text), size)
            )

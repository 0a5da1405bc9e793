"""Encode a stream's passages on worker threads, in order, while the caller reads and writes."""

from __future__ import annotations

import collections
import io
import itertools
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from ferry_core import events
from ferry_tokenize.bpe import Bpe
from ferry_tokenize.engine import Engine
from ferry_tokenize.options import Mode
from ferry_tokenize.stream import Encoded, End, Item
from ferry_tokenize.vocabulary import END_OF_TEXT

WORKERS = 2  # as many as one thread can read and write for; each more would cost a cache of words
BATCH_LENGTH = 1 << 19
_ITEM_OVERHEAD = 64  # so that a batch of tiny items stays small too


def encode(items: Iterable[Item], bpe: Bpe, mode: Mode, emit: events.Emit) -> Generator[Encoded, None, None]:
    """The stream with ids in place of its passages and its ends of documents."""
    engine = Engine(bpe)
    warned = False
    for batch in _encoded_batches(_noting_ends(items, bpe, mode, emit), engine, mode):
        if engine.failure and not warned:
            emit(events.Note(f"gigatoken failed ({engine.failure}); using the slow encoder", warning=True))
            warned = True
        engine.bound_memory()
        yield from batch


def _noting_ends(items: Iterable[Item], bpe: Bpe, mode: Mode, emit: events.Emit) -> Iterator[Item]:
    items = iter(items)
    for item in items:
        yield item
        if item is End.DOCUMENT or mode.endoftext == "token":
            bpe.note_end_of_text(emit)
            yield from items


def _encoded_batches(items: Iterable[Item], engine: Engine, mode: Mode) -> Iterator[list[Encoded]]:
    pending: collections.deque[Future[list[Encoded]]] = collections.deque()
    pool = ThreadPoolExecutor(WORKERS, "encode")
    try:
        for batch in _batches(items):
            pending.append(pool.submit(_encode_batch, batch, engine, mode))
            if len(pending) > 2 * WORKERS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _batches(items: Iterable[Item]) -> Iterator[list[Item]]:
    batch: list[Item] = []
    length = 0
    for item in items:
        batch.append(item)
        length += _ITEM_OVERHEAD + (0 if isinstance(item, End) else len(item))
        if length >= BATCH_LENGTH:
            yield batch
            batch, length = [], 0
    yield batch


def _encode_batch(batch: list[Item], engine: Engine, mode: Mode) -> list[Encoded]:
    end_of_text = np.array([engine.bpe.end_of_text], np.uint32)
    parts: list[Encoded] = []
    for item in batch:
        if isinstance(item, bytes):
            parts += (
                engine.encode(p) if isinstance(p, bytes) else end_of_text for p in _separate(item, mode)
            )
        else:
            parts.append(end_of_text if item is End.DOCUMENT else item)

    joined: list[Encoded] = []
    for are_ends, group in itertools.groupby(parts, lambda part: isinstance(part, End)):
        alike: list[Any] = list(group)
        joined += alike if are_ends else [np.concatenate(alike, dtype=np.uint16, casting="unsafe")]
    return joined


def _separate(passage: bytes, mode: Mode) -> Iterator[bytes | End]:
    """The parts of a passage that the mode encodes one by one."""
    texts = passage.split(END_OF_TEXT.encode()) if mode.endoftext == "token" else [passage]
    for number, text in enumerate(texts):
        if number:
            yield End.DOCUMENT
        yield from io.BytesIO(text) if mode.by_line else [text]

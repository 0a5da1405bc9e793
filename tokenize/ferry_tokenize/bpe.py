"""GPT-2's byte-pair encoding in plain Python: the reference for the fast engine, and its fallback."""

from __future__ import annotations

import functools
import heapq
import itertools
from collections.abc import Iterable
from pathlib import Path

import regex

from ferry_core import events
from ferry_core.errors import UserError
from ferry_core.textfiles import to_utf8
from ferry_core.tokens import END_TOKENS
from ferry_tokenize.vocabulary import BYTE_SYMBOLS, END_OF_TEXT, Vocabulary

# Merges never cross from one of these words to the next.
WORD = regex.compile(r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+")

_REMEMBERED_WORDS = 1 << 16
_LONGEST_REMEMBERED = 64
_BYTE_OF = {symbol: bytes([byte]) for byte, symbol in enumerate(BYTE_SYMBOLS)}


class Bpe:
    """`<|endoftext|>` in text is ordinary text here, as it is to OpenAI's encoder."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.size = len(vocabulary.ids)
        ends = (*END_TOKENS, BYTE_SYMBOLS[ord("\n")], BYTE_SYMBOLS[ord(" ")])
        self.end_of_text = next(vocabulary.ids[token] for token in ends if token in vocabulary.ids)
        self.absent_bytes = bytes(
            byte for byte, symbol in enumerate(BYTE_SYMBOLS) if symbol not in vocabulary.ids
        )
        self._merge_remembering = functools.lru_cache(_REMEMBERED_WORDS)(self._merge)

    @classmethod
    def load(cls, folder: str | Path) -> Bpe:
        """From `encoder.json` and `vocab.bpe`, or the Hub's `vocab.json` and `merges.txt`."""
        return cls(Vocabulary.load(Path(folder)))

    def note_end_of_text(self, emit: events.Emit) -> None:
        """For whoever is about to use `end_of_text`."""
        if END_OF_TEXT not in self.vocabulary.ids:
            stand_in = f"{self.decode([self.end_of_text])!r}, id {self.end_of_text}"
            emit(events.Note(f"the vocabulary has no {END_OF_TEXT}, so {stand_in}, stands for it"))

    def check_encodable(self, utf8: bytes) -> None:
        """The tokenizers library would drop such a character without a word."""
        if self.absent_bytes and len(utf8.translate(None, self.absent_bytes)) < len(utf8):
            odd = next(char for char in utf8.decode() if not set(char.encode()).isdisjoint(self.absent_bytes))
            raise UserError(
                f"the text holds {odd!r}, which the vocabulary has no tokens for", hint="take it out"
            )

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        self.check_encodable(utf8 := to_utf8(text))
        for word in WORD.findall(utf8.decode()):
            ids += self._merge_remembering(word) if len(word) <= _LONGEST_REMEMBERED else self._merge(word)
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """Bytes that are no whole character become U+FFFD. To stream, decode `decode_bytes` incrementally."""
        return self.decode_bytes(ids).decode(errors="replace")

    def decode_bytes(self, ids: Iterable[int]) -> bytes:
        try:
            return b"".join(map(self._bytes.__getitem__, map(int, ids)))
        except KeyError as error:
            raise UserError(f"id {error.args[0]} is outside the vocabulary of {self.size:,} tokens") from None

    @functools.cached_property
    def _bytes(self) -> dict[int, bytes]:
        return {
            token_id: b"".join(_BYTE_OF.get(symbol) or to_utf8(symbol) for symbol in token)
            for token, token_id in self.vocabulary.ids.items()
        }

    @functools.cached_property
    def _ranks(self) -> dict[str, int]:
        return dict(zip(self.vocabulary.merges, itertools.count()))

    def _merge(self, word: str) -> list[int]:
        """Join the best-ranked neighbours until none can be. A heap keeps a word of a million bytes quick."""
        ranks = self._ranks
        # A token that joins its left neighbour becomes "".
        tokens = [BYTE_SYMBOLS[byte] for byte in word.encode()]
        before = list(range(-1, len(tokens) - 1))
        candidates: list[tuple[int, int]] = []

        def rank_at(left: int) -> int | None:
            right = left + len(tokens[left])
            return ranks.get(f"{tokens[left]} {tokens[right]}") if right < len(tokens) else None

        def consider(left: int) -> None:
            if left >= 0 and (rank := rank_at(left)) is not None:
                heapq.heappush(candidates, (rank, left))

        for left in range(len(tokens) - 1):
            consider(left)
        while candidates:
            rank, left = heapq.heappop(candidates)
            if rank != rank_at(left):  # an earlier merge took one of the pair
                continue
            right = left + len(tokens[left])
            tokens[left], tokens[right] = tokens[left] + tokens[right], ""
            if (after := left + len(tokens[left])) < len(tokens):
                before[after] = left
            consider(before[left])
            consider(left)
        return [self.vocabulary.ids[token] for token in tokens if token]

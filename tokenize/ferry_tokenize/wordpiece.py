"""BERT's tokenizer, in the form that the SWAG tutorial used.

It differs from Google's later one in three ways: CJK characters are not split apart, every character of
Unicode category C is dropped, and five WikiHow markers become symbols.
"""

from __future__ import annotations

import functools
import itertools
import re
import string
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from ferry_core.errors import UserError

UNKNOWN, START, SEPARATOR = "[UNK]", "[CLS]", "[SEP]"
MARKERS = {"<header>": "§", "<title>": "‡", "<step>": "•", "<substeps>": "→", "<unk>": "★"}
MAX_WORD_CHARACTERS = 100  # a longer word is unknown
_CACHED_WORDS = 1 << 17

# Form feeds and the other control characters that Python calls spaces are dropped, so they end no word.
_WORD = re.compile(r"[\S\x0b\x0c\x1c-\x1f\x85]+")


class WordPiece:
    def __init__(self, pieces: Sequence[str], lower_case: bool | None = True) -> None:
        """With None for `lower_case`, the vocabulary decides."""
        self.pieces = tuple(pieces)
        self._ids = {piece: number for number, piece in enumerate(pieces)}
        self.lower_case = not self.has_capitals if lower_case is None else lower_case
        self.start, self.separator = self._ids[START], self._ids[SEPARATOR]
        self._encode_word = functools.lru_cache(_CACHED_WORDS)(self._encode_new_word)

    @classmethod
    def from_lines(cls, lines: Sequence[str], path: Path, lower_case: bool | None = True) -> WordPiece:
        """From a `vocab.txt`, in which a piece's id is its line's number, counted from 0."""
        lines = [line.strip(" \t") for line in lines]
        while lines and not lines[-1]:
            lines.pop()
        missing = [piece for piece in (UNKNOWN, START, SEPARATOR) if piece not in lines]
        if missing:
            raise UserError(f"is not a BERT vocabulary: no line holds just {missing[0]}", path)
        if "" in lines:
            cause = "is blank, which would shift the id of every later piece"
            raise UserError(cause, path, lines.index("") + 1, hint="use the file that came with the model")
        return cls(lines, lower_case)

    @property
    def has_capitals(self) -> bool:
        """Whether the vocabulary was made for cased text."""
        return any(letter in self._ids for letter in string.ascii_uppercase)

    def encode(self, text: str) -> list[int]:
        return [number for word in _WORD.findall(text) for number in self._encode_word(word)]

    def _encode_new_word(self, word: str) -> tuple[int, ...]:
        word = "".join(c for c in word if c != "\ufffd" and not unicodedata.category(c).startswith("C"))
        word = MARKERS.get(word, word)
        if self.lower_case:
            decomposed = unicodedata.normalize("NFD", word.lower())
            word = "".join(c for c in decomposed if unicodedata.category(c) != "Mn")
        return tuple(number for part in _split_at_punctuation(word) for number in self._longest_first(part))

    def _longest_first(self, word: str) -> list[int]:
        """Greedy matching from the left. One stretch that matches nothing makes the whole word unknown."""
        found, start = [], 0
        while start < len(word) <= MAX_WORD_CHARACTERS:
            for end in range(len(word), start, -1):
                number = self._ids.get(("##" if start else "") + word[start:end])
                if number is not None:
                    found.append(number)
                    start = end
                    break
            else:
                break
        return found if start == len(word) else [self._ids[UNKNOWN]]


def _split_at_punctuation(word: str) -> Iterator[str]:
    def is_punctuation(character: str) -> bool:
        return character in string.punctuation or unicodedata.category(character).startswith("P")

    for punctuation, run in itertools.groupby(word, is_punctuation):
        text = "".join(run)
        yield from text if punctuation else [text]

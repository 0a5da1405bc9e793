"""Where text can be cut without changing its ids.

A word of GPT-2's pattern is a run of letters, of digits or of other marks, so it ends wherever the kind of
character changes, whatever came before. There are three exceptions. Whitespace looks ahead, and lends its
last space to the next word, so no cut follows whitespace. An apostrophe may begin a contraction. And
`<|endoftext|>` may have to be one token, so no cut falls between a bar and a letter.
"""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Iterator

import regex

from ferry_core.errors import UserError

MAX_WORD_BYTES = 16 << 20  # merging a word takes about 25 times its size in memory

_CHARACTER_BYTES = 4
_TAIL_BYTES = 256  # where a cut is nearly always found, so that the rest need not be decoded
_CUT = regex.compile(
    r"\p{L}[^\p{L}|] | \p{N}\P{N} | [^\s\p{L}\p{N}'|][\s\p{L}\p{N}] | ['|][\s\p{N}]",
    regex.VERBOSE | regex.REVERSE,
)


def passages(blocks: Iterable[tuple[str, bytes]]) -> Iterator[bytes]:
    """Cut a text anew, into passages that can be encoded one by one.

    Each block is whole UTF-8 characters, and comes with its file's name.
    """
    held = bytearray()  # since the last cut
    for path, block in blocks:
        held += block
        if cut := _last_cut(held, len(block) + _CHARACTER_BYTES):
            yield bytes(memoryview(held)[:cut])
            held = held[cut:]
        if len(held) > MAX_WORD_BYTES:
            cause = f"holds one word or run of spaces longer than the limit of {MAX_WORD_BYTES >> 20} MiB"
            raise UserError(
                f"{cause}: {held[:20].decode(errors='ignore')!r}...", path, hint="check that it is text"
            )
    if held:
        yield bytes(held)


def _last_cut(utf8: bytearray, reach: int) -> int:
    """The last offset, at most `reach` from the end, at which a text may be cut whatever follows; or 0."""
    for size in (min(reach, _TAIL_BYTES), reach):
        text = utf8[-size:].decode(errors="ignore")  # it may start inside a character
        for pair in _CUT.finditer(text, overlapped=True):
            # Libraries that know different versions of Unicode disagree about its newest characters.
            if all(unicodedata.category(character) != "Cn" for character in pair[0]):
                return len(utf8) - len(text[pair.start() + 1 :].encode())
    return 0

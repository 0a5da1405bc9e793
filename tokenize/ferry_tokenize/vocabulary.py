"""GPT-2's two vocabulary files, read from a local folder and checked against each other."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from pathlib import Path

from ferry_core import textfiles
from ferry_core.errors import UserError
from ferry_core.tokens import END_TOKENS

END_OF_TEXT = END_TOKENS[0]
FILE_NAMES = (("encoder.json", "vocab.bpe"), ("vocab.json", "merges.txt"))  # OpenAI's, the Hub's


def _byte_symbols() -> str:
    """The character that spells each byte in the files: itself if it is visible, else one from U+0100 up."""
    stand_ins = iter(range(256, 512))
    return "".join(chr(b if chr(b).isprintable() and b != ord(" ") else next(stand_ins)) for b in range(256))


BYTE_SYMBOLS = _byte_symbols()


@dataclass(frozen=True)
class Vocabulary:
    ids: dict[str, int]  # of each token, spelt in BYTE_SYMBOLS
    merges: list[str]  # two tokens and a space between them; earlier ones are applied first

    @classmethod
    def load(cls, folder: Path) -> Vocabulary:
        ids_file, merges_file = find_files(folder)
        ids = _read_ids(ids_file)
        return cls(ids, _read_merges(merges_file, ids))


def is_in(folder: Path) -> bool:
    return any(all((folder / name).is_file() for name in names) for names in FILE_NAMES)


def find_files(folder: Path) -> tuple[Path, Path]:
    """The file of ids and the file of merges."""
    names = max(FILE_NAMES, key=lambda pair: sum((folder / name).is_file() for name in pair))
    missing = [name for name in names if not (folder / name).is_file()]
    if missing:
        raise UserError(
            f"has no {' or '.join(missing)}", folder, hint="`ferry download 117M` fetches GPT-2's"
        )
    return folder / names[0], folder / names[1]


def fingerprint(folder: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in find_files(folder))).hexdigest()


def _read_ids(path: Path) -> dict[str, int]:
    ids = textfiles.read_json(path)
    if set(map(type, ids.values())) != {int} or set(ids.values()) != set(range(len(ids))):
        raise UserError("does not give each token its own id, counting from 0", path)
    # One that was trained may lack the bytes that its text lacked, but not GPT-2's way to spell a space.
    if (space := BYTE_SYMBOLS[ord(" ")]) not in ids:
        raise UserError(f"has no token {space!r}, so it is not a GPT-2 vocabulary", path)
    return ids


def _read_merges(path: Path, ids: dict[str, int]) -> list[str]:
    merges = []
    for number, line in enumerate(textfiles.read_text(path).split("\n"), 1):
        left, _, right = line.strip().partition(" ")
        if left in ids and right in ids and left + right in ids:
            merges.append(f"{left} {right}")
        elif left and not left.startswith("#version"):
            hint = "take both vocabulary files from one model"
            raise UserError(f"{line[:60]!r} is not a merge of two known tokens", path, number, hint)
    if unmade := _count_unmade(ids, merges):
        raise UserError(
            f"lacks the merges for {unmade} tokens, so it is cut short", path, hint="copy it again"
        )
    return merges


def _count_unmade(ids: dict[str, int], merges: list[str]) -> int:
    """Tokens that a merge should make, and none does. Special ones precede the bytes, or follow the end of text."""
    first = min(ids[symbol] for symbol in BYTE_SYMBOLS if symbol in ids)
    last = min((ids[token] for token in END_TOKENS if ids.get(token, 0) > first), default=len(ids))
    if last - first <= len(merges) + sum(symbol in ids for symbol in BYTE_SYMBOLS):
        return 0
    made = {merge.replace(" ", "") for merge in merges}
    unmade = [token for token in ids if first < ids[token] < last and len(token) > 1 and token not in made]
    could_be_made = any(
        token[:at] in ids and token[at:] in ids for token in unmade for at in range(len(token[:256]))
    )
    return len(unmade) * could_be_made

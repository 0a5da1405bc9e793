"""One row to one question. The layouts are told apart by their fields.

tutorial     gt, gens                      ctx, ctx_a, ctx_b             the first choice is right
SWAG _full   gold-ending, distractor-N     startphrase, sent1, sent2     the first choice is right
SWAG         endingN                       startphrase, sent1, sent2     label, if any
HellaSwag    endings                       ctx, ctx_a, ctx_b             label, if any
"""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass

from ferry_core.errors import UserError
from ferry_core.options import BOOLEANS
from ferry_core.swag.features import UNLABELLED
from ferry_tokenize.swag_tables import Row

MAX_TEXT_CHARACTERS = 100_000
SPLITS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "test": "test",
}
_ID_FIELDS = ("ind", "id", "rownumber")
_UNUSED_SPLIT = "darpa"  # the tutorial accepted these rows and never read them
_WHOLE_NUMBER = re.compile(r"(-?[0-9]{1,18})(?:[.,]0*)?")  # spreadsheets save 2 as 2.0 or 2,0


@dataclass(frozen=True, slots=True)
class Question:
    """In HellaSwag's names: `ctx` is `ctx_a`, whole sentences, and then `ctx_b`, the next one's start."""

    ctx: str | None
    ctx_a: str | None
    ctx_b: str | None
    endings: tuple[str, ...]
    label: int
    split: str | None = None  # if the row names one
    id: str = ""  # the data set's own for the row


def to_question(row: Row, choices: int) -> Question | None:
    """None for a row that the tutorial drops. The caller adds the file and line to any error."""
    split = str(row.get("split") or "").strip().casefold()
    if split == _UNUSED_SPLIT or not _is_human_written(row):
        return None
    if split and split not in SPLITS:
        raise UserError(f"split is train, val or test, not {split[:40]!r}")
    endings, label = _endings_and_label(row, choices)
    if len(endings) != choices:
        raise UserError(f"has {len(endings)} endings, and --num_labels is {choices}")
    if not any(endings):
        raise UserError("has no text in any ending")
    ids = (_id(str(row[name]).strip()) for name in _ID_FIELDS if row.get(name) is not None)
    return Question(*_context(row), endings, label, SPLITS.get(split), next(ids, ""))


def _is_human_written(row: Row) -> bool:
    given = str(row.get("humanwritten", True)).strip().casefold()
    if given not in BOOLEANS:
        raise UserError(f"human_written is true or false, not {given[:40]!r}")
    return BOOLEANS[given]


def _context(row: Row) -> tuple[str | None, str | None, str | None]:
    def optional(name: str) -> str | None:
        return None if row.get(name) is None else _text(row[name], name)

    if "ctx" in row or "ctxa" in row:
        whole, sentence, start = optional("ctx"), optional("ctxa"), optional("ctxb")
    elif "sent1" in row and "sent2" in row:
        whole, sentence, start = optional("startphrase"), optional("sent1"), optional("sent2")
    else:
        whole, sentence, start = optional("startphrase"), None, None
    if whole is None and sentence is None:
        raise UserError("has no context", hint="give ctx or ctx_a, or sent1 and sent2, or startphrase")
    return whole, sentence, start


def _endings_and_label(row: Row, choices: int) -> tuple[tuple[str, ...], int]:
    if "gt" in row:
        return (_text(row["gt"], "gt"), *_texts(row.get("gens"), "gens")), 0
    if "goldending" in row:
        # Some rows have a fourth distractor. The regular layout is made of the first three.
        distractors = [text for text in _numbered(row, "distractor") if text][: choices - 1]
        return (_text(row["goldending"], "gold-ending"), *distractors), 0
    if "endings" in row:
        return _texts(row["endings"], "endings"), _label(row.get("label"), choices)
    if "ending0" in row:
        return _numbered(row, "ending"), _label(row.get("label"), choices)
    raise UserError("has no endings", hint="give gt and gens, or endings, or ending0 to ending3")


def _numbered(row: Row, stem: str) -> tuple[str, ...]:
    names = itertools.takewhile(row.__contains__, (f"{stem}{number}" for number in itertools.count()))
    return tuple(_text(row[name], name) for name in names)


def _texts(value: object, name: str) -> tuple[str, ...]:
    if not isinstance(value, list):
        raise UserError(f"{name} must be a list of texts, not {value!r:.40}")
    return tuple(_text(each, f"each of {name}") for each in value)


def _text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise UserError(f"{name} must be text, not {value!r:.40}")
    if len(value) > MAX_TEXT_CHARACTERS:
        raise UserError(f"{name} is longer than the limit of {MAX_TEXT_CHARACTERS:,} characters")
    return value


def _label(value: object, choices: int) -> int:
    label = UNLABELLED if value in (None, "") else _whole_number(value)
    if label is None or not UNLABELLED <= label < choices:
        raise UserError(f"label must be a whole number from 0 to {choices - 1}, not {value!r:.40}")
    return label


def _id(text: str) -> str:
    match = _WHOLE_NUMBER.fullmatch(text)
    return match[1] if match else text


def _whole_number(value: object) -> int | None:
    match = _WHOLE_NUMBER.fullmatch(str(value).strip())
    return int(match[1]) if match else None

"""What LAMBADA and HellaSwag share: JSONL rows, each with a context and text that should follow it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from ferry.gpt2.inference_options import EvalJob
from ferry_core import textfiles
from ferry_core.errors import UserError
from ferry_core.gpt2.scoring import Passage
from ferry_tokenize.bpe import Bpe

T = TypeVar("T")
Rows = Iterator[tuple[int, dict[str, Any]]]  # each with the number of its line

MAX_ROWS = 1_000_000
MAX_TEXT_CHARACTERS = 100_000


def read_rows(job: EvalJob, parse: Callable[[dict[str, Any]], T], rows: Rows | None = None) -> list[T]:
    """`parse` of each row, by default of the dataset as JSONL. Its refusals are given the file and the line."""
    parsed: list[T] = []
    for line, row in itertools.islice(rows or textfiles.json_lines(job.dataset, job.encoding), job.limit):
        if len(parsed) == MAX_ROWS:
            raise UserError(f"has more than {MAX_ROWS:,} rows", job.dataset, hint="set --limit")
        try:
            parsed.append(parse({key.strip().lower(): value for key, value in row.items()}))
        except UserError as error:
            raise UserError(error.cause, job.dataset, line, error.hint) from None
    if not parsed:
        raise UserError("holds no rows", job.dataset)
    return parsed


def text_of(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise UserError(f'has no text under "{name}"', hint="check --task")
    if len(value) > MAX_TEXT_CHARACTERS:
        raise UserError(f'"{name}" is longer than the limit of {MAX_TEXT_CHARACTERS:,} characters')
    return value


def passage(bpe: Bpe, before: str, after: str, context: int) -> Passage:
    """Score `after`. Space that ends `before` counts as part of it, since BPE joins a space to the next word."""
    given = bpe.encode(before.rstrip())
    answer = bpe.encode(before + after)[len(given) :]
    if not 0 < len(answer) <= context:
        raise UserError(f"has an answer of {len(answer):,} tokens, and the model's context is {context:,}")
    tokens = (given or [bpe.end_of_text]) + answer
    return Passage(np.array(tokens[-(context + 1) :], np.int32), len(answer))


def accuracy(name: str, right: np.ndarray) -> dict[str, float]:
    """The share that is right, and its standard error."""
    share = float(right.mean())
    return {name: share, f"{name}_stderr": math.sqrt(share * (1 - share) / max(1, len(right) - 1))}

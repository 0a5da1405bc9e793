"""HellaSwag (Zellers et al. 2019): pick the likeliest of four endings."""

from __future__ import annotations

import functools
import itertools
import re
from typing import Any, NamedTuple

import numpy as np

from ferry.gpt2.evaluation import questions
from ferry.gpt2.inference_options import EvalJob
from ferry.gpt2.start import Trained
from ferry_core import events, textfiles
from ferry_core.errors import UserError
from ferry_core.gpt2.scoring import EvalSet, Passage, Scored

ENDINGS = 4
PROTOCOL = (
    "lm-evaluation-harness's hellaswag, with no examples shown. The context is 'activity_label: ctx_a Ctx_b', up "
    "to {context:,} tokens, without WikiHow's [tags]. Accuracy picks the ending with the least summed loss; "
    "normalized accuracy divides that loss by the ending's length in characters. A tie counts as wrong."
)
TEXT_PROTOCOL = (
    " This file's tags are already gone, and with them the space that the harness leaves where a tag began an "
    "ending, so the harness's figures can differ."
)
_LAST_CLAUSE = re.compile(r"(.*[.!?] |[^:]*: )([^.!?]*)", re.DOTALL)
_LABELS = {spelling: label for label in range(ENDINGS) for spelling in (f"{label}", f"{label}.0")}


class Question(NamedTuple):
    passages: list[Passage]
    characters: list[int]
    label: int


def read(job: EvalJob, trained: Trained, context: int, emit: events.Emit) -> EvalSet:
    bpe = trained.tokenizer()

    def parse(row: dict[str, Any]) -> Question:
        before, endings = _plain(row["context"] if is_text else _context(row)), _endings(row)
        passages = [questions.passage(bpe, before, " " + ending, context) for ending in endings]
        return Question(passages, [max(1, len(ending)) for ending in endings], _label(row))

    is_text = textfiles.suffix(job.dataset) == ".txt" and not _starts_with_an_object(job)
    asked = questions.read_rows(job, parse, _text_rows(job) if is_text else None)
    passages = [passage for question in asked for passage in question.passages]
    protocol = PROTOCOL.format(context=context) + (TEXT_PROTOCOL if is_text else "")
    return EvalSet(passages, protocol, functools.partial(_mark, asked), ENDINGS)


def _context(row: dict[str, Any]) -> str:
    activity, first, second = (
        questions.text_of(row.get(name), name) for name in ("activity_label", "ctx_a", "ctx_b")
    )
    return f"{activity}: {first} {second.capitalize()}"


def _starts_with_an_object(job: EvalJob) -> bool:
    return next(textfiles.blocks(job.dataset, job.encoding), "").lstrip().startswith("{")


def _text_rows(job: EvalJob) -> questions.Rows:
    """llama.cpp's layout: 'activity_label: ctx', the label and the endings, each on a line."""
    lines = ((number, line.strip()) for number, line in textfiles.lines(job.dataset, job.encoding))
    for number, first in lines:
        if not first:
            continue
        rest = [line for _, line in itertools.islice(lines, 1 + ENDINGS)]
        if len(rest) <= ENDINGS or rest[0] not in _LABELS or len(first) > questions.MAX_TEXT_CHARACTERS:
            cause = (
                f"does not begin a question, which is a context, a label from 0 to 3 and {ENDINGS} endings"
            )
            raise UserError(cause, job.dataset, number, hint="put each on a line, or give the authors' JSONL")
        # What follows the last whole sentence was ctx_b, which the harness capitalizes.
        clauses = _LAST_CLAUSE.fullmatch(first)
        before = clauses[1] + clauses[2].capitalize() if clauses and clauses[2][:1].islower() else first
        yield number, {"context": before, "label": rest[0], "endings": rest[1:]}


def _plain(text: str) -> str:
    """The harness's cleaning, step for step: other spacing would give other tokens."""
    untagged = re.sub(r"\[[^\]\n]{0,1000}\]", "", text.strip().replace(" [title]", ". "))
    return untagged.replace("  ", " ")


def _endings(row: dict[str, Any]) -> list[str]:
    endings = row.get("endings")
    if not isinstance(endings, list) or len(endings) != ENDINGS:
        raise UserError(f'has no list of {ENDINGS} "endings"')
    return [_plain(questions.text_of(ending, "endings")) for ending in endings]


def _label(row: dict[str, Any]) -> int:
    label = _LABELS.get(str(row.get("label")).strip())
    if label is None:
        hint = "use the validation set, since the test set's labels are not public"
        raise UserError(f'has no "label" from 0 to {ENDINGS - 1}', hint=hint)
    return label


def _mark(asked: list[Question], scored: Scored) -> dict[str, float]:
    is_label_QE = np.eye(ENDINGS, dtype=bool)[[question.label for question in asked]]

    def right(losses_QE: np.ndarray) -> np.ndarray:
        return losses_QE[is_label_QE] < np.where(is_label_QE, np.inf, losses_QE).min(axis=1)

    losses_QE = scored.loss.reshape(-1, ENDINGS)
    characters_QE = np.array([question.characters for question in asked])
    return {
        "rows": len(asked),
        **questions.accuracy("accuracy", right(losses_QE)),
        **questions.accuracy("normalized_accuracy", right(losses_QE / characters_QE)),
    }

"""HellaSwag (Zellers et al. 2019): pick the likeliest of four endings."""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

import numpy as np

from ferry.gpt2.evaluation import questions
from ferry.gpt2.evaluation.scoring import EvalSet, Passage, Scored
from ferry.gpt2.inference_options import EvalJob
from ferry.gpt2.start import Trained
from ferry_core import events
from ferry_core.errors import UserError

ENDINGS = 4
PROTOCOL = (
    "lm-evaluation-harness's hellaswag, with no examples shown. The context is 'activity_label: ctx_a Ctx_b', up "
    "to {context:,} tokens, without WikiHow's [tags]. Accuracy picks the ending with the least summed loss; "
    "normalized accuracy divides that loss by the ending's length in characters. A tie counts as wrong."
)
_LABELS = {spelling: label for label in range(ENDINGS) for spelling in (f"{label}", f"{label}.0")}


class Question(NamedTuple):
    passages: list[Passage]
    characters: list[int]
    label: int


def read(job: EvalJob, trained: Trained, context: int, emit: events.Emit) -> EvalSet:
    bpe = trained.tokenizer()

    def parse(row: dict[str, Any]) -> Question:
        activity, first, second = (
            questions.text_of(row.get(name), name) for name in ("activity_label", "ctx_a", "ctx_b")
        )
        before, endings = _plain(f"{activity}: {first} {second.capitalize()}"), _endings(row)
        passages = [questions.passage(bpe, before, " " + ending, context) for ending in endings]
        return Question(passages, [max(1, len(ending)) for ending in endings], _label(row))

    asked = questions.read_rows(job, parse)
    passages = [passage for question in asked for passage in question.passages]
    return EvalSet(passages, PROTOCOL.format(context=context), functools.partial(_mark, asked))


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

"""LAMBADA (Paperno et al. 2016): predict the last word of a passage."""

from __future__ import annotations

from typing import Any

from ferry.gpt2.evaluation import questions
from ferry.gpt2.inference_options import EvalJob
from ferry.gpt2.start import Trained
from ferry_core import events
from ferry_core.errors import UserError
from ferry_core.gpt2.scoring import EvalSet, Passage, Scored, perplexities

PROTOCOL = (
    "lm-evaluation-harness's lambada_openai. The last word is what follows the last space. A row is right if "
    "every token of that word is the model's first choice, given up to {context:,} true tokens before it. No "
    "stop words are filtered out. Perplexity is per last word. Last token accuracy asks for the final token alone."
)


def read(job: EvalJob, trained: Trained, context: int, emit: events.Emit) -> EvalSet:
    bpe = trained.tokenizer()

    def parse(row: dict[str, Any]) -> Passage:
        before, _, word = questions.text_of(row.get("text"), "text").rstrip().rpartition(" ")
        if not before:
            raise UserError("has fewer than two words")
        return questions.passage(bpe, before, " " + word, context)

    return EvalSet(questions.read_rows(job, parse), PROTOCOL.format(context=context), _mark)


def _mark(scored: Scored) -> dict[str, float]:
    return {
        "rows": len(scored.loss),
        **questions.accuracy("accuracy", scored.all_greedy),
        **questions.accuracy("last_token_accuracy", scored.last_greedy),
        **perplexities(perplexity=float(scored.loss.mean())),
    }

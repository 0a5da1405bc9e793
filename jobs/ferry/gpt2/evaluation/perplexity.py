"""Loss and perplexity over a whole dataset, with every token scored once."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from ferry.data import datasets
from ferry.gpt2.inference_options import EvalJob
from ferry.gpt2.start import Trained
from ferry_core import events, tokens
from ferry_core.errors import UserError
from ferry_core.gpt2.scoring import EvalSet, Passage, Scored, perplexities
from ferry_tokenize.bpe import Bpe

MAX_WINDOWS = 2_000_000
PROTOCOL = (
    "Every token but the first of each chunk is scored once, in windows of {context:,} tokens that advance by "
    "{stride:,}. The text is taken as it is. Loss, in nats, and perplexity are per BPE token; word perplexity "
    "spreads the same total loss over the words between white space."
)
_WORD_START = re.compile(rb"\s\S")


def read(job: EvalJob, trained: Trained, context: int, emit: events.Emit) -> EvalSet:
    stride, source = job.stride or context, trained.source
    if stride > context:
        raise UserError(f"--stride {stride} would skip tokens, since the context is {context}")
    paths = datasets.prepare(
        job.dataset, source.vocabulary, n_vocab=source.hparams.n_vocab, encoding=job.encoding, emit=emit
    )
    chunks = list(_first([chunk for path in paths for chunk in tokens.open_chunks(path)], job.limit))
    if not chunks:
        raise UserError("holds no two tokens in a row, so there is nothing to predict", job.dataset)
    if sum(len(chunk) for chunk in chunks) > MAX_WINDOWS * stride:
        hint = "set --limit, or a larger --stride"
        raise UserError(f"makes more than {MAX_WINDOWS:,} windows", job.dataset, hint=hint)
    passages = [passage for chunk in chunks for passage in windows(chunk, context, stride)]
    bpe = trained.tokenizer() if source.vocabulary else None
    if bpe and max(chunk.max() for chunk in chunks) >= bpe.size:
        bpe = None  # the ids come from some other vocabulary, so words and bytes cannot be counted
    protocol = PROTOCOL.format(context=context, stride=stride)
    return EvalSet(passages, protocol, functools.partial(_mark, passages, bpe))


def windows(chunk: np.ndarray, context: int, stride: int) -> Iterator[Passage]:
    """Each window scores what those before it have not. The last reaches back, to be as long as the others."""
    done = 1
    while done < len(chunk):
        end = min(len(chunk), max(done + stride, context + 1))
        yield Passage(chunk[max(0, end - context - 1) : end], end - done)
        done = end


def _first(chunks: Sequence[np.ndarray], limit: int | None) -> Iterator[np.ndarray]:
    """The chunks that have something to predict, cut after `limit` predictions in all."""
    left = limit or sum(map(len, chunks))
    for chunk in chunks:
        if len(kept := chunk[: left + 1]) > 1:
            left -= len(kept) - 1
            yield kept


def _mark(passages: Sequence[Passage], bpe: Bpe | None, scored: Scored) -> dict[str, float]:
    total, count = float(scored.loss.sum()), sum(passage.scored for passage in passages)
    figures = {"tokens": count, "loss": total / count, **perplexities(perplexity=total / count)}
    if bpe is None:
        return figures
    size = words = 0
    for ids, real in passages:
        text = bpe.decode_bytes(ids[-real:])
        size += len(text)
        words += len(_WORD_START.findall(bpe.decode_bytes(ids[-real - 1 : -real])[-1:] + text))
    per_word = perplexities(word_perplexity=total / words) if words else {}
    return {**figures, "words": words, **per_word, "bits_per_byte": total / math.log(2) / size}

"""Questions to features, cut to length as the tutorial cut them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ferry_core import events
from ferry_core.errors import UserError
from ferry_core.swag.features import Features
from ferry_core.swag.job import Data
from ferry_tokenize.swag_rows import Question
from ferry_tokenize.wordpiece import WordPiece

MAX_POSITIONS = 1 << 31  # in one split, at 6 bytes each; all of SWAG at length 512 is a ninth of it
_REPORT_EVERY = 2000


def make_features(
    questions: Sequence[Question], tokenizer: WordPiece, data: Data, emit: events.Emit = events.ignore
) -> Features:
    shape = (len(questions), data.num_labels, data.max_seq_length)
    if math.prod(shape) > MAX_POSITIONS:
        cause = f"{' x '.join(map(str, shape))} positions are more than the limit of {MAX_POSITIONS:,}"
        raise UserError(cause, data.input_data, hint="lower --max_seq_length or --num_train")
    ids, mask, segments = np.zeros(shape, np.int32), np.zeros(shape, np.int8), np.zeros(shape, np.int8)
    for row, question in enumerate(questions):
        context, endings = segments_of(question, data)
        first = tokenizer.encode(context)
        for choice, ending in enumerate(endings):
            head, tail = join(first, tokenizer.encode(ending), tokenizer, data.max_seq_length)
            length = len(head) + len(tail)
            ids[row, choice, :length] = head + tail
            mask[row, choice, :length] = 1
            segments[row, choice, len(head) : length] = 1
        if row >= _REPORT_EVERY and (row % _REPORT_EVERY == 0 or row + 1 == len(questions)):
            emit(events.Progress("tokenizing", row + 1, len(questions), "questions"))
    return Features(ids, mask, segments, np.array([question.label for question in questions], np.int32))


def segments_of(question: Question, data: Data) -> tuple[str, list[str]]:
    """The first segment's text, and the second's for each choice."""
    whole, sentence = question.ctx, question.ctx_a
    # Equal lengths are the tutorial's test for "ctx_a is the whole context".
    use_whole = whole is not None and (sentence is None or data.wikihow or len(whole) == len(sentence))
    context = "" if data.endingonly else (whole if use_whole else sentence) or ""
    lead = "" if data.wikihow or not question.ctx_b else question.ctx_b + " "
    return context, [lead + ending for ending in question.endings]


def join(
    first: list[int], second: list[int], tokenizer: WordPiece, length: int
) -> tuple[list[int], list[int]]:
    """The ids of segments 0 and 1, with their special pieces, at most `length` together."""
    if not first:
        return [tokenizer.start, *second[2 - length :], tokenizer.separator], []
    # The longer side loses a piece at a time, the context from its front; on a tie the ending loses.
    room = length - 3
    kept_second = min(len(second), max(room // 2, room - len(first)))
    kept_first = min(len(first), room - kept_second)
    return (
        [tokenizer.start, *first[len(first) - kept_first :], tokenizer.separator],
        [*second[:kept_second], tokenizer.separator] if second else [],
    )

"""The layers that tasks put on top of BERT, and the class in transformers that has each."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ferry_convert.checkpoint import Shape

POOLER = ("bert/pooler/dense/kernel", "bert/pooler/dense/bias")
CLASSIFIER = ("output_weights", "output_bias")
SPAN = ("cls/squad/output_weights", "cls/squad/output_bias")
NEXT_SENTENCE = ("cls/seq_relationship/output_weights", "cls/seq_relationship/output_bias")
MASKED_LM = (
    "cls/predictions/output_bias",
    *(
        f"cls/predictions/transform/{leaf}"
        for leaf in ("dense/kernel", "dense/bias", "LayerNorm/gamma", "LayerNorm/beta")
    ),
)
WEIGHTS = frozenset((*CLASSIFIER, *SPAN, *NEXT_SENTENCE, *MASKED_LM))


@dataclass(frozen=True)
class Head:
    architecture: str
    weights: tuple[str, ...]  # beyond the embeddings and the encoder
    labels: int | None = None
    is_tied: bool = True  # whether the embeddings also give the logits


def find(shapes: Mapping[str, Shape]) -> Head:
    """The head that was trained last: a fine-tuned model may still hold those of its pre-training."""
    if shapes.get(CLASSIFIER[0]):
        labels = shapes[CLASSIFIER[0]][0]
        if labels == 1:
            return Head("BertForMultipleChoice", (*POOLER, *CLASSIFIER), labels)
        if _bypasses_the_pooler(shapes):
            return Head("BertForTokenClassification", CLASSIFIER, labels)
        return Head("BertForSequenceClassification", (*POOLER, *CLASSIFIER), labels)
    if SPAN[0] in shapes:
        return Head("BertForQuestionAnswering", SPAN)
    if MASKED_LM[0] in shapes and NEXT_SENTENCE[0] in shapes:
        return Head("BertForPreTraining", (*POOLER, *MASKED_LM, *NEXT_SENTENCE))
    if MASKED_LM[0] in shapes:
        return Head("BertForMaskedLM", MASKED_LM)
    if NEXT_SENTENCE[0] in shapes:
        return Head("BertForNextSentencePrediction", (*POOLER, *NEXT_SENTENCE))
    return Head("BertModel", POOLER if POOLER[0] in shapes else ())


def _bypasses_the_pooler(shapes: Mapping[str, Shape]) -> bool:
    """A tagger names its head as a classifier does. Google's optimizer has state only where a gradient came."""
    trained = {name.removesuffix("/adam_m") for name in shapes if name.endswith("/adam_m")}
    trains_bert = any(name.startswith("bert/encoder/") for name in trained)
    return POOLER[0] not in shapes or (trains_bert and POOLER[0] not in trained)

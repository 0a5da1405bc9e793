"""The size of a BERT, and the tensors that its checkpoints hold."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from ferry_core import textfiles
from ferry_core.errors import UserError

LIMITS = {
    "vocab_size": 1 << 22,
    "hidden_size": 1 << 16,
    "num_hidden_layers": 1 << 10,
    "num_attention_heads": 1 << 10,
    "intermediate_size": 1 << 18,
    "max_position_embeddings": 1 << 20,
    "type_vocab_size": 1 << 10,
}
MAX_WEIGHTS = 1 << 34  # fifty times BERT-large
FRACTIONS = ("hidden_dropout_prob", "attention_probs_dropout_prob", "initializer_range")
ACTIVATIONS = ("gelu", "relu", "tanh", "linear")
TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")  # transformers' names; its `gelu` is the erf form

# The tutorial's multiple-choice head lives outside the `bert` scope.
HEAD_WEIGHTS, HEAD_BIAS = "output_weights", "output_bias"
HEAD = (HEAD_WEIGHTS, HEAD_BIAS)

# Optimizer state is stored as WEIGHT/SLOT.
ADAM_MEAN, ADAM_SQUARE = "adam_m", "adam_v"
GLOBAL_STEP = "global_step"  # int64: the updates made so far


@dataclass(frozen=True)
class BertConfig:
    """The contents of Google's `bert_config.json`. The defaults are BERT-base's."""

    vocab_size: int = 30522
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    initializer_range: float = 0.02

    def __post_init__(self) -> None:
        for name, limit in LIMITS.items():
            value = getattr(self, name)
            if type(value) is not int or not 1 <= value <= limit:
                raise UserError(f"{name} must be a whole number from 1 to {limit}, not {value!r}")
        for name in FRACTIONS:
            value = getattr(self, name)
            if type(value) not in (int, float) or not 0 <= value < 1:
                raise UserError(f"{name} must be a number from 0 to below 1, not {value!r}")
        if self.hidden_act not in ACTIVATIONS:
            raise UserError(f"hidden_act is one of {', '.join(ACTIVATIONS)}, not {self.hidden_act!r}")
        if self.hidden_size % self.num_attention_heads:
            raise UserError(
                f"hidden_size {self.hidden_size} does not divide into {self.num_attention_heads} heads"
            )
        per_layer = 4 * self.hidden_size + 2 * self.intermediate_size
        rows = self.vocab_size + self.max_position_embeddings + self.num_hidden_layers * per_layer
        if rows * self.hidden_size > MAX_WEIGHTS:
            raise UserError(f"describes {rows * self.hidden_size:,} weights; the limit is {MAX_WEIGHTS:,}")

    @classmethod
    def read(cls, path: textfiles.AnyPath) -> BertConfig:
        """Keys that the model does not use, such as `pooler_type`, are passed over."""
        given = textfiles.read_json(path)
        missing = [name for name in LIMITS if name not in given]
        if missing:
            raise UserError(f"is not a BERT configuration: it lacks {', '.join(missing)}", path)
        fields = {field.name: given[field.name] for field in dataclasses.fields(cls) if field.name in given}
        if fields.get("hidden_act") in TANH_GELUS:  # Google's file has one name for both forms
            fields["hidden_act"] = "gelu"
        for name in LIMITS:
            if isinstance(fields[name], float) and fields[name].is_integer():
                fields[name] = int(fields[name])
        try:
            return cls(**fields)
        except UserError as error:
            raise UserError(error.cause, path) from None

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """The embeddings, encoder and pooler by their TF1 names, in the order of creation."""
        width = self.hidden_size
        shapes: dict[str, tuple[int, ...]] = {
            "bert/embeddings/word_embeddings": (self.vocab_size, width),
            "bert/embeddings/token_type_embeddings": (self.type_vocab_size, width),
            "bert/embeddings/position_embeddings": (self.max_position_embeddings, width),
        }

        def norm(scope: str) -> None:
            shapes.update({f"{scope}/LayerNorm/beta": (width,), f"{scope}/LayerNorm/gamma": (width,)})

        def dense(scope: str, inputs: int, outputs: int) -> None:
            shapes.update({f"{scope}/kernel": (inputs, outputs), f"{scope}/bias": (outputs,)})

        norm("bert/embeddings")
        for index in range(self.num_hidden_layers):
            layer = f"bert/encoder/layer_{index}"
            for part in ("self/query", "self/key", "self/value", "output/dense"):
                dense(f"{layer}/attention/{part}", width, width)
            norm(f"{layer}/attention/output")
            dense(f"{layer}/intermediate/dense", width, self.intermediate_size)
            dense(f"{layer}/output/dense", self.intermediate_size, width)
            norm(f"{layer}/output")
        dense("bert/pooler/dense", width, width)
        return shapes

    def head_shapes(self) -> dict[str, tuple[int, ...]]:
        return {HEAD_WEIGHTS: (1, self.hidden_size), HEAD_BIAS: (1,)}

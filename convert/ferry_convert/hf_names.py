"""The Hub's names and layouts for GPT-2's and BERT's weights, to and from TF1's."""

from __future__ import annotations

import enum
import re


class Layout(enum.Enum):
    """How TF1's tensor differs from the Hub's."""

    SAME = enum.auto()
    LEADING_ONE = enum.auto()  # GPT-2's [1, in, out] against [in, out]
    TRANSPOSED = enum.auto()  # BERT's [in, out] against [out, in]


def _table() -> list[tuple[str, str, Layout]]:
    """Rows of TF1's name, the Hub's name and the layout. `{}` stands for a layer's number."""
    rows = []

    def add(scope: str, hub_scope: str, leaves: tuple[str, str], layout: Layout = Layout.SAME) -> None:
        rows.append((f"{scope}/{leaves[0]}", f"{hub_scope}.weight", layout))
        rows.append((f"{scope}/{leaves[1]}", f"{hub_scope}.bias", Layout.SAME))

    def gpt2(scope: str) -> tuple[str, str]:
        return f"model/{scope}", "transformer." + scope.replace("h{}", "h.{}").replace("/", ".")

    def bert(scope: str) -> tuple[str, str]:
        return scope, scope.replace("layer_{}", "layer.{}").replace("/", ".")

    for scope in ("h{}/ln_1", "h{}/ln_2", "ln_f"):
        add(*gpt2(scope), ("g", "b"))
    for scope in ("h{}/attn/c_attn", "h{}/attn/c_proj", "h{}/mlp/c_fc", "h{}/mlp/c_proj"):
        add(*gpt2(scope), ("w", "b"), Layout.LEADING_ONE)

    layer, masked_lm = "bert/encoder/layer_{}", "cls/predictions/transform"
    outputs = (f"{layer}/attention/output", f"{layer}/output", masked_lm)
    for scope in (*outputs, "bert/embeddings"):
        add(*bert(f"{scope}/LayerNorm"), ("gamma", "beta"))
    for scope in (*outputs, f"{layer}/intermediate", "bert/pooler"):
        add(*bert(f"{scope}/dense"), ("kernel", "bias"), Layout.TRANSPOSED)
    for part in ("query", "key", "value"):
        add(*bert(f"{layer}/attention/self/{part}"), ("kernel", "bias"), Layout.TRANSPOSED)
    add(*bert("cls/seq_relationship"), ("output_weights", "output_bias"))
    add("cls/squad", "qa_outputs", ("output_weights", "output_bias"))

    tables = [gpt2("wte"), gpt2("wpe")]
    tables += [bert(f"bert/embeddings/{kind}_embeddings") for kind in ("word", "position", "token_type")]
    return [
        *rows,
        *((name, f"{hub_name}.weight", Layout.SAME) for name, hub_name in tables),
        ("cls/predictions/output_bias", "cls.predictions.bias", Layout.SAME),
        ("output_weights", "classifier.weight", Layout.SAME),
        ("output_bias", "classifier.bias", Layout.SAME),
    ]


_TO_HUB = {name: (hub_name, layout) for name, hub_name, layout in _table()}
_TO_TF1 = {hub_name: (name, layout) for name, hub_name, layout in _table()}
_LAYER = re.compile(r"(?<=/h)\d+|(?<=layer[_.])\d+|(?<=\bh\.)\d+")

# Constants that transformers makes for itself.
BUFFER = re.compile(r"(transformer\.)?h\.\d+\.attn\.(masked_)?bias|(bert\.)?embeddings\.position_ids")
# Output layers that TF1's models tie to another weight.
TIED = {
    "lm_head.weight": "model/wte",
    "cls.predictions.decoder.weight": "bert/embeddings/word_embeddings",
    "cls.predictions.decoder.bias": "cls/predictions/output_bias",
}


def to_hub(name: str) -> tuple[str, Layout]:
    """A name that neither model has stays as it is."""
    return _translate(name, _TO_HUB) or (name, Layout.SAME)


def to_tf1(hub_name: str) -> tuple[str, Layout]:
    """Early uploads call a norm's weights gamma and beta, and a model without a head has no prefix."""
    modern = hub_name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
    for prefix in ("", "transformer.", "bert."):
        if found := _translate(prefix + modern, _TO_TF1):
            return found
    return hub_name, Layout.SAME


def _translate(name: str, table: dict[str, tuple[str, Layout]]) -> tuple[str, Layout] | None:
    found = table.get(_LAYER.sub("{}", name)) if "{" not in name else None
    return (found[0].format(*_LAYER.findall(name)), found[1]) if found else None

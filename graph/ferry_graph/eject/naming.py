"""What to call a module's attributes and its class: after the graph's scopes, or else after what they are."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ferry_graph.analysis.model import layers, terms
from ferry_graph.eject import names
from ferry_graph.eject.structure import Block, Repeat

KINDS = {
    layers.Dense: "dense",
    layers.Conv: "conv",
    layers.Embed: "embed",
    layers.LayerNorm: "layer_norm",
    layers.BatchNorm: "batch_norm",
    layers.Dropout: "dropout",
    layers.Attention: "attend",
    layers.LSTMCell: "lstm",
    layers.Parameter: "weight",
    layers.Layer: "noise",
}
# What a program calls the parts of any layer, and what TensorFlow calls a layer that has no name.
_PARTS = re.compile(r"(^|_)(kernel|weights?|w|bias(es)?|b|gamma|beta|g|scale|variable|moving_mean|const)$")
_UNNAMED = re.compile(
    r"|dense|fully_connected|linear|conv(\dd)?(_transpose)?|(batch|layer)_norm(alization)?|\w*(lstm|gru|rnn)_cell"
)
_RENUMBERED = ("attention_1", "ffn_1")  # ALBERT's


def attribute_names(holders: Sequence[Any], held: Sequence[layers.Layer]) -> list[str]:
    """`held` are all the layers in the module, however deep."""
    common = len(terms.common_scopes(weight.variable for layer in held for weight in layer.weights.values()))
    wishes = [_wishes(holder, common) for holder in holders]
    # Keras has no scopes, so its layers repeat their block's name: conv2_block1_1_conv, conv2_block1_1_bn.
    named = [
        own[-1].replace("_", "/")
        for own, x in zip(wishes, holders, strict=True)
        if getattr(x, "weights", None)
    ]
    prefix = "_".join([*terms.common_scopes(named), ""])
    if named[1:] and any(char.isdigit() for char in prefix):
        wishes = [[names.snake(wish.removeprefix(prefix)) or wish for wish in own] for own in wishes]
    chosen: list[str] = []
    for own in wishes:
        clear = [wish for wish in own if sum(wish in other for other in wishes) == 1]
        if not clear:  # numbered, with its like
            like = [other for other in wishes if other[-1] == own[-1]]
            clear = [
                f"{own[-1]}{'_' if own[-1][-1].isdigit() else ''}{[x is own for x in like].index(True) + 1}"
            ]
        chosen.append(names.first_free(clear, chosen, attribute=True))
    return chosen


def _wishes(holder: Any, common: int) -> list[str]:
    """Names for an attribute, the best first. `common` scopes are the same for all the module's variables."""
    if isinstance(holder, Repeat):
        word = names.stem(holder.name)
        word = word if len(word) > 1 and "group" not in word else "block" if word == "h" else "layer"
        return [word if holder.is_shared else f"{word.removesuffix('s')}s"]
    if isinstance(holder, Block):
        own = "self_attention" if holder.name == "self" else names.snake(holder.name) or "block"
        return [names.stem(own) if own in _RENUMBERED else own]
    kind = holder.kind if isinstance(holder, layers.Parameter) else KINDS[type(holder)]
    if not holder.weights or kind in ("constant", "state"):
        return [kind]
    *scopes, leaf = (
        names.snake(part) for part in next(iter(holder.weights.values())).variable.split("/")[common:]
    )
    own = leaf if isinstance(holder, layers.Parameter) else _PARTS.sub("", re.sub(r"_\d+$", "", leaf))
    own = "" if own == "embeddings" and scopes else re.sub(r"^(w|weights?)_(?=[a-z])", "", own)
    own = "" if own == "output" and scopes else own
    parts = [
        part
        for part in (*scopes, own)
        if not _UNNAMED.fullmatch(names.stem(part)) or re.fullmatch(r"conv\d+(_\d)?", part)
    ]
    if (
        isinstance(holder, layers.BatchNorm | layers.LayerNorm)
        and parts
        and _UNNAMED.fullmatch(names.stem(scopes[-1] if scopes else "x"))
    ):
        parts[-1] += "_norm"
    return ["_".join(parts[-count:]) for count in range(1, len(parts) + 1)] or [kind]


def class_names(
    blocks: Sequence[Block],
    attributes: Mapping[str, Any],
    inner: Sequence[str],
    rivals: Sequence[Sequence[str]],
) -> list[str]:
    """The best first. `inner` has the class of each attribute that is a block, and `rivals` the attributes of the
    other classes whose scopes have the same name.
    """
    used, kinds = blocks[0].terms, {block.kind for block in blocks}
    kind = min(kinds)
    if len(kinds) > 1 or _UNNAMED.fullmatch(names.stem(kind)):
        parts = [
            own or names.camel(KINDS[type(x)]) for own, x in zip(inner, attributes.values(), strict=True)
        ]
        is_residual = any(term.op == "add" and all(x.is_activation for x in term.args) for term in used)
        kind = (
            "ResidualBlock"
            if is_residual
            else "".join(parts)
            if len(parts) == 2 and not any(inner)
            else f"{''.join(parts[:1]).removesuffix('Block')}Block"
        )
    theirs = {names.stem(name) for each in rivals for name in each}
    wishes = [
        f"{kind}With{names.camel(name)}"
        for name in attributes
        if rivals and names.stem(name) not in theirs and not re.search(r"\d", name)
    ][:1]
    if rivals and any(getattr(part, "step", None) for term in used for part in term.attrs.get("key", ())):
        wishes.append(f"Strided{kind}")
    return [*wishes, kind, "Stage" if kind in inner else kind]

"""What transformers must be given, and told, to compute what a checkpoint's own program did."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ferry_convert import Checkpoint, heads
from ferry_convert.heads import Head
from ferry_convert.inventory import Inventory, Kind
from ferry_core import events
from ferry_core.errors import some

_OUTPUT_LAYER = re.compile(r"model/\w*(head|logit|out|unembed|decoder)\w*(/(w|kernel))?")
_HUB_OUTPUT_LAYER = "lm_head.weight"


@dataclass(frozen=True)
class Export:
    head: Head
    weights: Checkpoint  # under the names that the Hub's writer takes
    sources: frozenset[str]  # the checkpoint's names for them


def plan(checkpoint: Checkpoint, inventory: Inventory, emit: events.Emit) -> Export:
    weights = checkpoint.only(inventory.names(Kind.WEIGHT))
    if inventory.family == "gpt2":
        return _gpt2(checkpoint, weights, inventory, emit)
    head = heads.find(checkpoint.shapes)
    if absent := [name for name in head.weights if name not in checkpoint]:
        text = f"{head.architecture} also has {some(absent)}, which transformers will start at random"
        emit(events.Note(text, warning=True))
    if others := [name for name in weights if name in heads.WEIGHTS and name not in head.weights]:
        emit(events.Note(f"written too, for other classes than {head.architecture}: {some(others, 2)}"))
    if head.weights == heads.SPAN and not others:  # Google's script makes a pooler, and never uses it
        weights = weights.only(name for name in weights if name not in heads.POOLER)
    return Export(head, weights, frozenset(weights))


def _gpt2(checkpoint: Checkpoint, weights: Checkpoint, inventory: Inventory, emit: events.Emit) -> Export:
    """Some forks give the logits a matrix of their own, in place of the embeddings."""
    rows, width = checkpoint.shapes["model/wte"]
    fitting = [
        name
        for name in inventory.names(Kind.UNKNOWN)
        if _OUTPUT_LAYER.fullmatch(name)
        and checkpoint.shapes[name] in ((rows, width), (width, rows), (1, width, rows))
    ]
    if len(fitting) != 1 or rows == width:
        return Export(Head("GPT2LMHeadModel", ()), weights, frozenset(weights))
    tensor = checkpoint.lazy[fitting[0]]
    if tensor.shape != (rows, width):
        tensor = tensor.reshaped((width, rows)).transposed()
    emit(
        events.Note(f"{fitting[0]} is taken for an output layer that is not tied to model/wte", warning=True)
    )
    untied = weights.holding(weights.lazy | {_HUB_OUTPUT_LAYER: tensor})
    return Export(Head("GPT2LMHeadModel", (), is_tied=False), untied, frozenset([*weights, *fitting]))

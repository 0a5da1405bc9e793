"""GPT-2 and BERT under the names that OpenAI and Google gave their weights, whatever a program stored them as."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from ferry_convert import families
from ferry_convert.checkpoint import Checkpoint
from ferry_convert.formats import open_checkpoint
from ferry_core import events
from ferry_core.errors import as_given

_LAYER_WEIGHT = re.compile(rf"(.+?/)??(?:{families.GPT2.layer}|{families.BERT.layer})")
# Ports of BERT to TF 2 put Keras' layer in place of tf.contrib's, and Keras numbers its layers.
_KERAS_NORM = re.compile(r"^((?:bert|cls)/.+/)layer_normalization(?:_\d+)?(?=/(?:gamma|beta)\b)")


def open_model(path: str | os.PathLike[str], emit: events.Emit = events.ignore) -> Checkpoint:
    """Like `open_checkpoint`, for a reader that knows the model. A graph needs the stored names."""
    return with_usual_names(open_checkpoint(path), emit)


def with_usual_names(checkpoint: Checkpoint, emit: events.Emit = events.ignore) -> Checkpoint:
    """Two tensors never get one name: the second keeps its own."""
    found = scopes(checkpoint)
    if len(found) > 1 and "" not in found:
        text = f"holds a model under each of {', '.join(found)}, so none is taken for the model"
        emit(events.Note(f"{as_given(checkpoint.path)} {text}", warning=True))
    scope = found[0] if len(found) == 1 else ""
    renamed: dict[str, str] = {}
    for stored in checkpoint if found else ():
        usual = _KERAS_NORM.sub(r"\1LayerNorm", stored.removeprefix(scope))
        if usual not in checkpoint:
            renamed.setdefault(usual, stored)
    if not renamed:
        return checkpoint
    if scope:
        emit(events.Note(f"{as_given(checkpoint.path)}: the scope {scope} is taken off its names"))
    if any(scope + usual != stored for usual, stored in renamed.items() if stored.startswith(scope)):
        emit(events.Note(f"{as_given(checkpoint.path)}: Keras' layer_normalization is read as LayerNorm"))
    usual_of = {stored: usual for usual, stored in renamed.items()}
    lazy = {usual_of.get(name, name): tensor for name, tensor in checkpoint.lazy.items()}
    return Checkpoint(checkpoint.path, checkpoint.format, lazy, checkpoint.skipped, renamed)


def with_stored_names(checkpoint: Checkpoint) -> Checkpoint:
    lazy = {checkpoint.renamed.get(name, name): tensor for name, tensor in checkpoint.lazy.items()}
    return Checkpoint(checkpoint.path, checkpoint.format, lazy, checkpoint.skipped)


def scopes(names: Iterable[str]) -> list[str]:
    """Each scope that holds a model's layers, with its closing slash. The root is the empty one."""
    return sorted({match[1] or "" for name in names if (match := _LAYER_WEIGHT.fullmatch(name))})

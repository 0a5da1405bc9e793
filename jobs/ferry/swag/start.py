"""Which weights a run starts from. Nothing is left random in silence."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from ferry.runs import buckets
from ferry_convert import Checkpoint, configs, open_model, vocabulary
from ferry_convert.heads import POOLER
from ferry_convert.inventory import some
from ferry_core import events
from ferry_core.errors import UserError, as_given
from ferry_core.swag.config import ADAM_MEAN, ADAM_SQUARE, GLOBAL_STEP, HEAD, HEAD_WEIGHTS
from ferry_core.swag.plan import Plan, Start

HEAD_DEVIATION = 0.02


def resume(path: Path, plan: Plan) -> Start:
    """From a checkpoint of the run itself."""
    checkpoint, shapes = open_model(path), plan.weight_shapes()
    slots = (ADAM_MEAN, ADAM_SQUARE) if plan.job.actions.do_train else ()
    state = {f"{name}/{slot}": shape for slot in slots for name, shape in shapes.items()}
    hint = "give the --model_name that this run was trained with, or another --output_dir"
    _require(checkpoint, {**shapes, **state, GLOBAL_STEP: ()}, plan, hint)
    return Start(path, {}, int(checkpoint[GLOBAL_STEP]))


def begin(model_folder: Path, plan: Plan, emit: events.Emit) -> Start:
    """From `--init_checkpoint` or the model's own weights, at step 0 whatever the checkpoint's was."""
    given, shapes = plan.job.model.init_checkpoint, plan.weight_shapes()
    if given is not None and given.casefold() == "false":
        return Start(None, fresh_weights(shapes, plan))
    checkpoint = open_model(buckets.local_checkpoint(given, emit) if given else model_folder, emit)
    _note_doubts(checkpoint, model_folder, plan, emit)
    # A checkpoint from pre-training has no head, and one saved as a masked language model no pooler either.
    new = [name for name in POOLER if name not in checkpoint]
    if any(checkpoint.shapes.get(name) != shapes[name] for name in HEAD):
        new += HEAD
        if HEAD_WEIGHTS in checkpoint:
            shape = list(checkpoint.shapes[HEAD_WEIGHTS])
            emit(
                events.Note(
                    f"{as_given(checkpoint.path)}: its head {shape} is for another task; not used",
                    warning=True,
                )
            )
    kept = {name: shape for name, shape in shapes.items() if name not in new}
    _require(checkpoint, kept, plan, hint="give the --model_name that these weights belong to")
    return Start(checkpoint.path, fresh_weights(new, plan))


def _note_doubts(checkpoint: Checkpoint, model_folder: Path, plan: Plan, emit: events.Emit) -> None:
    """The model's folder and the flags decide, as they always did, even where the weights know better."""
    place = as_given(checkpoint.path)
    own = vocabulary.own(checkpoint.folders, "bert")
    if own is not None and own != vocabulary.find(model_folder, "bert"):
        way = (
            f" ({own})"
            if isinstance(own, vocabulary.Foreign)
            else "; give its folder as --model_name to use it"
        )
        text = f"the vocabulary of {as_given(model_folder)} is used, but {place} has its own{way}"
        emit(events.Note(text, warning=True))
    config = configs.find(checkpoint.folders[-1], "bert")
    if config and (form := configs.stated_gelu(config)) == "tanh" != plan.job.model.gelu:
        emit(
            events.Note(
                f"{place} was trained with the tanh GELU, so you probably want --gelu={form}", warning=True
            )
        )


def fresh_weights(names: Iterable[str], plan: Plan) -> dict[str, np.ndarray]:
    """Drawn here, from the seed and each name, so that both back ends start from the same."""
    shapes = plan.weight_shapes()

    def draw(name: str) -> np.ndarray:
        if len(shapes[name]) == 1:
            return np.full(shapes[name], name.endswith("/gamma"), np.float32)
        random = np.random.RandomState([plan.job.training.seed, zlib.crc32(name.encode())])
        values = random.standard_normal(shapes[name])
        while (outside := np.abs(values) > 2).any():  # TF's truncated normal
            values[outside] = random.standard_normal(outside.sum())
        deviation = HEAD_DEVIATION if name == HEAD_WEIGHTS else plan.config.initializer_range
        return (values * deviation).astype(np.float32)

    return {name: draw(name) for name in names}


def _require(checkpoint: Checkpoint, shapes: Mapping[str, tuple[int, ...]], plan: Plan, hint: str) -> None:
    for name, shape in shapes.items():
        if checkpoint.shapes.get(name, shape) != shape:
            cause = f"{name} has shape {list(checkpoint.shapes[name])}, and the model's has {list(shape)}"
            raise UserError(cause, checkpoint.path, hint=hint)
    if missing := [name for name in shapes if name not in checkpoint]:
        raise UserError(f"lacks {some(missing)}", checkpoint.path, hint=hint)
    layers = plan.config.num_hidden_layers
    if any(name.startswith(f"bert/encoder/layer_{layers}/") for name in checkpoint):
        raise UserError(f"has more than the model's {layers} layers", checkpoint.path, hint=hint)

"""`ferry convert`: a checkpoint in another format, with whatever that format needs beside it."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from ferry.runs import buckets, folders
from ferry.weights import activations, models
from ferry.weights.activations import Activation
from ferry_convert import (
    Checkpoint,
    bundle,
    configs,
    heads,
    open_checkpoint,
    progress,
    renaming,
    vocabulary,
    write_checkpoint,
)
from ferry_convert.checkpoint import BFLOAT16
from ferry_convert.formats import WRITABLE
from ferry_convert.heads import Head
from ferry_convert.inventory import Inventory, Kind
from ferry_core import events, files
from ferry_core.errors import JobFailed, UserError, as_given, some

AnyPath = str | os.PathLike[str]

_HOLD_A_WHOLE_RUN = ("tf1", "orbax")
_SINGLE_FILE = ("hdf5", "npz")
_FORMAT_BY_NAME = {r"\.ckpt(-\d+)?": "tf1", r"\.orbax": "orbax", r"\.(hdf5|h5)": "hdf5", r"\.npz": "npz"}
_OPENAI_VOCABULARY_SIZES = (50257, 50304)  # nanoGPT pads it to a multiple of 64

_OUTPUT_LAYER = re.compile(r"model/\w*(head|logit|out|unembed|decoder)\w*(/(w|kernel))?")
_HUB_OUTPUT_LAYER = "lm_head.weight"


@dataclass(frozen=True)
class Conversion:
    source: str
    path: str
    format: str
    written: tuple[str, ...]
    left_out: tuple[str, ...]
    heads: int | None
    heads_from: str | None
    architecture: str | None = None  # the class in transformers
    activation: str | None = None  # by transformers' name for it, if the output names one
    activation_from: str | None = None  # None if it was assumed


def convert(
    source: AnyPath,
    destination: AnyPath,
    to: str | None = None,
    *,
    model_name: str | None = None,
    n_head: int | None = None,
    fill_from: AnyPath | None = None,
    gelu: str | None = None,
    keep_names: bool = False,
    on_event: events.Emit = events.ignore,
) -> Conversion:
    """Write `source` as tf1, orbax, hf, hdf5 or npz. It appears whole or not at all, and replaces nothing.

    `model_name` supplies the head count and vocabulary where the source lacks them, and `fill_from` is a
    checkpoint to take missing weights from. `gelu` is erf or tanh. With `keep_names`, a scope such as `module/` stays.
    """
    path, format = _check_destination(destination, to)
    if gelu not in (None, *configs.GELUS):
        raise UserError(f"--gelu is erf or tanh, not {gelu!r}")
    if keep_names and (format == "hf" or fill_from is not None):
        raise UserError("--keep_names goes with neither --to=hf nor --fill_from")
    emit, model_name = on_event, buckets.local_model(model_name, on_event)
    checkpoint = open_checkpoint(buckets.local_checkpoint(source, emit))
    if not checkpoint:
        raise UserError("holds no tensors", checkpoint.path)
    keep_names = keep_names or (format != "hf" and fill_from is None and _is_a_graphs_save(checkpoint))
    checkpoint = renaming.with_usual_names(checkpoint, events.ignore if keep_names else emit)
    if fill_from is not None:
        base = models.open_weights(buckets.local_checkpoint(fill_from, emit), emit)
        checkpoint = _filled(checkpoint, base, emit)
    inventory = models.take_inventory(checkpoint, model_name, n_head, emit)
    inventory.require_whole(hint="--fill_from=MODEL takes missing weights from another checkpoint")
    if format == "hf":
        inventory.require_config()

    is_prefix = format == "tf1" and _format_by_name(path) == "tf1"
    is_folder = format not in _SINGLE_FILE and not (is_prefix and _is_taken(path.parent))
    export = _export(checkpoint, inventory, emit) if format == "hf" else None
    activation = _activation(checkpoint, inventory, format if is_folder else None, gelu, emit)
    kept = _what_fits(checkpoint, inventory, format, export, emit)
    tensors = export.weights if export else renaming.with_stored_names(kept) if keep_names else kept
    tensors = progress.reporting(tensors, f"writing {path}", emit)
    if is_folder:
        tokens = _vocabulary(checkpoint, inventory, model_name, emit)
        prefix = path.name if is_prefix else models.PREFIX.get(inventory.family, "model.ckpt")
        with files.replacing(path.parent if is_prefix else path) as folder:
            _write_folder(folder, tensors, format, prefix)
            _write_side_files(folder, inventory, export, activation, tokens, emit)
    else:
        if inventory.config:
            emit(events.Note(f"{path.name} holds no head count ({inventory.heads}) and no vocabulary"))
        write_checkpoint(path, tensors, format)
    return Conversion(
        source=as_given(checkpoint.path),
        path=str(path),
        format=format,
        written=tuple(tensors if keep_names else kept),
        left_out=(*(name for name in checkpoint if name not in kept), *checkpoint.skipped),
        heads=inventory.heads,
        heads_from=inventory.heads_from,
        architecture=export.head.architecture if export else None,
        activation=activation.name if activation else None,
        activation_from=activation.source if activation else None,
    )


def _is_a_graphs_save(checkpoint: Checkpoint) -> bool:
    """Whether ferry trained it in the user's own graph, which will ask for it by the stored names."""
    saved = folders.readable_job(checkpoint.folders[-1])
    return saved is not None and saved.kind == "graph"


def _activation(
    checkpoint: Checkpoint,
    inventory: Inventory,
    folder_format: str | None,
    gelu: str | None,
    emit: events.Emit,
) -> Activation | None:
    """The one that the output names. transformers' files must name one, and a `bert_config.json` may."""
    if folder_format == "hf":
        found = activations.find(checkpoint, inventory, gelu, emit)
        if not found.is_in_transformers:
            hint = "--gelu=erf or --gelu=tanh exports the weights all the same"
            raise UserError(
                f"has an {found.name}, which ferry cannot name for transformers", found.source, hint=hint
            )
        if found.source is None:
            other = next(form for form in configs.GELUS if form != found.gelu)
            text = f"no graph says which GELU it was trained with: the {found.gelu} form ({found.name}) is assumed"
            emit(
                events.Note(
                    f"{text}, and --gelu={other} chooses the other", warning=inventory.family == "bert"
                )
            )
        return found
    if folder_format and inventory.family == "bert" and inventory.config:
        found = activations.find(checkpoint, inventory, gelu, emit)
        return found if found.source and found.gelu else None
    if gelu:
        emit(events.Note("--gelu has no effect, since this output has no place for it", warning=True))
    return None


def _check_destination(destination: AnyPath, to: str | None) -> tuple[Path, str]:
    if "://" in os.fspath(destination):
        raise UserError("is not on this machine", destination, hint="convert to a local path, then copy it")
    path = Path(destination).expanduser()
    implied = _format_by_name(path)
    format = to or implied
    if format not in WRITABLE:
        raise UserError(f"--to is one of {', '.join(WRITABLE)}" + (f", not {to!r}" if to else ""))
    if implied not in (None, format):
        raise UserError(f"is named as {implied}, but --to is {format}", path)
    if path.suffix == ".safetensors" or path.resolve() == Path.cwd():
        raise UserError("cannot be the destination", path, hint="name a new folder for the checkpoint")
    if _is_taken(path) or Path(f"{path}.index").exists() or (format in _SINGLE_FILE and path.exists()):
        raise UserError("already exists", path, hint="delete it, or choose another name")
    files.check_writable(path.parent)
    return path.resolve() if path.is_symlink() else path, format


def _format_by_name(path: Path) -> str | None:
    return next((format for end, format in _FORMAT_BY_NAME.items() if re.fullmatch(end, path.suffix)), None)


def _is_taken(path: Path) -> bool:
    """Whether a new folder cannot take this place."""
    return path.exists() and (not path.is_dir() or any(path.iterdir()) or path.samefile(Path.cwd()))


def _filled(checkpoint: Checkpoint, base: Checkpoint, emit: events.Emit) -> Checkpoint:
    weights = models.take_inventory(base, None, None, events.ignore).names(Kind.WEIGHT)
    gaps = {name: base.lazy[name] for name in weights if name not in checkpoint}
    shared = [name for name in weights if name in checkpoint]
    if not shared or any(checkpoint.shapes[name] != base.shapes[name] for name in shared):
        raise UserError(
            f"is another model than {as_given(checkpoint.path)}, so it cannot fill its gaps", base.path
        )
    if gaps:
        emit(events.Note(f"taken from {as_given(base.path)}: {some(gaps)}", warning=True))
    return checkpoint.holding(checkpoint.lazy | gaps)


def _what_fits(
    checkpoint: Checkpoint, inventory: Inventory, format: str, export: Export | None, emit: events.Emit
) -> Checkpoint:
    """The tensors that `format` holds. The user hears of all the others."""
    # Nothing tells the weights of an unfamiliar model from its other tensors, so all of them are kept.
    weights = Kind.UNKNOWN if inventory.family == "unknown" else Kind.WEIGHT
    kinds = list(Kind) if format in _HOLD_A_WHOLE_RUN else [weights]
    kept = (
        checkpoint.only(name for name in checkpoint if name in export.sources)
        if export
        else checkpoint.only(inventory.names(*kinds))
    )
    for kind in Kind:
        names = [name for name in inventory.names(kind) if not (export and name in kept)]
        if names and export and kind is Kind.WEIGHT:
            emit(
                events.Note(
                    f"left out, since {export.head.architecture} has no use for them: {some(names, 2)}"
                )
            )
        elif names and kind not in kinds:
            emit(
                events.Note(
                    f"{format} holds only weights; left out, as {kind}: {some(names, 2)}", warning=True
                )
            )
        elif names and kind is Kind.UNKNOWN:
            emit(events.Note(f"copied without knowing what they are: {some(names, 2)}"))
    for reason in sorted(set(checkpoint.skipped.values())):
        names = [name for name, why in checkpoint.skipped.items() if why == reason]
        emit(events.Note(f"left out, as {reason}: {some(names, 2)}"))
    if format in _SINGLE_FILE and any(tensor.dtype == BFLOAT16 for tensor in kept.lazy.values()):
        emit(events.Note(f"{format} has no bfloat16: those tensors are widened to float32, exactly"))
    return kept


def _vocabulary(
    checkpoint: Checkpoint, inventory: Inventory, model_name: str | None, emit: events.Emit
) -> vocabulary.Vocabulary | vocabulary.Foreign | None:
    if inventory.family == "unknown":
        return None
    size = inventory.sizes["n_vocab" if inventory.family == "gpt2" else "vocab_size"]
    local = models.local_folder(model_name) if model_name else None
    found = vocabulary.own([*checkpoint.folders, *filter(None, [local])], inventory.family, emit)
    if isinstance(found, vocabulary.Foreign):
        text = f"ferry cannot use the model's own vocabulary ({found}): it is copied, and no other is written"
        emit(events.Note(text, warning=True))
        return found
    if found is None and model_name:
        found = models.find_vocabulary(model_name, inventory.family, emit)
    elif found is None and inventory.family == "gpt2" and size in _OPENAI_VOCABULARY_SIZES:
        with contextlib.suppress(UserError, JobFailed):  # nobody asked for a download, so none may fail
            found = models.find_vocabulary("117M", "gpt2", emit)
            emit(events.Note(f"the vocabulary is taken to be OpenAI's, from its size of {size}"))
    if found and len(found) <= size:
        return found
    cause = f"the one found has {len(found)} tokens, and the model {size}" if found else "none was found"
    emit(events.Note(f"no vocabulary is written, since {cause}; --model_name can supply it", warning=True))
    return None


def _write_folder(folder: Path, tensors: Checkpoint, format: str, prefix: str) -> None:
    write_checkpoint(folder / prefix if format == "tf1" else folder, tensors, format)
    if format == "tf1":
        bundle.write_state_file(folder / prefix)


def _write_side_files(
    folder: Path,
    inventory: Inventory,
    export: Export | None,
    activation: Activation | None,
    tokens: vocabulary.Vocabulary | vocabulary.Foreign | None,
    emit: events.Emit,
) -> None:
    if isinstance(tokens, vocabulary.Foreign):
        tokens.write(folder)
        tokens = None
    if export and activation:
        config = inventory.require_config()
        configs.write_for_hub(folder, config, export.head, tokens, activation.name, activation.epsilon)
        return
    if tokens:
        tokens.write(folder)
    if inventory.config:
        configs.write(folder, inventory.config, activation.gelu if activation else None)
    elif inventory.family != "unknown":
        missing = configs.OWN_FILE[inventory.family]
        emit(
            events.Note(
                f"no {missing} is written: give the head count by --n_head or --model_name", warning=True
            )
        )


@dataclass(frozen=True)
class Export:
    head: Head
    weights: Checkpoint  # under the names that the Hub's writer takes
    sources: frozenset[str]  # the checkpoint's names for them


def _export(checkpoint: Checkpoint, inventory: Inventory, emit: events.Emit) -> Export:
    weights = checkpoint.only(inventory.names(Kind.WEIGHT))
    if inventory.family == "gpt2":
        return _gpt2_export(checkpoint, weights, inventory, emit)
    head = heads.find(checkpoint.shapes)
    if absent := [name for name in head.weights if name not in checkpoint]:
        text = f"{head.architecture} also has {some(absent)}, which transformers will start at random"
        emit(events.Note(text, warning=True))
    if others := [name for name in weights if name in heads.WEIGHTS and name not in head.weights]:
        emit(events.Note(f"written too, for other classes than {head.architecture}: {some(others, 2)}"))
    if head.weights == heads.SPAN and not others:  # Google's script makes a pooler, and never uses it
        weights = weights.only(name for name in weights if name not in heads.POOLER)
    return Export(head, weights, frozenset(weights))


def _gpt2_export(
    checkpoint: Checkpoint, weights: Checkpoint, inventory: Inventory, emit: events.Emit
) -> Export:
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

"""GPT-2 and BERT as Flax NNX modules to load, change, train and save. docs/flax.md is the manual.

Only the names in `__all__` are public.
"""

from __future__ import annotations

import dataclasses
import hashlib
import os
import warnings
from pathlib import Path
from typing import Any

import optax
from flax import nnx

from ferry.runs import buckets, folders
from ferry.weights import edits, models
from ferry.weights.activations import Activation
from ferry_convert import Checkpoint, families, heads, vocabulary
from ferry_convert.inventory import Kind
from ferry_core import events, files, textfiles
from ferry_core.errors import JobFailed, UserError, as_given, some
from ferry_core.swag import config as bert_names
from ferry_jax import modules
from ferry_jax.gpt2.model import GPT2, GPT2Config
from ferry_jax.gpt2.optimizers import tf1_adafactor, tf1_adam, tf1_adamw
from ferry_jax.swag.model import (
    BERT,
    BERTClassifier,
    BERTConfig,
    BERTMultipleChoice,
    BERTPretraining,
    BERTSpan,
)
from ferry_jax.swag.optimizers import bert_adam

__all__ = [
    "BERT",
    "GPT2",
    "BERTClassifier",
    "BERTConfig",
    "BERTMultipleChoice",
    "BERTPretraining",
    "BERTSpan",
    "GPT2Config",
    "bert_adam",
    "load",
    "save",
    "tf1_adafactor",
    "tf1_adam",
    "tf1_adamw",
]

_RECEIPT, _FORMAT = "ferry-flax.json", 1  # lists what `save` wrote, which is all that it may replace


@dataclasses.dataclass(frozen=True)
class _Vocabulary:
    """Rides on a module as a static attribute, which jit must be able to hash and compare."""

    digest: str
    tokens: vocabulary.Vocabulary | vocabulary.Foreign = dataclasses.field(compare=False, repr=False)


def load(
    source: str | os.PathLike[str],
    *,
    optimizer: optax.GradientTransformation | None = None,
    wrt: nnx.filterlib.Filter = nnx.Param,
    head: bool = True,
    model_name: str | None = None,
    n_head: int | None = None,
    **config: Any,
) -> Any:
    """The model in a checkpoint of any format, in a run's folder, or of a name such as `117M`.

    With `optimizer`, the result is the model and an `nnx.Optimizer` for the weights in `wrt`, which goes on
    from the stored state. A BERT has the head that it was saved with, or without `head` none. `model_name` and
    `n_head` supply what the source does not record. Other keywords replace fields of the model's config.
    """
    checkpoint = models.open_weights(buckets.local_checkpoint(source, _listen), _listen)
    model_name = buckets.local_model(model_name, _listen)
    inventory = models.take_inventory(checkpoint, model_name, n_head, _listen)
    is_scored = head and bert_names.HEAD_WEIGHTS in checkpoint  # through the pooler, which must then be there
    needed = tuple(name for name in inventory.missing if is_scored or not name.startswith(modules.OPTIONAL))
    stated = dataclasses.replace(inventory, missing=needed).require_config()
    recorded = edits.require_loadable(checkpoint, inventory, _listen)
    if head and heads.find(checkpoint.shapes).architecture == "BertForTokenClassification":
        hint = "head=False loads the BERT alone"
        raise UserError("has a head on each token, for which there is no module", checkpoint.path, hint=hint)
    if unknown := inventory.names(Kind.UNKNOWN):
        _warn(f"{as_given(checkpoint.path)}: the model has no place for {some(unknown)}")
    family = families.BY_NAME[inventory.family]
    stored = {**dataclasses.asdict(stated), **_settings_of_run(checkpoint, recorded)}
    model = modules.restore(modules.configure(family, stored, config), checkpoint, head, _listen)

    tokens = vocabulary.own(checkpoint.folders, family.name, _listen)
    if model_name and not tokens:
        tokens = models.find_vocabulary(model_name, family.name)
    if tokens:
        modules.body_of(model).vocabulary = _Vocabulary(
            hashlib.sha256(repr(tokens).encode()).hexdigest()[:16], tokens
        )
    if optimizer is None:
        return model
    return model, modules.restore_optimizer(nnx.Optimizer(model, optimizer, wrt=wrt), model, checkpoint)


def _warn(text: str) -> None:
    warnings.warn(text, stacklevel=2)


def _listen(event: events.Event) -> None:
    if isinstance(event, events.Note) and event.warning:
        _warn(event.text)


def _settings_of_run(checkpoint: Checkpoint, recorded: Activation | None) -> dict[str, Any]:
    """The fields of a config that no tensor shows, from the run's graph, flags or configuration."""
    settings: dict[str, Any] = (
        {"gelu": recorded.gelu, "layer_norm_epsilon": recorded.epsilon} if recorded else {}
    )
    if saved := folders.readable_job(checkpoint.folders[-1]):
        rate = saved.flags.get("dropout")
        if saved.kind == "gpt2":
            own = {name: saved.flags.get(name) for name in ("attn_dropout", "res_dropout")}
            settings |= {name: rate if own[name] is None else own[name] for name in own}
            settings["embd_dropout"] = saved.flags.get("embd_dropout")
        elif saved.kind == "swag":
            settings |= {"hidden_dropout_prob": rate, "attention_probs_dropout_prob": rate}
    return {name: value for name, value in settings.items() if value is not None}


def save(model: nnx.Module, folder: str | os.PathLike[str], *, model_name: str | None = None) -> Path:
    """Write a model's folder, in OpenAI's or Google's layout, that every command takes as `--model_name`.

    The sizes are those of the module as it now is. The vocabulary is that of `model_name`, or else the one that
    the model was loaded with. A folder that `save` wrote is replaced; any other must be new or empty. A model that
    would compute something else once loaded again is refused.
    """
    path = _check_destination(folder)
    family, config, tensors = modules.to_checkpoint(model, path)
    carried = getattr(modules.body_of(model), "vocabulary", None)
    tokens = carried and carried.tokens
    if model_name:
        tokens = models.find_vocabulary(buckets.local_model(model_name, _listen), family.name, _listen)
    rows = getattr(config, "n_vocab" if family is families.GPT2 else "vocab_size")
    if not isinstance(tokens, vocabulary.Foreign) and (not tokens or len(tokens) > rows):
        cause = "has fewer tokens than its vocabulary" if tokens else "has no vocabulary"
        _warn(f"{path}: the model {cause}, so none is saved; model_name= supplies one")
        tokens = None

    replaced = path.with_name(f".{path.name}.{os.getpid()}.old")
    try:
        with files.replacing(path) as scratch:
            models.write_folder(
                scratch, tensors, family.name, config, tokens, modules.body_of(model).config.gelu
            )
            written = sorted(file.name for file in scratch.iterdir())
            files.write_json(scratch / _RECEIPT, {"format": _FORMAT, "files": written})
            files.flush_to_disk(scratch)
            if path.exists():
                path.rename(replaced)
    except OSError as error:
        raise JobFailed(f"{path}: could not save ({error.strerror})") from error
    finally:
        if replaced.exists() and not path.exists():
            replaced.rename(path)
    files.remove(replaced)
    return path


def _check_destination(folder: str | os.PathLike[str]) -> Path:
    path = Path(folder).expanduser()
    path = path.resolve() if path.is_symlink() else path
    files.check_is_local(path)
    files.check_writable(path.parent)
    if path.resolve() == Path.cwd() or path.is_file():
        raise UserError("cannot become a model's folder", path, hint="name a new folder")
    receipt = textfiles.read_json(path / _RECEIPT) if (path / _RECEIPT).is_file() else {}
    own = [_RECEIPT, *receipt.get("files", ())] if receipt.get("format") == _FORMAT else []
    if others := sorted(file.name for file in path.glob("*") if file.name not in own):
        raise UserError(f"holds {some(others)}, which `save` did not write", path, hint="name a new folder")
    return path

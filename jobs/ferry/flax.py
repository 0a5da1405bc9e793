"""GPT-2 and BERT as Flax NNX modules to load, change, train and save. docs/flax.md is the manual.

Only the names in `__all__` are public.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from ferry.runs import buckets, folders
from ferry.weights import edits, models
from ferry.weights.activations import Activation
from ferry_convert import Checkpoint, configs, families, heads, vocabulary
from ferry_convert.checkpoint import LazyTensor
from ferry_convert.inventory import Kind
from ferry_core import events, files, textfiles
from ferry_core.errors import JobFailed, UserError, as_given, some
from ferry_core.gpt2.hparams import OPTIMIZER_STEP
from ferry_core.gpt2.plan import updates_seen
from ferry_core.swag import config as bert_names
from ferry_jax import equivalence, weights
from ferry_jax.gpt2.model import GPT2, GPT2Config
from ferry_jax.gpt2.optimizers import SLOTS, AdafactorState, tf1_adafactor, tf1_adam, tf1_adamw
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
_CONFIGS: dict[str, Any] = {"gpt2": GPT2Config, "bert": BERTConfig}
# What a checkpoint may lack. The Hub's masked language models and span models are saved without them.
_OPTIONAL = ("bert/pooler/", "cls/seq_relationship/")
_BERT_SLOTS = {"mu": bert_names.ADAM_MEAN, "nu": bert_names.ADAM_SQUARE}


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
    needed = tuple(name for name in inventory.missing if is_scored or not name.startswith(_OPTIONAL))
    stated = dataclasses.replace(inventory, missing=needed).require_config()
    recorded = edits.require_loadable(checkpoint, inventory, _listen)
    if head and heads.find(checkpoint.shapes).architecture == "BertForTokenClassification":
        hint = "head=False loads the BERT alone"
        raise UserError("has a head on each token, for which there is no module", checkpoint.path, hint=hint)
    if unknown := inventory.names(Kind.UNKNOWN):
        _warn(f"{as_given(checkpoint.path)}: the model has no place for {some(unknown)}")
    family = families.BY_NAME[inventory.family]
    chosen = _config(family, {**dataclasses.asdict(stated), **_settings_of_run(checkpoint, recorded)}, config)
    model = _with_weights(functools.partial(_build, chosen, checkpoint.shapes if head else {}), checkpoint)

    tokens = vocabulary.own(checkpoint.folders, family.name, _listen)
    if model_name and not tokens:
        tokens = models.find_vocabulary(model_name, family.name)
    if tokens:
        _body(model).vocabulary = _Vocabulary(hashlib.sha256(repr(tokens).encode()).hexdigest()[:16], tokens)
    if optimizer is None:
        return model
    return model, _resumed(nnx.Optimizer(model, optimizer, wrt=wrt), _table(model), checkpoint)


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


def _config(family: families.Family, stored: Mapping[str, Any], given: Mapping[str, Any]) -> Any:
    sizes = (*family.axes, family.depth, family.heads)
    free = [field.name for field in dataclasses.fields(_CONFIGS[family.name]) if field.name not in sizes]
    if refused := [name for name in given if name not in free]:
        raise UserError(f"load cannot set {some(refused)}", hint=f"for this model it sets {', '.join(free)}")
    if given.get("gelu", "erf") not in ("erf", "tanh"):
        raise UserError(f"gelu is erf or tanh, not {given['gelu']!r}")
    return _CONFIGS[family.name](**{**stored, **given})


def _build(config: GPT2Config | BERTConfig, shapes: Mapping[str, tuple[int, ...]], rngs: nnx.Rngs) -> Any:
    """A new model, with the head that `shapes` show."""
    if isinstance(config, GPT2Config):
        return GPT2(config, rngs=rngs)
    bert = BERT(config, rngs=rngs)
    if shapes.get(bert_names.HEAD_WEIGHTS):
        labels = shapes[bert_names.HEAD_WEIGHTS][0]
        return BERTMultipleChoice(bert, rngs=rngs) if labels == 1 else BERTClassifier(bert, labels, rngs=rngs)
    if "cls/squad/output_weights" in shapes:
        return BERTSpan(bert, rngs=rngs)
    return BERTPretraining(bert, rngs=rngs) if "cls/predictions/output_bias" in shapes else bert


def _body(model: Any) -> Any:
    return getattr(model, "bert", model)


def _table(model: Any) -> Mapping[str, weights.Stored]:
    """By attributes, not by class, so that a copy of a model's file is served too."""
    if hasattr(model, "wte"):
        return weights.GPT2
    return weights.BERT_WITH_HEAD if hasattr(model, "bert") else weights.BERT


def _with_weights(build: Callable[[nnx.Rngs], Any], checkpoint: Checkpoint) -> Any:
    shapes = weights.shapes_of(build)
    table, fresh = _table(shapes), {}
    wanted = weights.named(shapes, table)
    if absent := [name for name in wanted if name not in checkpoint and name.startswith(_OPTIONAL)]:
        _warn(f"{as_given(checkpoint.path)} lacks {some(absent)}, which are left untrained")

        @jax.jit  # so that the weights that are not returned are never drawn
        def draw() -> dict[str, jax.Array]:
            drawn = weights.named(build(nnx.Rngs(0)), table)
            return {name: drawn[name][1] for name in absent}

        fresh = draw()

    def weight(stored: weights.Stored, like: Any) -> jax.Array:
        return fresh[stored.name] if stored.name in fresh else _read(checkpoint, stored, like)

    return weights.map_stored(weight, shapes, table)


def _read(checkpoint: Checkpoint, stored: weights.Stored, like: Any, hint: str | None = None) -> jax.Array:
    if stored.name not in checkpoint:
        raise UserError(f"lacks {stored.name}", checkpoint.path, hint=hint)
    found, shape = checkpoint.shapes[stored.name], stored.shape(like)
    if found != shape:
        raise UserError(f"{stored.name} has shape {list(found)}, not {list(shape)}", checkpoint.path)
    return jnp.array(stored.from_tf1(checkpoint[stored.name]), like.dtype)


def _resumed(optimizer: nnx.Optimizer, table: Mapping[str, weights.Stored], checkpoint: Checkpoint) -> Any:
    """Slots, and the count of updates that they have seen, go to Adam or Adafactor. Schedules get the step."""
    hint = "leave out `optimizer` to start one from zero, or give `wrt` the weights that the run trained"
    # GPT-2's optimizers count their own updates, which may be fewer than the run's steps. BERT's does not.
    counts_updates = OPTIMIZER_STEP in checkpoint or "beta2_power" in checkpoint
    updates = updates_seen(checkpoint) if counts_updates else None
    steps = (checkpoint[name] for name in ("ferry/step", bert_names.GLOBAL_STEP) if name in checkpoint)
    step = next(steps, updates)
    if step is None:
        raise UserError("holds no optimizer's state", checkpoint.path, hint="leave out `optimizer`")
    is_berts = any(name.endswith(f"/{bert_names.ADAM_MEAN}") for name in checkpoint)

    def slot(field: str, stored: weights.Stored, like: jax.Array) -> jax.Array:
        name = f"{stored.name}/{(SLOTS | _BERT_SLOTS if is_berts else SLOTS)[field]}"
        return _read(checkpoint, stored._replace(name=name), like, hint) if like.ndim else like

    def has_slots(state: Any) -> bool:
        return isinstance(state, optax.ScaleByAdamState | AdafactorState)

    def restore(path: jax.tree_util.KeyPath, state: Any) -> Any:
        if not has_slots(state):
            return jnp.full_like(state, step) if weights.attribute(path).split(".")[-1] == "count" else state
        count = jax.tree.map(lambda x: jnp.full_like(x, step if updates is None else updates), state.count)
        fields = zip(state._fields[1:], state[1:], strict=True)
        slots = {field: weights.map_stored(functools.partial(slot, field), x, table) for field, x in fields}
        return state._replace(count=count, **slots)

    optimizer.opt_state = nnx.data(jax.tree.map_with_path(restore, optimizer.opt_state, is_leaf=has_slots))
    optimizer.step[...] = jnp.full_like(optimizer.step[...], step)
    return optimizer


def save(model: nnx.Module, folder: str | os.PathLike[str], *, model_name: str | None = None) -> Path:
    """Write a model's folder, in OpenAI's or Google's layout, that every command takes as `--model_name`.

    The sizes are those of the module as it now is. The vocabulary is that of `model_name`, or else the one that
    the model was loaded with. A folder that `save` wrote is replaced; any other must be new or empty. A model that
    would compute something else once loaded again is refused.
    """
    path = _check_destination(folder)
    named = weights.named(model, _table(model))
    tensors = Checkpoint(path, "tf1", {name: _lazy(*each) for name, each in named.items()})
    family, config = _measure(model, tensors.shapes)
    _check_arithmetic(model, family, config, named)
    carried = getattr(_body(model), "vocabulary", None)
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
            models.write_folder(scratch, tensors, family.name, config, tokens, _body(model).config.gelu)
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


def _lazy(stored: weights.Stored, weight: Any) -> LazyTensor:
    return LazyTensor(stored.shape(weight), np.dtype("f4"), lambda: stored.to_tf1(np.asarray(weight, "f4")))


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


def _measure(model: Any, shapes: Mapping[str, tuple[int, ...]]) -> tuple[families.Family, configs.Config]:
    """The configuration that these shapes have, if together they make a whole model."""
    family = families.recognise(shapes)
    if family is None:
        raise UserError("the model has no layer of a GPT-2 or a BERT")
    stock, body = _CONFIGS[family.name](), _body(model)
    parts = [module.config for _, module in nnx.iter_modules(body) if hasattr(module, "config")]
    if len(counts := {getattr(part, family.heads) for part in parts}) > 1:
        raise UserError(f"the model's layers differ in their heads: {sorted(counts)}")
    fields = {field.name: getattr(body.config, field.name) for field in dataclasses.fields(family.config())}
    config = family.config(**fields | family.measure(shapes))
    whole = weights.shapes_of(functools.partial(_build, dataclasses.replace(stock, **vars(config)), shapes))
    expected = {name: stored.shape(x) for name, (stored, x) in weights.named(whole, _table(whole)).items()}
    for name, shape in expected.items():
        if shapes.get(name) != shape:
            found = f"has shape {list(shapes[name])}" if name in shapes else "is missing"
            raise UserError(f"the model's {name} {found}, where its other weights imply {list(shape)}")
    if extra := [name for name in shapes if name not in expected]:
        raise UserError(f"the model has {some(extra)}, and a checkpoint holds only one whole head")
    return family, config


def _check_arithmetic(
    model: Any,
    family: families.Family,
    config: configs.Config,
    named: Mapping[str, tuple[weights.Stored, Any]],
) -> None:
    """Refuse a model that is not the one which its folder would describe."""
    own, hint = _body(model).config, "a model's folder cannot record that, so save the model with Orbax"
    kept = {"dtype": own.dtype, "precision": own.precision}  # which only round
    kept |= {"gelu": own.gelu} if family is families.BERT else {}
    described = _CONFIGS[family.name](**vars(config), **kept)
    for path, module in nnx.iter_modules(model):
        settings = vars(getattr(module, "config", described))
        if isinstance(module, nnx.LayerNorm):
            settings = {"layer_norm_epsilon": module.epsilon}
        for name in ("layer_norm_epsilon", "gelu", "hidden_act"):
            if name in settings and settings[name] != getattr(described, name):
                place = ".".join(map(str, ("model", *path)))
                cause = f"{place} has {name}={settings[name]!r}, not {getattr(described, name)!r}"
                raise UserError(cause, hint=hint)

    shapes = {name: stored.shape(weight) for name, (stored, weight) in named.items()}
    blank = weights.shapes_of(functools.partial(_build, described, shapes))
    stock = weights.map_stored(lambda stored, _: named[stored.name][1], blank, _table(blank))
    if not equivalence.agree(model, stock, *_whole_row(described)):
        raise UserError(
            "the model's code computes something else than the stock model with its weights", hint=hint
        )


def _whole_row(config: GPT2Config | BERTConfig) -> tuple[np.ndarray, ...]:
    """Inputs of the full length, at which an edit such as local attention shows."""
    random = np.random.RandomState(0)
    if isinstance(config, GPT2Config):
        return (random.randint(config.n_vocab, size=(1, config.n_ctx)),)
    places = np.arange(config.max_position_embeddings)[None]
    ids = random.randint(config.vocab_size, size=places.shape)
    return ids, places < places.size * 3 / 4, places * config.type_vocab_size // places.size

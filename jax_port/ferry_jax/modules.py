"""GPT-2 and BERT as Flax modules, from a checkpoint and back. `ferry.flax` finds the files."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from ferry_convert import Checkpoint, configs, families
from ferry_convert.checkpoint import LazyTensor
from ferry_core import events
from ferry_core.errors import UserError, as_given, some
from ferry_core.gpt2.hparams import OPTIMIZER_STEP
from ferry_core.gpt2.plan import updates_seen
from ferry_core.swag import config as bert_names
from ferry_jax import weights
from ferry_jax.gpt2.model import GPT2, GPT2Config
from ferry_jax.gpt2.optimizers import SLOTS, AdafactorState
from ferry_jax.swag.model import (
    BERT,
    BERTClassifier,
    BERTConfig,
    BERTMultipleChoice,
    BERTPretraining,
    BERTSpan,
)

_CONFIGS: dict[str, Any] = {"gpt2": GPT2Config, "bert": BERTConfig}
# What a checkpoint may lack. The Hub's masked language models and span models are saved without them.
OPTIONAL = ("bert/pooler/", "cls/seq_relationship/")
_BERT_SLOTS = {"mu": bert_names.ADAM_MEAN, "nu": bert_names.ADAM_SQUARE}
_TOLERANCE = 1e-5  # of the largest output: what another order of float32 sums may change


def configure(family: families.Family, stored: Mapping[str, Any], given: Mapping[str, Any]) -> Any:
    """The Flax model's config. The user's `given` fields may replace any but the sizes."""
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


def body_of(model: Any) -> Any:
    """A BERT without its head, or a GPT-2."""
    return getattr(model, "bert", model)


def _table(model: Any) -> Mapping[str, weights.Stored]:
    """By attributes, not by class, so that a copy of a model's file is served too."""
    if hasattr(model, "wte"):
        return weights.GPT2
    return weights.BERT_WITH_HEAD if hasattr(model, "bert") else weights.BERT


def restore(config: GPT2Config | BERTConfig, checkpoint: Checkpoint, head: bool, emit: events.Emit) -> Any:
    """The model with the checkpoint's weights. With `head`, a BERT has the one that it was saved with."""
    build = functools.partial(_build, config, checkpoint.shapes if head else {})
    shapes = weights.shapes_of(build)
    table, fresh = _table(shapes), {}
    wanted = weights.named(shapes, table)
    if absent := [name for name in wanted if name not in checkpoint and name.startswith(OPTIONAL)]:
        emit(
            events.Note(
                f"{as_given(checkpoint.path)} lacks {some(absent)}, which are left untrained", warning=True
            )
        )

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


def restore_optimizer(optimizer: nnx.Optimizer, model: Any, checkpoint: Checkpoint) -> Any:
    """Slots, and the count of updates that they have seen, go to Adam or Adafactor. Schedules get the step."""
    table = _table(model)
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

    def fill(path: jax.tree_util.KeyPath, state: Any) -> Any:
        if not has_slots(state):
            return jnp.full_like(state, step) if weights.attribute(path).split(".")[-1] == "count" else state
        count = jax.tree.map(lambda x: jnp.full_like(x, step if updates is None else updates), state.count)
        fields = zip(state._fields[1:], state[1:], strict=True)
        slots = {field: weights.map_stored(functools.partial(slot, field), x, table) for field, x in fields}
        return state._replace(count=count, **slots)

    optimizer.opt_state = nnx.data(jax.tree.map_with_path(fill, optimizer.opt_state, is_leaf=has_slots))
    optimizer.step[...] = jnp.full_like(optimizer.step[...], step)
    return optimizer


def to_checkpoint(model: Any, path: Path) -> tuple[families.Family, configs.Config, Checkpoint]:
    """The model as a folder holds it. Refuses one that would compute something else once loaded again."""
    named = weights.named(model, _table(model))
    tensors = Checkpoint(path, "tf1", {name: _lazy(*each) for name, each in named.items()})
    family, config = _measure(model, tensors.shapes)
    _check_arithmetic(model, family, config, named)
    return family, config, tensors


def _lazy(stored: weights.Stored, weight: Any) -> LazyTensor:
    return LazyTensor(stored.shape(weight), np.dtype("f4"), lambda: stored.to_tf1(np.asarray(weight, "f4")))


def _measure(model: Any, shapes: Mapping[str, tuple[int, ...]]) -> tuple[families.Family, configs.Config]:
    """The configuration that these shapes have, if together they make a whole model."""
    family = families.recognise(shapes)
    if family is None:
        raise UserError("the model has no layer of a GPT-2 or a BERT")
    stock, body = _CONFIGS[family.name](), body_of(model)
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
    own, hint = body_of(model).config, "a model's folder cannot record that, so save the model with Orbax"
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
    if not _agree(model, stock, *_whole_row(described)):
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


def _agree(model: Callable[..., Any], reference: Callable[..., Any], *inputs: np.ndarray) -> bool:
    """Models that trace to the same program need not run. Others must give the same outputs for `inputs`."""
    try:
        traced = jax.make_jaxpr(model)(*inputs)
    except TypeError:  # it takes other inputs
        return False
    expected = jax.make_jaxpr(reference)(*inputs)
    if traced.out_avals != expected.out_avals:
        return False
    if str(traced) == str(expected) and all(map(_are_equal, traced.consts, expected.consts)):
        return True
    outputs = zip(jax.tree.leaves(model(*inputs)), jax.tree.leaves(reference(*inputs)), strict=True)
    return all(
        np.allclose(found, wanted, rtol=0, atol=_TOLERANCE * np.abs(wanted).max(), equal_nan=True)
        for found, wanted in outputs
    )


def _are_equal(one: Any, other: Any) -> bool:
    return one is other or np.array_equal(one, other)

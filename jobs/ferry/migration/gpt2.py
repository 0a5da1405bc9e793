"""Migrate a GPT-2 run."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ferry.gpt2 import prepare, presets
from ferry.migration import trainers
from ferry.migration.old import NewRun, OldRun, count_heads
from ferry.runs import folders
from ferry.weights import models
from ferry_convert import configs, families, open_model, progress, vocabulary, write_checkpoint
from ferry_convert.checkpoint import Checkpoint, LazyTensor
from ferry_convert.inventory import Inventory, Kind
from ferry_core import checkpoints, events, options
from ferry_core.accelerators import Accelerator
from ferry_core.errors import UserError, as_given, some
from ferry_core.gpt2 import job as groups
from ferry_core.gpt2.hparams import OPTIMIZER_STEP, Hparams
from ferry_core.gpt2.member import optimizer_shapes
from ferry_core.gpt2.plan import Plan, starting_tensors
from ferry_core.gpt2.swarm_options import Swarm
from ferry_graph.analysis.anatomy import Anatomy, Differs
from ferry_parity.trainers import gpt2_graph

RANDOM_TOKENS = "parity/random-tokens.npz"
# Parity keeps every activation, on a CPU. A smaller batch of shorter windows runs the same code.
PARITY_LIMITS = {"batch_size": 2, "accumulate_gradients": 2, "sample_ctx": 128}

_DEAD_GROUPS = (Swarm, groups.Cores, groups.Tf1, groups.Debugging)
_DEAD = {flag.name for group in _DEAD_GROUPS for flag in options.declared(group)} | {"save_on_ctrlc"}
_REPLACED = {"run_name", "backend", "restore_from", "fresh_model", "truncate_weights"}
_SIZES = ("n_ctx", "n_embd", "n_head", "n_layer")
_ABOUT_THE_START = {"model_name", "fill_missing", *_SIZES}
_ONCE_IDLE = {"accumulate_gradients", "learning_rate_initial_step"}  # those that change the arithmetic
_OF_TRAINING_ONLY = (groups.Saving, groups.Validation, groups.Samples)


def migrate(
    old: OldRun,
    anatomy: Anatomy | None,
    folder: Path,
    name: str,
    target: Accelerator | None,
    emit: events.Emit,
) -> NewRun:
    """Fill `folder`, which the user's commands will call `name`. Raises `Differs` if the graph is another model."""
    recorded = gpt2_graph.settings(anatomy, old.checkpoint) if anatomy else {}
    flags = _old_flags(old, recorded, emit)
    model = old.find_model(flags.get("model_name", groups.Model.model_name), "gpt2", emit)
    inventory = _inventory(old, flags, model, emit)
    assert isinstance(inventory.config, Hparams)
    left_behind = old.left_behind(inventory.names(Kind.UNKNOWN))
    if anatomy and left_behind:
        raise Differs(f"its checkpoint has weights that ferry's model lacks: {some(left_behind)}")
    kept = {flag: value for flag, value in flags.items() if flag not in _ABOUT_THE_START}
    data, on_hand = _find_data(old, kept, emit)

    trial = data if on_hand else _random_tokens(folder, inventory.config, emit)
    start = {"restore_from": old.checkpoint.path, "fill_missing": flags.get("fill_missing", False)}
    start |= {size: getattr(inventory.config, size) for size in _SIZES} | (
        {"model_name": model} if model else {}
    )
    plan, tokens = _plan(_without_data(kept) | trial | start, emit)
    agreement = gpt2_graph.compare(anatomy, plan, recorded, emit) if anatomy else None
    if tokens and "dataset" in data:
        data["dataset"] = old.read_as_it_was(data["dataset"], tokens, folder, name, emit)
    kept |= data | _implied(plan.job, kept, recorded) | _placement(plan.job.data.batch_size, target, emit)
    continuing = {"backend": "jax", "run_name": name, "restore_from": name, **kept}
    _write(plan, folder, continuing, f"migrated from {as_given(old.checkpoint.path)}", emit)
    places = [*old.checkpoint.folders, *filter(None, [model and models.local_folder(model), tokens])]
    if words := vocabulary.own(map(Path, places), "gpt2", emit):
        words.write(folder)

    compared = kept if on_hand else _without_data(kept) | {"dataset": f"{name}/{RANDOM_TOKENS}"}
    heads_from = old.source_of("n_head") if inventory.heads_from == "--n_head" else inventory.heads_from
    return NewRun(
        kind="gpt2",
        step=plan.start.position.step,
        heads=plan.hparams.n_head,
        heads_from=as_given(anatomy.graph.path) if anatomy and "n_head" in recorded else str(heads_from),
        flags=continuing,
        parity_flags={"restore_from": name, **_for_parity(compared, plan.hparams)},
        dropped=tuple(flag for flag in old.names if flag not in continuing),
        lost=tuple(_lost(old, plan, inventory, words)),
        agreement=agreement,
        left_behind=left_behind,
    )


def _old_flags(old: OldRun, recorded: Mapping[str, Any], emit: events.Emit) -> dict[str, Any]:
    """From the first of: `ferry migrate`'s flags, the graph, the script, the old trainer's defaults."""
    trainer, heads = old.trainer, recorded.get("n_head")
    if heads and "n_head" in old.given and old.stated("n_head") not in (-1, heads):
        raise UserError(
            f"has {heads} attention heads, and --n_head is {old.given['n_head']}",
            old.checkpoint.path,
        )
    flags = old.under(recorded, _DEAD | _REPLACED, emit)
    if config := flags.pop("config", None):
        flags = {name: value for name, value in presets.read(config).items() if name not in _REPLACED} | flags
    idle = sorted(flags.keys() & _ONCE_IDLE - {*old.given, *recorded})
    if idle and old.launch and old.launch.program == "train_multi.py":
        flags = {name: value for name, value in flags.items() if name not in idle}
        names = " and ".join(f"--{name}" for name in idle)
        emit(events.Note(f"left out, since train_multi.py ignored them and ferry would not: {names}"))

    implied = dict(trainer.of_large_models) if trainers.is_large(old.checkpoint) else {}
    if flags.get("model_name") == "345M":  # the name itself turned these on, and the new command lacks it
        implied["memory_saving_gradients"] = True
        implied |= {"only_train_transformer_layers": True} if flags.get("optimizer", "adam") == "adam" else {}
    flags |= {name: value for name, value in implied.items() if name not in {*recorded, *old.given}}
    assumed = {name: value for name, value in trainer.defaults.items() if name not in {*flags, *recorded}}
    if "learning_rate" not in {*flags, *recorded}:
        assumed["learning_rate"] = old.default_rate()
    if assumed:
        source = f"they are the defaults of {trainer.name}" if trainer.name else "they are assumed"
        words = " ".join(options.to_words(assumed))
        emit(
            events.Note(
                f"the checkpoint does not record these, so {source}: {words}",
                warning=not old.launch or not trainer.name,
            )
        )
    flags |= assumed
    if trainer.is_nshepperds and not recorded:
        quirks = {
            "sum_gradients": flags.get("accumulate_gradients", 1) > 1,
            "freeze_final_norm": flags.get("only_train_transformer_layers", False),
        }
        flags |= {name: True for name in quirks if quirks[name] and name not in flags}
    return flags


def _inventory(old: OldRun, flags: Mapping[str, Any], model: str | None, emit: events.Emit) -> Inventory:
    """As in the original, a size in the flags wins over the model's."""
    sizes = {size: flags[size] for size in _SIZES if flags.get(size, -1) > 0}
    n_head, stated = sizes.pop("n_head", None), None
    _check_sizes(old, sizes)
    if model and (old.launch or "model_name" in flags):  # with neither, nothing says that it was 117M
        stated = models.stated_config(model, "gpt2", emit)
        assert isinstance(stated.config, Hparams)
        resized = dataclasses.replace(stated.config, **sizes, n_head=n_head or stated.config.n_head)
        stated = dataclasses.replace(stated, config=resized) if sizes else stated
    inventory = count_heads(old.checkpoint, n_head, stated, emit)
    if sizes.get("n_layer", 0) > inventory.sizes["n_layer"]:
        cause = f"lacks the last of the {sizes['n_layer']} layers that {old.source_of('n_layer')} asks for"
        raise UserError(cause, old.checkpoint.path, hint="give --model_name and --fill_missing")
    if not flags.get("fill_missing"):
        inventory.require_whole(hint="--fill_missing takes them from --model_name, as they were at the start")
    elif inventory.missing and not stated:
        inventory.require_whole(
            hint="give --model_name for the model that --fill_missing should take them from"
        )
    return inventory


def _check_sizes(old: OldRun, sizes: Mapping[str, int]) -> None:
    for size, found in families.GPT2.measure(old.checkpoint.shapes).items():
        asked = sizes.get(size, found)
        if asked != found and not (size == "n_layer" and asked > found):  # those are missing weights
            cause = f"has {size} {found}, and {old.source_of(size)} is {asked}"
            raise UserError(cause, old.checkpoint.path, hint="check that these are this run's flags")


def _find_data(old: OldRun, flags: Mapping[str, Any], emit: events.Emit) -> tuple[dict[str, Any], bool]:
    """The data's flags for the new command, and whether all of it is at hand."""
    named = {name: flags[name] for name in ("dataset", "batches", "val_dataset") if name in flags}
    found = {name: old.find_data(name, value) for name, value in named.items()}
    for name in (name for name in named if found[name] is None):
        emit(
            events.Note(f"--{name}={named[name]} is not on this machine; the command keeps it", warning=True)
        )
    if not named.keys() & {"dataset", "batches"}:
        emit(events.Note("no --dataset was named: put yours for DATASET in the command", warning=True))
        named["dataset"], found["dataset"] = "DATASET", None
    return {name: found[name] or named[name] for name in named}, all(found.values())


def _without_data(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if name not in ("dataset", "batches", "val_dataset")}


def _random_tokens(folder: Path, hparams: Hparams, emit: events.Emit) -> dict[str, Any]:
    emit(events.Note("Parity uses random tokens in place of the dataset"))
    path = folder / RANDOM_TOKENS
    path.parent.mkdir()
    np.savez(path, np.random.RandomState(0).randint(hparams.n_vocab, size=16 * hparams.n_ctx))
    return {"dataset": path}


def _plan(flags: Mapping[str, Any], emit: events.Emit) -> tuple[Plan, Path | None]:
    """Make every check that training would. Its notes are about a start that the user is not making."""

    def progress_only(event: events.Event) -> None:
        if not isinstance(event, events.Note):
            emit(event)

    job = options.build(groups.Job, flags)
    return prepare.prepare(job, None, progress_only)


def _implied(job: groups.Job, flags: Mapping[str, Any], recorded: Mapping[str, Any]) -> dict[str, Any]:
    """What the old model's `hparams.json` and the checks added to the flags."""
    settled = options.flatten(job)
    names = ("attn_dropout", "res_dropout", *flags.keys() & {"sample_length"})
    return {name: settled[name] for name in names if settled[name] is not None and name not in recorded}


def _placement(batch: int, target: Accelerator | None, emit: events.Emit) -> dict[str, Any]:
    if target is None:
        return {}
    rounded = batch + -batch % target.devices
    if rounded != batch:
        emit(
            events.Note(
                f"--batch_size {batch} becomes {rounded}, for the {target.devices} devices of a {target.name}"
            )
        )
    return {"batch_size": rounded, "platform": "tpu"} | ({"pod": True} if target.workers > 1 else {})


def _for_parity(flags: Mapping[str, Any], hparams: Hparams) -> dict[str, Any]:
    idle = {flag.name for group in _OF_TRAINING_ONLY for flag in options.declared(group)}
    kept = {name: flags[name] for name in flags if name not in idle | {"platform", "pod", "fsdp", "steps"}}
    if "batches" in kept:
        return kept
    window = kept["sample_ctx"] if kept.get("sample_ctx", -1) > 0 else hparams.n_ctx
    sizes = kept | {"sample_ctx": window}
    return kept | {name: min(sizes[name], limit) for name, limit in PARITY_LIMITS.items() if name in sizes}


def _write(plan: Plan, folder: Path, flags: Mapping[str, Any], origin: str, emit: events.Emit) -> None:
    job = options.build(groups.Job, {**flags, "seed": plan.start.position.seed})
    path = checkpoints.path_for(folder, plan.start.position.step, "jax")
    write_checkpoint(path, progress.reporting(_state(plan, path), "writing the checkpoint", emit), "orbax")
    configs.write(folder, plan.hparams)
    flags = {**options.flatten(job), "dropout_masks": plan.job.tf1.dropout_masks}
    folders.save_job(folder, folders.SavedJob("gpt2", "jax", flags, origin))


def _state(plan: Plan, path: Path) -> Checkpoint:
    """What training would start from, to be read once and in order, so that it is never all in memory."""
    slots = optimizer_shapes(plan.job, plan.hparams) if plan.start.with_optimizer else {}
    position = plan.start.position.to_tensors()
    parts = starting_tensors(plan.start, plan.job, plan.hparams, open_model)
    at_hand = dict(position)

    def take(name: str) -> np.ndarray:
        while name not in at_hand:
            at_hand.update(next(parts))
        return at_hand.pop(name)

    def lazy(name: str, shape: tuple[int, ...], dtype: Any) -> LazyTensor:
        return LazyTensor(shape, np.dtype(dtype), functools.partial(take, name))

    shapes = {**plan.hparams.weight_shapes(), **slots}
    tensors = {name: lazy(name, shapes[name], "i8" if name == OPTIMIZER_STEP else "f4") for name in shapes}
    tensors |= {name: lazy(name, value.shape, value.dtype) for name, value in position.items()}
    return Checkpoint(path, "orbax", tensors)


def _lost(old: OldRun, plan: Plan, inventory: Inventory, words: object) -> Iterator[str]:
    optimizer, position = plan.job.optimizer.optimizer, plan.start.position
    if not plan.start.with_optimizer and optimizer != "sgd":
        held = "another optimizer's, or only part" if inventory.names(Kind.OPTIMIZER) else "none"
        yield f"the state of --optimizer={optimizer}: the checkpoint holds {held}, so it starts from zero"
    if not position.step:
        yield f"the step and the place in the data: steps count from 0, and the counter goes on from {position.counter}"
    if base := plan.start.base:
        yield f"weights that the checkpoint lacks, taken from {as_given(base)}: {some(inventory.missing)}"
    if unknown := inventory.names(Kind.UNKNOWN):
        yield f"tensors that GPT-2 does not have: {some(unknown)}"
    if isinstance(words, vocabulary.Foreign):
        yield f"the use of the run's own vocabulary, {words}: it is copied, and the run takes and gives token ids"
    if words is None:
        yield "the vocabulary, which was not found: the run takes and gives token ids, unless --model_name supplies it"
    if "targets" in old.names:
        yield "the swarm: the command trains one model on one batch; `ferry tpu swarm` runs it on many members"

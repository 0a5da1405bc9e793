"""Migrate a SWAG run."""

from __future__ import annotations

import dataclasses
import functools
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ferry.migration.old import NewRun, OldRun, count_heads
from ferry.runs import folders
from ferry.swag import prepare
from ferry.weights import models
from ferry_convert import Checkpoint, configs, progress, vocabulary, write_checkpoint
from ferry_convert.checkpoint import LazyTensor
from ferry_convert.inventory import Kind
from ferry_core import checkpoints, events, options
from ferry_core.accelerators import Accelerator
from ferry_core.errors import UserError, as_given, some
from ferry_core.swag.config import ADAM_MEAN, ADAM_SQUARE, GLOBAL_STEP, HEAD, BertConfig
from ferry_core.swag.job import BASE, LARGE, SwagJob, Tpu
from ferry_core.swag.plan import ACCURACIES_FILE, Plan, Start
from ferry_graph.analysis.anatomy import Anatomy, Differs
from ferry_parity.trainers import swag_graph

_DEAD = {"master", "tpu_name", "tpu_zone", "gcp_project", "iterations_per_loop", "max_cores"}
_REPLACED = {"output_dir", "backend", "init_checkpoint"}
_OF_THE_RUN_ONLY = {"do_train", "predict_val", "predict_test", "platform", "pod", "fsdp"}
_OF_THE_LENGTH = {"num_train_epochs", "num_train", "train_batch_size", "accumulate_gradients"}


def migrate(
    old: OldRun,
    anatomy: Anatomy | None,
    folder: Path,
    name: str,
    target: Accelerator | None,
    emit: events.Emit,
) -> NewRun:
    """Fill `folder`, which the user's commands will call `name`. Raises `Differs` if the graph is another model."""
    recorded = swag_graph.settings(anatomy, old.checkpoint) if anatomy else None
    flags = old.under(recorded.flags if recorded else {}, _DEAD | _REPLACED, emit)
    stock = LARGE if flags.pop("bert_large", False) else BASE
    is_stated = bool(old.launch or old.given.keys() & {"model_name", "bert_large"})
    model = old.find_model(flags.pop("model_name", stock), "bert", emit)
    stated = models.stated_config(model, "bert", emit) if model and (is_stated or model != stock) else None
    heads = recorded.config.get("num_attention_heads") if recorded else None
    inventory = count_heads(old.checkpoint, heads, stated, emit)
    config = dataclasses.replace(inventory.require_config(), **(recorded.config if recorded else {}))
    assert isinstance(config, BertConfig)
    state, absent = _state(old.checkpoint, config)
    step = int(state[GLOBAL_STEP])
    unused = [each for each in inventory.names(Kind.WEIGHT, Kind.UNKNOWN) if each not in state]
    left_behind = old.left_behind(unused)
    if anatomy and left_behind:
        raise Differs(f"its checkpoint has weights that ferry's model lacks: {some(left_behind)}")

    flags = _on_jax(flags, old, target, emit)
    data = old.find_data("input_data", flags["input_data"]) if "input_data" in flags else None
    flags["input_data"] = data or flags.get("input_data", "INPUT_DATA")
    # The run's own checkpoint wins over these two. Without one they fail, where their defaults would start over.
    start = {"output_dir": name, "model_name": name, "init_checkpoint": name}
    continuing = {"backend": "jax", **start, **flags}
    job = options.build(SwagJob, continuing)

    _vocabulary(old, model, config, emit).write(folder)
    configs.write(folder, config)
    path = checkpoints.path_for(folder, step, "jax")
    write_checkpoint(path, progress.reporting(state, "writing the checkpoint", emit), "orbax")
    if (accuracies := old.checkpoint.path.parent / ACCURACIES_FILE).is_file():
        shutil.copyfile(accuracies, folder / ACCURACIES_FILE)
    # This makes every check that the new command would.
    plan = prepare.prepare(options.override(job, model_name=None), folder, emit).plan if data else None
    agreement = None
    if anatomy and recorded:
        schedule = _schedule(old, recorded, job, plan, emit)
        flags, continuing, job = flags | schedule, continuing | schedule, options.override(job, **schedule)
        agreement = swag_graph.compare(anatomy, recorded, config, Start(path, {}, step), emit)
    if plan and job.actions.do_train and step >= (steps := dataclasses.replace(plan, job=job).steps):
        text = f"the run has taken its {steps:,} steps, so the command trains on only with more --num_train_epochs"
        emit(events.Note(text))
    origin = f"migrated from {as_given(old.checkpoint.path)}"
    settled = {"shards": job.shards, "dropout_masks": job.training.dropout_masks or "jax", "gelu": job.gelu}
    if old.launch and job.data.do_lower_case is None:  # the tutorial's default, whatever the vocabulary
        settled["do_lower_case"] = True
    folders.save_job(folder, folders.SavedJob("swag", "jax", options.flatten(job) | settled, origin))

    compared = {flag: value for flag, value in flags.items() if flag not in _OF_THE_RUN_ONLY}
    return NewRun(
        kind="swag",
        step=step,
        heads=config.num_attention_heads,
        heads_from=as_given(anatomy.graph.path) if anatomy and heads else str(inventory.heads_from),
        flags=continuing,
        parity_flags=start | compared,
        dropped=tuple(flag for flag in old.names if flag not in continuing),
        lost=tuple(_lost(absent, unused, anatomy)),
        agreement=agreement,
        left_behind=left_behind,
        parity_lacks=None
        if data
        else f"the questions, --input_data={flags['input_data']}, are not on this machine",
    )


def _on_jax(
    flags: Mapping[str, Any], old: OldRun, target: Accelerator | None, emit: events.Emit
) -> dict[str, Any]:
    """Any batch runs on any number of devices, so it stays, and with it the schedule."""
    kept = dict(flags)
    cores = kept.pop("num_tpu_cores", Tpu.num_tpu_cores)
    if kept.pop("use_tpu", False) and "shards" not in kept and not old.graph:
        kept["shards"] = cores
        emit(events.Note(f"--shards={cores} keeps the TPU's arithmetic: each core clipped its own gradient"))
    if old.launch is None:
        kept.setdefault("do_train", True)
    if old.launch is None and not old.graph:
        text = "the checkpoint does not record its flags: the schedule goes on only if those given are the old ones"
        emit(events.Note(text, warning=True))
    if target:
        kept |= {"platform": "tpu"} | ({"pod": True} if target.workers > 1 else {})
    return kept


def _state(checkpoint: Checkpoint, config: BertConfig) -> tuple[Checkpoint, list[str]]:
    """All that a run resumes from, and the names of what had to be zeros."""
    weights = {**config.weight_shapes(), **config.head_shapes()}
    if any(checkpoint.shapes.get(name) != weights[name] for name in HEAD):
        cause = "is a BERT without SWAG's head, so it is not a SWAG run"
        raise UserError(cause, checkpoint.path, hint="`ferry swag run --init_checkpoint` starts one from it")
    slots = {f"{name}/{slot}": shape for name, shape in weights.items() for slot in (ADAM_MEAN, ADAM_SQUARE)}
    lazy = {name: checkpoint.lazy[name].as_float32() for name in weights}
    has_slots = all(checkpoint.shapes.get(name) == shape for name, shape in slots.items())
    for name, shape in slots.items():
        lazy[name] = checkpoint.lazy[name].as_float32() if has_slots else _zeros(shape, np.float32)
    lazy[GLOBAL_STEP] = checkpoint.lazy.get(GLOBAL_STEP) or _zeros((), np.int64)
    is_stored = {"Adam's state": has_slots, "the step": GLOBAL_STEP in checkpoint}
    absent = [part for part in is_stored if not is_stored[part]]
    return checkpoint.holding(lazy), absent


def _zeros(shape: tuple[int, ...], dtype: type) -> LazyTensor:
    return LazyTensor(shape, np.dtype(dtype), functools.partial(np.zeros, shape, dtype))


def _vocabulary(
    old: OldRun, model: str | None, config: BertConfig, emit: events.Emit
) -> vocabulary.Vocabulary:
    checkpoint = old.checkpoint
    found = vocabulary.own(
        [*checkpoint.folders, *filter(None, [models.local_folder(model) if model else None])], "bert", emit
    )
    if isinstance(found, vocabulary.Foreign):
        raise (
            Differs(f"its vocabulary, {found}, is not one that ferry can use")
            if old.graph
            else found.refusal()
        )
    if found is None and model:
        found = models.find_vocabulary(model, "bert", emit)
    if found is None or len(found) > config.vocab_size:
        hint = "give --model_name for the model that it was trained from"
        raise UserError(
            f"has no vocabulary of {config.vocab_size:,} pieces beside it", checkpoint.path, hint=hint
        )
    return found


def _schedule(
    old: OldRun, recorded: swag_graph.Recorded, job: SwagJob, plan: Plan | None, emit: events.Emit
) -> dict[str, Any]:
    """The flags that must change for the graph's last step and warm-up. The user's own stay."""
    flags: dict[str, Any] = {}
    if int(recorded.steps * job.training.warmup_proportion) != recorded.warmup_steps:
        flags["warmup_proportion"] = recorded.warmup_proportion
    if plan is None or not job.actions.do_train:
        text = f"the graph's schedule ends at step {recorded.steps:,}; the command's is not checked without its data"
        emit(events.Note(text, warning=True))
    elif plan.steps != recorded.steps and not old.given.keys() & _OF_THE_LENGTH:
        flags["num_train_epochs"], rest = divmod(recorded.steps, plan.steps_per_epoch)
        if rest:
            epochs = f"whole number of epochs of {plan.steps_per_epoch:,} steps"
            raise Differs(f"its schedule ends at step {recorded.steps:,}, which is no {epochs}")
    elif plan.steps != recorded.steps:
        emit(
            events.Note(
                f"the graph's schedule ends at step {recorded.steps:,}, and with these flags at {plan.steps:,}"
            )
        )
    flags = {name: value for name, value in flags.items() if name not in old.given}
    if flags:
        emit(events.Note(f"the graph's schedule needs {' '.join(options.to_words(flags))}"))
    return flags


def _lost(absent: list[str], unused: list[str], anatomy: Anatomy | None) -> Iterator[str]:
    if anatomy and any(node.op == "UnsortedSegmentSum" for node in anatomy.nodes):
        yield (
            "the norm for clipping, in which the graph counts each use of a word apart: ferry takes the true norm, "
            "as a TPU did, and the graph was compared with that one; --to=graph keeps the old"
        )
    if absent:
        yield f"{' and '.join(absent)}, which the checkpoint lacks: zero in the new run"
    yield "the order of the questions, which had no seed: the steps that remain follow ferry's shuffle"
    if unused:
        yield f"tensors that SWAG does not use: {some(unused)}"

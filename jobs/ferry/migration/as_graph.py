"""Migrate a run as its own graph, which `ferry graph train` continues."""

from __future__ import annotations

import dataclasses
import glob
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ferry.graph import options as groups
from ferry.graph import saves
from ferry.graph.sources import open_source
from ferry.migration.old import NewRun, OldRun
from ferry.migration.steps import Chosen
from ferry.weights import models
from ferry_convert import configs, families, vocabulary
from ferry_core import events, files, options, textfiles
from ferry_core.accelerators import Accelerator
from ferry_core.errors import UserError, as_given, some
from ferry_core.gpt2.hparams import Hparams
from ferry_core.gpt2.job import Model
from ferry_graph import Choice, Graph, Step, restore
from ferry_graph.analysis.anatomy import Anatomy
from ferry_graph.engine.coverage import check_runnable
from ferry_graph.graph import node_name
from ferry_graph.passes import paths
from ferry_graph.passes.pipeline import find_pipeline

# In the new folder: the old save with its graph, and the data that lay beside it.
START, DATA = "start", "data"
# The flags of an old command that mean the same to `ferry graph train`.
_SHARED = {"dataset", "batches", "batch_size", "sample_ctx", "combine", "encoding", "seed", "steps"}
_SHARED |= {"save_every", "save_time", "max_to_keep"}
_OF_TRAINING_ONLY = {"steps", "backend", "platform", *(flag.name for flag in options.declared(groups.Saving))}


def migrate(
    old: OldRun, chosen: Chosen, folder: Path, name: str, target: Accelerator | None, emit: events.Emit
) -> NewRun:
    """Fill `folder`, which the user's commands will call `name`."""
    step, graph = chosen.step, chosen.step.graph
    fresh = _check(old, chosen)
    number = saves.read_position(step).step
    flags: dict[str, Any] = _flags(old, chosen, number, emit) | ({"platform": "tpu"} if target else {})
    start = folder / START
    start.mkdir()
    _copy_save(graph, start)
    saves.copy_side_files(graph, start, number)
    unused_vocabulary = _copy_model_files(old, chosen, start, emit)

    if given := [flag for flag in ("batches", "dataset") if flag in flags][:1]:
        (flag,) = given
        found = old.find_data(flag, flags[flag])
        lacks = None if found else f"--{flag}={flags[flag]} is not on this machine"
        flags[flag] = found or flags[flag]
        if found:  # make the checks that training would
            data = options.split(groups.Data, flags)[0]
            with open_source(_beside(step, start), data, chosen.feeds, {}, number, events.ignore):
                flags[flag] = old.read_as_it_was(found, start, folder, name, emit)
    else:
        moves, lacks = _move_pipeline(old, chosen, flags, folder, name)
        flags |= {"data": moves} if moves else {}
    if lacks:
        emit(events.Note(f"the command needs data: {lacks}", warning=True))
    continuing = {"backend": "jax", "out": name, **flags}
    groups.build(groups.Job, {"run": start, **continuing})
    heads = Anatomy(step).heads() if old.family else None
    return NewRun(
        kind="graph",
        step=number,
        heads=heads,
        heads_from=as_given(graph.path) if heads else None,
        operands=(f"{name}/{START}",),
        flags=continuing,
        parity_flags={flag: value for flag, value in flags.items() if flag not in _OF_TRAINING_ONLY},
        dropped=tuple(flag for flag in old.names if flag not in continuing),
        lost=tuple(_lost(old, chosen, flags, fresh, unused_vocabulary)),
        parity_lacks=lacks,
    )


def _beside(step: Step, folder: Path) -> Step:
    """The step as the new command will find it, with its sizes and vocabulary in `folder`."""
    return dataclasses.replace(
        step, graph=dataclasses.replace(step.graph, path=folder / step.graph.path.name)
    )


def _check(old: OldRun, chosen: Chosen) -> list[str]:
    """Refuse what could not go on. Returns the variables that will start from their initializers."""
    graph = chosen.step.graph
    try:
        check_runnable(graph, chosen.step.nodes)
    except UserError as error:
        hint = "--to=trainer moves its weights to ferry's trainer, unchecked" if old.kind != "graph" else None
        raise UserError(error.cause, error.path, hint=hint) from None
    restored = restore(graph)
    fresh = [
        name for name in chosen.step.variables if name not in restored and not graph.variables[name].local
    ]
    is_declared = bool(graph.meta.collection_def)  # graph.pbtxt does not say which variables are weights
    if absent := [
        name
        for name in fresh
        if is_declared and graph.variables[name].trainable and graph.variables[name].shape
    ]:
        hint = "`ferry graph train --initialize` goes on with new ones in their place"
        raise UserError(f"lacks the weights {some(absent)}", graph.checkpoint, hint=hint)
    return fresh


def _flags(old: OldRun, chosen: Chosen, number: int, emit: events.Emit) -> dict[str, Any]:
    known = {
        flag.name: flag
        for flag in options.declared(groups.Job)
        if flag.name not in ("run", "out", "backend", "restore_from", "model_name")
    }
    shape = chosen.step.inputs[0].shape if chosen.step.inputs else None
    fixed = {flag for flag, size in zip(("batch_size", "sample_ctx"), shape or (), strict=False) if size}
    stated = old.flags(unread=set(old.names) - (_SHARED - fixed)) if old.kind == "gpt2" else {}
    flags = {flag: value for flag, value in stated.items() if value != -1 or flag.startswith(("save", "max"))}
    if flags.get("steps"):  # gpt-2-simple counted from where each command began
        flags["steps"] += number
    flags |= options.changed(chosen.choices)
    flags |= {flag: known[flag].parse(value) for flag, value in old.given.items() if flag in known}
    if idle := [flag for flag in old.given if flag not in {*known, "model_name", "accumulate_gradients"}]:
        words = " ".join(f"--{flag}" for flag in idle)
        emit(events.Note(f"a graph runs as it was built, so these are left out: {words}", warning=True))
    return {flag: value for flag, value in flags.items() if flag != "dataset" or "batches" not in flags}


def _copy_save(graph: Graph, folder: Path) -> None:
    """Byte for byte, so that whatever the graph does not know of is kept too."""
    assert graph.checkpoint
    prefix = graph.checkpoint
    parts = [Path(f"{prefix}.index"), *prefix.parent.glob(f"{glob.escape(prefix.name)}.data-*")]
    graph_name = f"{prefix.name}.meta" if graph.path.suffix == ".meta" else "graph.pbtxt"
    with files.writing(folder):
        for source, copy in [*((part, part.name) for part in parts), (graph.path, graph_name)]:
            shutil.copyfile(source, folder / copy)
    files.write_text(
        folder / "checkpoint", f"model_checkpoint_path: {json.dumps(prefix.name, ensure_ascii=False)}\n"
    )


def _copy_model_files(
    old: OldRun, chosen: Chosen, folder: Path, emit: events.Emit
) -> vocabulary.Foreign | None:
    """The vocabulary and the sizes, which nshepperd's trainer left in the base model's folder."""
    named = old.stated("model_name") or (Model.model_name if old.launch else None)
    model = old.find_model(named, "gpt2", emit) if named and old.family != "bert" else None
    local = models.local_folder(model) if model else None
    found = vocabulary.own([*old.checkpoint.folders, *filter(None, [local])], old.family or "gpt2", emit)
    sizes = families.GPT2.measure(old.checkpoint.shapes) if old.family == "gpt2" else {}
    if found is None and model and sizes.get("n_vocab", 0) >= Hparams.n_vocab:
        found = models.find_vocabulary(model, "gpt2", emit)
    if found:
        found.write(folder)
    own = folder / configs.OWN_FILE["gpt2"]
    if not own.exists() and ((local and (local / own.name).is_file()) or sizes):
        stated = textfiles.read_json(local / own.name) if local and (local / own.name).is_file() else {}
        heads = Anatomy(chosen.step).heads()
        files.write_json(own, stated | sizes | ({"n_head": heads} if heads else {}))
    return found if isinstance(found, vocabulary.Foreign) else None


def _move_pipeline(
    old: OldRun, chosen: Chosen, flags: Mapping[str, Any], folder: Path, name: str
) -> tuple[tuple[str, ...], str | None]:
    """The values of `--data`, and what the run still lacks. Files in the old folder are copied to the new one."""
    given, step = flags.get("data", ()), chosen.step
    try:
        named = find_pipeline(step, chosen.feeds, flags.get("iterator", ())).files if step.inputs else []
    except Choice:
        raise
    except UserError as error:
        return given, f"the graph {error.cause}; {error.hint}"
    moves, absent, home = groups.Data(data=given).moves(), [], old.checkpoint.path.parent
    for path in (path for path in named if paths.moved(path, moves) == path):
        parent, _, base = path.rpartition("/")
        if_moved = os.path.join(os.path.basename(parent), base)  # or if it was in a bucket
        found = next(filter(None, (old.find_data("", each) for each in (path, if_moved))), None)
        inside = sorted(home.glob(base)) if base and (not found or Path(found).parent.samefile(home)) else []
        if inside and all(file.is_file() for file in inside):
            (folder / DATA).mkdir(exist_ok=True)
            for file in inside:
                with files.writing(folder):
                    shutil.copyfile(file, folder / DATA / file.name)
            found = f"{name}/{DATA}/{base}"
        absent += [] if found else [path]
        moves |= {path: found} if found and found != path else {}
    lacks = f"the graph reads {some(absent, limit=2)}, which is not on this machine; --data=OLD=NEW moves it"
    return _by_folder(moves), lacks if absent else None


def _by_folder(moves: Mapping[str, str]) -> tuple[str, ...]:
    """One move for a folder whose files all go to one place, as a thousand shards may."""
    places: dict[str, set[str]] = {}
    for source, target in moves.items():
        is_same_name = os.path.basename(source) == os.path.basename(target)
        places.setdefault(os.path.dirname(source), set()).add(os.path.dirname(target) if is_same_name else "")
    whole = {source: each.pop() for source, each in places.items() if source and len(each) == 1 and all(each)}
    single = {source: target for source, target in moves.items() if os.path.dirname(source) not in whole}
    return tuple(f"{source}={target}" for source, target in (whole | single).items())


def _lost(
    old: OldRun, chosen: Chosen, flags: Mapping[str, Any], fresh: list[str], unused: vocabulary.Foreign | None
) -> Iterator[str]:
    step = chosen.step
    if fresh:
        yield f"variables that the checkpoint lacks, which start from their initializers: {some(fresh, limit=2)}"
    yield "the place in the data, which the checkpoint does not record"
    if "steps" not in flags and "batches" not in flags:
        yield "the last step, which the graph does not record: --steps sets it"
    if step.left_out:
        yield f"updates outside the step: {some(step.left_out)}; if the program ran them, give --update_ops"
    if step.defaults:
        yield f"whatever the program fed to {some(map(node_name, step.defaults))}: --feed=NAME=VALUE gives it"
    if old.kind == "gpt2" and chosen.choices.learning_rate is not None and old.stated("learning_rate_cos"):
        yield "the schedule of --learning_rate_cos, which the program kept: the rate is constant"
    if unused:
        yield f"the use of the run's own vocabulary, {unused}: it is copied, and the run takes token ids"
    if old.kind != "graph":
        yield "samples and validation, which a graph's step does not include"

"""Find trained weights and load them into a back end, to sample from or to score."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ferry import backends, buckets
from ferry.gpt2 import preparing, presets, staging, starting
from ferry.gpt2.inference_options import Runtime, Weights
from ferry.run import runs
from ferry_convert import find_checkpoint
from ferry_core import checkpoints, events, options
from ferry_core.errors import UserError
from ferry_core.gpt2 import start as starts
from ferry_core.gpt2.job import Job
from ferry_core.gpt2.member import Member
from ferry_core.gpt2.saves import BEST_FOLDER
from ferry_tokenize.bpe import Bpe

# The old trainers' saves: nshepperd's and the swarm's, then jax-nanoGPT's.
_OLD_SAVES = ("model-*.index", "model-*.hdf5", "*[0-9]/weights.msgpack")
_STEP_IN_NAME = re.compile(r"(\d+)(?:\.index|\.hdf5|/weights\.msgpack)$")


@dataclass(frozen=True)
class Trained:
    """A checked checkpoint, not yet loaded."""

    backend: str
    job: Job
    source: starting.Source
    context: int  # positions that were trained: a run from random weights may have left the rest untouched

    def tokenizer(self) -> Bpe:
        if self.source.vocabulary is None:
            hint = "give --model_name a folder with its encoder.json and vocab.bpe"
            raise UserError("has no vocabulary beside it", self.source.start.checkpoint, hint=hint)
        return Bpe.load(self.source.vocabulary)


def find(weights: Weights, runtime: Runtime, listener: events.Emit) -> Trained:
    with buckets.named_as_given(listener) as emit:
        return _find(staging.for_inference(weights, emit), runtime, emit)


def _find(weights: Weights, runtime: Runtime, emit: events.Emit) -> Trained:
    folder = _run_folder(weights)
    if folder is None and weights.checkpoint_step is not None:
        raise UserError("--checkpoint_step needs a run's folder", hint="give --run_name or --config")
    saved = runs.saved_job(folder, "gpt2") if folder else None
    backend, announcement = runs.choose_backend(runtime.backend, saved, names_tf1=False)
    if backend == "tf1" and runtime.platform not in (None, "cpu"):
        raise UserError(
            f"TF1 runs on the CPU here, not on --platform={runtime.platform}", hint="use --backend=jax"
        )
    emit(announcement)
    checkpoint = _checkpoint_in(folder, weights.checkpoint_step) if folder else weights.restore_from
    flags = {
        "model_name": _model_name(weights),
        "restore_from": checkpoint or "fresh",
        "n_head": weights.n_head,
        "dtype": runtime.dtype,
        "platform": runtime.platform,
        "optimizer": "sgd",  # it has no state to hold
    }
    job = options.build(Job, flags)
    source = starting.resolve(job, None, emit)
    window = saved.flags.get("sample_ctx", -1) if saved and saved.origin == "--fresh_model" else -1
    return Trained(backend, job, source, window if window > 0 else source.hparams.n_ctx)


@contextlib.contextmanager
def loaded(trained: Trained, emit: events.Emit) -> Iterator[Member]:
    job, hparams = trained.job, trained.source.hparams
    with backends.start(trained.backend, emit) as backend:
        member = backend.create("gpt2.member:Member", job, hparams)
        with preparing.readable_start(trained.source.start, trained.backend) as start:
            backend.call(starts.load, member, start, job, hparams)
        yield member


def _model_name(weights: Weights) -> str:
    if weights.models_dir is None:
        return weights.model_name
    folder = Path(os.path.expandvars(weights.models_dir)).expanduser().absolute() / weights.model_name
    if not folder.is_dir():
        raise UserError("there is no such model", folder, hint="`ferry download` fetches one")
    return str(folder)


def _run_folder(weights: Weights) -> Path | None:
    if weights.run_name is not None:
        return presets.run_folder(weights.run_name)
    if weights.config is not None:
        return presets.run_folder(presets.read(weights.config)["run_name"])
    if weights.restore_from == "latest":
        return presets.run_folder(Job.run_name)
    if weights.restore_from and Path(weights.restore_from).expanduser().is_dir():
        return Path(weights.restore_from).expanduser()
    return None


def _checkpoint_in(folder: Path, step: int | None) -> Path:
    if not folder.is_dir():
        raise UserError("there is no such run", folder)
    found = find_checkpoint(folder) if step is None else _by_step(folder).get(step)
    if found:
        return found
    if steps := sorted(_by_step(folder)):
        kept = ", ".join(map(str, steps[-20:]))
        raise UserError(f"has no checkpoint of step {step}", folder, hint=f"it has {kept}")
    raise UserError("holds no checkpoint" + ("" if step is None else " with a step in its name"), folder)


def _by_step(folder: Path) -> dict[int, Path]:
    old = (path for pattern in _OLD_SAVES for path in folder.glob(pattern))
    steps = {int(match[1]): path for path in old if (match := _STEP_IN_NAME.search(path.as_posix()))}
    own = checkpoints.stored(folder / BEST_FOLDER) + checkpoints.stored(folder)
    return steps | {each.step: each.path for each in own}

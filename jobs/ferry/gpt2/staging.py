"""Which of a GPT-2 job's `gs://` inputs must be copied to this machine."""

from __future__ import annotations

from pathlib import Path

from ferry import buckets
from ferry.gpt2 import presets, starting
from ferry.gpt2.inference_options import Weights
from ferry.run import runs
from ferry_core import checkpoints, events, options
from ferry_core.gpt2.job import Job


def for_training(job: Job, folder: Path, emit: events.Emit) -> Job:
    """A run that resumes copies neither the weights that it began from, nor its own checkpoint twice."""
    own, saved = checkpoints.stored(folder), runs.saved_job(folder, "gpt2")
    if buckets.is_url(job.model.restore_from):
        asked = job.model.restore_from.rstrip("/")
        if own and saved and saved.origin == starting.origin(job.model).rstrip("/"):
            asked = "latest"
        local = {buckets.as_given(str(path)): path for path in [folder, *(each.path for each in own[-1:])]}
        job = options.override(job, restore_from=local.get(asked, asked))
    model = job.model
    from_model = not (own or model.fresh_model) and model.restore_from in ("latest", "fresh")
    return buckets.staged(job, emit, weights=from_model or model.fill_missing)


def for_inference(weights: Weights, emit: events.Emit) -> Weights:
    run = weights.run_name or (weights.config and presets.read(weights.config)["run_name"])
    flags = {}
    if buckets.is_url(run):
        flags = {"run_name": buckets.local_checkpoint(run, emit, weights.checkpoint_step), "config": None}
    elif buckets.is_url(weights.restore_from):
        flags = {
            "restore_from": buckets.local_checkpoint(weights.restore_from, emit, weights.checkpoint_step)
        }
    return buckets.staged(options.override(weights, **flags), emit, weights=not (run or weights.restore_from))

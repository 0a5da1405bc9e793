"""What a GPT-2 run's folder holds beside its checkpoints and metrics."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path

from ferry import buckets
from ferry.gpt2 import starting
from ferry.gpt2.streaming import Stream
from ferry.run import runs
from ferry.run.recording import Recorder
from ferry_convert import configs, vocabulary
from ferry_core import events, files, options
from ferry_core.gpt2.plan import Plan
from ferry_tokenize.bpe import Bpe

# Flags that are expected to differ from one command of a run to the next.
_PASSING = {"steps", "backend", "restore_from", "fresh_model", "run_name", "model_name", "config"}


def write(plan: Plan, vocabulary_folder: Path | None, saved: runs.SavedJob | None, emit: events.Emit) -> None:
    """Make the folder enough, by itself, to resume, sample or convert the run."""
    flags = buckets.flags_as_given(options.flatten(plan.job))
    origin = buckets.as_given(starting.origin(plan.job.model))
    if plan.start.resumed and saved:
        origin = saved.origin or origin
        before = {
            name: tuple(value) if isinstance(value, list) else value for name, value in saved.flags.items()
        }
        differing = [
            name for name in flags if name not in _PASSING and before.get(name, flags[name]) != flags[name]
        ]
        if differing:
            changes = ", ".join(f"--{name} {before[name]} -> {flags[name]}" for name in differing)
            emit(events.Note(f"Changed since the run's last command: {changes}"))
    if not plan.start.resumed:
        configs.write(plan.folder, plan.hparams)
    if vocabulary_folder and not all((plan.folder / name).exists() for name in vocabulary.OPENAI_FILES):
        for name in vocabulary.OPENAI_FILES:
            with files.replacing(plan.folder / name) as scratch:
                scratch.write_bytes((vocabulary_folder / name).read_bytes())
    runs.save_job(plan.folder, runs.SavedJob("gpt2", str(plan.job.backend), flags, origin))


def with_samples(recorder: Recorder, folder: Path, vocabulary_folder: Path | None) -> events.Emit:
    """Record events, and turn sampled ids into text for the terminal, `samples/` and TensorBoard."""
    load = functools.cache(Bpe.load)

    def decode(ids: Sequence[int]) -> str:
        if vocabulary_folder is None:
            return " ".join(map(str, ids))
        stream = Stream(load(vocabulary_folder))
        return "".join(map(stream.add, ids)) + stream.finish()

    def emit(event: events.Event) -> None:
        recorder.emit(event)
        if isinstance(event, events.Sampled):
            text = "".join(
                f"======== SAMPLE {n} ========\n{decode(ids)}\n" for n, ids in enumerate(event.rows, 1)
            )
            files.write_text(folder / "samples" / f"samples-{event.step}", text)
            recorder.add_text("samples", text, event.step)
            recorder.emit(events.Note(text))

    return emit

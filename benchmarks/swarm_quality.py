"""What averaging is worth: validation loss of one member and of four, at equal steps for each member.

    python benchmarks/swarm_quality.py shakespeare.txt

A small GPT-2 learns the text's bytes from random weights; the last tenth is held out. The members are JAX
members in this process, under the real coordinator. All rows but the asynchronous one are repeatable.

`--warm_start=N` is the regime of the DiLoCo paper: every swarm starts from one member's first N steps.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
import tempfile
from pathlib import Path

import harness
import numpy as np

from ferry_core import events, options
from ferry_core.gpt2.hparams import Hparams
from ferry_core.gpt2.job import Job
from ferry_core.gpt2.plan import Plan, Position, Start
from ferry_core.gpt2.swarm.commands import STATUS_FILE
from ferry_jax import devices
from ferry_jax.gpt2.swarm import in_process

MODEL = Hparams(n_vocab=256, n_ctx=64, n_embd=64, n_head=4, n_layer=2)
FLAGS = {"optimizer": "adam", "learning_rate": 2e-3, "batch_size": 8, "sample_every": 0, "save_time": 0}
VALIDATION = {"val_batch_size": 32, "val_batch_count": 40}


def swarms(sync_every: int) -> dict[str, dict]:
    plain = {"workers": 4, "sync_every": sync_every}
    return {
        "1 member": plain | {"workers": 1},
        "4, no averaging": plain | {"no_averaging": True},
        "4, asynchronous mean": {"workers": 4},
        "4, lock-step mean": plain,
        "4, the same in bfloat16": plain | {"transfer_dtype": "bfloat16"},
        "4, DiLoCo": plain | {"outer_learning_rate": 0.7, "outer_momentum": 0.9},
    }


def train(folder: Path, flags: dict, steps_each: int, start: Start) -> tuple[float, dict, Path]:
    """The validation loss, the swarm's status and the checkpoint, all at the end."""
    steps = steps_each * flags["workers"]
    # Without a warm-up, luck decides when a model leaves the plateau of single bytes' frequencies.
    schedule = {
        "learning_rate_warmup": steps // 10,
        "learning_rate_decay_steps": steps,
        "learning_rate_min": 2e-4,
    }
    job = options.build(Job, FLAGS | VALIDATION | schedule | flags | {"steps": steps, "val_every": steps})
    run = Path(tempfile.mkdtemp(dir=folder))
    plan = Plan(job, MODEL, start, run, (folder / "train.bin",), (folder / "val.bin",))
    seen: list[events.Event] = []
    in_process.connect(job, MODEL).train(plan, seen.append)
    (validation,) = (event for event in seen if isinstance(event, events.Validation))
    *_, saved = (event for event in seen if isinstance(event, events.Saved))
    return validation.scores["val_loss"], json.loads((run / STATUS_FILE).read_text()), Path(saved.path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=750, help="of each member")
    parser.add_argument("--sync_every", type=int, default=25)
    parser.add_argument("--warm_start", type=int, default=0, help="steps of one member, before the swarms'")
    parser.add_argument("--only", nargs="+", choices=swarms(1), metavar="ROW")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    text = np.frombuffer(given.text.read_bytes(), np.uint8).astype("<u2")
    rows = []
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
        folder = Path(name)
        devices.keep_compilations(folder / "compiled")
        for part, tokens in zip(("train", "val"), np.split(text, [len(text) * 9 // 10]), strict=True):
            tokens.tofile(folder / f"{part}.bin")
        start, contestants = Start(position=Position(seed=given.seed)), swarms(given.sync_every)
        if given.warm_start:
            loss, _, saved = train(folder, contestants["1 member"], given.warm_start, start)
            rows.append(("the warm start", f"{loss:.4f}", "", ""))
            # With the same seed, the swarms would see the warm start's batches again.
            start = Start(saved, position=Position(seed=given.seed + 1))
        for label in given.only or contestants:
            loss, status, _ = train(folder, contestants[label], given.steps, start)
            rows.append((label, f"{loss:.4f}", status["cycles"], harness.megabytes(status["bytes_moved"])))
            print(*rows[-1], file=sys.stderr)
    print(f"{given.steps} steps for each member, seed {given.seed}; {harness.machine()}\n")
    print(harness.table(("swarm", "validation loss", "cycles", "moved"), rows))


if __name__ == "__main__":
    main()

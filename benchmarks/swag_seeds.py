"""SWAG's accuracy over seeds: ferry beside PyTorch with transformers, under BERT's Adam and under AdamW.

    FERRY_PEERS_PYTHON=peers/bin/python python benchmarks/swag_seeds.py swagaf/data

For one seed, all four get the same head, features and order of questions. PyTorch's dropout masks are its own.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import harness
import numpy as np

from ferry.swag.prepare import prepare
from ferry_convert import hub
from ferry_core import events, options
from ferry_core.swag.job import SwagJob

MODEL = "google/bert_uncased_L-2_H-128_A-2"
FLAGS = {
    "model_name": MODEL,
    "max_seq_length": 64,
    "learning_rate": 1e-4,
    "do_train": True,
    "predict_val": True,
}
COLUMNS = ("input_ids", "input_mask", "segment_ids", "labels")
OPTIMIZERS = ("bert", "adamw")


def commands(data: Path, seed: int, folder: Path) -> dict[tuple[str, str], harness.Command]:
    flags = FLAGS | {"input_data": str(data), "seed": seed}
    prepared, features = prepare(options.build(SwagJob, flags)), folder / f"{seed}.npz"
    np.savez(
        features,
        **{
            f"{split}/{name}": getattr(prepared.splits[split], name)
            for split in ("train", "val")
            for name in COLUMNS
        },
        batches=prepared.plan.batches(0, prepared.plan.steps),
        head=prepared.start.fresh["output_weights"],
    )
    ferry = [
        sys.executable,
        "-m",
        "ferry_launch",
        "swag",
        "run",
        "--json",
        *(f"--{k}={v}" for k, v in flags.items()),
    ]
    torch = [harness.peers_python(), Path(__file__).with_name("swag_seeds_torch.py")]
    torch += [
        hub.fetch_weights(MODEL, events.ignore).parent,
        features,
        str(seed),
        str(FLAGS["learning_rate"]),
    ]
    found: dict[tuple[str, str], harness.Command] = {}
    for name in OPTIMIZERS:
        found["ferry", name] = [*ferry, f"--optimizer={name}", f"--output_dir={folder}/{name}-{seed}"]
        found["PyTorch", name] = [*torch, name]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with SWAG's train.csv and val.csv")
    parser.add_argument("--seeds", type=int, default=5)
    given = parser.parse_args()

    def accuracy(command: harness.Command) -> float:
        found = 100 * json.loads(harness.run(command, {"OMP_NUM_THREADS": "1"}).stdout)["val_accuracy"]
        print(f"{found:.1f}%:", *command[-3:], file=sys.stderr)
        return found

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        seeds = [commands(given.data, seed, Path(folder)) for seed in range(given.seeds)]
        runs = [{key: pool.submit(accuracy, command) for key, command in each.items()} for each in seeds]
        found = {key: [each[key].result() for each in runs] for key in runs[0]}
    rows = [
        (
            *key,
            f"{statistics.mean(each):.1f}%",
            f"{np.std(each, ddof=1):.1f}",
            ", ".join(f"{x:.1f}" for x in each),
        )
        for key, each in found.items()
    ]
    print(harness.table(("trainer", "optimizer", "mean", "standard deviation", "by seed"), rows))


if __name__ == "__main__":
    main()

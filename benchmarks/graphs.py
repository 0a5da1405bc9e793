"""Saved training graphs of BERT-base and GPT-2 124M: the graph engine beside TF 1.15 and TF 2, on the same files.

Each side is a process of its own, which reads the run and trains on. A step's time is the median after the first
two steps. The time to the first step runs from the start of the process to that step's loss, with nothing cached.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import harness
import numpy as np

TF1_SIDE = Path(__file__).with_name("graphs_tf1.py")
MODELS = {"bert": ("BERT-base", 8, 128), "gpt2": ("GPT-2 124M", 2, 256)}
WARM_UP = 2


def train_on_jax(folder):
    """What `ferry graph train` runs, without its logs and saves."""
    import jax

    from ferry.graph import runners
    from ferry_graph import find_step, read_graph, restore

    step = find_step(read_graph(folder))
    runner = runners.JaxRunner(step, restore(step.graph), 0, jax.local_devices()[:1])
    times, losses = [], []
    for number, tokens in enumerate(np.load(f"{folder}/batches.npy")):
        losses.append(runner.train({"tokens": tokens}, number).scalar(step.loss))
        times.append(time.time())
    print(json.dumps({"times": times, "losses": losses}))


def race(name, steps, dropout, on_gpu):
    from ferry.backends import tf1_runtime

    title, rows, length = MODELS[name]
    tf1 = [tf1_runtime.ensure(), "-I", TF1_SIDE]
    found = {}
    with tempfile.TemporaryDirectory(prefix="ferry-graphs-") as folder:
        harness.run([*tf1, "save", folder, name, rows, length, dropout])
        np.save(
            f"{folder}/batches.npy",
            np.random.default_rng(0).integers(30_000, size=(steps, rows, length), dtype=np.int32),
        )
        sides = {"JAX": [sys.executable, __file__, "--jax_side", folder], "TF 1.15": [*tf1, "train", folder]}
        tf2 = [harness.peers_python(), TF1_SIDE, "train", folder]
        sides |= {"TF 2": tf2, "TF 2 with XLA": harness.with_xla(tf2)}
        if on_gpu:
            del sides["TF 1.15"]
        for side, command in sides.items():
            start, run = time.time(), harness.run(harness.in_huge_pages(command), harness.FULL_PRECISION)
            report = json.loads(run.stdout.splitlines()[-1])
            seconds = np.median(np.diff(report["times"])[WARM_UP - 1 :])
            found[side] = seconds, report["times"][0] - start, run.peak_bytes, np.array(report["losses"])
    gap = max(abs(found["JAX"][3] - losses).max() for *_, losses in found.values())
    is_random = name == "bert" and dropout > 0
    if not gap < (0.5 if is_random else 1e-2):
        sys.exit(f"{title}: the losses differ by {gap}, so the race was not on the same work")
    return [
        (
            f"{title}, {rows} x {length}" + (f", dropout {dropout}" if is_random else ""),
            side,
            f"{seconds:.2f} s",
            f"{seconds / found['JAX'][0]:.2f}",
            f"{first:.1f} s",
            harness.megabytes(peak),
            ""
            if side == "JAX"
            else "other draws"
            if is_random
            else f"{abs(losses - found['JAX'][3]).max():.0e}",
        )
        for side, (seconds, first, peak, losses) in found.items()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--dropout", type=float, default=0.1, help="BERT's")
    parser.add_argument("--gpu", action="store_true", help="leave out TF 1.15, which cannot use one")
    parser.add_argument("--jax_side", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.jax_side:
        return train_on_jax(arguments.jax_side)
    rows = [
        row
        for name in arguments.models
        for row in race(name, arguments.steps, arguments.dropout, arguments.gpu)
    ]
    header = ["graph", "", "a step", "time over JAX's", "to the first step", "peak memory", "loss gap"]
    return print(f"{harness.machine()}\n\n{harness.table(header, rows)}")


if __name__ == "__main__":
    main()

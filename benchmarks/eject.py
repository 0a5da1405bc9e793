"""BERT-base's step in its ejected project, beside the same step in the graph engine.

The graph is that of graphs.py. Each side is a process of its own, and a step's time is the median after the first two.
"""

import argparse
import json
import sys
import tempfile
import time

import graphs
import harness
import numpy as np


def train_the_project(folder):
    """What its train.py runs, without its logs and saves."""
    import jax

    sys.path.insert(0, f"{folder}/project")
    import checkpoints
    import train

    jax.config.update("jax_default_matmul_precision", "highest")
    model, optimizer = train.create()
    checkpoints.restore(model, optimizer)
    times = []
    for number, tokens in enumerate(np.load(f"{folder}/batches.npy")):
        float(train.train_step(model, optimizer, {"tokens": tokens}, train.key_for(0, number))["loss"])
        times.append(time.time())
    print(json.dumps({"times": times}))


def main():
    from ferry.backends import tf1_runtime

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--project_side", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.project_side:
        train_the_project(arguments.project_side)
        return
    title, *shape = graphs.MODELS["bert"]
    with tempfile.TemporaryDirectory(prefix="ferry-eject-") as folder:
        harness.run(
            [tf1_runtime.ensure(), "-I", graphs.TF1_SIDE, "save", folder, "bert", *shape, arguments.dropout]
        )
        tokens = np.random.default_rng(0).integers(30_000, size=(arguments.steps, *shape), dtype=np.int32)
        np.save(f"{folder}/batches.npy", tokens)
        flags = f"--batches={folder}/batches.npy", f"--out={folder}/project"
        ejection = harness.run([sys.executable, "-m", "ferry_launch", "eject", folder, *flags])
        sides = {
            "the graph": [sys.executable, graphs.__file__, "--jax_side", folder],
            "the project": [sys.executable, __file__, "--project_side", folder],
        }
        runs = {side: harness.run(harness.in_huge_pages(command)) for side, command in sides.items()}
    times = {side: json.loads(run.stdout.splitlines()[-1])["times"] for side, run in runs.items()}
    seconds = {side: np.median(np.diff(each)[graphs.WARM_UP - 1 :]) for side, each in times.items()}
    rows = [
        (side, f"{x:.2f} s", f"{seconds['the graph'] / x:.2f}", harness.megabytes(runs[side].peak_bytes))
        for side, x in seconds.items()
    ]
    table = harness.table([f"{title}, {shape[0]} x {shape[1]}", "step", "speed", "peak memory"], rows)
    cost = f"`ferry eject` took {ejection.seconds:.0f} s and {harness.megabytes(ejection.peak_bytes)}."
    print(harness.machine(), table, cost, ejection.stdout, sep="\n\n")


if __name__ == "__main__":
    main()

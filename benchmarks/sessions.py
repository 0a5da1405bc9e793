"""Five Session programs under `ferry run`, beside TF 1.15 and beside TF 2's `compat.v1` with and without its XLA."""

import argparse
import contextlib
import json
import statistics
import sys
from pathlib import Path

import harness

from ferry.backends import tf1_runtime

PROGRAM = Path(__file__).with_name("sessions_tf1.py")
MODELS = ["lstm", "transformer", "resnet", "mobilenet", "mlp"]


def race(model, repeats, on_gpu):
    """What each contestant printed in each round."""
    program = [PROGRAM, model, *(["--seconds=10"] if on_gpu else [])]
    commands = {
        "ferry": [sys.executable, "-m", "ferry_launch", "run", "--strict", *program],
        **({} if on_gpu else {"TF 1.15": [tf1_runtime.ensure(), *program]}),
        "TF 2": [harness.peers_python(), *program],
        "TF 2 with XLA": harness.with_xla([harness.peers_python(), *program]),
    }
    commands = {name: harness.in_huge_pages(command) for name, command in commands.items()}
    runs = harness.interleave(commands, repeats, harness.FULL_PRECISION)
    found = {name: [json.loads(run.stdout.splitlines()[-1]) for run in each] for name, each in runs.items()}
    first = [each[0]["losses"][0] for each in found.values()]
    if max(first) - min(first) > 1e-3:
        sys.exit(f"{model}: the first losses differ, so the race was not on the same work: {first}")
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--repeats", type=int, default=2, help="rounds")
    parser.add_argument("--gpu", action="store_true", help="say how busy it is, and leave out TF 1.15")
    given, rows = parser.parse_args(), []
    for model in given.models:
        with harness.watching_gpu() if given.gpu else contextlib.nullcontext() as busy:
            found = race(model, given.repeats, given.gpu)
        seconds = {name: statistics.median(run["step"] for run in each) for name, each in found.items()}
        ours = seconds.pop("ferry")
        row = {"Model": model, "A step under ferry": f"{1e3 * ours:.3g} ms"}
        row |= {f"Speed over {name}": f"{each / ours:.2f}" for name, each in seconds.items()}
        rows.append(row | ({"GPU busy": f"{busy(*found['ferry'][0]['span']):.0%}"} if busy else {}))
    print(harness.machine())
    print(harness.table(list(rows[0]), [row.values() for row in rows]))


if __name__ == "__main__":
    main()

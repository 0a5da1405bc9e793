"""Five Session programs under `ferry run`, beside TF 1.15 and beside TF 2's `compat.v1` with and without its XLA."""

import argparse
import json
import statistics
import sys
from pathlib import Path

import harness

from ferry.backends import tf1_runtime

PROGRAM = Path(__file__).with_name("sessions_tf1.py")
MODELS = ["lstm", "transformer", "resnet", "mobilenet", "mlp"]


def race(model, repeats):
    """The seconds of a step for each contestant."""
    tf2 = [harness.peers_python(), PROGRAM, model]
    commands = {
        "ferry": [sys.executable, "-m", "ferry_launch", "run", "--strict", PROGRAM, model],
        "TF 1.15": [tf1_runtime.ensure(), PROGRAM, model],
        "TF 2": tf2,
        "TF 2 with XLA": ["env", "TF_XLA_FLAGS=--tf_xla_cpu_global_jit", *tf2, "--xla"],
    }
    commands = {name: harness.in_huge_pages(command) for name, command in commands.items()}
    runs = harness.interleave(commands, repeats)
    found = {name: [json.loads(run.stdout.splitlines()[-1]) for run in each] for name, each in runs.items()}
    first = [each[0]["losses"][0] for each in found.values()]
    if max(first) - min(first) > 1e-3:
        sys.exit(f"{model}: the first losses differ, so the race was not on the same work: {first}")
    return {name: statistics.median(run["step"] for run in each) for name, each in found.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--repeats", type=int, default=2, help="rounds")
    given, rows = parser.parse_args(), []
    for model in given.models:
        seconds = race(model, given.repeats)
        ours = seconds.pop("ferry")
        rows.append([model, f"{1e3 * ours:.3g} ms", *(f"{each / ours:.2f}" for each in seconds.values())])
    print(harness.machine())
    print(harness.table(["Model", "A step under ferry", *(f"Speed over {name}" for name in seconds)], rows))


if __name__ == "__main__":
    main()

"""What `ferry run` itself costs: calls of a model that does no work, beside plain TF 1.15."""

import json
import re
import sys
from pathlib import Path

import harness

from ferry.backends import tf1_runtime

SCRIPT = Path(__file__).with_name("host_tf1.py")


def main():
    print(harness.machine())
    commands = {
        "ferry run": [sys.executable, "-m", "ferry_launch", "run", SCRIPT],
        "TF 1.15": [tf1_runtime.ensure(), SCRIPT],
    }
    runs = [harness.run(harness.in_huge_pages(command)) for command in commands.values()]
    ours, theirs = (json.loads(run.stdout) for run in runs)
    rows = [
        (name, *(f"{1e3 * each['seconds'][name]:.2f}" for each in (ours, theirs))) for name in ours["seconds"]
    ]
    print(harness.table(["ms for a training call", *commands], rows))
    print(f"\nBatches reach JAX at {ours['bytes'] / ours['seconds']['128 images'] / 1e9:.1f} GB/s")
    waited = re.findall(r"(\S+) of it waiting for input", runs[0].stderr)[-1]
    print(f"With images and no work, the Estimator is said to wait for input {waited} of the time")


if __name__ == "__main__":
    main()

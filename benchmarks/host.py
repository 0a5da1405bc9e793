"""What `ferry run` itself costs: calls of a model that does no work, beside plain TF 1.15."""

import json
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
    ours, theirs = (json.loads(harness.run(command).stdout) for command in commands.values())
    rows = [
        (name, *(f"{1e3 * each['seconds'][name]:.2f}" for each in (ours, theirs))) for name in ours["seconds"]
    ]
    print(harness.table(["ms for a training call", *commands], rows))
    print(f"\nBatches reach JAX at {ours['bytes'] / ours['seconds']['128 images'] / 1e9:.1f} GB/s")


if __name__ == "__main__":
    main()

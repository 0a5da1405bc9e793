"""The whole loop of an Estimator script, with its steps on TF 1.15 and in JAX, side by side.

    python benchmarks/run.py --steps=12 run_classifier.py --do_train --output_dir={out} ...

`{out}` becomes a new folder for each run. Both sides go through `ferry run`, whose `--backend=tf1` is TensorFlow's own
session with the script's own settings, unless the script asks for a TPU.
"""

from __future__ import annotations

import argparse
import re
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import harness

SIDES = {"TF 1.15": "tf1", "JAX": "jax"}
_SPEED = re.compile(r"After the first, a step took (\S+) s(?:, (\S+)% of it waiting for input)?")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--with", dest="packages", default="", help="as for ferry run")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module, and its flags")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a file, and its flags")
    given = parser.parse_args()
    words = ["-m", *given.module] if given.module else given.script
    if given.steps < 2 or not any("{out}" in word for word in words):
        parser.error("give at least 2 steps, and a script whose model_dir is {out}")

    with tempfile.TemporaryDirectory(prefix="ferry-run-") as scratch:
        out = Path(scratch, "out")
        ferry = ["sh", "-c", 'exec "$@" 2>&1', "-", sys.executable, "-m", "ferry_launch", "run"]
        ferry += [f"--steps={given.steps}", f"--with={given.packages}"]
        script = [word.replace("{out}", str(out)) for word in words]
        commands = {name: [*ferry, f"--backend={backend}", *script] for name, backend in SIDES.items()}

        def clear(_: str) -> None:
            shutil.rmtree(scratch)
            Path(scratch).mkdir()

        # Each run compiles anew, as a user's first does.
        runs = harness.interleave(
            commands, given.repeats, {"JAX_COMPILATION_CACHE_DIR": f"{scratch}/jax"}, clear
        )

    found = {
        name: [_SPEED.search(run.stdout) or sys.exit(run.stdout) for run in each]
        for name, each in runs.items()
    }
    step = {name: statistics.median(float(match[1]) for match in each) for name, each in found.items()}
    rows = []
    for name, each in runs.items():
        whole, waits = harness.median(each), [float(match[2]) for match in found[name] if match[2]]
        rows.append(
            [
                name,
                f"{step[name]:.3g} s",
                f"{step['TF 1.15'] / step[name]:.2f}",
                f"{statistics.median(waits):.1f}%" if waits else "",
                f"{whole.seconds - given.steps * step[name]:.0f} s",
                f"{whole.seconds:.0f} s",
            ]
        )
    print(f"{given.steps} steps, on {harness.machine()}\n")
    header = [
        "Steps on",
        "A step, with hooks",
        "Speed",
        "Waiting for input",
        "Start, compiling and saves",
        "In all",
    ]
    print(harness.table(header, rows))


if __name__ == "__main__":
    main()

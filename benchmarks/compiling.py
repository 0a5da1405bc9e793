"""Programs that are hard on a compiler, as whole processes with an empty cache: `ferry run` beside TF 1.15."""

import sys
import tempfile
from pathlib import Path

import harness

from ferry.backends import tf1_runtime

PROGRAM = Path(__file__).with_name("compiling_tf1.py")
CASES = {
    "50 batch shapes": ["shapes", 50],
    "500 batch shapes": ["shapes", 500],
    "a sampler whose cache grows for 200 tokens": ["sampler", 200],
    "an LSTM unrolled for 35 steps": ["unrolled", 35],
    "an LSTM unrolled for 100 steps": ["unrolled", 100],
}


def main():
    rows = []
    for title, words in CASES.items():
        theirs = harness.run([tf1_runtime.ensure(), PROGRAM, *words])
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, "-m", "ferry_launch", "run", PROGRAM, *words]
            ours = harness.run(command, {"JAX_COMPILATION_CACHE_DIR": cache})
        rows.append(
            [title, f"{ours.seconds:.0f} s", f"{theirs.seconds:.0f} s", harness.megabytes(ours.peak_bytes)]
        )
    print(harness.machine())
    print(harness.table(["Program", "ferry run", "TF 1.15", "ferry's peak memory"], rows))


if __name__ == "__main__":
    main()

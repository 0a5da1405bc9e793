"""The table in docs/fit.md: what `ferry tpu fit` says of GPT-2 on five TPUs.

    python benchmarks/fit_table.py [--models 117M] [--accelerators v2-8 v3-8] [--keep FOLDER]

Every row is a real compilation, and the whole table takes about an hour of one core. With --keep, rows
that are already in that folder are not compiled again.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from harness import table

from ferry_core import accelerators, options

ACCELERATORS = ("v2-8", "v3-8", "v4-16", "v5litepod-16", "v6e-8")
# The default optimizer, float32 and windows of 1,024 tokens, with one window on each device.
MODELS = {"117M": (), "1558M": ("--fsdp", "--memory_saving_gradients")}


def measure(model: str, accelerator: str, kept: Path) -> list[str]:
    flags = [f"--batch_size={accelerators.parse(accelerator).devices}", "--precision=default", *MODELS[model]]
    path = kept / f"{model}-{accelerator}.json"
    if not path.exists():
        command = [sys.executable, "-m", "ferry_launch", "tpu", "fit", "--json", *flags]
        command += [f"--model_name={model}", f"--accelerator_type={accelerator}"]
        answer = subprocess.run(command, stdout=subprocess.PIPE, text=True, cwd=kept).stdout
        path.write_text(answer or sys.exit(f"{' '.join(command)} failed"))
    result = json.loads(path.read_text())
    sizes = (f"{result[name] / 2**30:.2f}" for name in ("state", "needed", "capacity"))
    return [model, accelerator, f"`{' '.join(flags)}`", *sizes, verdict(result)]


def verdict(result: dict[str, Any]) -> str:
    if result["fits_with"]:
        return f"with `{' '.join(options.to_words(result['fits_with']))}`"
    return "yes" if result["fits"] else "no"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--accelerators", nargs="+", default=ACCELERATORS)
    parser.add_argument("--keep", type=Path)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        kept = given.keep or Path(scratch)
        kept.mkdir(parents=True, exist_ok=True)
        rows = [measure(model, each, kept) for model in given.models for each in given.accelerators]
    print(table(["model", "TPU", "flags", "state, GiB", "needed, GiB", "capacity, GiB", "fits"], rows))


if __name__ == "__main__":
    main()

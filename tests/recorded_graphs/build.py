"""Run other people's TF 1.15 programs at tiny sizes, and record TensorFlow's results. See README.md here.

This file runs on ferry's own Python. It installs the programs, and starts worker.py on TF 1.15 with no network.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import uv
from filelock import FileLock

from ferry.backends import tf1_runtime
from ferry_core import network

HERE = Path(__file__).resolve().parent
NAMES = [
    "bert_classifier",
    "bert_classifier_dropout",
    "bert_pretraining",
    "bert_pretraining_tpu",
    "bert_pretraining_tpu8",
    "albert",
    "gpt2",
    "gpt2_accumulate",
    "resnet",
    "lstm_dynamic",
    "fork_stock",
    "fork_untied_head",
    "fork_relu_lneps",
    "fork_adam_betas",
]


def install(python, site):
    """The programs, without their dependencies: those would replace the runtime's TensorFlow and NumPy."""
    command = [uv.find_uv_bin(), "pip", "install", "--quiet", f"--python={python}", f"--target={site}"]
    if subprocess.run([*command, "--no-deps", f"--requirement={HERE / 'requirements.txt'}"]).returncode:
        sys.exit(f"The programs could not be installed in {site}.")


def build(out, names):
    if not tf1_runtime.is_supported():
        sys.exit("TensorFlow 1.15 has no build for this machine.")
    if not network.can_isolate():
        sys.exit("TPUEstimator calls the cloud's metadata host, and this system grants no network namespace.")
    python = os.path.abspath(tf1_runtime.ensure())
    install(python, out / "site")
    environment = dict(
        tf1_runtime.environment(),
        PYTHONPATH=str(out / "site"),
        PYTHONHASHSEED="0",
        PYTHONWARNINGS="ignore::FutureWarning",
        CUDA_VISIBLE_DEVICES="",
    )
    worker = network.isolated([python, str(HERE / "worker.py"), *names])
    sys.exit(subprocess.run(worker, cwd=out, env=environment).returncode)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder to fill; what is already there is kept")
    parser.add_argument("names", nargs="*", help="default: all of " + ", ".join(NAMES))
    args = parser.parse_args()
    for name in set(args.names) - set(NAMES):
        parser.error(f"there is no recipe for {name}; choose from {', '.join(NAMES)}")
    out = args.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out / ".lock"):
        missing = [name for name in args.names or NAMES if not (out / name).exists()]
        if missing:
            build(out, missing)


if __name__ == "__main__":
    main()

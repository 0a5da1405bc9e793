"""The tiny GPT-2 of the recorded runs, on either back end."""

import json
import time
from pathlib import Path

import numpy as np

from ferry.gpt2.presets import build_job
from ferry.runs.recording import read_metrics
from ferry_convert import open_checkpoint
from ferry_core.gpt2.hparams import Hparams

RECORDED = Path(__file__).parent.parent / "reference" / "gpt2"
MODEL = RECORDED / "models" / "tiny"
DATASET = RECORDED / "dataset.npz"
HPARAMS = Hparams(**json.loads((MODEL / "hparams.json").read_text()))
TRAIN = ("gpt2", "train", "--model_name", MODEL, "--dataset", DATASET, "--seed=7")


def member(backend, **flags):
    """A member with the recorded initial weights and an optimizer at zero."""
    made = backend.create("gpt2.member:Member", build_job({"batch_size": 4, **flags}), HPARAMS)
    made.write(dict(open_checkpoint(MODEL)))
    made.reset_optimizer()
    return made


def batches():
    return np.load(RECORDED / "batches.npz")["batches"].astype(np.int32)


def losses(run):
    return [line["loss"] for line in read_metrics(Path(run)) if "loss" in line]


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def without_key_bias(name, tensor):
    """The keys' bias has no true gradient, so adaptive optimizers fill it with amplified rounding."""
    return np.delete(tensor.reshape(3, -1), 1, axis=0) if name.endswith("c_attn/b") else tensor

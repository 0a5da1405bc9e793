"""Batches for the programs of `tf1_runs`, and what their runs leave."""

import json
from pathlib import Path

import numpy as np

from ferry_convert import open_checkpoint

ACCUMULATING = ("--train_op=reset,add,add,apply", "--feed=keep=0.7")


def batches(steps=4, rows=4):
    random = np.random.default_rng(0)
    x = random.normal(size=(8, rows, 3)).astype(np.float32)[:steps]
    return {"x": x, "y": (x.sum(-1) > 0).astype(np.int32)}


def tokens():
    """For three steps of two calls."""
    return np.random.default_rng(0).integers(11, size=(3, 2, 2, 6))


def metrics(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def losses(folder):
    return [line["loss"] for line in metrics(folder)]


def assert_same_run(one, other, tolerance=0.0):
    np.testing.assert_allclose(losses(one), losses(other), rtol=0, atol=tolerance)
    ours, theirs = open_checkpoint(one), open_checkpoint(other)
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=tolerance, err_msg=name)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}

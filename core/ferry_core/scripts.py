"""What the two sides of `ferry run` tell each other: the script on TF 1.15, which is the host, and its device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, Sequence


@dataclass(frozen=True)
class Setup:
    words: Sequence[str]  # SCRIPT ... or -m MODULE ...
    backend: str
    shards: int | None
    last_step: int | None
    seed: int
    layer: str | None  # a folder of further packages
    compared_steps: int = 0  # for parity, which takes that many batches and trains nothing


@dataclass(frozen=True)
class Program:
    """The graph of one call of train, evaluate or predict, and what only TensorFlow knows about it."""

    mode: str  # train, eval or infer
    model_dir: str
    meta_graph: bytes
    dtypes: Mapping[str, Sequence[str]]  # of each node's outputs
    nested: frozenset[str]  # the nodes in a cond or a loop, whose outputs cannot be fed
    host_calls: frozenset[str]  # the nodes that a TPU would leave to its host
    train_op: str | None
    loss: str | None


@dataclass(frozen=True)
class Split:
    """One `Session.run` in parts: the host draws a batch, the device runs the model, and the host does the rest."""

    number: int  # of the device's part
    drawn: Sequence[str]  # tensors that take from the input pipeline, and can be run ahead
    inputs: Mapping[str, Sequence[str]]  # for each input of the device, the host's tensor for each shard
    outputs: Sequence[str]  # tensors that the device gives
    variables: Sequence[str]  # those that the device uses
    written: Sequence[str]  # and those that it may change
    host_nodes: Sequence[str]  # what the host runs afterwards
    host_targets: Sequence[str]

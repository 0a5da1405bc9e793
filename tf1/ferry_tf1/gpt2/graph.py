"""A member's graph. Members with the same cores can share one, each through a session of its own."""

from __future__ import annotations

import dataclasses
import threading
from typing import Any, Callable, Hashable, NamedTuple, Sequence, TypeVar

import tensorflow as tf

from ferry_core.gpt2.hparams import OPTIMIZER_STEP, Hparams
from ferry_core.gpt2.job import Job
from ferry_core.gpt2.member import Sampling, optimizer_shapes, state_shapes
from ferry_tf1.gpt2.model import GPT2Config
from ferry_tf1.gpt2.sampling import Generator
from ferry_tf1.gpt2.step import Replica, TrainStep, token_scores
from ferry_tf1.scopes import using

T = TypeVar("T")


class Scorer(NamedTuple):
    tokens_BT: tf.Tensor
    positions_BK: tf.Tensor
    scores: tuple[tf.Tensor, tf.Tensor]


class Graph:
    """The variables are made at once; each computation is added when it is first needed."""

    def __init__(self, job: Job, hparams: Hparams, devices: Sequence[str | None]) -> None:
        self.job, self.graph = job, tf.Graph()
        self.config = GPT2Config(
            **dataclasses.asdict(hparams),
            embd_dropout=job.regularization.embd_dropout,
            attn_dropout=job.regularization.attention,
            res_dropout=job.regularization.residual,
            dtype=job.model.dtype,
            on_tpu="TPU" in (devices[0] or ""),
        )
        self._parts: dict[Hashable, Any] = {}
        self._building = threading.Lock()
        with self.graph.as_default():
            # A variable's initializer is also how it is written: one feed reaches its copy on every core.
            self.feeds = {
                name: tf.placeholder(tf.int32 if name == OPTIMIZER_STEP else tf.float32, shape)
                for name, shape in state_shapes(job, hparams).items()
            }
            self.replicas = [self._replica(core, device) for core, device in enumerate(devices)]
            self.writes = {
                name: [replica.state[name].initializer for replica in self.replicas] for name in self.feeds
            }

    def _replica(self, core: int, device: str | None) -> Replica:
        with tf.device(device):
            state = {
                name: tf.Variable(feed, name=f"core{core:04}/{name}", use_resource=True)
                for name, feed in self.feeds.items()
            }
        return Replica(device, state)

    def part(self, key: Hashable, build: Callable[[], T]) -> T:
        """What `build` adds to the graph, built once."""
        with self._building, self.graph.as_default():
            if key not in self._parts:
                self._parts[key] = build()
            return self._parts[key]

    def on_first_core(self, key: Hashable, build: Callable[[], T]) -> T:
        """Like `part`, on the first core and with its variables."""

        def placed() -> T:
            with tf.device(self.replicas[0].device), using(self.replicas[0].state):
                return build()

        return self.part(key, placed)

    def train_step(self) -> TrainStep:
        return self.part("train", lambda: TrainStep(self.job, self.config, self.replicas))

    def generator(self, sampling: Sampling) -> Generator:
        return self.on_first_core(sampling, lambda: Generator(self.config, sampling))

    def scorer(self) -> Scorer:
        def build() -> Scorer:
            tokens_BT, positions_BK = (tf.placeholder(tf.int32, [None, None]) for _ in range(2))
            return Scorer(tokens_BT, positions_BK, token_scores(self.config, tokens_BT, positions_BK))

        return self.on_first_core("score", build)

    def all_finite(self) -> tf.Tensor:
        def build() -> tf.Tensor:
            floats = [x for x in self.replicas[0].state.values() if x.dtype.is_floating]
            return tf.reduce_all([tf.reduce_all(tf.is_finite(x)) for x in floats])

        return self.on_first_core("finite", build)

    def reset_optimizer(self) -> list[tf.Operation]:
        """The zeros are made on the cores, so that none cross the network."""

        def build() -> list[tf.Operation]:
            resets = []
            for device, state in self.replicas:
                with tf.device(device):
                    for name, shape in optimizer_shapes(self.job, self.config).items():
                        resets.append(
                            state[name].assign(tf.zeros(shape, state[name].dtype), read_value=False)
                        )
            return resets

        return self.part("reset", build)

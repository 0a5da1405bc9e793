"""A TF1 member: a session, in this process or on a `grpc://` target, with a replica on each core."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from ferry_core.checkpoints import in_parts
from ferry_core.errors import JobFailed
from ferry_core.gpt2.batches import Batch
from ferry_core.gpt2.hparams import OPTIMIZER_STEP, Hparams
from ferry_core.gpt2.job import Job
from ferry_core.gpt2.member import (
    Outcome,
    Sampling,
    Scores,
    StepInfo,
    check_fits_this_machine,
    state_shapes,
)
from ferry_core.gpt2.swarm.fleet import MemberLost
from ferry_tf1 import saving
from ferry_tf1.gpt2 import cores
from ferry_tf1.gpt2.graph import Graph

_LOST = (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.DeadlineExceededError)


class Member:
    """See `ferry_core.gpt2.member.Member`."""

    backend = "tf1"
    open_checkpoint = saving.Bundle

    def __init__(
        self, job: Job, hparams: Hparams, target: str = "", make_graph: Callable[..., Graph] = Graph
    ) -> None:
        if not target:
            check_fits_this_machine(job, hparams)
        self.job, self.target = job, target
        self.devices = tuple(cores.connect(job, target))
        self.graph = make_graph(job, hparams, self.devices)
        self._session = tf.Session(target, self.graph.graph, cores.session_config(job))
        self._options = tf.RunOptions(
            report_tensor_allocations_upon_oom=not job.tf1.no_report_tensor_allocations_upon_oom
        )

    def run(self, fetches: Any, feeds: Mapping[Any, Any] | None = None) -> Any:
        try:
            return self._session.run(fetches, feeds, self._options)
        except _LOST as error:
            raise MemberLost(f"its session has ended ({cores.first_line(error)})") from None
        except tf.errors.ResourceExhaustedError as error:
            hint = "try a smaller --batch_size, or --memory_saving_gradients"
            raise JobFailed(f"{self.describe()}: out of memory; {hint}\n{error.message}") from None

    def describe(self) -> str:
        names = ", ".join(
            device[len("/device:") :] if device else "one unplaced core" for device in self.devices
        )
        return names + (f" of {self.target}" if self.target else "")

    def peak_flops(self) -> float | None:
        return None  # a session does not say which TPU it has

    def read(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        tensors = self.run({name: self.graph.replicas[0].state[name] for name in names})
        # Copies: in this process, a fetched array can be the variable's own buffer.
        return {
            name: np.array(value, np.int64 if name == OPTIMIZER_STEP else None)
            for name, value in tensors.items()
        }

    def write(self, tensors: Mapping[str, np.ndarray]) -> None:
        self.run(
            [self.graph.writes[name] for name in tensors],
            {self.graph.feeds[name]: tensors[name] for name in tensors},
        )

    def reset_optimizer(self) -> None:
        self.run(self.graph.reset_optimizer())

    def is_finite(self) -> bool:
        return bool(self.run(self.graph.all_finite()))

    def step(self, batch: Batch, info: StepInfo) -> Outcome:
        loss, rate, _ = self.graph.train_step().run(self.run, np.asarray(batch), info)
        return Outcome(loss, rate)

    def score(self, tokens: np.ndarray, positions: np.ndarray | None = None) -> Scores:
        if positions is None:
            positions = np.tile(np.arange(1, tokens.shape[1]), (len(tokens), 1))
        scorer = self.graph.scorer()
        return Scores(*self.run(scorer.scores, {scorer.tokens_BT: tokens, scorer.positions_BK: positions}))

    def generate(
        self, prompts: np.ndarray, length: int, sampling: Sampling, seed: int
    ) -> Iterator[np.ndarray]:
        return self.graph.generator(sampling).generate(self.run, prompts, length, seed)

    def save(self, path: Path, extras: Mapping[str, np.ndarray]) -> None:
        def parts() -> Iterator[Mapping[str, np.ndarray]]:
            yield from map(self.read, in_parts(state_shapes(self.job, self.graph.config)))
            yield extras

        saving.save(path, parts())

    def wait_for_save(self) -> None:
        """`save` has already waited."""

    def save_graph(self, folder: Path) -> None:
        self.graph.train_step()
        tf.summary.FileWriter(str(folder / "graph"), self.graph.graph).close()

    def any_host(self, *flags: bool) -> Sequence[bool]:
        return flags

    def close(self) -> None:
        self._session.close()

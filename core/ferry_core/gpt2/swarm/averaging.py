"""The mean of the members' weights, a slice at a time, and the coordinator's copy of it."""

from __future__ import annotations

import collections
import concurrent.futures
import functools
import threading
import time
from concurrent.futures import Future
from typing import Any, Callable, Iterator, Sequence

import numpy as np

from ferry_core.checkpoints import in_parts
from ferry_core.gpt2.member import trained_names
from ferry_core.gpt2.plan import Plan
from ferry_core.gpt2.swarm import deltas
from ferry_core.gpt2.swarm.connection import TRANSFER, TRANSFERS_AT_ONCE, Connection
from ferry_core.gpt2.swarm.fleet import Remote, Tensors
from ferry_core.gpt2.swarm.membership import FRESH, TRAINING, Membership, MemberState
from ferry_core.gpt2.swarm_options import Swarm

MOMENTUM = "ferry/outer_momentum/"  # before a weight's name, in a checkpoint


class AveragedWeights:
    """The last mean of every weight. Arrays are replaced and never changed, so any thread may read them."""

    def __init__(self, options: Swarm) -> None:
        self._options = options
        self.weights: dict[str, np.ndarray] = {}
        self._momentum: dict[str, np.ndarray] = {}

    def parts(self) -> Iterator[dict[str, np.ndarray]]:
        for part in in_parts({name: value.shape for name, value in self.weights.copy().items()}):
            yield {name: self.weights[name] for name in part}

    def moved_towards(self, name: str, mean: np.ndarray) -> np.ndarray:
        """SGD with Nesterov momentum, whose gradient is the way back from the mean, as in DiLoCo."""
        if not self._options.has_outer_optimizer:
            return mean
        gradient, decay = self.weights[name] - mean, np.float32(self._options.outer_momentum)
        if decay:
            self._momentum[name] = decay * self._momentum.get(name, np.float32(0)) + gradient
            gradient = gradient + decay * self._momentum[name]
        return self.weights[name] - np.float32(self._options.outer_learning_rate) * gradient

    def momentum_to_save(self) -> dict[str, np.ndarray]:
        return {MOMENTUM + name: value for name, value in self._momentum.copy().items()}

    def restore_momentum(self, checkpoint: Any) -> None:
        for name, weight in self.weights.items() if self._options.outer_momentum else ():
            if checkpoint.shapes.get(MOMENTUM + name) == weight.shape:
                self._momentum[name] = np.asarray(checkpoint[MOMENTUM + name], np.float32)


SLICE_NUMBERS = 10_000  # the original's: whole tensors, until there are this many numbers
SLICE_PAUSE_SECONDS = 0.05  # and its pause between slices


class Sum:
    """Of the finite copies of each tensor. No copy is kept, so its size does not depend on their number."""

    def __init__(self) -> None:
        self._totals: dict[str, np.ndarray] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        self._lock = threading.Lock()

    def add(self, tensors: Tensors) -> list[str]:
        """Returns the names that were left out."""
        finite = {name: value for name, value in tensors.items() if np.isfinite(value).all()}
        with self._lock:
            for name, value in finite.items():
                if name in self._totals:
                    self._totals[name] += value
                else:
                    self._totals[name] = value.astype(np.float64)
            self._counts.update(finite.keys())
        return [name for name in tensors if name not in finite]

    def means(self) -> dict[str, np.ndarray]:
        with self._lock:
            return {
                name: (total / self._counts[name]).astype(np.float32) for name, total in self._totals.items()
            }


class Averager:
    """One cycle at a time. With nobody to average with, a cycle still keeps the shared weights up to date."""

    def __init__(self, membership: Membership, averaged: AveragedWeights, plan: Plan) -> None:
        self._membership, self._averaged, self._options = membership, averaged, plan.job.swarm
        shapes = plan.hparams.weight_shapes()
        trained = {name: shapes[name] for name in trained_names(plan.job, plan.hparams)}
        self.slices = list(in_parts(trained, SLICE_NUMBERS))
        self._versions = [0] * len(self.slices)
        self._random = np.random.RandomState(plan.start.position.seed)
        self._writes: list[Future[None]] = []
        self._counting = threading.Lock()
        self.cycles, self.cycle_seconds, self.bytes_moved = 0, 0.0, 0

    def cycle_at_rest(self) -> None:
        """While no member trains. The sums are taken in the members' order, so the result is repeatable."""
        self._cycle(range(len(self.slices)), lambda connection: True, None)

    def cycle_under_way(self, is_free: Callable[[Connection], bool], stop: threading.Event) -> None:
        """While they train: what a member learns between the read and the write of a slice is overwritten."""
        self._cycle(self._random.permutation(len(self.slices)).tolist(), is_free, stop)

    def _cycle(
        self, order: Sequence[int], is_free: Callable[[Connection], bool], stop: threading.Event | None
    ) -> None:
        began, is_whole = time.monotonic(), True
        candidates = set(self._membership.present(FRESH))
        for index in order:
            if stop and stop.wait(SLICE_PAUSE_SECONDS):
                return
            members = [
                (member, connection)
                for member, connection in self._membership.present(FRESH, TRAINING)
                if is_free(connection)
            ]
            is_whole &= self._exchange(index, members, in_order=stop is None)
            candidates &= set(members)
        concurrent.futures.wait(self._writes)
        if is_whole:
            self.cycles, self.cycle_seconds = self.cycles + 1, time.monotonic() - began
            with self._membership.changed:
                for member, connection in candidates & set(self._membership.present(FRESH)):
                    self._membership.move(member, connection, TRAINING)

    def _exchange(self, index: int, members: list[tuple[MemberState, Connection]], in_order: bool) -> bool:
        """Average one slice, if anyone has it to give. The writes are left under way, beside the next reads."""
        givers = [(member, connection) for member, connection in members if member.state == TRAINING]
        takers = [connection for _, connection in members]
        if self._options.no_averaging:
            givers, takers = self._membership.present(TRAINING)[:1], []
        elif len(givers) == 1 and not self._options.has_outer_optimizer:
            takers.remove(givers[0][1])  # its own weights would only set it back
        means = self._gather(index, givers, in_order)
        concurrent.futures.wait(self._writes)
        if means:
            self._scatter(index, means, takers)
        return bool(means)

    def _gather(
        self, index: int, givers: list[tuple[MemberState, Connection]], in_order: bool
    ) -> dict[str, np.ndarray]:
        total, names = Sum(), self.slices[index]
        anchor = {name: self._averaged.weights[name] for name in names}

        def read(is_anchored: bool, remote: Remote) -> Tensors:
            if not is_anchored:
                return self._counted(remote.read(names))
            encoded = self._counted(remote.read_deltas(names))
            return {name: deltas.decode(encoded[name], anchor[name]) for name in names}

        def read_and_add(is_anchored: bool, remote: Remote) -> list[str]:
            return total.add(read(is_anchored, remote))

        def finish(member: MemberState, connection: Connection, reading: Future[Any]) -> None:
            if reading.exception() is None:
                left_out = total.add(reading.result()) if in_order else reading.result()
                if left_out:
                    self._membership.mark_sick(member, connection, f"{left_out[0]} is not finite")

        # Out of order, each member adds its copy as soon as its step ends, and none waits for a slower one.
        work = read if in_order else read_and_add
        under_way: collections.deque[tuple[MemberState, Connection, Future[Any]]] = collections.deque()
        for member, connection in givers:
            if in_order and len(under_way) == TRANSFERS_AT_ONCE:
                finish(*under_way.popleft())
            reading = connection.submit(
                TRANSFER, functools.partial(work, self._is_anchored(connection, index))
            )
            under_way.append((member, connection, reading))
        while under_way:
            finish(*under_way.popleft())
        return total.means()

    def _scatter(self, index: int, means: Tensors, takers: list[Connection]) -> None:
        old = {name: self._averaged.weights[name] for name in self.slices[index]}
        new = {**old, **{name: self._averaged.moved_towards(name, mean) for name, mean in means.items()}}
        in_halves = self._options.transfer_dtype == "bfloat16"
        encoded = {}
        if any(self._is_anchored(connection, index) for connection in takers):
            encoded = {name: deltas.encode(new[name], old[name]) for name in new}
            # The shared weights must be just what the members will hold.
            new = {name: deltas.decode(encoded[name], old[name]) for name in new}

        def write(is_anchored: bool, remote: Remote) -> None:
            if is_anchored:
                remote.write_deltas(self._counted(encoded))
            else:
                (remote.write_anchor if in_halves else remote.write)(self._counted(new))

        self._writes = [
            connection.submit(TRANSFER, functools.partial(write, self._is_anchored(connection, index)))
            for connection in takers
        ]
        self._averaged.weights.update(new)
        self._versions[index] += 1
        for connection in takers if in_halves else ():
            connection.anchors[index] = self._versions[index]

    def _is_anchored(self, connection: Connection, index: int) -> bool:
        return connection.anchors.get(index) == self._versions[index]

    def _counted(self, tensors: Tensors) -> Tensors:
        with self._counting:
            self.bytes_moved += sum(value.nbytes for value in tensors.values())
        return tensors

"""Train, save and score on JAX devices. Its twin is ferry_tf1/swag/trainer.py."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ferry_convert import open_model
from ferry_core import events, training
from ferry_core.swag.config import GLOBAL_STEP
from ferry_core.swag.features import Features
from ferry_core.swag.pieces import choose_buckets, deal
from ferry_core.swag.plan import Plan, Start
from ferry_jax import devices, pod
from ferry_jax.layout import Layout
from ferry_jax.saving import Saver
from ferry_jax.swag import step as steps
from ferry_jax.swag.packing import Inputs, Packer


def choose_layout(plan: Plan) -> Layout:
    job = plan.job
    platform = "tpu" if job.tpu.use_tpu else job.placement.platform
    return Layout(devices.choose(job.machine.max_cores, platform), job.placement.fsdp)


def find_devices(plan: Plan) -> str:
    """Describes them, or fails."""
    job, found = plan.job, choose_layout(plan).devices
    return f"{devices.describe(found)}, {devices.describe_products(found[0], job.model.dtype, job.precision)}"


def load_state(plan: Plan, start: Start, layout: Layout, weights_only: bool = False) -> dict[str, jax.Array]:
    """The named state on the devices, read one tensor at a time."""
    stored: Mapping[str, np.ndarray] = open_model(start.checkpoint) if start.checkpoint else {}
    shapes: Any = steps.state_shapes(plan, layout)

    def read(name: str, like: Any) -> np.ndarray:
        if name == GLOBAL_STEP:
            return np.asarray(start.step)
        if name in start.fresh:
            return start.fresh[name]
        return stored[name] if start.step or name in shapes.weights else np.zeros(like.shape, like.dtype)

    return {
        name: layout.put(read(name, like).astype(like.dtype, copy=False), like.sharding)
        for name, like in (shapes.weights if weights_only else shapes.named()).items()
    }


class Trainer(training.Trainer):
    def __init__(
        self, plan: Plan, splits: Mapping[str, Features], start: Start, folder: Path, emit: events.Emit
    ) -> None:
        self._plan, self._splits, self._emit = plan, splits, emit
        self._layout = choose_layout(plan)
        self._step = start.step
        trains = plan.job.actions.do_train and start.step < plan.steps
        self._tensors = load_state(plan, start, self._layout, weights_only=not trains)
        model = steps.fast_model(plan)
        self._train_step = steps.jit_train_step(plan, model, self._layout)
        self._score_step = steps.jit_score_step(model, self._layout)
        self._any_host = pod.Vote(self._layout)
        self._saver = Saver()
        self.reporter = training.StepReporter(emit, plan.steps)
        self.saves = training.CheckpointManager(
            folder, "jax", plan.save_policy, emit, start.step, is_writer=jax.process_index() == 0
        )
        if trains:
            self._packer = steps.train_packer(plan, len(self._layout.devices))
            lengths = splits["train"].lengths()
            # From the whole plan, not from what is left of it, so that a resumed run has the same shapes.
            self._buckets = choose_buckets(
                [self._packer.need(lengths[r]) for r in plan.batches(0, plan.steps)]
            )

    def train(self, until: int) -> training.Reached:
        """Train up to step `until`, or until a signal asks to stop, and save."""
        self._rows = iter(self._plan.batches(self._step, until))
        reached = training.train(self, until)
        # A late signal may reach only one host of a pod, and all must stop at the same step.
        return reached._replace(stopped=any(pod.gather(reached.stopped)))

    def score(self, split: str) -> np.ndarray:
        """Logits [questions, choices]."""
        features, size = self._splits[split], self._plan.job.actions.predict_batch_size
        batches = [features[first : first + size] for first in range(0, len(features), size)]
        seats = deal(np.arange(size), len(self._layout.devices))
        packers = [Packer(np.where(seats < len(batch), seats, -1)) for batch in batches]
        buckets = choose_buckets([p.need(batch.lengths()) for p, batch in zip(packers, batches, strict=True)])
        weights = {name: self._tensors[name] for name in self._plan.weight_shapes()}
        logits: list[jax.Array] = []
        for packer, batch in zip(packers, batches, strict=True):
            logits.append(self._score_step(weights, self._put(packer.pack(batch, buckets), axis=0)))
            if len(logits) > 1:
                logits[-2].block_until_ready()
                self._emit(events.Progress(f"scoring {split}", (len(logits) - 1) * size, len(features)))
        rows = [self._layout.fetch(each).reshape(seats.size, -1)[:size] for each in logits]
        self._emit(events.Progress(f"scoring {split}", len(features), len(features)))
        return np.concatenate(rows)[: len(features)]

    @property
    def step(self) -> int:
        return self._step

    def advance(self, limit: int | None) -> bool:
        batch = self._splits["train"][next(self._rows)]
        inputs = self._put(self._packer.pack(batch, self._buckets), steps.DEVICE_AXIS)
        state, outcome = self._train_step(steps.State.from_named(self._tensors, self._plan), inputs)
        self._tensors = state.named()
        self._step += 1
        loss, norm, rate = outcome
        self.reporter.defer(
            self._step, lambda: training.Metrics(loss, rate, norm), int(batch.lengths().sum())
        )
        return True

    def agree(self, stop: bool, save: bool) -> Sequence[bool]:
        return self._any_host(stop, save)

    def write(self, path: Path) -> training.Wait:
        self._saver.save(path, {**self._tensors, GLOBAL_STEP: np.asarray(self._step, np.int64)})
        return self._saver.wait

    def _put(self, inputs: Inputs, axis: int) -> Inputs:
        return jax.tree.map(lambda array: self._layout.put(array, self._layout.rows(axis)), inputs)

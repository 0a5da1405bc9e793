"""Train, save and score through the Estimator. Its twin is ferry_jax/swag/trainer.py."""

from __future__ import annotations

import contextlib
import os
import tempfile
import threading
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from ferry_core import checkpoints, events, stopping, training
from ferry_core.errors import JobFailed
from ferry_core.swag.features import Features
from ferry_core.swag.plan import CHECKPOINTS_KEPT, Plan, Start
from ferry_tf1 import saving
from ferry_tf1.swag import master, records
from ferry_tf1.swag.estimator import HISTORY, make_estimator

GRAPH_FILE = "graph.pbtxt"


@contextlib.contextmanager
def _reporting_failure(action: str) -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        raise JobFailed(f"TensorFlow could not {action}: {error.message.splitlines()[0]}") from None


def newest_checkpoint(model_dir: str) -> tuple[str, int] | None:
    """The prefix and step, for a bucket, which only TensorFlow can list."""
    with _reporting_failure(f"read {model_dir}"):
        prefix = tf.train.latest_checkpoint(model_dir)
        return (prefix, int(tf.train.load_variable(prefix, "global_step"))) if prefix else None


def copy_existing(pairs: Sequence[tuple[str, str]]) -> None:
    for source, destination in pairs:
        with _reporting_failure(f"copy {source} to {destination}"):
            if tf.io.gfile.exists(source):
                tf.io.gfile.copy(source, destination, overwrite=True)


def find_devices(plan: Plan) -> str:
    """Describes them, or fails."""
    node = plan.job.tpu
    address = master.resolve(node)
    if not address:
        return "1 x cpu"
    master.check_cores(address, node)
    return f"{node.num_tpu_cores} x TPU at {address}" if node.use_tpu else f"1 x cpu at {address}"


class Trainer:
    def __init__(
        self, plan: Plan, splits: Mapping[str, Features], start: Start, folder: Path | str, emit: events.Emit
    ) -> None:
        """A `folder` given as text is in a bucket. Past step 0, a `start` without a checkpoint lies there."""
        self._plan, self._splits, self._start, self._emit = plan, splits, start, emit
        self._folder = str(folder.absolute()) if isinstance(folder, Path) else folder
        self._step = start.step
        self._saved: str | None = None  # the prefix of `_step`'s checkpoint
        if start.step:
            self._saved = str(start.checkpoint or f"{self._folder}/model.ckpt-{start.step}")
        self._master = master.resolve(plan.job.tpu)
        if self._master:
            master.watch(self._master, emit)
        with _reporting_failure(f"write to {folder}"):
            tf.io.gfile.makedirs(self._folder)
            for split, features in splits.items():
                records.write(self._records(split), features)

    def train(self, until: int) -> training.Reached:
        """Train up to step `until`, or until a signal asks to stop, and save."""
        lengths = self._splits["train"].lengths()
        input_fn = records.training_input(self._records("train"), self._plan, lengths, self._step, until)
        tokens = lengths.sum(axis=-1)[self._plan.batches(self._step, until)].sum(axis=-1)
        with stopping.stop_request() as request, _reporting_failure("train"):
            hook = _Progress(self._plan, self._folder, self._step, tokens, request, self._emit)
            self._estimator(tf.estimator.ModeKeys.TRAIN).train(input_fn, hooks=[hook], max_steps=until)
        self._step, self._saved = hook.step, f"{self._folder}/model.ckpt-{hook.step}"
        return training.Reached(self._step, stopped=request.is_set())

    def score(self, split: str) -> np.ndarray:
        """Logits [questions, choices]."""
        count = len(self._splits[split])
        input_fn = records.scoring_input(self._records(split), self._plan, count)
        batches, done = [], 0
        with _reporting_failure(f"score {split}"):
            for batch in self._estimator(tf.estimator.ModeKeys.PREDICT).predict(
                input_fn, yield_single_examples=False
            ):
                batches.append(batch["logits"])
                done += len(batch["logits"])
                self._emit(events.Progress(f"scoring {split}", min(done, count), count))
        return np.concatenate(batches)[:count]

    def _records(self, split: str) -> str:
        return f"{self._folder}/{split}.tf_record"

    def _estimator(self, mode: str) -> Any:
        """An Estimator that finds no checkpoint begins anew in silence, so make sure that it finds this step's."""
        is_local = "://" not in self._folder
        model_dir = tempfile.mkdtemp() if is_local else self._folder
        if self._saved:
            prefix = saving.plain_prefix(Path(self._saved)) if is_local else self._saved
            if is_local:  # the run's own folder may have any name, and hold other programs' saves
                tf.train.update_checkpoint_state(model_dir, prefix)
            if os.path.basename(tf.train.latest_checkpoint(model_dir) or "") != os.path.basename(prefix):
                raise JobFailed(f"{self._saved}: TensorFlow cannot find this checkpoint")
        return make_estimator(self._plan, self._start, model_dir, self._master, mode)


class _Progress(tf.train.SessionRunHook):
    """Reports, saves, and answers a request to stop. One run is a step, or on a TPU a loop of them."""

    def __init__(
        self,
        plan: Plan,
        folder: str,
        step: int,
        tokens: np.ndarray,
        request: threading.Event,
        emit: events.Emit,
    ) -> None:
        self._plan, self._folder, self._request, self._emit = plan, folder, request, emit
        self.step = self._saved = self._first = step
        self._tokens = tokens  # of each step to come
        self._reporter = training.StepReporter(emit, plan.steps)
        self._saves = training.CheckpointManager(Path(folder), "tf1", plan.save_policy, emit)

    def after_create_session(self, session: tf.Session, coord: Any) -> None:
        graph = session.graph
        self._fetches = [tf.train.get_global_step(graph), *graph.get_collection(HISTORY)]
        (self._saver,) = graph.get_collection(tf.GraphKeys.SAVERS)
        if not tf.io.gfile.exists(f"{self._folder}/{GRAPH_FILE}"):
            tf.io.write_graph(graph, self._folder, GRAPH_FILE)

    def before_run(self, run_context: tf.train.SessionRunContext) -> None:
        self._reporter.start_clock()

    def after_run(self, run_context: tf.train.SessionRunContext, run_values: Any) -> None:
        reached, history = run_context.session.run(self._fetches)
        tokens = self._tokens[self.step - self._first : reached - self._first].sum()
        loss, norm, rate = history[np.arange(self.step, reached) % len(history)].T
        self.step, every = int(reached), self._plan.save_policy.every
        self._reporter.report(self.step, training.Metrics(loss, rate, norm), int(tokens))
        if self.step // every > self._saved // every:
            self._save(run_context.session)
        if self._request.is_set():
            run_context.request_stop()

    def end(self, session: tf.Session) -> None:
        if self.step > self._saved:
            self._save(session)

    def _save(self, session: tf.Session) -> None:
        def write(prefix: Path | str) -> None:
            # With its state, the Saver would also prune, and it cannot tell whose saves it deletes.
            self._saver.save(session, str(prefix), write_state=False)

        if "://" in self._folder:  # a worker's bucket, which only TensorFlow can reach
            prefix = f"{self._folder}/model.ckpt-{self.step}"
            write(prefix)
            _prune_bucket(self._folder, os.path.basename(prefix))
            self._emit(events.Saved(self.step, prefix))
        else:
            self._saves.save(self.step, write)
        self._saved = self.step


def _prune_bucket(folder: str, newest: str) -> None:
    """What `ferry_core.checkpoints` does in a local folder."""
    ledger, ours = f"{folder}/{checkpoints.LEDGER}", [newest]
    if tf.io.gfile.exists(ledger):
        with tf.io.gfile.GFile(ledger, "rb") as file:
            ours = [*(name for name in checkpoints.decode_ledger(file.read()) if name != newest), newest]
    kept = [f"{folder}/{name}" for name in ours[-CHECKPOINTS_KEPT:]]
    tf.train.update_checkpoint_state(folder, kept[-1], kept)
    with tf.io.gfile.GFile(ledger, "w") as file:
        file.write(checkpoints.encode_ledger(ours[-CHECKPOINTS_KEPT:]))
    for name in ours[:-CHECKPOINTS_KEPT]:
        tf.train.remove_checkpoint(f"{folder}/{name}")

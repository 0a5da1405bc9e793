"""`ferry parity run`: each call runs as under `ferry run`, and then whole on a second TensorFlow session.

Both start from the same variables. Batches and other side effects come from the first run, by `staging/tapping.py`.
"""

from __future__ import annotations

import builtins
import collections
import contextlib
import os
import tempfile
import threading
from typing import Any, Iterator, Mapping, Sequence

import h5py
import numpy as np
import tensorflow as tf
from tensorflow.python.ops import script_ops
from tensorflow.python.summary.writer.event_file_writer import EventFileWriter
from tensorflow.python.training import monitored_session
from tensorflow_estimator.python.estimator.tpu import tpu_estimator

from ferry_core.nudging import nudged
from ferry_core.scripts import RECORD, REPLAY, HostStage, Plan, Signature
from ferry_tf1.graph.loading import portable
from ferry_tf1.scripts import session
from ferry_tf1.scripts.calls import Values
from ferry_tf1.scripts.executor import Executor, Shared
from ferry_tf1.scripts.host import Host
from ferry_tf1.scripts.patching import around

_WRITERS = (
    tf.train.CheckpointSaverHook,
    tf.train.SummarySaverHook,
    tf.train.StepCounterHook,
    tpu_estimator._OutfeedHostCallHook,
)


class _Tape:
    """What the nodes that reach outside the graph took and gave, in one run of a call."""

    def __init__(self, source: _Tape | None = None, draw: int | None = None) -> None:
        self._source, self._draw = source, draw
        self.taken: dict[str, Any] = {}
        self.given: dict[str, list[Sequence[Any]]] = collections.defaultdict(list)

    def hear(self, token: str, values: Sequence[Any]) -> list[Any]:
        layout, _, name = token[len(RECORD) :].partition(":")
        values, turn = (
            [np.array(x, object if isinstance(x, bytes) else None) for x in values],
            len(self.given[name]),
        )
        inputs = len(values) if self._source else len(values) - int(layout)
        self.taken.update({f"{name} (input {at}, run {turn + 1})": x for at, x in enumerate(values[:inputs])})
        self.given[name].append(values[inputs:])
        if not self._source:
            return []
        recorded = iter(self._source.given[name][turn])
        return [np.array(True) if kind == "h" else _moved(next(recorded), self._draw) for kind in layout]

    def counts(self) -> dict[str, int]:
        return {name: len(runs) for name, runs in self.given.items() if runs}


def _moved(value: Any, draw: int | None) -> Any:
    return value if draw is None else nudged(value, draw)


class Comparing(Executor):
    _one_at_a_time = threading.RLock()
    tape: _Tape | None = None

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # In the caller's thread, ops run in the same order each time.
        self._reference = Host(tf.ConfigProto(inter_op_parallelism_threads=-1))

    def _follow(self, signature: Signature, plan: Plan, values: Values, buffers: Sequence[Any]) -> Values:
        whole, on_host = plan.reference, all(isinstance(each, HostStage) for each in plan.stages)
        with (
            self._one_at_a_time if whole else contextlib.nullcontext()
        ):  # or another thread's call would be taped too
            is_idle = whole and on_host and self.variables.have_travelled.isdisjoint(whole.used)
            if whole is None or is_idle or not self.variables.are_set(whole.used):
                values = super()._follow(signature, plan, values, buffers)
            else:
                values = self._compare(signature, plan, whole, values, buffers)
        if plan.trains:
            self._shared.ferry.trained(self._number, getattr(self._graph, "ferry_loss", None))
        return values

    def _compare(
        self, signature: Signature, plan: Plan, whole: HostStage, fed: Values, buffers: Any
    ) -> Values:
        before = self.variables.newest(whole.used)
        with _listening(_Tape()) as tape:
            values = super()._follow(signature, plan, dict(fed), buffers)
        ours = _outcome(
            plan, {name: values[name] for name in whole.fetches}, self.variables.newest(whole.written), tape
        )
        self._reference.extend(whole.definition)

        def reference(draw: int | None) -> Any:
            self._reference.load({name: _moved(value, draw) for name, value in before.items()})
            with _listening(_Tape(tape, draw)) as replayed:
                fetched = self._reference.run_stage(whole, {name: _moved(x, draw) for name, x in fed.items()})
            return _outcome(plan, fetched, self._reference.read(whole.written), replayed)

        try:
            theirs = reference(None)
        except tf.errors.OpError as error:
            self._shared.ferry.cannot_compare(plan.label, error.message)
            return values
        given = (each for runs in tape.given.values() for run in runs for each in run)
        terms = max((np.size(each) for each in (*fed.values(), *given)), default=1)
        loss = getattr(self._graph, "ferry_loss", None)
        draw = self._shared.ferry.compare(
            self._number, plan.label, _portable(before), theirs, ours, terms, loss
        )
        while draw is not None:
            try:
                twin = reference(draw)
            except tf.errors.OpError:
                twin = None
            draw = self._shared.ferry.add_twin(twin)
        return values


@contextlib.contextmanager
def _listening(tape: _Tape) -> Iterator[_Tape]:
    Comparing.tape = tape
    try:
        yield tape
    finally:
        Comparing.tape = None


def _outcome(
    plan: Plan, fetched: Values, variables: Values, tape: _Tape
) -> tuple[Values, Values, dict[str, int]]:
    seen = {**fetched, **tape.taken}
    settled = {name: x for name, x in seen.items() if name.split(" ")[0].partition(":")[0] not in plan.racing}
    return _portable(settled), _portable(variables), tape.counts()


def _portable(values: Mapping[str, Any]) -> Values:
    return {name: x if isinstance(x, bytes) else portable(x) for name, x in values.items()}


def install(shared: Shared) -> None:
    session.install(shared, Comparing)
    _keep_the_users_files(shared)

    @around(script_ops.FuncRegistry, "__call__")
    def call(original: Any, self: Any, token: str, device: Any, args: Any) -> Any:
        if not token.startswith((RECORD, REPLAY)):
            return original(self, token, device, args)
        results = Comparing.tape.hear(token, args) if Comparing.tape else []
        return results[0] if len(results) == 1 else results or None


def _keep_the_users_files(shared: Shared) -> None:
    """The program runs from its folder's checkpoints, and must leave them as they are."""
    ferry, scratch = shared.ferry, tempfile.TemporaryDirectory()

    @around(monitored_session._MonitoredSession, "__init__")
    def monitor(original: Any, self: Any, creator: Any, hooks: Any, *args: Any, **kwargs: Any) -> None:
        original(self, creator, [x for x in hooks or () if not isinstance(x, _WRITERS)], *args, **kwargs)

    @around(EventFileWriter, "__init__")
    def write_events(original: Any, self: Any, logdir: Any, *args: Any, **kwargs: Any) -> None:
        original(self, scratch.name, *args, **kwargs)

    @around(tf.train.Saver, "save")
    def save(original: Any, self: Any, sess: Any, save_path: str, *args: Any, **kwargs: Any) -> Any:
        """A program may save its first weights in a new folder, and read them back."""
        folder = os.path.dirname(save_path) or "."
        is_new = not tf.gfile.Exists(folder) or not tf.gfile.Glob(os.path.join(folder, "*.index"))
        return (
            original(self, sess, save_path, *args, **kwargs)
            if is_new and not ferry.has_trained()
            else save_path
        )

    # Other ways to save cannot be passed over, since the program goes on to rename and prune its files.
    @around(builtins, "open")
    def open_file(original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "b" in mode and "w" in mode and not isinstance(file, int) and ferry.is_usable:
            ferry.before_saving(os.fsdecode(file))
        return original(file, mode, *args, **kwargs)

    @around(h5py.File, "__init__")
    def open_hdf5(
        original: Any, self: Any, name: Any, mode: str | None = None, *args: Any, **kwargs: Any
    ) -> None:
        if mode != "r" and isinstance(name, (str, bytes, os.PathLike)):
            ferry.before_saving(os.fsdecode(name))
        original(self, name, mode, *args, **kwargs)

    @around(tf.train.Checkpoint, "write")
    def write(original: Any, self: Any, file_prefix: str, *args: Any, **kwargs: Any) -> Any:
        ferry.before_saving(str(file_prefix))
        return original(self, file_prefix, *args, **kwargs)

    @around(tf.keras.Model, "save_weights")
    def save_weights(original: Any, self: Any, filepath: str, *args: Any, **kwargs: Any) -> Any:
        ferry.before_saving(str(filepath))
        return original(self, filepath, *args, **kwargs)

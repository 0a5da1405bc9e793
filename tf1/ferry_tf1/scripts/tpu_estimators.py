"""TPUEstimator's graph takes one step in each call, and `iterations` repeats that, so a loop can end at any step.

A program's own copy of `tpu_estimator.py` keeps its loops and its threads. Only the size of its TPU is set here.
"""

from __future__ import annotations

import functools
import io
import math
import os
import time
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.lib.io import file_io
from tensorflow.python.tpu import tpu_function
from tensorflow.python.tpu.ops import tpu_ops
from tensorflow_estimator.python.estimator.tpu import tpu_context, tpu_estimator, util

from ferry_core.errors import UserError
from ferry_core.scripts import CORES_PER_HOST, ONE_ITERATION, Setup, Signature
from ferry_tf1.graph.loading import portable
from ferry_tf1.scripts.calls import Values
from ferry_tf1.scripts.iterations import Iterations
from ferry_tf1.scripts.link import Link
from ferry_tf1.scripts.patching import around
from ferry_tf1.scripts.session import executor_of
from ferry_tf1.scripts.tpu import System

_STATE_FORMAT = 1


def install(ferry: Link, setup: Setup, system: System) -> None:
    _size_the_system(ferry, setup, system)
    _run_one_step_a_call(leaves_no_trace=bool(setup.compared_steps))
    _evaluate_every_shard()
    if setup.needs_only_shapes:
        _plan_the_step_first()

    @around(tf.train.Saver, "save")
    def save(original: Any, self: Any, sess: Any, *args: Any, **kwargs: Any) -> Any:
        loop = getattr(getattr(sess, "graph", None), "ferry_loop", None)
        if loop:
            loop.save(sess)
        return original(self, sess, *args, **kwargs)


def _size_the_system(ferry: Link, setup: Setup, system: System) -> None:
    @around(tpu_context, "_get_tpu_context")
    def create(
        original: Any,
        config: Any,
        train: Any,
        evaluate: Any,
        predict: Any,
        use_tpu: Any,
        eval_on_tpu: Any,
        embedding: Any = None,
    ) -> Any:
        if use_tpu:
            if embedding:
                ferry.refuse("uses TPUEstimator's embedding_config_spec, which ferry does not cover")
            given = config.tpu_config
            width = given.num_cores_per_replica or 1
            shards = ferry.shards_for(os.fspath(config.model_dir)) or given.num_shards
            shards = shards or max(CORES_PER_HOST // width, 1)
            # How a shard's input was split among its cores does not change its result.
            config._tpu_config = given._replace(num_shards=shards, input_partition_dims=None)
            system.cores = shards * width
        return original(config, train, evaluate, predict, use_tpu, eval_on_tpu, embedding)

    def system_of(context: Any) -> System:
        given = context._config.tpu_config
        # TPUEstimator would refuse to evaluate on several hosts.
        alone = (
            context._mode != tf.estimator.ModeKeys.TRAIN and not context.is_input_broadcast_with_iterators()
        )
        return System(given.num_shards * (given.num_cores_per_replica or 1), alone)

    def metadata(context: Any) -> Any:
        if "ferry_metadata" not in vars(context):  # each mode has its own copy of the context
            context.ferry_metadata, context._lazy_device_assignment_dict = system_of(context).metadata(), {}
        return context.ferry_metadata

    contexts = tpu_context._InternalTPUContext
    contexts._get_tpu_system_metadata = metadata
    contexts.master_job = property(
        lambda self: "tpu_worker" if self._use_tpu and self.num_hosts > 1 else None
    )


def _run_one_step_a_call(leaves_no_trace: bool) -> None:
    module = tpu_estimator
    around(module._SetEvalIterationsHook, "__init__")(lambda original, self, _: original(self, 1))
    around(module._OutfeedHostCall, "__init__")(lambda original, self, ctx, **_: original(self, ctx))
    module._TPUStopAtStepHook = lambda _, steps, last: tf.train.StopAtStepHook(steps, last)
    module._wrap_computation_in_while_loop = lambda device, op_fn: op_fn()
    module._wrap_computation_in_while_loop_with_stopping_signals = lambda device, op_fn: op_fn()["ops"]
    module._sync_variables_ops = lambda _: [tf.no_op()]  # weights are checked as they are saved
    module.TPUInfeedOutfeedSessionHook = module.TPUInfeedOutfeedSessionHookForPrediction = functools.partial(
        _Loop, leaves_no_trace
    )
    module.InstallSignalHandlerHook = tf.train.SessionRunHook  # which would take Ctrl-C


def _evaluate_every_shard() -> None:
    """A TPU reported the first shard's loss, and so left most of the evaluation set out of it."""

    @around(tpu_estimator._ModelFnWrapper, "_call_model_fn")
    def build(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        spec, shards = original(self, *args, **kwargs), tpu_function.get_tpu_context().number_of_shards
        if shards and self._ctx.mode == tf.estimator.ModeKeys.EVAL:
            return spec._replace(loss=tpu_ops.cross_replica_sum(spec.loss) / shards)
        return spec


def _plan_the_step_first() -> None:
    """Before any variable has a value. If the plan tells ferry every shape, it ends the script there."""

    @around(tf.estimator.Estimator, "_train_with_estimator_spec")
    def train(original: Any, self: Any, spec: Any, *args: Any) -> Any:
        train_op = getattr(spec.train_op, "op", spec.train_op)
        with tf.Session() as session:
            executor = executor_of(session)
            assert executor
            for loop in executor.plan(Signature((train_op.name, spec.loss.name), ())).loops:
                executor.plan(Signature((loop.step,), ()))
        return original(self, spec, *args)


class _Loop(tf.train.SessionRunHook):
    """Fills the infeed and empties the outfeed with each step, and knows where in the TPU's loop that step would be.

    Within a loop each shard keeps its own variables, and at its end all take the first's. A TPU was saved only there.
    A save from within a loop therefore gets a file beside it, with what the other shards hold.
    """

    def __init__(
        self,
        leaves_no_trace: bool,
        ctx: Any,
        enqueue_ops: Any,
        dequeue_ops: Any,
        outfeed_every_n_steps: int = 1,
        **_: Any,
    ):
        graph, self._every, self._taken = tf.get_default_graph(), outfeed_every_n_steps, 0
        for op in graph.get_operations():
            if op.type == "TPUReplicateMetadata":
                op._set_attr(ONE_ITERATION, tf.AttrValue(b=True))
        self._always, self._sometimes = tf.nest.flatten(enqueue_ops), dequeue_ops
        if isinstance(dequeue_ops, dict):  # in training
            self._always += tf.nest.flatten(dequeue_ops.get("__force_dequeue", []))
            self._sometimes = None if leaves_no_trace else dequeue_ops.get("host_call")
        # It opens and flushes the writers of summaries.
        self._writers = (
            tf.train.SessionRunHook() if leaves_no_trace else tpu_estimator._OutfeedHostCallHook([])
        )
        length = util.parse_iterations_per_loop(ctx.config.tpu_config.iterations_per_loop)
        self._trains = ctx.mode == tf.estimator.ModeKeys.TRAIN
        self._length = length.value if self._trains and length.unit == "count" else None
        self._seconds = math.inf if length.unit == "count" else length.value
        self._iterations: Iterations | None = None
        self._folder, self._needs_batch = ctx.config.model_dir, ctx.mode != tf.estimator.ModeKeys.PREDICT
        self._copies: list[str] = []
        graph.ferry_loop = self if self._trains and not leaves_no_trace else None

    def begin(self) -> None:
        self._writers.begin()

    def after_create_session(self, session: Any, coordinator: Any) -> None:
        self._writers.after_create_session(session, coordinator)
        executor = executor_of(session)
        if executor is None:
            raise UserError("use_tpu=True needs a master that is not a server of the program's own")
        self._executor = executor
        self._executor.describe()
        if session.graph.ferry_loop and session.graph.ferry_reporter.counter:
            self._iterations = Iterations(executor, session.graph.ferry_reporter)
        self._settle, self._copies = self._executor.device("shard_copies")
        if self._copies and self._trains and tf.gfile.Exists(self._path(session)):
            self._begin_loop()
            with tf.gfile.Open(self._path(session), "rb") as file:
                stored = dict(np.load(io.BytesIO(file.read())))
            if stored["format"] != _STATE_FORMAT:
                raise UserError("a newer ferry wrote this file", self._path(session), hint="upgrade ferry")
            self._taken = int(stored["taken"])
            self._executor.variables.load({name: stored[name] for name in self._copies if name in stored})

    def before_run(self, context: Any) -> Any:
        if self._is_between_loops():
            self._begin_loop()
        if not self._iterations:
            return tf.train.SessionRunArgs(self._take_step())
        self._executor.loop = self._lead_up
        return tf.train.SessionRunArgs(self._always)

    def _lead_up(self, fed: Values) -> list[str]:
        """Take the loop's steps but the last. Returns that one's ops."""
        assert self._iterations
        deadline = time.monotonic() + self._seconds

        def has_room() -> bool:
            return self._taken + 1 < (self._length or math.inf) and time.monotonic() < deadline

        self._iterations.run(fed, has_room, self._take_step)
        return [each.name for each in self._take_step()]

    def _take_step(self) -> list[Any]:
        """The ops that fill its infeed and empty its outfeed."""
        ops = self._sometimes if self._taken % self._every == 0 else None
        self._taken += 1
        return [*self._always, *(each for each in tf.nest.flatten(ops) if each is not None)]

    def after_run(self, context: Any, values: Any) -> None:
        self._needs_batch = False

    def end(self, session: Any) -> None:
        self._writers.end(session)
        if self._needs_batch and self._taken:  # a TPU failed too, where an Estimator reports a loss of 0
            cause = (
                "End of sequence: input_fn gave no whole batch. Has it fewer examples than the batch size?"
            )
            raise tf.errors.OutOfRangeError(None, None, cause)

    def save(self, session: Any) -> None:
        if not self._copies:
            return
        kept = {
            path.rpartition("-")[2][: -len(".index")] for path in tf.gfile.Glob(f"{self._folder}/*.index")
        }
        path = self._path(session)
        for other in tf.gfile.Glob(f"{self._folder}/ferry-shards-*.npz"):
            if other.rpartition("-")[2][: -len(".npz")] not in kept or (
                other == path and self._is_between_loops()
            ):
                tf.gfile.Remove(other)
        if not self._is_between_loops():
            values, buffer = self._executor.variables.newest(self._copies), io.BytesIO()
            stored: dict[str, Any] = {name: portable(value) for name, value in values.items()}
            np.savez(buffer, format=_STATE_FORMAT, taken=self._taken, **stored)
            file_io.atomic_write_string_to_file(path, buffer.getvalue())

    def _is_between_loops(self) -> bool:
        return self._taken == 0 or (self._length is not None and self._taken >= self._length)

    def _begin_loop(self) -> None:
        self._taken = 0
        if self._copies:
            self._executor.run(Signature((self._settle,), ()), [])

    def _path(self, session: Any) -> str:
        return f"{self._folder}/ferry-shards-{session.run(tf.train.get_global_step(session.graph))}.npz"

"""TensorFlow's own Estimator runs, with all its hooks. Only the session beneath it is ferry's."""

from __future__ import annotations

import re
import sys
import types
import zlib
from typing import Any

import tensorflow as tf
from tensorflow.python.training import monitored_session, session_manager
from tensorflow_estimator.python.estimator import estimator as estimator_lib
from tensorflow_estimator.python.estimator.tpu import tpu_estimator

from ferry_core.scripts import Setup
from ferry_tf1.scripts.patching import around
from ferry_tf1.scripts.session import Call, Session

_INSPECTS_THE_STEP = re.compile("Profiler|Debug|MetadataCapture")
_WRITERS = (
    tf.train.CheckpointSaverHook,
    tf.train.SummarySaverHook,
    tf.train.StepCounterHook,
    tpu_estimator._OutfeedHostCallHook,
)


def install(ferry: Any, setup: Setup) -> None:
    _limit_steps(ferry, setup)

    @around(estimator_lib.Estimator, "__init__")
    def construct(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        config = self._config
        uncovered = {
            "train_distribute": config.train_distribute,
            "eval_distribute": config.eval_distribute,
            "a cluster in TF_CONFIG": config.num_ps_replicas or config.num_worker_replicas > 1,
        }
        for name in filter(uncovered.get, uncovered):
            ferry.refuse(
                f"uses {name}, which ferry does not cover", "--max_cores spreads a step over devices"
            )

    @around(estimator_lib.Estimator, "_create_and_assert_global_step")
    def seed(original: Any, self: Any, graph: tf.Graph) -> Any:
        if graph.seed is None:  # with the step in it, or each call of train would shuffle as the first did
            graph.seed = zlib.crc32(repr((setup.seed, _saved_step(self))).encode()) >> 1
        return original(self, graph)

    @around(estimator_lib.Estimator, "_call_model_fn")
    def build(original: Any, self: Any, features: Any, labels: Any, mode: str, config: Any) -> Any:
        graph = tf.get_default_graph()
        our_seed = graph.seed if self._config.tf_random_seed is None else None
        call = graph.ferry_call = Call(mode, self.model_dir, our_seed)
        call.spec = original(self, features, labels, mode, config)
        graph.ferry_call = call  # a model_fn may call another Estimator's
        return call.spec

    @around(tpu_estimator._OutfeedHostCall, "create_cpu_hostcall")
    def mark_host_calls(original: Any, host_calls: Any) -> Any:
        graph = tf.get_default_graph()
        before, result = graph.version, original(host_calls)
        if hasattr(graph, "ferry_call"):
            graph.ferry_call.host_calls.update(op.name for op in graph.get_operations() if op._id > before)
        return result

    @around(monitored_session._MonitoredSession, "__init__")
    def monitor(original: Any, self: Any, creator: Any, hooks: Any, *args: Any, **kwargs: Any) -> None:
        call = getattr(tf.get_default_graph(), "ferry_call", None)
        if call:
            # Parity leaves the run's folder as it is.
            hooks = [x for x in hooks or () if not (setup.compared_steps and isinstance(x, _WRITERS))]
            for hook in [x for x in hooks if _INSPECTS_THE_STEP.search(type(x).__name__)]:
                ferry.note(
                    f"{type(hook).__name__} is passed over: it looks inside a step of TensorFlow's", True
                )
                hooks.remove(hook)
            call.hooks = hooks
        original(self, creator, hooks, *args, **kwargs)

    def create_session(target: str, graph: tf.Graph, config: Any) -> tf.Session:
        if not hasattr(graph, "ferry_call"):
            return tf.Session(target, graph, config)
        return Session(ferry, setup, graph.ferry_call, graph, config)

    session_manager.session = types.SimpleNamespace(Session=create_session)

    @around(tf.train.Saver, "save")
    def save(original: Any, self: Any, sess: Any, *args: Any, **kwargs: Any) -> Any:
        path = original(self, sess, *args, **kwargs)
        if isinstance(sess, Session) and path:
            ferry.saved(sess.global_step(), path)
        return path


def _limit_steps(ferry: Any, setup: Setup) -> None:
    passed_over = []

    @around(estimator_lib.Estimator, "train")
    def train(
        original: Any,
        self: Any,
        input_fn: Any,
        hooks: Any = None,
        steps: int | None = None,
        max_steps: int | None = None,
        saving_listeners: Any = None,
    ) -> Any:
        if setup.compared_steps:  # even if the run is complete
            steps, max_steps = setup.compared_steps, None
        elif setup.last_step is not None:
            start = _saved_step(self)
            if start >= setup.last_step:
                ferry.note(f"{self.model_dir} is at step {start}; raise --steps to train on")
                if self.model_dir in passed_over:  # the script's own loop may wait for a later step for ever
                    sys.exit(0)
                passed_over.append(self.model_dir)
                return self
            if steps is not None:
                steps = min(steps, setup.last_step - start)
            else:
                max_steps = setup.last_step if max_steps is None else min(max_steps, setup.last_step)
        return original(self, input_fn, hooks, steps, max_steps, saving_listeners)


def _saved_step(estimator: Any) -> int:
    return int(estimator_lib._load_global_step_from_checkpoint_dir(estimator.model_dir))

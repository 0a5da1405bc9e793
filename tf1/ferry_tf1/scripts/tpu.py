"""TPUEstimator builds its real TPU graph, for a TPU that is never looked for. The device then plays the TPU."""

from __future__ import annotations

import inspect
import os
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import tpu_strategy
from tensorflow.python.distribute.cluster_resolver import tpu_cluster_resolver
from tensorflow.python.tpu import tpu_function, tpu_system_metadata
from tensorflow.python.tpu.ops import tpu_ops
from tensorflow_estimator.python.estimator.tpu import tpu_context, tpu_estimator, util

from ferry_core.scripts import Setup
from ferry_tf1.scripts.patching import around

DEFAULT_SHARDS = 8  # one Cloud TPU
_ADDRESS = "grpc://tpu.invalid:8470"  # of any TPU that has only a name; no session connects to it


def install(ferry: Any, setup: Setup) -> None:
    _ask_no_cloud()
    _run_one_step_a_call()
    _evaluate_every_shard()
    _refuse_other_apis(ferry)

    @around(tpu_estimator.TPUEstimator, "__init__")
    def construct(original: Any, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        if given["use_tpu"] and hasattr(given["config"], "tpu_config"):
            tpu = given["config"].tpu_config
            uncovered = {
                "embedding_config_spec": given["embedding_config_spec"],
                "num_cores_per_replica": (tpu.num_cores_per_replica or 1) > 1,
                "input_partition_dims": tpu.input_partition_dims,
            }
            for name in filter(uncovered.get, uncovered):
                ferry.refuse(f"uses TPUEstimator's {name}, which ferry does not cover")
            shards = _asked_shards(ferry, setup, given) or tpu.num_shards or DEFAULT_SHARDS
            tpu = tpu._replace(
                num_shards=shards, num_cores_per_replica=None, experimental_host_call_every_n_steps=1
            )
            given["config"] = given["config"].replace(tpu_config=tpu)
        original(*call.args, **call.kwargs)


def _asked_shards(ferry: Any, setup: Setup, given: dict[str, Any]) -> int | None:
    model_dir = given["model_dir"] or given["config"].model_dir
    return ferry.shards_for(os.fspath(model_dir)) if model_dir else setup.shards


def _ask_no_cloud() -> None:
    def construct(self: Any, tpu: Any = None, *_: Any, **__: Any) -> None:
        self._tpu, self._job_name, self._environment = tpu, "worker", ""
        self.task_type, self.task_id, self.rpc_layer = "worker", 0, None

    def one_host(self: Any) -> Any:
        cores = self._config.tpu_config.num_shards or DEFAULT_SHARDS
        return tpu_system_metadata._TPUSystemMetadata(cores, 1, cores, None, [])

    resolver = tpu_cluster_resolver.TPUClusterResolver
    resolver.__init__ = construct
    resolver.master = lambda self, *_, **__: self._tpu if str(self._tpu).startswith("grpc://") else _ADDRESS
    resolver.cluster_spec = lambda _: tf.train.ClusterSpec({})
    resolver.num_accelerators = lambda *_, **__: {"TPU": DEFAULT_SHARDS}
    tpu_cluster_resolver.is_running_in_gce = lambda: False
    tpu_context._InternalTPUContext._get_tpu_system_metadata = one_host
    tpu_context._InternalTPUContext.master_job = None


def _run_one_step_a_call() -> None:
    """So hooks see every step, and a stop need not wait for `iterations_per_loop` of them."""
    module = tpu_estimator
    around(util, "parse_iterations_per_loop")(lambda original, given: original(given) and original(1))
    around(module._SetEvalIterationsHook, "__init__")(lambda original, self, _: original(self, 1))
    module._TPUStopAtStepHook = lambda _, steps, last: tf.train.StopAtStepHook(steps, last)
    module._wrap_computation_in_while_loop = lambda device, op_fn: op_fn()
    module._wrap_computation_in_while_loop_with_stopping_signals = lambda device, op_fn: op_fn()["ops"]
    module._sync_variables_ops = lambda _: [tf.no_op()]  # weights are checked as they reach the host
    module.TPUInfeedOutfeedSessionHook = module.TPUInfeedOutfeedSessionHookForPrediction = _HostCallHook
    # These keep a remote worker alive, and take Ctrl-C.
    module.session_support.GracefulShutdownHook = lambda **_: tf.train.SessionRunHook()
    module.InstallSignalHandlerHook = tf.train.SessionRunHook


def _evaluate_every_shard() -> None:
    """A TPU reported the first shard's loss, and so left most of the evaluation set out of it."""

    @around(tpu_estimator._ModelFnWrapper, "_call_model_fn")
    def build(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        spec, shards = original(self, *args, **kwargs), tpu_function.get_tpu_context().number_of_shards
        if shards and self._ctx.mode == tf.estimator.ModeKeys.EVAL:
            return spec._replace(loss=tpu_ops.cross_replica_sum(spec.loss) / shards)
        return spec


class _HostCallHook(tpu_estimator._OutfeedHostCallHook):
    """Runs what takes from the outfeed with each step, as TPUEstimator does without a TPU."""

    def __init__(self, ctx: Any, enqueue_ops: Any, dequeue_ops: Any, **_: Any) -> None:
        if isinstance(dequeue_ops, dict):  # in training, by name
            dequeue_ops = dequeue_ops.get("host_call")
        super().__init__([each for each in tf.nest.flatten(dequeue_ops) if each is not None])


def _refuse_other_apis(ferry: Any) -> None:
    for owner, attribute, name in (
        (tpu_strategy.TPUExtended, "__init__", "TPUStrategy"),
        (tpu_ops, "configure_distributed_tpu", "tpu.initialize_system"),
    ):
        cause = f"drives the TPU through {name}, and ferry covers only TPUEstimator"
        setattr(owner, attribute, lambda *_, cause=cause, **__: ferry.refuse(cause))

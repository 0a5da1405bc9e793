"""The `TPUEstimator` and its model function. The same code builds the CPU's graphs and the TPU's."""

from __future__ import annotations

import functools
from typing import Any, Mapping

import numpy as np
import tensorflow as tf
from tensorflow.python.training import monitored_session
from tensorflow_estimator.python.estimator.tpu import tpu_estimator

from ferry_core.swag.config import ADAM_MEAN, ADAM_SQUARE
from ferry_core.swag.plan import CHECKPOINTS_KEPT, Plan, Start
from ferry_tf1.saving import Bundle
from ferry_tf1.swag import optimizers, records, step

# `tf.contrib.tpu` holds these same classes, and takes seconds to import.
tpu = tf.estimator.tpu

CORES_PER_HOST = 8
HISTORY = "history"  # the collection that holds the variable made by `_remember`

# For a hook that we never use, TPUEstimator would ask the cloud's metadata host where it is running.
tpu_estimator._check_add_preemption_hook = lambda cluster: False
# If its worker restarted, TF would go on from the last save, but with this call's first batches.
monitored_session._PREEMPTION_ERRORS = ()


def make_estimator(
    plan: Plan, start: Start, model_dir: str, master: str, mode: str
) -> tf.estimator.Estimator:
    """It restores the newest checkpoint in `model_dir`, and without one begins from `start`."""
    node = plan.job.tpu
    # On several hosts TPUEstimator predicts only if every core is fed the same batch.
    broadcast = mode == tf.estimator.ModeKeys.PREDICT and node.use_tpu and node.num_tpu_cores > CORES_PER_HOST
    pipelines = tpu.InputPipelineConfig
    config = tpu.RunConfig(
        master=master,
        model_dir=model_dir,
        # Without isolation, two runs on one worker would share their variables.
        session_config=tf.ConfigProto(allow_soft_placement=True, isolate_session_state=True),
        # The trainer's hook reports and saves, after it has seen that the step is finite.
        save_checkpoints_secs=None,
        save_checkpoints_steps=None,
        save_summary_steps=0,
        log_step_count_steps=None,
        tpu_config=tpu.TPUConfig(
            iterations_per_loop=node.iterations_per_loop,
            num_shards=node.num_tpu_cores if node.use_tpu else None,
            per_host_input_for_training=pipelines.BROADCAST if broadcast else pipelines.PER_HOST_V2,
        ),
    )
    return tpu.TPUEstimator(
        model_fn=lambda features, mode, params: model_fn(features, mode, plan, start),
        config=config,
        use_tpu=node.use_tpu,
        train_batch_size=plan.questions_per_step,
        predict_batch_size=plan.job.actions.predict_batch_size,
    )


def model_fn(
    features: Mapping[str, tf.Tensor], mode: str, plan: Plan, start: Start
) -> tf.estimator.tpu.TPUEstimatorSpec:
    inputs = step.Inputs(*(features[name] for name in (*records.SEQUENCES, records.LABEL)))
    weights = _variables(plan, suffix="", trainable=True)
    scaffold_fn = functools.partial(_scaffold, weights, start)
    if mode == tf.estimator.ModeKeys.PREDICT:
        logits = step.logits(weights, inputs, plan)
        return tpu.TPUEstimatorSpec(mode, predictions={"logits": logits}, scaffold_fn=scaffold_fn)

    replicas = plan.job.tpu.num_tpu_cores if plan.job.tpu.use_tpu else 1
    global_step = tf.train.get_global_step()
    number = tf.cast(global_step, tf.int32)
    loss, norm, gradients = step.gradients(weights, inputs, features[records.KEY], plan, replicas)
    rate = optimizers.learning_rate(tf.cast(number, tf.float32), plan)
    slots = {**_variables(plan, f"/{ADAM_MEAN}", False), **_variables(plan, f"/{ADAM_SQUARE}", False)}
    adam = optimizers.BertAdam(
        {**weights, **slots}, rate, corrects_bias=plan.job.training.optimizer == "adamw"
    )
    if plan.job.tpu.use_tpu:
        # This sums over the cores. The division is in its compute_gradients, which BERT never calls.
        adam = tf.tpu.CrossShardOptimizer(adam)
        loss, norm = tf.unstack(tf.tpu.cross_replica_sum(tf.stack([loss, norm])))
    # Waiting for the norm means that no weight is written while the backward pass may still read it.
    with tf.control_dependencies([_remember(tf.stack([loss, norm, rate]), number, plan)]):
        train_op = adam.apply_gradients([(gradients[name], weights[name]) for name in weights], global_step)
    return tpu.TPUEstimatorSpec(mode, loss=loss, train_op=train_op, scaffold_fn=scaffold_fn)


def _variables(plan: Plan, suffix: str, trainable: bool) -> dict[str, tf.Variable]:
    return {
        name + suffix: tf.get_variable(
            name + suffix, shape, tf.float32, tf.zeros_initializer(), trainable=trainable, use_resource=True
        )
        for name, shape in plan.weight_shapes().items()
    }


def _remember(outcome: tf.Tensor, number: tf.Tensor, plan: Plan) -> tf.Operation:
    """Keep each step's loss, norm and rate in a ring: a TPU returns only after a whole loop of steps."""
    size = plan.job.tpu.iterations_per_loop if plan.job.tpu.use_tpu else 1
    ring = tf.get_variable(
        HISTORY,
        [size, *outcome.shape],
        initializer=tf.zeros_initializer(),
        trainable=False,
        collections=[tf.GraphKeys.LOCAL_VARIABLES, HISTORY],
        use_resource=True,
    )
    here = tf.equal(tf.range(size), number % size)
    return ring.assign(tf.where(here, tf.tile(outcome[None], [size, 1]), ring), read_value=False)


def _scaffold(weights: Mapping[str, tf.Variable], start: Start) -> tf.train.Scaffold:
    def load(scaffold: Any, session: tf.Session) -> None:
        """Fed through the session, so a remote worker need not see the first checkpoint."""
        stored: Mapping[str, np.ndarray] = Bundle(start.checkpoint) if start.checkpoint else {}
        for name, variable in weights.items():
            variable.load(start.fresh[name] if name in start.fresh else stored[name], session)

    # Not sharded: only then does the index appear by rename, so that a listed checkpoint is whole.
    saver = tf.train.Saver(sharded=False, max_to_keep=CHECKPOINTS_KEPT, save_relative_paths=True)
    tf.add_to_collection(tf.GraphKeys.SAVERS, saver)  # where the trainer's hook finds it
    return tf.train.Scaffold(init_fn=load, saver=saver)

"""A TPUEstimator program: `FOLDER STEPS [INPUT_MODE]`, on the rows of `data.npy`. Its last line is JSON."""

import json
import sys

import numpy as np
import tensorflow as tf

FOLDER, STEPS, INPUT_MODE = sys.argv[1], int(sys.argv[2]), "".join(sys.argv[3:]) or "PER_HOST_V2"
ROWS, tpu, seen = np.load("data.npy"), tf.contrib.tpu, {}


def input_fn(params, mode):
    seen.setdefault("input", [params["batch_size"], params["context"].num_replicas])
    rows = tf.data.Dataset.from_tensor_slices((ROWS[:, :3], ROWS[:, 3]))
    if mode == tf.estimator.ModeKeys.PREDICT:
        return rows.take(21).batch(params["batch_size"])
    return rows.repeat().batch(params["batch_size"], drop_remainder=True)


def summaries(step, spread):
    writer = tf.contrib.summary.create_file_writer(f"{FOLDER}/host")
    with writer.as_default(), tf.contrib.summary.always_record_summaries():
        return tf.contrib.summary.scalar("spread", tf.reduce_sum(spread), step=step[0])


def model_fn(features, labels, mode, params):
    seen.setdefault("shard", params["batch_size"])
    training = mode == tf.estimator.ModeKeys.TRAIN
    weights = tf.get_variable("weights", [3], initializer=tf.zeros_initializer())
    x = tf.layers.batch_normalization(features, training=training, center=False, scale=False, momentum=0.5)
    outputs = tf.reduce_sum(x * weights, 1)
    with tpu.bfloat16_scope():  # a kernel of ones, whose result is exact, for an op that TF's CPU lacks
        kernel = tf.get_variable("ones", [1] * 4, tf.bfloat16, tf.ones_initializer(), trainable=True)
        outputs *= tf.cast(tf.nn.conv2d(tf.ones_like(kernel), kernel, 1, "SAME"), tf.float32)[0, 0, 0]

    def scaffold_fn():
        tf.train.init_from_checkpoint("first", {"w": "weights"})
        return tf.train.Scaffold()

    spec = {"scaffold_fn": scaffold_fn}
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tpu.TPUEstimatorSpec(mode, predictions={"output": outputs}, **spec)
    loss = tf.reduce_mean((outputs - labels) ** 2)
    if not training:
        metrics = (lambda y, guess: {"error": tf.metrics.mean_absolute_error(y, guess)}, [labels, outputs])
        return tpu.TPUEstimatorSpec(mode, loss=loss, eval_metrics=metrics, **spec)
    step = tf.train.get_global_step()
    host_call = (summaries, [tf.reshape(step, [1]), tf.reshape(tf.reduce_max(features), [1])])
    gradient = tf.clip_by_value(tf.gradients(loss, weights)[0], -1, 1)
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        optimizer = tpu.CrossShardOptimizer(tf.train.GradientDescentOptimizer(0.01))
        train_op = optimizer.apply_gradients([(gradient, weights)], step)
    return tpu.TPUEstimatorSpec(mode, loss=loss, train_op=train_op, host_call=host_call, **spec)


config = tpu.RunConfig(
    cluster=tf.contrib.cluster_resolver.TPUClusterResolver("old-tpu"),
    model_dir=FOLDER,
    save_checkpoints_steps=1000,
    tpu_config=tpu.TPUConfig(
        100, 8, per_host_input_for_training=getattr(tpu.InputPipelineConfig, INPUT_MODE)
    ),
)
estimator = tpu.TPUEstimator(
    model_fn, config=config, train_batch_size=32, eval_batch_size=16, predict_batch_size=16
)
estimator.train(input_fn, max_steps=STEPS)
seen.update({name: float(value) for name, value in estimator.evaluate(input_fn, steps=2).items()})
seen["outputs"] = [float(each["output"]) for each in estimator.predict(input_fn)]
events = tf.train.summary_iterator(max(tf.gfile.Glob(f"{FOLDER}/host/events*")))
seen["spreads"] = [value.simple_value for event in events for value in event.summary.value]
print(json.dumps(seen))

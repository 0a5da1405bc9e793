"""Right programs on which parity is apt to raise a false alarm. Each leaves `run/` and `batches.npz`. Python 3.7."""

import os

import numpy as np
import tensorflow as tf

STEPS = 4


def build(program, folder, seed=0):
    """A program returns a batch's shape for each of its inputs, or a function that draws the batches."""
    tf.disable_control_flow_v2()
    tf.set_random_seed(seed)
    os.makedirs(folder, exist_ok=True)
    random = np.random.RandomState(seed)
    batches = {
        name: shape(random) if callable(shape) else random.normal(size=(STEPS, *shape)).astype(np.float32)
        for name, shape in globals()[program]().items()
    }
    np.savez(f"{folder}/batches.npz", **batches)
    config = tf.ConfigProto(graph_options=tf.GraphOptions(place_pruned_graph=True))
    with tf.Session(config=config) as session:
        session.run(tf.global_variables_initializer())
        tf.train.Saver().save(session, f"{folder}/run/model")


def _input(*shape):
    return tf.placeholder(tf.float32, [None, *shape], "x")


def channels_first():
    """Each kind of op that TF's CPU has only for channels last, and one of them in a loop."""
    x, first = _input(2, 8, 6), {"data_format": "NCHW"}
    kernel = tf.get_variable("kernel", [3, 2, 2, 4])
    x = tf.nn.conv2d(x, kernel, [1, 1, 2, 1], [[0, 0], [0, 0], [1, 1], [0, 1]], **first)
    x = tf.layers.batch_normalization(x, 1, training=True, fused=True)
    x = tf.layers.conv2d_transpose(x, 4, 2, (2, 1), data_format="channels_first", activation=tf.tanh)
    x = tf.nn.depthwise_conv2d(x, tf.get_variable("depthwise", [2, 2, 4, 1]), [1] * 4, "SAME", **first)
    x = tf.nn.max_pool(x, [1, 1, 2, 3], [1, 1, 2, 1], "VALID", **first)
    x = tf.raw_ops.MaxPoolV2(input=x, ksize=[1, 1, 1, 2], strides=[1] * 4, padding="SAME", **first)
    x = tf.space_to_depth(tf.sin(tf.depth_to_space(x, 2, **first)), 2, **first)
    x = tf.map_fn(lambda each: tf.nn.avg_pool(each, [1, 1, 2, 1], [1] * 4, "SAME", **first), x[None])[0]
    x = tf.layers.conv3d(x[..., None], 2, (2, 1, 1), data_format="channels_first")
    x = tf.nn.max_pool3d(x, [1, 1, 1, 2, 1], [1] * 5, "VALID", data_format="NCDHW")
    x = tf.nn.avg_pool3d(x, [1, 1, 2, 1, 1], [1] * 5, "VALID", data_format="NCDHW")
    tf.train.MomentumOptimizer(0.01, 0.9).minimize(tf.reduce_mean(x**2))
    return {"x": (2, 2, 8, 6)}

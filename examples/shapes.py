"""A TPUEstimator program as they were written in 2019. It knows nothing of ferry, and draws its own data.

    ferry run examples/shapes.py --use_tpu --tpu=my-old-tpu --model_dir=shapes

A small convolutional network learns whether a noisy image holds a row, a column or a diagonal.
"""

import numpy as np
import tensorflow as tf

tf.flags.DEFINE_string("model_dir", "shapes", "Where checkpoints and summaries go.")
tf.flags.DEFINE_bool("use_tpu", False, "Train on a TPU.")
tf.flags.DEFINE_string("tpu", None, "The Cloud TPU's name.")
tf.flags.DEFINE_integer("train_steps", 200, "The step to train to.")
FLAGS = tf.flags.FLAGS

SIDE, BATCH = 12, 64


def input_fn_for(seed, count):
    random = np.random.RandomState(seed)
    labels = random.randint(3, size=count).astype(np.int32)
    images = random.normal(0, 0.6, (count, SIDE, SIDE, 1)).astype(np.float32)
    along = np.arange(SIDE)
    for image, label, at in zip(images, labels, random.randint(SIDE, size=count)):
        image[[(at, along), (along, at), (along, (along + at) % SIDE)][label]] += 1

    def input_fn(params):
        examples = tf.data.Dataset.from_tensor_slices((images, labels))
        return examples.shuffle(count).repeat().batch(params["batch_size"], drop_remainder=True)

    return input_fn


def model_fn(features, labels, mode, params):
    training, x = mode == tf.estimator.ModeKeys.TRAIN, features
    for width in (16, 32):
        x = tf.layers.conv2d(x, width, 3, padding="same", use_bias=False)
        x = tf.nn.relu(tf.layers.batch_normalization(x, momentum=0.9, training=training))
    logits = tf.layers.dense(tf.reduce_mean(x, [1, 2]), 3)
    loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
    if not training:

        def metrics(labels, logits):
            return {"accuracy": tf.metrics.accuracy(labels, tf.argmax(logits, 1))}

        return tf.estimator.tpu.TPUEstimatorSpec(mode, loss=loss, eval_metrics=(metrics, [labels, logits]))
    optimizer = tf.train.MomentumOptimizer(0.1, 0.9)
    if params["use_tpu"]:
        optimizer = tf.tpu.CrossShardOptimizer(optimizer)
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        train_op = optimizer.minimize(loss, tf.train.get_global_step())
    return tf.estimator.tpu.TPUEstimatorSpec(mode, loss=loss, train_op=train_op)


def main(_):
    config = tf.estimator.tpu.RunConfig(
        cluster=tf.distribute.cluster_resolver.TPUClusterResolver(FLAGS.tpu) if FLAGS.use_tpu else None,
        model_dir=FLAGS.model_dir,
        tpu_config=tf.estimator.tpu.TPUConfig(iterations_per_loop=100, num_shards=8),
    )
    estimator = tf.estimator.tpu.TPUEstimator(
        model_fn, config=config, use_tpu=FLAGS.use_tpu, train_batch_size=BATCH, eval_batch_size=BATCH
    )
    estimator.train(input_fn_for(seed=0, count=4096), max_steps=FLAGS.train_steps)
    print("accuracy {accuracy:.3f}".format(**estimator.evaluate(input_fn_for(seed=1, count=512), steps=8)))


if __name__ == "__main__":
    tf.app.run()

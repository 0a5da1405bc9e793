"""Train a small tf.contrib.slim ResNet under TPUEstimator."""

import tensorflow as tf
from tensorflow.contrib import slim, tpu
from tensorflow.contrib.slim.nets import resnet_v1

SIDE, CLASSES, WARMUP_STEPS = 32, 5, 6

tf.flags.DEFINE_string("input_file", None, "TFRecords of raw images and labels")
tf.flags.DEFINE_string("model_dir", None, "where to save")
tf.flags.DEFINE_integer("train_batch_size", 8, "over all cores")
tf.flags.DEFINE_integer("train_steps", 40, "the last step")
tf.flags.DEFINE_integer("save_checkpoints_steps", 4, "steps between saves")
tf.flags.DEFINE_float("learning_rate", 0.02, "the rate after warm-up")
tf.flags.DEFINE_bool("use_tpu", False, "build the graph for a TPU")
tf.flags.DEFINE_string("master", "", "the TPU's address")
tf.flags.DEFINE_integer("num_tpu_cores", 8, "shards")
FLAGS = tf.flags.FLAGS


def input_fn(params):
    def parse(record):
        fields = tf.parse_single_example(
            record, dict(image=tf.FixedLenFeature([], tf.string), label=tf.FixedLenFeature([], tf.int64))
        )
        image = tf.reshape(tf.decode_raw(fields["image"], tf.uint8), [SIDE, SIDE, 3])
        return tf.image.random_flip_left_right(tf.cast(image, tf.float32) / 127.5 - 1), tf.cast(
            fields["label"], tf.int32
        )

    return (
        tf.data.TFRecordDataset(FLAGS.input_file)
        .repeat()
        .shuffle(32)
        .map(parse)
        .batch(params["batch_size"], drop_remainder=True)
    )


def model_fn(features, labels, mode, params):
    blocks = [
        resnet_v1.resnet_v1_block("block1", base_depth=4, num_units=2, stride=2),
        resnet_v1.resnet_v1_block("block2", base_depth=8, num_units=1, stride=1),
    ]
    with slim.arg_scope(resnet_v1.resnet_arg_scope(weight_decay=1e-3, batch_norm_decay=0.9)):
        logits, _ = resnet_v1.resnet_v1(features, blocks, CLASSES, is_training=True, scope="resnet")
    loss = tf.losses.softmax_cross_entropy(
        tf.one_hot(labels, CLASSES), tf.squeeze(logits, [1, 2]), label_smoothing=0.1
    )
    loss += tf.losses.get_regularization_loss()

    step = tf.train.get_global_step()
    rate = FLAGS.learning_rate * tf.minimum(tf.cast(step + 1, tf.float32) / WARMUP_STEPS, 1.0)
    for boundary in (8, 24):
        rate = tf.where(step < boundary, rate, rate / 10)
    optimizer = tf.train.MomentumOptimizer(rate, momentum=0.9, use_nesterov=True)
    if FLAGS.use_tpu:
        optimizer = tpu.CrossShardOptimizer(optimizer)
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        return tpu.TPUEstimatorSpec(mode, loss=loss, train_op=optimizer.minimize(loss, step))


def main(_):
    shards = tpu.TPUConfig(iterations_per_loop=FLAGS.save_checkpoints_steps, num_shards=FLAGS.num_tpu_cores)
    config = tpu.RunConfig(
        master=FLAGS.master,
        model_dir=FLAGS.model_dir,
        save_checkpoints_steps=FLAGS.save_checkpoints_steps,
        tpu_config=shards,
    )
    estimator = tpu.TPUEstimator(
        model_fn, config=config, use_tpu=FLAGS.use_tpu, train_batch_size=FLAGS.train_batch_size
    )
    estimator.train(input_fn, max_steps=FLAGS.train_steps)


if __name__ == "__main__":
    tf.app.run(main)

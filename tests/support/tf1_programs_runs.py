"""Programs for the tests of reading, of finding the step, and of what is refused. Python 3.7."""

import tensorflow as tf
from tensorflow.python.tpu import training_loop
from tensorflow.python.tpu.ops import tpu_ops


def _loss(g):
    logits = tf.identity(tf.tensordot(g.x, g.w, 1), "logits")
    return tf.reduce_mean(tf.square(logits - tf.gather(g.table, g.ids)), name="error")


def unmarked(g):
    """No summary names the loss, which is a sum, and the train op does more than the optimizer's."""
    loss = tf.add(_loss(g), tf.nn.l2_loss(g.w), "total")
    step = tf.train.get_or_create_global_step()
    update = tf.train.MomentumOptimizer(0.1, 0.5, use_nesterov=True).apply_gradients(
        [(tf.gradients(loss, g.w)[0], g.w)], step
    )
    with tf.control_dependencies([update]):
        train = tf.group(tf.train.ExponentialMovingAverage(0.9).apply([g.w]), name="train")
    return {"fetch": [loss], "train": train, "saver": tf.train.Saver([g.w, g.table, step])}


def two_players(g):
    first, second = _loss(g), tf.negative(_loss(g), "gain")
    rate = tf.Variable(0.1, trainable=False, name="rate")
    tf.train.AdamOptimizer(rate, beta1=0.5).minimize(first, var_list=[g.w], name="one")
    tf.train.GradientDescentOptimizer(0.2).minimize(second, var_list=[g.table], name="other")
    return {}


def hand_written_adam(g):
    loss, rate, updates = _loss(g), tf.constant(0.03), []
    for weight, gradient in zip((g.w, g.table), tf.gradients(loss, [g.w, g.table])):
        gradient = tf.convert_to_tensor(gradient)
        m, v = (tf.Variable(tf.zeros_like(weight), trainable=False) for _ in "mv")
        mean, square = 0.8 * m + 0.2 * gradient, 0.95 * v + 0.05 * tf.square(gradient)
        change = rate * (mean / (tf.sqrt(square) + 1e-5) + 0.02 * weight)
        updates += [weight.assign(weight - change), m.assign(mean), v.assign(square)]
    return {"fetch": [loss], "train": tf.group(updates)}


def pipeline(g):
    def parse(record):
        kinds = {
            "b": tf.FixedLenFeature([3], tf.float32),
            "a": tf.FixedLenFeature([], tf.int64),
            "s": tf.VarLenFeature(tf.int64),
        }
        features = tf.parse_single_example(record, kinds)
        return features["b"] * 2, tf.cast(features["a"], tf.int32)

    rows, labels = (
        tf.data.TFRecordDataset("absent").map(parse).cache().batch(2).make_one_shot_iterator().get_next()
    )
    tf.train.AdagradOptimizer(0.1).minimize(
        tf.losses.sparse_softmax_cross_entropy(labels, tf.matmul(rows, g.w))
    )
    return {}


def unrunnable(g):
    called = tf.py_func(lambda x: x, [g.x], tf.float32)
    with tf.control_dependencies([tf.write_file("written", "text")]):
        loss = _loss(g) + tf.reduce_sum(called) + tf.cast(tf.timestamp(), tf.float32)
    tf.train.GradientDescentOptimizer(0.1).minimize(loss)
    tf.linalg.band_part(tf.boolean_mask(g.x, g.lengths > 1), 0, 0, "band")
    return {}


def reporting(g):
    with tf.control_dependencies(
        [tf.print(g.x, output_stream="file://printed"), tf.assert_less(g.lengths, 6, message="too long")]
    ):
        loss = tf.Print(_loss(g), [tf.as_string(g.x)])
    return {"train": tf.train.GradientDescentOptimizer(0.1).minimize(loss)}


def noisy(g):
    draw = lambda name, **seed: tf.random.uniform([8], name=name, **seed)
    tf.set_random_seed(None)
    draw("one"), draw("other"), draw("seeded", seed=3), draw("seeded_alike", seed=3)
    tf.identity(tf.map_fn(lambda _: draw("inside"), tf.zeros(2)), "looped")
    keep = tf.placeholder_with_default(0.5, [], "keep")
    loss = tf.reduce_mean(tf.nn.dropout(tf.tensordot(g.x, g.w, 1), keep) ** 2, name="loss")
    return {"train": tf.train.GradientDescentOptimizer(0.1).minimize(loss)}


def recurrent(g):
    step = lambda h, row: tf.tanh(tf.matmul(h, g.w) + row)
    loss = tf.reduce_sum(tf.foldl(step, g.x), name="folded")
    tf.boolean_mask(g.ids, g.ids > 3, "kept")
    tf.range(tf.reduce_sum(g.lengths) * 2, name="long")
    (gradient,) = tf.gradients(loss, g.w)  # a second one would race with the update
    return {
        "fetch": [gradient],
        "train": tf.train.GradientDescentOptimizer(0.1).apply_gradients([(gradient, g.w)]),
    }


def _shard_loss(x):
    h = tf.layers.batch_normalization(
        tf.layers.dense(x, 2, name="dense"), training=True, name="norm", fused=False
    )
    return tf.reduce_mean(h**3)


def on_a_tpu(_):
    """Four shards in a training loop, as TPUEstimator builds them."""

    def step(_):
        (x,) = tpu_ops.infeed_dequeue_tuple([tf.float32], [[6, 3]], name="infeed")
        loss = tf.identity(_shard_loss(x), "shard_loss")
        tf.identity(tpu_ops.cross_replica_sum(loss, [[0, 3], [1, 2]]), "paired")
        tf.identity(tpu_ops.collective_permute(loss, [[0, 1], [1, 2]]), "permuted")
        tf.identity(tpu_ops.all_to_all(x[:4], 1, 0, 4), "exchanged")
        tf.random.uniform([], name="drawn")
        tf.gather(x, 99, name="clamped")
        with tf.control_dependencies(
            [*tf.get_collection(tf.GraphKeys.UPDATE_OPS), tpu_ops.outfeed_enqueue_tuple([loss])]
        ):
            train = tf.tpu.CrossShardOptimizer(tf.train.GradientDescentOptimizer(0.1)).minimize(loss)
        with tf.control_dependencies([train]):
            return tf.identity(loss)

    tf.tpu.shard(lambda: training_loop.repeat(100, step, [0.0]), num_shards=4, outputs_from_all_shards=False)
    return {}


def as_on_a_tpu(g):
    """The same step, for the four rows of `x`: batch norm for each, the mean gradient, and the first's statistics."""
    with tf.variable_scope("", reuse=tf.AUTO_REUSE):
        losses = [_shard_loss(g.x[shard]) for shard in range(4)]
    with tf.control_dependencies([*losses, *tf.get_collection(tf.GraphKeys.UPDATE_OPS)[:2]]):
        return {
            "fetch": [tf.stack(losses)],
            "train": tf.train.GradientDescentOptimizer(0.1).minimize(tf.add_n(losses) / 4),
        }

"""The programs of `compiling.py`: `NAME SIZE`. Each gives what to fetch, and the feeds of its calls."""

import sys

import numpy as np
import tensorflow as tf

WORDS = 1000


def shapes(count):
    """Attention over batches that are padded to their longest row."""
    ids = tf.placeholder(tf.int32, [4, None])
    x = tf.gather(tf.get_variable("embedding", [WORDS, 32]), ids)
    for _ in range(2):
        x += tf.nn.softmax(tf.matmul(tf.layers.dense(x, 32), x, transpose_b=True)) @ tf.layers.dense(x, 32)
    loss = tf.losses.sparse_softmax_cross_entropy(ids, tf.layers.dense(x, WORDS))
    train = tf.train.AdamOptimizer().minimize(loss)
    return [loss, train], [{ids: np.ones([4, 2 + length])} for length in range(count)]


def sampler(tokens):
    """As GPT-2 samples: each token attends to all before it, which a concat collects."""
    mixing = tf.get_variable("mixing", [32, 32])

    def extend(past):
        attention = tf.nn.softmax(tf.matmul(past[-1:] @ mixing, past, transpose_b=True))
        return tf.concat([past, tf.tanh(attention @ past)], 0)

    start, growing = (0, tf.ones([1, 32])), (tf.TensorShape([]), tf.TensorShape([None, 32]))
    loop = tf.while_loop(lambda n, _: n < tokens, lambda n, past: (n + 1, extend(past)), start, growing)
    return loop, [{}]


def unrolled(steps):
    """A language model of two layers with dropout, under `static_rnn`."""
    ids, cells = tf.placeholder(tf.int32, [20, steps + 1]), tf.nn.rnn_cell
    x = tf.gather(tf.get_variable("embedding", [WORDS, 200]), ids[:, :-1])
    layers = [cells.DropoutWrapper(cells.BasicLSTMCell(200), output_keep_prob=0.9) for _ in range(2)]
    ys, _ = tf.nn.static_rnn(cells.MultiRNNCell(layers), tf.unstack(x, axis=1), dtype=tf.float32)
    loss = tf.losses.sparse_softmax_cross_entropy(ids[:, 1:], tf.layers.dense(tf.stack(ys, 1), WORDS))
    return [loss, tf.train.AdamOptimizer().minimize(loss)], [{ids: np.ones([20, steps + 1])}] * 3


fetches, calls = globals()[sys.argv[1]](int(sys.argv[2]))
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for feeds in calls:
        session.run(fetches, feeds)

"""TensorFlow's own layers, losses and metrics, which show that the ops they are made of fit together. Python 3.7."""

import tensorflow as tf


def inverse_of_a_transform(g):
    rows = tf.complex(g.w + 3 * tf.eye(int(g.w.shape[0])), g.w)[None, None]
    return tf.real(tf.linalg.inv(tf.transpose(tf.signal.ifft2d(tf.signal.fft2d(rows) * 2), [1, 0, 3, 2])))


def _logits(g):
    return tf.layers.dense(tf.tensordot(g.x, g.w, 1), 7)


def gradient_penalty(g):
    """A GAN's, which needs the gradients of gradient ops."""
    images = tf.reshape(g.x[:, :, None] * g.x[:, None], [4, 6, 6, 3])
    hidden = tf.layers.conv2d(images, 2, 3, padding="same", activation=tf.nn.elu)
    hidden = tf.layers.max_pooling2d(hidden, 2, 2)
    (slopes,) = tf.gradients(tf.sigmoid(tf.layers.conv2d_transpose(hidden, 1, 2)), images)
    return tf.square(tf.norm(tf.layers.flatten(slopes), axis=1) - 1)


def ctc_with_labels_of_several_lengths(g):
    places = tf.where(tf.sequence_mask(g.lengths // 3 + 1, 6))
    labels = tf.SparseTensor(places, tf.gather_nd(g.ids % 6, places), [4, 6])
    return tf.nn.ctc_loss(labels, _logits(g), tf.fill([4], 6), time_major=False) / 10


def ranking_metrics(g):
    labels, logits = tf.cast(g.ids[:, :2], tf.int64), _logits(g)[:, 0]
    weights = tf.cast(g.lengths, tf.float32)
    _, update = tf.metrics.recall_at_k(labels, logits, 2, weights=weights)
    return {"fetch": [tf.bincount(g.ids)], "train": update}

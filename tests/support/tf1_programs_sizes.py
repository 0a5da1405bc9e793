"""Programs whose tensors have sizes that depend on the data. Python 3.7."""

import tensorflow as tf
from tensorflow.python.framework import function
from tensorflow.python.ops import functional_ops


def _kept(g):
    return tf.boolean_mask(tf.tensordot(g.x, g.w, 1), g.ids > 2)


def reductions(g):
    kept = _kept(g)
    each = tf.reduce_mean, tf.reduce_sum, tf.reduce_max, tf.reduce_min, tf.reduce_logsumexp
    return (
        [reduce(kept, axis) for reduce in each for axis in (None, 0, 1)],
        tf.argmax(kept),
        tf.reduce_all(kept > -9),
    )


def nothing_kept(g):
    kept = tf.boolean_mask(tf.tensordot(g.x, g.w, 1), g.ids > 99)
    return (
        kept,
        tf.reduce_sum(kept),
        tf.cond(tf.size(kept) > 0, lambda: tf.reduce_mean(kept), lambda: g.w[0, 0]),
    )


def masked_cross_entropy(g):
    places = tf.where(g.ids > 1)
    logits = tf.layers.dense(tf.gather_nd(g.x, places), 7)
    labels = tf.gather_nd(g.ids, places)
    return (
        tf.losses.sparse_softmax_cross_entropy(labels, logits),
        tf.losses.softmax_cross_entropy(tf.one_hot(labels, 7), logits),
        tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels=tf.ones_like(logits), logits=logits)),
    )


def attention_over_kept_rows(g):
    kept = _kept(g)
    scores = tf.matmul(kept, kept, transpose_b=True) / 9
    own = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=tf.range(tf.shape(kept)[0]), logits=scores)
    noise = tf.random.stateless_uniform(tf.shape(scores), [1, 2])
    return tf.matmul(tf.nn.softmax(scores + noise), kept), own


def joins_and_slices(g):
    kept, others = _kept(g), tf.boolean_mask(g.x, g.ids < 2)
    joined = tf.concat([kept, g.w, others], 0)
    left, right = tf.split(joined, [1, 2], 1)
    return (
        joined[1:-1],
        joined[::-2, 0],
        joined[-1],
        tf.concat([right, left], 1)[:5],
        tf.stack([kept, kept * 2], 1),
        tf.unstack(kept, axis=1),
        tf.pad(kept, [[1, 2], [0, 1]]),
        tf.tile(kept, [2, 1]),
        tf.cumsum(kept, reverse=True),
        tf.reshape(tf.transpose(kept), [-1]),
    )


def cut_to_the_longest(g):
    longest = tf.reduce_max(g.lengths)
    h = tf.layers.dense(g.x[:, :longest], 2)
    mask = tf.sequence_mask(g.lengths, dtype=tf.float32)
    flat = tf.reshape(tf.slice(g.x, [0, 0, 0], [-1, longest, -1]), [-1, 3])
    back = tf.reshape(tf.matmul(flat, g.w), [tf.shape(g.x)[0], -1, 3])
    return (
        h * mask[:, :, None],
        back,
        tf.reduce_mean(back, 1),
        tf.reshape(back, [4, longest, -1]) + tf.ones([longest, 1]),
    )


def hardest_negatives(g):
    losses = tf.reshape(tf.tensordot(g.x, g.w, 1), [-1])
    hardest, places = tf.nn.top_k(losses, tf.reduce_sum(g.lengths))
    return tf.reduce_mean(hardest), places, tf.nn.top_k(tf.reshape(_kept(g), [-1]), 2).values


def unique_words_and_scatters(g):
    words, places = tf.unique(tf.boolean_mask(g.ids, g.ids > 3))
    rows = tf.gather(g.table, words)
    indices = tf.cast(tf.where(g.ids > 2), tf.int32)
    return (
        words,
        tf.gather(rows, places),
        tf.scatter_nd(indices, _kept(g), tf.shape(g.x)),
        tf.unsorted_segment_sum(_kept(g), indices[:, 0], 4),
        tf.where(_kept(g)[:, 0] > 0, _kept(g), tf.zeros_like(_kept(g))),
    )


def experts(g):
    rows, choice = tf.reshape(g.x, [-1, 3]), tf.reshape(g.ids, [-1]) % 2
    parts = tf.dynamic_partition(rows, choice, 2)
    places = tf.dynamic_partition(tf.range(tf.size(choice)), choice, 2)
    return tf.dynamic_stitch(places, [tf.matmul(parts[0], g.w), tf.tanh(parts[1])]) + rows


def convolution_of_chosen_images(g):
    images = tf.boolean_mask(g.x[..., None], g.lengths > 1) * g.w[0, 0]
    images.set_shape([None, 6, 3, 1])
    return tf.layers.flatten(tf.layers.max_pooling2d(tf.layers.conv2d(images, 2, 2), 2, 1))


def sparse_features(g):
    places = tf.where(g.ids > 3)
    words = tf.SparseTensor(
        places, tf.cast(tf.gather_nd(g.ids, places), tf.int64), tf.shape(g.ids, out_type=tf.int64)
    )
    return (
        tf.nn.safe_embedding_lookup_sparse(g.table, words, combiner="mean"),
        tf.nn.embedding_lookup_sparse(
            g.table,
            words,
            words.__class__(places, tf.gather_nd(g.x[..., 0], places), words.dense_shape),
            combiner="sum",
        ),
        tf.sparse.to_dense(words),
    )


def _ids_of_open_shape(g, least):
    """As a host hands them over: nothing bounds the dense shape."""
    places = tf.where(g.ids >= least)
    shape = tf.cast(tf.reduce_max(g.lengths) * 0 + tf.shape(g.ids), tf.int64)
    return tf.SparseTensor(places, tf.cast(tf.gather_nd(g.ids, places), tf.int64), shape)


def feature_columns(g):
    columns = tf.feature_column
    features = {"some": _ids_of_open_shape(g, 5), "none": _ids_of_open_shape(g, 99), "x": g.x[:, 0]}
    some, none = (columns.categorical_column_with_identity(name, 7, 0) for name in ("some", "none"))
    x = columns.numeric_column("x", 3)
    deep = [x, *(columns.embedding_column(each, 2) for each in (some, none)), columns.indicator_column(some)]
    logits = tf.layers.dense(columns.input_layer(features, deep), 1)
    logits += columns.linear_model(features, [some, none, columns.bucketized_column(x, [0.0, 1.0])])
    loss = tf.losses.sigmoid_cross_entropy(tf.cast(g.lengths[:, None] > 2, tf.float32), logits)
    return {"fetch": [logits, loss], "train": tf.train.FtrlOptimizer(0.3).minimize(loss)}


def sparse_arithmetic_of_open_shape(g):
    ids = _ids_of_open_shape(g, 4)
    rows = tf.SparseTensor(ids.indices, tf.gather_nd(g.x[..., 0], ids.indices), ids.dense_shape)
    return tf.sparse.sparse_dense_matmul(rows, g.table[:6]), tf.stop_gradient(tf.sparse.reduce_sum(rows, 1))


def crf(g):
    likelihood, _ = tf.contrib.crf.crf_log_likelihood(tf.layers.dense(g.x, 7), g.ids, g.lengths)
    loss = -tf.reduce_mean(likelihood)
    return {"fetch": [loss], "train": tf.train.AdagradOptimizer(0.1).minimize(loss)}


def stateful_draws(g):
    state = tf.Variable([1, 2, 3], dtype=tf.int64, use_resource=True, trainable=False)
    shape = [2, tf.reduce_max(g.lengths)]
    return {"fetch": [tf.raw_ops.StatefulUniform(resource=state.handle, algorithm=1, shape=shape)]}


def convolution_of_a_growing_image(g):
    """A convolution cannot take padded rows, so the loop is unrolled."""

    def body(image):
        return tf.concat([image, tf.nn.conv2d(image, g.w[None, None], 1, "SAME")[:, -1:]], 1)

    shapes = tf.TensorShape([1, None, None, 3])
    return {"fetch": [tf.while_loop(lambda _: True, body, [g.x[None]], shapes, maximum_iterations=5)]}


def label_error_rate(g):
    (decoded,), _ = tf.nn.ctc_greedy_decoder(tf.transpose(g.x, [1, 0, 2]), g.lengths)
    places = tf.where(g.ids > 1)
    labels = tf.SparseTensor(places, tf.cast(tf.gather_nd(g.ids, places) % 2, tf.int64), [4, 6])
    return {"fetch": [tf.edit_distance(decoded, labels, normalize) for normalize in (False, True)]}


def uneven_tensor_arrays(g):
    rows = tf.matmul(g.x[0], g.w)
    make = lambda: tf.TensorArray(tf.float32, 2, infer_shape=False, clear_after_read=False)
    pieces = make().split(rows, [2, 4])
    longer = tf.TensorArray(tf.float32, 2, dynamic_size=True).split(rows, [3, 3]).write(2, g.w).concat()
    return make().write(0, rows[:1]).write(1, rows * 2).concat(), pieces.read(0), pieces.read(1), longer


def for_loop(g):
    @function.Defun(tf.int32, tf.float32)
    def body(i, total):
        return tf.sin(total) + tf.cast(i, tf.float32)

    ranges = (0, g.lengths[0], 1), (7, 0, -3)
    return {"fetch": [functional_ops.For(*each, [g.x], body)[0] for each in ranges]}


def temporary_variable(g):
    total = tf.assign(tf.raw_ops.TemporaryVariable(shape=[3, 3], dtype=tf.float32, var_name="total"), g.w)
    with tf.control_dependencies([tf.assign_add(total, g.x[row, :3]) for row in range(2)]):
        return {"fetch": [tf.raw_ops.DestroyTemporaryVariable(ref=total, var_name="total")]}


def _growing(condition, next_row, start):
    body = lambda i, rows: (i + 1, tf.concat([rows, next_row(rows)], 0))
    return tf.while_loop(condition, body, (0, start), (tf.TensorShape([]), tf.TensorShape([None, 3])))[1]


def growing_until_the_data_says(g):
    """It outgrows the first guess, and within that capacity would never end."""
    goes_on = lambda _, rows: tf.reduce_max(abs(rows[-1])) > 0.01
    return {"fetch": [_growing(goes_on, lambda rows: rows[-1:] * 0.8, g.x[0])]}


def gradient_of_a_growing_loop(g):
    next_row = lambda rows: tf.tanh(tf.matmul(tf.reduce_mean(rows, 0, keepdims=True), g.w))
    return _growing(lambda i, _: i < 7, next_row, g.x[0])


def empty_maps(g):
    empty = tf.reshape(g.x, [-1, 3])[:0], tf.reshape(tf.boolean_mask(g.x, g.ids > 99), [-1, 3])
    return {"fetch": [tf.map_fn(lambda row: tf.linalg.matvec(g.w, row), rows) for rows in empty]}


def batch_norm_in_a_cond(g):
    images = tf.layers.conv2d(tf.reshape(g.x, [4, 6, 3, 1]), 2, 2)
    loss = tf.reduce_sum(tf.sin(tf.layers.batch_normalization(images, training=g.positive, fused=True)))
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        return {"fetch": [loss], "train": tf.train.GradientDescentOptimizer(0.01).minimize(loss)}

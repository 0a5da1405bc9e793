"""Small programs in the styles that `ferry eject` meets. Each leaves run/, batches.npz, and TF's next losses."""

import os

import numpy as np
import tensorflow as tf

BEFORE, AFTER = 2, 5  # steps


def build(program, folder, *arguments):
    home = os.getcwd()
    os.chdir(folder)
    os.mkdir("run")
    try:
        with tf.Graph().as_default():
            tf.set_random_seed(1)
            _run(*globals()[program](*arguments))
    finally:
        os.chdir(home)


def _run(loss, update, data, settings=None):
    tf.summary.scalar("loss", loss)
    tf.add_to_collection(tf.GraphKeys.LOSSES, loss)
    steps = [{**{key: x[at] for key, x in data.items()}, **(settings or {})} for at in range(BEFORE + AFTER)]
    with tf.Session(config=tf.ConfigProto(inter_op_parallelism_threads=-1)) as session:
        session.run(tf.global_variables_initializer())
        for feeds in steps[:BEFORE]:
            session.run(update, feeds)
        tf.train.Saver().save(session, "run/model", BEFORE)
        np.save("losses.npy", [session.run([loss, update], feeds)[0] for feeds in steps[BEFORE:]])
    np.savez("batches.npz", **{key.name: x[BEFORE:] for key, x in data.items()})


def _real(*shape):
    return np.random.RandomState(len(shape)).randn(BEFORE + AFTER, *shape).astype(np.float32)


def _whole(limit, *shape):
    return np.random.RandomState(limit).randint(limit, size=(BEFORE + AFTER, *shape)).astype(np.int32)


def fused_transformer(depth):
    """Pre-norm blocks whose query, key and value come from one kernel."""

    def norm(x, name):
        with tf.variable_scope(name):
            mean, variance = tf.nn.moments(x, -1, keep_dims=True)
            scale = tf.get_variable("g", [8], initializer=tf.random_normal_initializer(1, 0.1))
            return (x - mean) * tf.rsqrt(variance + 1e-5) * scale + tf.get_variable("b", [8])

    x = given = tf.placeholder(tf.float32, [2, 5, 8], "x")
    for index in range(depth):
        with tf.variable_scope(f"h{index}"):
            parts = tf.split(tf.layers.dense(norm(x, "ln_1"), 24, name="c_attn"), 3, 2)
            q, k, v = (tf.transpose(tf.reshape(part, [2, 5, 2, 4]), [0, 2, 1, 3]) for part in parts)
            mixed = tf.nn.softmax(tf.matmul(q, k, transpose_b=True) / 2) @ v
            x += tf.layers.dense(tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [2, 5, 8]), 8, name="c_proj")
            x += tf.layers.dense(tf.layers.dense(norm(x, "ln_2"), 32, tf.nn.relu, name="up"), 8, name="down")
    loss = tf.reduce_mean(tf.square(x))
    return loss, tf.train.AdamOptimizer(0.01).minimize(loss), {given: _real(2, 5, 8)}


def clipped_batch_norm():
    """Its gradients never reach its limit."""
    x = tf.placeholder(tf.float32, [4, 3, 3, 2], "x")
    y = tf.layers.batch_normalization(tf.layers.conv2d(x, 3, 1, use_bias=False), momentum=0.9, training=True)
    loss, weights = tf.reduce_mean(tf.square(y - x[..., :1])), tf.trainable_variables()
    gradients, _ = tf.clip_by_global_norm(tf.gradients(loss, weights), 100.0)
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        update = tf.train.MomentumOptimizer(0.1, 0.5).apply_gradients(zip(gradients, weights))
    return loss, update, {x: _real(4, 3, 3, 2)}


def keras_layers(depth):
    """Residual blocks that no scope marks, a switch for the mode, and a regularizer on each kernel."""
    layers, regularizer = tf.keras.layers, tf.keras.regularizers.l2(1e-3)
    images, labels = (
        tf.placeholder(tf.float32, [None, 6, 6, 2], "images"),
        tf.placeholder(tf.int32, [None], "labels"),
    )
    mode = tf.placeholder_with_default(False, (), "is_training")
    x, made = layers.Conv2D(4, 3, strides=2, padding="same")(images), []
    for _ in range(depth):
        made += [
            layers.SeparableConv2D(4, 3, padding="same", pointwise_regularizer=regularizer),
            layers.BatchNormalization(),
        ]
        x = tf.nn.relu(x + made[-1](made[-2](x), training=mode))
    logits = layers.Dense(3)(layers.Flatten()(layers.AveragePooling2D(2, padding="same")(x)))
    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits))
    loss += tf.add_n([each for layer in made for each in layer.losses])
    step = tf.train.get_or_create_global_step()
    optimizer = tf.train.RMSPropOptimizer(tf.train.exponential_decay(0.01, step, 2, 0.5, True), momentum=0.5)
    with tf.control_dependencies([each for layer in made for each in layer.updates]):
        update = optimizer.minimize(loss, step)
    return loss, update, {images: _real(4, 6, 6, 2), labels: _whole(3, 4)}, {mode: True}


def unrolled_lstm(length):
    """As in the Penn Treebank tutorial: its embedding's sparse gradient is clipped by the global norm."""
    words, targets = (tf.placeholder(tf.int32, [4, length], name) for name in ("words", "targets"))
    cell = tf.nn.rnn_cell.MultiRNNCell([tf.nn.rnn_cell.BasicLSTMCell(6) for _ in range(2)])
    embedded = tf.nn.embedding_lookup(tf.get_variable("embedding", [9, 6]), words)
    outputs, _ = tf.nn.static_rnn(cell, tf.unstack(embedded, axis=1), dtype=tf.float32)
    logits = tf.layers.dense(tf.reshape(tf.concat(outputs, 1), [-1, 6]), 9)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=tf.reshape(targets, [-1]), logits=logits)
    loss, weights = tf.reduce_sum(losses) / 4, tf.trainable_variables()
    gradients, _ = tf.clip_by_global_norm(tf.gradients(loss, weights), 0.1)
    update = tf.train.GradientDescentOptimizer(1.0).apply_gradients(zip(gradients, weights))
    return loss, update, {words: _whole(9, 4, length), targets: _whole(8, 4, length)}


def odd(kind):
    """A small regression with one thing that is out of the ordinary."""
    hidden = x = tf.placeholder(tf.float32, [None, 3], "x")
    for name in ("class", "1st", "import.os", "train", "nnx") if kind == "names" else ("hidden",):
        hidden = tf.layers.dense(hidden, 4, tf.nn.softplus if name == "train" else tf.tanh, name=name)
    if kind == "straight through":
        with tf.get_default_graph().gradient_override_map({"Tanh": "Identity"}):
            hidden = tf.tanh(3 * hidden)
    if kind == "sorted":
        hidden = tf.nn.top_k(hidden, 2, name="largest")[0]
    loss = tf.reduce_mean(tf.square(tf.layers.dense(hidden, 1) - 1))
    optimizer = tf.train.FtrlOptimizer(0.1) if kind == "ftrl" else tf.train.GradientDescentOptimizer(0.1)
    pairs = optimizer.compute_gradients(loss)
    if kind == "sign":
        pairs = [(tf.sign(gradient, "signed"), weight) for gradient, weight in pairs]
    return loss, optimizer.apply_gradients(pairs), {x: _real(4, 3)}

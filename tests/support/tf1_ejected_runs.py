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
        tf.disable_control_flow_v2()
        os.chdir(home)


def _run(loss, update, data, settings=None, runs=True):
    """A list of updates runs in turns. Only some graphs can run on a CPU."""
    *earlier, update = update if isinstance(update, list) else [update]
    tf.summary.scalar("loss", loss)
    tf.add_to_collection(tf.GraphKeys.LOSSES, loss)
    steps = [{**{key: x[at] for key, x in data.items()}, **(settings or {})} for at in range(BEFORE + AFTER)]
    with tf.Session(config=tf.ConfigProto(inter_op_parallelism_threads=-1)) as session:
        session.run(tf.global_variables_initializer())

        def train(feeds):
            for each in earlier:
                session.run(each, feeds)
            return session.run([loss, update], feeds)[0] if runs else 0.0

        for feeds in steps[:BEFORE]:
            train(feeds)
        tf.train.Saver().save(session, "run/model", BEFORE)
        np.save("losses.npy", list(map(train, steps[BEFORE:])))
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
    if kind == "determinant":
        hidden *= tf.linalg.det(tf.reshape(hidden, [-1, 2, 2]), name="volume")[:, None]
    if kind == "slope":
        hidden += tf.gradients(hidden, x)[0][:, :1]
    if kind == "compacted":
        hidden = tf.cumsum(tf.boolean_mask(hidden, x[:, 0] > -1, name="kept"))
    loss = tf.reduce_mean(tf.square(tf.layers.dense(hidden, 1) - 1))
    optimizer = (
        tf.contrib.opt.AddSignOptimizer() if kind == "add sign" else tf.train.GradientDescentOptimizer(0.1)
    )
    pairs = optimizer.compute_gradients(loss)
    if kind == "sign":
        pairs = [(tf.sign(gradient, "signed"), weight) for gradient, weight in pairs]
    return loss, optimizer.apply_gradients(pairs), {x: _real(4, 3)}


def _classified(features, inputs, minimize=None, rows=4):
    labels = tf.placeholder(tf.int32, [None], "labels")
    logits = tf.layers.dense(tf.layers.flatten(features), 3, name="head")
    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits))
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        update = (minimize or tf.train.MomentumOptimizer(0.05, 0.5).minimize)(loss)
    return loss, update, {**inputs, labels: _whole(3, rows)}


def channels_first():
    images, layout = tf.placeholder(tf.float32, [None, 2, 6, 6], "images"), {"data_format": "channels_first"}
    x = tf.layers.conv2d(images, 4, 3, use_bias=False, **layout)
    x = tf.nn.relu(tf.layers.batch_normalization(x, 1, training=True, fused=True))
    return (
        *_classified(tf.layers.max_pooling2d(x, 2, 2, **layout), {images: _real(4, 2, 6, 6)}),
        None,
        False,
    )


def resampled_images():
    """Dilation, each of TF1's ways to resize, and a transposed convolution to an odd size."""
    images = tf.placeholder(tf.float32, [None, 5, 5, 2], "images")
    x = tf.depth_to_space(tf.layers.conv2d(images, 8, 3, padding="same", dilation_rate=2), 2)
    x = tf.image.resize_bilinear(tf.image.resize_bilinear(x, [7, 6]), [9, 8], align_corners=True)
    x = tf.space_to_depth(tf.image.resize_nearest_neighbor(x, [6, 6], align_corners=True), 2)
    x = tf.nn.conv2d_transpose(
        x, tf.get_variable("up", [3, 3, 2, 8]), [tf.shape(x)[0], 5, 5, 2], [1, 2, 2, 1]
    )
    return _classified(x, {images: _real(4, 5, 5, 2)})


def fine_tuned():
    """A frozen layer, an RMS norm, and an average of the other weights."""
    given = tf.placeholder(tf.float32, [None, 3], "x")
    x = tf.layers.dense(given, 5, name="base")
    x = x * tf.rsqrt(tf.reduce_mean(tf.square(x), -1, True) + 1e-6) * tf.get_variable("head/scale", [5])

    def minimize(loss):
        weights, step = tf.trainable_variables("head"), tf.train.get_or_create_global_step()
        with tf.control_dependencies([tf.train.AdamOptimizer(0.05).minimize(loss, step, weights)]):
            return tf.train.ExponentialMovingAverage(0.9, step).apply(weights)

    return _classified(x, {given: _real(4, 3)}, minimize)


def table(kind):
    """Most of its rows are not looked up in a step."""
    optimizer = {
        "momentum": lambda: tf.train.MomentumOptimizer(0.1, 0.9),
        "ftrl": lambda: tf.train.FtrlOptimizer(0.1, l1_regularization_strength=0.01),
        "nadam": lambda: tf.contrib.opt.NadamOptimizer(0.05),
        "lazy": lambda: tf.contrib.opt.LazyAdamOptimizer(0.05),
        "adamw": lambda: tf.contrib.opt.AdamWOptimizer(0.01, 0.05),
    }[kind]()
    words, rows = tf.placeholder(tf.int32, [None], "words"), tf.get_variable("embedding", [9, 4])
    x = tf.one_hot(words, 9) @ rows if kind in ("adamw", "nadam") else tf.gather(rows, words)
    return _classified(x, {words: _whole(9, 4)}, optimizer.minimize)


def own_optimizer():
    """AMSGrad in plain ops, with a rate that is fed."""
    x, rate = tf.placeholder(tf.float32, [None, 3], "x"), tf.placeholder(tf.float32, [], "rate")

    def minimize(loss):
        weights, new = tf.trainable_variables(), []
        for weight, gradient in zip(weights, tf.gradients(loss, weights)):
            mean, peak = (tf.Variable(tf.zeros(weight.shape), False, name=name) for name in ("mean", "peak"))
            moved, largest = 0.9 * mean + 0.1 * gradient, tf.maximum(peak, tf.square(gradient))
            new += [
                (mean, moved),
                (peak, largest),
                (weight, weight - rate * moved / (tf.sqrt(largest) + 1e-3)),
            ]
        with tf.control_dependencies([value for _, value in new]):
            return tf.group([variable.assign(value) for variable, value in new])

    return _classified(x, {x: _real(4, 3), rate: np.linspace(0.3, 0.1, BEFORE + AFTER)}, minimize)


def towers():
    x, optimizer = tf.placeholder(tf.float32, [8, 3], "x"), tf.train.AdamOptimizer(0.05)
    losses, gradients = [], []
    for index, rows in enumerate(tf.split(x, 2)):
        with tf.variable_scope("net", reuse=index > 0), tf.name_scope(f"tower_{index}"):
            losses.append(tf.reduce_mean(tf.square(tf.layers.dense(rows, 3, tf.tanh, name="hidden") - rows)))
            gradients.append(optimizer.compute_gradients(losses[-1]))
    means = [(tf.reduce_mean([g for g, _ in pairs], 0), pairs[0][1]) for pairs in zip(*gradients)]
    return tf.reduce_mean(losses), optimizer.apply_gradients(means), {x: _real(8, 3)}


def adversarial():
    """The generator's statistics move only in its own turn, and its rate follows the other's count."""
    real, z = tf.placeholder(tf.float32, [None, 3], "real"), tf.placeholder(tf.float32, [None, 2], "z")
    with tf.variable_scope("generator"):
        fake = tf.layers.batch_normalization(
            tf.layers.dense(z, 3, use_bias=False), momentum=0.5, training=True
        )
    judge, step = tf.layers.Dense(1, name="critic/dense"), tf.train.get_or_create_global_step()

    def loss(x, fill):
        return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(logits=judge(x), labels=fill(x[:, :1])))

    judged, fooled = loss(real, tf.ones_like) + loss(fake, tf.zeros_like), loss(fake, tf.ones_like)
    first = tf.train.AdamOptimizer(0.05).minimize(judged, step, judge.weights, name="judge")
    optimizer = tf.train.GradientDescentOptimizer(tf.train.exponential_decay(1.0, step, 1, 0.7))
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        second = optimizer.minimize(fooled, var_list=tf.trainable_variables("generator"), name="fool")
    return fooled, [first, second], {real: _real(4, 3), z: _real(4, 2)}


def sampled(kind):
    words, targets = tf.placeholder(tf.int32, [None], "words"), tf.placeholder(tf.int64, [None, 1], "targets")
    embedded = tf.gather(tf.get_variable("embedding", [20, 4]), words)
    weights = tf.get_variable("softmax_w", [20, 4]), tf.get_variable("softmax_b", [20])
    loss = tf.reduce_mean(getattr(tf.nn, kind)(*weights, targets, embedded, 5, 20))
    update = tf.train.GradientDescentOptimizer(0.5).minimize(loss)
    return loss, update, {words: _whole(20, 6), targets: _whole(19, 6, 1)}


def decoder():
    """It stops after its longest row, and the loss takes the steps that a mask selects."""
    words, lengths = (
        tf.placeholder(tf.int32, [None, None], "words"),
        tf.placeholder(tf.int32, [None], "lengths"),
    )
    seq2seq, cell = tf.contrib.seq2seq, tf.contrib.rnn.LSTMBlockCell(4)
    helper = seq2seq.TrainingHelper(tf.gather(tf.get_variable("embedding", [7, 3]), words), lengths)
    start = cell.zero_state(tf.shape(words)[0], tf.float32)
    logits = seq2seq.dynamic_decode(seq2seq.BasicDecoder(cell, helper, start, tf.layers.Dense(7)))[
        0
    ].rnn_output
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=6 - words, logits=logits)
    loss, given = tf.reduce_mean(tf.boolean_mask(losses, tf.sequence_mask(lengths))), _whole(4, 3) + 1
    given[:, 0] = 5
    return loss, tf.train.AdamOptimizer(0.05).minimize(loss), {words: _whole(7, 3, 5), lengths: given}


def functional_loop():
    tf.enable_control_flow_v2()
    x = tf.placeholder(tf.float32, [None, 5, 3], "x")
    return _classified(
        tf.nn.dynamic_rnn(tf.nn.rnn_cell.GRUCell(4), x, dtype=tf.float32)[1], {x: _real(4, 5, 3)}
    )


def old_tutorial():
    """Steps that are flattened and split again, a state in one piece, and labels that do not sum to 1."""
    x, labels = tf.placeholder(tf.float32, [None, 5, 3], "x"), tf.placeholder(tf.float32, [None, 2], "labels")
    steps = tf.split(tf.layers.dense(tf.reshape(tf.transpose(x, [1, 0, 2]), [-1, 3]), 4), 5)
    outputs, _ = tf.nn.static_rnn(
        tf.nn.rnn_cell.BasicLSTMCell(4, state_is_tuple=False), steps, dtype=tf.float32
    )
    loss = tf.reduce_mean(
        tf.nn.softmax_cross_entropy_with_logits(labels=labels, logits=tf.layers.dense(outputs[-1], 2))
    )
    return (
        loss,
        tf.train.GradientDescentOptimizer(0.5).minimize(loss),
        {x: _real(4, 5, 3), labels: abs(_real(4, 2))},
    )


def floored_logarithm():
    """No layer has its weights, and its floor looks much like a ReLU."""
    x = tf.placeholder(tf.float32, [None], "x")
    loss = -tf.reduce_mean(
        tf.log(tf.maximum(x * tf.Variable(2.0, name="slope") + tf.Variable(0.5, name="shift"), 1e-10))
    )
    return loss, tf.train.GradientDescentOptimizer(1e-3).minimize(loss), {x: _real(6)}


def graph_convolution():
    """In float64, and with the sizes of its sparse matrix fed."""
    edges, x = tf.sparse_placeholder(tf.float64, name="edges"), tf.placeholder(tf.float64, [None, 3], "x")
    fed = {
        edges.indices: _whole(4, 7, 2),
        edges.values: _real(7),
        edges.dense_shape: np.full((BEFORE + AFTER, 2), 4),
    }
    return _classified(tf.sparse_tensor_dense_matmul(edges, tf.layers.dense(x, 2)), {**fed, x: _real(4, 3)})


def long_trained():
    """It has no global step, and the powers of Adam's betas have run out."""
    x = tf.placeholder(tf.float32, [None, 3], "x")
    found = _classified(x, {x: _real(4, 3)}, tf.train.AdamOptimizer(0.05).minimize)
    for power in tf.global_variables("beta"):
        power._initializer_op = power.assign(0.0).op
    return found


def dropped():
    x = tf.placeholder(tf.float32, [None, 2, 3], "x")
    return _classified(tf.nn.dropout(tf.layers.dense(x, 4), rate=0.5), {x: _real(8, 2, 3)}, rows=8)


def keras_rmsprop():
    """As standalone Keras spells it, with a root that is clipped at infinity."""
    x = tf.placeholder(tf.float32, [None, 3], "x")

    def minimize(loss):
        weights, writes = tf.trainable_variables(), []
        for weight, gradient in zip(weights, tf.gradients(loss, weights)):
            old = tf.Variable(tf.zeros(weight.shape), False)
            new = 0.9 * old + 0.1 * tf.square(gradient)
            root = tf.sqrt(tf.clip_by_value(new, 0.0, np.inf))
            writes += [old.assign(new), weight.assign(weight - 0.01 * gradient / (root + 1e-7))]
        return tf.group(writes)

    return _classified(x, {x: _real(4, 3)}, minimize)

"""Programs whose host runs ahead of the device: `NAME...`. Prints what each saw, as JSON. Python 3.7."""

import json
import sys

import numpy as np
import tensorflow.compat.v1 as tf

WIDE = 1 << 18  # floats that make a batch large


def _lookup():
    """Each call adds 1 to the fed row, of 4. Another row is an error."""
    table, row = tf.Variable(np.zeros(4, np.float32)), tf.placeholder(tf.int32, [1])
    train = tf.train.GradientDescentOptimizer(1).minimize(-tf.reduce_sum(tf.gather(table, row)))
    session, given = tf.Session(), np.zeros(1, np.int32)
    session.run(table.initializer)

    def step(value):
        given[0] = value
        session.run(train, {row: given})
        given[0] = 3

    return session, table, step


def bad_rows():
    session, table, step = _lookup()
    failed = []
    for call, row in enumerate([0, 0, 1, 9, 2, 2, 9, 0]):
        try:
            step(row)
        except tf.errors.InvalidArgumentError as error:
            failed.append([call, "[0] = 9 is not in" in error.message])
    return failed, session.run(table).tolist()


def bad_row_before_closing():
    session, _, step = _lookup()
    try:
        with session:
            list(map(step, [0, 0, 0, 9]))
    except tf.errors.InvalidArgumentError:
        return "raised"
    return "lost"


def bad_row_at_the_end():
    list(map(_lookup()[2], [0, 0, 0, 9]))


def one_array_for_every_batch():
    weights, x = tf.Variable(np.zeros(WIDE, np.float32)), tf.placeholder(tf.float32, [WIDE])
    kept = tf.Variable(np.zeros(WIDE, np.float32), trainable=False)
    train, keep = tf.train.GradientDescentOptimizer(1).minimize(-tf.reduce_sum(weights * x)), kept.assign(x)
    sessions, batch = [tf.Session(), tf.Session()], np.zeros(WIDE, np.float32)
    for session in sessions:
        session.run(tf.global_variables_initializer())
    for turn in range(12):
        batch[:] = 2**turn
        sessions[turn % 3 == 0].run([train, keep.op] if turn == 4 else train, {x: batch})
        batch[:] = -1
    return [np.unique(each).tolist() for session in sessions for each in session.run([weights, kept])]


def large_batches():
    """A hook takes one batch for itself and starts the iterator again, and the data ends the training."""
    seen, made = [], {}

    def input_fn():
        data = tf.data.Dataset.range(6).map(lambda x: tf.fill([WIDE], tf.cast(x, tf.float32)))
        made["iterator"] = tf.data.make_initializable_iterator(data)
        return made["iterator"].get_next()

    class Hook(tf.train.SessionRunHook):
        def after_create_session(self, session, _):
            session.run(made["iterator"].initializer)

        def before_run(self, _):
            return tf.train.SessionRunArgs(made["loss"])

        def after_run(self, context, values):
            seen.append(float(values.results))
            if len(seen) == 2:
                seen.append(-float(context.session.run(made["x"])[0]))
            if len(seen) == 5:
                context.session.run(made["iterator"].initializer)

    def model_fn(features, mode):
        weight = tf.get_variable("weight", [], initializer=tf.ones_initializer())
        made.update(x=features, loss=weight * features[-1])
        train = tf.train.GradientDescentOptimizer(0).minimize(made["loss"], tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=made["loss"], train_op=train)

    tf.estimator.Estimator(model_fn, "large").train(input_fn, [Hook()])
    return seen


def changing_shapes():
    weight, x = tf.Variable(0.0), tf.placeholder(tf.float32, [None])
    train, session = tf.train.GradientDescentOptimizer(1).minimize(-tf.reduce_sum(weight * x)), tf.Session()
    session.run(weight.initializer)
    for size in range(30):
        session.run(train, {x: np.ones(size)})
    return float(session.run(weight))


def unrolled():
    x = weight = tf.Variable(np.eye(2, dtype=np.float32))
    for _ in range(4):
        x = tf.matmul(x, weight)
    train, session = tf.train.GradientDescentOptimizer(0.01).minimize(tf.nn.l2_loss(x)), tf.Session()
    session.run(weight.initializer)
    return [float(session.run([x, train])[0].sum()) for _ in range(6)]


def _in_loops(folder, iterations, batches=None, stride=1):
    """The steps that a hook saw, those that were saved and logged, and the bits of the weights."""
    seen, tpu = [], tf.estimator.tpu

    class Hook(tf.train.SessionRunHook):
        def after_run(self, context, _):
            seen.append(int(context.session.run(tf.train.get_global_step())))

    def model_fn(features, mode, params):
        kernel = tf.get_variable("kernel", initializer=np.float32([[1, 2], [3, 4]]) / 7)
        loss = tf.reduce_mean(tf.tanh(tf.matmul(features, kernel)) ** 2)
        train = tf.tpu.CrossShardOptimizer(tf.train.AdamOptimizer(0.1)).minimize(loss)
        return tpu.TPUEstimatorSpec(
            mode, loss=loss, train_op=tf.group(train, tf.train.get_global_step().assign_add(stride))
        )

    def input_fn(params):
        rows = tf.data.Dataset.range(1000).map(lambda x: tf.sin(tf.cast([x, 2 * x], tf.float32)))
        return rows.batch(params["batch_size"], drop_remainder=True).take(batches or -1)

    shards = tpu.TPUConfig(iterations, num_shards=2)
    config = tpu.RunConfig(shards, model_dir=folder, save_checkpoints_steps=6)
    estimator = tpu.TPUEstimator(model_fn, config=config, train_batch_size=4)
    estimator.train(input_fn, [Hook()], max_steps=14)
    paths = tf.train.get_checkpoint_state(folder).all_model_checkpoint_paths
    with open(f"{folder}/metrics.jsonl") as file:
        logged = [[each["step"], each["loss"]] for each in map(json.loads, file) if "loss" in each]
    saved = [int(path.rpartition("-")[2]) for path in paths]
    return {
        "seen": seen,
        "saved": saved,
        "logged": logged,
        "bits": estimator.get_variable_value("kernel").tolist(),
    }


def loops():
    return {length: _in_loops(f"loops{length}", length) for length in (1, 4)}


def odd_loops():
    strides = [_in_loops(f"strides{length}", length, stride=2) for length in (1, 100)]
    return [_in_loops("short", 100, batches=9), _in_loops("timed", "60s"), *strides]


tf.logging.set_verbosity(tf.logging.ERROR)
found = {}
for name in sys.argv[1:]:
    with tf.Graph().as_default():
        found[name] = globals()[name]()
print(json.dumps(found))

"""Estimator programs that a careless session gets wrong: `NAME ...`. Prints what each saw, as JSON."""

import json
import os
import signal
import sys
import time

import numpy as np
import tensorflow as tf

Spec, ROWS = tf.estimator.EstimatorSpec, np.random.RandomState(0).randn(64, 4).astype(np.float32)


def minimizing(mode, loss, optimizer):
    return Spec(mode, loss=loss, train_op=optimizer.minimize(loss, tf.train.get_global_step()))


def open_predict():
    request = [0.0]

    def requests():
        return tf.data.Dataset.from_generator(lambda: iter(lambda: request[0], None), tf.float32, []).batch(1)

    estimator = tf.estimator.Estimator(
        lambda features, mode: Spec(mode, tf.Variable(10.0) * features), "open"
    )
    answers, seen = estimator.predict(requests), []
    for request[0] in (1.0, 2.0, 3.0, 4.0):
        seen.append(next(answers))
        time.sleep(0.05)
    return seen


def python_input():
    def input_fn():
        rows = iter(range(6))
        number = tf.reshape(tf.py_func(lambda: np.float32(next(rows)), [], tf.float32), [1])
        return {"id": tf.as_string(tf.to_int32(number)), "x": number}

    def model_fn(features, mode):
        return Spec(mode, {"id": features["id"], "y": tf.Variable(10.0) * features["x"]})

    return [[int(x["id"]), x["y"]] for x in tf.estimator.Estimator(model_fn, "python").predict(input_fn)]


def draw_on_both_sides():
    def model_fn(features, mode):
        label = tf.random_uniform([16], 0, 4, tf.int32)
        shown = tf.strings.to_number(tf.as_string(label), tf.int32)
        return Spec(mode, {"gap": tf.Variable(1.0) * tf.to_float(label - shown) * features, "label": label})

    rows = list(tf.estimator.Estimator(model_fn, "draw").predict(lambda: tf.data.Dataset.from_tensors(1.0)))
    return [max(abs(x["gap"]) for x in rows), len({x["label"] for x in rows})]


def trials():
    def model_fn(features, mode):
        y = tf.layers.dense(tf.nn.dropout(tf.layers.dense(features, 16), rate=0.5), 1)
        return (
            Spec(mode, y)
            if mode == "infer"
            else minimizing(mode, tf.reduce_mean(y**2), tf.train.AdamOptimizer())
        )

    def augmented(_):
        return tf.data.Dataset.range(2).map(lambda _: tf.random_uniform([4]))

    def data():
        rows = tf.data.Dataset.from_tensor_slices(ROWS).shuffle(64)
        return rows.map(lambda x: x + tf.random_normal([4])).repeat().batch(8)

    trained = [
        tf.estimator.Estimator(model_fn, f"trial{os.getpid()}-{n}").train(data, steps=2) for n in range(2)
    ]
    samples = [next(trained[0].predict(lambda: tf.data.Dataset.from_tensors(ROWS[:1])))[0] for _ in range(2)]
    drawn = tf.data.Dataset.range(2).flat_map(augmented).batch(4).make_one_shot_iterator().get_next()
    inner = len(np.unique(tf.Session().run(drawn)))
    return [[each.get_variable_value("dense/kernel")[0, 0] for each in trained], samples, inner]


def epochs():
    """How many different draws there are, where all should differ."""

    def noisy(x):
        return x + tf.random_uniform([])

    with tf.Graph().as_default(), tf.Session() as session:
        orders = tf.data.Dataset.range(20).shuffle(20).batch(20)
        noise = tf.data.Dataset.from_tensors(0.0).map(noisy)
        iterators = [tf.data.make_initializable_iterator(each) for each in (orders, noise)]
        batches, seen = [each.get_next() for each in iterators], []
        for _ in range(3):
            session.run([each.initializer for each in iterators])
            seen += map(str, session.run(batches))
        twice = tf.function(noisy)
        seen += map(str, session.run([twice(tf.zeros([])), twice(tf.zeros([]))]))
    return len(set(seen))


def sweep():
    def model_fn(features, mode, params):
        loss = tf.reduce_sum(tf.square(tf.Variable([1.0, 2.0], name="w") * features))
        return minimizing(mode, loss, tf.train.GradientDescentOptimizer(params["rate"]))

    seen = []
    for rate in (1e9, 0.1):
        config = tf.estimator.RunConfig(f"rate{rate}", save_checkpoints_steps=1)
        estimator = tf.estimator.Estimator(model_fn, config=config, params={"rate": rate})
        try:
            estimator.train(lambda: tf.data.Dataset.from_tensors([1.0, 1.0]).repeat(), steps=8)
            seen.append("trained")
        except tf.train.NanLossDuringTrainingError:
            seen.append("diverged")
        seen.append(bool(np.isfinite(estimator.get_variable_value("w")).all()))
    return seen


def wide_and_deep():
    columns = tf.feature_column
    word = columns.categorical_column_with_vocabulary_list("word", list("abc"))
    number = columns.categorical_column_with_identity("number", 4)
    wide, deep = [number, columns.crossed_column([word, number], 16)], [columns.embedding_column(word, 2)]

    def data():
        numbers = tf.SparseTensor(
            [[0, 0], [1, 0], [1, 1], [3, 0]], tf.constant([0, 1, 2, 3], tf.int64), [4, 2]
        )
        return tf.data.Dataset.from_tensors(
            ({"word": list("abca"), "number": numbers}, [0, 1, 1, 0])
        ).repeat()

    config = tf.estimator.RunConfig(f"wide{os.getpid()}", tf_random_seed=1)
    estimator = tf.estimator.DNNLinearCombinedClassifier(
        None, wide, "Ftrl", deep, "Adagrad", [4], config=config
    )
    estimator.train(data, steps=4)
    return [estimator.get_variable_value(x).sum() for x in estimator.get_variable_names()]


def stop():
    """It trains a working copy, which its saver's listener writes into the variable that is saved."""

    def model_fn(features, mode):
        master = tf.get_variable("master", initializer=0.0, trainable=False)
        working = tf.Variable(0.0, collections=[tf.GraphKeys.LOCAL_VARIABLES], trainable=False)
        copy, step = master.assign(working), tf.train.get_global_step()

        class Copying(tf.train.CheckpointSaverListener):
            def before_save(self, session, _):
                session.run(copy)

        class Preempted(tf.train.SessionRunHook):
            def after_run(self, context, _):
                if context.session.run(step) == 5:
                    os.kill(os.getppid(), signal.SIGTERM)

        saver = tf.train.CheckpointSaverHook(
            "own", None, 10**9, tf.train.Saver(), "mine", listeners=[Copying()]
        )
        train_op = tf.group(working.assign_add(features), step.assign_add(1))
        return Spec(mode, loss=working * 1, train_op=train_op, training_hooks=[saver, Preempted()])

    config = tf.estimator.RunConfig("stop", save_checkpoints_steps=None, save_checkpoints_secs=None)
    tf.estimator.Estimator(model_fn, config=config).train(lambda: tf.data.Dataset.from_tensors(1.0).repeat())


tf.logging.set_verbosity(tf.logging.FATAL)
print(json.dumps({name: globals()[name]() for name in sys.argv[1:]}, default=lambda value: value.item()))

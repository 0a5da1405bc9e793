"""A plain Estimator program: `FOLDER STEPS [FAULT]`. Its last line is JSON. It also runs without ferry."""

import json
import sys

import numpy as np
import tensorflow.compat.v1 as tf

FOLDER, STEPS, FAULT = sys.argv[1], int(sys.argv[2]), "".join(sys.argv[3:])
WORDS = np.array(["a", "b", "c", "d"])[np.arange(22) * 7 % 4]
NUMBERS = np.random.RandomState(0).randn(22, 3).astype(np.float32)
seen = {"losses": []}


def examples():
    return tf.data.Dataset.from_tensor_slices(({"word": WORDS, "x": NUMBERS}, np.arange(22) % 2))


def model_fn(features, labels, mode):
    ids = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(list("abc"), [1, 2, 3]), 0)
    x = tf.reshape(tf.py_func(lambda x: np.tanh(x), [features["x"]], tf.float32), [-1, 3])
    embedding = tf.get_variable("embedding", [4, 3])
    hidden = x + tf.gather(embedding, ids.lookup(features["word"]))
    if FAULT == "python":
        hidden += tf.reshape(tf.py_func(lambda x: np.sin(x), [hidden], tf.float32), [-1, 3])
    logits = tf.layers.dense(hidden, 2)
    tf.summary.histogram("hidden", hidden)
    if mode == tf.estimator.ModeKeys.PREDICT:
        label = tf.strings.join([features["word"], tf.as_string(tf.argmax(logits, 1))])
        return tf.estimator.EstimatorSpec(mode, {"label": label, "logit": logits[:, 0]})
    loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
    if mode == tf.estimator.ModeKeys.EVAL:
        metrics = {"auc": tf.metrics.auc(labels, tf.nn.softmax(logits)[:, 1])}
        return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)
    train_op = tf.train.AdamOptimizer(0.05).minimize(loss, tf.train.get_global_step())
    hooks = [Meddler(loss, embedding), tf.train.LoggingTensorHook({"first_word": features["word"][0]}, 2)]
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op, training_hooks=hooks)


class Meddler(tf.train.SessionRunHook):
    """Reads and writes a variable between steps."""

    def __init__(self, loss, variable):
        self.loss, self.halve = loss, variable.assign(variable / 2)

    def before_run(self, context):
        return tf.train.SessionRunArgs(self.loss)

    def after_run(self, context, values):
        seen["losses"].append(float(values.results))
        if len(seen["losses"]) == 2:
            context.session.run(self.halve)


def first_weights(path):
    with tf.Graph().as_default(), tf.Session() as session:
        tf.get_variable("embedding", initializer=NUMBERS[:4])
        session.run(tf.global_variables_initializer())
        return tf.train.Saver().save(session, path)


tf.logging.set_verbosity(tf.logging.INFO)
config = tf.estimator.RunConfig(FOLDER, tf_random_seed=1, save_checkpoints_steps=3, keep_checkpoint_max=2)
warm = tf.estimator.WarmStartSettings(first_weights(f"{FOLDER}-first/model"), "embedding")
estimator = tf.estimator.Estimator(model_fn, config=config, warm_start_from=warm)
training = tf.estimator.TrainSpec(lambda: examples().repeat().batch(4), STEPS, [tf.train.ProfilerHook(10**6)])
scores, _ = tf.estimator.train_and_evaluate(
    estimator, training, tf.estimator.EvalSpec(lambda: examples().batch(8), steps=None)
)
predictions = list(estimator.predict(lambda: examples().batch(12)))
seen["scores"] = {name: float(value) for name, value in scores.items()}
seen["labels"] = [each["label"].decode() for each in predictions]
seen["logits"] = [float(each["logit"]) for each in predictions]
with tf.gfile.Open(f"{FOLDER}/labels.txt", "w") as file:
    file.write(" ".join(seen["labels"]))
print(json.dumps(seen))

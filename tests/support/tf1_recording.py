"""Builds one of the small programs in `tf1_programs_*`, saves it, and records what TF 1.15 computes. Python 3.7."""

import importlib
from types import SimpleNamespace

import numpy as np
import tensorflow as tf

ROWS, LENGTH, WIDTH, WORDS = 4, 6, 3, 7


def batch(number):
    random = np.random.RandomState(number)
    return {
        "x:0": random.normal(size=(ROWS, LENGTH, WIDTH)).astype(np.float32) + (0.5 - number % 2),
        "ids:0": random.randint(WORDS, size=(ROWS, LENGTH)).astype(np.int32),
        "lengths:0": random.permutation(
            np.array([[2, 5, 1, 3], [3, 1, 2, 2], [6, 4, 6, 1]], np.int32)[number]
        ),
    }


def given():
    """What each program may use. The sign of the sum of `x` alternates from batch to batch."""
    x = tf.placeholder(tf.float32, [None, None, WIDTH], "x")
    return SimpleNamespace(
        x=x,
        ids=tf.placeholder(tf.int32, [None, None], "ids"),
        lengths=tf.placeholder(tf.int32, [None], "lengths"),
        positive=tf.reduce_sum(x) > 0,
        w=tf.get_variable("w", [WIDTH, WIDTH]),
        table=tf.get_variable("table", [WORDS, WIDTH]),
    )


def build(module, name, v2):
    """A program returns tensors, which are then trained on with plain SGD, or else a dict of its own ops."""
    (tf.enable_control_flow_v2 if v2 else tf.disable_control_flow_v2)()
    tf.set_random_seed(1)
    with tf.variable_scope("", use_resource=v2):
        inputs = given()
        made = getattr(importlib.import_module(module), name)(inputs)
        if isinstance(made, dict):
            return made
        outputs = tf.nest.flatten(made)
        floats = [tf.cast(each, tf.float32) for each in outputs if each.dtype.is_floating]
        loss = tf.add_n([tf.reduce_sum(tf.sin(each + 1)) for each in floats])
        weights = tf.trainable_variables()
        *gradients, of_x = tf.gradients(loss, [*weights, inputs.x])
        fetch = [*outputs, *([] if of_x is None else [tf.convert_to_tensor(of_x)])]
        with tf.control_dependencies([*fetch, tf.group([each for each in gradients if each is not None])]):
            return {
                "fetch": fetch,
                "train": tf.train.GradientDescentOptimizer(0.05).apply_gradients(zip(gradients, weights)),
            }


def session():
    config = tf.ConfigProto(inter_op_parallelism_threads=-1)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return tf.Session(config=config)


def record(module, name, v2, folder, steps=3):
    """The names of the fetches and of the train op; each step's batch and results; and the variables afterwards."""
    made = build(module, name, v2)
    fetch, train = made.get("fetch", []), made.get("train", tf.no_op())
    with session() as running:
        running.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
        (made.get("saver") or tf.train.Saver()).save(running, f"{folder}/model")
        batches = [batch(number) for number in range(steps)]
        results = [running.run([fetch, train], each)[0] for each in batches]
        after = running.run({each.op.name: each for each in tf.global_variables() + tf.local_variables()})
    return [each.name for each in fetch], getattr(train, "op", train).name, batches, results, after


def export_tpu_graph(folder):
    """Only a TPU can run it, so its checkpoint is that of its twin."""
    build("tf1_programs_runs", "on_a_tpu", False)
    tf.train.Saver().export_meta_graph(f"{folder}/model.meta")


def export_for_serving(folder):
    """A SavedModel, a frozen graph, and a run with only a graph.pbtxt. Returns a batch and its logits."""
    build("tf1_programs_runs", "unmarked", False)
    graph = tf.get_default_graph()
    x, logits = map(graph.get_tensor_by_name, ("x:0", "logits:0"))
    with session() as running:
        running.run(tf.global_variables_initializer())
        tf.saved_model.simple_save(running, f"{folder}/saved", {"rows": x}, {"scores": logits})
        frozen = tf.graph_util.convert_variables_to_constants(running, graph.as_graph_def(), ["logits"])
        tf.train.write_graph(frozen, f"{folder}/frozen", "model.pb", as_text=False)
        tf.train.write_graph(graph, f"{folder}/text", "graph.pbtxt")
        tf.train.Saver().save(running, f"{folder}/text/model.ckpt", 3, write_meta_graph=False)
        return batch(0)["x:0"], running.run(logits, batch(0))


def resume(meta, checkpoint):
    """The variables that the program's own saver restores from a checkpoint."""
    saver = tf.train.import_meta_graph(meta)
    with session() as running:
        saver.restore(running, checkpoint)
        return running.run({each.op.name: each for each in tf.global_variables()})


def run_definition(definition, fetch, feeds):
    tf.import_graph_def(tf.GraphDef.FromString(definition), name="")
    with session() as running:
        return running.run(fetch, feeds)


def output_arguments():
    from tensorflow.python.framework import op_def_registry

    return {
        name: [each.name for each in op.output_arg]
        for name, op in op_def_registry.get_registered_ops().items()
    }

"""Run by the TF 1.15 runtime: `tf1_bundles.py OUT PREFIX...`.

Writes checkpoints of every kind that TensorFlow makes into OUT. Then records, in `OUT/seen.json`, what
TensorFlow itself reads from those and from each PREFIX.
"""

import hashlib
import json
import os
import sys

import numpy as np
import tensorflow as tf

RANDOM = np.random.RandomState(0)


def save(prefix, build, devices=1, **saver_options):
    with tf.Graph().as_default(), tf.Session(config=tf.ConfigProto(device_count={"CPU": devices})) as session:
        steps = build() or []
        session.run(tf.global_variables_initializer())
        for step in steps:
            session.run(step)
        return tf.train.Saver(**saver_options).save(session, prefix, write_meta_graph=False)


def every_dtype():
    for name in [
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "int8",
        "int16",
        "int32",
        "int64",
        "uint8",
        "bool",
        "complex64",
    ]:
        dtype = tf.as_dtype(name)
        value = (RANDOM.rand(3, 5) * 100).astype(np.float32).astype(dtype.as_numpy_dtype)
        tf.Variable(value, name="of/" + name, use_resource=True)
    tf.Variable(np.int64(7), name="global_step")
    tf.Variable(np.zeros((0, 4), np.float32), name="empty")


def with_text():
    tf.Variable("some words", name="text")
    tf.Variable(1.5, name="number")


def on_two_devices():
    for device in range(2):
        with tf.device("/cpu:" + str(device)):
            tf.Variable(RANDOM.rand(4, 6).astype(np.float32), name="on/" + str(device))


def partitioned():
    # Starts and lengths on both sides of 64 and of 8192, where a slice's key grows by a byte.
    for name, shape, axis in [("rows", (20000, 2), 0), ("columns", (3, 190, 2), 1), ("few", (7,), 0)]:
        cut = tf.fixed_size_partitioner(3, axis)
        tf.get_variable(name, shape, initializer=tf.random_normal_initializer(seed=1), partitioner=cut)


def for_a_single_file():
    for name in ("float16", "float32", "float64", "int8", "int32", "int64", "uint8", "bool"):
        tf.Variable((RANDOM.randn(3, 5) * 50).astype(name), name="of/" + name)
    with_text()
    partitioned()


def trained_by_adam(source):
    """As gpt-2-simple and nshepperd/gpt-2 would leave it after two steps, had they saved every variable."""

    def build():
        reader = tf.train.load_checkpoint(source)
        weights = [
            tf.Variable(reader.get_tensor(name), name=name) for name in reader.get_variable_to_shape_map()
        ]
        loss = tf.add_n([tf.nn.l2_loss(weight) for weight in weights])
        return [tf.train.AdamOptimizer().minimize(loss, tf.train.get_or_create_global_step())] * 2

    return build


def with_a_long_index(prefix):
    """Several blocks of index, which takes thousands of tensors."""
    names = [hashlib.sha256(str(number).encode()).hexdigest() * 4 for number in range(2500)]
    with tf.Graph().as_default(), tf.Session() as session:
        names.sort()
        session.run(
            tf.raw_ops.SaveV2(
                prefix=prefix,
                tensor_names=names,
                shape_and_slices=[""] * len(names),
                tensors=[tf.constant(1.0)] * len(names),
            )
        )
    return prefix


def seen_in(prefix):
    reader = tf.train.load_checkpoint(prefix)
    shapes, seen = reader.get_variable_to_shape_map(), {}
    for name, dtype in reader.get_variable_to_dtype_map().items():
        try:
            digest = hashlib.sha256(np.asarray(reader.get_tensor(name)).tobytes()).hexdigest()
        except tf.errors.OpError:
            digest = None
        seen[name] = [dtype.name, shapes[name], digest]
    return seen


def main(out, tiny_gpt2, *others):
    def at(name):
        os.mkdir(os.path.join(out, name))
        return os.path.join(out, name, "model-2")

    written = [
        save(at("dtypes"), every_dtype),
        save(at("text"), with_text),
        save(at("sharded"), on_two_devices, devices=2, sharded=True),
        save(at("partitioned"), partitioned),
        save(at("adam"), trained_by_adam(tiny_gpt2)),
        with_a_long_index(at("long")),
        save(at("single_file"), for_a_single_file, write_version=1),
    ]
    with open(os.path.join(out, "seen.json"), "w") as file:
        json.dump({prefix: seen_in(prefix) for prefix in [*written, *others]}, file)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""A TPU program without an Estimator: it starts the system, and feeds a training loop from a thread.

    ferry run examples/tpu_loop.py --tpu=my-old-tpu --model_dir=spiral

It learns which arm of a spiral a point lies on. Run again with more --train_steps, it goes on from its last save.
"""

import argparse
import os
import threading

import numpy as np
import tensorflow as tf
from tensorflow.contrib import tpu

ARMS, ROWS, STEPS_PER_LOOP = 3, 16, 20  # rows on each core


def spiral(random, rows):
    arms, radii = random.randint(ARMS, size=rows), random.uniform(0.1, 1, rows)
    angles = 2 * np.pi * arms / ARMS + 3 * radii
    return np.float32([radii * np.cos(angles), radii * np.sin(angles)]).T, np.int32(arms)


def model(points):
    with tf.variable_scope("model", reuse=tf.AUTO_REUSE, use_resource=True):
        hidden = tf.layers.dense(points, 32, tf.tanh, name="first")
        return tf.layers.dense(tf.layers.dense(hidden, 32, tf.tanh, name="second"), ARMS, name="logits")


def step(_, points, arms):
    loss = tf.losses.sparse_softmax_cross_entropy(arms, model(points))
    optimizer = tpu.CrossShardOptimizer(tf.train.AdamOptimizer(0.02))
    with tf.control_dependencies([optimizer.minimize(loss, tf.train.get_or_create_global_step())]):
        return tf.identity(loss)


def main(flags):
    master = tf.contrib.cluster_resolver.TPUClusterResolver(flags.tpu).get_master()
    with tf.Session(master) as session:
        topology = tpu.Topology(session.run(tpu.initialize_system()))
    hosts, cores_per_host = topology.num_tasks, topology.num_tpus_per_task
    cores = hosts * cores_per_host

    tf.get_variable_scope().set_use_resource(True)
    global_step = tf.train.get_or_create_global_step()
    points, arms = tf.placeholder(tf.float32, [cores * ROWS, 2]), tf.placeholder(tf.int32, [cores * ROWS])
    infeed = tpu.InfeedQueue(number_of_tuple_elements=2)
    enqueue = infeed.generate_enqueue_ops(
        list(zip(tf.split(points, cores), tf.split(arms, cores))),
        tpu_ordinal_function=lambda core: core % cores_per_host,
        placement_function=lambda core: f"/task:{core // cores_per_host}/device:CPU:0",
    )
    (losses,) = tpu.shard(lambda: tpu.repeat(STEPS_PER_LOOP, step, [0.0], infeed), num_shards=cores)
    (logits,) = tpu.batch_parallel(model, [points], num_shards=cores)
    saver = tf.train.Saver()

    with tf.Session(master) as session:
        session.run(tf.global_variables_initializer())
        if tf.train.latest_checkpoint(flags.model_dir):
            saver.restore(session, tf.train.latest_checkpoint(flags.model_dir))
        start = session.run(global_step)

        def feed():
            for number in range(start, flags.train_steps):
                session.run(
                    enqueue, dict(zip((points, arms), spiral(np.random.RandomState(number), cores * ROWS)))
                )

        threading.Thread(target=feed, daemon=True).start()
        for _ in range((flags.train_steps - start) // STEPS_PER_LOOP):
            loss = session.run(losses).mean()
            saver.save(session, os.path.join(flags.model_dir, "model.ckpt"), global_step)
            print(f"step {session.run(global_step)}: loss {loss:.4f}")
        test_points, test_arms = spiral(np.random.RandomState(2**31), cores * ROWS)
        print(f"accuracy {np.mean(session.run(logits, {points: test_points}).argmax(1) == test_arms):.3f}")
        session.run(tpu.shutdown_system())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tpu", default="", help="The TPU's name.")
    parser.add_argument("--model_dir", default="spiral")
    parser.add_argument("--train_steps", type=int, default=100, help=f"A multiple of {STEPS_PER_LOOP}.")
    main(parser.parse_args())

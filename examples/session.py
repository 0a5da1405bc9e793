"""A `Session.run` loop as they were written in 2017. It knows nothing of ferry, and draws its own data.

    ferry run examples/session.py

A generator and a critic take turns, until the generator's points lie on a ring of radius 2.
"""

import numpy as np
import tensorflow as tf

tf.flags.DEFINE_string("checkpoint", "ring/model", "Where the weights are saved at the end, or on Ctrl-C.")
tf.flags.DEFINE_integer("rounds", 1000, "How often each network is trained.")
FLAGS = tf.flags.FLAGS

BATCH = 128


def network(name, x, outputs):
    with tf.variable_scope(name, reuse=tf.AUTO_REUSE):
        for layer in range(2):
            x = tf.layers.dense(x, 64, tf.nn.leaky_relu, name=f"hidden{layer}")
        return tf.layers.dense(x, outputs, name="output")


def ring(random):
    angles = random.uniform(0, 2 * np.pi, BATCH)
    return 2 * np.stack([np.cos(angles), np.sin(angles)], 1) + random.normal(0, 0.05, (BATCH, 2))


def main(_):
    tf.set_random_seed(0)
    random, real = np.random.RandomState(0), tf.placeholder(tf.float32, [None, 2], "real")
    with tf.device("/gpu:0"):
        fake = network("generator", tf.random_normal([BATCH, 8]), 2)
        on_real, on_fake = network("critic", real, 1), network("critic", fake, 1)
        losses = {
            "critic": tf.reduce_mean(tf.nn.softplus(-on_real)) + tf.reduce_mean(tf.nn.softplus(on_fake)),
            "generator": tf.reduce_mean(tf.nn.softplus(-on_fake)),
        }
        steps = {
            name: tf.train.AdamOptimizer(2e-3, 0.5, name=f"train_{name}").minimize(
                loss, var_list=tf.trainable_variables(name)
            )
            for name, loss in losses.items()
        }
    saver = tf.train.Saver()
    with tf.Session(config=tf.ConfigProto(allow_soft_placement=True)) as session:
        session.run(tf.global_variables_initializer())
        try:
            for number in range(FLAGS.rounds):
                loss, _ = session.run([losses["critic"], steps["critic"]], {real: ring(random)})
                session.run(steps["generator"])
                if number % 250 == 0:
                    print(f"round {number}: critic's loss {loss:.4f}")
        except KeyboardInterrupt:
            print("interrupted")
        print(f"radius {np.linalg.norm(session.run(fake), axis=1).mean():.1f}")
        saver.save(session, FLAGS.checkpoint)


if __name__ == "__main__":
    tf.app.run()

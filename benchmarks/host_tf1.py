"""A model that does no work, for `host.py`. Prints the seconds of a call, in JSON."""

import json
import statistics
import time

import numpy as np
import tensorflow as tf


def seconds(call, count):
    times = []
    for _ in range(count):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


x, weight = tf.placeholder(tf.float32, [None] * 4), tf.Variable(1.0)
loss = weight * x[0, 0, 0, 0]
train = tf.train.GradientDescentOptimizer(1e-3).minimize(loss)
small, images = np.ones([1] * 4, np.float32), np.ones([128, 224, 224, 3], np.float32)
with tf.Session() as session:
    session.run(weight.initializer)
    found = {
        "with the loss": seconds(lambda: session.run([loss, train], {x: small}), 2000),
        "fetching nothing": seconds(lambda: session.run(train, {x: small}), 2000),
        "128 images": seconds(lambda: session.run([loss, train], {x: images}), 20),
    }
print(json.dumps({"seconds": found, "bytes": images.nbytes}))

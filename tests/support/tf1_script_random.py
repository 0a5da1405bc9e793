"""Random programs of variables, draws, Python, iterators, strings and conds: `FIRST_SEED COUNT`. Prints JSON.

It also runs without ferry. A call's writes wait for its fetches.
"""

import collections
import json
import random
import sys

import numpy as np
import tensorflow.compat.v1 as tf


class Program:
    def __init__(self, seed):
        self.random, self.effects = random.Random(seed), collections.Counter()
        tf.set_random_seed(seed)
        self.variables = [
            tf.Variable(tf.random_normal([3]), use_resource=self.random.random() < 0.5) for _ in range(3)
        ]
        self.counter = tf.Variable(0, trainable=False)
        self.x, self.flag = tf.placeholder(tf.float32, [3]), tf.placeholder_with_default(False, [])
        rows = tf.data.Dataset.from_tensor_slices(np.arange(30, dtype=np.float32).reshape(10, 3) / 9)
        self.iterator = tf.data.make_initializable_iterator(rows)
        self.pool, self.texts = [self.x, *(each * 1 for each in self.variables)], []
        for make in self.random.choices(self.makers(), k=self.random.randint(5, 12)):
            self.pool.append(make())
        self.calls = [self.call() for _ in range(3)]

    def makers(self):
        return [
            self.arithmetic,
            self.product,
            self.draw,
            self.python,
            self.batch,
            self.text,
            self.cond,
            self.loop,
        ]

    def pick(self):
        return self.random.choice(self.pool[-4:] if self.random.random() < 0.6 else self.pool)

    def arithmetic(self):
        return tf.tanh(self.pick() * 0.7 + self.pick())

    def product(self):
        return tf.sin(tf.matmul(self.pick()[:, None], self.pick()[None])[1])

    def draw(self):
        kind = self.random.choice([tf.random_uniform, tf.random_normal, tf.truncated_normal])
        return kind(self.random.choice([[3], tf.shape(self.pick())]))

    def python(self):
        name = f"python{len(self.pool)}_{self.random.random():.3f}"

        def count(x):
            self.effects[name] += 1
            return np.cos(x + np.float32(self.effects[name]))

        return tf.reshape(tf.py_func(count, [self.pick()], tf.float32), [3])

    def batch(self):
        """Two reads of one iterator would race."""
        if not hasattr(self, "row"):
            self.row = self.iterator.get_next()
        return self.row + self.pick()

    def text(self):
        self.texts.append(tf.as_string(tf.cast(self.pick() > 0.123, tf.int32)))
        return tf.strings.to_number(self.texts[-1]) + self.pick()

    def cond(self):
        predicate = self.random.choice([self.flag, tf.equal(self.counter % 2, 0), self.pick()[0] > 0.2])
        branches = [
            self.random.choice([self.arithmetic, self.draw, self.python, self.product]) for _ in range(2)
        ]
        return tf.cond(predicate, *branches)

    def loop(self):
        inner = self.random.choice([self.arithmetic, self.arithmetic, self.draw, self.python])
        start, body = [0, self.pick()], lambda i, x: (i + 1, tf.reshape(tf.tanh(x + inner()), [3]))
        return tf.while_loop(lambda i, x: i < 1 + self.counter % 2, body, start, parallel_iterations=1)[1]

    def call(self):
        fetches = [self.pick() for _ in range(self.random.randint(1, 3))]
        changes = [(each, self.pick()) for each in self.variables if self.random.random() < 0.4]
        if self.texts and self.random.random() < 0.5:
            fetches.append(self.random.choice(self.texts))
        with tf.control_dependencies([*fetches, *(change for _, change in changes)]):
            writes = [each.assign_add(0.1 * change) for each, change in changes]
            return fetches, tf.group(*writes, self.counter.assign_add(1)) if writes else []

    def run(self):
        seen = []
        with tf.Session() as session:
            session.run([tf.global_variables_initializer(), self.iterator.initializer])
            for turn in range(8):
                feeds = {self.x: np.full(3, turn / 5), self.flag: turn % 3 == 0}
                if turn == 5:
                    self.variables[0].load([0.5, 0.25, -1], session)
                values, _ = session.run(self.random.choice(self.calls), feeds)
                seen += [each.astype(float).tolist() for each in values]
                if self.random.random() < 0.3:
                    seen += [each.tolist() for each in session.run(self.variables)]
            seen += [each.tolist() for each in session.run(self.variables)]
            return {"values": seen, "effects": {**self.effects, "counter": int(session.run(self.counter))}}


tf.logging.set_verbosity(tf.logging.ERROR)
found = {}
for seed in range(int(sys.argv[1]), int(sys.argv[1]) + int(sys.argv[2])):
    with tf.Graph().as_default():
        found[seed] = Program(seed).run()
print(json.dumps(found))

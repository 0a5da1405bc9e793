"""Train an LSTM to tell sentences from shuffled words, for four steps of a hand-written loop."""

from pathlib import Path

import numpy as np
import tensorflow as tf

ROWS, LENGTH, STEPS = 8, 14, 4


def batches():
    """Padded word ids [batch, row, LENGTH] and labels [batch, row]. Rows are sorted, so batches differ in length."""
    words = Path("data/vocab.txt").read_text().split()
    rows = sorted((line.split() for line in Path("data/train.tsv").read_text().splitlines()), key=len)
    text = [[words.index(word) for word in row[1:]] + [0] * (LENGTH + 1 - len(row)) for row in rows]
    text, labels = (
        np.array(text, np.int32).reshape(-1, ROWS, LENGTH),
        np.array([int(row[0]) for row in rows], np.int32).reshape(-1, ROWS),
    )
    order = np.random.RandomState(0).permutation(len(text))
    return text[order], labels[order]


def main():
    text = tf.placeholder(tf.int32, [None, LENGTH], name="input_text")
    labels = tf.placeholder(tf.int32, [None], name="input_y")
    keep_prob = tf.placeholder(tf.float32, [], name="dropout_keep_prob")

    embedding = tf.get_variable("embedding", [len(Path("data/vocab.txt").read_text().split()), 8])
    cell = tf.nn.rnn_cell.DropoutWrapper(tf.nn.rnn_cell.LSTMCell(16), output_keep_prob=keep_prob)
    lengths = tf.reduce_sum(tf.sign(text), axis=1)
    outputs, _ = tf.nn.dynamic_rnn(
        cell, tf.nn.embedding_lookup(embedding, text), sequence_length=lengths, dtype=tf.float32
    )
    last = tf.gather_nd(outputs, tf.stack([tf.range(tf.shape(text)[0]), lengths - 1], axis=1))
    head = tf.layers.Dense(2, name="head")
    logits = head(last)
    with tf.name_scope("objective"):
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits))
        loss += 0.01 * tf.nn.l2_loss(head.kernel)
    tf.summary.scalar("loss", loss)
    step = tf.Variable(0, name="global_step", trainable=False)
    update = tf.train.AdamOptimizer(0.02).minimize(loss, step)

    saver = tf.train.Saver()
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        for words, answers in list(zip(*batches()))[:STEPS]:
            session.run(update, {text: words, labels: answers, keep_prob: 1.0})
        saver.save(session, "run/model", global_step=step)


if __name__ == "__main__":
    main()

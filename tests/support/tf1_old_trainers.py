"""Small trainers of GPT-2 and SWAG as people wrote them, each with one edit. TF 1.15 runs this file.

    python tf1_old_trainers.py FOLDER EDIT...

It leaves FOLDER/EDIT/run1 for each edit, with a save and its graph. `expected.npz` there has batches, and TF's losses.
"""

import gc
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

VOCABULARY, POSITIONS, WIDTH, HEADS, ROWS = 300, 16, 8, 2, 2
# Grappler would take longer than all else.
PLAIN = tf.ConfigProto(graph_options={"rewrite_options": {"disable_meta_optimizer": True}})


def weight(name, shape, mean=0.0):
    return tf.get_variable(name, shape, initializer=tf.random_normal_initializer(mean, 0.3, seed=len(name)))


def dense(x, scope, outputs, names=("w", "b"), leading=(1,)):
    with tf.variable_scope(scope):
        kernel = tf.reshape(weight(names[0], [*leading, x.shape[-1], outputs]), [-1, outputs])
        return tf.matmul(x, kernel) + weight(names[1], [outputs])


def norm(x, scope, names=("g", "b"), epsilon=1e-5):
    with tf.variable_scope(scope):
        mean, variance = tf.nn.moments(x, [-1], keep_dims=True)
        gain, bias = weight(names[0], [WIDTH], 1.0), weight(names[1], [WIDTH])
        return tf.nn.batch_normalization(x, mean, variance, bias, gain, epsilon)


def drop(x, rate):
    return tf.nn.dropout(x, rate=rate) if rate else x


def gelu(x):
    return 0.5 * x * (1 + tf.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def attend(parts, rows, mask, rate):
    q, k, v = (tf.transpose(tf.reshape(x, [rows, -1, HEADS, WIDTH // HEADS]), [0, 2, 1, 3]) for x in parts)
    chances = tf.nn.softmax(tf.matmul(q, k, transpose_b=True) / np.sqrt(WIDTH // HEADS) + mask)
    return tf.reshape(tf.transpose(tf.matmul(drop(chances, rate), v), [0, 2, 1, 3]), [-1, WIDTH])


def gpt2_loss(tokens, edit):
    rate, length = 0.25 * (edit == "tuned"), tf.shape(tokens)[1]
    wpe, wte = weight("wpe", [POSITIONS, WIDTH]), weight("wte", [VOCABULARY, WIDTH])
    x = tf.reshape(tf.gather(wte, tokens) + wpe[:length], [-1, WIDTH])
    mask = -1e10 * (1 - tf.matrix_band_part(tf.ones([length, length]), -1, 0))
    heads = attend(tf.split(dense(norm(x, "h0/ln_1"), "h0/attn/c_attn", 3 * WIDTH), 3, 1), ROWS, mask, rate)
    x += drop(dense(heads, "h0/attn/c_proj", WIDTH), rate)
    hidden = dense(norm(x, "h0/ln_2", epsilon=1e-4 if edit == "epsilon" else 1e-5), "h0/mlp/c_fc", 4 * WIDTH)
    x += drop(dense(gelu(hidden), "h0/mlp/c_proj", WIDTH), rate)
    x = drop(norm(x, "ln_f"), 0.1 * (edit == "head_dropout"))
    head = weight("lm_head", [VOCABULARY, WIDTH]) if edit == "untied" else wte
    logits = tf.reshape(tf.matmul(x, head, transpose_b=True), [ROWS, -1, VOCABULARY])[:, :-1]
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=tokens[:, 1:], logits=logits)
    if edit == "padding":  # which no batch of the comparison need hold
        losses *= tf.cast(tf.not_equal(tokens[:, 1:], VOCABULARY - 1), tf.float32)
    if edit == "smoothing":
        losses = 0.99 * losses - 0.01 * tf.reduce_mean(tf.nn.log_softmax(logits), -1)
    return tf.reduce_mean(losses)


def gpt2(edit):
    tokens = tf.placeholder(tf.int32, [ROWS, None], "tokens")
    with tf.variable_scope("model"):
        loss = gpt2_loss(tokens, edit)
    weights = tf.trainable_variables()
    if edit == "sampling":
        return None, weights
    kept = {"tuned": "/h0/", "frozen": "/h0/mlp/"}.get(edit, "")
    trained = [each for each in weights if kept in each.name]
    gradients, step, rate = tf.gradients(loss, trained), None, 0.003
    if edit == "clipping":  # at a norm that is never reached here
        gradients, _ = tf.clip_by_global_norm(gradients, 1000.0)
    if edit == "py_func":
        gradients[-1] = tf.reshape(tf.py_func(np.copy, gradients[-1:], tf.float32), [WIDTH])
    if edit == "schedule":
        step = tf.train.get_or_create_global_step()
        rate = tf.train.exponential_decay(rate, step, 10_000, 0.5, staircase=True)
    if edit == "fed_rate":
        rate = tf.placeholder(tf.float32, [], "rate")
    optimizer = {
        "betas": lambda: tf.train.AdamOptimizer(rate, beta2=0.9999),
        "momentum": lambda: tf.train.MomentumOptimizer(rate, 0.9),
    }.get(edit, lambda: tf.train.AdamOptimizer(rate))()
    if edit == "tuned":
        sums = [tf.Variable(tf.zeros(each.shape), trainable=False) for each in [*trained, loss, loss]]
        tf.group([each.assign(tf.zeros(each.shape)) for each in sums], name="reset")
        tf.group([each.assign_add(x) for each, x in zip(sums, [*gradients, loss, 1.0])], name="add")
        gradients, loss = sums, sums[-2] / sums[-1]
    with tf.control_dependencies([] if edit == "tuned" else [tf.group(loss, gradients)]):
        train = optimizer.apply_gradients(zip(gradients, trained), step)
    with tf.control_dependencies([train]):
        if edit == "decay":
            train = tf.group([each.assign_sub(1e-9 * each) for each in trained])
        if edit == "averages":
            train = tf.train.ExponentialMovingAverage(0.99).apply(trained)
    tf.summary.scalar("loss", loss)
    return ((tokens, loss, train) if edit == "untied" else None), weights


def swag_loss(features, edit):
    def layer(x, scope, outputs):
        return dense(x, f"bert/{scope}", outputs, ("kernel", "bias"), ())

    def normed(x, scope):
        return norm(x, f"bert/{scope}/LayerNorm", ("gamma", "beta"), 1e-12)

    def table(name, rows):
        return weight(f"bert/embeddings/{name}_embeddings", [rows, WIDTH])

    ids, segments = (tf.reshape(features[name], [-1, POSITIONS]) for name in ("input_ids", "segment_ids"))
    mask = -10000.0 * (1 - tf.cast(tf.reshape(features["input_mask"], [-1, 1, 1, POSITIONS]), tf.float32))
    x = tf.gather(table("word", VOCABULARY), ids) + tf.gather(table("token_type", 2), segments)
    x = drop(normed(tf.reshape(x + table("position", POSITIONS), [-1, WIDTH]), "embeddings"), 0.2)
    at = "encoder/layer_0"
    parts = [layer(x, f"{at}/attention/self/{part}", WIDTH) for part in ("query", "key", "value")]
    heads = attend(parts, 4 * ROWS, mask, 0.3)
    x = normed(x + drop(layer(heads, f"{at}/attention/output/dense", WIDTH), 0.2), f"{at}/attention/output")
    hidden = gelu(layer(x, f"{at}/intermediate/dense", 2 * WIDTH))
    x = normed(
        x + drop(layer(hidden, f"{at}/output/dense", WIDTH), 0.2 * (edit != "swag_dropout")), f"{at}/output"
    )
    pooled = drop(tf.tanh(layer(x[::POSITIONS], "pooler/dense", WIDTH)), 0.1)
    classes = 2 if edit == "swag_classifier" else 1
    logits = tf.matmul(pooled, weight("output_weights", [classes, WIDTH]), transpose_b=True)
    logits = tf.reshape(logits + weight("output_bias", [classes]), [ROWS, -1])
    return tf.losses.sparse_softmax_cross_entropy(features["label_ids"], logits, reduction="none")


def swag(edit):
    fields = {
        name: tf.FixedLenFeature([4, POSITIONS], tf.int64)
        for name in ("input_ids", "input_mask", "segment_ids")
    }
    fields["label_ids"] = tf.FixedLenFeature([], tf.int64)
    records = tf.data.TFRecordDataset("gs://old/run1/train.tf_record").repeat()
    parsed = records.map(lambda record: tf.parse_single_example(record, fields)).batch(
        ROWS, drop_remainder=True
    )
    loss = tf.reduce_mean(swag_loss(parsed.make_one_shot_iterator().get_next(), edit))
    tf.summary.scalar("loss", loss)
    step, weights = tf.train.get_or_create_global_step(), tf.trainable_variables()
    done = tf.cast(step, tf.float32)
    warming = tf.cast(done < 21.0, tf.float32)
    decayed = tf.train.polynomial_decay(0.002, step, 105, 1e-4 * (edit == "swag_schedule"))
    rate = warming * 0.002 * (done / 21.0) + (1 - warming) * decayed
    gradients, _ = tf.clip_by_global_norm(
        tf.gradients(loss, weights), 5.0 if edit == "swag_clipping" else 1.0
    )
    updates = []
    for each, gradient in zip(weights, map(tf.convert_to_tensor, gradients)):
        m, v = (tf.Variable(tf.zeros(each.shape), False, name=f"{each.op.name}/adam_{slot}") for slot in "mv")
        mean, square = 0.9 * m + 0.1 * gradient, 0.999 * v + 0.001 * tf.square(gradient)
        change = mean / (tf.sqrt(square) + 1e-6)
        change += 0.01 * each if len(each.shape) > 1 or edit == "swag_decay" else 0
        updates += [each.assign(each - rate * change), m.assign(mean), v.assign(square)]
    with tf.control_dependencies(updates):
        tf.group(step.assign_add(1))
    return None, None


def write_questions(path):
    random = np.random.RandomState(0)
    with tf.io.TFRecordWriter(str(path)) as writer:
        for _ in range(4):
            example = tf.train.Example()
            for name, limit in (("input_ids", VOCABULARY), ("input_mask", 2), ("segment_ids", 2)):
                example.features.feature[name].int64_list.value.extend(
                    random.randint(limit, size=4 * POSITIONS)
                )
            example.features.feature["label_ids"].int64_list.value.append(0)
            writer.write(example.SerializeToString())


def main(root, *edits):
    gc.disable()  # it would go over every graph so far, again and again
    for edit in edits:
        run = root / edit / "run1"
        run.mkdir(parents=True)
        with tf.Graph().as_default(), tf.Session(config=PLAIN) as session:
            recorded, saved = (swag if edit.startswith("swag") else gpt2)(edit)
            session.run(tf.global_variables_initializer())
            tf.train.Saver(saved, save_relative_paths=True).save(session, str(run / "model"), 7)
            if edit.startswith("swag"):
                write_questions(run / "train.tf_record")
            if recorded:
                tokens, loss, train = recorded
                batches = np.random.RandomState(0).randint(VOCABULARY, size=(3, ROWS, POSITIONS))
                losses = [session.run([loss, train], {tokens: batch})[0] for batch in batches]
                np.savez(run.parent / "expected.npz", batches=batches, losses=losses)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])

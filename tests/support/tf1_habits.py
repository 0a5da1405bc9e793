"""TF 1.15 programs whose graphs leave something to the Python around them. Python 3.7.

Each saves `run/model-SAVED` and, having trained on as it would have, `unbroken/model-LAST`.
"""

import os

import h5py
import numpy as np
import tensorflow as tf
from tensorflow.python.keras.layers import normalization_v2

SAVED, LAST = 2, 6
ROWS = np.random.RandomState(0).normal(5, size=(8 * LAST, 3)).astype(np.float32)


def build(program, folder, *arguments):
    tf.disable_control_flow_v2()
    tf.set_random_seed(0)
    before = os.getcwd()
    os.chdir(folder)
    os.mkdir("run"), os.mkdir("unbroken")
    try:
        return globals()[program](*arguments)
    finally:
        os.chdir(before)


def _train(run_step, set_up=(), before_save=(), saver=None):
    saver = saver or tf.train.Saver()
    with tf.Session() as session:
        session.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
        session.run(set_up)
        for number in range(1, LAST + 1):
            run_step(session, ROWS[8 * number - 8 : 8 * number])
            if number in (SAVED, LAST):
                session.run(before_save)
                saver.save(session, "run/model" if number == SAVED else "unbroken/model", number)
    np.savez("batches.npz", x=ROWS.reshape(LAST, 8, 3)[SAVED:])


def _minimize(h, step=None):
    loss = tf.reduce_mean((tf.layers.dense(h, 1, name="head") - 3) ** 2, name="loss")
    return tf.train.MomentumOptimizer(0.005, 0.5).minimize(loss, step, name="train")


def _x():
    return tf.placeholder(tf.float32, [8, 3], "x")


def separate_updates():
    """It runs the batch norms' updates with the train op, and then a moving average and the count of steps."""
    x, step = _x(), tf.train.get_or_create_global_step()
    h = tf.layers.batch_normalization(tf.reshape(x, [8, 1, 1, 3]), training=True, momentum=0.5)
    h = tf.layers.batch_normalization(tf.reshape(h, [8, 3]) + x, training=True, momentum=0.5)
    mean = tf.Variable(tf.zeros(3), False, name="mean")
    own = tf.assign(mean, 0.9 * mean + 0.1 * tf.reduce_mean(h, 0))
    train, average = _minimize(h), tf.train.ExponentialMovingAverage(0.9).apply(tf.trainable_variables())
    tick, updates = tf.assign(step, step + 1), tf.get_collection(tf.GraphKeys.UPDATE_OPS)
    tf.layers.batch_normalization(tf.placeholder(tf.float32, [8, 3], "other"), training=True)
    tf.assign(mean, np.ones(3, np.float32))

    def run_step(session, rows):
        session.run([train, updates, own], {x: rows})
        session.run([average, tick])

    _train(run_step)


def clipped():
    x = _x()
    train = _minimize(x)
    clip = tf.group([w.assign(tf.clip_by_value(w, -0.1, 0.1)) for w in tf.trainable_variables()], name="clip")
    _train(lambda session, rows: (session.run(train, {x: rows}), session.run(clip)))


def with_switch(kind):
    """Batch norm under a switch whose name tells nothing, and which is left in inference."""
    x, feeds, on, off = _x(), {}, (), ()
    if "variable" in kind:
        switch = tf.Variable(False, False, name="switch", use_resource=kind == "resource variable")
        on, off = switch.assign(True), switch.assign(False)
    else:
        switch = tf.placeholder_with_default(kind == "inverted", [], "switch")
        feeds = {switch: kind != "inverted"}
    if kind == "v2":
        tf.enable_control_flow_v2()
    training = tf.logical_not(switch) if kind == "inverted" else tf.identity(switch)
    h = tf.layers.batch_normalization(tf.reshape(x, [8, 1, 1, 3]), training=training, momentum=0.5)
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        train = _minimize(h)
    _train(lambda session, rows: (session.run(on), session.run(train, {x: rows, **feeds})), before_save=off)


def with_settings():
    """Of these, only the dropout that is on has a value that training could have had for certain."""
    x = _x()
    h = tf.nn.dropout(x, rate=tf.placeholder_with_default(0.5, [], "on"))
    h = tf.nn.dropout(h, tf.placeholder_with_default(1.0, [], "keep"))
    h = tf.nn.dropout(h, tf.Variable(1.0, False, name="kept"))
    train = _minimize(h * tf.placeholder_with_default(2.0, [], "scale") * tf.Variable(0.1, False))
    _train(lambda session, rows: session.run(train, {x: rows}))


def recurrent(kind):
    """It carries the state from its second step on, which is all that a run from the save can do."""
    x = tf.placeholder(tf.float32, [None if kind == "open" else 8, 3], "x")
    cells = tf.nn.rnn_cell
    cell = cells.MultiRNNCell([cells.BasicLSTMCell(2), cells.GRUCell(2)])
    first = (
        None if kind.startswith("own") else cell.zero_state(tf.shape(x)[0] if kind == "open" else 8, x.dtype)
    )
    if kind.endswith("unrolled"):
        _, last = tf.nn.static_rnn(cell, tf.split(x - 5, 3, 1), first, tf.float32)
    else:
        _, last = tf.nn.dynamic_rnn(cell, x[:, :, None] - 5, initial_state=first, dtype=tf.float32)
    train, states = _minimize(last[-1]), []

    def run_step(session, rows):
        carried = {first: states[-1]} if first and len(states) > SAVED else {}
        states.append(session.run([last, train], {x: rows, **carried})[0])

    _train(run_step)


def without_its_table():
    x, table = _x(), tf.Variable(tf.zeros([3, 3]), False, name="table")
    train = _minimize(x @ table)
    saver = tf.train.Saver(tf.trainable_variables())
    _train(lambda session, rows: session.run(train, {x: rows}), table.assign(np.eye(3)), saver=saver)


def _datasets():
    """The training set begins where the run was saved."""
    rows = np.roll(ROWS, -8 * SAVED, 0)
    return [tf.data.Dataset.from_tensor_slices(each).batch(8) for each in (-rows, rows)]


def two_datasets(kind):
    test, training = _datasets()
    if kind == "handle":
        iterators = [tf.data.make_initializable_iterator(each) for each in (test, training)]
        for iterator, name in zip(iterators, ("test", "training")):
            iterator.string_handle(name)
        shared = tf.data.Iterator.from_string_handle(
            tf.placeholder(tf.string, [], "handle"), tf.float32, [None, 3]
        )
    else:
        shared = tf.data.Iterator.from_structure(tf.float32, [None, 3])
        shared.make_initializer(test, "test"), shared.make_initializer(training, "training")
    x = shared.get_next()
    train = _minimize(x)
    _train(lambda session, rows: session.run(train, {x: rows}))


def fed_arrays():
    whole, rows = (
        tf.placeholder(tf.float32, [None, 3], "whole"),
        tf.placeholder_with_default(np.int64(1), [], "rows"),
    )
    x = tf.data.make_initializable_iterator(tf.data.Dataset.from_tensor_slices(whole).batch(rows)).get_next()
    train = _minimize(x)
    _train(lambda session, batch: session.run(train, {x: batch}))
    np.savez("whole.npz", whole=ROWS[8 * SAVED :])


def saved_table():
    """Python filled the table once, and the checkpoint keeps it, with a variable of text."""
    table = tf.contrib.lookup.MutableHashTable(tf.string, tf.float32, 0, name="vocabulary")
    words = tf.data.Dataset.from_tensors(["a", "b", "c"]).repeat().make_one_shot_iterator().get_next()
    tf.Variable("a note", name="note")
    train = _minimize(tf.reshape(table.lookup(words), [1, 3]))
    _train(lambda session, _: session.run(train), table.insert(["a", "b", "c"], [1.0, 2.0, 3.0]))


def queues(shuffled):
    """Reads files in a folder on Windows, for one epoch."""
    os.mkdir("data")
    for name, rows in zip("ab", np.split(ROWS[8 * SAVED :], 2)):
        np.savetxt(f"data/{name}.csv", rows, delimiter=",")
    names = tf.train.string_input_producer([r"E:\work\a.csv", r"E:\work\b.csv"], 1, shuffled, capacity=1)
    row = tf.stack(tf.decode_csv(tf.TextLineReader().read(names)[1], [[0.0]] * 3))
    x = tf.train.shuffle_batch([row], 8, 12, 4, 2) if shuffled else tf.train.batch([row], 8, capacity=4)
    train = _minimize(x)
    _train(lambda session, rows: session.run(train, {x: rows}))


def text_columns():
    """Its pipeline gives text, which it looks up, hashes and crosses. `rows.npz` has the same batches."""
    column = tf.feature_column
    wood = column.categorical_column_with_vocabulary_list("wood", ["oak", "elm"], num_oov_buckets=1)
    town = column.categorical_column_with_hash_bucket("town", 5)
    columns = [
        column.indicator_column(column.crossed_column(["wood", "town"], 7)),
        column.numeric_column("age"),
    ]
    columns += [column.indicator_column(wood), column.embedding_column(town, 2)]
    features = {
        "wood": ["oak", "", "elm", "ash"],
        "town": ["Ely", "Rye", "", "Ely"],
        "age": [0.1, 0.2, 0.3, 0.4],
    }
    batch = tf.data.Dataset.from_tensors(features).repeat().make_one_shot_iterator().get_next()
    train = _minimize(column.input_layer(batch, columns))
    _train(lambda session, _: session.run(train), tf.tables_initializer())
    np.savez("rows.npz", **{batch[key].name: [features[key]] * (LAST - SAVED) for key in features})


def pipeline_in_a_cond():
    test, training = (each.make_one_shot_iterator() for each in _datasets())
    x = tf.cond(tf.placeholder_with_default(False, [], "is_training"), training.get_next, test.get_next)
    train = _minimize(x)
    _train(lambda session, rows: session.run(train, {x: rows}))


def lacking_ops(kind):
    """Ops that only TensorFlow has: in the middle of the model, in a loop, or behind it."""
    with open("words.txt", "w") as file:
        file.write("1\n2\n0\n")
    tf.get_variable_scope().set_use_resource(kind == "loop")
    x, count = _x(), tf.get_variable("count", (), trainable=False, initializer=tf.ones_initializer())
    image = tf.layers.conv2d(tf.reshape(x - 5, [2, 4, 3, 1]), 2, 1)
    h, afterwards = tf.layers.conv2d(tf.layers.batch_normalization(image, training=True), 2, 1), []

    def pooled(h):
        return tf.nn.fractional_avg_pool(h, [1, 2, 1, 1])[0]

    if kind == "loop":
        h = tf.map_fn(lambda each: pooled(each[None] * count)[0], h)
    elif kind == "table":
        table = tf.contrib.lookup.index_table_from_file(os.path.abspath("words.txt"))
        h = h + tf.cast(table.lookup(tf.as_string(tf.argmax(h, 3))), tf.float32)[..., None]
    elif kind == "decoder":
        decoded = tf.nn.ctc_beam_search_decoder(tf.reshape(h, [4, 2, 6]), [4, 4])[0][0]
        afterwards = [count.assign_add(tf.cast(tf.reduce_sum(decoded.values), tf.float32))]
    elif kind == "changed table":
        table = tf.contrib.lookup.MutableHashTable(tf.string, tf.float32, 0, name="seen")
        afterwards = [table.insert("last", tf.reduce_sum(h))]
    else:
        h = pooled(h) * count
    with tf.control_dependencies([*tf.get_collection(tf.GraphKeys.UPDATE_OPS), *afterwards]):
        train = _minimize(h)
    _train(lambda session, rows: session.run(train, {x: rows}), tf.tables_initializer())
    os.rename("words.txt", "moved.txt")


def one_of_several(kind):
    """The run is one worker's of four, and `unbroken` is that of the same model alone."""

    def minimize(optimizer, change=lambda gradient: gradient):
        x, table = _x(), tf.get_variable("table", initializer=ROWS[:9] / 10)
        loss = tf.reduce_mean((tf.layers.dense(x + tf.gather(table, [0, 1] * 4), 1) - 3) ** 2)
        pairs = [(change(gradient), weight) for gradient, weight in optimizer.compute_gradients(loss)]
        return x, optimizer.apply_gradients(pairs, tf.train.get_or_create_global_step())

    def averaged(gradient):
        return tf.identity(tf.convert_to_tensor(gradient), "exchange") / tf.cast(4, tf.float32)

    x, train = minimize(tf.train.AdagradOptimizer(0.1))
    _train(lambda session, rows: session.run(train, {x: rows}))
    with tf.Graph().as_default():
        optimizer = tf.train.AdagradOptimizer(0.1)
        minimize(
            *((optimizer, averaged) if kind == "horovod" else (tf.train.SyncReplicasOptimizer(optimizer, 4),))
        )
        meta = tf.train.Saver().export_meta_graph()
    for node in (node for node in meta.graph_def.node if node.name.startswith("exchange")):
        node.op = "HorovodAllreduce"
    with open(f"run/model-{SAVED}.meta", "wb") as file:
        file.write(meta.SerializeToString())


def single_file():
    x = _x()
    train = _minimize(tf.concat([x, tf.placeholder_with_default(tf.zeros([8, 0]), [8, 0], "empty")], 1))
    _train(lambda session, rows: session.run(train, {x: rows}), saver=tf.train.Saver(write_version=1))
    np.savez("batches.npz", empty=np.zeros((LAST - SAVED, 8, 0)), **np.load("batches.npz"))


def exported():
    """For serving: as a SavedModel, and frozen."""
    x = _x()
    out = tf.identity(tf.layers.dense(x, 1), "out")
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        tf.saved_model.simple_save(session, "saved", {"x": x}, {"out": out})
        frozen = tf.graph_util.convert_variables_to_constants(session, session.graph_def, ["out"])
    tf.io.write_graph(frozen, ".", "frozen.pb", as_text=False)


def saved_by_tf2(repeat="RepeatDataset"):
    """Its graph has the names, the ops and the attributes that TF 2 would give it."""
    x = tf.data.make_initializable_iterator(_datasets()[1].map(tf.identity, 2).repeat()).get_next()
    ones = tf.ones([3], name="ones")
    train = _minimize(tf.nn.fused_batch_norm(x[:, None, None], ones, ones)[0])
    _train(lambda session, rows: session.run(train, {x: rows}))
    meta = tf.train.Saver().export_meta_graph()
    meta.graph_def.versions.producer = 1395
    later = {"ParallelMapDataset": "ParallelMapDatasetV2", "RepeatDataset": repeat}
    for op in meta.meta_info_def.stripped_op_list.op:
        op.name = later.get(op.name, op.name)
        if op.name == "BatchDatasetV2":
            op.attr.add(name="later").default_value.i = 1
    for node in meta.graph_def.node:
        node.op = later.get(node.op, node.op)
        node.input[:] = [name.replace("gradients/Fill", "gradients/grad_ys_0") for name in node.input]
        if node.op == "BatchDatasetV2":
            node.attr["later"].i, node.attr["metadata"].s = 1, b"batches"
        if node.op == "FusedBatchNormV3":
            node.input[3:5] = ["ones"] * 2
    meta.graph_def.node.remove(next(node for node in meta.graph_def.node if node.name == "gradients/Fill"))
    with open(f"run/model-{SAVED}.meta", "wb") as file:
        file.write(meta.SerializeToString())


def hard_to_tell(kind):
    """Steps that `inspect` must not misjudge."""
    x, w = tf.placeholder(tf.float32, [None, 3], "x"), tf.get_variable("w", [3, 1])
    h = {
        "seven rows": lambda: tf.reshape(x, [21])[None, :3],
        "refused": lambda: x + tf.reduce_sum(tf.transpose(w, tf.argsort(w[:2, 0]))),
        "penalty": lambda: x,
    }[kind]()
    gradient = tf.gradients(tf.reduce_mean((h @ w) ** 2) + tf.reduce_sum(1e-4 * tf.square(w)), w)[0]
    (b1, b2), (m, v) = (
        [tf.Variable(x, False) for x in (0.9, 0.999)],
        [tf.Variable(w * 0, False) for _ in "mv"],
    )
    mean, square = b1 * m + (1 - b1) * gradient, b2 * v + (1 - b2) * gradient**2
    tf.group(m.assign(mean), v.assign(square), w.assign(w - 0.01 * mean / (tf.sqrt(square) + 1e-7)))
    _train(lambda session, rows: None)
    np.savez("batches.npz", x=np.ones((1, 7, 3)))


def keras(with_code=False):
    layers = tf.keras.layers
    model = tf.keras.Sequential(
        [layers.Dense(4, use_bias=False, input_shape=(3,), name="x"), layers.BatchNormalization()]
    )
    model.add(layers.Lambda(lambda x: x[:, :1], name="y") if with_code else layers.Dense(1, name="y"))
    model.compile(tf.keras.optimizers.RMSprop(0.01, epsilon=1e-3), "mse")
    _train_keras(model, "x_input")


def _train_keras(model, key):
    batches = ROWS.reshape(LAST, 8, 3)
    for number, rows in enumerate(batches, 1):
        model.train_on_batch(rows, rows[:, :1])
        if number in (SAVED, LAST):
            model.save("model.h5" if number == SAVED else "unbroken.h5")
    np.savez("batches.npz", y_target=batches[SAVED:, :, :1], **{key: batches[SAVED:]})


def keras_of_tf2():
    """`model.h5` is in the words and the order of Keras 2.12, whose frozen batch norm uses its moving averages."""
    layers, x = tf.keras.layers, tf.keras.Input([3], name="x")
    frozen = normalization_v2.BatchNormalization(trainable=False)
    model = tf.keras.Model(x, layers.Dense(1, kernel_regularizer="l2", name="y")(frozen(x)))
    model.compile(tf.keras.optimizers.Adam(0.1), "mse")
    _train_keras(model, "x")
    for path in ("model.h5", "unbroken.h5"):
        with h5py.File(path, "r+") as file:
            state = file["optimizer_weights"]
            step, *slots = map(tf.compat.as_text, state.attrs["weight_names"])
            names = [f"Adam/{slot}/y/{weight}" for slot in "mv" for weight in ("kernel", "bias")]
            for old, new in zip(slots, names):
                state.move(old, new)
            state.attrs["weight_names"] = np.array([step, *names[::2], *names[1::2]], bytes)
            for key, old, new in (
                ("model_config", '"Model"', '"Functional"'),
                ("model_config", '"L1L2", "config": {"l1": 0.0,', '"L2", "config": {'),
                ("model_config", '"center"', '"synchronized": false, "center"'),
                (
                    "training_config",
                    '"Adam", "config": {',
                    '"Custom>Adam", "config": {"is_legacy_optimizer": false, ',
                ),
            ):
                text = tf.compat.as_text(file.attrs[key])
                assert old in text
                file.attrs[key] = text.replace(old, new)
            file.attrs["keras_version"] = "2.12.0"


def wide_numbers():
    ids, time = tf.placeholder(tf.int64, [None], "ids"), tf.placeholder(tf.float64, [], "time")
    table = tf.get_variable("table", initializer=tf.range(1000.0))
    tf.gather(table, ids % 1000, name="row"), tf.gather(table, ids * 1000003 % 1000, name="cross")
    tf.subtract(time, tf.get_variable("start", initializer=np.float64(1.6e9 + 1)), "age")
    _train(lambda session, rows: None)


def restored(folder):
    """As a program that knows nothing of ferry resumes a run. Returns its variables of text."""
    latest = tf.train.latest_checkpoint(folder)
    saver = tf.train.import_meta_graph(latest + ".meta")
    with tf.Session() as session:
        saver.restore(session, latest)
        return session.run([each for each in tf.global_variables() if each.dtype.base_dtype == tf.string])

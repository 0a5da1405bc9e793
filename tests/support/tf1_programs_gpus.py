"""Graphs that only a GPU can run, each with the results of an equivalent on TF 1.15's CPU. Python 3.7."""

import numpy as np
import tensorflow as tf
from tensorflow.contrib.cudnn_rnn.python.ops import cudnn_rnn_ops as cudnn
from tensorflow.python.keras.saving import hdf5_format
from tensorflow.python.ops import collective_ops, nccl_ops

STEPS, ROWS, WIDTH, UNITS, LAYERS = 4, 3, 2, 3, 2
_KINDS = {
    "lstm": (cudnn.CudnnCompatibleLSTMCell, cudnn.CudnnParamsFormatConverterLSTM),
    "gru": (cudnn.CudnnCompatibleGRUCell, cudnn.CudnnParamsFormatConverterGRU),
    "rnn_tanh": (tf.nn.rnn_cell.BasicRNNCell, None),
    "rnn_relu": (lambda units: tf.nn.rnn_cell.BasicRNNCell(units, tf.nn.relu), None),
}


def _recorded(ours, theirs, feeds, converted=dict):
    """The graph, its variables, its feeds, the tensors to compute, and what those must be."""
    config = tf.ConfigProto(allow_soft_placement=True, graph_options={"place_pruned_graph": True})
    random = np.random.RandomState(0)
    state = {each.op.name: random.normal(size=each.shape).astype("f") for each in tf.global_variables()}
    state.update(converted(state))
    with tf.Session(config=config) as session:
        for each in tf.global_variables():
            each.load(state[each.op.name], session)
        expected = session.run(theirs, feeds)
    graph = tf.train.export_meta_graph().SerializeToString()
    return (
        graph,
        state,
        {each.name: value for each, value in feeds.items()},
        [each.name for each in ours],
        expected,
    )


def _input(*shape):
    return tf.placeholder(tf.float32, shape), np.sin(np.arange(np.prod(shape), dtype="f") ** 2).reshape(shape)


def _loss(tensors):
    return tf.add_n([tf.reduce_sum(tf.sin(each + at)) for at, each in enumerate(tensors)])


def recurrent(mode, directions, lengths=None, time_major=True, projection=None):
    """cuDNN's layers, with the weights of TensorFlow's compatible cells. Outputs, last states and gradients."""
    make_cell, converter = _KINDS[mode]
    if projection:
        make_cell = lambda units: tf.nn.rnn_cell.LSTMCell(units, num_proj=projection, forget_bias=0)
    count, direction = LAYERS * directions, ("unidirectional", "bidirectional")[directions - 1]
    feeds = dict(
        [_input(STEPS, ROWS, WIDTH), _input(count, ROWS, projection or UNITS), _input(count, ROWS, UNITS)]
    )
    x, h, c = feeds
    starts = [x, h, c] if mode == "lstm" else [x, h]

    y, ends, cells = x, [], [make_cell(UNITS) for _ in range(count)]
    for first in range(0, count, directions):
        outputs = []
        for at in range(first, first + directions):
            turn = lambda z, at=at, first=first: (
                tf.reverse_sequence(z, lengths or [STEPS] * ROWS, 0, 1) if at > first else z
            )
            start = tf.nn.rnn_cell.LSTMStateTuple(c[at], h[at]) if mode == "lstm" else h[at]
            output, end = tf.nn.dynamic_rnn(
                cells[at], turn(y), lengths, start, time_major=True, scope=f"cell{at}"
            )
            outputs.append(turn(output))
            ends.append(tf.nest.flatten(end)[::-1])
        y = tf.concat(outputs, 2)
    theirs = [y, *map(tf.stack, zip(*ends))]

    named = lambda test: [each for cell in cells for each in cell.weights if test(each.op.name)]
    kernels = named(lambda name: name.endswith("kernel") and "/projection/" not in name)
    biases, projections = (
        named(lambda name: name.endswith("bias")),
        named(lambda name: "/projection/" in name),
    )
    if converter:
        converter = converter(LAYERS, UNITS, WIDTH, projection, direction=direction)
        params = converter.tf_canonical_to_opaque([*kernels, *biases], projections or None)
    else:
        matrices = [tf.transpose(part) for each in kernels for part in (each[:-UNITS], each[-UNITS:])]
        halves = [each / 2 for each in biases for _ in range(2)]
        params = tf.concat([tf.reshape(each, [-1]) for each in matrices + halves], 0)
    turned = lambda z: z if time_major else tf.transpose(z, [1, 0, 2])
    settings = {
        "direction": direction,
        "sequence_lengths": lengths,
        "time_major": time_major,
        "num_proj": projection,
    }
    ours = cudnn._cudnn_rnn(turned(x), turned(h), turned(c), params, True, mode, **settings)
    ours = list(map(turned, ours[: len(theirs)]))

    *d_ours, d_params = tf.gradients(_loss(ours), [*starts, params])
    d_kernels = converter.opaque_to_tf_canonical(d_params)[0] if converter else []
    size = cudnn.cudnn_rnn_opaque_params_size(
        mode, LAYERS, UNITS, WIDTH, direction=direction, num_proj=projection
    )
    d_theirs = tf.gradients(_loss(theirs), [*starts, *kernels[: len(d_kernels)]])
    return _recorded(
        [*ours, *d_ours, *d_kernels, size - tf.size(params)], [*theirs, *d_theirs, tf.constant(0)], feeds
    )


def keras_lstm():
    """Keras lays out the parameters itself, and knows how to convert them for its plain LSTM."""
    x, value = _input(ROWS, STEPS, WIDTH)
    layer, plain = (
        tf.keras.layers.CuDNNLSTM(UNITS),
        tf.keras.layers.LSTM(UNITS, recurrent_activation="sigmoid"),
    )
    ours, theirs = ([y, *tf.gradients(_loss([y]), x)] for y in (layer(x), plain(x)))

    def converted(state):
        weights = hdf5_format.preprocess_weights_for_loading(
            plain, [state[each.op.name] for each in layer.weights]
        )
        return dict(zip([each.op.name for each in plain.weights], weights))

    return _recorded(ours, theirs, {x: value}, converted)


def dropout():
    """Two layers that hand on positive inputs, so that the output is dropout's mask. So must the gradient be."""
    x, zeros = tf.ones([50, 20, 1]), tf.zeros([2, 20, 1])
    run = lambda training: cudnn._cudnn_rnn(
        x, zeros, zeros, [1.0, 0, 1, 0, 0, 0, 0, 0], training, "rnn_relu", dropout=0.25
    )[0]
    y = run(True)
    return _recorded([y, *tf.gradients(y, x), run(False)], [], {})


def collectives():
    feeds = dict([_input(2, 3)])
    (x,) = feeds
    towers, ours = [], []
    for at in range(3):
        with tf.device(f"/gpu:{at}"):
            towers.append(tf.cos(x * (at + 1)))
            ours.append(collective_ops.all_reduce(towers[-1], 3, 1, 1, "Add", "Div"))
            ours.append(collective_ops.all_gather(towers[-1], 3, 1, 2))
            ours.append(
                collective_ops.broadcast_recv([2, 3], tf.float32, 3, 1, 3)
                if at
                else collective_ops.broadcast_send(towers[0], [2, 3], tf.float32, 3, 1, 3)
            )
    theirs = [tf.reduce_mean(towers, 0), tf.concat(towers, 0), towers[0]] * 3
    ours += [*nccl_ops.all_sum(towers), *nccl_ops.all_max(towers)]
    with tf.device("/gpu:0"):
        ours += [nccl_ops.reduce_sum(towers), nccl_ops.broadcast(towers[1])]
    theirs += [tf.add_n(towers)] * 3 + [tf.reduce_max(towers, 0)] * 3 + [tf.add_n(towers), towers[1]]

    # As `hvd.allreduce` built it for 8 workers. The node gets its op below.
    ours += [
        tf.identity(x, "HorovodAllreduce") / tf.cast(8, tf.float32),
        tf.contrib.memory_stats.MaxBytesInUse(),
    ]
    graph, *others = _recorded(ours, [*theirs, x, tf.constant(0, tf.int64)], feeds)
    meta = tf.MetaGraphDef.FromString(graph)
    next(node for node in meta.graph_def.node if node.name == "HorovodAllreduce").op = "HorovodAllreduce"
    return (meta.SerializeToString(), *others)

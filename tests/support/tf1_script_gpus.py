"""Programs that TF 1.15's CPU cannot run, each beside its twin that it can: `[NAME ...]`. Prints both as JSON."""

import json
import sys

import numpy as np
import tensorflow as tf
from tensorflow.python.client import device_lib

ROWS = np.random.RandomState(0).randn(8, 3).astype(np.float32)


def questions():
    listed = [each.name for each in device_lib.list_local_devices() if each.device_type == "GPU"]
    physical = tf.config.experimental.list_physical_devices("GPU")
    tf.config.experimental.set_memory_growth(physical[0], True)
    seen = [
        tf.test.is_gpu_available(),
        tf.test.is_built_with_cuda(),
        tf.test.gpu_device_name(),
        listed,
        len(physical),
    ]
    return seen, [True, True, "/device:GPU:0", ["/device:GPU:0", "/device:GPU:1"], 2]


def mirrored():
    def model_fn(features, mode):
        loss = tf.losses.mean_squared_error(
            features[:, :1], tf.layers.dense(features, 1, None, True, tf.ones_initializer())
        )
        train_op = tf.train.MomentumOptimizer(0.1, 0.5).minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    def trained(folder, strategy, rows):
        estimator = tf.estimator.Estimator(
            model_fn, folder, tf.estimator.RunConfig(train_distribute=strategy)
        )
        estimator.train(lambda: tf.data.Dataset.from_tensor_slices(ROWS).repeat().batch(rows), steps=3)
        return estimator.get_variable_value("dense/kernel").tolist()

    return trained("two", tf.distribute.MirroredStrategy(), 4), trained("one", None, 8)


def keras_towers():
    def losses(wrap):
        model = wrap(
            tf.keras.Sequential([tf.keras.layers.Dense(1, kernel_initializer="ones", input_shape=[3])])
        )
        model.compile("sgd", "mse")
        return model.fit(ROWS, ROWS[:, 0], epochs=3, verbose=0).history["loss"]

    return losses(lambda model: tf.keras.utils.multi_gpu_model(model, 2)), losses(lambda model: model)


def cudnn():
    """It trains and saves on cuDNN, and TensorFlow's own cell reads that checkpoint."""
    sequences, layers = ROWS.reshape(4, 2, 3), tf.contrib.cudnn_rnn
    with tf.Graph().as_default(), tf.Session() as session:
        outputs = layers.CudnnLSTM(1, 5, name="lstm")(tf.constant(sequences))[0]
        train = tf.train.GradientDescentOptimizer(0.5).minimize(tf.reduce_mean((outputs - 1) ** 2))
        session.run(tf.global_variables_initializer())
        first = session.run([outputs, train])[0]
        ours, path = session.run(outputs), tf.train.Saver().save(session, "cudnn/model")
    with tf.Graph().as_default(), tf.Session() as session, tf.variable_scope("lstm"):
        cell = tf.nn.rnn_cell.MultiRNNCell([layers.CudnnCompatibleLSTMCell(5)])
        outputs = tf.nn.dynamic_rnn(cell, tf.constant(sequences), dtype=tf.float32, time_major=True)[0]
        tf.train.Saver().restore(session, path)
        return [ours.tolist(), bool(ours.mean() > first.mean())], [session.run(outputs).tolist(), True]


def grouped_convolution():
    """With as many groups as images. With Python in its branch, TensorFlow has to run it."""
    images, kernels = np.tile(ROWS, 2).reshape(2, 2, 3, 4), tf.Variable(np.tile(ROWS, 1).reshape(2, 1, 2, 6))
    x = tf.placeholder_with_default(images, [None, 2, 3, 4])

    def results(also):
        def branch():
            joined = tf.reshape(x, [1, -1, 3, 4]) + also()
            y = tf.nn.conv2d(joined, kernels, [1] * 4, "SAME", data_format="NCHW")
            return [y, *tf.gradients(tf.reduce_sum(tf.sin(y)), [joined, y.op.inputs[1]])]

        return tf.cond(tf.reduce_sum(x) < 99, branch, lambda: [x] * 3)

    session = tf.Session()
    session.run(kernels.initializer)
    both = (
        results(lambda: tf.reshape(tf.py_func(lambda: np.float32(0), [], tf.float32), [])),
        results(lambda: 0.0),
    )
    return [[each.tolist() for each in session.run(fetches)] for fetches in both]


def horovod():
    import horovod.tensorflow as hvd

    hvd.init()
    weight = tf.Variable(1.0)
    train = hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(0.25 * hvd.size())).minimize(weight**2)
    with tf.train.MonitoredTrainingSession(hooks=[hvd.BroadcastGlobalVariablesHook(0)]) as session:
        session.run(train)
        return [session.run(weight), hvd.rank()], [0.5, 0]


tf.logging.set_verbosity(tf.logging.ERROR)
found = {}
for name in sys.argv[1:]:
    with tf.Graph().as_default():
        found[name] = globals()[name]()
print(json.dumps(found, default=lambda value: value.item()))

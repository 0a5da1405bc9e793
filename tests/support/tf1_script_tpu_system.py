"""Small programs for a TPU. `ferry run THIS NAME...` prints what each returns, as JSON. Python 3.7."""

import importlib.util
import json
import sys
import threading

import numpy as np
import tensorflow as tf
from tensorflow.contrib import tpu
from tensorflow.python.eager import context
from tensorflow.python.tpu.ops import tpu_ops
from tensorflow_estimator.python.estimator.tpu import tpu_estimator

Modes = tpu.InputPipelineConfig


def _session():
    session = tf.Session(tf.contrib.cluster_resolver.TPUClusterResolver("old").get_master())
    session.run([tpu.initialize_system(), tf.global_variables_initializer()])
    return session


def _zero(name, **options):
    return tf.get_variable(name, [], initializer=tf.zeros_initializer(), use_resource=True, **options)


def system():
    with _session() as session:
        topology = tpu.Topology(session.run(tpu.initialize_system()))
        session.run(tpu.shutdown_system())
        return topology.mesh_shape, sum(each.device_type == "TPU" for each in session.list_devices())


def one_core_and_eight():
    x, w = tf.placeholder(tf.float32, [8]), _zero("w")
    (added,) = tpu.rewrite(lambda x: w.assign_add(tf.reduce_sum(x)), [x])
    (scaled,) = tpu.batch_parallel(lambda x: x * w + tpu_ops.cross_replica_sum(x), [x], num_shards=8)
    with _session() as session:
        return [session.run(each, {x: np.arange(8)}) for each in (added, scaled, added)]


def _fed_loop():
    """Each of two cores adds its input to its own sum, and reports a multiple of that, and the other's."""
    total, count = _zero("total"), tf.placeholder(tf.int32, [])
    batches = tf.data.Dataset.range(1, 100).map(lambda x: tf.cast(x, tf.float32)).make_one_shot_iterator()

    def body(last, scale):
        x = tpu_ops.infeed_dequeue(tf.float32, [])
        own = total.assign_add(x)
        with tf.control_dependencies(
            [tpu_ops.outfeed_enqueue_tuple([scale * own, tpu_ops.cross_replica_sum(own) - own])]
        ):
            return last + x, tf.identity(scale)

    scale = batches.get_next() + 1  # 2 in the first call, and 4 in the third
    lasts = tpu.replicate(lambda n, scale: tpu.repeat(n, body, [0.0, scale])[0], [[count, scale]] * 2)
    x = tf.placeholder(tf.float32, [])
    enqueue = [tpu_ops.infeed_enqueue(x * 10**core, device_ordinal=core) for core in range(2)]
    dequeue = [
        tpu_ops.outfeed_dequeue_tuple([tf.float32] * 2, [[], []], device_ordinal=core) for core in range(2)
    ]
    with _session() as session:
        seen = []
        threads = [
            threading.Thread(target=lambda: [session.run(enqueue, {x: each}) for each in (1, 2, 3, 4)]),
            threading.Thread(target=lambda: seen.extend(session.run(dequeue) for _ in range(4))),
        ]
        for thread in threads:
            thread.start()
        ends = [session.run(lasts, {count: n}) for n in (3, 0, 1)]
        for thread in threads:
            thread.join()
        return np.ravel(ends), np.reshape(seen, (4, 4)), session.run(total)


def loop_v1():
    return _fed_loop()


def loop_v2():
    tf.enable_control_flow_v2()
    try:
        return _fed_loop()
    finally:
        tf.disable_control_flow_v2()


def both_ends_in_one_call():
    with _session() as session:
        topology = tpu.Topology(session.run(tpu.initialize_system()))
    assignment = tpu.DeviceAssignment(topology, topology.device_coordinates[0, [5, 2], None])
    launch = tpu.replicate(
        lambda: tpu_ops.outfeed_enqueue(tpu_ops.infeed_dequeue(tf.float32, []) + 1),
        [[], []],
        device_assignment=assignment,
    )
    ends, x = [], tf.placeholder(tf.float32, [])
    for core in (2, 5):
        with tf.device(f"/device:TPU:{core}"):
            ends += [tpu_ops.infeed_enqueue(x * core), tpu_ops.outfeed_dequeue(tf.float32, [])]
    with _session() as session:
        together = session.run([ends, launch], {x: 1})[0][1::2]
        session.run(ends[::2], {x: 10})
        session.run(launch)
        return together + session.run(ends[1::2])


def keras():
    resolver = tf.contrib.cluster_resolver.TPUClusterResolver("old")
    tf.tpu.experimental.initialize_tpu_system(resolver)
    strategy = tf.distribute.experimental.TPUStrategy(resolver, steps_per_run=2)
    with strategy.scope():
        model = tf.keras.Sequential(
            [tf.keras.layers.Dense(1, kernel_initializer="zeros", use_bias=False, input_shape=[1])]
        )
        model.compile(tf.keras.optimizers.SGD(0.01), "mse")
    x = np.arange(16, dtype=np.float32)[:, None] / 4
    model.fit(x, 3 * x, batch_size=16, epochs=2, shuffle=False, verbose=0)
    return model.get_weights()[0].item(), model.predict(x[:8], batch_size=8).ravel()


def _estimator(folder, model_fn, module=tpu_estimator, rows=8, **settings):
    config = tpu.RunConfig(model_dir=folder, tpu_config=tpu.TPUConfig(**settings))
    return module.TPUEstimator(model_fn, config=config, train_batch_size=rows, eval_batch_size=rows)


def _counting(params):
    return tf.data.Dataset.from_tensor_slices(tf.range(8.0)).repeat().batch(params["batch_size"], True)


def _descend(gradient, w):
    optimizer = tpu.CrossShardOptimizer(tf.train.GradientDescentOptimizer(1.0))
    return optimizer.apply_gradients([(gradient, w)], tf.train.get_global_step())


def _summing(features, mode, params):
    """Shard k adds k to its own sum, and every fourth step applies all sums."""
    w, total = _zero("w"), _zero("total", trainable=False)
    summed, is_due = total + features[0], tf.cast(tf.equal(tf.train.get_global_step() % 4, 3), tf.float32)
    with tf.control_dependencies([_descend(summed * is_due, w)]):
        return tpu.TPUEstimatorSpec(mode, loss=w * 1, train_op=total.assign(summed * (1 - is_due)))


def _weights_after(folder, stops, module=tpu_estimator, iterations=4):
    for stop in stops:
        estimator = _estimator(folder, _summing, module, iterations_per_loop=iterations)
        estimator.train(_counting, max_steps=stop)
    return estimator.get_variable_value("w")


def sums():
    return _weights_after("sums", [2, 8]), tf.gfile.Glob("sums/*.npz")


def sums_in_short_loops():
    return _weights_after("short", [4], iterations=2)


def trained_and_evaluated():
    config = tpu.RunConfig(cluster=tf.contrib.cluster_resolver.TPUClusterResolver("old"), model_dir="both")
    estimator = tpu.TPUEstimator(_summing, config=config, train_batch_size=8, eval_batch_size=8)
    specs = tf.estimator.TrainSpec(_counting, max_steps=1), tf.estimator.EvalSpec(_counting, steps=1)
    return sorted(tf.estimator.train_and_evaluate(estimator, *specs)[0])


def too_few_examples():
    def input_fn(params):
        return tf.data.Dataset.from_tensor_slices(tf.range(7.0)).batch(params["batch_size"], True)

    estimator, raised = _estimator("few", _summing), []
    for method in (estimator.train, estimator.evaluate):
        try:
            method(input_fn, steps=1)
        except tf.errors.OutOfRangeError as error:
            raised.append("no whole batch" in error.message)
    return raised


def resolved():
    resolver = tf.contrib.cluster_resolver.TPUClusterResolver(["old"], "zone", "project", "job")
    own = tf.contrib.cluster_resolver.TPUClusterResolver("grpc://localhost:1")
    return resolver.get_job_name(), resolver.cluster_spec().num_tasks("job"), own.master()


def reset_and_connected():
    resolver = tf.contrib.cluster_resolver.TPUClusterResolver("old")
    tf.Session.reset(resolver.get_master())
    tf.config.experimental_connect_to_cluster(resolver)
    tf.config.experimental_connect_to_host(resolver.get_master())
    return context.context()._server_def is None


def own_estimator():
    with open(tpu_estimator.__file__) as file:
        lines = [line for line in file if not line.startswith("@estimator_export")]
    own = importlib.util.module_from_spec(importlib.util.spec_from_loader("own", None))
    exec("".join(lines).replace("_TPU_ESTIMATOR = 'tpu_estimator'", "_TPU_ESTIMATOR = 'own'"), vars(own))
    return _weights_after("own", [8], own)


def two_hosts():
    """Each host's `input_fn` gives its own number, and the host's function runs in every second step."""
    seen = []

    def input_fn(params):
        host = float(params["context"].current_host)
        return tf.data.Dataset.from_tensors(tf.fill([params["batch_size"]], host)).repeat()

    def model_fn(features, mode, params):
        w, note = _zero("w"), lambda x: tf.py_func(seen.append, [x], [])
        return tpu.TPUEstimatorSpec(
            mode, loss=w * 1, train_op=_descend(features[0], w), host_call=(note, [features])
        )

    settings = {"per_host_input_for_training": Modes.PER_HOST_V2, "experimental_host_call_every_n_steps": 2}
    _estimator("hosts", model_fn, rows=16, num_shards=16, iterations_per_loop=4, **settings).train(
        input_fn, steps=4
    )
    return seen


def wide_shards():
    def model_fn(features, mode, params):
        w = _zero("w")
        shape[:] = params["context"].device_assignment.core_assignment.shape
        return tpu.TPUEstimatorSpec(mode, loss=w * 1, train_op=_descend(tf.reduce_max(features), w))

    shape = []
    settings = {"input_partition_dims": [[2], None], "per_host_input_for_training": Modes.PER_HOST_V2}
    estimator = _estimator("wide", model_fn, num_cores_per_replica=2, **settings)
    return estimator.train(_counting, steps=1).get_variable_value("w"), shape


def terabyte():
    def model_fn(features, mode, params):
        w = tf.get_variable("w", [1 << 19, 1 << 19])
        loss = tf.reduce_sum(w) * features[0]
        return tpu.TPUEstimatorSpec(mode, loss=loss, train_op=_descend(tf.gradients(loss, w)[0], w))

    def input_fn(params):
        rows = tf.data.TextLineDataset("absent.txt").map(tf.strings.to_number)
        return rows.batch(params["batch_size"], True)

    _estimator("terabyte", model_fn).train(input_fn, steps=1)


def streamed():
    files = tf.data.Dataset.list_files("gs://runs/data/*.txt", shuffle=False)
    lines = files.interleave(tf.data.TextLineDataset, 1).repeat(2).batch(99)
    first = tf.io.read_file(files.make_one_shot_iterator().get_next())
    with tf.Session() as session:
        found, text = session.run([lines.make_one_shot_iterator().get_next(), first])
    return b"".join(found).decode(), text.decode()


results = {}
for name in sys.argv[1:]:
    with tf.Graph().as_default():
        results[name] = globals()[name]()
print(json.dumps(results, default=lambda x: x.tolist()))
